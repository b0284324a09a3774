"""What the driver does itself on an outside cluster: its CPU time, and the bytes that it moves.

    python -m benchmarks.driver --bags 20000 --points 2000
    python -m benchmarks.driver --workers 2 4 8 16

A Zarr collection is added, fitted with the default settings, and predicted into Parquet. The
scheduler, each worker and the driver are new processes. The driver's CPU time includes starting
Python and every import. That of the cluster leaves out its start, up to when all workers have
joined. The driver's bytes are those of its connections to the cluster.
"""

import argparse
import json
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil

from benchmarks.instruments import Row, hardware

STEPS = ("add", "fit", "predict")
_LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
# Where Linux's `struct tcp_info` has the bytes that a socket has sent and received.
_TCP_BYTES = struct.Struct("120xQQ")


def write_collection(path: Path, bags: int, points: int, dim: int) -> None:
    """Write bags of the mode-counting task as a user's Zarr group of points and offsets."""
    import numpy as np
    import zarr

    from distreg_dask.core.simulate import modes

    group, step = zarr.open_group(path, mode="w"), max(1, 500_000 // points)
    array = group.create_array(
        "points", shape=(bags * points, dim), chunks=(step * points, dim), dtype="float32"
    )
    labels = []
    for start in range(0, bags, step):
        drawn, counts = modes(np.arange(start, min(bags, start + step)), points, dim, 10)
        array[start * points : start * points + len(drawn.points)] = drawn.points
        labels.append(counts)
    group.create_array("offsets", data=np.arange(bags + 1) * points)
    group.create_array("targets/y", data=np.concatenate(labels).astype(float))


def warm_up(folder: Path, dim: int) -> None:
    """Run the steps on a few bags, so that no process has to compile while it is measured."""
    from distreg_dask import Study

    write_collection(source := folder / "few.zarr", 120, 500, dim)
    with Study(folder / "warm-up", workers=0) as study:
        study.add(source, target="y")
        study.fit(precision="float32")
        study.predict(source)


@contextmanager
def outside_cluster(workers: int, memory: str) -> Iterator[tuple[str, list[psutil.Process]]]:
    """Start ``dask scheduler`` and ``dask worker``s. Yield the address, and all their processes."""
    from distributed import Client

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    worker = ("worker", address, "--nthreads", "1", "--memory-limit", memory)
    with ExitStack() as stack:
        started = []
        for arguments in (
            ("scheduler", "--port", str(port)),
            (*worker, "--nworkers", str(workers)),
        ):
            command = [sys.executable, "-m", "dask", *arguments, *_LOOPBACK]
            started.append(stack.enter_context(psutil.Popen(command, stderr=subprocess.DEVNULL)))
            stack.callback(started[-1].terminate)
        with Client(address, timeout=300, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=600)
        yield address, [each for root in started for each in (root, *root.children(True))]


def drive(folder: str, scheduler: str, cluster: list[int]) -> None:
    """Be the driver, and print the running totals of CPU time and bytes after each step."""
    from distreg_dask import Study

    source, totals = Path(folder).parent / "bags.zarr", {}
    with Study(Path(folder, "study"), scheduler=scheduler) as study:
        steps = (
            lambda: study.add(source, target="y"),
            study.fit,
            lambda: study.write_predictions(source, output=f"{folder}/predictions/"),
        )
        for name, step in zip(STEPS, steps, strict=True):
            step()
            totals[name] = (time.process_time(), cpu_seconds(cluster), *_socket_bytes())
    print(json.dumps(totals))


def cpu_seconds(pids: list[int]) -> float:
    """Return the user and system time of some processes."""
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def _socket_bytes() -> tuple[int, int]:
    sent = received = 0
    for connection in psutil.Process().net_connections("tcp"):
        with suppress(OSError), socket.fromfd(connection.fd, socket.AF_INET, 0) as copy:
            info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTES.size)
            more = _TCP_BYTES.unpack(info)
            sent, received = sent + more[0], received + more[1]
    return sent, received


def measure(folder: Path, workers: int, memory: str) -> list[Row]:
    """Run the three steps on a new cluster, and return a row for each and one for them all."""
    with outside_cluster(workers, memory) as (address, processes):
        pids = [process.pid for process in processes]
        start = (0.0, cpu_seconds(pids), 0, 0)
        code = f"from benchmarks.driver import drive; drive({str(folder)!r}, {address!r}, {pids})"
        totals = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    marks = [start, *totals.values()]
    spans = {**dict(zip(STEPS, pairwise(marks), strict=True)), "all": (start, marks[-1])}
    rows = []
    for step, (before, after) in spans.items():
        driver, cluster, sent, received = (b - a for a, b in zip(before, after, strict=True))
        rows.append(
            {
                "workers": workers,
                "step": step,
                "driver_cpu_s": round(driver, 2),
                "cluster_cpu_s": round(cluster, 1),
                "driver_share": f"{driver / (driver + cluster):.1%}",
                "sent_mb": round(sent / 1e6, 1),
                "received_mb": round(received / 1e6, 1),
            }
        )
    return rows


def main() -> None:
    """Print the rows of each cluster, and how far its predictions are from those of the first."""
    import pandas as pd

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag, default in (("bags", 20_000), ("points", 2000), ("dim", 8)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--workers", type=int, nargs="+", default=[2])
    parser.add_argument("--memory", default="3GB", help="each worker's limit")
    given, first = parser.parse_args(), None
    print(hardware())
    with tempfile.TemporaryDirectory() as root:
        warm_up(Path(root), given.dim)
        write_collection(Path(root, "bags.zarr"), given.bags, given.points, given.dim)
        for workers in given.workers:
            with tempfile.TemporaryDirectory(dir=root) as folder:
                rows = measure(Path(folder), workers, given.memory)
                predicted = pd.read_parquet(Path(folder, "predictions"))
            predicted = predicted.set_index("bag")["y"]
            first = predicted if first is None else first
            print(pd.DataFrame(rows).to_string(index=False))
            difference = (predicted - first).abs().max(skipna=False) / first.std()
            print(f"Largest difference from the first predictions: {difference:.1g} sd", flush=True)


if __name__ == "__main__":
    main()
