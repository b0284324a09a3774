"""Publishing a run's results as Prefect artifacts: text, tables and plots."""

from __future__ import annotations

import base64
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

import fsspec
from prefect.artifacts import create_image_artifact, create_markdown_artifact, create_table_artifact

from distreg_dask.artifacts import models
from distreg_dask.artifacts.history import RECORDED_SCORES
from distreg_dask.errors import without_secrets
from distreg_dask.experiments import ExperimentResult
from distreg_dask.refresh import Refresh
from distreg_dask.report import headline_plots
from distreg_dask.runtime.monitor import Monitor
from distreg_dask.settings import ComputeSettings
from distreg_dask.summaries import describe_refresh
from distreg_dask.workspace import Workspace
from distreg_flows.naming import study_slug


def publish_refresh(result: Refresh, study: str) -> None:
    """Publish a scheduled run's summary, and a table of numbers to compare between runs.

    Each goes under a key of the study's own, and under one that all studies share.
    """
    for suffix in (f"-{study_slug(study)}", ""):
        publish_text(f"distreg-summary{suffix}", describe_refresh(result))
        create_table_artifact([_key_figures(result)], key=f"distreg-figures{suffix}")


def publish_text(key: str, lines: Iterable[str]) -> None:
    """Publish lines of text as a code block, so that no id or file name is read as Markdown."""
    text = textwrap.indent(without_secrets("\n".join(lines)), "    ")
    create_markdown_artifact(text, key=key)


def publish_model(study: str, number: int) -> None:
    """Publish the main plots of the report on model `number` of a study."""
    with Workspace(study, ComputeSettings(), None, Monitor()).open_in_process() as run:
        _publish_plots(headline_plots(run, models.load(run.store, number)))


def publish_experiment(result: ExperimentResult) -> None:
    """Publish an experiment's findings, its summary table and its figures."""
    publish_text(f"distreg-{result.name}", result.findings)
    create_table_artifact(result.summary, key=f"distreg-{result.name}-table")
    for location in result.figures:
        with fsspec.open(location, "rb") as file:
            _publish_plots({PurePosixPath(location).stem: file.read()})


def _publish_plots(plots: Mapping[str, bytes]) -> None:
    """Publish PNG images, given by title, as data URLs, so that they need no web server."""
    for title, image in plots.items():
        address = f"data:image/png;base64,{base64.b64encode(image).decode()}"
        create_image_artifact(address, description=title)


def _key_figures(result: Refresh) -> dict[str, Any]:
    added, fit, review = result.add, result.fit, result.review
    by_target = {
        f"{name}:{target}": scores[name]
        for target, scores in (review.scores if review else {}).items()
        for name in RECORDED_SCORES
        if name in scores
    }
    for name in ("prediction_shift", "degradation") if result.candidate else ():
        values = getattr(result.candidate, name)
        by_target |= {f"{name}:{target}": value for target, value in values.items()}
    embedded = [step.computed["bags_embedded"] for step in (result.embed, fit) if step]
    return {
        "run": result.run,
        "model": result.model,
        "fitted": fit.model if fit and fit.created else None,
        "bags": added.n_bags,
        "added": added.added,
        "replaced": added.replaced,
        "relabelled": added.relabelled,
        "removed": added.removed,
        "skipped_files": len(result.skipped_files),
        "bags_embedded": sum(embedded) if embedded else None,
        "tiles": fit and fit.computed["tiles"],
        "iterations": fit and fit.solver["iterations"],
        "distance": review and review.distance,
        "unusual": review and review.unusual,
        "breaches": len(result.breaches),
        "predictions": result.predict and result.predict.n_predictions,
        **by_target,
    }
