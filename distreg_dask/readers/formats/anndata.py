"""AnnData, in HDF5 or Zarr, read by its published layout a batch of cells at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError, suggestion
from distreg_dask.readers import limits
from distreg_dask.readers.cell_parser import as_strings
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.formats.matrix import ColumnReader, matrix_table, to_column
from distreg_dask.readers.table import Column, SourceTable, column_names


def open_h5ad(context: ReadContext) -> SourceTable:
    """Open an .h5ad file as a table with a row per cell."""
    file = context.import_extra("h5py", "anndata").File(context.file, "r")
    node = matrix_node(context, context.resources.enter_context(file))
    arrays = [node] if hasattr(node, "shape") else node.values()
    unpacked = sum(getattr(array, "nbytes", 0) for array in arrays)
    limits.check_expansion(context.display_name, context.size, unpacked)
    return anndata_table(context, file)


def anndata_table(context: ReadContext, root: Any) -> SourceTable:
    """Present AnnData as a table of the columns of X or an obsm entry, and those of obs.

    The columns of obs are not features unless the user names them.
    """
    display_name, key = context.display_name, context.options.obsm
    if "obs" not in root or "column-order" not in root["obs"].attrs:
        raise InputError(f"{display_name} is not AnnData 0.8 or later. Save it again with anndata.")
    (length, dim), points = _open_matrix(matrix := matrix_node(context, root))
    limits.check_columns(display_name, dim)
    if key is None:
        names = _make_unique(
            as_strings(_read_column(root["var"][root["var"].attrs["_index"]], 0, dim))
        )
    else:
        names = tuple(f"{key}_{position + 1}" for position in range(dim))
    stored = [str(name) for name in root["obs"].attrs["column-order"]]
    observed = {
        f"obs.{name}" if name in names else name: _column_reader(root["obs"][raw])
        for raw, name in zip(stored, column_names(stored), strict=True)
    }
    chunk_rows = (getattr(matrix, "chunks", None) or (1,))[0]
    is_read_whole = matrix.attrs.get("encoding-type") == "csc_matrix"
    table = matrix_table(
        display_name,
        length,
        names,
        points,
        observed,
        portion=context.portion,
        chunk_rows=None if is_read_whole else chunk_rows,
    )
    return replace(table, non_features=tuple(observed))


def matrix_node(context: ReadContext, root: Any) -> Any:
    """Return the array, or the group of a sparse matrix or frame, that holds the points."""
    display_name, key = context.display_name, context.options.obsm
    choices = sorted(root["obsm"]) if "obsm" in root else []
    if key is not None and key not in choices:
        raise InputError(f"{display_name} has no obsm entry {key!r}. {suggestion(key, choices)}")
    if key is None and "X" not in root:
        raise InputError(
            f"{display_name} has no X. Name its points with --obsm. {suggestion('', choices)}"
        )
    return root["X"] if key is None else root["obsm"][key]


def _open_matrix(node: Any) -> tuple[tuple[int, int], Callable[[int, int], Array]]:
    """Return the shape of a dense or sparse matrix, and a function that reads dense rows of it."""
    if hasattr(node, "shape"):
        return node.shape, lambda start, stop: np.asarray(node[start:stop])
    if node.attrs.get("encoding-type") == "dataframe":
        columns = [node[name] for name in node.attrs["column-order"]]
        shape = (columns[0].shape[0], len(columns))
        return shape, lambda start, stop: np.column_stack(
            [column[start:stop] for column in columns]
        )
    length, dim = map(int, node.attrs["shape"])
    pointers = node["indptr"][:]
    if node.attrs["encoding-type"] == "csc_matrix":  # Its rows are scattered, so it is read whole.
        whole = scipy.sparse.csc_array(
            (node["data"][:], node["indices"][:], pointers), (length, dim)
        )
        whole.check_format()
        by_row = whole.tocsr()
        return (length, dim), lambda start, stop: by_row[start:stop].toarray()

    def rows(start: int, stop: int) -> Array:
        span = slice(int(pointers[start]), int(pointers[stop]))
        parts = node["data"][span], node["indices"][span], pointers[start : stop + 1] - span.start
        block = scipy.sparse.csr_array(parts, (stop - start, dim))
        block.check_format()
        return np.asarray(block.toarray())

    return (length, dim), rows


def _column_reader(node: Any) -> ColumnReader:
    return lambda start, stop: _read_column(node, start, stop)


def _read_column(node: Any, start: int, stop: int | None) -> Column:
    """Read part of a frame's column: a plain array, a categorical, or values with a mask."""
    if hasattr(node, "shape"):
        return to_column(node[start:stop])
    if "codes" in node:
        codes = node["codes"][start:stop]
        levels = _read_column(node["categories"], 0, None)
        return pa.DictionaryArray.from_arrays(
            pa.array(codes, mask=codes < 0), levels, ordered=bool(node.attrs.get("ordered"))
        )
    values = to_column(node["values"][start:stop])
    return values.take(pa.array(np.arange(len(values)), mask=node["mask"][start:stop]))


def _make_unique(names: list[str]) -> tuple[str, ...]:
    """Make repeated gene symbols unique as anndata does: the second becomes "name-1"."""
    uses: Counter[str] = Counter()
    distinct = []
    for name in column_names(names):
        distinct.append(f"{name}-{uses[name]}" if uses[name] else name)
        uses[name] += 1
    return tuple(distinct)
