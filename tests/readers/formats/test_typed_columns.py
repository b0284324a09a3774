"""Arrow's logical types, its streams, and its batches that are too large."""

import hashlib
from datetime import date, datetime
from decimal import Decimal
from uuid import UUID

import duckdb
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from distreg_dask.errors import InputError
from distreg_dask.readers import ReadOptions, read_targets
from distreg_dask.readers.formats import ipc

UUIDS = [UUID(int=7), UUID(int=2**127 + 11)]
DIGESTS = [hashlib.md5(text).digest() for text in (b"a", b"b")]
IDS = {
    "NUMERIC": (pa.array([Decimal(0), Decimal(100)], pa.decimal128(38, 9)), ["0", "100"]),
    "fractions": (
        pa.array([Decimal("-2.5"), Decimal("1e-9")], pa.decimal256(76, 38)),
        ["-2.5", "0.000000001"],
    ),
    "long": (pa.array([Decimal(10**30), Decimal(10**30 + 1)]), [str(10**30), str(10**30 + 1)]),
    "small": (pa.array([Decimal(10), Decimal(2)], pa.decimal32(5, 2)), ["10", "2"]),
    "UUID": (pa.array([each.bytes for each in UUIDS], pa.uuid()), list(map(str, UUIDS))),
    "digest": (pa.array(DIGESTS, pa.binary(16)), [each.hex() for each in DIGESTS]),
    "padded text": (pa.array([b"ab\0", b"abc"], pa.binary(3)), ["ab", "abc"]),
    "date": (pa.array([date(2024, 3, 1), date(2024, 3, 2)]), ["2024-03-01", "2024-03-02"]),
    "time": (
        pa.array([datetime(2024, 3, 1), datetime(2024, 3, 1, 18)]),
        ["2024-03-01", "2024-03-01 18:00:00"],
    ),
    "month": (
        pa.array(pd.Series(pd.period_range("2024-03", periods=2, freq="M"))),
        ["2024-03", "2024-04"],
    ),
    "dictionary": (pa.array([Decimal("1.00"), Decimal("2.00")]).dictionary_encode(), ["1", "2"]),
    "runs": (pc.run_end_encode(pa.array(["a", "b"])), ["a", "b"]),
}
TABLE = pa.table({"bag": pa.array(list("aab")).dictionary_encode(), "x": [1.5, 2.0, 3.0]})
ROWS = [("a", 1.5), ("a", 2), ("b", 3)]


@pytest.mark.parametrize("kind", IDS)
def test_typed_ids_are_spelled_as_in_a_text_table(read, tmp_path, kind):
    ids, texts = IDS[kind]
    table = pa.table({"bag": ids, "x": [1.5, 2.5]})
    pyarrow.feather.write_feather(table, tmp_path / "t.arrow")
    assert read(tmp_path / "t.arrow").parts.ids.tolist() == texts
    assert read_targets(ReadOptions(targets=table), None, texts).ids.tolist() == texts


def test_uuids_from_duckdb_match_its_own_csv(read, tmp_path):
    rows = duckdb.sql("select uuid() as bag, range as y from range(3)").to_arrow_table()
    typed = duckdb.from_arrow(rows).select("bag::uuid as bag, y")
    typed.write_parquet(str(tmp_path / "t.parquet"))
    typed.write_csv(str(tmp_path / "t.csv"))
    ids = read(tmp_path / "t.parquet").parts.ids.tolist()
    assert read_targets(ReadOptions(targets=tmp_path / "t.csv"), None, ids).ids.tolist() == ids


def test_typed_values_are_categories(read):
    bins = pd.DataFrame({"bag": "a", "age": pd.cut([5, 30, 99], [0, 18, 65])})
    assert read(bins).text("age") == ["(0, 18]", "(18, 65]", ""]
    flags = pa.Bool8Array.from_numpy(np.array([True, False]))
    table = pa.table({"bag": ["a", "a"], "flag": flags, "code": IDS["NUMERIC"][0]})
    assert read(table, categorical="code").rows == [("a", "true", "0"), ("a", "false", "100")]


@pytest.mark.parametrize("values", [DIGESTS, [b"\x12\x00\x01", b"\x10\x00\x02"]])
def test_bytes_of_a_fixed_width_are_no_feature_and_do_no_harm(read, tmp_path, values):
    path, digests = tmp_path / "t.parquet", pa.array(values, pa.binary(len(values[0])))
    pq.write_table(pa.table({"bag": ["a", "b"], "x": [1, 2], "digest": digests}), path)
    assert read(path, ignore="digest").rows == [("a", 1), ("b", 2)]
    with pytest.raises(InputError, match=r"column 'digest' holds bytes.*--ignore"):
        read(path)
    with pytest.raises(InputError, match="column 'digest' holds bytes"):
        read(path, weight="digest")


def write_stream(table, path, compression=None, rows=2):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(path, table.schema, options=options) as writer:
        writer.write_table(table, rows)


def write_file(table, path, compression=None, rows=2):
    pyarrow.feather.write_feather(table, path, compression or "uncompressed", chunksize=rows)


@pytest.mark.parametrize("name", ["t.arrows", "t.arrow", "000000_0"])
def test_a_stream_is_read(read, tmp_path, name):
    write_stream(TABLE, tmp_path / name, "lz4")
    assert read(tmp_path).rows == ROWS
    polars.from_arrow(TABLE).write_ipc_stream(tmp_path / name)
    assert read(tmp_path).rows == ROWS


def test_a_file_from_polars_is_read(read, tmp_path):
    polars.from_arrow(TABLE).write_ipc(tmp_path / "t.ipc", compression="zstd")
    assert read(tmp_path).rows == ROWS


def test_a_stream_that_is_cut_anywhere_or_doubled_is_refused(read, tmp_path):
    write_stream(TABLE, path := tmp_path / "t.arrows")
    whole = path.read_bytes()
    for content in [whole + whole, *(whole[:stop] for stop in range(8, len(whole), 8))]:
        path.write_bytes(content)
        with pytest.raises(InputError, match="complete"):
            read(path)


@pytest.mark.parametrize("write", [write_file, write_stream])
@pytest.mark.parametrize("as_dictionary", [False, True])
def test_a_batch_that_is_too_large_is_refused_before_it_is_unpacked(
    read, tmp_path, write, as_dictionary
):
    text = pa.array(["a" * 2**24])
    table = pa.table({"bag": text.dictionary_encode() if as_dictionary else text, "x": [1]})
    write(table, path := tmp_path / "t.arrow", "zstd")
    # With its packed bytes spoilt, only the header can show the size.
    path.write_bytes(path.read_bytes().replace(b"\x28\xb5\x2f\xfd", b"\0" * 4))
    with pytest.raises(InputError, match=r"t\.arrow unpacks to more than the limit"):
        read(path)


@pytest.mark.parametrize("write", [write_file, write_stream])
def test_only_so_much_is_unpacked_at_once(read, tmp_path, monkeypatch, write):
    monkeypatch.setattr(ipc, "_UNPACKED_AT_ONCE", 4000)
    table, path = pa.table({"bag": [1] * 1000, "x": np.arange(1000.0)}), tmp_path / "t.arrow"
    write(table, path, "zstd", rows=200)
    assert len(read(path).rows) == 1000
    write(table, path, "zstd", rows=1000)
    with pytest.raises(InputError, match=r"t\.arrow has a record batch.*limit"):
        read(path)
