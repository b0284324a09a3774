"""The memory, disk and time that a fit would take, from its plan and from timing a few bags."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from distreg_dask.artifacts import catalogs, frozen_encoders, keys, layouts, shards
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.artifacts.choices import Space
from distreg_dask.artifacts.embeddings import EmbeddingIndex
from distreg_dask.core.arrays import Array, batches
from distreg_dask.core.encoder import Encoder, Geometry
from distreg_dask.core.hilbert import Coordinates, Joint
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.labels import Labels
from distreg_dask.core.local.partition import OVERLAP
from distreg_dask.core.search import sample_size
from distreg_dask.core.simd.products import accumulate
from distreg_dask.core.solver.preconditioners import DirectPreconditioner
from distreg_dask.core.table import is_among
from distreg_dask.pipeline.embed import encoders
from distreg_dask.pipeline.embed.bags import NARROW_VIEW, SMALL_STUDY
from distreg_dask.pipeline.embed.freezing import frozen_key
from distreg_dask.pipeline.fit.freshness import Freshness
from distreg_dask.pipeline.fit.inputs import labels_of, note_change_of_kind
from distreg_dask.pipeline.fit.local.cover import PATCH_BAGS
from distreg_dask.pipeline.fit.local.solve import MOST_TASK_BYTES, solve_bytes
from distreg_dask.pipeline.fit.precision import default_dtype
from distreg_dask.pipeline.fit.search import centres_of
from distreg_dask.pipeline.fit.solvers import planned_solver
from distreg_dask.pipeline.gram.exact import QUICK_TO_FACTORISE
from distreg_dask.pipeline.gram.plan import (
    GramPlan,
    GramShape,
    held_for_bags,
    landmark_count,
)
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.budget import INTERPRETER_BYTES, SHARD_TASK_BYTES, bag_bytes, spare_memory
from distreg_dask.runtime.executor import ThreadExecutor, one_blas_thread
from distreg_dask.settings import Settings

_TRIAL_BAGS = 64
_TRIAL_POINTS = 200_000
_TRIAL_SIDE = 512
# These are typical values, since they cannot be measured in a moment.
_PASSES = 25
_READ_BYTES_PER_SECOND = 1.5e9
_WRITE_BYTES_PER_SECOND = 0.5e9
_SEARCH_STEPS = 60


@dataclass(frozen=True)
class Forecast:
    """The plan of a fit that has not been run.

    Attributes
    ----------
    n_bags : int
        The number of labelled bags.
    settings : dict
        ``solver``, ``landmarks``, ``precision``, ``gram``, ``block_size`` and the preconditioner's
        first ``rank``, which is the number of bags if the whole matrix is to be factorised.
    stages : dict
        By stage, the bytes of ``memory`` of all processes together and of new ``disk``, and the
        rough ``seconds``.
    chosen : bool
        Whether the views are known. If not, the figures are for every candidate view at once.
    notes : list of str
        What the fit would say of its choices, such as why it makes them again.
    """

    n_bags: int
    settings: dict[str, Any]
    stages: dict[str, dict[str, float]]
    chosen: bool
    dry_run: bool = True
    notes: list[str] = field(default_factory=list)


def refuse_if_too_large(run: Run, catalog: Catalog, labels: Labels, settings: Settings) -> None:
    """Refuse, before any work, a fit that would not fit however narrow its embedding is."""
    used = encoders.used_columns(catalog.roles, settings.embedding.ignore)
    columns, stored = len(used.numeric) + len(used.categorical), shards.row_bytes(catalog.roles)
    spare_memory(run.executor, bag_bytes(run.executor, catalog.bags["size"], stored, columns))
    # The layout is not known yet, so if any tile is stored, all may be.
    present = np.inf if run.store.children(keys.TILES) else 0.0
    if settings.regression.solver != "local":
        shape = _initial_shape(catalog, labels, settings, width=0)
        GramPlan.of(run.store, run.executor, shape, settings.compute.gram, present)


def forecast(run: Run, settings: Settings, retune: bool = False) -> Forecast:
    """Plan a fit without writing anything, and refuse it as the fit would if it cannot be done."""
    catalog, executor = catalogs.load(run.store), run.executor
    labels = labels_of(catalog, settings)
    labelled = np.flatnonzero(labels.labelled)
    refuse_if_too_large(run, catalog, labels, settings)
    note_change_of_kind(run, settings)
    decision = Freshness(run, catalog, labels, settings).decide(retune)
    for note in decision.notes:
        run.note(note)
    trial = in_random_order(catalog, labelled, 0)[:_TRIAL_BAGS]
    affordable = min(_TRIAL_POINTS, shards.SHARD_BYTES // shards.row_bytes(catalog.roles))
    trial = np.sort(trial[next(batches(catalog.bags["size"][trial], affordable))])
    space, asked = decision.space, settings.embedding
    if space is not None:
        encoder = space.encoder
    elif not retune and (frozen := frozen_encoders.read(run.store, frozen_key(catalog, asked))):
        encoder = frozen.for_fit(len(catalog))
    else:
        here = replace(run, executor=ThreadExecutor(executor.memory, slots=1))
        encoder, _ = encoders.compute_encoder(here, catalog, trial, asked, len(labelled))
    encoders.require_memory(run, catalog, np.arange(len(catalog)), encoder.points)

    bags = shards.read(run.store, catalog, trial)
    per_point = _seconds(lambda: encoder.embed(bags)) / len(bags.points)
    views = encoder.embed(bags)
    geometry = Geometry(dict.fromkeys(views, 1.0), centres_of(views))
    shape = _initial_shape(catalog, labels, settings, geometry.width)
    shape = replace(shape, all_coordinates=geometry.all_coordinates)
    solver = planned_solver(settings.regression, len(labelled), decision.tuning)
    if solver is None:
        run.note("The fit will also try local solves, which take more time if they are chosen.")
    if solver == "local":  # The largest matrix is that of one patch, and none is stored.
        side, source, new_share = min(len(labelled), PATCH_BAGS), "recompute", 0.0
        shape = replace(shape, n_bags=side, block_size=side, dtype="float64", landmarks=0)
    else:
        shape, new_share = _remaining_work(run, space, shape, catalog.bag_keys[labelled])
        source = settings.compute.gram
    plan = GramPlan.of(run.store, executor, shape, source, shape.tile_bytes * (1 - new_share))
    sizes = catalog.bags["size"][_unembedded(run, catalog, encoder)]

    joint = geometry.join(views, shape.dtype)
    distance, kernel, product, flop = _measure_rates(joint, shape)
    cached_share = min(1.0, plan.tile_memory * executor.processes / max(1, shape.tile_bytes))
    fetch = kernel + (shape.itemsize / _READ_BYTES_PER_SECOND if plan.stored else distance)
    passes = shape.entries * (
        fetch * (cached_share + (1 - cached_share) * _PASSES) + product * _PASSES
    )
    asked_rank, count = settings.regression.preconditioner_rank, shape.n_bags
    if shape.landmarks:
        rank, factoring = None, 8 * shape.landmarks**3 * flop
    elif asked_rank is None and _is_factorised(labels, plan):
        rank, factoring = count, count**3 * flop
    else:
        rank = min(count, plan.preconditioner.rank if asked_rank is None else asked_rank)
        factoring = 4 * count * rank**2 * flop
    shared_factoring = factoring * (plan.preconditioner.row_bytes > 0)
    new_tiles = shape.tile_bytes * new_share * plan.stored
    tiling = new_tiles * (distance / shape.itemsize + 1 / _WRITE_BYTES_PER_SECOND)
    embedded = len(sizes) * sum(view.nbytes for view in views.values()) / len(bags)
    embedded /= 2 if len(catalog) > SMALL_STUDY and geometry.width > NARROW_VIEW else 1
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
    threads = executor.slots / executor.processes
    reader, idle = (
        INTERPRETER_BYTES + threads * max(SHARD_TASK_BYTES, largest),
        INTERPRETER_BYTES + shape.bag_bytes,
    )
    stages = {}
    if space is None:
        reading = 2 * points * row_bytes / _READ_BYTES_PER_SECOND
        stages["survey"] = stage(reader, idle, 0, reading)
    if decision.tuning is None:
        matrices = 8 * sampled * (sampled * (2 * len(views) + 8) + 3 * geometry.width)
        stages["search"] = stage(
            reader, idle + matrices, 0, 0, _SEARCH_STEPS * 2 * sampled**3 * flop
        )
    stages["embed"] = stage(
        max(reader, plan.worker_peak - plan.cached), idle, embedded, sizes.sum() * per_point
    )
    stages["gram"] = stage(
        plan.worker_peak - plan.cached + plan.block_memory, idle, new_tiles, tiling
    )
    stages["solve"] = stage(
        plan.worker_peak,
        plan.driver_peak,
        0,
        passes + shared_factoring,
        factoring - shared_factoring,
    )
    resolved = {
        "solver": "landmarks" if shape.landmarks else "exact",
        "landmarks": shape.landmarks or None,
        "precision": shape.dtype,
        "gram": plan.source,
        "block_size": shape.block_size,
        "rank": rank,
    }
    if solver == "local":
        members, side = OVERLAP * len(labelled), shape.n_bags
        held = min(MOST_TASK_BYTES, 2 * members * geometry.width * 8 / executor.slots)
        worker = INTERPRETER_BYTES + threads * (solve_bytes(side) + held)
        solutions = members * 8 * (2 * labels.matrix.shape[1] + 1)
        seconds = members * side * (distance / 2 + kernel + side * flop)
        stages["solve"] = stage(worker, idle + 2 * solutions, solutions, seconds)
        del stages["gram"]
        resolved |= {"solver": solver, "gram": "none", "block_size": None, "rank": None}
    return Forecast(
        len(labelled),
        resolved,
        stages,
        space is not None or settings.embedding.embedding is not None,
        notes=list(run.notes),
    )


def _initial_shape(catalog: Catalog, labels: Labels, settings: Settings, width: int) -> GramShape:
    """Return the shape of the Gram matrix that a first fit would start with."""
    n_labelled, held = int(labels.labelled.sum()), held_for_bags(catalog, labels.matrix.shape[1])
    dtype = settings.regression.precision or default_dtype(n_labelled)
    block_size = settings.compute.block_size or layouts.default_block_size(n_labelled)
    landmarks = landmark_count(settings.regression, n_labelled)
    return GramShape(n_labelled, width, block_size, dtype, landmarks, bag_bytes=held)


def _is_factorised(labels: Labels, plan: GramPlan) -> bool:
    """Return whether the exact solve will factorise the whole matrix, however easy that is."""
    count, sizes = int(labels.labelled.sum()), [len(rows) for rows, _ in labels.patterns()]
    spare = plan.preconditioner.spare
    return count <= QUICK_TO_FACTORISE and DirectPreconditioner.is_affordable(sizes, count, spare)


def _unembedded(run: Run, catalog: Catalog, encoder: Encoder) -> Array:
    index = EmbeddingIndex.of(run.store, keys.view_folders(encoder))
    return np.asarray(~index.holds(catalog.bag_keys))


def _remaining_work(
    run: Run, space: Space | None, shape: GramShape, wanted: Array
) -> tuple[GramShape, float]:
    """Return the stored matrix's shape, if there is one, and the share of it still to compute."""
    for dtype in ("float64", "float32"):
        if space and (found := layouts.newest(run.store, keys.gram_name(space.name, dtype))):
            held = float(is_among(wanted, found[1].bag_keys).mean())
            stored = replace(shape, dtype=dtype, block_size=found[1].block_size)
            return stored, 1 - held ** (1 if shape.landmarks else 2)
    return shape, 1.0


def _measure_rates(joint: Joint, shape: GramShape) -> tuple[float, float, float, float]:
    """Time one thread per distance, kernel entry, product entry and float64 operation."""
    side, rng = _TRIAL_SIDE if shape.width else len(joint), np.random.default_rng(0)
    # Random coordinates are timed, since repeating the few trial bags would give only duplicates.
    if kinds := [type(part) for part in joint.parts if isinstance(part, Coordinates)]:
        rows, columns = (
            kinds[-1](rng.random((side, shape.width)).astype(shape.dtype)) for _ in range(2)
        )
        distance = _seconds(lambda: rows.squared_distances(columns, shape.dtype))
    else:
        distance = _seconds(lambda: joint.squared_distances(joint[:], shape.dtype))
    square = rng.random((_TRIAL_SIDE, _TRIAL_SIDE))
    tile = square.astype(shape.dtype)
    vectors, first = np.ones((2, 2 * _TRIAL_SIDE)), slice(0, _TRIAL_SIDE)
    kernel = _seconds(lambda: Kernel("laplace", 1.0).apply(tile, vectors[0], vectors[0]))
    product = _seconds(
        lambda: accumulate(tile, first, slice(_TRIAL_SIDE, None), vectors, 0 * vectors)
    )
    flop = _seconds(lambda: square @ square) / (2 * _TRIAL_SIDE**3)
    return distance / side**2, kernel / tile.size, product / tile.size, flop


def _seconds(work: Callable[[], object]) -> float:
    """Time a second call on one thread, since the first loads compiled code."""
    with one_blas_thread():
        work()
        start = time.perf_counter()
        work()
        return time.perf_counter() - start
