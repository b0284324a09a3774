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
from distreg_dask.artifacts import catalogs, shards
from distreg_dask.artifacts.keys import EMBEDDINGS
from distreg_dask.pipeline.embed.bags import embed
from distreg_dask.pipeline.embed.encoders import fit_encoder
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.cluster import connect
from distreg_dask.runtime.dask_executor import DaskExecutor
from distreg_dask.runtime.executor import ThreadExecutor, one_blas_thread
from distreg_dask.settings import EmbeddingSettings
from distreg_storage import ZarrStore

BAGS, POINTS, DIM = 10_000, 1000, 16


def measure() -> list[Row]:
    """Return one row per comparison."""
    return [*_embedding_stage(), _start_up()]


def _embedding_stage() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        Study(folder, workers=0).simulate("modes", BAGS, POINTS, DIM)
        store = ZarrStore.at(folder)
        catalog, everything = catalogs.load(store), np.arange(BAGS)
        settings = EmbeddingSettings(embedding=SlicedWasserstein(64, 64))
        encoder = fit_encoder(Run(store, ThreadExecutor()), catalog, everything, settings)
        raw = shards.read(store, catalog, everything)
        batches, view = (
            [encoder.encode(raw[rows]) for rows in encoder.points.cuts(raw)],
            encoder.views["embedding"],
        )

        def bare() -> float:
            with one_blas_thread():
                return _best(lambda: [view.embedding.transform(b, view.state) for b in batches], 1)

        def staged(client: object) -> float:
            store.delete(EMBEDDINGS)
            return _best(
                partial(embed, Run(store, DaskExecutor(client)), catalog, encoder, everything), 1
            )

        # The three take turns, so that a slow spell of the machine affects them alike.
        with connect(1, None, None) as one, connect(2, None, None) as two:
            alone, single, double = (
                np.min([(bare(), staged(one), staged(two)) for _ in range(4)], axis=0) / BAGS
            )
    work = "embedding stage per bag, sliced 64×64, d=16"
    return [
        comparison(f"{work}, one worker", single, "the bare kernel", alone),
        comparison(f"{work}, two workers", double, "one worker", single),
    ]


def _start_up() -> Row:
    def command(*words: object) -> float:
        return _best(
            lambda: subprocess.run([*map(str, words)], check=True, capture_output=True), 10
        )

    ours = command(Path(sys.executable).with_name("distreg"), "--help")
    return comparison(
        "distreg --help", ours, "import numpy", command(sys.executable, "-c", "import numpy")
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
