"""Opening a `BagArray` as a table."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.readers.cell_parser import as_strings
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.formats.matrix import (
    ColumnReader,
    matrix_table,
    numbered_columns,
    to_column,
)
from distreg_dask.readers.table import Column, SourceTable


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
        others[weight] = _per_point_reader(to_column(bags.weights))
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


def _per_point_reader(column: Column) -> ColumnReader:
    return lambda start, stop: column[start:stop]
