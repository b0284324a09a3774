"""The ways in which people hold bags in Zarr. Where xarray wrote a store, it is the oracle."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

from distreg_dask.errors import InputError
from distreg_dask.readers import ReadOptions, Schema, expand, limits
from distreg_dask.readers.formats import open_table
from tests.zarr_layouts import IGNORE_ZARR_WARNINGS, LAYOUTS, make_bags, padded, write_arrays

pytestmark = IGNORE_ZARR_WARNINGS
BAGS = make_bags(7)
ROWS = [(bag, *row) for bag, points in BAGS.items() for row in points.tolist()]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(limits, "batch_rows", lambda columns: 16)


@pytest.fixture(params=[2, 3], ids=["zarr 2", "zarr 3"])
def zarr_format(request):
    return request.param


@pytest.mark.parametrize(
    ("layout", "zarr_format"),
    [*((name, 3) for name in LAYOUTS), *((name, 2) for name in ("nan", "members", "xarray"))],
)
def test_every_layout_gives_the_same_bags_whole_and_in_portions(
    read, tmp_path, layout, zarr_format
):
    path = tmp_path / "bags.zarr"
    LAYOUTS[layout](path, BAGS, zarr_format)
    result = read(path, target="y")
    assert result.rows == ROWS
    assert result.field("y") == [points[0, 0] for points in BAGS.values()]
    assert not result.notes

    (source,), options, cells = expand(path), ReadOptions(target="y"), []
    with open_table(source, options, None) as table:
        portions = pickle.loads(pickle.dumps(table.split(8)))
    assert len(portions) > 1
    for portion in portions:
        with open_table(source, options, result.schema, portion=portion) as table:
            names = ["bag", *result.schema.numeric]
            for batch in table.read(names):
                cells += zip(*(batch.columns[name].to_pylist() for name in names), strict=True)
    assert cells == ROWS


@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "int16", "scale_factor": 0.01, "add_offset": 40.0, "_FillValue": -32768},
        {
            "dtype": "int8",
            "scale_factor": 0.05,
            "add_offset": -6.0,
            "_FillValue": -1,
            "_Unsigned": "true",
        },
        {"dtype": "float32", "_FillValue": -999.9},
        {"dtype": "float32", "missing_value": -999.9, "_FillValue": None},
        {"dtype": "int32", "_FillValue": -9999},
    ],
)
def test_encodings_are_decoded_as_xarray_does(read, tmp_path, encoding, zarr_format):
    values = padded(BAGS, np.nan).astype(float)
    values[0, 0, 1] = np.nan
    labels = np.append(np.arange(6) / 2, np.nan)
    dataset = xr.Dataset(
        {"spectra": (("site", "obs", "band"), values), "y": ("site", labels)},
        {"site": list(BAGS), "band": ["red", "green"]},
    )
    path, encodings = tmp_path / "bags.zarr", {"spectra": encoding, "y": encoding}
    dataset.to_zarr(path, encoding=encodings, zarr_format=zarr_format)
    decoded = xr.open_zarr(path, chunks=None)
    points = decoded["spectra"].values.reshape(-1, 2)

    with pytest.raises(InputError, match=r"row 0, column 'green' \(bag 'b00'\).*1 missing value"):
        read(path)
    result = read(path, target="y", missing="impute")
    assert (result.schema.numeric, list(result.bags.ids)) == (("red", "green"), list(BAGS))
    np.testing.assert_array_equal(result.bags.points, points[~np.isnan(points).all(axis=1)])
    np.testing.assert_array_equal(result.field("y"), decoded["y"])


def test_dimensions_are_found_by_name_and_dates_are_ids(read, tmp_path):
    days = pd.date_range("2024-03-01", periods=7)
    points = xr.DataArray(padded(BAGS, np.nan), {"day": days, "v": ["p", "q"]}, ("day", "obs", "v"))
    points.transpose("obs", "day", "v").to_dataset(name="points").to_zarr(tmp_path / "a.zarr")
    result = read(tmp_path / "a.zarr", bag="day")
    assert list(pd.to_datetime(list(result.bags.ids))) == list(days)
    np.testing.assert_array_equal(result.bags.points, np.concatenate(list(BAGS.values())))

    points.isel(v=[1, 0]).to_dataset(name="points").to_zarr(tmp_path / "b.zarr")
    assert read(tmp_path / "b.zarr", result.schema).rows == result.rows


def test_arrays_whose_dimensions_are_in_another_order_are_aligned_or_refused(read, tmp_path):
    square = np.array([[1.0, 2], [3, 4]])
    variables = dict.fromkeys(("v", "weights"), (("obs", "site"), square.T))
    dataset = xr.Dataset({"u": (("site", "obs"), square), **variables, "y": ("obs", [5, 6])})
    dataset.to_zarr(path := tmp_path / "a.zarr")
    result = read(path)
    assert result.rows == [("0", 1, 1), ("0", 2, 2), ("1", 3, 3), ("1", 4, 4)]
    assert result.parts.masses.tolist() == [3, 7]
    with pytest.raises(InputError, match=r"'y' lies along 'obs'.*--bag obs"):
        read(path, target="y")
    assert read(path, target="y", bag="obs").parts.masses.tolist() == [4, 6]


def test_a_missing_date_can_be_padding(read, tmp_path):
    days = np.array([["2020", "NaT"], ["2021", "2022"]], "datetime64[ns]")
    columns = {"u": [[1, np.nan], [2, 3]], "day": days}
    dataset = xr.Dataset({name: (("bag", "obs"), values) for name, values in columns.items()})
    dataset.to_zarr(tmp_path / "a.zarr")
    assert read(tmp_path / "a.zarr").rows == [("0", 1), ("1", 2), ("1", 3)]


@pytest.mark.parametrize(
    "attributes",
    [
        {"units": "days since diagnosis"},
        {"missing_value": "NA", "scale_factor": "1.0", "add_offset": None},
    ],
)
def test_attributes_that_people_write_leave_the_numbers_as_they_are(read, tmp_path, attributes):
    root = write_arrays(tmp_path / "a.zarr", {"points": np.ones((2, 3, 2)), "y": np.array([3, 4])})
    root["y"].attrs.update(attributes)
    assert read(tmp_path / "a.zarr", target="y").field("y") == [3, 4]


def test_counts_that_leave_out_more_than_padding_get_a_warning(read, tmp_path):
    sizes = np.array([len(points) for points in BAGS.values()])
    for number, fill in enumerate([0, np.nan]):
        write_arrays(tmp_path / f"{number}.zarr", {"points": padded(BAGS, fill), "counts": sizes})
        assert not read(tmp_path / f"{number}.zarr").notes
    write_arrays(tmp_path / "a.zarr", {"points": padded(BAGS, 0), "counts": np.ones_like(sizes)})
    assert "do not look like padding" in read(tmp_path / "a.zarr").warnings


def test_a_study_of_unnamed_columns_goes_on_by_position(read, tmp_path):
    LAYOUTS["offsets"](tmp_path / "a.zarr", BAGS)
    LAYOUTS["xarray"](tmp_path / "b.zarr", BAGS)
    assert read(tmp_path / "b.zarr", read(tmp_path / "a.zarr").schema).rows == ROWS


def test_a_frame_saved_by_xarray_is_a_table(read, tmp_path):
    frame = pd.DataFrame({"bag": list("abab"), "u": [1.0, 2, 3, 4], "kind": list("ppqq")})
    frame.to_xarray().to_zarr(tmp_path / "table.zarr")
    result = read(tmp_path / "table.zarr")
    assert result.schema.features == ("u", "kind")
    assert result.rows == read(frame).rows


def test_stale_consolidated_metadata_hides_no_bags(read, tmp_path, zarr_format):
    path = tmp_path / "bags.zarr"
    LAYOUTS["offsets"](path, dict(list(BAGS.items())[:3]), zarr_format)
    zarr.consolidate_metadata(path)
    LAYOUTS["offsets"](path, BAGS, zarr_format)
    assert zarr.open_group(path, mode="r")["ids"].shape == (3,)
    assert read(path).rows == ROWS


def test_lost_shards_are_counted_as_files(read, tmp_path):
    path = tmp_path / "bags.zarr"
    write_arrays(path, {"offsets": np.arange(0, 601, 100)})
    zarr.create_array(path, name="points", data=np.ones((600, 2)), chunks=(10, 2), shards=(100, 2))
    assert not read(path).notes
    for shard in range(5):
        (path / f"points/c/{shard}/0").unlink()
    with pytest.raises(InputError, match="lacks 5 of its 6 chunks"):
        read(path)


def test_stale_consolidated_metadata_hides_no_array_of_a_bag(read, tmp_path, zarr_format):
    path = tmp_path / "bags.zarr"
    write_arrays(path, dict(list(BAGS.items())[:3]), zarr_format=zarr_format)
    zarr.consolidate_metadata(path)
    for bag, points in list(BAGS.items())[3:]:
        zarr.create_array(path / bag, data=points, zarr_format=zarr_format)
    assert len(zarr.open_group(path, mode="r")) == 3
    assert read(path).rows == ROWS


@pytest.mark.parametrize("shards", [None, (500, 2)])
def test_one_lost_file_of_two_that_held_most_points_is_refused(read, tmp_path, shards):
    path, chunks = tmp_path / "bags.zarr", (10, 2) if shards else (500, 2)
    write_arrays(path, {"offsets": np.arange(0, 601, 100)})
    zarr.create_array(path, name="points", data=np.ones((600, 2)), chunks=chunks, shards=shards)
    (path / "points/c/0/0").unlink()
    with pytest.raises(InputError, match="no chunk for 500 of its 600 points"):
        read(path)


@pytest.mark.parametrize("index", ["start", "end"])
def test_chunks_that_are_absent_from_a_shard_are_reported(read, tmp_path, index):
    path, shards = tmp_path / "bags.zarr", {"shape": (600, 2), "index_location": index}
    root = write_arrays(path, {"offsets": np.arange(0, 601, 100)})
    points = root.create_array("points", shape=(600, 2), dtype="f4", chunks=(10, 1), shards=shards)
    points[:100] = 1
    with pytest.raises(InputError, match="no chunk for 500 of its 600 points"):
        read(path)
    points[100:590] = 1
    assert "no chunk for 10 of its 600 points" in read(path).warnings
    points[:] = np.tile([1, 0], (600, 1))
    assert not read(path).notes


@pytest.mark.parametrize("array", ["points", "cuts", "ids", "y"])
def test_a_chunk_over_the_limit_is_refused_before_it_is_read(read, tmp_path, array):
    arrays = {"points": np.ones(4), "cuts": np.array([0, 1, 4]), "ids": np.arange(2)}
    arrays["y"] = np.ones(2)
    root, values = write_arrays(tmp_path / "a.zarr", arrays), arrays[array]
    root.create_array(
        array, shape=values.shape, dtype=values.dtype, chunks=(2**40,), overwrite=True
    )
    with pytest.raises(InputError, match=f"a.zarr: a chunk of '{array}' .* limit"):
        read(tmp_path / "a.zarr", offsets="cuts", target="y")


def test_columns_whose_numbers_are_out_of_order_get_a_warning(read, tmp_path):
    points = xr.DataArray(np.ones((2, 3, 2)), {"nm": [450, 650]}, ("bag", "obs", "nm"), "points")
    points.to_dataset().to_zarr(tmp_path / "a.zarr")
    points.isel(nm=[1, 0]).to_dataset().to_zarr(tmp_path / "b.zarr")
    assert not (first := read(tmp_path / "a.zarr")).notes
    assert "'nm' are not in rising order" in read(tmp_path / "b.zarr", first.schema).warnings


@pytest.mark.parametrize(
    ("layout", "chunk", "message"),
    [("members", "b01/c/0/0", "'b01' lacks 1 "), ("lengths", "points/c/0/1/0", "lacks 1 chunk")],
)
def test_a_lost_chunk_is_reported(read, tmp_path, layout, chunk, message):
    LAYOUTS[layout](tmp_path / "bags.zarr", BAGS)
    (tmp_path / "bags.zarr" / chunk).unlink()
    assert message in read(tmp_path / "bags.zarr").warnings


def test_equal_arrays_with_the_same_dimensions_could_be_columns_or_bags(read, tmp_path):
    dataset = xr.Dataset({name: (("row", "cell"), np.ones((3, 2))) for name in "ab"})
    dataset.to_zarr(tmp_path / "columns.zarr")
    dataset.assign_coords(cell=["u", "v"]).to_zarr(tmp_path / "bags.zarr", group="bags")
    assert "each array is read as a column" in read(tmp_path / "columns.zarr").warnings
    result = read(tmp_path / "bags.zarr")
    assert (list(result.bags.ids), result.schema.numeric) == (["a", "b"], ("u", "v"))


def test_zeros_that_xarray_masks_get_a_warning(read, tmp_path):
    arrays = {"points": np.ones((3, 2)), "offsets": np.arange(4), "y": np.arange(3)}
    root = write_arrays(tmp_path / "a.zarr", arrays, zarr_format=2)
    assert read(tmp_path / "a.zarr", target="y").field("y") == [0, 1, 2]
    root["y"].attrs["_ARRAY_DIMENSIONS"] = ["bag"]
    result = read(tmp_path / "a.zarr", target="y")
    np.testing.assert_array_equal(result.field("y"), [np.nan, 1, 2])
    assert "zeros count as missing" in result.warnings


def test_zeros_are_not_taken_for_padding(read, tmp_path):
    write_arrays(tmp_path / "a.zarr", {"points": padded(BAGS, 0, width=20)}, chunks=20)
    result = read(tmp_path / "a.zarr")
    assert set(result.bags.sizes) == {20}
    assert "add an array 'lengths'" in result.warnings


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            {"points": np.ones((6, 2)), "counts": np.array([2, 3])},
            "add up to the number of points, 6",
        ),
        (
            {"points": np.ones((2, 3, 2)), "lengths": np.array([2, 4])},
            "from 1 to the padded length",
        ),
        ({"points": np.full((1, 3, 2), np.nan), "ids": np.array(["a"])}, "lacks 1 of its 1 chunk"),
        (
            {"u": np.ones(6), "v": np.ones(5), "offsets": np.array([0, 2, 6])},
            r"'v' has shape \(5,\)",
        ),
        (
            {"a": np.ones((2, 2)), "b": np.ones((3, 2)), "c": np.ones((3, 3))},
            "'c' is not a bag of 2",
        ),
        ({"a": np.ones((2, 2, 2)), "b": np.ones((2, 2, 2))}, "Choose from 'a', 'b' with --points"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(read, tmp_path, arrays, message):
    write_arrays(tmp_path / "bags.zarr", arrays)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "bags.zarr")


def test_a_study_of_the_release_goes_on_reading_arrays_as_they_are_stored(
    read, tmp_path, zarr_format
):
    path, stack = tmp_path / "bags.zarr", padded(BAGS, np.nan)
    variables = {"points": (("site", "point", "column"), stack), "sizes": ("site", [5] * 7)}
    encoding = {"points": {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -999}}
    dataset = xr.Dataset(variables, {"site": list(BAGS)})
    dataset.to_zarr(path, zarr_format=zarr_format, encoding=encoding)
    record = read(path).schema.to_json()
    assert not Schema.from_json(record).raw_arrays
    del record["raw_arrays"]
    released = Schema.from_json(record)
    assert released.to_json() == record

    result, stored = read(path, released), zarr.open_array(path / "points")[:].tolist()
    assert result.rows == [(str(bag), *row) for bag, rows in enumerate(stored) for row in rows]
    assert "encoding of 'points' or the ids in 'site' or the sizes in 'sizes'" in result.warnings

    LAYOUTS["counts"](tmp_path / "refused then.zarr", BAGS, zarr_format)
    assert read(tmp_path / "refused then.zarr", released).rows == ROWS


@pytest.mark.parametrize("dims", [("day",), ("day", "point")], ids=["per point", "per bag"])
def test_dates_as_ids_are_written_as_in_a_table_of_targets(read, tmp_path, dims):
    days = ["2020-01-31", "2020-01-31 06:00:00"]
    times = pd.to_datetime(days, format="ISO8601")
    dataset = xr.Dataset({"u": (dims, np.ones((2, 3)[: len(dims)]))}, {"day": times})
    dataset.to_zarr(tmp_path / "days.zarr")
    assert read(tmp_path / "days.zarr", bag="day").bags.ids.tolist() == days
