"""Presenting a matrix of points, with any further columns, as a table."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array
from distreg_dask.readers import limits
from distreg_dask.readers.cell_parser import decode_column
from distreg_dask.readers.table import Column, RowBatch, SourceTable

ColumnReader = Callable[[int, int], Column]  # It reads rows start:stop of one column.


def numbered_columns(dim: int) -> tuple[str, ...]:
    """Return names for columns that have none: x1, x2 and so on."""
    return tuple(f"x{position + 1}" for position in range(dim))


def to_column(values: Any) -> Column:
    """Convert a one-dimensional array of any byte order or string type to Arrow."""
    array = np.asarray(values)
    if array.dtype.kind in "OSTU":
        return decode_column(pa.array(array.tolist()))
    return pa.array(array.astype(array.dtype.newbyteorder("="), copy=False))


def matrix_table(
    display_name: str,
    length: int,
    names: tuple[str, ...],
    points: Callable[[int, int], Array],
    others: Mapping[str, ColumnReader],
    step: int | None = None,
) -> SourceTable:
    """Build a table of `length` rows, which is read `step` rows at a time.

    ``points(start, stop)`` returns rows of the matrix, whose columns are called `names`. The
    columns in `others` are read only when they are asked for.
    """
    step = step or limits.batch_rows(len(names))

    def read(columns: Sequence[str]) -> Iterator[RowBatch]:
        wanted = set(columns)
        for start in range(0, length, step):
            stop = min(start + step, length)
            by_column = zip(names, np.ascontiguousarray(points(start, stop).T), strict=True)
            cells = {name: to_column(values) for name, values in by_column if name in wanted}
            cells |= {name: rows(start, stop) for name, rows in others.items() if name in wanted}
            yield RowBatch(cells, range(start, stop))

    return SourceTable(display_name, (*names, *others), read)
