"""How many cores and how much memory a run may use, and how many workers those allow."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil
import pyarrow as pa

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# A thread's share leaves room for the interpreter, and for two full blocks of wide embeddings.
_THREAD_BYTES = 500_000_000
# The driver's budget equals a worker's, and must hold the default landmarks and the solver's
# vectors, which grow with the bags.
_WORKER_BYTES = 1_500_000_000
_WORKER_BYTES_PER_BAG = 1000


def cores() -> int:
    """Return the number of cores that this process may use, given its affinity and CPU quota.

    Dask has such a function, but is slow to import and misses a quota on an enclosing group.
    """
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [
        *_read_limits("", "cpu.max"),
        *_read_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    return min([visible or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def machine_memory() -> int:
    """Return the default memory limit: 60% of the machine's memory, or of its container's."""
    return _total_memory() * 6 // 10


def affordable_threads(memory: int) -> int:
    """Return how many threads of one process the cores allow, within `memory` bytes."""
    return max(1, min(cores(), memory // _THREAD_BYTES))


def affordable_workers(memory: int | None, bags: int = 0) -> int:
    """Return how many workers the cores and the memory allow beside the driver. It may be 0.

    `memory` is each one's budget, if the user chose it. Otherwise each needs enough for a fit of
    `bags` bags with the default settings.
    """
    if memory is None:
        processes = machine_memory() // (_WORKER_BYTES + _WORKER_BYTES_PER_BAG * bags)
    else:
        processes = _total_memory() // memory
    return max(0, min(cores(), processes - 1))


def worker_memory(workers: int) -> int:
    """Return the default budget of each of `workers` local workers: the driver has one too."""
    return machine_memory() // (workers + 1)


def release_free_memory() -> None:
    """Give the system back the memory that this process has freed, as far as it can.

    glibc keeps the room of small arrays, such as those of tasks, and puts no large one in it. After
    a stage over ten million bags that room is most of a gigabyte.
    """
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux":
        with suppress(AttributeError):  # Other C libraries have no such function.
            ctypes.CDLL(None).malloc_trim(0)


def _total_memory() -> int:
    limits = [*_read_limits("", "memory.max"), *_read_limits("memory", "memory.limit_in_bytes")]
    return min([int(psutil.virtual_memory().total), *(limit for (limit,) in limits)])


def _read_limits(controller: str, *names: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for each control group around this process that sets them.

    A container sees its own group as the root, and a job of SLURM or systemd is in a nested one.
    Version 2 of control groups has one tree, whose `controller` is the empty string.
    """
    own = PurePosixPath()
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
    for group in (own, *own.parents):
        folder = _CGROUPS / controller / group
        try:
            numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
        except (OSError, ValueError):  # A group with no limit has no file, or says "max".
            continue
        if min(numbers, default=0) > 0:
            yield numbers
