"""Building a `BagArray` from arrays, frames and images in memory."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.bags import BagArray
from distreg_dask.errors import DistregWarning, InputError, counted, listing
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.sources import expand, is_anndata_object


def as_bags(data: Any) -> BagArray:
    """Convert any accepted form of bags to a `BagArray`.

    Parameters
    ----------
    data
        A list with an (N, d) array or a frame for each bag, an (n, N, d) array, or a `BagArray`,
        which is returned as it is.

    Returns
    -------
    BagArray
        The bags. Unless they had ids, their ids are "0", "1" and so on.

    Examples
    --------
    >>> as_bags([[[0, 1], [2, 3]], [[4, 5]]]).sizes.tolist()
    [2, 1]
    """
    if isinstance(data, BagArray):
        return data
    if is_anndata_object(data):
        raise InputError(
            "An AnnData is not a list of bags. Give Bags.from_anndata(adata, bag=...) the column "
            "of obs that holds the bags' ids."
        )
    if _is_frame(data):
        raise InputError(
            "A single table is not a list of bags. If it has a row per point, give "
            "Bags.from_frame(frame, bag=...) the column that holds the bags' ids."
        )
    return bags_from_arrays(data)


def bags_from_arrays(
    arrays: Iterable[Any],
    weights: Iterable[Any] | None = None,
    ids: Iterable[Any] | None = None,
    covariates: Any = None,
) -> BagArray:
    """Build bags from an array or a frame per bag. `Bags.from_arrays` documents the arguments."""
    if isinstance(arrays, str | bytes | Mapping) or not isinstance(arrays, Iterable):
        raise InputError(f"Bags are a list with an array per bag, not a {type(arrays).__name__}.")
    items = arrays if isinstance(arrays, np.ndarray) and arrays.ndim else list(arrays)
    if not len(items):
        raise InputError("There are no bags. Give at least one array of points.")
    names = _validate_ids(ids, len(items))
    bags = _from_frames(items, names) if _is_frame(items[0]) else _from_points(items, names)
    if weights is not None:
        bags = replace(bags, weights=_concatenate_weights(list(weights), bags))
    if covariates is not None:
        bags = replace(bags, covariates=_read_covariates(covariates, names))
    return _validate_weights(bags)


def bags_from_frame(frame: Any, **keywords: Any) -> BagArray:
    """Build bags from a table with a row per point. `Bags.from_frame` documents the arguments."""
    from distreg_dask.readers.grouping.gathering import gather

    options = ReadOptions.of(**keywords)
    if options.targets is not None:
        raise InputError("Bags hold no targets. Give the table of targets to Study.add instead.")
    with gather(expand([frame]), options) as whole:
        if not len((intake := whole.without_small_bags()).parts):
            raise InputError(f"No bag is left. {intake.notes[-1]}")
        bags = intake.take(np.arange(len(intake.parts)))
    for note in intake.notes:
        warnings.warn(note, DistregWarning, stacklevel=3)
    schema = intake.schema
    assert schema is not None
    categories = {name: bags.categories[name] for name in schema.categorical}
    covariates = {name: intake.parts.fields[name] for name in schema.covariates}
    points = np.ascontiguousarray(bags.points[:, : len(schema.numeric)])
    bags = replace(
        bags, points=points, columns=schema.numeric, categories=categories, covariates=covariates
    )
    return _validate_weights(replace(bags, read_as=schema.to_json()))


def bags_from_images(stack: Any, ids: Iterable[Any] | None = None) -> BagArray:
    """Build a bag from each image: its non-zero pixels' (row, column), weighted by intensity."""
    images = _as_real_array(stack, "The stack of images")
    if images.ndim != 3 or not len(images):
        raise InputError(f"The images have shape {images.shape}. Give (n, height, width).")
    names = _validate_ids(ids, len(images))
    bag_indices, rows, columns = np.nonzero(images)
    sizes = np.bincount(bag_indices, minlength=len(images))
    if not sizes.all():
        raise InputError(f"Image {listing(names[sizes == 0])} is blank. Leave it out.")
    points = np.column_stack([rows, columns]).astype(np.float32)
    weights = images[bag_indices, rows, columns].astype(np.float64)
    return _validate_weights(BagArray(points, offsets_of(sizes), names, weights))


def _is_frame(data: Any) -> bool:
    return not isinstance(data, BagArray) and hasattr(data, "columns")


def _validate_ids(ids: Iterable[Any] | None, count: int) -> Array:
    names = [str(name) for name in (range(count) if ids is None else ids)]
    if len(names) != count:
        raise InputError(f"There are {counted(count, 'bag')} but {counted(len(names), 'id')}.")
    if len(set(names)) != count:
        repeated = [name for name, uses in Counter(names).items() if uses > 1]
        raise InputError(f"The id {listing(repeated)} is repeated. Give each bag its own.")
    if "" in names:
        raise InputError(f"The id of bag number {names.index('')} is empty. Give each bag one.")
    return np.array(names, object)


def _as_real_array(values: Any, subject: str) -> Array:
    """Return a float32 array as it is, and any other real numbers as float64."""
    try:
        if isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(np.float64), np.nan)
        array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        if array.dtype.kind in "biufO":
            return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{subject} is not a rectangular array of real numbers.")


def _from_points(items: Any, ids: Array) -> BagArray:
    if isinstance(items, np.ndarray) and items.ndim == 3 and items.size:
        count, size, dim = items.shape
        points, sizes = _as_real_array(items, "The stack").reshape(-1, dim), np.full(count, size)
    else:
        arrays = [_as_points(item, bag) for item, bag in zip(items, ids, strict=True)]
        for array, bag in zip(arrays, ids, strict=True):
            if array.shape[1] != arrays[0].shape[1]:
                raise InputError(
                    f"Bag {bag!r} has points of dimension {array.shape[1]}, and bag {ids[0]!r} of "
                    f"dimension {arrays[0].shape[1]}. Give every bag the same columns."
                )
        points, sizes = np.concatenate(arrays), np.array([len(array) for array in arrays])
    bags = BagArray(np.ascontiguousarray(points), offsets_of(sizes), ids)
    if not (np.isfinite(points.min()) and np.isfinite(points.max())):
        row, column = np.argwhere(~np.isfinite(points))[0]
        raise InputError(
            f"{_locate_point(bags, row)}, column {column} is {points[row, column]}. Points must be "
            "finite: correct it, or remove the point."
        )
    return bags


def _as_points(item: Any, bag: str) -> Array:
    array = _as_real_array(item, f"Bag {bag!r}")
    if array.ndim not in (1, 2):
        raise InputError(f"Bag {bag!r} has shape {array.shape}. Give (points, dimensions).")
    if not array.size:
        raise InputError(f"Bag {bag!r} is empty. Give it at least one point, or leave it out.")
    return array[:, None] if array.ndim == 1 else array


def _from_frames(frames: Any, ids: Array) -> BagArray:
    """Join the frames into one long table, so that their columns are matched by name."""
    import pyarrow as pa

    from distreg_dask.readers.formats.frames import to_arrow

    tables = []
    for frame, bag in zip(frames, ids, strict=True):
        if not _is_frame(frame):
            raise InputError(
                f"Bag {bag!r} is not a frame, but the first bag is. "
                "Give only frames or only arrays."
            )
        table = to_arrow(frame, named_index=False)
        if not len(table):
            raise InputError(f"Bag {bag!r} is empty. Give it at least one point, or leave it out.")
        tables.append(table)
        if differing := set(table.column_names) ^ set(tables[0].column_names):
            raise InputError(
                f"Bags {ids[0]!r} and {bag!r} differ in the columns {listing(sorted(differing))}. "
                "Give every bag the same columns."
            )
    try:
        joined = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"A column has different types in different bags: {error}") from None
    bag_indices = np.repeat(np.arange(len(ids)), [len(table) for table in tables])
    joined = joined.append_column("(bag)", pa.array(ids).take(bag_indices))
    return replace(bags_from_frame(joined, bag="(bag)"), ids=ids, read_as=None)


def _concatenate_weights(weights: list[Any], bags: BagArray) -> Array:
    if len(weights) != len(bags):
        raise InputError(
            f"There are {counted(len(bags), 'bag')} but {counted(len(weights), 'array')} of "
            "weights. Give one array per bag."
        )
    arrays = []
    for values, bag, size in zip(weights, bags.ids, bags.sizes, strict=True):
        array = _as_real_array(
            np.ones(size) if values is None else values, f"Bag {bag!r}'s weights"
        )
        if array.shape != (size,):
            given = (
                counted(len(array), "weight")
                if array.ndim == 1
                else f"weights of shape {array.shape}"
            )
            raise InputError(
                f"Bag {bag!r} has {counted(size, 'point')} but {given}. Give one weight per point."
            )
        arrays.append(array)
    return np.concatenate(arrays, dtype=np.float64)


def _validate_weights(bags: BagArray) -> BagArray:
    if bags.weights is None:
        return bags
    if (bad := ~np.isfinite(bags.weights) | (bags.weights < 0)).any():
        row = int(bad.argmax())
        raise InputError(
            f"{_locate_point(bags, row)} has the weight {bags.weights[row]}. "
            "Weights must be finite and not negative."
        )
    if (weightless := bags.masses() == 0).any():
        raise InputError(
            f"The weights of bag {listing(bags.ids[weightless])} are all zero. "
            "Give each bag some weight, or leave it out."
        )
    return bags


def _read_covariates(table: Any, ids: Array) -> dict[str, Array]:
    from distreg_dask.readers.formats.frames import to_arrow
    from distreg_dask.readers.targets import read_targets

    columns = to_arrow(table, named_index=False)
    if len(columns) != len(ids):
        raise InputError(
            f"There are {counted(len(ids), 'bag')} but {counted(len(columns), 'row')} of "
            "covariates. Give a row per bag."
        )
    positions = np.arange(len(ids))
    options = ReadOptions(
        targets=columns.append_column("(bag)", [positions]),
        targets_id="(bag)",
        covariate=tuple(columns.column_names),
    )
    return dict(read_targets(options, None, map(str, positions)).fields)


def _locate_point(bags: BagArray, row: int) -> str:
    bag = int(np.searchsorted(bags.offsets, row, "right")) - 1
    return f"Bag {bags.ids[bag]!r}, point {row - bags.offsets[bag]}"
