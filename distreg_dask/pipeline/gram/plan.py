"""What is kept in memory, streamed from disk or recomputed, decided before the work starts."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from distreg_dask.core.solver.preconditioner import STRIP
from distreg_dask.errors import InputError, in_bytes
from distreg_dask.runtime.budget import INTERPRETER_BYTES, cache_room, spare_memory
from distreg_dask.runtime.executor import Executor
from distreg_dask.runtime.memory import cores
from distreg_dask.settings import RegressionSettings
from distreg_storage import Store, ZarrStore

# Beyond this many, ``auto`` gives up the exact solve.
LARGEST_EXACT_STUDY = 150_000

_MAX_RANK = 4096
_MOST_FACTORING_BYTES = 3e9
# The solver keeps its own copy of embeddings up to this size, and so saves many trips to workers.
_NEAR_BYTES = 50_000_000


def landmark_count(settings: RegressionSettings, count: int) -> int:
    """How many of `count` labelled bags are landmarks, or 0 for the exact solve."""
    asked = settings.landmarks is not None or count > LARGEST_EXACT_STUDY
    if settings.solver == "exact" or (settings.solver == "auto" and not asked):
        return 0
    # In steps, so that a growing study keeps its landmarks, and so its tiles.
    return min(count, settings.landmarks or 4096 * math.ceil(math.sqrt(count) / 1500))


@dataclass(frozen=True)
class GramShape:
    """The size of a Gram matrix: `count` bags of `width` numbers, and its `landmarks` if any."""

    count: int
    width: int
    block_size: int
    dtype: str
    landmarks: int = 0

    @property
    def entries(self) -> float:
        """How many entries its tiles have."""
        if self.landmarks:
            return self.landmarks * (self.count - self.landmarks)
        return self.count * (self.count + min(self.count, self.block_size)) / 2

    @property
    def itemsize(self) -> int:
        """The bytes of an entry."""
        return np.dtype(self.dtype).itemsize

    @property
    def block_bytes(self) -> int:
        """The bytes of all its bags' vectors."""
        return self.count * self.width * self.itemsize

    @property
    def tile_bytes(self) -> int:
        """The bytes of all its tiles."""
        return int(self.entries * self.itemsize)

    @property
    def task_bytes(self) -> int:
        """What a task works in: two blocks as they are read and joined, and a few tiles."""
        side = min(self.count, self.block_size)
        strip = self.landmarks * (side * self.itemsize + 16 * self.landmarks)
        return side * (self.width * (16 + 2 * self.itemsize) + side * 20) + strip


@dataclass(frozen=True)
class GramPlan:
    """How one Gram matrix is held.

    Attributes
    ----------
    source : ``memory``, ``disk`` or ``recompute``: where the tiles that are not kept come from
    stored : whether tiles are written to the study
    tile_memory, block_memory : the bytes of tiles and of embeddings that each process keeps
    rank, max_rank : of the preconditioner, at first and at most
    threads : how many may work on the preconditioner
    near : whether the solver keeps the embeddings too
    kept : the bytes that a process will in fact keep
    worker_peak, driver_peak : the most bytes that a worker, and the solver itself, should take
    room : the bytes that a process can cache, for this run and any others together
    """

    source: str
    stored: bool
    tile_memory: int
    block_memory: int
    rank: int
    max_rank: int
    threads: int
    near: bool
    kept: int
    worker_peak: int
    driver_peak: int
    room: int

    @classmethod
    def of(
        cls,
        store: Store | None,
        executor: Executor,
        matrix: GramShape,
        source: str,
        present: float = 0,
    ) -> GramPlan:
        """Plan for tiles that may go in `store`, which has `present` bytes of them already."""
        spare, count = spare_memory(executor, matrix.task_bytes), matrix.count
        # The solver has a budget like a worker's, unless it shares one with the workers' threads.
        solver_budget = (
            (executor.memory - INTERPRETER_BYTES) * 0.7 if executor.remote else 0.3 * spare
        )
        vectors = 1000 * count  # The catalog, the layout and CG's own.
        rank, max_rank, threads, factoring = _preconditioner(matrix, solver_budget - vectors)
        solver = vectors + (64 * matrix.landmarks**2 or factoring)
        if vectors + 64 * matrix.landmarks**2 > executor.memory - INTERPRETER_BYTES:
            raise InputError(
                f"The solver needs an estimated {in_bytes(INTERPRETER_BYTES + solver)} for "
                f"{count:,} bags, and may use {in_bytes(executor.memory)}. Raise --memory"
                f"{', or lower regression.landmarks' if matrix.landmarks else ''}."
            )

        room = cache_room(executor, spare, solver)
        block_memory = min(room // 4, matrix.block_bytes or room)
        tile_memory = room - block_memory
        capacity = tile_memory * executor.processes
        free = store.files.free_space() if isinstance(store, ZarrStore) else None
        storable = free is None or matrix.tile_bytes - present <= 0.8 * free
        need = f"The tiles of {count:,} bags take an estimated {in_bytes(matrix.tile_bytes)}"
        if source == "memory" and matrix.tile_bytes > capacity:
            raise InputError(
                f"{need}, and the workers can keep {in_bytes(capacity)}. Use --gram disk or auto, "
                "or raise --memory or --workers."
            )
        if source == "disk" and not storable:
            raise InputError(
                f"{need}, and the disk has {in_bytes(free or 0)} free. Use --gram recompute, or "
                "free some space."
            )
        storable &= isinstance(store, ZarrStore)
        if source in ("disk", "recompute"):
            tile_memory = 0
        elif matrix.tile_bytes <= capacity:
            source = "memory"
        else:
            source = "disk" if storable else "recompute"
        if source == "recompute":  # Every pass needs every block, so those come first.
            block_memory = min(room, matrix.block_bytes or room)
            tile_memory = min(tile_memory, room - block_memory)

        kept = block_memory + min(tile_memory, int(1.25 * matrix.tile_bytes / executor.processes))
        stored = storable and source != "recompute"
        near = executor.remote and 0 < matrix.block_bytes <= min(block_memory, _NEAR_BYTES)
        worker_peak = executor.memory - spare + kept
        driver_peak = INTERPRETER_BYTES + int(solver) + near * matrix.block_bytes
        return cls(
            source,
            stored,
            tile_memory,
            block_memory,
            rank,
            max_rank,
            threads,
            near,
            kept,
            worker_peak,
            driver_peak,
            room,
        )


def _preconditioner(matrix: GramShape, budget: float) -> tuple[int, int, int, float]:
    """Its first and its greatest rank, the threads that build it, and the most bytes it takes."""
    count, budget = matrix.count, min(budget, _MOST_FACTORING_BYTES)
    ranks = np.arange(min(_MAX_RANK, count) + 1)
    usual = min(len(ranks) - 1, max(128, int(4 * math.sqrt(count))))
    # The factor with the columns in flight; and for each thread, a strip of it and two products.
    shared = ranks * (1.7 * matrix.itemsize * count + 16 * ranks)
    each = ranks * (12 * min(count, STRIP) + 16 * ranks)
    threads = int(np.clip(0.2 * budget // max(1, each[usual]), 1, min(cores(), 8)))
    needs = shared + threads * each
    most = max(min(32, count), int(np.searchsorted(needs, budget, "right")) - 1)
    return min(usual, most), most, threads, float(needs[most])
