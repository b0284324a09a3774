"""An output folder is whole or unreadable at every instant, and holds only what distreg wrote."""

import os
import shutil
from dataclasses import replace

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from distreg_dask import InputError, RunError
from distreg_dask.core.table import Table
from distreg_dask.output.files import parquet_bytes, part_name
from distreg_dask.output.folders import claim_folder
from distreg_storage.files import files_at
from tests.snapshots import snapshots
from tests.world import files_in


def write(location, values, say=print, staging=lambda staging: staging):
    with claim_folder(location, say) as folder:
        folder.begin()
        folder.receive(
            staging(folder.staging).put(part_name(i), [parquet_bytes(Table(x=np.array([x])))])
            for i, x in enumerate(values)
        )
        folder.publish({part_name(i): str(x) for i, x in enumerate(values)})


def readings(folder):
    """Yield what pandas and DuckDB read, unless they fail."""
    for read in (pd.read_parquet, lambda path: duckdb.sql(f"from '{path}/**/*.parquet'").df()):
        try:
            yield read(folder)["x"].tolist()
        except (OSError, pa.ArrowInvalid, duckdb.Error):
            continue


def test_after_a_kill_at_any_step_readers_get_the_old_table_or_the_new_or_an_error(tmp_path):
    out = tmp_path / "out"
    write(out, [1, 2, 3])
    with snapshots(out, tmp_path / "copies") as copies:
        write(out, [7, 8])
    seen = [[*readings(copy)] for copy in copies]
    assert {str(read) for read in seen} == {str([[1, 2, 3]] * 2), "[]", str([[7, 8]] * 2)}
    for copy in copies:
        shutil.rmtree(copy / "_distreg/leases", ignore_errors=True)  # Its holder is not dead.
        write(copy, [5])
        assert sorted(files_in(copy)) == ["_distreg/files.json", part_name(0)]


def test_a_first_output_is_unreadable_until_it_is_whole_and_a_failure_leaves_nothing(tmp_path):
    def fail():
        with claim_folder(tmp_path / "out", print) as folder:
            folder.begin()
            assert [*readings(tmp_path / "out")] == []
            raise InputError("bad input")

    with pytest.raises(InputError, match="bad input"):
        fail()
    assert os.listdir(tmp_path) == []


def test_files_that_distreg_did_not_write_are_never_touched(tmp_path):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    write(ours, [1])
    theirs.mkdir()
    (tmp_path / "file").write_text("mine")
    for folder in (theirs, ours):
        pd.DataFrame({"x": [9]}).to_parquet(folder / part_name(1))
    before = files_in(tmp_path)
    for name, message in [("theirs", "did not write"), ("ours", "did not write"), ("file", "file")]:
        with pytest.raises(InputError, match=message):
            write(tmp_path / name, [2, 3])
    assert files_in(tmp_path) == before


def test_a_second_writer_is_kept_out(tmp_path):
    write(tmp_path, [1])
    with claim_folder(tmp_path, print), pytest.raises(RunError, match="Another run is writing"):
        write(tmp_path, [2])
    assert [*readings(tmp_path)] == [[1], [1]]


def test_the_driver_writes_for_a_worker_that_sees_another_disk_and_says_so(tmp_path):
    notes, elsewhere = [], files_at(tmp_path / "elsewhere")
    write(tmp_path / "out", [1, 2], notes.append, lambda staging: replace(staging, files=elsewhere))
    assert [*readings(tmp_path / "out")] == [[1, 2], [1, 2]]
    assert os.listdir(tmp_path) == ["out"]
    assert ["cannot write" in note for note in notes] == [True]
