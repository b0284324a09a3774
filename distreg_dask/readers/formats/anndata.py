"""AnnData, in memory or by its published layout in HDF5 or Zarr, a batch of cells at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError, suggestion
from distreg_dask.readers import limits
from distreg_dask.readers.cell_parser import as_strings
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.formats.frames import to_arrow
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


def open_anndata(context: ReadContext) -> SourceTable:
    """Open an AnnData object, which may be a view or be backed by a file."""
    adata = context.source.content
    groups = {"obsm": adata.obsm, "layers": adata.layers}
    matrix = matrix_node(context, groups if adata.X is None else {**groups, "X": adata.X})
    # A sparse matrix that is backed by a file has its group there.
    shape, points = (
        _open_matrix(matrix.group) if hasattr(type(matrix), "group") else _in_memory(matrix)
    )

    def sliced(column: Column) -> ColumnReader:
        return lambda start, stop: column[start:stop]

    obs = to_arrow(adata.obs, named_index=False).combine_chunks()
    observed = {
        name: sliced(column.combine_chunks())
        for name, column in zip(obs.column_names, obs.columns, strict=True)
    }
    cells, genes = (to_column(names.astype(str)) for names in (adata.obs_names, adata.var_names))
    return _cell_table(context, shape, points, genes, observed, sliced(cells), None)


def anndata_table(context: ReadContext, root: Any) -> SourceTable:
    """Open AnnData that is stored in a group of HDF5 or Zarr."""
    if "obs" not in root or "column-order" not in root["obs"].attrs:
        raise InputError(
            f"{context.display_name} is not AnnData 0.8 or later. Save it again with anndata."
        )
    shape, points = _open_matrix(matrix := matrix_node(context, root))
    limits.check_columns(context.display_name, shape[1])
    obs, var = root["obs"], root["var"]
    genes = None if context.options.obsm else _read_column(var[var.attrs["_index"]], 0, shape[1])
    observed = {str(name): _column_reader(obs[str(name)]) for name in obs.attrs["column-order"]}
    is_read_whole = matrix.attrs.get("encoding-type") == "csc_matrix"
    chunk_rows = None if is_read_whole else (getattr(matrix, "chunks", None) or (1,))[0]

    def cells(start: int, stop: int) -> Column:
        return _read_column(obs[obs.attrs["_index"]], start, stop)

    return _cell_table(context, shape, points, genes, observed, cells, chunk_rows)


def _cell_table(
    context: ReadContext,
    shape: tuple[int, int],
    points: Callable[[int, int], Array],
    genes: Column,
    observed: Mapping[str, ColumnReader],
    cells: ColumnReader,
    chunk_rows: int | None,
) -> SourceTable:
    """Present AnnData as a table of the columns of its matrix of points, and those of obs.

    The columns of obs are not features unless the user names them.
    """
    if key := context.options.obsm:
        names = tuple(f"{key}_{position + 1}" for position in range(shape[1]))
    else:
        names = _make_unique(as_strings(genes))
    others = {
        f"obs.{name}" if name in names else name: reader
        for name, reader in zip(column_names(observed), observed.values(), strict=True)
    }
    table = matrix_table(
        context.display_name,
        shape[0],
        names,
        points,
        others,
        portion=context.portion,
        chunk_rows=chunk_rows,
    )
    return replace(table, non_features=tuple(others), row_names=cells)


def matrix_node(context: ReadContext, root: Any) -> Any:
    """Return what holds the points: X, a layer or an entry of obsm."""
    display_name, options = context.display_name, context.options
    if options.obsm and options.layer:
        raise InputError(
            f"--obsm {options.obsm} and --layer {options.layer} both say where the points of "
            f"{display_name} are. Give one, which for a study is the one that it was started with."
        )
    keys = {
        group: sorted(filter(None, root[group])) if group in root else []
        for group in ("obsm", "layers")
    }
    for group, kind, key in (
        ("obsm", "obsm entry", options.obsm),
        ("layers", "layer", options.layer),
    ):
        if key in keys[group]:
            return root[group][key]
        if key is not None:
            raise InputError(
                f"{display_name} has no {kind} {key!r}. {suggestion(key, keys[group])}"
            )
    if "X" not in root:
        raise InputError(
            f"{display_name} has no X. Name its points with --obsm or --layer. "
            f"{suggestion('', [*keys['obsm'], *keys['layers']])}"
        )
    return root["X"]


def _in_memory(matrix: Any) -> tuple[tuple[int, int], Callable[[int, int], Array]]:
    """Do as `_open_matrix` does, for an array, a frame or a sparse matrix."""
    if scipy.sparse.issparse(matrix):
        by_row = matrix.tocsr()
        return matrix.shape, lambda start, stop: by_row[start:stop].toarray()
    return matrix.shape, lambda start, stop: np.asarray(getattr(matrix, "iloc", matrix)[start:stop])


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

        @cache
        def by_row() -> Any:
            whole = scipy.sparse.csc_array(
                (node["data"][:], node["indices"][:], pointers), (length, dim)
            )
            whole.check_format()
            return whole.tocsr()

        return (length, dim), lambda start, stop: by_row()[start:stop].toarray()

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
