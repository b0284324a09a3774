"""Users' own Zarr stores."""

import math
from collections.abc import Mapping
from typing import Any

from distreg_dask.errors import InputError, counted
from distreg_dask.readers import limits
from distreg_dask.readers.formats.anndata import anndata_table, matrix_node
from distreg_dask.readers.formats.arrays import group_table
from distreg_dask.readers.formats.request import Request
from distreg_dask.readers.table import SourceTable
from distreg_storage.foreign import arrays_in, count_chunks, open_foreign


def open_zarr(request: Request) -> SourceTable:
    """A group of arrays, a lone array of points, or AnnData."""
    node = open_foreign(request.source.filesystem, request.source.path)
    name = request.options.points or "points"
    bag = request.bag
    if node.attrs.get("encoding-type") == "anndata":
        table, matrix = anndata_table(request, node), matrix_node(request, node)
        arrays = {name: matrix} if hasattr(matrix, "shape") else arrays_in(matrix)
        observed = arrays_in(node["obs"]).items()
        arrays |= {f"obs/{path}": ids for path, ids in observed if path.split("/")[0] == bag}
        table.notes.extend(_check_chunks(request.label, arrays, None))
        return table
    arrays = {name: node} if hasattr(node, "shape") else arrays_in(node)
    options = request.options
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
    notes = _check_chunks(request.label, in_use, name)
    table = group_table(request, arrays)
    table.notes.extend(notes)
    return table


def _check_chunks(label: str, arrays: Mapping[str, Any], points: str | None) -> list[str]:
    """Warn of chunks that are not stored: Zarr cannot tell a lost one from one full of zeros."""
    notes = []
    for path, array in arrays.items():
        if math.prod(array.chunks) * array.dtype.itemsize > limits.CHUNK_BYTES:
            raise InputError(
                f"{label}: a chunk of {path!r} is larger than the limit of "
                f"{limits.CHUNK_BYTES >> 30} GiB. Save it in smaller chunks."
            )
        stored, expected = count_chunks(array)
        if path == points and 2 * stored < expected:
            raise InputError(
                f"{label}: {path!r} lacks {expected - stored:,} of its {expected:,} chunks. "
                "Copy it again or, if they are all zeros, save it with write_empty_chunks=True."
            )
        if stored < expected:
            notes.append(
                f"{label}: {path!r} lacks {counted(expected - stored, 'chunk')}, read as "
                f"{array.fill_value}. Unless that is all they held, the copy is incomplete."
            )
    return notes
