import json

import numpy as np
import pandas as pd
import pytest

from distreg_dask.errors import InputError
from distreg_dask.readers import Schema

FRAME = pd.DataFrame(
    {
        "County": np.repeat(["a", "b"], 20),
        "row": np.arange(40),
        "CD4": np.linspace(1, 2, 40),
        "CD8": np.linspace(3, 4, 40),
        "race": np.tile([1, 2, 3, 4], 10),
        "sex": np.tile(["f", "m"], 20),
        "y": np.repeat([1.0, 2.0], 20),
    }
)


@pytest.fixture(scope="module")
def schema(read):
    options = {"ignore": ["row", "sex"], "categorical": "race", "transform": "CD4=arcsinh:5"}
    return read(FRAME, bag="county", target="y", **options).schema


def test_roles_are_described_and_survive_json(schema):
    assert schema.describe() == [
        "bag: county",
        "numeric: CD4, CD8",
        "categorical: race",
        "transformed: CD4 (arcsinh:5)",
        "targets: y",
        "ignored: sex, row",
    ]
    assert schema.extras == ("sex",)
    assert Schema.from_json(json.loads(json.dumps(schema.to_json()))) == schema


@pytest.mark.parametrize(
    "record", [[], {"numeric": "x"}, {"bag": None}, {"run": 1}, {"transforms": {"x": "exec"}}]
)
def test_damaged_roles_are_refused(record):
    with pytest.raises(InputError):
        Schema.from_json(record)


def test_warnings_of_row_ids_and_codes(read):
    ids, codes = read(FRAME, bag="county").notes
    assert "ids: 'row'" in ids
    assert "codes for categories: 'race'" in codes


def test_categories_that_differ_only_in_spelling_get_a_warning(read):
    assert "'Tea', 'tea'" in read({"bag": list("aab"), "kind": ["tea", "Tea", "milk"]}).warnings


def test_later_files_reuse_the_roles(read, schema):
    later = read({"Race": [2.0], "cd8": [3], "cd4": [5], "COUNTY": ["c"], "new": [0]}, schema)
    assert later.rows == [("c", np.arcsinh(1), 3, "2")]
    assert later.text("sex") == [""]
    assert np.isnan(later.field("y")).all()
    assert "'new'" in later.warnings


def test_a_later_file_may_bring_a_new_target(read, schema):
    later = read(FRAME.assign(z="yes"), schema, target="z", features=["CD*", "race"])
    assert later.schema.targets == ("y", "z")
    assert later.field("z") == ["yes", "yes"]


@pytest.mark.parametrize(
    "option",
    [
        {"bag": "sex"},
        {"weight": "row"},
        {"ignore": "CD*"},
        {"features": "CD4"},
        {"categorical": "CD8"},
        {"transform": "CD*=log"},
        {"target": "CD4"},
        {"covariate": "sex"},
        {"no_header": True},
    ],
)
def test_an_option_cannot_contradict_the_study(read, schema, option):
    with pytest.raises(InputError, match="contradicts the study"):
        read(FRAME, schema, **option)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bag": None}, "no column named 'bag'.*--bag"),
        ({"bag": "conty"}, "Did you mean 'County'"),
        ({"target": "outcome"}, "no column 'outcome'"),
        ({"ignore": "rwo"}, "matches no column"),
        ({"ignore": "*"}, "no column left"),
        ({"target": "y", "weight": "y"}, "both --weight and --target"),
        ({"transform": "row=log"}, "row 0, column 'row'.*no finite log"),
        ({"transform": "sex=log"}, "matches no numeric feature"),
        ({"transform": "CD*=asinh"}, "Did you mean 'arcsinh'"),
        ({"transform": "CD*=arcsinh:0"}, "positive"),
        ({"wieght": "w"}, "Did you mean 'weight'"),
        ({"missing": "zero"}, "--missing is 'zero'. Choose 'error', 'drop' or 'impute'"),
        ({"target": 3}, "--target must be"),
        ({"encoding": "rot13"}, "--encoding"),
    ],
)
def test_bad_options_are_refused(read, options, message):
    with pytest.raises(InputError, match=message):
        read(FRAME, **{"bag": "county"} | options)


def test_a_later_file_must_have_every_feature(read, schema):
    with pytest.raises(InputError, match="no column 'CD8'"):
        read(FRAME.drop(columns="CD8"), schema)


def test_the_last_matching_transform_decides(read):
    result = read({"bag": ["a"], "u": [100], "v": [100]}, transform=["log10", "v=none"])
    assert result.rows == [("a", 2, 100)]
