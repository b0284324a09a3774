"""Typed ids that Arrow prints with zeros still find their bags."""

import datetime
from dataclasses import replace
from decimal import Decimal

import pyarrow as pa
import pytest

from distreg_dask import InputError
from distreg_dask.readers import ReadOptions, read_targets

IDS = {
    "decimal": pa.array([Decimal(0), Decimal("2.5")], pa.decimal128(18, 9)),
    "timestamp": pa.array([datetime.datetime(2024, 3, 31, hour) for hour in (0, 18)]),
}


@pytest.mark.parametrize("ids", IDS.values(), ids=IDS)
def test_a_study_of_the_first_release_keeps_its_spelling(read, ids):
    table, printed = (
        pa.table({"bag": ids, "x": [1.5, 2.5], "kind": ids}),
        ids.cast("str").to_pylist(),
    )
    schema = replace(read(table, categorical="kind").schema, raw_arrays=True)
    assert read(table, schema).rows == list(zip(printed, [1.5, 2.5], printed, strict=True))
    labels = read_targets(ReadOptions(targets=pa.table({"bag": ids, "y": [3, 4]})), schema, printed)
    assert (labels.ids.tolist(), labels.fields["y"].tolist()) == (printed, [3, 4])


@pytest.mark.parametrize("ids", IDS.values(), ids=IDS)
def test_labels_that_were_written_with_the_zeros_are_matched(read, ids):
    bags = read(pa.table({"bag": ids, "x": [1.5, 2.5]})).parts.ids.tolist()
    labels = read_targets(ReadOptions(targets={"bag": ids.cast("str"), "y": [3, 4]}), None, bags)
    assert labels.ids.tolist() == bags
    assert "without their final zeros" in labels.notes[0]


def test_versions_are_not_taken_for_decimals():
    with pytest.raises(InputError, match=r"there is no bag '1\.10'"):
        read_targets(
            ReadOptions(targets={"bag": ["1.9", "1.10"], "y": [3, 4]}), None, ["1.9", "1.1"]
        )
