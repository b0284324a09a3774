"""`BagArray` from arrays, frames and images in memory."""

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


def as_bags(data: Any) -> BagArray:
    """`BagArray` from `BagArray`, a list of arrays or of frames, or an n × N × d array."""
    if isinstance(data, BagArray):
        return data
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
    """See `Bags.from_arrays`."""
    if isinstance(arrays, str | bytes | Mapping) or not isinstance(arrays, Iterable):
        raise InputError(f"Bags are a list with an array per bag, not a {type(arrays).__name__}.")
    groups = arrays if isinstance(arrays, np.ndarray) and arrays.ndim else list(arrays)
    if not len(groups):
        raise InputError("There are no bags. Give at least one array of points.")
    names = _checked_ids(ids, len(groups))
    bags = _from_frames(groups, names) if _is_frame(groups[0]) else _from_points(groups, names)
    if weights is not None:
        bags = replace(bags, weights=_joined_weights(list(weights), bags))
    if covariates is not None:
        bags = replace(bags, covariates=_covariates(covariates, names))
    return _checked_weights(bags)


def bags_from_frame(frame: Any, **keywords: Any) -> BagArray:
    """See `Bags.from_frame`."""
    from distreg_dask.readers.grouping.intake import gather
    from distreg_dask.readers.sources import expand

    options = ReadOptions.of(**keywords)
    if options.targets is not None:
        raise InputError("Bags hold no targets. Give the table of targets to Study.add instead.")
    with gather(expand([frame]), options) as intake:
        bags = intake.take(np.arange(len(intake.parts)))
    for note in intake.notes:
        warnings.warn(note, DistregWarning, stacklevel=3)
    schema = intake.schema
    assert schema is not None
    categories = {name: bags.categories[name] for name in schema.categorical}
    covariates = {name: intake.parts.fields[name] for name in schema.covariates}
    return _checked_weights(replace(bags, categories=categories, covariates=covariates))


def bags_from_images(stack: Any, ids: Iterable[Any] | None = None) -> BagArray:
    """See `Bags.from_images`. A point is a lit pixel's (row, column)."""
    images = _numbers(stack, "The stack of images")
    if images.ndim != 3 or not len(images):
        raise InputError(f"The images have shape {images.shape}. Give (n, height, width).")
    names = _checked_ids(ids, len(images))
    owners, rows, columns = np.nonzero(images)
    sizes = np.bincount(owners, minlength=len(images))
    if not sizes.all():
        raise InputError(f"Image {listing(names[sizes == 0])} is blank. A bag needs a lit pixel.")
    points = np.column_stack([rows, columns]).astype(np.float32)
    weights = images[owners, rows, columns].astype(np.float64)
    return _checked_weights(BagArray(points, offsets_of(sizes), names, weights))


def _is_frame(data: Any) -> bool:
    return not isinstance(data, BagArray) and hasattr(data, "columns")


def _checked_ids(ids: Iterable[Any] | None, count: int) -> Array:
    names = [str(name) for name in (range(count) if ids is None else ids)]
    if len(names) != count:
        raise InputError(f"There are {counted(count, 'bag')} but {counted(len(names), 'id')}.")
    if len(set(names)) != count:
        repeated = [name for name, uses in Counter(names).items() if uses > 1]
        raise InputError(f"The id {listing(repeated)} is repeated. Give each bag its own.")
    if "" in names:
        raise InputError(f"The id of bag number {names.index('')} is empty. Give each bag one.")
    return np.array(names, object)


def _numbers(values: Any, subject: str) -> Array:
    """A float32 array as it is, and any other real numbers as float64."""
    try:
        if isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(np.float64), np.nan)
        array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        if array.dtype.kind in "biufO":
            return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{subject} is not a rectangular array of real numbers.")


def _from_points(groups: Any, ids: Array) -> BagArray:
    if isinstance(groups, np.ndarray) and groups.ndim == 3 and groups.size:
        count, size, dim = groups.shape
        points, sizes = _numbers(groups, "The stack").reshape(-1, dim), np.full(count, size)
    else:
        arrays = [_points(group, bag) for group, bag in zip(groups, ids, strict=True)]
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
            f"{_place(bags, row)}, column {column} is {points[row, column]}. Points must be "
            "finite: correct it, or remove the point."
        )
    return bags


def _points(group: Any, bag: str) -> Array:
    array = _numbers(group, f"Bag {bag!r}")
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
            raise InputError(f"Bag {bag!r} is not a frame, and the first is. Give one kind.")
        table = to_arrow(frame, index=False)
        if not len(table):
            raise InputError(f"Bag {bag!r} is empty. Give it at least one point, or leave it out.")
        tables.append(table)
        if odd := set(table.column_names) ^ set(tables[0].column_names):
            raise InputError(
                f"Bags {ids[0]!r} and {bag!r} differ in the columns {listing(sorted(odd))}. "
                "Give every bag the same columns."
            )
    try:
        joined = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"A column has different types in different bags: {error}") from None
    owners = np.repeat(np.arange(len(ids)), [len(table) for table in tables])
    joined = joined.append_column("(bag)", pa.array(ids).take(owners))
    return replace(bags_from_frame(joined, bag="(bag)"), ids=ids)


def _joined_weights(weights: list[Any], bags: BagArray) -> Array:
    if len(weights) != len(bags):
        raise InputError(
            f"There are {counted(len(bags), 'bag')} but {counted(len(weights), 'array')} of "
            "weights. Give one array per bag."
        )
    arrays = []
    for values, bag, size in zip(weights, bags.ids, bags.sizes, strict=True):
        array = _numbers(np.ones(size) if values is None else values, f"Bag {bag!r}'s weights")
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


def _checked_weights(bags: BagArray) -> BagArray:
    if bags.weights is None:
        return bags
    if (bad := ~np.isfinite(bags.weights) | (bags.weights < 0)).any():
        row = int(bad.argmax())
        raise InputError(
            f"{_place(bags, row)} has the weight {bags.weights[row]}. "
            "Weights must be finite and not negative."
        )
    if (weightless := bags.masses() == 0).any():
        raise InputError(
            f"The weights of bag {listing(bags.ids[weightless])} are all zero. "
            "Give each bag some weight, or leave it out."
        )
    return bags


def _covariates(table: Any, ids: Array) -> dict[str, Array]:
    from distreg_dask.readers.formats.frames import to_arrow
    from distreg_dask.readers.targets import read_targets

    columns = to_arrow(table, index=False)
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


def _place(bags: BagArray, row: int) -> str:
    bag = int(np.searchsorted(bags.offsets, row, "right")) - 1
    return f"Bag {bags.ids[bag]!r}, point {row - bags.offsets[bag]}"
