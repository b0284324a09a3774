"""The plan for a Gram matrix: what is cached, read from disk or recomputed on each pass."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.solver.vecchia import neighbourhood_bytes
from distreg_dask.errors import InputError, in_bytes
from distreg_dask.runtime.budget import (
    INTERPRETER_BYTES,
    SHARD_TASK_BYTES,
    cache_room,
    spare_memory,
)
from distreg_dask.runtime.executor import Executor
from distreg_dask.settings import RegressionSettings
from distreg_storage import Store, ZarrStore

# Beyond this many labelled bags, ``auto`` does not solve exactly.
LARGEST_EXACT_STUDY = 150_000
# Beside the catalog, the driver holds this much for each bag (its key in the layout, and its place
# in the random order), and this much for each of its labels or classes (as given, held out, centred
# and sent). An exact solve also has the vectors of every ridge's iteration.
_BAG_BYTES, _LABEL_BYTES, _EXACT_BAG_BYTES = 50, 60, 800

_MAX_RANK = 4096
_FACTOR_SHARE = 0.6  # The most of the workers' cache that the preconditioner may take from tiles.
# Up to this many bags the preconditioner takes less time than the trips to the workers would. The
# driver then holds it, and caches the embeddings too if they are within the size below.
_FEW_BAGS = 8192
_MAX_DRIVER_EMBEDDING_BYTES = 50_000_000


def landmark_count(settings: RegressionSettings, n_labelled: int) -> int:
    """Return how many of the labelled bags are landmarks, or 0 if the fit has none."""
    wanted = settings.landmarks is not None or n_labelled > LARGEST_EXACT_STUDY
    if not (settings.solver == "landmarks" or (settings.solver == "auto" and wanted)):
        return 0
    # The default grows in steps, so that a growing study keeps its landmarks and their tiles.
    return min(n_labelled, settings.landmarks or 4096 * math.ceil(math.sqrt(n_labelled) / 1500))


def held_for_bags(catalog: Catalog, label_columns: int) -> int:
    """Estimate the bytes that the driver of a fit holds for a study's bags and their labels."""
    return catalog.nbytes + len(catalog) * (_BAG_BYTES + _LABEL_BYTES * label_columns)


@dataclass(frozen=True)
class GramShape:
    """The size of a Gram matrix.

    Attributes
    ----------
    width : the total length of a bag's views that have coordinates
    landmarks : their number, or 0 if the whole upper triangle exists
    all_coordinates : whether every view has coordinates, so that distances are cheap
    bag_bytes : what the driver holds for all the bags, whatever the solver: see `held_for_bags`
    """

    n_bags: int
    width: int
    block_size: int
    dtype: str
    landmarks: int = 0
    all_coordinates: bool = True
    bag_bytes: int = 0

    @property
    def entries(self) -> float:
        """The number of entries in all its tiles."""
        if self.landmarks:
            return self.landmarks * (self.n_bags - self.landmarks)
        return self.n_bags * (self.n_bags + min(self.n_bags, self.block_size)) / 2

    @property
    def itemsize(self) -> int:
        """The bytes of an entry."""
        return np.dtype(self.dtype).itemsize

    @property
    def embedding_bytes(self) -> int:
        """The bytes of all its bags' vectors."""
        return self.n_bags * self.width * self.itemsize

    @property
    def tile_bytes(self) -> int:
        """The bytes of all its tiles."""
        return int(self.entries * self.itemsize)

    @property
    def task_bytes(self) -> int:
        """The working memory of a task: two blocks as they are read and joined, and a few tiles."""
        side = min(self.n_bags, self.block_size)
        column = self.landmarks * (side * self.itemsize + 16 * self.landmarks)
        return side * (self.width * (16 + 2 * self.itemsize) + side * 20) + column


@dataclass(frozen=True)
class PreconditionerPlan:
    """The size of the exact solve's preconditioner, and where its factor is held.

    Attributes
    ----------
    rank, max_rank : the rank that it starts with, and the greatest to which it may grow
    blocked : whether the workers hold the factor, each for its own blocks, or else the driver
    driver_bytes : the most that it takes in the driver
    spare : how much of that is free, at the first rank, for neighbourhoods or whole factorisations
    row_bytes : what one row of the factor takes in each worker's cache
    """

    rank: int
    max_rank: int
    blocked: bool
    driver_bytes: float
    spare: float
    row_bytes: float

    @classmethod
    def of(
        cls, shape: GramShape, executor: Executor, budget: float, room: int
    ) -> PreconditionerPlan:
        """Plan the largest that fits in the driver's `budget`, and in a worker's cache's `room`."""
        count, blocked = shape.n_bags, shape.n_bags > _FEW_BAGS
        ranks = np.arange(min(_MAX_RANK, count) + 1)
        usual = min(len(ranks) - 1, max(128, int(4 * math.sqrt(count))))
        # The driver has a square matrix for each system, and the pivots' embeddings or else the
        # factor with a copy of it.
        per_row = shape.width * shape.itemsize if blocked else count * 2 * (shape.itemsize + 4)
        in_driver = ranks * (64 * ranks + per_row)
        fits = in_driver <= budget
        row_bytes = blocked * (not shape.landmarks) * shape.itemsize * count / executor.processes
        if blocked:
            # A task has one block of the factor in float64, and a few square matrices.
            in_task = ranks * (12 * shape.block_size + 24 * ranks)
            tenth = executor.memory * executor.processes / executor.slots / 10
            fits &= in_task <= max(SHARD_TASK_BYTES, shape.task_bytes, tenth)
            fits &= ranks * row_bytes <= _FACTOR_SHARE * room
        max_rank = max(min(32, count), int(fits.sum()) - 1)
        rank = min(usual, max_rank)
        wanted = in_driver[rank] + neighbourhood_bytes(count, 2 * rank, shape.itemsize)
        driver_bytes = float(max(in_driver[max_rank], min(wanted, budget)))
        return cls(rank, max_rank, blocked, driver_bytes, driver_bytes - in_driver[rank], row_bytes)


@dataclass(frozen=True)
class GramPlan:
    """How one Gram matrix is held. All sizes are bytes per process.

    Attributes
    ----------
    source : ``memory``, ``disk`` or ``recompute``: where a pass finds the tiles that are not cached
    stored : whether tiles are written to the study
    room : what a process can cache, for this run and any others together
    tile_memory, block_memory : the most that this run caches of tiles, and of embeddings
    cached : what it is expected to cache in all
    driver_has_blocks : whether the driver caches the embeddings too, and works on them itself
    worker_peak, driver_peak : the most memory that a worker, and the driver, should take
    """

    source: str
    stored: bool
    room: int
    tile_memory: int
    block_memory: int
    cached: int
    preconditioner: PreconditionerPlan
    driver_has_blocks: bool
    worker_peak: int
    driver_peak: int

    @classmethod
    def of(
        cls,
        store: Store | None,
        executor: Executor,
        shape: GramShape,
        source: str,
        present: float = 0,
    ) -> GramPlan:
        """Plan for tiles that may go in `store`, which has `present` bytes of them already.

        `source` is the user's ``--gram``. Raises `InputError` if that cannot be honoured.
        """
        spare = spare_memory(executor, shape.task_bytes)
        preconditioner, solver_bytes = _plan_solver(executor, shape, spare)
        room = cache_room(executor, spare, solver_bytes)
        block_memory = min(room // 4, shape.embedding_bytes or room)
        factor = int(preconditioner.rank * preconditioner.row_bytes)
        tile_memory = max(0, room - block_memory - factor)
        capacity = tile_memory * executor.processes
        storable = _check_source(store, shape, source, capacity, present)

        if source in ("disk", "recompute"):
            tile_memory = 0
        elif shape.tile_bytes <= capacity:
            source = "memory"
        else:
            source = "disk" if storable else "recompute"
        if source == "recompute":  # Every pass needs every block, so those are cached first.
            block_memory = min(room, shape.embedding_bytes or room)
            tile_memory = min(tile_memory, room - block_memory)

        cached = block_memory + min(tile_memory, int(1.25 * shape.tile_bytes / executor.processes))
        cached = min(room, cached + int(preconditioner.max_rank * preconditioner.row_bytes))
        small = shape.embedding_bytes <= min(block_memory, _MAX_DRIVER_EMBEDDING_BYTES)
        small &= not preconditioner.blocked
        driver_has_blocks = executor.remote and shape.all_coordinates and small
        driver_bytes = int(solver_bytes) + driver_has_blocks * shape.embedding_bytes
        return cls(
            source=source,
            stored=storable and source != "recompute",
            room=room,
            tile_memory=tile_memory,
            block_memory=block_memory,
            cached=cached,
            preconditioner=preconditioner,
            driver_has_blocks=driver_has_blocks,
            worker_peak=executor.memory - spare + cached,
            driver_peak=INTERPRETER_BYTES + driver_bytes,
        )


def _plan_solver(
    executor: Executor, shape: GramShape, spare: int
) -> tuple[PreconditionerPlan, float]:
    """Return the preconditioner's plan and the solver's bytes, or refuse if those are too many."""
    # The driver has a budget like a worker's, unless it shares one with the tasks' threads.
    budget = (executor.memory - INTERPRETER_BYTES) * 0.7 if executor.remote else 0.3 * spare
    vectors = shape.bag_bytes + (0 if shape.landmarks else _EXACT_BAG_BYTES * shape.n_bags)
    landmark_matrices = 64 * shape.landmarks**2
    room = cache_room(executor, spare, budget)
    preconditioner = PreconditionerPlan.of(shape, executor, budget - vectors, room)
    solver_bytes = vectors + (landmark_matrices or preconditioner.driver_bytes)
    if vectors + landmark_matrices > executor.memory - INTERPRETER_BYTES:
        raise InputError(
            f"The solver needs an estimated {in_bytes(INTERPRETER_BYTES + solver_bytes)} for "
            f"{shape.n_bags:,} bags, and may use {in_bytes(executor.memory)}. Raise --memory"
            f"{', or lower regression.landmarks' if shape.landmarks else ''}."
        )
    return preconditioner, solver_bytes


def _check_source(
    store: Store | None, shape: GramShape, source: str, capacity: int, present: float
) -> bool:
    """Refuse a `source` that cannot hold the tiles. Returns whether the store can hold them."""
    free = store.files.free_space() if isinstance(store, ZarrStore) else None
    fits_on_disk = free is None or shape.tile_bytes - present <= 0.8 * free
    need = f"The tiles of {shape.n_bags:,} bags take an estimated {in_bytes(shape.tile_bytes)}"
    if source == "memory" and shape.tile_bytes > capacity:
        raise InputError(
            f"{need}, and the workers can keep {in_bytes(capacity)}. Use --gram disk or auto, "
            "or raise --memory or --workers."
        )
    if source == "disk" and not fits_on_disk:
        raise InputError(
            f"{need}, and the disk has {in_bytes(free or 0)} free. Use --gram recompute, or "
            "free some space."
        )
    return fits_on_disk and isinstance(store, ZarrStore)
