"""Helpers that the benchmarks share, for timing commands and printing comparisons."""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

Row = dict[str, Any]


def hardware() -> str:
    """Describe this machine's processor, memory and Python in one line."""
    name = platform.processor()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if "model name" in line).partition(": ")[2]
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"{name}, {psutil.cpu_count()} cores, {memory:.0f} GiB, Python {platform.python_version()}"
    )


def comparison(work: str, seconds: float, peer: str, peer_seconds: float, note: str = "") -> Row:
    """Return a row for `print_comparisons`. The ratio is how many times faster distreg is."""
    times = {"seconds": seconds, "peer_seconds": peer_seconds, "ratio": peer_seconds / seconds}
    return {"work": work, "peer": peer, **times, "note": note}


def print_comparisons(rows: Iterable[Row]) -> None:
    """Print rows of a Markdown table."""

    def duration(seconds: float) -> str:
        return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"

    for row in rows:
        cells = [row["work"], duration(row["seconds"]), row["peer"], duration(row["peer_seconds"])]
        print("|", " | ".join([*cells, f"{row['ratio']:.3g}×", row["note"]]), "|", flush=True)


def cpu_seconds_of_children() -> float:
    """Return the CPU time of all the commands that have finished, and of their own processes."""
    times = os.times()
    return times.children_user + times.children_system


def distreg(*arguments: object) -> tuple[Row, float, int]:
    """Run a command, and return its JSON, its seconds and the peak memory of all its processes."""
    command = [sys.executable, "-m", "distreg_dask", *map(str, arguments), "--json"]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while True:
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(process.pid)
                family = [root, *root.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            with suppress(subprocess.TimeoutExpired):
                output = process.communicate(timeout=0.1)[0]
                break
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed.")
    return json.loads(output), time.perf_counter() - start, peak
