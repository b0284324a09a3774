"""What is kept in memory, streamed from disk or recomputed, decided before the work starts."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from distreg_dask.errors import InputError, in_bytes
from distreg_dask.pipeline.executor import Executor
from distreg_storage import Store, ZarrStore

# What a process takes before it holds any data, and what one task works in.
_INTERPRETER_BYTES = 350_000_000
_TASK_BYTES = 150_000_000
_MAX_RANK = 4096


def spare_memory(executor: Executor) -> int:
    """The bytes per process that may be filled with kept data. Refuses a budget with none."""
    needed = _INTERPRETER_BYTES + _TASK_BYTES * math.ceil(executor.slots / executor.processes)
    if executor.memory < needed:
        raise InputError(
            f"A worker needs an estimated {in_bytes(needed)} for Python and its working arrays, "
            "and "
            f"may use {in_bytes(executor.memory)}. Raise --memory, or give each worker fewer "
            "threads."
        )
    return executor.memory - needed


@dataclass(frozen=True)
class Plan:
    """How one Gram matrix is held.

    Attributes
    ----------
    source : ``memory``, ``disk`` or ``recompute``: where the tiles that are not kept come from
    stored : whether tiles are written to the study
    tile_memory, block_memory : the bytes of tiles and of embeddings that each process keeps
    rank, max_rank : of the preconditioner, at first and at most
    """

    source: str
    stored: bool
    tile_memory: int
    block_memory: int
    rank: int
    max_rank: int

    @classmethod
    def of(
        cls,
        store: Store,
        executor: Executor,
        count: int,
        block_size: int,
        dtype: str,
        source: str,
        present: float = 0,
    ) -> Plan:
        """Plan for `count` bags, when `present` bytes of their tiles are stored already."""
        spare = spare_memory(executor)
        # Dask pauses a worker at 80% of its limit, and counts kept tiles against it.
        tile_memory, block_memory = int(0.5 * spare), int(0.15 * spare)
        tiles = count * (count + min(count, block_size)) / 2 * np.dtype(dtype).itemsize
        fits = tiles <= tile_memory * executor.processes
        durable = isinstance(store, ZarrStore)
        free = store.files.free_space() if isinstance(store, ZarrStore) else None
        storable = free is None or tiles - present <= 0.8 * free

        if source == "memory" and not fits:
            raise InputError(
                f"The tiles of {count:,} bags take an estimated {in_bytes(tiles)}, and the workers "
                "can "
                f"keep {in_bytes(tile_memory * executor.processes)}. Use --gram disk or auto, or "
                "raise "
                "--memory or --workers."
            )
        if source == "disk" and not storable:
            raise InputError(
                f"The tiles of {count:,} bags take an estimated {in_bytes(tiles)}, and the disk "
                "has "
                f"{in_bytes(free or 0)} free. Use --gram recompute, or free some space."
            )
        if source == "auto":
            source = "memory" if fits else "disk" if durable and storable else "recompute"
        elif source != "memory":
            tile_memory, block_memory = 0, block_memory + tile_memory * (source == "recompute")

        # The driver holds the factor in float64, and half as much again while it grows.
        max_rank = min(_MAX_RANK, max(32, int(min(0.3 * spare, 2e9) / (12 * count))))
        rank = min(max_rank, max(128, int(4 * math.sqrt(count))))
        stored = durable and storable and source != "recompute"
        return cls(source, stored, tile_memory, block_memory, rank, max_rank)
