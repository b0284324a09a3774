"""A column of equally long lists is that many features."""

import json

import dask
import dask.dataframe
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from distreg_dask.errors import InputError
from distreg_dask.readers import ReadOptions, expand, limits
from distreg_dask.readers.formats import open_table, parquet

BAGS, MATRIX = ["a", "a", "b"], np.float32([[1.5, 2], [3, -4.25], [5, 6]])
ROWS = [(bag, *row) for bag, row in zip(BAGS, MATRIX.tolist(), strict=True)]
TYPES = {
    "list": pa.list_(pa.float32()),
    "large": pa.large_list(pa.float32()),
    "fixed": pa.list_(pa.float32(), 2),
    "tensor": pa.fixed_shape_tensor(pa.float32(), [2]),
}
OBJECTS = pd.DataFrame({"bag": BAGS, "emb": list(MATRIX)})


def as_json_lines(rows):
    return "".join(json.dumps({"bag": "a", "x": 1, "emb": row}) + "\n" for row in rows)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("write", [pq.write_table, pyarrow.feather.write_feather])
def test_each_type_of_list_is_read_from_files(read, tmp_path, kind, write):
    write(pa.table({"bag": BAGS, "emb": pa.array(MATRIX.tolist(), TYPES[kind])}), tmp_path / "t")
    result = read(tmp_path / "t")
    assert (result.rows, result.schema.numeric) == (ROWS, ("emb_1", "emb_2"))
    assert result.bags.points.dtype == np.float32


def test_frames_and_json_lines_agree_with_a_column_per_feature(read, save):
    first = read({"bag": BAGS, "emb_1": MATRIX[:, 0], "emb_2": MATRIX[:, 1]})
    with dask.config.set({"dataframe.convert-string": False}):
        for source in (
            OBJECTS,
            OBJECTS.assign(emb=[MATRIX[0], MATRIX[1].astype(float), (5, 6)]),
            polars.DataFrame({"bag": BAGS, "emb": MATRIX}),
            dask.dataframe.from_pandas(OBJECTS, npartitions=2),
            {"bag": BAGS, "emb": MATRIX},
            save(OBJECTS.to_json(orient="records", lines=True), "t.jsonl"),
        ):
            assert read(source).rows == read(source, first.schema).rows == ROWS


@pytest.mark.parametrize("odd", [[], [1.0], [1.0, 2.0, 3.0]])
def test_another_length_is_refused_with_its_row_unless_left_out(read, save, tmp_path, odd):
    rows = [[1.0, 2.0], [3.0, 4.0], odd]
    pq.write_table(pa.table({"bag": ["a"] * 3, "x": [1] * 3, "emb": rows}), tmp_path / "t.parquet")
    for source in (tmp_path / "t.parquet", save(as_json_lines(rows), "t.jsonl")):
        with pytest.raises(InputError, match=rf"row 3, column 'emb': the list has {len(odd)} val"):
            read(source)
        for options in ({"ignore": "emb"}, {"features": "x"}):
            later = read(source, read(source, **options).schema)
            assert (later.rows, later.notes) == ([("a", 1)] * 3, [])


def test_a_later_file_must_have_the_length_of_the_first(read):
    with pytest.raises(InputError, match="has 3 values, and others have 2"):
        read({"bag": ["c"], "emb": [[1, 2, 3]]}, read(OBJECTS).schema)


def test_a_portion_must_have_the_length_of_the_first(tmp_path):
    table = pa.table({"bag": BAGS, "emb": [[1, 2], [3, 4], [5, 6, 7]]})
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=1)
    (source,) = expand(tmp_path)
    with open_table(source, ReadOptions(), None) as whole:
        _, second, third = whole.split(1)
    with open_table(source, ReadOptions(), None, portion=second) as part:
        assert [batch.columns["emb_2"].to_pylist() for batch in part.read(["emb_2"])] == [[4]]
    with (
        open_table(source, ReadOptions(), None, portion=third) as part,
        pytest.raises(InputError, match="has 3 values"),
    ):
        list(part.read(["emb_2"]))


def test_a_missing_list_or_value_is_missing(read, save):
    rows = [None, [1.0, 2.0], [None, 3.0], None, [4.0, 5.0]]
    for source in ({"bag": ["a"] * 5, "x": [1] * 5, "emb": rows}, save(as_json_lines(rows))):
        with pytest.raises(InputError, match="5 missing values"):
            read(source)
        assert read(source, missing="drop").rows == [("a", 1, 1, 2), ("a", 1, 4, 5)]


def test_options_name_a_vector_or_its_places(read):
    frame = OBJECTS.assign(x=[7, 8, 9])
    assert read(frame, features="emb").rows == ROWS
    first = read(frame, ignore="emb_2")
    assert read(frame, first.schema).rows == [("a", 1.5, 7), ("a", 3, 8), ("b", 5, 9)]


def test_long_lists_are_unpacked_a_few_rows_at_a_time(tmp_path):
    values = np.random.default_rng(0).integers(100, size=(5000, 1024), dtype=np.int8)
    lists = pa.FixedSizeListArray.from_arrays(values.ravel(), 1024)
    pq.write_table(pa.table({"emb": lists}), tmp_path / "t.parquet")
    with (tmp_path / "t.parquet").open("rb") as file:
        sizes = [len(batch) for batch in parquet._read_batches(file, ["emb"], {}, "")]
    assert (sum(sizes), max(sizes)) == (5000, limits.BATCH_CELLS // 1024)
