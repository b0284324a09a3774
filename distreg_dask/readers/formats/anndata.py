"""AnnData, in memory or in an HDF5 file, a batch of cells at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse

from distreg_dask.readers import limits
from distreg_dask.readers.formats.arrays.cells import anndata_table, cell_table, matrix_node
from distreg_dask.readers.formats.arrays.elements import (
    ElementReader,
    RowReader,
    has_cells,
)
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.formats.frames import to_arrow
from distreg_dask.readers.formats.matrix import ColumnReader, to_column
from distreg_dask.readers.table import Column, SourceTable


def open_h5ad(context: ReadContext) -> SourceTable:
    """Open an HDF5 file: AnnData as a table with a row per cell, and any other as arrays."""
    file = context.import_extra("h5py", "anndata").File(context.file, "r")
    if not has_cells(context.resources.enter_context(file)):
        from distreg_dask.readers.formats.arrays.hdf5 import hdf5_table

        return hdf5_table(context, file)
    node = matrix_node(context, file)
    arrays = [node] if hasattr(node, "shape") else node.values()
    unpacked = sum(getattr(array, "nbytes", 0) for array in arrays)
    limits.check_expansion(context.display_name, context.size, unpacked)
    return anndata_table(context, file)


def open_anndata(context: ReadContext) -> SourceTable:
    """Open an AnnData object, which may be a view or be backed by a file."""
    adata = context.source.content
    groups = {"obsm": adata.obsm, "layers": adata.layers}
    matrix = matrix_node(context, groups if adata.X is None else {**groups, "X": adata.X})
    points: RowReader | Mapping[str, ColumnReader]
    if hasattr(matrix, "iloc"):
        shape, points = matrix.shape, _frame_columns(matrix)
    elif hasattr(type(matrix), "group"):  # A sparse matrix that is backed by a file.
        shape, points = ElementReader(context.display_name, None).matrix(matrix.group)
    else:
        shape, points = _in_memory(matrix)
    observed = _frame_columns(adata.obs)
    cells, genes = (to_column(names.astype(str)) for names in (adata.obs_names, adata.var_names))
    return cell_table(context, shape, points, genes, observed, _sliced(cells), None)


def _in_memory(matrix: Any) -> tuple[tuple[int, int], RowReader]:
    """Return the shape of an array or a sparse matrix, and a function that reads rows of it."""
    if scipy.sparse.issparse(matrix):
        by_row = matrix.tocsr()
        return matrix.shape, lambda start, stop: by_row[start:stop].toarray()
    return matrix.shape, lambda start, stop: np.asarray(matrix[start:stop])


def _frame_columns(frame: Any) -> dict[str, ColumnReader]:
    table = to_arrow(frame, named_index=False).combine_chunks()
    return {
        name: _sliced(column.combine_chunks())
        for name, column in zip(table.column_names, table.columns, strict=True)
    }


def _sliced(column: Column) -> ColumnReader:
    return lambda start, stop: column[start:stop]
