"""Prediction at scale, beside the matrix products in it: ``python -m benchmarks.prediction``.

10,000 bags are predicted from a Parquet file, by an exact model of 100,000 bags with 512 features.
The peer only multiplies float64 matrices of those shapes, on every core, in tiles that it reuses.
"""

import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.instruments import Row, comparison, distreg, print_comparisons
from benchmarks.solver import DIM, EMBEDDING, MAX_MODES, POINTS, timed
from distreg_dask import Study
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import slices

TRAINING, FRESH, FEATURES, RUNS = 100_000, 10_000, 512, 3
# A prediction's time does not depend on how well the model fits, so the fit stops at once.
_HASTY = {"kernel": "matern32", "length_scale": 1.0, "ridge": 1e4, "tolerance": 1e-3}


def measure() -> list[Row]:
    """Return the rows of `Study.predict` and of the whole command. Times are medians."""
    rng = np.random.default_rng(0)
    sides = [rng.normal(size=(count, FEATURES)) for count in (FRESH, TRAINING)]
    with tempfile.TemporaryDirectory() as folder, Study(Path(folder, "study")) as study:
        fresh, output = Path(folder, "fresh.parquet"), Path(folder, "predicted.parquet")
        shape = ["--bags", FRESH, "--points", POINTS, "--dim", DIM, "--max-modes", MAX_MODES]
        distreg("simulate", "modes", fresh, *shape, "--seed", 1)
        study.simulate("modes", TRAINING, POINTS, DIM, MAX_MODES)
        study.fit(EMBEDDING, **_HASTY, gram="recompute", preconditioner_rank=0)
        study.close()
        works = [
            partial(study.predict, fresh),
            partial(distreg, "predict", study.location, fresh, "-o", output),
            partial(_multiply, *sides),
        ]
        call, command, products = np.median([[timed(w)[0] for w in works] for _ in range(RUNS)], 0)
    work = f"{FRESH:,} bags against {TRAINING:,}"
    return [
        comparison(f"{name}, {work}", seconds, "its matrix products", products)
        for name, seconds in (("`Study.predict`", call), ("`distreg predict`", command))
    ]


def _multiply(rows: Array, columns: Array) -> None:
    buffer = np.empty(2048**2)
    for first, second in product(slices(len(rows), 2048), slices(len(columns), 2048)):
        left, right = rows[first], columns[second]
        np.matmul(left, right.T, out=buffer[: len(left) * len(right)].reshape(len(left), -1))


if __name__ == "__main__":
    print_comparisons(measure())
