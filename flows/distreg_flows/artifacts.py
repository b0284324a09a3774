"""What a run leaves in Prefect, for someone who looks in now and then."""

from __future__ import annotations

import base64
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

import fsspec
from prefect.artifacts import create_image_artifact, create_markdown_artifact, create_table_artifact

from distreg_dask.artifacts import models
from distreg_dask.errors import without_secrets
from distreg_dask.experiments import ExperimentResult
from distreg_dask.refresh import Refresh
from distreg_dask.report import headline_plots
from distreg_dask.runtime.monitor import Monitor
from distreg_dask.settings import ComputeSettings
from distreg_dask.workspace import Workspace
from distreg_flows.summary import describe_refresh


def publish_refresh(result: Refresh) -> None:
    """The summary in words, and the figures that are worth following from run to run."""
    publish_text("distreg-summary", describe_refresh(result))
    create_table_artifact([_figures(result)], key="distreg-figures")


def publish_text(key: str, lines: Iterable[str]) -> None:
    """Indented as a code block, so that no id or file name is read as Markdown."""
    text = textwrap.indent(without_secrets("\n".join(lines)), "    ")
    create_markdown_artifact(text, key=key)


def publish_model(study: str, number: int) -> None:
    """The headline plots of a model."""
    with Workspace(study, ComputeSettings(), None, Monitor()).looking() as run:
        _publish_plots(headline_plots(run, models.load(run.store, number)))


def publish_experiment(result: ExperimentResult) -> None:
    """An experiment's findings, its summary table and its figures."""
    publish_text(f"distreg-{result.name}", result.findings)
    create_table_artifact(result.summary, key=f"distreg-{result.name}-table")
    for location in result.figures:
        with fsspec.open(location, "rb") as file:
            _publish_plots({PurePosixPath(location).stem: file.read()})


def _publish_plots(plots: Mapping[str, bytes]) -> None:
    """PNG images by title. They are held in Prefect's database, so they need no web server."""
    for title, image in plots.items():
        address = f"data:image/png;base64,{base64.b64encode(image).decode()}"
        create_image_artifact(address, description=title)


def _figures(result: Refresh) -> dict[str, Any]:
    added, fit, review = result.add, result.fit, result.review
    return {
        "model": result.model,
        "bags": added.n_bags,
        "added": added.added,
        "replaced": added.replaced,
        "relabelled": added.relabelled,
        "removed": added.removed,
        "skipped_files": len(result.skipped_files),
        "bags_embedded": fit and fit.computed["bags_embedded"],
        "tiles": fit and fit.computed["tiles"],
        "iterations": fit and fit.solver["iterations"],
        "distance": review and review.distance,
        "unusual": review and review.unusual,
        "breaches": len(result.breaches),
        "predictions": result.predict and result.predict.n_predictions,
    }
