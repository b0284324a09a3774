"""What `explain` finds, and what it costs beside `predict`.

    DISTREG_DATA=FOLDER python -m benchmarks.explain [planted] [shuffled] [cost] [memory]

The data sets are credited in docs/accuracy.md.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.instruments import distreg, hardware
from benchmarks.rival.tasks import compounds
from distreg_dask import Bags, Study

# Each type that is planted, and the marker that it is known by.
MARKERS = {"MAST": "Tryptase", "NEUT": "MPO", "BCELL": "CD20", "CD8T": "CD8", "ENDO": "CD31"}


def read_cells(folder: str | Path) -> pd.DataFrame:
    """Read the cells of breast tissue, each with its markers and its ``CellType``."""
    return pd.read_parquet(Path(folder, "breast_cells/cells.parquet"))


def cohort(cells: pd.DataFrame, kind: str, bags: int, size: int, seed: int) -> pd.DataFrame:
    """Draw patients from the cells of other types. In every second one, 1% are of this `kind`."""
    rng, is_kind = np.random.default_rng(seed), cells.CellType == kind
    bag = np.arange(bags).repeat(size)
    planted = (bag % 2 == 1) & (np.arange(bags * size) % 100 == 0)
    own, others = (rng.choice(np.flatnonzero(mask), len(bag)) for mask in (is_kind, ~is_kind))
    table = cells.iloc[np.where(planted, own, others)].reset_index(drop=True)
    return table.assign(bag=bag + bags * seed, y=np.where(bag % 2, "ill", "well"))


def fitted(folder: Path, points: Any, options: dict[str, Any], **settings: Any) -> Study:
    """Return a new study of some points, which works in this process, with a model."""
    study = Study(tempfile.mkdtemp(dir=folder), workers=0)
    study.add(points, **options)
    study.fit(**settings)
    return study


def planted(folder: Path) -> Iterator[str]:
    """Rank the cells of held-out ill patients, with default models of three cohorts each."""
    cells = read_cells(os.environ["DISTREG_DATA"])
    for kind, marker in MARKERS.items():
        scores, named, stable = [], 0, 0
        for seed in range(3):
            study = fitted(folder, cohort(cells, kind, 60, 1000, seed), _CELLS)
            new = cohort(cells, kind, 60, 1000, seed + 3).query("y == 'ill'")
            scores.append(roc_auc_score(new.CellType == kind, study.explain(new).y_influence_ill))
            first = study.populations()[0]
            named += first.of_class == "ill" and first.name.startswith(f"{marker} high")
            stable += bool(first.stable)
        yield f"{kind} | {min(scores):.3f} to {max(scores):.3f} | {named} of 3 | {stable} of 3"


def shuffled(folder: Path) -> Iterator[str]:
    """Count the populations that are called stable when the labels mean nothing."""
    cells, found = read_cells(os.environ["DISTREG_DATA"]), []
    for seed, kind in enumerate([*MARKERS] * 4):
        table = cohort(cells, kind, 60, 1000, seed)
        labels = np.random.default_rng(seed).permutation(table.y.to_numpy()[::1000])
        found += fitted(folder, table.assign(y=labels.repeat(1000)), _CELLS).populations()
    count = sum(bool(each.stable) for each in found)
    yield f"20 cohorts with shuffled labels | {count} of {len(found)} populations are stable"


def cost(folder: Path) -> Iterator[str]:
    """Time both on the same new bags: from a Parquet file to another, and in memory."""
    cells = read_cells(os.environ["DISTREG_DATA"])
    train, new = (cohort(cells, "MAST", n, 1000, seed) for seed, n in enumerate([100, 600]))
    yield _ratios("600 bags of 1,000 cells, default", folder, fitted(folder, train, _CELLS), new)
    for name in ("sliced", "marginal", "mean"):
        study = fitted(folder, train, _CELLS, embedding=name)
        yield _ratios(f"the same, `{name}`", folder, study, new)
    study = fitted(folder, train, _CELLS, embedding="sinkhorn")
    yield _ratios("100 bags of 1,000 cells, `sinkhorn`", folder, study, new[:100_000])
    study = fitted(folder, train[::5], _CELLS, embedding="exact")
    yield _ratios("100 bags of 200 cells, `exact`", folder, study, new[:100_000:5])
    study = fitted(folder, train.assign(y=(train.bag % 5).map("c{}".format)), _CELLS)
    yield _ratios("600 bags of 1,000 cells, 5 classes", folder, study, new)

    small = [cohort(cells, "MAST", 4000, 20, seed) for seed in range(2)]
    for count in (2, 10):
        classes = pd.qcut(small[0].groupby("bag").CD45.transform("mean"), count, labels=False)
        study = fitted(folder, small[0].assign(y=classes.map("c{}".format)), _CELLS)
        yield _ratios(
            f"4,000 bags of 20 cells against as many, {count} classes", folder, study, small[1]
        )

    task = compounds("band_gap")
    labels, points = task.labels[task.splits[0][0]], task.points
    known, options = points[points.bag.isin(labels.bag)], {"weight": "weight", "targets": labels}
    study = fitted(folder, known, options)
    new = points[~points.bag.isin(labels.bag)]
    yield _ratios(f"{new.bag.nunique():,} compounds against 19,330", folder, study, new)
    study.fit(solver="local")
    yield _ratios("the same, local solves", folder, study, new)


def memory(folder: Path) -> Iterator[str]:
    """Run both commands on input that is larger than their budget."""
    cells = read_cells(os.environ["DISTREG_DATA"])
    study = fitted(folder, cohort(cells, "MAST", 100, 1000, 0), _CELLS)
    (files := folder / "new").mkdir()
    for seed in range(40):
        cohort(cells, "MAST", 50, 5000, seed).to_parquet(files / f"{seed}.parquet")
    for verb in ("predict", "explain"):
        flags = "--workers", 0, "--memory", "1GB", "-o", folder / f"{verb}.parquet"
        _, seconds, peak = distreg(verb, study.location, files, *flags)
        yield f"`{verb}`, 10⁷ cells in 1 GB | {seconds:.1f} s | {peak / 1e9:.2f} GB"


def _ratios(name: str, folder: Path, study: Study, points: pd.DataFrame) -> str:
    points = points.drop(columns=["y", "CellType"], errors="ignore")
    points.to_parquet(file := folder / "new.parquet")
    bags = Bags.from_frame(points, weight="weight" if "weight" in points else None)
    output = folder / "out.parquet"
    pairs = (
        [
            partial(f, file, output=output)
            for f in (study.write_predictions, study.write_explanation)
        ],
        [partial(f, bags) for f in (study.predict, study.explain)],
    )
    # The two take turns, so that a slow spell of the machine affects them alike.
    times = [np.min([[*map(_seconds, pair)] for _ in range(3)], axis=0) for pair in pairs]
    return " | ".join([name, *(f"{b / a:.1f}× ({b:.2f} s)" for a, b in times)])


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


_CELLS = {"target": "y", "ignore": "CellType"}

if __name__ == "__main__":
    parts = {part.__name__: part for part in (planted, shuffled, cost, memory)}
    if "DISTREG_DATA" not in os.environ or not parts.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    print(hardware())
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            for row in parts[part](Path(scratch)):
                print(f"| {row} |", flush=True)
