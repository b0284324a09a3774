"""Presenting a group of arrays as a table, of which tasks can read a portion each."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import offsets_of
from distreg_dask.errors import listing
from distreg_dask.readers import limits
from distreg_dask.readers.formats.arrays.arrangement import (
    Arrangement,
    OpenNode,
    children,
    detect_arrangement,
    no_array_error,
    require_named_points,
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
    paths = list(arrays)
    require_named_points(context, paths, arrays.get)
    if roles := _array_per_bag(context, arrays):
        collection = ArrayCollection(context.display_name, roles, arrays.__getitem__)
    else:
        collection = open_collection(context, lambda: paths, arrays.__getitem__)
    group = collection.arrangement.bounds
    members = children(paths, group) if group else paths
    return _file_table(context, collection, members, arrays.get, len(paths) == 1)


def hierarchy_table(
    context: ReadContext, paths: Sequence[str], open_node: OpenNode, notes: list[str]
) -> SourceTable:
    """Do as `group_table` does for a file that has groups. Reading may add to its `notes`."""
    collection = open_collection(context, lambda: paths, open_node)
    notes += collection.notes
    collection.notes, roles = notes, collection.arrangement
    members = [path for path in children(paths, roles.bounds or "") if path != roles.names]
    table = _file_table(context, collection, members, open_node, len(paths) == 1)
    is_by_file = context.options.bag_from or (context.schema and context.schema.bag_from)
    if context.portion is None:
        notes += _slide_warnings(context, collection, members, open_node, bool(is_by_file))
    is_stack_of_one = collection.is_padded and collection.length == collection.width
    is_lone = is_stack_of_one or (roles.division == "members" and len(members) == 1)
    if is_by_file and is_lone and table.has_generated_ids:  # "0" or "features" is no slide's name.
        columns = tuple(name for name in table.columns if name != table.bag)
        return replace(table, columns=columns, bag=None, has_generated_ids=False)
    return table


def _slide_warnings(
    context: ReadContext,
    collection: ArrayCollection,
    members: Sequence[str],
    open_node: OpenNode,
    is_by_file: bool,
) -> Iterator[str]:
    """Warn of a file that seems to be one bag, and would be several. Refuse it if it is one."""
    roles, options = collection.arrangement, context.options
    if roles.division == "members" and not (roles.bounds or roles.points):
        shapes = {path: getattr(open_node(path), "shape", ()) for path in members[:16]}
        matrices = [path for path, shape in shapes.items() if len(shape) == 2]
        if len(matrices) > 1 and len({shapes[path] for path in matrices}) == 1:
            if is_by_file:
                raise no_array_error(context.display_name, "points", matrices, "points")
            yield (
                f"{context.display_name}: {listing(matrices, 3)} are read as a bag each, but have "
                "the same shape. If they describe the same points, choose one with --points. If "
                "they are bags, put them in a group named 'bags'."
            )
    elif roles.division == "rows" and roles.ids and not (options.ids or options.bag_from):
        ids = collection.variable(roles.ids).stored(0, limits.BATCH_ROWS)
        if len(np.unique(ids)) == len(ids) > 1:
            yield (
                f"The array {roles.ids!r} is read as the bags' ids, but has another id for each "
                "point. If each file is one bag, give --bag-from file."
            )


def _file_table(
    context: ReadContext,
    collection: ArrayCollection,
    members: Sequence[str],
    open_node: OpenNode,
    has_one_array: bool,
) -> SourceTable:
    roles = collection.arrangement

    def all_bags() -> BagRange:
        if roles.division != "members":
            return all_rows(collection)
        nodes = (open_node(posixpath.join(m, roles.points or "").rstrip("/")) for m in members)
        sizes = np.array([(getattr(node, "shape", None) or (1,))[0] for node in nodes])
        return BagRange(roles, 0, offsets_of(sizes), members)

    table = collection_table(context, collection, all_bags)
    return replace(table, is_one_bag=has_one_array and roles.division != "members")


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
    codes = context.options.missing_code
    collection = ArrayCollection(context.display_name, arrangement, open_node, codes)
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
