"""Test errors beside boosted trees on aggregates, on tasks where each column has its own meaning.

    DISTREG_DATA=FOLDER python -m benchmarks.rival [TASK ...] [--embeddings auto marginal]

The trees are the ``boosted_trees`` baseline of `Study.evaluate`. The materials have their published
split, of which the validation part is not used. They are credited in docs/accuracy.md.
"""

import argparse
import os
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from distreg_dask import Bags, Study
from distreg_dask.core.arrays import Array

Task = tuple[Bags, pd.DataFrame]  # The table has the columns bag, y and split.


def few_columns_matter() -> Task:
    """Draw 1,600 bags of 30 normal columns, of which two set the label."""
    rng = np.random.default_rng(0)
    means, deviations = rng.normal(size=(1600, 30)), rng.uniform(0.5, 2, (1600, 30))
    points = rng.normal(means[:, None], deviations[:, None], (1600, 100, 30))
    return _simulated(points, 2 * np.log(deviations[:, 0]) + np.sin(2 * means[:, 1]))


def log_normal() -> Task:
    """Draw 1,200 bags of skewed points, labelled by the spread of one column's logarithm."""
    rng = np.random.default_rng(0)
    y, z = rng.uniform(0.5, 2, 1200), rng.normal(size=(1200, 100, 4))
    z[:, :, 0] *= y[:, None]
    return _simulated(np.exp(2 * (z + rng.normal(0, 0.5, (1200, 1, 4)))), y)


def rare_population() -> Task:
    """Draw 400 bags, labelled by the percentage, up to 3, of their points that lie apart."""
    rng = np.random.default_rng(0)
    y, points = rng.uniform(0, 3, 400), rng.normal(size=(400, 1000, 12))
    points[np.arange(1000) < 10 * y[:, None], :3] += (2.5, 2.5, -2.5)
    return _simulated(points + rng.normal(0, 0.3, (400, 1, 12)), y)


def _simulated(points: Array, y: Array) -> Task:
    bags, split = Bags.from_arrays(points), np.where(np.arange(len(y)) % 4, "train", "test")
    return bags, pd.DataFrame({"bag": bags.ids, "y": y, "split": split})


def compounds(name: str) -> Task:
    """Read a set of materials. A compound is a bag of its elements, weighted by their shares."""
    folder = Path(os.environ["DISTREG_DATA"], "materials")
    elements = pd.read_csv(folder / "elements.csv", index_col="element")
    table = pd.read_csv(folder / f"{name}.csv.gz", keep_default_na=False)
    table = table[table.split.isin(["train", "test"])]
    properties = dict(zip(elements.index, elements.fillna(elements.median()).values, strict=True))
    terms = [re.findall(r"([A-Z][a-z]?)([\d.]*)", formula) for formula in table.formula]
    amounts = [np.array([float(amount or 1) for _, amount in each]) for each in terms]
    bags = Bags.from_arrays(
        [np.array([properties[element] for element, _ in each]) for each in terms],
        weights=[amount / amount.sum() for amount in amounts],
    )
    return bags, pd.DataFrame({"bag": bags.ids, "y": table.target, "split": table.split})


MATERIALS = ("bulk_modulus", "shear_modulus", "band_gap", "formation_energy", "oqmd_band_gap")
TASKS: dict[str, Callable[[], Task]] = {
    **{task.__name__: task for task in (few_columns_matter, log_normal, rare_population)},
    **{name: partial(compounds, name) for name in MATERIALS},
}


def measure(task: Task, embeddings: list[str]) -> list[float]:
    """Return the test RMSE with each embedding, and then that of the trees."""
    with tempfile.TemporaryDirectory() as folder, Study(folder) as study:
        study.add(task[0], targets=task[1], target="y")
        runs = [study.evaluate(name, split="split").scores["y"] for name in embeddings]
    return [*(run["model"]["rmse"] for run in runs), runs[0]["boosted_trees"]["rmse"]]


def main() -> None:
    """Print a row of a Markdown table for each task."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(TASKS)}")
    parser.add_argument("--embeddings", nargs="+", default=["auto", "marginal"])
    given = parser.parse_args()
    for name in set(given.tasks) - set(TASKS):
        parser.error(f"there is no task {name!r}; choose from {', '.join(TASKS)}")
    print("| task |", " | ".join(given.embeddings), "| boosted trees |")
    for name in given.tasks or TASKS:
        errors = measure(TASKS[name](), given.embeddings)
        print(f"| {name} |", " | ".join(f"{error:.3g}" for error in errors), "|", flush=True)


if __name__ == "__main__":
    main()
