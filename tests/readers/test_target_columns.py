"""The columns of a table of targets: ignored ones, ordered ones, and codes for missing values."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from distreg_dask import Study
from distreg_dask.errors import InputError
from distreg_dask.readers import ReadOptions, Schema, limits, read_targets

POINTS = {"bag": ["a", "b", "c"], "x": [1.5, 2.5, 3.5]}
LEVELS = ("low", "medium", "high")


@pytest.mark.parametrize("pattern", ["patient", "Pat*"])
def test_a_column_that_only_the_targets_have_can_be_ignored_and_is_kept(save, tmp_path, pattern):
    targets = save("bag,y,patient\na,1,p\nb,2,p\nc,3,q\n", "t.csv")
    study = Study(tmp_path / "study", workers=0)
    with pytest.raises(InputError, match="--ignore 'donor' matches no column"):
        study.add(POINTS, targets=targets, target="y", ignore=[pattern, "donor"])
    roles = study.add(POINTS, targets=targets, target="y", ignore=pattern).roles
    assert "targets: y" in roles
    assert study.bags()["patient"].tolist() == ["p", "p", "q"]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_an_ordered_target_keeps_its_order_whenever_it_comes(read, library):
    values = ["high", "low", "medium"]
    if library == "pandas":
        frame = pd.DataFrame({**POINTS, "y": pd.Categorical(values, LEVELS, ordered=True)})
    else:
        frame = pl.DataFrame({**POINTS, "y": pl.Series(values, dtype=pl.Enum(LEVELS))})
    unlabelled = read(POINTS).schema
    table = read_targets(ReadOptions.of(targets=frame, target="y"), unlabelled, POINTS["bag"])
    for schema in (
        read(frame, target="y").schema,
        read(frame, unlabelled, target="y").schema,
        read([POINTS, frame], target="y").schema,
        table.extend(unlabelled),
    ):
        assert schema.orders == {"y": LEVELS}


def test_codes_for_missing_values_apply_to_the_numbers_of_the_targets():
    columns = {"bag": ["-9", "b"], "y": [-9, 2], "age": np.float32([40, -99.9])}
    schema = Schema(missing_code=("-9", "-99.9"))
    table = read_targets(ReadOptions.of(targets=columns, target="y"), schema, ["-9", "b"])
    np.testing.assert_array_equal(table.fields["y"], [np.nan, 2])
    np.testing.assert_array_equal(table.fields["age"], [40, np.nan])
    with pytest.raises(InputError, match="a covariate is missing"):
        read_targets(ReadOptions.of(targets=columns, covariate="age"), schema, ["-9", "b"])


def test_later_codes_must_be_those_of_the_study(read):
    schema = Schema(numeric=("x",), missing_code=("-9", "-8"))
    assert read(POINTS, schema, missing_code=[-8.0, -9]).schema == schema
    for earlier in (schema, Schema(numeric=("x",))):
        with pytest.raises(InputError, match="--missing-code -9 contradicts"):
            read(POINTS, earlier, missing_code=-9)


def test_a_table_of_targets_is_read_up_to_its_limit(save, monkeypatch):
    options = ReadOptions.of(targets=save("bag,y\na,1\nb,2\nc,3\n", "t.csv"))
    monkeypatch.setattr(limits, "TARGET_CELLS", 6)
    assert read_targets(options, None, POINTS["bag"]).fields["y"].tolist() == [1, 2, 3]
    monkeypatch.setattr(limits, "TARGET_CELLS", 5)
    with pytest.raises(InputError, match=r"t\.csv has more than the limit"):
        read_targets(options, None, POINTS["bag"])
