"""Input past a limit is refused quickly and in little memory, however large it claims to be."""

import gzip
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from distreg_dask.readers import limits
from distreg_dask.readers.formats import parquet

SECONDS, MEBIBYTES = 60, 1024

# The peak that getrusage gives a child includes its parent's.
ADD_EACH = """
import pathlib, sys
from distreg_dask.cli import execute
assert all(execute(["add", "study", name]) == 2 for name in sys.argv[1:])
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def write_hollow_h5ad(path):
    with h5py.File(path, "w") as root:
        root.create_dataset("X", (10**10, 1), "f4", chunks=(10**5, 1))
        root.create_dataset("obs/bag", (10**10,), "i4", chunks=(10**5,))
        root["var/names"] = ["x"]
        root["obs"].attrs["column-order"], root["var"].attrs["_index"] = ["bag"], "names"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_each_limit_holds_under_a_cap_on_time_and_memory(save, tmp_path):
    save("bag,x\na," + "1" * 2 * limits.LINE_CHARACTERS, "line.csv")
    save("bag" + ",x" * limits.COLUMNS + "\na" + ",1" * limits.COLUMNS, "wide.csv")
    save("bag,x\n" + "".join(f"a,v{n}\n" for n in range(2 * limits.CATEGORY_LEVELS)), "levels.csv")
    save(gzip.compress(b"bag,x\n") + gzip.compress(b"a,1\n" * 2**21) * 256, "packed.csv.gz")
    zeros = pd.DataFrame({"bag": 0, "x": np.zeros(2**20)})
    zeros.to_feather(tmp_path / "packed.feather", compression="zstd")
    zeros.to_parquet(tmp_path / "packed.parquet", compression="zstd", use_dictionary=False)
    write_hollow_h5ad(tmp_path / "hollow.h5ad")
    with (tmp_path / "short.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (2 * 10**8, 1, 2)}
        np.lib.format.write_array_header_1_0(file, header)

    names = sorted(path.name for path in tmp_path.iterdir())
    command = [sys.executable, "-c", ADD_EACH, *names]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=SECONDS)
    assert done.returncode == 0, done.stderr
    errors = [line for line in done.stderr.splitlines() if line.startswith("Error")]
    for name, error in zip(names, errors, strict=True):
        assert name in error
        assert ("too short" if name == "short.npy" else "limit") in error
    assert int(done.stdout) < MEBIBYTES * 1024
    assert not (tmp_path / "study").exists()


def test_long_text_that_parquet_stores_once_is_unpacked_a_little_at_a_time(tmp_path):
    count, path = 3000, tmp_path / "points.parquet"
    notes = pa.DictionaryArray.from_arrays(np.minimum(np.arange(count), 1), ["a", "b" * 200_000])
    table = pa.table({"bag": np.arange(count) % 3, "x": np.arange(count) / 7, "note": notes})
    pyarrow.parquet.write_table(table, path, store_schema=False)
    with path.open("rb") as file:
        sizes = [
            (len(b), b.nbytes) for b in parquet._read_batches(file, table.column_names, {}, "")
        ]
    assert sum(rows for rows, _ in sizes) == count
    assert max(size for _, size in sizes) < 1.1 * limits.BATCH_TEXT_BYTES
