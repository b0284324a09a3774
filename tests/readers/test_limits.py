"""Input past a limit is refused quickly and in little memory, however large it claims to be."""

import gzip
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import zarr

from distreg_dask.readers import limits
from distreg_dask.readers.formats import parquet

SECONDS, MEBIBYTES = 60, 1024

# The peak that getrusage gives a child includes its parent's.
ADD_EACH = """
import pathlib, sys
from distreg_dask.cli import execute
for name in sys.argv[1:]:
    points = ["points.csv", "--targets"] if name.startswith("targets") else []
    assert execute(["add", "study", *points, name]) == 2, name
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def write_hollow_h5ad(path):
    with h5py.File(path, "w") as root:
        root.create_dataset("X", (10**10, 1), "f4", chunks=(10**5, 1))
        root.create_dataset("obs/bag", (10**10,), "i4", chunks=(10**5,))
        root["var/names"] = ["x"]
        root["obs"].attrs["column-order"], root["var"].attrs["_index"] = ["bag"], "names"


def write_workbook(path, rows, unpacked=None):
    """Write a sheet with the XML of some rows, and have the archive claim any `unpacked` size."""
    book = openpyxl.Workbook()
    book.active.append(["bag", "x"])
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(
        path, "w", zipfile.ZIP_STORED if unpacked else zipfile.ZIP_DEFLATED
    ) as zip:
        for name, content in members.items():
            zip.writestr(name, content.replace(b"</sheetData>", rows + b"</sheetData>"))
        if unpacked:
            zip.getinfo("xl/worksheets/sheet1.xml").file_size = unpacked


def write_zarr_with_one_chunk(path):
    root = zarr.open_group(path, mode="w")
    root.create_array("points", shape=(2**29, 1), chunks=(2**29, 1), dtype="f8")
    root["offsets"] = np.array([0, 2**29])


def write_one_arrow_batch(path):
    """Write 2 GiB in one column of one record batch. Zeros that are only read take no memory."""
    batch = pa.record_batch({"bag": np.zeros(2**28, np.int64), "x": np.zeros(2**28, np.int8)})
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(path, batch.schema, options=options) as writer:
        writer.write(batch)


def write_long_table_of_targets(path):
    """Write too many cells, which are varied enough not to be a decompression bomb."""
    rows = 2**20
    column = pa.array(np.random.default_rng(0).integers(0, 2, rows).astype(float))
    targets = {f"y{n}": column for n in range(limits.TARGET_CELLS // rows)}
    pyarrow.parquet.write_table(pa.table({"bag": column} | targets), path, write_statistics=False)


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
    write_workbook(tmp_path / "packed.xlsx", b"<row/>" * 2**22)
    write_workbook(tmp_path / "large.xlsx", b"<row/>" * 2**19, limits.WORKBOOK_BYTES + 1)
    write_workbook(tmp_path / "long.xlsx", b'<row r="2000000000"><c><v>1</v></c></row>')
    write_zarr_with_one_chunk(tmp_path / "chunk.zarr")
    write_one_arrow_batch(tmp_path / "batch.feather")
    write_long_table_of_targets(tmp_path / "targets.parquet")

    names = sorted(path.name for path in tmp_path.iterdir())
    save("bag,x\n0,1\n1,2\n", "points.csv")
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
