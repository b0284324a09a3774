"""Running an experiment: compute the cells that are missing, then write tables and figures."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from distreg_dask.errors import InputError, suggestion
from distreg_dask.experiments import bias, entropy, modes, published, rates
from distreg_dask.experiments.design import Experiment, Row, Summary
from distreg_dask.output import PathOrUrl, replacing
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.executor import Executor, ThreadExecutor
from distreg_dask.runtime.monitor import Monitor
from distreg_dask.workspace import explained
from distreg_storage import DamagedError, Store, ZarrStore, fingerprint

EXPERIMENTS = {
    module.EXPERIMENT.name: module.EXPERIMENT for module in (modes, rates, bias, entropy)
}


@dataclass(frozen=True)
class ExperimentResult:
    """What an experiment found. Every field is a JSON value.

    Attributes
    ----------
    computed, reused : the cells that this call measured, and those that it found in the folder
    tables, figures : the CSV and PNG files that it wrote
    findings : the results, for a person
    summary : the rows of the last table, which averages over repetitions
    """

    name: str
    computed: int
    reused: int
    tables: list[str]
    figures: list[str]
    findings: list[str]
    summary: list[Row]


def run_experiment(
    name: str,
    folder: PathOrUrl,
    quick: bool = False,
    executor: Executor | None = None,
    monitor: Monitor | None = None,
    *,
    repetitions: int | None = None,
    published_scores: PathOrUrl | None = None,
    **axes: Any,
) -> ExperimentResult:
    """Run ``modes``, ``rates``, ``bias`` or ``entropy``, reusing the cells that a folder holds.

    Parameters
    ----------
    folder : a path or URL, which only this process needs to reach
    quick : use the preset that takes seconds
    executor : where cells are measured; by default in this process
    published_scores : for ``modes``, a CSV of the authors' scores. By default it is
        ``published/mode_counting.csv`` under ``$DISTREG_DATA``, if that is there
    axes : values to use for ``embedding``, ``bags``, ``points``, ``dim`` or ``max_modes``
    """
    experiment = _prepared(name, published_scores)
    cells = experiment.cells(quick, repetitions, axes)
    with explained():
        store = ZarrStore.at(folder)
        if os.path.isfile(store.files.root):
            raise InputError(f"{store.files.root} is a file. Give --output a folder.")
        run = Run(store, executor or ThreadExecutor(), monitor or Monitor())
        rows = run.stage("measure", partial(_measure, run, experiment, cells))
    summary = experiment.summarise(rows)
    tables, figures = _write(f"{os.fspath(folder).rstrip('/')}/{name}", rows, summary)
    computed = run.computed["cells"]
    records = json.loads(summary.table.to_json(orient="records", double_precision=15))
    return ExperimentResult(
        name, computed, len(cells) - computed, tables, figures, summary.findings, records
    )


def _prepared(name: str, published_scores: PathOrUrl | None) -> Experiment:
    if name not in EXPERIMENTS:
        raise InputError(f"There is no experiment {name!r}. {suggestion(name, EXPERIMENTS)}")
    if name == "modes":
        summarise = partial(modes.summarise, published=published.load(published_scores))
        return replace(modes.EXPERIMENT, summarise=summarise)
    if published_scores is not None:
        raise InputError("Only the experiment 'modes' has published scores. Leave out --published.")
    experiment: Experiment = EXPERIMENTS[name]
    return experiment


def _measure(run: Run, experiment: Experiment, cells: list[Row]) -> pd.DataFrame:
    keys = [
        f"cells/{experiment.name}-{fingerprint(experiment.version, cell)}.json" for cell in cells
    ]
    results = [_stored(run.store, key) for key in keys]
    missing = [index for index, rows in enumerate(results) if rows is None]
    tasks = [cells[index] for index in missing]
    costs = [np.sum(cell.get("bags", 1)) * np.sum(cell["points"]) for cell in tasks]
    measured = run.map("Measuring", partial(_cell, experiment), tasks, costs)
    for index, rows in zip(missing, measured, strict=True):
        run.store.write(keys[index], {"cell": cells[index], "rows": rows})
        run.computed["cells"] += 1
        results[index] = rows
    pairs = zip(cells, results, strict=True)
    return pd.DataFrame([cell | row for cell, rows in pairs for row in rows or ()])


def _cell(experiment: Experiment, cell: Row) -> list[Row]:
    return experiment.measure(**cell)


def _stored(store: Store, key: str) -> list[Row] | None:
    with suppress(DamagedError):
        return (store.read(key) or {}).get("rows")
    return None


def _write(stem: str, rows: pd.DataFrame, summary: Summary) -> tuple[list[str], list[str]]:
    tables = {f"{stem}.csv": rows, f"{stem}-summary.csv": summary.table}
    for location, table in tables.items():
        with replacing(location) as file:
            table.to_csv(file, index=False)
    figures = {f"{stem}{suffix}.png": figure for suffix, figure in summary.figures.items()}
    for location, figure in figures.items():
        with replacing(location) as file:
            figure.savefig(file, format="png")
    return list(tables), list(figures)
