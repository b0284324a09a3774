"""What changes to a fitted study cost, and how a study fares over a month of nightly appends.

python -m benchmarks.incremental --bags 20000 --points 1000 --workers 2

The changes run on a local Dask cluster that is already warm or, with no workers, in this process.
"""

import argparse
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from distreg_dask import Study
from distreg_dask.pipeline.fit.driver import FitResult
from distreg_dask.pipeline.ingest.simulate import Simulation
from distreg_dask.runtime.cluster import connect
from distreg_storage import ZarrStore

Row = dict[str, Any]


def cost(step: str, result: FitResult, first: FitResult) -> Row:
    """Describe a fit's work, with its embedding and tiling time as a share of the first fit's."""
    stages = ("embed", "gram", "solve")
    spent, first_spent = (fit.seconds["embed"] + fit.seconds["gram"] for fit in (result, first))
    return {
        "step": step,
        "bags": result.n_bags,
        **result.computed,
        "passes": result.solver["passes"],
        **{f"{stage}_seconds": round(result.seconds[stage], 2) for stage in stages},
        "embed_and_gram_share": f"{spent / first_spent:.1%}",
        "precision": result.settings["precision"],
    }


def changes(path: Path, bags: int, points: int, client: Any) -> list[Row]:
    """Fit, and then fit again after each kind of change."""
    extra = max(1, bags // 100)
    new, labels = Simulation("modes", bags + extra, points).generate(slice(bags, bags + extra))
    with Study(path, client=client, workers=None if client else 0) as study:
        study.simulate("modes", bags, points)
        first = study.fit("sliced")
        rows = [cost("first fit", first, first)]

        def refit(step: str, **settings: float) -> None:
            rows.append(cost(step, study.fit("sliced", **settings), first))

        study.add(new, targets=pd.DataFrame({"bag": new.ids, "y": labels}))
        refit("add 1%")
        for folder in ("models", "solutions"):
            ZarrStore.at(path).delete(folder)
        refit("the same, solved from cold")
        study.add(targets=pd.DataFrame({"bag": new.ids, "y": labels[::-1]}))
        refit("relabel 1%")
        study.remove(new.ids[::2])
        refit("remove 0.5%")
        refit("ridge × 3", ridge=3 * first.settings["ridge"])
        refit("length scale × 1.5", length_scale=1.5 * first.settings["length_scale"])
    return rows


def month(path: Path, bags: int, points: int, nights: int) -> list[Row]:
    """Each night a fifth of the bags gain a tenth of their first size; then fit, and collect."""
    rng, rows, gain = np.random.default_rng(0), [], max(1, points // 10)
    centres = rng.normal(size=bags)

    def drawn(numbers: np.ndarray, size: int) -> pd.DataFrame:
        owners = np.repeat(numbers, size)
        u, v = rng.normal(centres[owners], 1, (2, len(owners)))
        return pd.DataFrame({"bag": owners, "u": u, "v": v, "y": np.sin(centres[owners])})

    with Study(path, workers=0) as study:
        study.add(drawn(np.arange(bags), points), target="y")
        study.fit("sliced")
        for night in range(1, nights + 1):
            arrivals = drawn(rng.choice(bags, bags // 5, replace=False), gain)
            start = time.perf_counter()
            study.add(arrivals, append=True)
            computed = study.fit("sliced").computed
            study.gc()
            seconds, state = time.perf_counter() - start, study.status()
            row = {
                "step": f"night {night}",
                "bags": state.n_bags,
                "points": state.n_points,
                **computed,
                "seconds": round(seconds, 2),
                **{f"{k}_mb": round(state.disk[k] / 1e6, 1) for k in ("shards", "tiles", "total")},
            }
            rows += [row] if night in (1, nights) or night % 5 == 0 else []
    return rows


def measure(
    bags: int = 20_000,
    points: int = 1000,
    workers: int = 2,
    nightly_bags: int = 1000,
    nightly_points: int = 200,
    nights: int = 30,
) -> list[Row]:
    """Return a row per change to a study, and a row for every fifth night of a smaller one."""
    with tempfile.TemporaryDirectory() as folder:
        with connect(workers, None, None) if workers else nullcontext() as client:
            changes(Path(folder, "warm-up"), 100, 20, client)
            rows = changes(Path(folder, "changes"), bags, points, client)
        return rows + month(Path(folder, "month"), nightly_bags, nightly_points, nights)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag in ("bags", "points", "workers", "nightly-bags", "nightly-points", "nights"):
        parser.add_argument(f"--{flag}", type=int, default=argparse.SUPPRESS)
    measured = measure(**vars(parser.parse_args()))
    for nightly in (False, True):
        table = pd.DataFrame([row for row in measured if ("points" in row) == nightly])
        print(table.to_string(index=False), end="\n\n")
