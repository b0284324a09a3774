"""Presenting a group of arrays as a table, of which tasks can read a portion each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import offsets_of
from distreg_dask.readers.formats.arrays.arrangement import (
    Arrangement,
    children,
    detect_arrangement,
)
from distreg_dask.readers.formats.arrays.collection import (
    ArrayCollection,
    BagRange,
    refuse_repeated,
)
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.table import RowBatch, SourceTable


def group_table(context: ReadContext, arrays: Mapping[str, Any]) -> SourceTable:
    """Present the arrays of a file as a table with a row per point, slicing them as it is read."""
    if roles := _array_per_bag(context, arrays):
        collection = ArrayCollection(context.display_name, roles, arrays.__getitem__)
    else:
        collection = open_collection(context, lambda: list(arrays), arrays.__getitem__)
        roles = collection.arrangement

    def all_bags() -> BagRange:
        if roles.division != "members":
            return all_rows(collection)
        members = children(list(arrays), roles.bounds) if roles.bounds else list(arrays)
        sizes = np.array([arrays[member].shape[0] for member in members])
        return BagRange(roles, 0, offsets_of(sizes), members)

    table = collection_table(context, collection, all_bags)
    return replace(table, is_one_bag=len(arrays) == 1 and roles.division != "members")


def _array_per_bag(context: ReadContext, arrays: Mapping[str, Any]) -> Arrangement | None:
    """Take a file's arrays for bags, whatever their names, if all are matrices of one width."""
    widths = {array.shape[1:] for array in arrays.values()}
    if context.options.points or "points" in arrays or [*map(len, widths)] != [1]:
        return None
    return Arrangement("members", context.bag, points="", bounds="", dim=widths.pop()[0])


def open_collection(
    context: ReadContext, paths: Callable[[], Sequence[str]], open_node: Callable[[str], Any]
) -> ArrayCollection:
    """Find the arrays' roles among the nodes at `paths`, unless the context's portion has them."""
    notes: list[str] = []
    arrangement = (
        context.portion.arrangement
        if isinstance(context.portion, BagRange)
        else detect_arrangement(context, paths(), open_node, notes)
    )
    collection = ArrayCollection(context.display_name, arrangement, open_node)
    collection.notes += notes
    return collection


def all_rows(collection: ArrayCollection) -> BagRange:
    """Return the range of all the bags or, if only their ids tell them apart, of all the rows."""
    if collection.arrangement.division == "rows":
        return BagRange(collection.arrangement, 0, np.array([0, collection.length]))
    return collection.whole()


def collection_table(
    context: ReadContext, collection: ArrayCollection, all_bags: Callable[[], BagRange]
) -> SourceTable:
    """Present the context's portion, or else `all_bags`, which is called only when needed."""
    roles, portion = collection.arrangement, context.portion
    bags = cache(lambda: portion if isinstance(portion, BagRange) else all_bags())

    def read(columns: Sequence[str]) -> Iterator[RowBatch]:
        seen = []
        for some in bags().cut(2**62):
            per_bag = collection.fields(some)
            if some.has_whole_bags:
                per_bag[roles.bag] = collection.ids(some)
                refuse_repeated(context.display_name, per_bag[roles.bag])
                seen.append(per_bag[roles.bag])
            yield from collection.read(some, np.arange(len(some)), per_bag, columns)
        if len(seen) > 1:
            refuse_repeated(context.display_name, pa.concat_arrays(seen))

    def split(rows: int) -> list[BagRange]:
        whole = bags()
        if not whole.members:
            rows = max(1, rows // collection.chunk_rows) * collection.chunk_rows
        if not whole.has_whole_bags:
            whole = replace(whole, offsets=np.append(np.arange(0, whole.rows, rows), whole.rows))
        return whole.cut(rows)

    return replace(collection.table(read), split=split)
