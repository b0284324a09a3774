"""Frames in memory: pandas, Polars, Dask and Arrow, recognised without importing them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from distreg_dask.errors import InputError
from distreg_dask.readers import limits
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.table import RowBatch, SourceTable, column_names, index_columns
from distreg_dask.readers.vectors import list_columns


def open_frame(context: ReadContext) -> SourceTable:
    """Open a frame as a table. A Dask frame is computed one partition at a time."""
    frame = context.source.content
    lazy = hasattr(frame, "npartitions")
    first = to_arrow(
        frame.head(0, compute=True) if lazy else frame, unnamed_index=context.is_target_table
    )
    names = column_names(first.column_names)

    def read(columns: Sequence[str]) -> Iterator[RowBatch]:
        pieces = (
            (
                to_arrow(part.compute(), unnamed_index=context.is_target_table)
                for part in frame.partitions
            )
            if lazy
            else [first]
        )
        step = limits.batch_rows(len(names))
        return number_rows(
            (batch for piece in pieces for batch in piece.combine_chunks().to_batches(step)),
            first=0,
        )

    # Without rows, a Dask frame's column of objects has no type.
    untyped = [n for n, kind in zip(names, first.schema.types, strict=True) if kind == pa.null()]
    return SourceTable(
        context.display_name,
        names,
        read,
        non_features=index_columns(names),
        lists=(*list_columns(first.schema), *(untyped if lazy else ())),
    )


def number_rows(batches: Iterable[Any], first: int = 1) -> Iterator[RowBatch]:
    """Convert Arrow's record batches to `RowBatch`, numbering their rows from `first`."""
    for batch in batches:
        columns = dict(zip(column_names(batch.schema.names), batch.columns, strict=True))
        yield RowBatch(columns, range(first, first + len(batch)))
        first += len(batch)


def to_arrow(frame: Any, *, named_index: bool = True, unnamed_index: bool = False) -> Any:
    """Convert any frame, or a mapping of columns, to an Arrow table.

    `named_index` and `unnamed_index` say whether a pandas index with or without a name becomes a
    column. An unnamed range index never does.
    """
    if hasattr(frame, "collect"):
        frame = frame.collect()
    if hasattr(frame, "iloc"):
        return _from_pandas(
            frame if frame.ndim == 2 else frame.to_frame(frame.name or "y"),
            named_index,
            unnamed_index,
        )
    if isinstance(frame, Mapping):
        try:
            return pa.table({str(name): _to_arrow_array(values) for name, values in frame.items()})
        except (pa.ArrowException, TypeError):
            raise InputError("A mapping must hold a column per name, all of one length.") from None
    if hasattr(frame, "__arrow_c_stream__"):
        return pa.table(frame)
    raise InputError(
        f"A {type(frame).__name__} is not a table. Give a path, a frame or Bags; "
        "Bags.from_arrays makes Bags from arrays."
    )


def _from_pandas(frame: Any, named_index: bool, unnamed_index: bool) -> Any:
    names = [str(name) for name in frame.columns]
    arrays = [_to_arrow_array(column) for _, column in frame.items()]
    for level, name in enumerate(frame.index.names if named_index else ()):
        values = frame.index.get_level_values(level)
        is_range = hasattr(values, "step")
        if str(name) not in names and (name is not None or (unnamed_index and not is_range)):
            names.append(f"__index_level_{level}__" if name is None else str(name))
            arrays.append(_to_arrow_array(values))
    return pa.Table.from_arrays(arrays, names=names)


def _to_arrow_array(values: Any) -> Any:
    """Convert a column. One that mixes numbers and words becomes text, to be reported later."""
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        if any(isinstance(value, list | tuple | np.ndarray) for value in values):
            return _to_lists(values)
        return pa.array([None if value is None else str(value) for value in values], pa.string())


def _to_lists(values: Any) -> Any:
    """Convert the rows of a matrix, or lists that are not all of one type."""
    rows = [None if v is None or (np.isscalar(v) and v != v) else np.atleast_1d(v) for v in values]
    try:
        return pa.array(rows, from_pandas=True)
    except pa.ArrowException:
        texts = [None if row is None else np.asarray(row, str).tolist() for row in rows]
        return pa.array(texts)
