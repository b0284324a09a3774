"""How a process's memory is divided between its tasks and its cache."""

from __future__ import annotations

import math

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError, in_bytes
from distreg_dask.runtime.executor import Executor

# The memory of a process before it holds any data.
INTERPRETER_BYTES = 350_000_000
# The working memory of a task that reads and embeds one shard.
SHARD_TASK_BYTES = 150_000_000
# The working memory of a reader as it unpacks and checks one batch of a wide table.
READER_BYTES = 350_000_000


def spare_memory(executor: Executor, task_bytes: int = 0) -> int:
    """Return the bytes that a process has left while each thread runs a task of `task_bytes`.

    Raises `InputError` if the tasks themselves do not fit.
    """
    needed = INTERPRETER_BYTES + _threads_per_process(executor) * max(SHARD_TASK_BYTES, task_bytes)
    if executor.memory < needed:
        raise InputError(
            f"A worker needs an estimated {in_bytes(needed)} for Python and its working arrays, "
            f"and may use {in_bytes(executor.memory)}. Raise --memory."
        )
    return executor.memory - needed


def require_room(executor: Executor, nbytes: float, purpose: str, remedy: str) -> None:
    """Raise `InputError` unless one process can hold `nbytes` for a `purpose`."""
    if executor.memory < (needed := INTERPRETER_BYTES + int(nbytes)):
        raise InputError(
            f"It would take an estimated {in_bytes(needed)} to {purpose}, and a process may use "
            f"{in_bytes(executor.memory)}. Raise --memory, or {remedy}."
        )


def reading_threads(executor: Executor) -> int:
    """Return how many of a process's threads have the memory to read input at once."""
    affordable = (executor.memory - INTERPRETER_BYTES) // (2 * READER_BYTES)
    return max(1, min(_threads_per_process(executor), affordable))


def grouping_room(executor: Executor) -> int:
    """Return the bytes of rows that a process's readers may hold while they group them by bag."""
    spare = executor.memory - INTERPRETER_BYTES - reading_threads(executor) * READER_BYTES
    return int(np.clip(spare // 2, 32 << 20, 512 << 20))


def cache_room(executor: Executor, spare: int, solver_bytes: float = 0) -> int:
    """Return how many of a process's `spare` bytes the workers' cache may fill.

    Dask pauses a worker at 80% of its limit and counts cached data against that, so a quarter of
    the limit stays free. Threads of this process share their memory with the solver instead.
    """
    reserved = 0.25 * executor.memory if executor.remote else solver_bytes
    return max(0, int(spare - reserved))


def bag_bytes(executor: Executor, sizes: Array, stored: int, columns: int) -> int:
    """Estimate the bytes per thread when a process embeds the largest bags at the same time.

    `sizes` holds the bags' numbers of points. A bag is held whole, at `stored` bytes a point and
    again as `columns` float64 columns after scaling, and may be sorted. The fixed allowance covers
    Sinkhorn's part of a transport plan, and the margin by which Dask stops a worker early.
    """
    threads = _threads_per_process(executor)
    points = np.sort(sizes)[-threads:].sum() / threads
    return int(100_000_000 + 1.05 * points * (stored + 8 * columns + 48))


def _threads_per_process(executor: Executor) -> int:
    return math.ceil(executor.slots / executor.processes)
