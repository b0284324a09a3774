"""Presenting AnnData as a table with a row per cell."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from distreg_dask.errors import InputError, counted, listing, suggestion
from distreg_dask.readers import limits
from distreg_dask.readers.cell_parser import as_strings
from distreg_dask.readers.column_lookup import ColumnLookup
from distreg_dask.readers.formats.arrays.elements import (
    ElementReader,
    RowReader,
    entry,
    entry_names,
)
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.formats.matrix import ColumnReader, matrix_table
from distreg_dask.readers.table import Column, SourceTable, column_names, distinct_names
from distreg_dask.readers.transforms import Transform


def anndata_table(context: ReadContext, root: Any) -> SourceTable:
    """Open AnnData that is stored in a group of HDF5 or Zarr."""
    elements, matrix = ElementReader(context.display_name, root), matrix_node(context, root)
    obs, encoding = elements.frame(root["obs"]), elements.encoding(matrix)
    points: RowReader | Mapping[str, ColumnReader]
    if encoding == "dataframe":
        frame = elements.frame(matrix)
        shape, points = (frame.length, len(frame.columns)), frame.columns
    else:
        shape, points = elements.matrix(matrix)
    if len(shape) != 2 or shape[0] != obs.length:
        raise InputError(
            f"{context.display_name}: {matrix.name.lstrip('/')!r} has shape {shape}, and obs has "
            f"{counted(obs.length, 'cell')}. Give a matrix with a row per cell."
        )
    limits.check_columns(context.display_name, shape[1])
    genes = None if context.options.obsm else elements.frame(root["var"]).row_names(0, shape[1])
    chunk_rows = None if encoding == "csc_matrix" else (getattr(matrix, "chunks", None) or (1,))[0]
    return cell_table(context, shape, points, genes, obs.columns, obs.row_names, chunk_rows)


def cell_table(
    context: ReadContext,
    shape: tuple[int, int],
    points: RowReader | Mapping[str, ColumnReader],
    genes: Column,
    observed: Mapping[str, ColumnReader],
    cells: ColumnReader,
    chunk_rows: int | None,
) -> SourceTable:
    """Present AnnData as a table of the columns of its matrix or frame of points, and of obs.

    The columns of obs are not features unless the user names them.
    """
    if key := context.options.obsm:
        names = tuple(f"{key}_{position + 1}" for position in range(shape[1]))
    else:
        names = distinct_names(as_strings(genes))
    notes, features = [], {}
    if isinstance(points, Mapping):
        own, readers = distinct_names(list(points)), list(points.values())
        if len(own) < shape[1]:
            raise InputError(f"{context.display_name}: {key!r} repeats a column's name. Rename it.")
        if _goes_by_position(context, names, own):
            notes.append(
                f"{context.display_name}: the columns of {key!r} are taken by their positions, as "
                f"{listing(names, 2)}. To match them by name, start a new study with their own "
                f"names: {listing(own, 4)}."
            )
            points = _stacked(readers)
        else:
            names, features = own, dict(zip(own, readers, strict=True))
            points = _stacked([])
    others = {
        f"obs.{name}" if name in names else name: reader
        for name, reader in zip(column_names(observed), observed.values(), strict=True)
    }
    table = matrix_table(
        context.display_name,
        shape[0],
        () if features else names,
        points,
        features | others,
        limits.batch_rows(len(names)),
        portion=context.portion,
        chunk_rows=chunk_rows,
    )
    return replace(table, non_features=tuple(others), row_names=cells, notes=notes)


def _goes_by_position(
    context: ReadContext, numbered: tuple[str, ...], own: tuple[str, ...]
) -> bool:
    """Return whether the study or the options call a frame's columns by their `numbered` names."""
    if context.schema:
        return not set(numbered).difference(own).isdisjoint(context.schema.features)
    options = context.options
    patterns = [*options.features, *options.ignore, *options.categorical]
    patterns += [Transform.parse(text).pattern for text in options.transform]
    by_number, by_name = (ColumnLookup(names, context.display_name) for names in (numbered, own))
    return any(by_number.matching(each) and not by_name.matching(each) for each in patterns)


def _stacked(columns: list[ColumnReader]) -> RowReader:
    def rows(start: int, stop: int) -> Any:
        values = [read(start, stop).to_numpy(zero_copy_only=False) for read in columns]
        return np.column_stack(values) if values else np.empty((stop - start, 0))

    return rows


def matrix_node(context: ReadContext, root: Any) -> Any:
    """Return what holds the points: X, a layer or an entry of obsm."""
    display_name, options = context.display_name, context.options
    if options.obsm and options.layer:
        raise InputError(
            f"--obsm {options.obsm} and --layer {options.layer} both say where the points of "
            f"{display_name} are. Give one, which for a study is the one that it was started with."
        )
    keys = {
        group: entry_names(root[group]) if group in root else [] for group in ("obsm", "layers")
    }
    for group, kind, key in (
        ("obsm", "obsm entry", options.obsm),
        ("layers", "layer", options.layer),
    ):
        if key in keys[group]:
            return entry(root[group], key)
        if key is not None:
            raise InputError(
                f"{display_name} has no {kind} {key!r}. {suggestion(key, keys[group])}"
            )
    if "X" not in root or getattr(root["X"], "shape", ()) is None:  # HDF5's empty dataset.
        raise InputError(
            f"{display_name} has no X. Name its points with --obsm or --layer. "
            f"{suggestion('', [*keys['obsm'], *keys['layers']])}"
        )
    return root["X"]
