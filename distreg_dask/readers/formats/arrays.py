"""Bags held as named arrays (points, offsets, ids, weights and targets), and `BagArray` itself."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.bags import BagArray
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.readers import limits
from distreg_dask.readers.cell_parser import as_strings
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.formats.matrix import (
    ColumnReader,
    matrix_table,
    numbered_columns,
    to_column,
)
from distreg_dask.readers.table import SourceTable


def open_bags(context: ReadContext) -> SourceTable:
    """Open a `BagArray` as a table with a row per point."""
    bags: BagArray = context.source.content
    if not len(bags):
        raise InputError("There are no bags. Give at least one.")
    names = bags.columns or numbered_columns(bags.dim)
    taken = {*names, *bags.categories, *bags.covariates}
    bag, weight = (
        f"({name})" if name in taken else name
        for name in (context.bag, context.options.weight or "weight")
    )
    others = {
        bag: _per_bag_reader(
            _validate_ids(context.display_name, bags.ids, bags.offsets), bags.offsets
        )
    }
    others |= {
        name: _per_bag_reader(values, bags.offsets) for name, values in bags.covariates.items()
    }
    for name, column in bags.categories.items():
        levels = pa.array(column.levels, pa.string())
        others[name] = _per_point_reader(pa.DictionaryArray.from_arrays(column.codes, levels))
    if bags.weights is not None:
        others[weight] = _per_point_reader(bags.weights)
    table = matrix_table(
        context.display_name, len(bags.points), names, lambda a, b: bags.points[a:b], others
    )
    return replace(
        table,
        bag=bag,
        weight=None if bags.weights is None else weight,
        covariates=tuple(bags.covariates),
        unnamed=() if bags.columns else names,
        self_describing=True,
    )


def group_table(context: ReadContext, arrays: Mapping[str, Any]) -> SourceTable:
    """Present named arrays as a table with a row per point, slicing them only as rows are read."""
    options, display_name = context.options, context.display_name
    for key in ("points", "offsets", "ids"):
        name = getattr(options, key) or (key if key == "points" else None)
        if name is not None and name not in arrays:
            raise InputError(
                f"{display_name} has no array {name!r}. Choose from {listing(arrays)} with --{key}."
            )
    points = arrays[options.points or "points"]
    if points.dtype.kind not in "biuf" or not 1 <= len(points.shape) <= 3 or 0 in points.shape:
        raise InputError(
            f"{display_name}: the points are {points.dtype} of shape {points.shape}. Give real "
            "numbers of shape (points, dimensions) or (bags, points, dimensions)."
        )
    dim = points.shape[-1] if len(points.shape) > 1 else 1
    limits.check_columns(display_name, dim)
    length = math.prod(points.shape) // dim
    offsets = _read_offsets(display_name, points, arrays.get(options.offsets or "offsets"))
    ids = arrays.get(options.ids or context.bag, arrays.get("ids"))

    def column_reader(name: str, array: Any, per_point: bool = False) -> ColumnReader:
        if offsets is not None and array.shape == (len(offsets) - 1,) and not per_point:
            return _per_bag_reader(array[:], offsets)
        if array.shape in ((length,), points.shape[:-1]):
            return _per_point_reader(array)
        unit = "point" if per_point or offsets is None else "bag"
        count = length if per_point or offsets is None else len(offsets) - 1
        raise InputError(
            f"{display_name}: {name!r} has shape {array.shape}, but there are "
            f"{counted(count, unit)}. Give one value per {unit}."
        )

    bag = context.bag
    others: dict[str, ColumnReader] = {}
    if offsets is not None:
        texts = np.arange(len(offsets) - 1) if ids is None else ids[:]
        others[bag] = _per_bag_reader(_validate_ids(display_name, texts, offsets), offsets)
    elif ids is not None:
        others[bag] = column_reader("ids", ids)
    weight = next((name for name in (options.weight, "weights") if name in arrays), None)
    if weight:
        others[weight] = column_reader(weight, arrays[weight], per_point=True)
    targets = [path.removeprefix("targets/") for path in arrays if path.startswith("targets/")]
    fields = (
        *options.target,
        *options.covariate,
        *(context.schema.fields if context.schema else ()),
    )
    for name in (*targets, *fields):
        for path in (name, f"covariates/{name}", f"targets/{name}"):
            if path in arrays:
                others[name] = column_reader(path, arrays[path])

    names = numbered_columns(dim)
    table = matrix_table(
        display_name,
        length,
        names,
        _flat_row_reader(points, dim),
        others,
        _rows_per_batch(points, dim),
    )
    return replace(
        table,
        bag=bag if bag in others else None,
        weight=weight,
        targets=tuple(name for name in targets if name not in options.covariate),
        unnamed=names,
        self_describing=True,
        is_one_bag=len(arrays) == 1 and context.source.layout == "file",
        has_generated_ids=offsets is not None and ids is None,
    )


def _read_offsets(display_name: str, points: Any, stored: Any) -> Array | None:
    """Return the bags' n + 1 boundaries, or None if the arrays do not give them."""
    if len(points.shape) == 3:
        return offsets_of(np.full(points.shape[0], points.shape[1]))
    if stored is None:
        return None
    offsets: Array = np.asarray(stored[:])
    are_integers = offsets.ndim == 1 and len(offsets) > 1 and offsets.dtype.kind in "iu"
    if (
        not are_integers
        or offsets[0]
        or offsets[-1] != points.shape[0]
        or (offsets[1:] < offsets[:-1]).any()
    ):
        raise InputError(
            f"{display_name}: the offsets must be n + 1 integers that rise from 0 to the number of "
            f"points, {points.shape[0]:,}."
        )
    return np.asarray(offsets, np.int64)


def _validate_ids(display_name: str, ids: Array, offsets: Array) -> Array:
    if np.shape(ids) != (len(offsets) - 1,):
        raise InputError(
            f"{display_name} has {counted(len(offsets) - 1, 'bag')} but "
            f"{counted(np.size(ids), 'id')}."
        )
    texts = np.array(as_strings(to_column(ids)), object)
    if len(set(texts)) < len(texts):
        repeated = [text for text, uses in Counter(texts).items() if uses > 1]
        raise InputError(
            f"{display_name}: the id {listing(repeated)} is repeated. Give each bag its own."
        )
    if (empty := np.diff(offsets) == 0).any():
        raise InputError(
            f"{display_name}: bag {listing(texts[empty])} is empty. Give each bag a point."
        )
    return texts


def _per_bag_reader(values: Array, offsets: Array) -> ColumnReader:
    """Return a reader that repeats each bag's value for each of its points."""
    column = to_column(values)
    return lambda start, stop: column.take(
        np.searchsorted(offsets, np.arange(start, stop), "right") - 1
    )


def _per_point_reader(array: Any) -> ColumnReader:
    if isinstance(array, pa.Array):
        return lambda start, stop: array[start:stop]
    rows = _flat_row_reader(array, 1, leading=len(array.shape))
    return lambda start, stop: to_column(rows(start, stop)[:, 0])


def _flat_row_reader(
    array: Any, dim: int, leading: int | None = None
) -> Callable[[int, int], Array]:
    """Return a function that reads a range of rows from an array, as if it had shape (-1, dim).

    The first `leading` axes, by default all but the last, run over the points.
    """
    size = math.prod(array.shape[1 : leading or -1])

    def rows(start: int, stop: int) -> Array:
        first = start // size
        block: Array = np.asarray(array[first : -(-stop // size)]).reshape(-1, dim)
        return block[start - first * size : stop - first * size]

    return rows


def _rows_per_batch(points: Any, dim: int) -> int:
    """Return a batch size that is a whole number of chunks, so that none is decoded twice."""
    chunk = getattr(points, "chunks", (1,))[0] * math.prod(points.shape[1:-1])
    return int(chunk * max(1, limits.batch_rows(dim) // chunk))
