"""What Zarr, Dask and start-up cost: ``python -m benchmarks.stages``."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.instruments import Row, comparison, print_comparisons
from distreg_dask import SlicedWasserstein, Study
from distreg_dask.cluster import DaskExecutor, connect
from distreg_dask.pipeline import catalog as catalogs
from distreg_dask.pipeline import shards
from distreg_dask.pipeline.embed import embed
from distreg_dask.pipeline.executor import InProcess, one_blas_thread
from distreg_dask.pipeline.pieces import EMBEDDINGS
from distreg_dask.pipeline.run import Run
from distreg_dask.pipeline.survey import survey
from distreg_dask.settings import EmbeddingSettings
from distreg_storage import ZarrStore

BAGS, POINTS, DIM = 10_000, 1000, 16


def measure() -> list[Row]:
    """One row per comparison."""
    return [*_embedding_stage(), _start_up()]


def _embedding_stage() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        Study(folder, workers=0).simulate("modes", BAGS, POINTS, DIM)
        store = ZarrStore.at(folder)
        catalog, everything = catalogs.load(store), np.arange(BAGS)
        settings = EmbeddingSettings(embedding=SlicedWasserstein(64, 64))
        encoder = survey(Run(store, InProcess()), catalog, everything, settings)
        raw = shards.read(store, catalog, everything[:2000])
        batches, view = (
            [*map(encoder.encode, encoder.points.batches(raw))],
            encoder.views["embedding"],
        )
        with one_blas_thread():
            bare = (
                _best(lambda: [view.embedding.transform(bags, view.state) for bags in batches])
                / 2000
            )

        staged = {}
        for workers in (1, 2):
            with connect(workers, None, None) as client:
                run, times = Run(store, DaskExecutor(client)), []
                for _ in range(3):
                    store.delete(EMBEDDINGS)
                    times.append(_best(partial(embed, run, catalog, encoder, everything), 1))
                staged[workers] = min(times) / BAGS
    work = "embedding stage per bag, sliced 64×64, d=16"
    return [
        comparison(f"{work}, one worker", staged[1], "the bare kernel", bare, 0.8),
        comparison(f"{work}, two workers", staged[2], "one worker", staged[1], 1.7),
    ]


def _start_up() -> Row:
    def command(*words: object) -> float:
        return _best(
            lambda: subprocess.run([*map(str, words)], check=True, capture_output=True), 10
        )

    ours = command(Path(sys.executable).with_name("distreg"), "--help")
    return comparison(
        "distreg --help", ours, "import numpy", command(sys.executable, "-c", "import numpy"), 1 / 3
    )


def _best(work: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    print_comparisons(measure())
