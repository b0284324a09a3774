"""Sources that are divided among tasks give what one pass over them gives, errors included."""

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr

from distreg_dask.errors import InputError
from distreg_dask.readers import limits
from distreg_dask.readers.grouping.blocks import SortedRows
from distreg_dask.runtime.executor import ThreadExecutor

ROWS = 240
ROLES = {"weight": "w", "target": ["y", "label"], "ignore": "site"}


@pytest.fixture(autouse=True)
def tiny_tasks(monkeypatch):
    monkeypatch.setattr(limits, "THREADED_BYTES", 0)
    monkeypatch.setattr(limits, "LEAST_TASK_BYTES", 0)
    monkeypatch.setattr(limits, "portion_rows", lambda columns: 40)
    monkeypatch.setattr(limits, "batch_rows", lambda columns, text_bytes=0: 20)
    monkeypatch.setattr("distreg_dask.readers.grouping.scheduling._OPENING_BYTES", 0)


def table(shuffled=False):
    random, bags = np.random.default_rng(0), np.arange(ROWS) // 15
    frame = pd.DataFrame(
        {
            "bag": [f"b{bag}" for bag in bags],
            "x": random.normal(size=ROWS).astype(np.float32),
            "kind": random.choice(["a", "b", "A"], ROWS),
            "site": random.choice(["north", "south"], ROWS),
            "w": random.exponential(size=ROWS),
            "y": np.where(np.arange(ROWS) % 15 < 7, np.nan, bags),
            "label": np.where(bags < 4, None, np.where(bags % 2, "cat", "dog")),
        }
    )
    return frame.sample(frac=1, random_state=0, ignore_index=True) if shuffled else frame


def as_parquet(folder, frame):
    frame.to_parquet(folder / "points.parquet", row_group_size=20)
    return folder / "points.parquet"


def as_files(folder, frame):
    for start in range(0, len(frame), 20):
        rows = frame[start : start + 20]
        if start % 40:
            rows.to_csv(folder / f"{start:03}.csv", index=False)
        else:
            rows.to_parquet(folder / f"{start:03}.parquet")
    return folder


def as_partitions(folder, frame):
    (folder := folder / "points.parquet").mkdir()
    for start, stop in ((0, 0), (0, 20), (20, 40), (40, len(frame))):
        frame[start:stop].to_parquet(folder / f"{stop:03}.parquet", row_group_size=20)
    return folder


def as_anndata(folder, frame):
    with h5py.File(folder / "cells.h5ad", "w") as file:
        file.create_dataset("X", data=frame[["x"]].to_numpy(), chunks=(10, 1))
        file["var/names"], file["var"].attrs["_index"] = [b"x"], "names"
        for name, column in frame.drop(columns="x").items():
            is_text = column.dtype.kind != "f"
            file[f"obs/{name}"] = column.fillna("").to_numpy("S") if is_text else column.to_numpy()
        file["obs"].attrs["column-order"] = list(file["obs"])
    return folder / "cells.h5ad"


def outcome(read, path, **options):
    """All that a reading gives, as plain values, or its error."""
    try:
        result = read(path, **options)
    except InputError as error:
        return str(error)
    parts, bags = result.parts, result.bags
    return {
        "schema": result.schema,
        "parts": [column.tolist() for column in (parts.ids, parts.source, parts.digests)],
        "sums": [repr(column.tolist()) for column in (parts.masses, *parts.fields.values())],
        "rows": repr([result.rows, bags.points.dtype, bags.point_weights().tolist()]),
        "text": {name: result.text(name) for name in bags.categories},
        "sources": [(s.name, s.digest, s.sketch.tolist()) for s in result.sources],
        "notes": (result.notes, result.counts, result.skipped),
    }


def divided(read, path, **options):
    """The outcome on three threads, having checked that it is that of one pass."""
    found = outcome(read, path, workers=ThreadExecutor(slots=3), **options)
    assert found == outcome(read, path, **options)
    return found


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("save", [as_parquet, as_files, as_partitions, as_anndata])
def test_tasks_find_what_one_pass_finds(read, tmp_path, save, shuffled):
    frame = table(shuffled)
    path = save(tmp_path, frame)
    divided(read, path, memory=3000, **ROLES)
    result = read(path, workers=ThreadExecutor(slots=3), **ROLES)
    used = [result.take.blocks[index] for index in np.unique(result.take.block)]
    assert len(used) >= 3
    assert all(isinstance(block, SortedRows) for block in used)
    rows = pd.DataFrame(result.rows).groupby(0, sort=False)[1]
    for (bag, x), (expected, group) in zip(rows, frame.groupby("bag", sort=False), strict=True):
        assert (bag, x.astype(np.float32).tolist()) == (expected, group.x.tolist())


def test_means_and_missing_values_add_up_across_portions(read, tmp_path):
    frame = table(shuffled=True).assign(y=lambda rows: rows.w**2)
    frame.loc[(frame.bag == "b3") | (frame.index % 50 == 7), "x"] = np.nan
    path = as_parquet(tmp_path, frame)
    options = {**ROLES, "aggregate": "mean"}
    assert "no row is left of 1 bag: 'b3'" in str(divided(read, path, missing="drop", **options))
    assert "column's mean is used" in str(divided(read, path, missing="impute", **options))
    count = frame.x.isna().sum()
    assert f"{count} missing values in all" in divided(read, path, **options)


@pytest.mark.parametrize("save", [as_parquet, as_partitions, as_files])
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({(130, "w"): -1}, "is negative"),
        ({(130, "w"): -1, (225, "bag"): ""}, "is negative"),
        ({(239, "bag"): "Total"}, "row of totals"),
        ({(row, "kind"): f"k{row}" for row in range(0, ROWS, 20)}, "more than the limit"),
    ],
)
def test_errors_are_those_of_one_pass(read, tmp_path, monkeypatch, save, cells, message):
    monkeypatch.setattr(limits, "CATEGORY_LEVELS", 10)
    frame = table()
    for place, value in cells.items():
        frame.loc[place] = value
    assert message in divided(read, save(tmp_path, frame), **ROLES)


def test_a_target_that_varies_between_portions_is_refused_at_its_row(read, tmp_path):
    frame = table()
    frame.loc[200, ["bag", "y", "label"]] = "b0", 5, None
    assert "row 201, column 'y' (bag 'b0')" in divided(read, as_parquet(tmp_path, frame), **ROLES)


@pytest.mark.parametrize(
    ("early", "late", "expected"),
    [("1,5", "1,250", "1.25"), ("5%", "5", "another unit"), ("2", "none", "nan")],
)
def test_earlier_rows_decide_how_later_text_is_read(read, tmp_path, early, late, expected):
    frame = table()[["bag"]].assign(x=[early] * 40 + [late] * (ROWS - 40))
    assert expected in str(divided(read, as_parquet(tmp_path, frame), missing="impute"))


@pytest.mark.parametrize("late", ["7", "none"])
def test_earlier_files_decide_whether_a_target_is_text(read, tmp_path, late):
    frame = pd.DataFrame({"bag": np.arange(ROWS) // 20, "x": 0.5, "y": late})
    frame.loc[:19, "y"] = "cat"
    assert f"['cat', '{late}'" in divided(read, as_files(tmp_path, frame), target="y")["sums"][1]


@pytest.mark.parametrize("bad", ["000.parquet", "040.parquet"])
def test_a_bad_source_is_skipped_whole(read, tmp_path, bad):
    frame = table()
    as_files(tmp_path, frame)
    frame.assign(x=frame.x.where(frame.index < 200), kind="new", other=1).to_parquet(
        tmp_path / bad, row_group_size=20
    )
    found = divided(read, tmp_path, skip_bad=True, **ROLES)
    assert [source.name for source, _ in found["notes"][2]] == [str(tmp_path / bad)]
    assert "new" not in found["text"]["kind"]


def test_ids_that_portions_or_files_repeat_are_refused(read, tmp_path):
    for name in ("a.zarr", "b.zarr"):
        group = zarr.open_group(tmp_path / name, mode="w")
        group.create_array(
            "points", data=np.random.default_rng(0).random((ROWS, 2)), chunks=(20, 2)
        )
        group.create_array("offsets", data=np.arange(0, ROWS + 1, 10))
    assert "would both be bag '0'" in divided(read, tmp_path)
    group.create_array("ids", data=np.arange(ROWS // 10) % 23)
    assert "the id '0' is repeated" in divided(read, tmp_path / "b.zarr")
