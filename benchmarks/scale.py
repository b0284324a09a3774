"""Large studies on a small machine: ``python -m benchmarks.scale FOLDER [PART ...]``.

Each command runs as a process of its own on two Dask workers, and the memory of all its processes
is added up. The figures collect in ``FOLDER/runs.json``; with no part named, all are run, and a
cost model and a plot are made from them. It needs Linux, and 50 GB of disk.
"""

import argparse
import json
import os
import shutil
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.optimize import nnls

from benchmarks.instruments import Row, distreg, hardware
from distreg_dask.pipeline.gram.plan import landmark_count
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_dask.settings import RegressionSettings
from distreg_storage import ZarrStore

DIM, MAX_MODES, HELD_OUT = 2, 10, 10_000
COMPUTE = ["--workers", 2, "--memory", "2.2GB"]
MODEL = ["--embedding", "sliced", "--kernel", "gaussian", "--length-scale", "1"]
MODEL += ["--set", "embedding.n_directions=32", "--set", "embedding.n_quantiles=16"]


def simulate(
    out: Path, bags: int, points: int, seed: int = 0, dim: int = DIM
) -> tuple[Row, float, int]:
    shape = ["--bags", bags, "--points", points, "--dim", dim, "--max-modes", MAX_MODES]
    return distreg("simulate", "modes", out, *shape, "--seed", seed, *COMPUTE)


def fit_and_score(
    folder: Path, bags: int, solver: str, dim: int = DIM, ridge: object = 1e-5
) -> Row:
    """Simulate, fit and predict. Smaller studies hold the first bags of larger ones."""
    study, fresh, out = (
        folder / "study",
        folder / f"fresh-{dim}.parquet",
        folder / "predicted.parquet",
    )
    shutil.rmtree(study, ignore_errors=True)
    if not fresh.exists():
        simulate(fresh, HELD_OUT, 100, seed=1, dim=dim)
    _, simulating, simulate_peak = simulate(study, bags, 100, dim=dim)
    memory = "2.5GB" if bags > 100_000 else "2.2GB"  # The plan refuses a million bags with less.
    flags = [*MODEL, "--ridge", ridge, "--set", f"regression.solver={solver}"]
    flags += ["--workers", 2, "--memory", memory]
    flags += ["--set", "regression.tolerance=1e-4"] if solver == "exact" else []
    plan = distreg("fit", study, *flags, "--dry-run")[0]["stages"]
    fit, fitting, fit_peak = distreg("fit", study, *flags)
    reading = _reading_times(study)
    _, predicting, predict_peak = distreg("predict", study, fresh, "-o", out, *COMPUTE)
    truth = pd.read_parquet(fresh, columns=["bag", "y"]).drop_duplicates()["y"].to_numpy()
    row = {
        "bags": bags,
        "solver": solver,
        "landmarks": fit["settings"]["landmarks"],
        "gram": f"{fit['settings']['gram']}, {fit['settings']['precision']}",
        "dim": dim,
        "passes": fit["solver"]["passes"],
        "pass_seconds": fit["solver"]["pass_seconds"],
        "ridge": fit["settings"]["ridge"],
        "seconds": {
            "simulate": simulating,
            **fit["seconds"],
            "fit": fitting,
            "predict": predicting,
        },
        "planned_seconds": sum(stage["seconds"] for stage in plan.values()),
        "reading_tiles": reading,
        "peak": max(simulate_peak, fit_peak, predict_peak),
        "fit_peak": fit_peak,
        "planned_peak": max(stage["memory"] for stage in plan.values()),
        "rmse": float(np.sqrt(np.mean((pd.read_parquet(out)["y"] - truth) ** 2))),
    }
    shutil.rmtree(study)
    return row


def _reading_times(study: Path) -> Row:
    """Return the seconds that two threads take only to read and check every stored tile."""
    store = ZarrStore.at(study)
    keys = [key for name in store.children("tiles") for key in store.children(name)]

    def read() -> float:
        start = time.perf_counter()
        for _ in ThreadExecutor(slots=2).map(lambda key: len(store.get(key)), keys):
            pass
        return time.perf_counter() - start

    os.sync()
    for path in filter(Path.is_file, (study / "tiles").rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return {"from_disk": read(), "cached": min(read(), read())}


def add_and_embed(folder: Path, points: int) -> Row:
    """Time `add` and a fit of 1,000 bags, whose cost at these sizes is that of embedding them."""
    study, file = folder / "study", folder / "points.parquet"
    shutil.rmtree(study, ignore_errors=True)
    simulate(file, 1000, points, dim=8)
    _, adding, add_peak = distreg("add", study, file, "--target", "y")
    fit, _, fit_peak = distreg("fit", study, *MODEL, "--ridge", 1e-5, *COMPUTE)
    shutil.rmtree(study)
    file.unlink()
    embedding = fit["seconds"]["survey"] + fit["seconds"]["embed"]
    return {
        "points": 1000 * points,
        "add": adding,
        "embed": embedding,
        "add_peak": add_peak,
        "fit_peak": fit_peak,
    }


def long_bag(folder: Path, dim: int, memory: str) -> Row:
    """Embed a bag of ten million points among small ones, with each embedding, on one worker."""
    study, file = folder / "study", folder / "points.parquet"
    shutil.rmtree(study, ignore_errors=True)
    for bags, points, seed in ((1, 10_000_000, 0), (30, 200, 1)):
        simulate(file, bags, points, seed, dim)
        table = pd.read_parquet(file)
        table.assign(bag=table["bag"].astype(str) + f"-{seed}").to_parquet(file)
        distreg("add", study, file, "--target", "y")
    row: Row = {"columns": dim, "memory": memory}
    for embedding in ("sliced", "mean", "sinkhorn"):
        flags = ["--embedding", embedding, "--workers", 1, "--memory", memory]
        plan = distreg("fit", study, *flags, "--dry-run")[0]["stages"]
        fit, _, peak = distreg("fit", study, *flags)
        planned = max(stage["memory"] for stage in plan.values())
        row[embedding] = {"embed": fit["seconds"]["embed"], "peak": peak, "planned_peak": planned}
    shutil.rmtree(study)
    file.unlink()
    return row


def _terms(bags: float, landmarks: float | None, passes: float) -> list[float]:
    entries = bags * landmarks if landmarks else bags**2 / 2
    return [1, bags, entries, entries * passes]


def summarise(runs: list[Row], picture: Path) -> None:
    """Fit seconds = a + b·bags + c·entries + d·entries·passes, extrapolate, and plot."""
    fits = [run for run in runs if (run.get("dim"), run.get("ridge")) == (DIM, 1e-5)]
    seconds = np.array([run["seconds"]["fit"] for run in fits])
    terms = (
        np.array([_terms(run["bags"], run["landmarks"], run["passes"]) for run in fits])
        / seconds[:, None]
    )
    costs = nnls(terms / terms.max(axis=0), np.ones(len(fits)))[0] / terms.max(axis=0)
    print(
        "cost model:",
        ", ".join(f"{cost:.2g}" for cost in costs),
        f"(largest error {np.abs(terms @ costs - 1).max():.0%})",
    )

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    time_axes, memory_axes = figure.subplots(1, 2, sharex=True)
    for solver, bags in (("exact", 10**6), ("landmarks", 10**8)):
        own = sorted((run for run in fits if run["solver"] == solver), key=lambda run: run["bags"])
        landmarks = landmark_count(RegressionSettings(solver=solver), bags)
        needs = _terms(bags, landmarks, own[-1]["passes"])
        print(
            f"estimate, {bags:,} bags, {solver}: {costs @ needs / 3600:.1f} h, "
            f"{4 * needs[2] / 1e12:.1f} TB of tiles"
        )
        sizes = [run["bags"] for run in own]
        time_axes.loglog(sizes, [run["seconds"]["fit"] for run in own], "o-", label=solver)
        memory_axes.semilogx(sizes, [run["fit_peak"] / 1e9 for run in own], "o-")
    time_axes.set(xlabel="bags", ylabel="seconds for distreg fit")
    memory_axes.set(xlabel="bags", ylabel="peak GB, all processes", ylim=(0, None))
    time_axes.legend(frameon=False)
    figure.savefig(picture, dpi=100)


PARTS = {
    "exact": [partial(fit_and_score, bags=n, solver="exact") for n in (10_000, 30_000, 100_000)],
    "wide": [partial(fit_and_score, bags=100_000, solver="exact", dim=16)],
    "landmarks": [partial(fit_and_score, bags=100_000, solver="landmarks")],
    "million": [partial(fit_and_score, bags=1_000_000, solver="landmarks")],
    "tuned": [
        partial(fit_and_score, bags=100_000, solver="exact", ridge="auto"),
        partial(fit_and_score, bags=1_000_000, solver="landmarks", ridge="auto"),
    ],
    "long": [
        partial(long_bag, dim=dim, memory=memory) for dim, memory in ((2, "1.5GB"), (8, "2.5GB"))
    ],
    "points": [partial(add_and_embed, points=points) for points in (10_000, 100_000)],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=[*PARTS, "summary"])
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    record = arguments.folder / "runs.json"
    runs = json.loads(record.read_text()) if record.exists() else {}
    print(hardware())
    for part in arguments.parts:
        if part == "summary":
            summarise(list(runs.values()), arguments.folder / "scaling.png")
            continue
        for index, measure in enumerate(PARTS[part]):
            runs[f"{part}-{index}"] = measure(arguments.folder)
            print(json.dumps(runs[f"{part}-{index}"]), flush=True)
            record.write_text(json.dumps(runs))
