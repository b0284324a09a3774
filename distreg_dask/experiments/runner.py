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
from distreg_dask.experiments.design import Experiment, ExperimentSummary, JsonRow
from distreg_dask.output import PathOrUrl, atomic_write
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.executor import Executor, ThreadExecutor
from distreg_dask.runtime.monitor import Monitor
from distreg_dask.workspace import translate_storage_errors
from distreg_storage import DamagedError, Store, ZarrStore, fingerprint

EXPERIMENTS = {
    module.EXPERIMENT.name: module.EXPERIMENT for module in (modes, rates, bias, entropy)
}


@dataclass(frozen=True)
class ExperimentResult:
    """The result of `run_experiment`. Every field is a JSON value.

    Attributes
    ----------
    name : str
        The experiment's name.
    computed, reused : int
        The number of cells that this call measured, and that it found stored in the folder.
    tables, figures : list of str
        The CSV and PNG files that it wrote.
    findings : list of str
        The main results, as lines of text.
    summary : list of dict
        The rows of ``NAME-summary.csv``, which averages over the repetitions.
    """

    name: str
    computed: int
    reused: int
    tables: list[str]
    figures: list[str]
    findings: list[str]
    summary: list[JsonRow]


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
    """Run one of the paper's experiments, and write its tables and figures to a folder.

    Each cell of the experiment's grid is stored as it finishes, so a second call computes only the
    cells that are missing.

    Parameters
    ----------
    name : {"modes", "rates", "bias", "entropy"}
        The experiment to run.
    folder : path or URL
        Where to write. Only this process needs to reach it, and the workers do not.
    quick : bool, default False
        Use a small grid that takes seconds, instead of the full one.
    executor : Executor, optional
        Where the cells are measured. By default they run in this process.
    monitor : Monitor, optional
        Receives the progress.
    repetitions : int, optional
        How many seeds to measure each cell with, instead of the preset's number.
    published_scores : path, optional
        For ``modes``, a CSV file of the authors' scores to compare with. By default it is
        ``published/mode_counting.csv`` under ``$DISTREG_DATA``, if that exists.
    **axes
        A value or a list of values for ``embedding``, ``bags``, ``points``, ``dim`` or
        ``max_modes``, instead of the preset's.

    Returns
    -------
    ExperimentResult
        The summary table, the main results in words, and the files that were written.

    Examples
    --------
    >>> import tempfile
    >>> from distreg_dask.experiments import run_experiment
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     result = run_experiment("bias", folder, quick=True, embedding="mean")
    >>> round(result.summary[0]["sd_slope"], 1)  # The noise of a mean falls as 1/√N.
    -0.5
    """
    experiment = _find_experiment(name, published_scores)
    cells = experiment.cells(quick, repetitions, axes)
    with translate_storage_errors():
        store = ZarrStore.at(folder)
        if os.path.isfile(store.files.root):
            raise InputError(f"{store.files.root} is a file. Give --output a folder.")
        run = Run(store, executor or ThreadExecutor(), monitor or Monitor())
        rows = run.stage("measure", partial(_measure_cells, run, experiment, cells))
    summary = experiment.summarise(rows)
    tables, figures = _write_outputs(f"{os.fspath(folder).rstrip('/')}/{name}", rows, summary)
    computed = run.computed["cells"]
    records = json.loads(summary.table.to_json(orient="records", double_precision=15))
    return ExperimentResult(
        name, computed, len(cells) - computed, tables, figures, summary.findings, records
    )


def _find_experiment(name: str, published_scores: PathOrUrl | None) -> Experiment:
    """Return the experiment called `name`. That of ``modes`` is given the published scores."""
    if name not in EXPERIMENTS:
        raise InputError(f"There is no experiment {name!r}. {suggestion(name, EXPERIMENTS)}")
    if name == "modes":
        summarise = partial(modes.summarise, published=published.load(published_scores))
        return replace(modes.EXPERIMENT, summarise=summarise)
    if published_scores is not None:
        raise InputError("Only the experiment 'modes' has published scores. Leave out --published.")
    experiment: Experiment = EXPERIMENTS[name]
    return experiment


def _measure_cells(run: Run, experiment: Experiment, cells: list[JsonRow]) -> pd.DataFrame:
    """Measure and store the cells that are missing, and return the rows of all the cells."""
    keys = [
        f"cells/{experiment.name}-{fingerprint(experiment.version, cell)}.json" for cell in cells
    ]
    results = [_read_cell(run.store, key) for key in keys]
    missing = [index for index, rows in enumerate(results) if rows is None]
    tasks = [cells[index] for index in missing]
    costs = [np.sum(cell.get("bags", 1)) * np.sum(cell["points"]) for cell in tasks]
    measured = run.map("Measuring", partial(_measure_cell, experiment), tasks, costs)
    for index, rows in zip(missing, measured, strict=True):
        run.store.write(keys[index], {"cell": cells[index], "rows": rows})
        run.computed["cells"] += 1
        results[index] = rows
    pairs = zip(cells, results, strict=True)
    return pd.DataFrame([cell | row for cell, rows in pairs for row in rows or ()])


def _measure_cell(experiment: Experiment, cell: JsonRow) -> list[JsonRow]:
    return experiment.measure_cell(**cell)


def _read_cell(store: Store, key: str) -> list[JsonRow] | None:
    """Return a cell's stored rows, or None if they are missing or damaged."""
    with suppress(DamagedError):
        return (store.read(key) or {}).get("rows")
    return None


def _write_outputs(
    stem: str, rows: pd.DataFrame, summary: ExperimentSummary
) -> tuple[list[str], list[str]]:
    tables = {f"{stem}.csv": rows, f"{stem}-summary.csv": summary.table}
    for location, table in tables.items():
        with atomic_write(location) as file:
            table.to_csv(file, index=False)
    figures = {f"{stem}{suffix}.png": figure for suffix, figure in summary.figures.items()}
    for location, figure in figures.items():
        with atomic_write(location) as file:
            figure.savefig(file, format="png")
    return list(tables), list(figures)
