"""Time `add` of a Zarr collection, and of many Parquet files, on one worker and on two.

    python -m benchmarks.add_workers [--bags 20000] [--points 2000] [--files 200]

Each outside cluster has workers of one thread. After an untimed add, which loads the libraries,
`Study.add` makes a new study several times, and the median counts. Then `distreg add` makes one in
a new process, whose time includes starting Python. The input is in the system's file cache.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import zarr

from benchmarks.driver import cpu_seconds, outside_cluster, write_collection
from benchmarks.instruments import Row, distreg, hardware
from distreg_dask import Study


def write_files(folder: Path, collection: Path, files: int) -> None:
    """Write the bags of a collection as long tables, with the same number of bags in each."""
    group = zarr.open_group(collection, mode="r")
    offsets, labels = group["offsets"][:], group["targets/y"][:]
    folder.mkdir()
    for number, bags in enumerate(np.array_split(np.arange(len(labels)), files)):
        sizes = np.diff(offsets)[bags]
        table = pd.DataFrame(group["points"][offsets[bags[0]] : offsets[bags[-1] + 1]])
        table = table.add_prefix("x").assign(bag=bags.repeat(sizes), y=labels[bags].repeat(sizes))
        table.to_parquet(folder / f"{number:04}.parquet", index=False, use_dictionary=["bag", "y"])


def measure(source: Path, scheduler: str, cluster: list[int], repeats: int) -> Row:
    """Return the median wall and CPU seconds of adding a source, and the seconds of the command."""
    folder, runs = source.parent / "study", []
    for _ in range(repeats + 1):
        before = np.array([time.perf_counter(), time.process_time(), cpu_seconds(cluster)])
        with Study(folder, scheduler=scheduler) as study:
            study.add(source, target="y")
        runs.append([time.perf_counter(), time.process_time(), cpu_seconds(cluster)] - before)
        shutil.rmtree(folder)
    command = distreg("add", folder, source, "--target", "y", "--scheduler", scheduler)[1]
    shutil.rmtree(folder)
    medians = map(statistics.median, np.transpose(runs[1:]))
    names = ("add_s", "driver_cpu_s", "cluster_cpu_s")
    return dict(zip(names, medians, strict=True), command_s=command)


def main() -> None:
    """Print the times on each cluster, and those on the last over those on the first."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = {"bags": 20_000, "points": 2000, "dim": 8, "files": 200, "repeats": 3}
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    given, rows = parser.parse_args(), []
    print(hardware())
    with tempfile.TemporaryDirectory(prefix="distreg-add-") as root:
        sources = {"Zarr": Path(root, "bags.zarr"), "Parquet": Path(root, "files")}
        write_collection(sources["Zarr"], given.bags, given.points, given.dim)
        write_files(sources["Parquet"], sources["Zarr"], given.files)
        for workers in given.workers:
            with outside_cluster(workers, "3GB") as (address, processes):
                pids = [process.pid for process in processes]
                for name, source in sources.items():
                    figures = measure(source, address, pids, given.repeats)
                    rows.append({"input": name, "workers": workers, **figures})
    table = pd.DataFrame(rows)
    print(table.round(2).to_string(index=False))
    for name, own in table.groupby("input", sort=False):
        ratios = (own.iloc[-1, 1:] / own.iloc[0, 1:]).astype(float)
        print(
            f"{name}: {given.workers[-1]} workers take {ratios.add_s:.2f} of the time of "
            f"{given.workers[0]}, or {ratios.command_s:.2f} as a command."
        )


if __name__ == "__main__":
    main()
