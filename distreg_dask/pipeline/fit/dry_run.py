"""What a fit would take, from the plan and from timing a few bags. Nothing is written."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distreg_dask.artifacts import catalogs, choices, layouts, shards
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.artifacts.choices import Space
from distreg_dask.artifacts.embeddings import EmbeddingIndex
from distreg_dask.core.arrays import Array, batches
from distreg_dask.core.encoder import Encoder, Geometry
from distreg_dask.core.hilbert import Joint, Vectors
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.search import sample_size
from distreg_dask.core.simd.products import accumulate
from distreg_dask.pipeline.embed import encoders
from distreg_dask.pipeline.embed.bags import SMALL_STUDY
from distreg_dask.pipeline.fit.driver import first_matrix, labels_of
from distreg_dask.pipeline.fit.search import centres_of
from distreg_dask.pipeline.gram.plan import GramPlan, GramShape
from distreg_dask.pipeline.gram.tiles import gram_name
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.budget import INTERPRETER_BYTES, SHARD_TASK_BYTES, bag_bytes, spare_memory
from distreg_dask.runtime.executor import ThreadExecutor, one_blas_thread
from distreg_dask.settings import Settings

_TRIAL_BAGS = 64
_TRIAL_POINTS = 200_000
_TRIAL_SIDE = 512
# Typical, where the rest is measured: a solve's passes, a worker's disk, a search's factorisations.
_PASSES = 25
_READ_BYTES_PER_SECOND = 1.5e9
_WRITE_BYTES_PER_SECOND = 0.5e9
_SEARCH_STEPS = 60


@dataclass(frozen=True)
class Forecast:
    """The plan of a fit.

    Attributes
    ----------
    settings : ``solver``, ``landmarks``, ``precision``, ``gram``, ``block_size`` and ``rank``
    stages : by name, the ``memory`` of all processes together and the new ``disk``, in bytes, and
        the rough ``seconds``
    chosen : whether the views are known. If not, the figures are for every candidate at once
    """

    n_bags: int
    settings: dict[str, Any]
    stages: dict[str, dict[str, float]]
    chosen: bool
    dry_run: bool = True


def forecast(run: Run, settings: Settings, retune: bool = False) -> Forecast:
    """Plan a fit, and refuse it as the fit would if it cannot be done."""
    catalog, executor = catalogs.load(run.store), run.executor
    labelled = np.flatnonzero(labels_of(catalog, settings).labelled)
    trial = in_random_order(catalog, labelled, 0)[:_TRIAL_BAGS]
    trial = np.sort(trial[next(batches(catalog.bags["size"][trial], _TRIAL_POINTS))])
    frozen = choices.frozen_space(run.store, encoders.recipe(catalog.roles, settings.embedding))
    space = None if frozen is None or retune or frozen.outgrown(len(labelled)) else frozen.space
    here = replace(run, executor=ThreadExecutor(slots=1))
    encoder = (
        space.encoder
        if space
        else encoders.compute_encoder(here, catalog, trial, settings.embedding, len(labelled))
    )

    bags = shards.read(run.store, catalog, trial)
    per_point = _seconds(lambda: encoder.embed(bags)) / len(bags.points)
    views = encoder.embed(bags)
    geometry = Geometry(dict.fromkeys(views, 1.0), centres_of(views))
    matrix = first_matrix(settings, len(labelled), geometry.width)
    matrix, fresh = _outstanding(run, space, matrix, catalog.bag_keys[labelled])
    plan = GramPlan.of(
        run.store, executor, matrix, settings.compute.gram, matrix.tile_bytes * (1 - fresh)
    )
    sizes = catalog.bags["size"][_unembedded(run, catalog, encoder)]

    joint = geometry.join(views, matrix.dtype)
    distance, kernel, product, flop = _rates(joint, matrix)
    kept = min(1.0, plan.tile_memory * executor.processes / max(1, matrix.tile_bytes))
    fetch = kernel + (matrix.itemsize / _READ_BYTES_PER_SECOND if plan.stored else distance)
    passes = matrix.entries * (fetch * (kept + (1 - kept) * _PASSES) + product * _PASSES)
    side = matrix.landmarks or plan.rank
    factoring = (8 * side**3 if matrix.landmarks else 4 * matrix.count * side**2) * flop
    new_tiles = matrix.tile_bytes * fresh * plan.stored
    tiling = new_tiles * (distance / matrix.itemsize + 1 / _WRITE_BYTES_PER_SECOND)
    embedded = len(sizes) * sum(view.nbytes for view in views.values()) / len(bags)
    embedded /= 2 if len(catalog) > SMALL_STUDY and geometry.width > 32 else 1
    sampled, points = sample_size(len(labelled)), int(catalog.bags["size"].sum())

    def stage(
        worker: float, driver: float, disk: float, shared: float, serial: float = 0
    ) -> dict[str, float]:
        memory = worker * executor.processes + driver - INTERPRETER_BYTES * (not executor.remote)
        return {
            "memory": int(memory),
            "disk": int(disk),
            "seconds": shared / executor.slots + serial,
        }

    row_bytes = shards.row_bytes(catalog.roles)
    largest = bag_bytes(executor, catalog.bags["size"], row_bytes, len(encoder.points.names))
    spare_memory(executor, largest)
    threads = executor.slots / executor.processes
    reader, idle = (
        INTERPRETER_BYTES + threads * max(SHARD_TASK_BYTES, largest),
        INTERPRETER_BYTES + 1000 * len(catalog),
    )
    stages = {}
    if space is None:
        reading = 2 * points * row_bytes / _READ_BYTES_PER_SECOND
        stages["survey"] = stage(reader, idle, 0, reading)
        matrices = 8 * sampled * (sampled * (2 * len(views) + 8) + 3 * geometry.width)
        stages["search"] = stage(
            reader, idle + matrices, 0, 0, _SEARCH_STEPS * 2 * sampled**3 * flop
        )
    stages["embed"] = stage(
        max(reader, plan.worker_peak - plan.kept), idle, embedded, sizes.sum() * per_point
    )
    stages["gram"] = stage(
        plan.worker_peak - plan.kept + plan.block_memory, idle, new_tiles, tiling
    )
    stages["solve"] = stage(plan.worker_peak, plan.driver_peak, 0, passes, factoring)
    resolved = {
        "solver": "landmarks" if matrix.landmarks else "exact",
        "landmarks": matrix.landmarks or None,
        "precision": matrix.dtype,
        "gram": plan.source,
        "block_size": matrix.block_size,
        "rank": None if matrix.landmarks else plan.rank,
    }
    return Forecast(
        len(labelled),
        resolved,
        stages,
        space is not None or settings.embedding.embedding is not None,
    )


def _unembedded(run: Run, catalog: Catalog, encoder: Encoder) -> Array:
    return np.asarray(~EmbeddingIndex.of(run.store, encoder).holds(catalog.bag_keys))


def _outstanding(
    run: Run, space: Space | None, matrix: GramShape, wanted: Array
) -> tuple[GramShape, float]:
    """The matrix as it is stored, if it is, and the share of its entries still to compute."""
    for dtype in ("float64", "float32"):
        if space and (found := layouts.last(run.store, gram_name(space, dtype))):
            held = float(np.isin(wanted, found[1].bag_keys).mean())
            stored = replace(matrix, dtype=dtype, block_size=found[1].block_size)
            return stored, 1 - held ** (1 if matrix.landmarks else 2)
    return matrix, 1.0


def _rates(joint: Joint, matrix: GramShape) -> tuple[float, float, float, float]:
    """One thread's seconds per distance, kernel entry, product entry and float64 operation."""
    side, rng = _TRIAL_SIDE if matrix.width else len(joint), np.random.default_rng(0)
    # Random vectors of the same width: the few trial bags, repeated, would all be duplicates.
    if matrix.width:
        rows, columns = (
            Vectors(rng.random((side, matrix.width)).astype(matrix.dtype)) for _ in range(2)
        )
        distance = _seconds(lambda: rows.squared_distances(columns, matrix.dtype))
    else:
        distance = _seconds(lambda: joint.squared_distances(joint[:], matrix.dtype))
    square = rng.random((_TRIAL_SIDE, _TRIAL_SIDE))
    tile = square.astype(matrix.dtype)
    vectors, first = np.ones((2, 2 * _TRIAL_SIDE)), slice(0, _TRIAL_SIDE)
    kernel = _seconds(lambda: Kernel("laplace", 1.0).apply(tile, vectors[0], vectors[0]))
    product = _seconds(
        lambda: accumulate(tile, first, slice(_TRIAL_SIDE, None), vectors, 0 * vectors)
    )
    flop = _seconds(lambda: square @ square) / (2 * _TRIAL_SIDE**3)
    return distance / side**2, kernel / tile.size, product / tile.size, flop


def _seconds(work: Callable[[], object]) -> float:
    """The time of a second call on one thread: the first loads compiled code."""
    with one_blas_thread():
        work()
        start = time.perf_counter()
        work()
        return time.perf_counter() - start
