"""What compiling costs the first add and fit after installing: ``python -m benchmarks.first_fit``.

Each study has 200 bags, and is added and fitted twice by the commands, in fresh folders. The first
time starts from an empty cache of compiled code. Times are the CPU seconds of all processes.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.instruments import cpu_seconds_of_children, distreg, hardware
from distreg_dask.core.simulate import modes

BAGS = 200


def _points(sizes: np.ndarray, dim: int, rng: np.random.Generator) -> pd.DataFrame:
    """Draw Gaussian bags, with the spread of each in the column ``y``."""
    owners, spreads = np.repeat(np.arange(BAGS), sizes), rng.uniform(0.5, 2, BAGS)
    points = rng.normal(size=(len(owners), dim)) * spreads[owners, None]
    return pd.DataFrame(points).add_prefix("x").assign(bag=owners, y=spreads[owners])


def _modes(folder: Path, rng: np.random.Generator) -> list[object]:
    bags, y = modes(np.arange(BAGS), 100)
    table = pd.DataFrame(bags.points).add_prefix("x")
    table = table.assign(bag=np.repeat(bags.ids, bags.sizes), y=np.repeat(y, bags.sizes))
    table.to_parquet(folder / "points.parquet")
    return [folder / "points.parquet"]


def _weighted(folder: Path, rng: np.random.Generator) -> list[object]:
    table = _points(rng.integers(2, 9, BAGS), 4, rng)
    table["kind"] = rng.choice(list("abcde"), len(table))
    table["share"] = rng.uniform(0.1, 1, len(table))
    table.to_csv(folder / "points.csv", index=False)
    return [folder / "points.csv", "--weight", "share"]


def _classes(folder: Path, rng: np.random.Generator) -> list[object]:
    table = _points(rng.integers(300, 700, BAGS), 12, rng)
    table["y"] = pd.cut(table["y"], 3, labels=["narrow", "middling", "wide"]).astype(str)
    table.to_csv(folder / "points.csv", index=False)
    return [folder / "points.csv"]


STUDIES = {"modes": _modes, "weighted": _weighted, "classes": _classes}


def _add_and_fit(study: Path, data: list[object], workers: int) -> float:
    start = cpu_seconds_of_children()
    distreg("add", study, *data, "--bag", "bag", "--target", "y")
    distreg("fit", study, "--workers", workers)
    return cpu_seconds_of_children() - start


def main() -> None:
    """Print a row for each kind of study and count of workers."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 2])
    arguments = parser.parse_args()
    print(hardware())
    print("| study | workers | first | second | ratio |\n| --- | --- | --- | --- | --- |")
    for name in arguments.studies:
        for workers in arguments.workers:
            with tempfile.TemporaryDirectory() as temporary:
                folder = Path(temporary)
                data = STUDIES[name](folder, np.random.default_rng(0))
                os.environ["NUMBA_CACHE_DIR"] = str(folder / "cache")
                first, second = (_add_and_fit(folder / run, data, workers) for run in "ab")
            cells = f"{first:.1f} s | {second:.1f} s | {first / second:.1f}×"
            print(f"| {name} | {workers} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
