"""Filtering Arrow's views, and giving a later add the options of the first."""

import deltalake
import numpy as np
import pyarrow as pa
import pytest

from distreg_dask import InputError, Study
from distreg_dask.readers import ReadOptions, read_targets
from distreg_dask.readers.schema.consistency import update_schema
from distreg_dask.readers.table import RowBatch

VIEWS = pa.array(["a", "b", "c", "d"], pa.string_view())
VECTORS = {"bag": ["a"], "emb": [[1.0, 2.0, 3.0]], "x": [4.0]}


@pytest.mark.parametrize(
    "column",
    [
        VIEWS,
        VIEWS.cast(pa.binary_view()),
        pa.ListArray.from_arrays(range(5), VIEWS),
        pa.DictionaryArray.from_arrays([3, 2, 1, 0], VIEWS),
        pa.StructArray.from_arrays([VIEWS], ["name"]),
        pa.RunEndEncodedArray.from_arrays([3, 4], ["a", "b"]),
    ],
)
@pytest.mark.parametrize("kept", [[], [0, 2, 3]])
def test_any_column_can_be_filtered(column, kept):
    batch = RowBatch({"c": column}, range(4)).where(np.isin(range(4), kept))
    assert batch.columns["c"].to_pylist() == [column[row].as_py() for row in kept]


def test_rows_of_a_delta_table_with_text_can_be_left_out(read, tmp_path):
    table = pa.table({"bag": ["a", "b", "c"], "x": [1.0, None, 3.0], "site": ["u", "u", "v"]})
    deltalake.write_deltalake(tmp_path, table)
    assert read(tmp_path, missing="drop", where="site == 'u'").rows == [("a", 1, "u")]
    options = ReadOptions.of(targets=tmp_path, target="x", covariate="site", unmatched="skip")
    assert read_targets(options, None, ["a", "c"]).fields["site"].tolist() == ["u", "v"]


@pytest.mark.parametrize(
    ("options", "row"),
    [
        ({"features": "emb"}, (1, 2, 3)),
        ({"features": ["e*b", "x"], "ignore": "emb_3"}, (1, 2, 4)),
        ({"ignore": "emb"}, (4,)),
        ({"ignore": "emb*"}, (4,)),
    ],
)
def test_options_that_name_a_vector_can_be_repeated(read, options, row):
    assert read(VECTORS, read(VECTORS, **options).schema, **options).rows == [("a", *row)]


@pytest.mark.parametrize("options", [{"features": "emb"}, {"features": "x"}, {"ignore": "emb"}])
def test_options_that_name_a_vector_may_contradict_the_study(read, options):
    schema = read(VECTORS).schema
    with pytest.raises(InputError, match="contradicts the study"):
        read(VECTORS, schema, **options)


@pytest.mark.parametrize("cell", [1.0, [1.0, 2.0]])
def test_a_column_that_is_named_like_a_place_in_a_vector(read, cell):
    with pytest.raises(InputError, match="more than one column named 'f_2'"):
        read({"bag": ["a"], "f": [[1.0, 2.0]], "f_2": [cell]})


def test_later_labels_may_add_a_code_for_missing_values(read, save):
    schema = read(VECTORS, missing_code=-1).schema
    labels = save("bag,y\na,-9999\nb,-1\nc,2\n")
    options = ReadOptions.of(targets=labels, missing_code=[-1, -9999])
    assert update_schema(schema, options, has_points=False).missing_code == schema.missing_code
    np.testing.assert_equal(
        read_targets(options, schema, [*"abc"]).fields["y"], [np.nan, np.nan, 2]
    )
    for codes, has_points in (([-1, -9999], True), ([-9999], False)):
        options = ReadOptions.of(targets=labels, missing_code=codes)
        with pytest.raises(InputError, match="contradicts the study"):
            update_schema(schema, options, has_points=has_points)


def test_a_study_takes_later_labels_with_a_code_of_their_own(tmp_path, save):
    study = Study(tmp_path / "study", workers=0)
    study.add({"bag": ["a", "b"], "x": [1.5, 2.5]})
    with pytest.warns(match="marked as missing"):
        study.add(targets=save("bag,y\na,-9999\nb,2\n"), missing_code=-9999)
    assert study.bags().set_index("bag").y.dropna().to_dict() == {"b": 2}


def test_many_targets_with_gaps_share_one_warning(tmp_path):
    targets = {f"y{number}": [1.0, float("nan")] for number in range(40)}
    with pytest.warns(match="marked as missing|lack 37 more targets: 'y3'") as caught:
        Study(tmp_path / "study", workers=0).add(
            {"bag": ["a", "b"], "x": [1.5, 2.5], **targets}, target=list(targets)
        )
    assert len(caught) == 4
