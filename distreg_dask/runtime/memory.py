"""How many cores and how much memory a run may use."""

import os

import psutil


def cores() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def machine_memory() -> int:
    """Return the default memory limit: 60% of the machine's memory, or of its container's."""
    limit = int(psutil.virtual_memory().total)
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        try:
            with open(path) as file:
                limit = min(limit, int(file.read()))
        except (OSError, ValueError):
            continue
    return limit * 6 // 10
