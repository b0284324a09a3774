"""Test errors of the default fit, beside those of LightGBM on aggregates.

DISTREG_DATA=FOLDER python -m benchmarks.rival [TASK ...]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.instruments import distreg
from benchmarks.rival import trees
from benchmarks.rival.tasks import TASKS, Task
from distreg_dask import Study
from distreg_dask.core.arrays import Array

_HEADINGS = ("RMSE", "LightGBM's", "Ratio", "MAE", "LightGBM's", "Fit", "Memory", "LightGBM's fit")


def predict(task: Task, train: Array, test: Array) -> tuple[Array, float, int]:
    """Return the predictions of the `test` bags, and the seconds and peak bytes of the fit."""
    seen, unseen = (
        task.points[task.points.bag.isin(task.labels.bag[mask])] for mask in (train, test)
    )
    weight = "weight" if "weight" in task.points else None
    with tempfile.TemporaryDirectory() as folder:
        with Study(path := Path(folder, "study")) as study:
            study.add(seen, bag="bag", weight=weight, targets=task.labels[train], target="y")
        _, seconds, peak = distreg("fit", path)
        with Study(path) as study:
            predicted = study.predict(unseen).set_index("bag").y
    return predicted[task.labels.bag[test].astype(str)].to_numpy(), seconds, peak


def measure(task: Task) -> tuple[float, list[str]]:
    """Return the ratio of the two RMSEs, over all the splits, and the cells under `_HEADINGS`."""
    y, start = task.labels.y.to_numpy(), time.perf_counter()
    table = trees.aggregates(task.points).loc[task.labels.bag].to_numpy(float)
    theirs = [trees.predict(table[train], y[train], table[test]) for train, test in task.splits]
    their_seconds = (time.perf_counter() - start) / len(task.splits)
    ours, seconds, peaks = zip(*(predict(task, *split) for split in task.splits), strict=True)
    actual = np.concatenate([y[test] for _, test in task.splits])
    errors = pd.DataFrame([np.concatenate(each) - actual for each in (ours, theirs)]).T
    rmse, mae = (errors**2).mean() ** 0.5, errors.abs().mean()
    cells = [f"{figure:#.3g}" for figure in (*rmse, rmse[0] / rmse[1], *mae)]
    costs = [f"{np.mean(seconds):.0f} s", f"{max(peaks) / 1e9:.1f} GB", f"{their_seconds:.1f} s"]
    return rmse[0] / rmse[1], [*cells, *costs]


def main() -> None:
    """Print a row of a Markdown table for each task, and the geometric mean of the ratios."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(TASKS)}")
    names = parser.parse_args().tasks or list(TASKS)
    for name in set(names) - set(TASKS):
        parser.error(f"there is no task {name!r}; choose from {', '.join(TASKS)}")
    print("| Task |", " | ".join(_HEADINGS), "|")
    ratios = []
    for name in names:
        ratio, cells = measure(TASKS[name]())
        ratios.append(ratio)
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)
    print(f"The geometric mean of the ratios is {np.exp(np.log(ratios).mean()):.3f}.")


if __name__ == "__main__":
    main()
