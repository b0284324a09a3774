"""The folders that lakes and warehouses write, and zipped Zarr stores."""

import json
import os
import shutil
import struct
import sys
import zlib
from datetime import date
from uuid import uuid4

import deltalake
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from s3fs import S3FileSystem

from distreg_dask.errors import InputError
from distreg_dask.readers import ReadOptions, expand, list_sources, read_targets
from tests.services import s3_error, s3_server

FRAME = pd.DataFrame({"bag": ["a", "a", "b/c", "d"], "x": [1.5, 2.0, 3.0, 4.0]})
ROWS = list(FRAME.itertuples(index=False, name=None))


def test_a_delta_table_gives_its_live_rows_and_a_new_stamp(read, tmp_path):
    deltalake.write_deltalake(table := tmp_path / "my lake" / "t", FRAME)
    (before,) = expand(tmp_path)
    assert expand(tmp_path) == [before]
    deltalake.DeltaTable(table).delete("bag = 'd'")
    (after,) = expand(tmp_path)
    assert (after.name, after.members) == (str(table), ())
    assert after.stamp != before.stamp
    assert read(table).rows == ROWS[:3]


def test_a_delta_table_with_partitions_a_checkpoint_and_a_new_column(read, tmp_path):
    first = pa.table(FRAME.assign(day=date(2024, 3, 1), emb=[[0.0, 1.0]] * 4))
    deltalake.write_deltalake(tmp_path, first, partition_by=["day", "bag"])
    later = first[:1].append_column("Odd name", [["new"]])
    deltalake.write_deltalake(tmp_path, later, mode="append", schema_mode="merge")
    deltalake.DeltaTable(tmp_path).update({"x": "9.0"}, predicate="bag = 'd'")
    deltalake.DeltaTable(tmp_path).create_checkpoint()
    result = read(tmp_path)
    assert result.schema.features == ("x", "emb_1", "emb_2", "Odd name")
    expected = [(*row, 0, 1, "") for row in [*ROWS[:3], ("d", 9)]] + [("a", 1.5, 0, 1, "new")]
    assert sorted(result.rows) == sorted(expected)


def test_a_deletion_vector_is_honoured(read, tmp_path):
    settings = {"delta.enableDeletionVectors": "true"}
    deltalake.write_deltalake(tmp_path, FRAME, configuration=settings)
    log = tmp_path / "_delta_log"
    actions = map(json.loads, (log / f"{0:020}.json").read_text().splitlines())
    (add,) = (action["add"] for action in actions if "add" in action)
    # The protocol's magic number, and a Roaring bitmap that holds only row 1.
    bitmap = struct.pack("<IQIIIHHIH", 1681511377, 1, 0, 12346, 1, 0, 0, 16, 1)
    file = tmp_path / f"deletion_vector_{uuid4()}.bin"
    checksum = struct.pack(">I", zlib.crc32(bitmap))
    file.write_bytes(struct.pack(">BI", 1, len(bitmap)) + bitmap + checksum)
    vector = {"storageType": "p", "pathOrInlineDv": file.as_uri(), "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": 1}
    commit = [
        {"remove": {"path": add["path"], "dataChange": True}},
        {"add": add | {"deletionVector": vector}},
    ]
    (log / f"{1:020}.json").write_text("\n".join(map(json.dumps, commit)))
    assert read(tmp_path).rows == [ROWS[0], *ROWS[2:]]


def test_a_delta_table_of_targets(tmp_path):
    deltalake.write_deltalake(tmp_path, FRAME[1:])
    deltalake.write_deltalake(tmp_path, FRAME[:1], mode="overwrite")
    assert read_targets(ReadOptions(targets=tmp_path), None, ["a"]).fields["x"].tolist() == [1.5]


@pytest.fixture(scope="module")
def s3():
    with s3_server() as server:
        yield server


@pytest.fixture
def delta_on_s3(s3, tmp_path):
    """The URL of a table from which the last row of `FRAME` has been deleted."""
    deltalake.write_deltalake(tmp_path, FRAME)
    deltalake.DeltaTable(tmp_path).delete("bag = 'd'")
    with s3.bucket() as bucket:
        S3FileSystem().put(f"{tmp_path}/", f"{bucket}/my lake/t/", recursive=True)
        yield f"{bucket}/my lake/t"


def test_a_delta_table_on_s3(read, delta_on_s3, monkeypatch):
    assert read(delta_on_s3.removesuffix("/t")).rows == ROWS[:3]
    with pytest.raises(InputError, match=r"/t is a Delta table.*own folder"):
        expand(f"{delta_on_s3}/*.parquet")
    # The variable for S3 alone outranks the general one, which now leads to no bucket.
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint := os.environ["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{endpoint}/elsewhere")
    assert read(delta_on_s3).rows == ROWS[:3]
    monkeypatch.setenv("AWS_ALLOW_HTTP", "false")
    with pytest.raises(InputError, match="no TLS, which AWS_ALLOW_HTTP forbids"):
        read(delta_on_s3)


@pytest.mark.parametrize("ending", [".json", ".parquet"])
def test_a_delta_table_is_not_blamed_for_its_store(read, s3, delta_on_s3, monkeypatch, ending):
    def impatient(address, storage_options, original=deltalake.DeltaTable):
        return original(address, storage_options=storage_options | {"max_retries": "1"})

    monkeypatch.setattr(deltalake, "DeltaTable", impatient)
    s3.imitate = lambda request: request["PATH_INFO"].endswith(ending) and answer
    answer = s3_error(403, "AccessDenied")
    with pytest.raises(InputError, match=r"deltalake has no access.*AWS_ACCESS_KEY_ID"):
        read(delta_on_s3)
    answer = s3_error(503, "SlowDown")
    with pytest.raises(ConnectionError, match="/t could not be fetched"):
        read(delta_on_s3, skip_bad=True)
    answer = s3_error(404, "NoSuchKey")
    with pytest.raises(InputError, match="Check that it is complete"):
        read(delta_on_s3)


def test_a_delta_table_is_never_read_without_its_log(read, tmp_path, monkeypatch):
    deltalake.write_deltalake(tmp_path / "t", FRAME, partition_by="bag")
    for part in ("**/*.parquet", "t/*/*.parquet", "t/*", "t/bag=a", "t/bag=a/*.parquet"):
        with pytest.raises(InputError, match=r"/t is a Delta table.*own folder"):
            expand(tmp_path / part)
    assert [source.layout for source in expand(tmp_path / "*")] == ["delta"]
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match=r"pip install \"\.\[delta\]\""):
        read(tmp_path)


@pytest.mark.parametrize(
    ("marker", "title"),
    [
        ("metadata/v1.metadata.json", "an Iceberg"),
        (f"metadata/00000-{'0123abcd-' * 4}.metadata.json", "an Iceberg"),
        (".hoodie/hoodie.properties", "a Hudi"),
    ],
)
def test_other_lakes_are_refused_by_name(save, tmp_path, marker, title):
    save("{}", f"t/{marker}")
    FRAME.to_parquet(save("", "t/data/0.parquet"))
    other = save("bag,x\na,1\n")
    for part in ("", "t", "**/*.parquet", *["t/data", "t/data/*"] * (title == "an Iceberg")):
        with pytest.raises(InputError, match=f"/t is {title} table"):
            expand(tmp_path / part)
    found = list_sources(tmp_path)
    assert ([s.name for s in found.sources], [*found.faults]) == ([str(other)], [f"{tmp_path}/t"])


@pytest.mark.parametrize("second", ["000001_0", "part-00001-1f2e.c000", "part-1.parquet"])
def test_shards_are_recognised_by_their_content(read, tmp_path, second):
    FRAME[:2].to_parquet(tmp_path / "000000000000")
    FRAME[2:].to_parquet(tmp_path / second)
    FRAME.to_parquet(tmp_path / "part-2.parquet.tmp")
    assert read(tmp_path).rows == ROWS


def test_shards_at_a_url_and_shards_of_targets(read):
    root = f"memory://{uuid4().hex}"
    FRAME[1:3].to_parquet(f"{root}/000000_0")
    FRAME[3:].to_parquet(f"{root}/000001_0")
    try:
        assert read(root).rows == ROWS[1:]
        targets = read_targets(ReadOptions(targets=root), None, FRAME.bag)
    finally:
        fsspec.filesystem("memory").rm(root, recursive=True)
    assert targets.fields["x"].tolist() == [2, 3, 4]


def test_a_listing_names_the_files_that_it_passes_over(read, save, tmp_path):
    for name in ("0000_part_00", "b.csv.zst", "README.md", "_SUCCESS", ".a.crc", "sub_$folder$"):
        save("bag,x\na,1\n", name)
    with pytest.raises(InputError, match=r"2 files with an unknown extension.*0000_part_00"):
        expand(tmp_path)
    assert read(tmp_path / "0*").rows == [("a", 1)]
    for name in ("slides/a.h5", "slides/b.hdf5", "Thumbs.db", "a.PNG", "a.csv.md5", "c.toml"):
        save("?", name)
    found = list_sources([tmp_path, tmp_path / "0*"])
    assert [s.name.rpartition("/")[2] for s in found.sources] == ["a.h5", "b.hdf5", "0000_part_00"]
    assert found.passed_over == (f"{tmp_path}/b.csv.zst",)


def fill(group, **layout):
    group.create_array("points", data=np.arange(8.0).reshape(4, 2), **layout)
    group.create_array("offsets", data=np.array([0, 1, 4]))
    return [("0", 0, 1), ("1", 2, 3), ("1", 4, 5), ("1", 6, 7)]


@pytest.mark.parametrize("layout", [{"chunks": (1, 2)}, {"chunks": (1, 2), "shards": (2, 2)}])
def test_a_store_that_zarr_zipped(read, tmp_path, layout):
    with zarr.storage.ZipStore(tmp_path / "bags.zarr.zip", mode="w") as store:
        rows = fill(zarr.create_group(store), **layout)
    result = read(tmp_path)
    assert (result.rows, result.notes) == (rows, [])


def test_a_store_that_was_zipped_with_its_folder(read, save, tmp_path):
    rows = fill(zarr.create_group(tmp_path / "bags.zarr", zarr_format=2), chunks=(1, 2))
    shutil.make_archive(tmp_path / "in/bags", "zip", tmp_path, "bags.zarr")
    shutil.make_archive(tmp_path / "in/other", "zip", save("?", "other/a.txt").parent)
    assert read(tmp_path / "in").rows == rows
    assert list_sources(tmp_path / "in").passed_over == (f"{tmp_path}/in/other.zip",)
