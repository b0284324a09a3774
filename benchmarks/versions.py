"""Count the bytes that small changes write to a study of many bags.

    python -m benchmarks.versions [BAGS] [--changes N]

The study has labelled bags of 1 to 5 points. A change's bytes are the sizes of all the files that
it creates or replaces in the study, with both copies of the catalog's segment and of the manifest.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from distreg_dask import Study


def long_table(first: int, count: int) -> pd.DataFrame:
    random = np.random.default_rng(first)
    sizes = random.integers(1, 6, count)
    ids = [f"bag-{number}" for number in range(first, first + count)]
    table = pd.DataFrame({"bag": ids, "y": random.normal(size=count)})
    return table.loc[table.index.repeat(sizes)].assign(x=random.normal(size=sizes.sum()))


def bytes_written(folder: Path, change: Callable[[], object]) -> int:
    def files() -> set[tuple[Path, int, int]]:
        states = ((path, path.stat()) for path in folder.rglob("*") if path.is_file())
        return {(path, state.st_mtime_ns, state.st_size) for path, state in states}

    before = files()
    change()
    return sum(size for _, _, size in files() - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bags", nargs="?", type=float, default=1e6)
    parser.add_argument("--changes", type=int, default=1, help="how many single bags to add")
    arguments = parser.parse_args()
    bags = int(arguments.bags)

    with tempfile.TemporaryDirectory(prefix="distreg-versions-") as scratch:
        folder = Path(scratch, "study")
        study = Study(folder, workers=0)
        study.add(long_table(0, bags), target="y")
        print(f"{bags:,} bags, whose catalog takes {study.status().disk['catalogs']:,} bytes")
        added = [
            bytes_written(folder, partial(study.add, long_table(bags + index, 1)))
            for index in range(arguments.changes)
        ]
        print(f"add one bag       {max(added):9,} bytes, the most of {len(added)}")
        ids = [f"bag-{number}" for number in np.linspace(0, bags - 1, 20).astype(int)]
        labels = pd.DataFrame({"bag": ids[:10], "y": np.arange(10.0)})
        for name, change in {
            "relabel ten bags": partial(study.add, targets=labels),
            "remove ten bags": partial(study.remove, ids[10:]),
        }.items():
            print(f"{name:17} {bytes_written(folder, change):9,} bytes")


if __name__ == "__main__":
    main()
