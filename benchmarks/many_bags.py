"""Measure the memory that very many small bags take, from linked Zarr to predictions.

    python -m benchmarks.many_bags FOLDER [BAGS]

Each bag is 10 normal points in two dimensions about a random centre, and its label is the
logarithm of their true deviation. ``add --link``, ``fit`` and ``predict`` each run as a process of
their own, the driver, with two Dask workers. The embedding is small and the landmarks are few, so
that two cores finish soon: neither changes what the driver holds for a bag. It needs Linux, and
for ten million bags 20 GB of disk.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.dataset as ds
import zarr

from benchmarks.instruments import Row, hardware

POINTS, CHUNK_BAGS = 10, 50_000
MODEL = ["--embedding", "sliced", "--kernel", "gaussian", "--length-scale", "2", "--ridge", "1e-6"]
MODEL += ["--set", "embedding.n_directions=4", "--set", "embedding.n_quantiles=4"]
MODEL += ["--set", "regression.landmarks=256"]


def write_source(path: Path, bags: int) -> None:
    """Write the bags as ``points`` with ``offsets``, ``ids`` and ``targets/y``."""
    group = zarr.open_group(path, mode="w")
    points = group.create_array(
        "points", shape=(bags * POINTS, 2), chunks=(CHUNK_BAGS * POINTS, 2), dtype="f4"
    )
    group.create_array("offsets", data=np.arange(bags + 1) * POINTS, chunks=(CHUNK_BAGS,))
    ids = group.create_array("ids", shape=(bags,), chunks=(CHUNK_BAGS,), dtype=str)
    labels = group.create_array("targets/y", shape=(bags,), chunks=(CHUNK_BAGS,), dtype="f8")
    for start in range(0, bags, CHUNK_BAGS):
        stop, random = min(start + CHUNK_BAGS, bags), np.random.default_rng(start)
        y, centres = random.uniform(-1, 1, stop - start), random.normal(size=(stop - start, 1, 2))
        drawn = centres + np.exp(y)[:, None, None] * random.normal(size=(len(y), POINTS, 2))
        points[start * POINTS : stop * POINTS], labels[start:stop] = drawn.reshape(-1, 2), y
        ids[start:stop] = np.array([f"bag-{number}" for number in range(start, stop)], object)


def measure(*arguments: object) -> Row:
    """Run a command, print its peak memory, and return its JSON.

    The driver's peak is the system's own high-water mark. The peak of all the processes is that of
    the sum of their resident memory, sampled ten times a second.
    """
    command = [sys.executable, "-m", "distreg_dask", *map(str, arguments), "--json"]
    start, driver, total = time.perf_counter(), 0, 0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while True:
            with suppress(psutil.NoSuchProcess, OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                driver = max(
                    [driver, *(1024 * int(k) for k in re.findall(r"HWM:\s*(\d+)", status))]
                )
                root = psutil.Process(process.pid)
                family = [root, *root.children(recursive=True)]
                total = max(total, sum(member.memory_info().rss for member in family))
            with suppress(subprocess.TimeoutExpired):
                output = process.communicate(timeout=0.1)[0]
                break
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed.")
    seconds = time.perf_counter() - start
    print(
        f"{arguments[0]:8} {seconds:6.0f} s {driver / 1e9:6.2f} GB {total / 1e9:6.2f} GB",
        flush=True,
    )
    return json.loads(output)


def score(source: Path, predictions: Path) -> str:
    """Compare every prediction with its bag's label, which it finds by the number in the id."""
    labels = zarr.open_array(source / "targets/y", mode="r")[:]
    predicted = np.full(len(labels), np.nan)
    for batch in ds.dataset(predictions).to_batches(columns=["bag", "y"]):
        numbers = pa.compute.utf8_slice_codeunits(batch["bag"], len("bag-")).cast(pa.int64())
        predicted[numbers.to_numpy()] = batch["y"].to_numpy()
    error = np.sqrt(np.mean(np.square(predicted - labels)))
    return (
        f"RMSE {error:.4f} over all the bags, whose labels have a deviation of {labels.std():.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("bags", nargs="?", type=float, default=1e7)
    arguments = parser.parse_args()
    source, study, output = (arguments.folder / n for n in ("bags.zarr", "study", "predictions"))
    for path in (study, output):
        shutil.rmtree(path, ignore_errors=True)
    write_source(source, int(arguments.bags))

    print(f"{hardware()}\n{int(arguments.bags):,} bags\ncommand      time    driver    in all")
    compute = ["--workers", 2, "--memory", "2.5GB"]
    measure("add", study, source, "--link", "--target", "y", *compute)
    fitted = measure("fit", study, *MODEL, *compute)
    measure("predict", study, "-o", f"{output}/", *compute)
    settings, passes = fitted["settings"], fitted["solver"]["passes"]
    print(f"{passes} passes over {settings['precision']} tiles, from {settings['gram']}")
    print(score(source, output))


if __name__ == "__main__":
    main()
