"""How a process's memory is divided between its tasks and its cache."""

from __future__ import annotations

import math

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError, in_bytes
from distreg_dask.runtime.executor import Executor

# What a process takes before it holds any data, and what reading and embedding a shard takes.
INTERPRETER_BYTES = 350_000_000
SHARD_TASK_BYTES = 150_000_000


def spare_memory(executor: Executor, task_bytes: int = 0) -> int:
    """The bytes per process that may be filled with kept data. Refuses a budget with none."""
    threads = math.ceil(executor.slots / executor.processes)
    needed = INTERPRETER_BYTES + threads * max(SHARD_TASK_BYTES, task_bytes)
    if executor.memory < needed:
        raise InputError(
            f"A worker needs an estimated {in_bytes(needed)} for Python and its working arrays, "
            f"and may use {in_bytes(executor.memory)}. Raise --memory."
        )
    return executor.memory - needed


def bag_bytes(executor: Executor, sizes: Array, stored: int, columns: int) -> int:
    """What each thread takes while a process embeds the largest bags at once.

    A bag is held whole, at `stored` bytes a point and again in `columns` encoded ones, and may be
    sorted. Sinkhorn adds a bounded part of its plan, and Dask ends a worker short of its limit.
    """
    threads = math.ceil(executor.slots / executor.processes)
    points = np.sort(sizes)[-threads:].sum() / threads
    return int(100_000_000 + 1.05 * points * (stored + 8 * columns + 48))
