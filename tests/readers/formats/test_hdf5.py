"""HDF5 files that are not AnnData. xarray is the oracle for the conventions of netCDF."""

import pickle

import h5py
import numpy as np
import pytest
import xarray as xr
from scipy.io import netcdf_file

from distreg_dask.errors import InputError
from distreg_dask.readers import ReadOptions, expand, limits
from distreg_dask.readers.formats import open_table

POINTS = np.arange(1, 19, dtype=np.float32).reshape(6, 3)
ROWS = [(bag, *row) for bag, row in zip("aabbbb", POINTS.tolist(), strict=True)]
UNWRITTEN = np.float32(9.969209968386869e36)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(limits, "batch_rows", lambda columns: 4)


def write(path, arrays):
    with h5py.File(path, "w") as root:
        root.update(arrays)
    return path


def write_netcdf(path, stored, attributes, fill=None, sites=("a", "b")):
    """Lay out `spectra` (obs, site, band) as the netCDF library does."""
    with h5py.File(path, "w") as root:
        root.attrs["_NCProperties"] = np.bytes_("version=2")
        root["obs"] = np.zeros(len(stored), "f4")
        root["obs"].make_scale("This is a netCDF dimension but not a netCDF variable.")
        root["site"], root["band"] = sites, ["red", "green"]
        root["site"].make_scale("site")
        root["band"].make_scale("band")
        spectra = root.create_dataset("spectra", data=stored, fillvalue=fill)
        for dim, name in zip(spectra.dims, ("obs", "site", "band"), strict=True):
            dim.attach_scale(root[name])
        for key, value in attributes.items():
            spectra.attrs[key] = np.bytes_(value) if isinstance(value, str) else [value]
    return path


@pytest.mark.parametrize("batched", [False, True])
def test_a_file_per_slide(read, tmp_path, batched):
    for bag, rows in [("a", POINTS[:2]), ("b", POINTS[2:])]:
        arrays = {"features": rows, "coords": rows[:, :2].astype(int), "area": rows[:, 0]}
        write(tmp_path / bag, {k: v[None] if batched else v for k, v in arrays.items()})
    result = read(tmp_path / "*", points="features", weight="area", bag_from="file")
    assert (result.rows, result.parts.masses.tolist()) == (ROWS, [5, 46])
    assert result.bags.points.dtype == np.float32
    assert not result.notes
    assert read(tmp_path / "b", result.schema).rows == ROWS[2:]


@pytest.mark.parametrize("name", ["a.h5", "a.npz"])
@pytest.mark.parametrize(("other", "width"), [("coords", 3), ("coords", 2), ("xy", 2)])
def test_features_and_places_are_not_taken_for_bags(read, tmp_path, name, other, width):
    arrays = {"features": POINTS, other: POINTS[:, :width]}
    write(tmp_path / name, arrays) if name == "a.h5" else np.savez(tmp_path / name, **arrays)
    with pytest.raises(InputError, match=r"Choose from .*'features'.* with --points"):
        read(tmp_path / name, bag_from="file")


def ragged(root):
    root.update({"features": POINTS, "offsets": [0, 2, 6], "ids": ["a", "b"]})
    labels = h5py.enum_dtype({"ill": 7, "well": 0}, "i1")
    root.create_dataset("y", data=[7, 0], dtype=labels)


def id_per_point(root):
    root.create_dataset("features", data=POINTS.astype(">f4"), chunks=(2, 3), compression="gzip")
    root.update({"bag": np.array(list("aabbbb"), "S"), "y": ["ill"] * 2 + ["well"] * 4})


def group_per_bag(root):
    root.update({"a/features": POINTS[:2], "a/coords": POINTS[:2], "b/coords": POINTS[2:]})
    root["b/kept"] = POINTS[2:]
    root["b/features"] = h5py.SoftLink("/b/kept")
    root["a"].attrs["y"], root["b"].attrs["y"] = "ill", np.bytes_("well")


def dataset_per_bag(root):
    root.update({"features/a": POINTS[:2], "features/b": POINTS[2:]})
    root["features/a"].attrs["y"], root["features/b"].attrs["y"] = "ill", "well"


@pytest.mark.parametrize("layout", [ragged, id_per_point, group_per_bag, dataset_per_bag])
def test_many_bags_in_a_file_whole_and_in_portions(read, tmp_path, layout):
    with h5py.File(tmp_path / "bags.h5ad", "w") as root:
        layout(root)
    result = read(tmp_path / "bags.h5ad", points="features", target="y")
    assert (result.rows, result.field("y")) == (ROWS, ["ill", "well"])

    (source,), options, cells = expand(tmp_path / "bags.h5ad"), ReadOptions(points="features"), []
    with open_table(source, options, None) as table:
        portions = pickle.loads(pickle.dumps(table.split(2)))
    assert len(portions) > 1
    for portion in portions:
        with open_table(source, options, result.schema, portion=portion) as table:
            cells += [x for batch in table.read(["x1"]) for x in batch.columns["x1"].to_pylist()]
    assert cells == POINTS[:, 0].tolist()


@pytest.mark.parametrize(
    ("dtype", "marker", "attributes"),
    [
        ("i2", -32768, {"scale_factor": 0.5, "add_offset": 40.0, "_FillValue": np.int16(-32768)}),
        ("i1", -1, {"_Unsigned": "true", "_FillValue": np.int8(-1)}),
        ("i1", -1, {"_Unsigned": "true", "_FillValue": np.uint8(255)}),
        ("f4", -999.9, {"missing_value": np.float32(-999.9)}),
    ],
)
def test_netcdf_is_decoded_as_xarray_does(read, tmp_path, dtype, marker, attributes):
    stored = np.arange(-70, 50, 10).reshape(3, 2, 2).astype(dtype)
    stored[2, 0] = marker
    raw = xr.Dataset({"spectra": (("obs", "site", "band"), stored, attributes)})
    expected = xr.decode_cf(raw)["spectra"].transpose("site", ...).values.reshape(-1, 2)
    result = read(write_netcdf(tmp_path / "a.nc", stored, attributes), bag="site")
    assert (result.schema.numeric, list(result.bags.ids)) == (("red", "green"), ["a", "b"])
    assert result.bags.sizes.tolist() == [2, 3]
    np.testing.assert_array_equal(result.bags.points, np.delete(expected, 2, axis=0))


def test_netcdf_with_unwritten_cells_and_ids_that_are_spelled_out(read, tmp_path):
    stored = np.ones((2, 2, 2), "f4")
    stored[1, 0] = UNWRITTEN
    letters = np.array(["ab", "c"], "S2").view("S1").reshape(2, 2)
    result = read(write_netcdf(tmp_path / "a.nc", stored, {}, UNWRITTEN, letters), bag="site")
    assert result.rows == [("ab", 1, 1), ("c", 1, 1), ("c", 1, 1)]


def test_a_dataset_that_its_writer_did_not_finish_gets_a_warning(read, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as root:
        root.create_dataset("points", (6, 3), "f4", chunks=(2, 3))[:4] = POINTS[:4]
    assert "'points' was never written" in read(tmp_path / "a.h5").warnings


def virtual(root):
    layout = h5py.VirtualLayout(POINTS.shape, "f4")
    layout[:] = h5py.VirtualSource("gone.h5", "points", POINTS.shape)
    root.create_virtual_dataset("points", layout)


@pytest.mark.parametrize(
    ("fill", "message"),
    [
        (virtual, "'points' is a virtual"),
        (lambda root: root.update(points=h5py.ExternalLink("gone.h5", "x")), "link to another"),
        (lambda root: root.update(table=np.ones(3, "f4,f4")), "'table' holds records"),
        (lambda root: root.update({"matrix": POINTS, "col_attrs/id": [1, 2, 3]}), "a Loom file"),
        (lambda root: root.update({"matrix/indptr": [0, 1], "matrix/data": [1]}), "10x"),
        (lambda root: root.create_group("df").attrs.create("pandas_type", "frame"), "HDFStore"),
        (lambda root: root.create_dataset("points", (10**9, 2), "f4", chunks=True), "limit"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(read, tmp_path, fill, message):
    with h5py.File(tmp_path / "a.h5", "w") as root:
        fill(root)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.h5", bag_from="file")


def test_obsm_of_a_file_that_is_not_anndata_is_refused(read, tmp_path):
    with pytest.raises(InputError, match=r"not AnnData.*--points"):
        read(write(tmp_path / "a.h5", {"points": POINTS}), obsm="X_pca")


def test_a_lone_slide_is_not_taken_for_several_bags_in_silence(read, tmp_path):
    path = write(tmp_path / "a.h5", {"feats": POINTS, "xy": POINTS})
    with pytest.raises(InputError, match=r"Choose from 'feats'.*'xy' with --points"):
        read(path, bag_from="file")
    assert "choose one with --points" in read(tmp_path).warnings
    write(path, {"features": POINTS, "ids": np.arange(6)})
    assert "give --bag-from file" in read(tmp_path, points="features").warnings
    result = read(tmp_path, points="features", bag_from="file")
    assert (result.rows, result.notes) == ([("a", *row) for row in POINTS.tolist()], [])


@pytest.mark.parametrize(("version", "name"), [(1, "a.nc"), (2, "a.h5"), (5, "a")])
def test_netcdf3_is_refused_by_name(read, tmp_path, version, name):
    with netcdf_file(path := tmp_path / name, "w", version=min(version, 2)) as file:
        file.createDimension("obs", len(POINTS))
        file.createVariable("x", "f", ["obs"])[:] = POINTS[:, 0]
    if version == 5:  # SciPy cannot write CDF-5, and only its signature is looked at.
        path.write_bytes(b"CDF\x05" + path.read_bytes()[4:])
    with pytest.raises(InputError, match=rf"/{name} is a netCDF-3 file.*to_zarr"):
        read(path)


def test_a_table_may_begin_as_netcdf3_does(read, save):
    assert read(save("CDF1,bag\n0.5,a\n", "a.dat")).rows == [("a", 0.5)]
