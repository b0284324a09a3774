"""Gathering the content of the report, and rendering it with a template that escapes all text."""

import base64
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from distreg_dask.analysis import formatting
from distreg_dask.analysis.advise import Advice
from distreg_dask.analysis.evaluate import INTERVAL_LEVEL, Evaluation
from distreg_dask.artifacts import catalogs, models
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.models import Model
from distreg_dask.errors import InputError, counted
from distreg_dask.output import PathOrUrl, atomic_write
from distreg_dask.pipeline.explain.populations import find_populations
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_dask.report import plots
from distreg_dask.report.diagnostics import run_diagnostics
from distreg_dask.report.headlines import MAX_TARGETS
from distreg_dask.report.held_out import HeldOutPredictions, held_out_predictions
from distreg_dask.report.populations import population_sections, sample_influences
from distreg_dask.report.projection import project_bags
from distreg_dask.report.runs import runs_section
from distreg_dask.upkeep.status import status
from distreg_storage import ZarrStore

_WORST_BAGS = 8  # The bags with the largest errors that are listed for each target.
_MAPPED_BAGS = 1000  # The most bags on the map.
_RECENT_MODELS = 12


def write_report(run: Run, model: Model, output: PathOrUrl) -> None:
    """Write the report on a model, as one HTML file that loads nothing and runs no script.

    Parameters
    ----------
    run : Run
        A run on the study that holds the model.
    model : Model
        One of the study's numbered models.
    output : path or URL
        The file to write.
    """
    if (suffix := PurePath(output).suffix.lower()) not in ("", ".html", ".htm"):
        raise InputError(f"The report is a web page: end its name in .html, not {suffix}.")
    with atomic_write(output) as file:
        content = with_recovery(run, partial(_page_content, run, model))
        file.write(_environment().get_template("page.html").render(content).encode())


def write_backtest(evaluation: Evaluation, output: PathOrUrl) -> None:
    """Write a PNG picture of a backtest's error over time, for the first targets.

    Parameters
    ----------
    evaluation : Evaluation
        The result of a backtest.
    output : path or URL
        The file to write.
    """
    with atomic_write(output) as file:
        file.write(plots.backtest(dict(islice(evaluation.over_time.items(), MAX_TARGETS))))


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__ or __name__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "png": lambda picture: f"data:image/png;base64,{base64.b64encode(picture).decode()}",
        "number": _format_number,
        "percent": "{:z.0%}".format,
        "share": formatting.share,
        "stability": formatting.stability,
        "counted": counted,
        "estimate": formatting.estimate,
        "score": formatting.score,
        "moment": lambda stamp: f"{stamp[:16].replace('T', ' ')} UTC",
    }
    environment.globals |= {"METRICS": formatting.METRICS, "PREDICTORS": formatting.PREDICTORS}
    return environment


def _format_number(value: float) -> str:
    """Format a number to three significant digits, but never round away part of its integer."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:z.3g}"


def _page_content(run: Run, model: Model) -> dict[str, Any]:
    """Compute everything that the templates show."""
    store, catalog = run.store, catalogs.load(run.store)
    assert isinstance(store, ZarrStore), "Only a study has a report."
    summary, state = models.summary(store, model.number), status(store, ())
    sample = sample_influences(run, catalog, model)
    found = find_populations(model, sample) if sample else []
    diagnostics = run_diagnostics(run, catalog, model, found)
    entries = held_out_predictions(model, catalog)
    by_name = {entry.target.name: entry for entry in entries}
    history = summary["solver"]["history"]
    over_time = diagnostics.evaluation.over_time if diagnostics.evaluation else {}
    recent = state.models[-_RECENT_MODELS:]
    return {
        "title": store.files.root.rstrip("/").rpartition("/")[2],
        "release": version("distreg-dask"),
        "written": catalogs.now(),
        "level": INTERVAL_LEVEL,
        "number": model.number,
        "summary": summary,
        "state": state,
        "roles": [line.split(": ", 1) for line in state.roles],
        "n_features": len(catalog.roles.features),
        "sizes": np.quantile(catalog.bags["size"], [0, 0.5, 1]).tolist() if len(catalog) else None,
        "n_targets": len(model.targets),
        "targets": {
            target.name: _target_section(by_name[target.name], catalog)
            if target.name in by_name
            else None
            for target in model.targets[:MAX_TARGETS]
        },
        "populations": population_sections(model, sample, found, diagnostics.populations),
        "n_labelled": diagnostics.n_labelled,
        "skip_reason": diagnostics.skip_reason,
        "evaluation": diagnostics.evaluation and asdict(diagnostics.evaluation),
        "over_time": {
            name: plots.backtest({name: entries})
            for name, entries in islice(over_time.items(), MAX_TARGETS)
        },
        "advice": diagnostics.advice and _advice_section(diagnostics.advice),
        "map": _map_section(run, catalog, model, entries),
        "convergence": plots.convergence(history) if history else None,
        "history": [e for e in state.models if e in recent or e["model"] == model.number][::-1],
        "runs": runs_section(store),
    }


def _target_section(entry: HeldOutPredictions, catalog: Catalog) -> dict[str, Any]:
    """Return the plot of one target's held-out predictions, and its worst-predicted bags."""
    classes, decimals = entry.target.classes, formatting.decimals_for(entry.errors.max())

    def text(value: Any) -> str:
        return str(classes[value]) if classes else formatting.estimate(value, decimals=decimals)

    worst = [
        {
            "id": catalog.ids[entry.catalog_rows[row]],
            "n_points": int(catalog.bags["size"][entry.catalog_rows[row]]),
            "actual": text(entry.actual[row]),
            "predicted": text(entry.predicted[row]),
            "error": float(entry.errors[row]),
        }
        for row in np.argsort(-entry.errors, kind="stable")[:_WORST_BAGS]
    ]
    return {
        "classes": classes,
        "n_bags": len(entry.catalog_rows),
        "picture": entry.plot(),
        "intervals": entry.bounds is not None,
        "worst": worst,
    }


def _map_section(
    run: Run, catalog: Catalog, model: Model, entries: Sequence[HeldOutPredictions]
) -> dict[str, Any] | None:
    """Return the map of the held-out bags, coloured by the first target, or None if too few."""
    if not entries or len(entries[0].catalog_rows) < 3:
        return None
    target, catalog_rows, values = entries[0].target, entries[0].catalog_rows, entries[0].actual
    coordinates, explained = project_bags(run, catalog, model, catalog_rows[:_MAPPED_BAGS])
    colours, names = plots.CLASS_COLOURS, target.classes
    if len(names) > len(colours):
        names = (*names[: len(colours) - 1], "the others")
    return {
        "picture": plots.bag_map(coordinates, values[:_MAPPED_BAGS], bool(target.classes)),
        "n_bags": len(coordinates),
        "explained": explained,
        "target": target.name,
        "legend": list(zip(names, colours, strict=False)),
    }


def _advice_section(advice: Advice) -> dict[str, Any]:
    """Lay out the learning curves as a table, shaded from the lowest score to the highest."""
    scores = [max(cell["score"], 0.0) for cell in advice.curve]
    low, high = min(scores, default=0.0), max(scores, default=0.0)
    cells = {
        (cell["points"], cell["bags"]): cell | {"shade": (score - low) / max(high - low, 0.1)}
        for cell, score in zip(advice.curve, scores, strict=True)
    }
    return {
        "sentences": advice.sentences,
        "metric": advice.metric,
        "cells": cells,
        "points": sorted({points for points, _ in cells}, reverse=True),
        "bags": sorted({bags for _, bags in cells}),
    }
