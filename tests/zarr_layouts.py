"""Writers of the same bags in each layout of Zarr. Writing again changes only what differs."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.storage import LocalStore

from distreg_dask.artifacts import catalogs, shards
from distreg_storage import ZarrStore

WIDTH = 12
IGNORE_ZARR_WARNINGS = pytest.mark.filterwarnings(
    "ignore::zarr.errors.ZarrUserWarning", "ignore::zarr.errors.UnstableSpecificationWarning"
)


def make_bags(count):
    """Bags of 5 to 12 points, by id. A larger `count` begins with the same ones."""
    generators = {f"b{bag:02}": np.random.default_rng(bag) for bag in range(count)}
    return {
        bag: random.normal(size=(random.integers(5, WIDTH + 1), 2)).astype(np.float32)
        for bag, random in generators.items()
    }


def padded(bags, fill, width=WIDTH):
    stack = np.full((len(bags), width, 2), fill, np.float32)
    for row, points in zip(stack, bags.values(), strict=True):
        row[: len(points)] = points
    return stack


def write_arrays(path, arrays, zarr_format=3, chunks=4, fill_value=None, **keywords):
    """Create or grow some arrays, and write only the chunks whose values change."""
    root = zarr.open_group(path, mode="a", zarr_format=zarr_format, use_consolidated=False)
    for name, values in arrays.items():
        if name not in root:
            fill = fill_value if values.ndim > 1 else None
            fill = np.nan if values.dtype.kind == "f" and np.isnan(values).all() else fill
            root.create_array(
                name,
                shape=(0, *values.shape[1:]),
                chunks=(chunks, *[chunks] * (values.ndim - 1)),
                dtype=str if values.dtype.kind == "U" else values.dtype,
                **({} if fill is None else {"fill_value": fill}),
                **(keywords if name == "points" else {}),
            )
        array = root[name]
        if (before := array.shape[0]) != len(values):
            array.resize(values.shape)
        old = array[:]
        differs = (old != values) & ((old == old) | (values == values))
        differs[before:] = True
        for start in range(0, len(values), chunks):
            if differs[start : start + chunks].any():
                array[start : start + chunks] = values[start : start + chunks]
    return root


def catalog_of(folder):
    return catalogs.load(ZarrStore.at(folder))


def stored_bags(folder):
    catalog = catalog_of(folder)
    return shards.read(ZarrStore.at(folder), catalog, np.argsort(catalog.ids))


def assert_holds(folder, bags):
    stored = stored_bags(folder)
    assert list(stored.ids) == sorted(bags)
    for found, bag in zip(stored, stored.ids, strict=True):
        np.testing.assert_array_equal(found, bags[bag])


@contextmanager
def chunks_read():
    """Collect the keys of the chunks that Zarr reads and finds."""
    keys, get = set(), LocalStore.get

    async def recording(self, key, *arguments, **keywords):
        value = await get(self, key, *arguments, **keywords)
        if value is not None and not key.endswith((".json", ".zattrs", ".zarray", ".zgroup")):
            keys.add(key)
        return value

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalStore, "get", recording)
        yield keys


def _parts(bags):
    points, sizes = np.concatenate(list(bags.values())), np.array([len(p) for p in bags.values()])
    labels = np.array([each[0, 0] for each in bags.values()], float)
    return points, sizes, {"ids": np.array(list(bags)), "y": labels}


def _offsets(path, bags, zarr_format=3, sharded=False):
    points, sizes, per_bag = _parts(bags)
    arrays = {"points": points, "offsets": np.append(0, sizes.cumsum()), **per_bag}
    shards = {"shards": (8, 4)} if sharded and zarr_format == 3 else {}
    write_arrays(path, arrays, zarr_format, **shards)


def _counts(path, bags, zarr_format=3):
    points, sizes, per_bag = _parts(bags)
    write_arrays(path, {"points": points, "counts": sizes, **per_bag}, zarr_format)


def _filled(path, bags, zarr_format=3, fill=np.nan):
    write_arrays(path, {"points": padded(bags, fill), **_parts(bags)[2]}, zarr_format, 4, fill)


def _lengths(path, bags, zarr_format=3):
    _, sizes, per_bag = _parts(bags)
    write_arrays(path, {"points": padded(bags, 0), "lengths": sizes, **per_bag}, zarr_format)


def _columns(path, bags, zarr_format=3):
    points, sizes, per_bag = _parts(bags)
    arrays = {"u": points[:, 0], "v": points[:, 1], "offsets": np.append(0, sizes.cumsum())}
    write_arrays(path, arrays | per_bag, zarr_format)


def _long(path, bags, zarr_format=3):
    points, sizes, per_bag = _parts(bags)
    ids, labels = (np.repeat(values, sizes) for values in per_bag.values())
    write_arrays(path, {"u": points[:, 0], "v": points[:, 1], "bag": ids, "y": labels}, zarr_format)


def _members(path, bags, zarr_format=3, inner=""):
    for bag, points in bags.items():
        member = write_arrays(path, {bag + inner: points}, zarr_format)[bag]
        if member.attrs.get("y") != float(points[0, 0]):
            member.attrs["y"] = float(points[0, 0])


def _xarray(path, bags, zarr_format=3, by_column=False):
    variables = {"points": (("bag", "obs", "column"), padded(bags, np.nan))}
    dataset = xr.Dataset(variables, {"bag": np.array(list(bags), object), "column": ["u", "v"]})
    if by_column:
        dataset = dataset["points"].to_dataset("column")
    dataset["y"] = ("bag", _parts(bags)[2]["y"])
    _save(dataset, path, zarr_format)


def _contiguous_ragged(path, bags, zarr_format=3):
    points, sizes, per_bag = _parts(bags)
    variables = {
        "u": ("obs", points[:, 0]),
        "v": ("obs", points[:, 1]),
        "n": ("station", sizes, {"sample_dimension": "obs"}),
        "name": ("station", per_bag["ids"].astype(object), {"cf_role": "timeseries_id"}),
        "y": ("station", per_bag["y"]),
    }
    _save(xr.Dataset(variables), path, zarr_format)


def _save(dataset, path, zarr_format):
    if path.exists():
        write_arrays(path, {name: v.values for name, v in dataset.variables.items()}, zarr_format)
        return
    encoding = {name: {"chunks": (4,) * each.ndim} for name, each in dataset.variables.items()}
    dataset.to_zarr(path, zarr_format=zarr_format, encoding=encoding, consolidated=zarr_format == 2)


LAYOUTS = {
    "offsets": _offsets,
    "sharded": partial(_offsets, sharded=True),
    "counts": _counts,
    "nan": _filled,
    "fill value": partial(_filled, fill=-9999.0),
    "lengths": _lengths,
    "columns": _columns,
    "long": _long,
    "members": _members,
    "member groups": partial(_members, inner="/points"),
    "xarray": _xarray,
    "xarray columns": partial(_xarray, by_column=True),
    "contiguous ragged": _contiguous_ragged,
}
