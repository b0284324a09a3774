"""What ten times each dimension of the input costs: ``python -m benchmarks.growth``.

Each study is added and fitted with the default settings, in a new process that has already done so
for a tiny study of the same kind. Its CPU time therefore leaves out starting Python, importing and
compiling, which would flatter the ratio. Its memory is the peak of that whole process.
"""

import argparse
import resource
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.instruments import Row, hardware
from distreg_dask import DistregWarning, Study

Writer = Callable[[Path, int], Row]  # It writes points into a folder, and returns options of `add`.


def _table(bags: int, points: int, dim: int) -> pd.DataFrame:
    """Draw Gaussian bags. The column ``y`` is the mean of the first coordinate."""
    rng, owners = np.random.default_rng(0), np.repeat(np.arange(bags), points)
    means = rng.normal(size=(bags, dim))
    values = (means[owners] + rng.normal(size=(len(owners), dim))).astype(np.float32)
    table = pd.DataFrame(values).add_prefix("x").copy()
    return table.assign(bag=owners, y=means[owners, 0])


def _columns(folder: Path, count: int) -> Row:
    _table(200, 20, count).to_parquet(folder / "points.parquet")
    return {"target": "y"}


def _categories(folder: Path, count: int) -> Row:
    table = _table(400, 50, 2)
    codes = np.random.default_rng(1).integers(count, size=len(table))
    table.assign(kind=[f"k{code}" for code in codes]).to_parquet(folder / "points.parquet")
    return {"target": "y"}


def _targets(folder: Path, count: int) -> Row:
    table, rng = _table(1000, 10, 4), np.random.default_rng(1)
    means = table.groupby("bag").mean().filter(like="x")
    values = np.sin(means.to_numpy() @ rng.normal(0, 0.5, (4, count)))
    values[rng.random(values.shape) < 0.3] = np.nan
    labels = pd.DataFrame(values, means.index).add_prefix("y")
    table.drop(columns="y").join(labels, "bag").to_parquet(folder / "points.parquet")
    return {"target": list(labels)}


def _classes(folder: Path, count: int) -> Row:
    table = _table(2000, 10, 4)
    table["y"] = pd.qcut(table["y"], count, [f"c{code}" for code in range(count)]).astype(str)
    table.to_parquet(folder / "points.parquet")
    return {"target": "y"}


def _files(folder: Path, count: int) -> Row:
    table = _table(5000, 10, 4) if count > 100 else _table(200, 10, 4)
    for number, part in table.groupby(table["bag"] % count):
        part.to_csv(folder / f"{number}.csv", index=False)
    return {"target": "y"}


# Each dimension has its writer, and the smaller of its two counts. A column may have up to 10,000
# categories, and a target up to 256 classes.
DIMENSIONS: dict[str, tuple[Writer, int]] = {
    "columns": (_columns, 800),
    "categories": (_categories, 1000),
    "targets": (_targets, 10),
    "classes": (_classes, 25),
    "files": (_files, 500),
}


def _add_and_fit(inputs: list[tuple[Path, Row]], memory: str) -> tuple[float, float, float]:
    """Add and fit each input. Return the last one's CPU seconds for both, and the peak bytes."""
    warnings.simplefilter("ignore", DistregWarning)
    for folder, options in inputs:
        with tempfile.TemporaryDirectory() as place:
            study, start = Study(place, workers=0, memory=memory), time.process_time()
            study.add(folder, **options)
            added = time.process_time()
            study.fit()
            times = added - start, time.process_time() - added
    return *times, 1024.0 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(write: Writer, count: int, tiny: int, memory: str) -> tuple[float, float, float]:
    """Return the CPU seconds of `add` and of `fit`, and the peak bytes, at a `count`."""
    with (
        tempfile.TemporaryDirectory() as first,
        tempfile.TemporaryDirectory() as second,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        inputs = [
            (Path(folder), pool.submit(write, Path(folder), size).result())
            for folder, size in ((first, tiny), (second, count))
        ]
        return pool.submit(_add_and_fit, inputs, memory).result()


def main() -> None:
    """Print a row for each dimension."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dimensions", nargs="+", choices=DIMENSIONS, default=list(DIMENSIONS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies every count")
    parser.add_argument("--memory", default="2GB")
    arguments = parser.parse_args()
    print(f"{hardware()}, --memory {arguments.memory}")
    print("| dimension | counts | add | fit | ratio | peak memory |\n" + "| --- " * 6 + "|")
    for name in arguments.dimensions:
        write, usual = DIMENSIONS[name]
        count = round(usual * arguments.scale)
        small, large = (
            measure(write, n, usual // 5, arguments.memory) for n in (count, 10 * count)
        )
        cells = [
            name,
            f"{count:,}, {10 * count:,}",
            *(f"{small[step]:.1f} s, {large[step]:.1f} s" for step in (0, 1)),
            f"{sum(large[:2]) / sum(small[:2]):.1f}×",
            f"{small[2] / 1e9:.1f} GB, {large[2] / 1e9:.1f} GB",
        ]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
