"""Zarr stores that users or other programs have written."""

import math
from collections.abc import Mapping
from typing import Any

from distreg_dask.errors import InputError, counted
from distreg_dask.readers import limits
from distreg_dask.readers.formats.anndata import anndata_table, matrix_node
from distreg_dask.readers.formats.arrays import group_table
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.table import SourceTable
from distreg_storage.foreign import arrays_in, count_chunks, open_foreign


def open_zarr(context: ReadContext) -> SourceTable:
    """Open a group of arrays, a single array of points, or AnnData."""
    node = open_foreign(context.source.filesystem, context.source.path)
    name = context.options.points or "points"
    bag = context.bag
    if node.attrs.get("encoding-type") == "anndata":
        table, matrix = anndata_table(context, node), matrix_node(context, node)
        arrays = {name: matrix} if hasattr(matrix, "shape") else arrays_in(matrix)
        observed = arrays_in(node["obs"]).items()
        arrays |= {f"obs/{path}": ids for path, ids in observed if path.split("/")[0] == bag}
        table.notes.extend(_check_chunks(context.display_name, arrays, None))
        return table
    arrays = {name: node} if hasattr(node, "shape") else arrays_in(node)
    options = context.options
    named = {
        name,
        bag,
        options.ids or "ids",
        options.weight,
        "weights",
        *options.target,
        *options.covariate,
    }
    in_use = {path: array for path, array in arrays.items() if path in named or "/" in path}
    notes = _check_chunks(context.display_name, in_use, name)
    table = group_table(context, arrays)
    table.notes.extend(notes)
    return table


def _check_chunks(display_name: str, arrays: Mapping[str, Any], points: str | None) -> list[str]:
    """Return warnings of absent chunks, since Zarr cannot tell a lost chunk from one of zeros.

    An oversized chunk is an error, and so is the array `points` if it lacks most of its chunks.
    """
    notes = []
    for path, array in arrays.items():
        if math.prod(array.chunks) * array.dtype.itemsize > limits.CHUNK_BYTES:
            raise InputError(
                f"{display_name}: a chunk of {path!r} is larger than the limit of "
                f"{limits.CHUNK_BYTES >> 30} GiB. Save it in smaller chunks."
            )
        stored, expected = count_chunks(array)
        if path == points and 2 * stored < expected:
            raise InputError(
                f"{display_name}: {path!r} lacks {expected - stored:,} of its {expected:,} chunks. "
                "Copy it again or, if they are all zeros, save it with write_empty_chunks=True."
            )
        if stored < expected:
            notes.append(
                f"{display_name}: {path!r} lacks {counted(expected - stored, 'chunk')}, read as "
                f"{array.fill_value}. Unless that is all they held, the copy is incomplete."
            )
    return notes
