"""Which of a folder's files are data, so that no row is read twice or after its deletion."""

import gzip
import re
import shutil
from uuid import uuid4

import deltalake
import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr

from distreg_dask.errors import InputError
from distreg_dask.readers import ReadOptions, expand, list_sources, read_targets

FRAME = pd.DataFrame({"bag": ["a", "b"], "x": [1.5, 2.0]})
ROWS = [("a", 1.5), ("b", 2.0)]


def listed(folder):
    """The names of the sources, and of the files that are passed over."""
    found = list_sources(folder)
    groups = [source.name for source in found.sources], found.passed_over
    return tuple([name.removeprefix(f"{folder}/") for name in names] for names in groups)


@pytest.mark.parametrize("place", ["disk", "store"])
@pytest.mark.parametrize(
    ("marker", "file"),
    [
        ("_delta_log/0.json", "a.parquet"),
        ("_delta_log/0.json", "site=a/a.parquet"),
        ("_delta_log/0.json", "Xy/a.parquet"),
        ("metadata/v1.metadata.json", "data/a.parquet"),
        (".hoodie/hoodie.properties", "2024/03/a.parquet"),
        ("asia/.hoodie_partition_metadata", "asia/a.parquet"),
    ],
)
def test_no_part_of_a_lake_is_read_on_its_own(tmp_path, place, marker, file):
    root = str(tmp_path) if place == "disk" else f"memory://{uuid4().hex}"
    for name in (f"t/{marker}", f"t/{file}", "t/labels.csv", "beside.parquet"):
        with fsspec.open(f"{root}/{name}", "wb") as handle:
            handle.write(b"?")
    for part in {file, file.rpartition("/")[0] or file, file.replace("a.parquet", "*.parquet")}:
        with pytest.raises(InputError, match="table, whose files may hold deleted"):
            expand(f"{root}/t/{part}")
    assert len(expand([f"{root}/t/labels.csv", f"{root}/beside.parquet"])) == 2


@pytest.mark.parametrize("name", ["a%20b", "100%25/t"])
def test_a_delta_table_with_an_escape_in_its_path(read, tmp_path, name):
    deltalake.write_deltalake(tmp_path / "plain", FRAME, partition_by="bag")
    shutil.copytree(tmp_path / "plain", tmp_path / name)
    assert sorted(read(tmp_path / name).rows) == ROWS


@pytest.mark.parametrize(
    ("first", "second", "leftover"),
    [
        ("t/k=1/p.parquet", "t/k=2/p.parquet", "t/k=2/p.parquet.tmp"),
        ("t/k=1/p.parquet", "t/k=2/rows", "t/k=3/p.parquet.tmp"),
        ("t/k=1/p.parq", "t/k=2/p.parq", "t/k=2/p.parq.bak"),
        ("t.parquet/p.parquet", "t.parquet/000001_0", "t.parquet/p_2"),
    ],
)
def test_a_leftover_in_a_table_of_many_files(read, save, tmp_path, first, second, leftover):
    for name, frame in ((first, FRAME[:1]), (second, FRAME[1:]), (leftover, FRAME)):
        frame.to_parquet(save("", name))
    save("Hello", f"{first.rpartition('/')[0]}/notes.md")
    result = read(tmp_path, features="x")
    assert sorted(result.rows) == ROWS
    assert "Passed over 1 file " in result.warnings
    assert leftover in result.warnings
    assert sorted(read_targets(ReadOptions(targets=tmp_path), None, FRAME.bag).ids) == ["a", "b"]


def test_a_damaged_file_of_a_partitioned_folder_is_named(read, save, tmp_path):
    FRAME.to_parquet(save("", "k=1/p.parquet"))
    save("?", "k=2/p.parquet")
    with pytest.raises(InputError, match=r"k=2/p\.parquet cannot be read"):
        read(tmp_path)


def test_only_the_names_of_shards_need_no_extension(save, tmp_path):
    trino = f"20240301_101500_00007_abc12_{uuid4()}"
    shards = ["000000_0_copy_1", "0001_part_00", trino, "out-000000000003", "part-0.parquet"]
    copies = ["000000_0_old", "data_20240301", "data_backup", "part-0"]
    for name in (*shards, *copies):
        FRAME.to_parquet(tmp_path / name)
    assert listed(tmp_path) == (shards, copies)


@pytest.mark.parametrize("backup", ["z", "z.zarr", "old/monday"])
def test_a_zipped_backup_is_passed_over(tmp_path, backup):
    zarr.create_group(tmp_path / "z.zarr").create_array("points", data=np.ones((2, 2)))
    shutil.make_archive(tmp_path / backup, "zip", tmp_path / "z.zarr")
    assert listed(tmp_path) == (["z.zarr"], [f"{backup}.zip"])


@pytest.mark.parametrize("ids", ["ab", "cd"])
def test_a_zipped_store_that_a_pattern_takes_is_named_if_it_repeats_bags(read, tmp_path, ids):
    store = zarr.create_group(tmp_path / "z.zarr")
    store.create_array("points", data=np.arange(8.0).reshape(2, 2, 2))
    store.create_array("ids", shape=2, dtype=str)[:] = np.array([*ids])
    shutil.make_archive(tmp_path / "monday", "zip", tmp_path / "z.zarr")
    store["ids"][:] = np.array([*"ab"])
    warning = rf"2 bags \('a', 'b'\) are in '{tmp_path}/monday.zip' and in other files"
    assert bool(re.search(warning, read(tmp_path / "*").warnings)) == (ids == "ab")


@pytest.mark.parametrize(
    ("name", "is_named"),
    [("a.csv.gz", True), ("backup.csv.gz", True), ("a.csv.bak", True), ("day2.csv.gz", False)],
)
def test_a_backup_of_a_table_is_named(read, save, tmp_path, name, is_named):
    older = b"bag,x\na,1.5\n"
    save(older + b"a,2.5\n", "a.csv")
    save(gzip.compress(older) if name.endswith(".gz") else older, name)
    assert (f"{name}' and in other files" in read(tmp_path / "*").warnings) == is_named


@pytest.mark.parametrize("stray", ["model.h5", "runs/1.hdf5", "a.h5", "points.ipc"])
def test_a_stray_file_does_not_change_a_folder_of_tables(save, tmp_path, stray):
    save("bag,x\na,1.5\na,2.5\n")
    save("?", stray)
    assert listed(tmp_path) == (["points.csv"], [stray])


@pytest.mark.parametrize(("name", "ids"), [("labels.csv", "cd"), ("cohort.csv", ["a.svs", "b"])])
def test_a_table_of_labels_beside_slides_is_left_out(read, save, tmp_path, name, ids):
    for bag in "ab":
        with h5py.File(tmp_path / f"{bag}.h5", "w") as file:
            file["features"] = np.ones((1, 2))
    save("slide,y\n" + "".join(f"{bag},1\n" for bag in ids), name)
    assert listed(tmp_path) == (["a.h5", "b.h5"], [name])
    assert read(tmp_path, bag_from="file").rows == [("a", 1, 1), ("b", 1, 1)]
