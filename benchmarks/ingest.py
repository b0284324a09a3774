"""Time `distreg add` on shuffled Parquet rows, beside DuckDB sorting the same file by bag.

    python -m benchmarks.ingest [ROWS] [--bags N] [--dim D] [--text-ids]

Each side runs in a process of its own, from start to exit, and writes its result to disk.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROW_GROUP = 2**20
DUCKDB_SORT = """
import sys, duckdb
source, output, scratch = sys.argv[1:]
database = duckdb.connect(config={"temp_directory": scratch})
database.read_parquet(source).order("bag").write_parquet(output)
"""


def write_shuffled(path: Path, rows: int, bags: int, dim: int, text_ids: bool) -> None:
    """Write a long table of float32 points, in which every row belongs to a random bag."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    random = np.random.default_rng(0)
    ids = pa.array([f"bag-{bag}" for bag in range(bags)] if text_ids else np.arange(bags))
    names = [f"x{column + 1}" for column in range(dim)]
    schema = pa.schema([("bag", ids.type), *((name, pa.float32()) for name in names)])
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(0, rows, ROW_GROUP):
            count = min(ROW_GROUP, rows - start)
            points = random.standard_normal((dim, count), np.float32)
            writer.write_table(
                pa.table([ids.take(random.integers(bags, size=count)), *points], schema=schema)
            )


def measure(*command: str | Path) -> tuple[float, float]:
    """Return a command's wall time in seconds and its peak resident memory in GB."""
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed.")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - started, usage.ru_maxrss * unit / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="?", type=float, default=1e8)
    parser.add_argument("--bags", type=float, help="default: a bag per 100 rows")
    parser.add_argument("--dim", type=int, default=4)
    parser.add_argument("--text-ids", action="store_true", help="ids such as 'bag-7', not integers")
    arguments = parser.parse_args()
    rows, bags = int(arguments.rows), int(arguments.bags or max(1, arguments.rows // 100))

    with tempfile.TemporaryDirectory(prefix="distreg-ingest-") as scratch:
        folder = Path(scratch)
        file = folder / "points.parquet"
        # A child's peak memory starts from its parent's, so this process stays small.
        with multiprocessing.Pool(1) as pool:
            pool.apply(write_shuffled, (file, rows, bags, arguments.dim, arguments.text_ids))
        print(f"{rows:,} rows, {bags:,} bags, {file.stat().st_size / 1e9:.2f} GB")
        distreg = Path(sys.executable).with_name("distreg")
        results = {
            "DuckDB sort": measure(
                sys.executable, "-c", DUCKDB_SORT, file, folder / "sorted.parquet", folder / "spill"
            ),
            "distreg add": measure(distreg, "add", folder / "study", file, "--bag", "bag"),
        }
    for name, (seconds, memory) in results.items():
        ratio = seconds / results["DuckDB sort"][0]
        print(f"{name:12} {seconds:7.1f} s {ratio:5.1f}× {memory:6.2f} GB")


if __name__ == "__main__":
    main()
