"""What a linked study takes beside its source, and what is read when the source grows by 1%.

    python -m benchmarks.links [--bags 20000] [--points 2000] [--dim 2] [--chunk-rows 131072]

The source has float32 normal points with offsets, text ids and a target, in Zarr's default
compression. Its chunks do not end where bags do, so growing rewrites the last one. Bytes read are
all that this process reads, of the source and of the study, by the system's count. It needs Linux.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import zarr

from distreg_dask import Study
from distreg_dask.config import Config
from distreg_dask.refresh.arrivals import take_in


def create(path: Path, dim: int, chunk_rows: int) -> zarr.Group:
    """Create a store with no bags."""
    group = zarr.open_group(path, mode="w")
    group.create_array("points", shape=(0, dim), chunks=(chunk_rows, dim), dtype="float32")
    group.create_array("offsets", data=np.zeros(1, np.int64), chunks=(10_000,))
    group.create_array("ids", shape=(0,), chunks=(10_000,), dtype=str)
    group.create_array("targets/y", shape=(0,), chunks=(10_000,), dtype=float)
    return group


def append(group: zarr.Group, count: int, points: int) -> None:
    """Append some bags, as a user's own script would."""
    first, dim = group["ids"].shape[0], group["points"].shape[1]
    random, step = np.random.default_rng(first), max(1, 4_000_000 // points)
    for start in range(0, count, step):
        rows = min(step, count - start) * points
        group["points"].append(random.standard_normal((rows, dim), np.float32))
    group["offsets"].append((first + 1 + np.arange(count)) * points)
    group["ids"].append(np.array([f"bag-{bag}" for bag in range(first, first + count)], object))
    group["targets/y"].append(random.normal(size=count))


def size_of(folder: Path) -> int:
    """Return the bytes of all the files under a folder."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def bytes_read(work: Callable[[], object]) -> int:
    """Return the bytes that this process reads during some work."""
    before = psutil.Process().io_counters().read_chars
    work()
    return int(psutil.Process().io_counters().read_chars - before)


def measure(folder: Path, bags: int, points: int, dim: int, chunk_rows: int) -> dict[str, tuple]:
    """Return each figure's bytes, and those of the source at the time."""
    source, config = folder / "bags.zarr", folder / "config.toml"
    config.write_text('[data]\nstudy = "scheduled"\nfiles = "bags.zarr"\nlink = true\n')
    by_hand, scheduled = (Study(folder / name, workers=0) for name in ("study", "scheduled"))
    steps = {
        "read by add --link after 1% more bags": lambda: by_hand.add(source, link=True),
        "read by a scheduled run for the same": lambda: take_in(
            scheduled._workspace, Config.load(config)
        ),
    }
    append(group := create(source, dim, chunk_rows), bags, points)
    for step in steps.values():
        step()
    figures = {"the linked study, before fitting": (size_of(folder / "study"), size_of(source))}
    append(group, max(1, bags // 100), points)
    return figures | {name: (bytes_read(step), size_of(source)) for name, step in steps.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"bags": 20_000, "points": 2_000, "dim": 2, "chunk-rows": 2**17}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = vars(parser.parse_args())
    with tempfile.TemporaryDirectory(prefix="distreg-links-") as scratch:
        measure(Path(tempfile.mkdtemp(dir=scratch)), 100, 10, 2, 64)  # Imports read bytes too.
        figures = measure(Path(scratch), **arguments)
    print(", ".join(f"{name} = {value:,}" for name, value in arguments.items()))
    for name, (count, whole) in figures.items():
        print(f"{name}: {count / 1e6:.2f} MB, {count / whole:.2%} of {whole / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
