"""Parquet, Arrow, JSON Lines, workbooks and frames against the same table as CSV."""

import gzip
import sys
from decimal import Decimal

import dask.dataframe
import numpy as np
import openpyxl
import pandas as pd
import polars
import pyarrow as pa
import pytest

from distreg_dask.errors import InputError
from distreg_dask.readers import limits

FRAME = pd.DataFrame(
    {
        "bag": ["007", "007", "a/b"],
        "x": [1.5, -0.25, 2.125],
        "count": [1, 2, 3],
        "kind": ["café", None, "tea"],
        "open": [True, False, True],
        "y": [2.5, 2.5, -3.0],
    }
)
ROWS = [
    ("007", 1.5, 1, "café", "true"),
    ("007", -0.25, 2, "", "false"),
    ("a/b", 2.125, 3, "tea", "true"),
]
WRITERS = {
    "t.parquet": lambda path: FRAME.to_parquet(path),
    "indexed.parquet": lambda path: FRAME.set_axis([5, 3, 9]).to_parquet(path),
    "parquet.without-extension": lambda path: FRAME.to_parquet(path),
    "partitioned": lambda path: FRAME.to_parquet(path, partition_cols=["bag"]),
    "t.feather": lambda path: FRAME.to_feather(path),
    "t.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "t.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "t.json.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "merged.xlsx": lambda path: FRAME.set_index(["bag", "y", "x"]).to_excel(path),
    "t.xlsx": lambda path: FRAME.to_excel(path, index=False),
    "offset.xlsx": lambda path: FRAME.to_excel(path, startrow=3, startcol=2),
}
FRAMES = {
    "pandas": lambda: FRAME,
    "pandas index": lambda: FRAME.set_index("bag"),
    "pandas categories": lambda: FRAME.astype({"bag": "category", "kind": "category"}),
    "pandas nullable": lambda: FRAME.convert_dtypes(),
    "Polars": lambda: polars.from_pandas(FRAME),
    "lazy Polars": lambda: polars.from_pandas(FRAME).lazy(),
    "Dask": lambda: dask.dataframe.from_pandas(FRAME, npartitions=2),
    "Arrow": lambda: pa.table(FRAME),
    "mapping": lambda: FRAME.to_dict("list"),
}


@pytest.fixture
def digest(read, save):
    return read(save(FRAME.to_csv(index=False)), target="y").sources[0].digest


@pytest.mark.parametrize("name", WRITERS)
def test_files_agree_with_csv(read, tmp_path, digest, name):
    WRITERS[name](tmp_path / name)
    result = read(tmp_path / name, target="y")
    assert (result.rows, result.sources[0].digest) == (ROWS, digest)


@pytest.mark.parametrize("name", FRAMES)
def test_frames_agree_with_csv(read, digest, name):
    result = read(FRAMES[name](), target="y")
    assert (result.rows, result.sources[0].digest) == (ROWS, digest)


def test_points_keep_their_precision(read):
    single = pd.DataFrame({"bag": [1], "x": np.float32([0.1])})
    assert read(single).bags.points.dtype == np.float32
    mixed = read([single, pd.DataFrame({"bag": [2], "x": [0.1]})])
    assert mixed.rows == [("1", float(np.float32(0.1))), ("2", 0.1)]
    assert read(pa.table({"bag": [1], "x": [Decimal("0.3")]})).rows == [("1", 0.3)]


def test_numeric_ids_are_spelled_as_whole_numbers(read):
    assert read({"bag": [7.0, 2.5], "x": [1, 2]}).parts.ids.tolist() == ["7", "2.5"]
    assert read({"bag": [2**62 + 1, -1], "x": [1, 2]}).parts.ids.tolist() == [str(2**62 + 1), "-1"]


def test_a_word_among_a_frames_numbers_is_reported(read):
    with pytest.raises(InputError, match="row 1, column 'x': 'oops' is not a number"):
        read(pd.DataFrame({"bag": "a", "x": [1.5, "oops", 2.0]}))


def test_nested_columns_must_be_left_out(read, save):
    for source in ({"bag": ["a"], "x": [1], "v": [[[1]]]}, save('{"bag":"a","x":1,"v":[[1]]}')):
        with pytest.raises(InputError, match=r"column 'v' holds (list|struct).*--ignore"):
            read(source)
        assert read(source, ignore="v").rows == [("a", 1)]


def test_json_lines_name_the_broken_row(read, save):
    with pytest.raises(InputError, match="row 3 is not a complete JSON object"):
        read(save(gzip.compress(b'{"bag":1,"x":1}\n\n{"bag":1,"x"'), "t.jsonl.gz"))


def test_a_json_list_or_a_zip_archive_is_refused_by_its_kind(read, tmp_path):
    FRAME.to_json(tmp_path / "t.json", orient="records", indent=2)
    with pytest.raises(InputError, match="Give JSON Lines"):
        read(tmp_path / "t.json")
    FRAME.to_csv(tmp_path / "t.csv.zip")
    with pytest.raises(InputError, match="is a zip archive"):
        read(tmp_path / "t.csv.zip")


def test_partitions_named_by_a_pattern_keep_their_keys(read, tmp_path):
    FRAME.assign(day="mon").to_parquet(tmp_path, partition_cols=["day", "bag"])
    result = read(tmp_path / "**/*.parquet", target="y")
    assert (result.rows, result.schema.extras) == (ROWS, ("day",))


def test_a_partition_that_lacks_a_column_is_refused(read, tmp_path):
    for bag, column in ("ax", "bz"):
        (tmp_path / f"bag={bag}").mkdir()
        pd.DataFrame({column: [1]}).to_parquet(tmp_path / f"bag={bag}" / "0.parquet")
    with pytest.raises(InputError, match=r"bag=b/0.parquet lacks 'x'"):
        read(tmp_path)


@pytest.fixture
def workbook(tmp_path):
    def workbook(**sheets):
        book = openpyxl.Workbook()
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
            sheet["A2"].number_format = "000"
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return workbook


def test_choosing_a_sheet(read, workbook):
    notes, first, second = [["Read me"]], [["bag", "x"], [7, 1]], [["bag", "x"], ["b", 2]]
    assert read(workbook(notes=notes, first=first)).rows == [("007", 1)]
    path = workbook(first=first, second=second)
    with pytest.raises(InputError, match=r"'first', 'second'.*--sheet"):
        read(path)
    assert read(path, sheet="Second").rows == [("b", 2)]


def test_a_stored_number_is_never_read_as_thousands(read, workbook):
    with pytest.raises(InputError, match="row 2, column 'x'"):
        read(workbook(data=[["bag", "x"], ["a", 1.234], ["a", "0,5"]]))
    assert read(workbook(data=[["bag", "x", "z"], ["a", 1.234, "0,5"]])).rows == [("a", 1.234, 0.5)]


def test_numbers_stored_as_text_use_the_decimal_mark_of_other_columns(read, workbook, save):
    assert read(workbook(data=[["bag", "x", "z"], ["a", "1.200", "0,5"]])).rows == [
        ("a", 1200, 0.5)
    ]
    lines = save('{"bag": "a", "u": 1.234, "v": "1.234", "z": "0,5"}', "t.jsonl")
    assert read(lines).rows == [("a", 1.234, 1234, 0.5)]


def test_a_workbook_with_too_many_cells_is_refused(read, workbook, monkeypatch):
    monkeypatch.setattr(limits, "WORKBOOK_CELLS", 100)
    with pytest.raises(InputError, match="limit of 100 cells"):
        read(workbook(data=[["bag", "x"], *[["a", 1]] * 100]))


def test_a_missing_extra_gives_its_install_command(read, workbook, monkeypatch):
    path = workbook(data=[["bag", "x"], ["a", 1]])
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match=r'pip install "\.\[xlsx\]"'):
        read(path)


def test_a_formula_without_a_saved_value_gets_a_warning(read, tmp_path):
    path = tmp_path / "points.xlsx"
    pd.DataFrame({"bag": ["a", "b"], "x": [1, 2], "y": [5, "=B3*2"]}).to_excel(path, index=False)
    assert "that in C3 have no saved value" in read(path, target="y").warnings


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_parquet_text_may_have_any_encoding(read, tmp_path, encoding):
    path = tmp_path / "points.parquet"
    table = pd.DataFrame({"bag": ["a", "b"], "x": [1.0, 2.0]})
    table.to_parquet(path, use_dictionary=False, column_encoding={"bag": encoding})
    assert read(path).rows == [("a", 1.0), ("b", 2.0)]


def test_a_dictionary_that_arrow_batches_share_counts_once(read, tmp_path):
    path, ids = tmp_path / "points.feather", [f"{number:0200}" for number in range(1000)]
    table = pd.DataFrame({"bag": pd.Categorical(ids), "x": range(1000)})
    table.to_feather(path, compression="zstd", chunksize=5)
    assert len(read(path).rows) == 1000


def test_a_header_that_is_merged_down_over_a_row_of_units_is_not_a_bag(read, tmp_path):
    import openpyxl

    book, path = openpyxl.Workbook(), tmp_path / "points.xlsx"
    for row in (["bag", "x", "z"], [None, "(mm)", "(kg)"], ["a", 1, 2], ["b", 3, 4]):
        book.active.append(row)
    book.active.merge_cells("A1:A2")
    book.save(path)
    assert read(path).rows == [("a", 1.0, 2.0), ("b", 3.0, 4.0)]
