"""Presenting a matrix of points, with any further columns, as a table."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array
from distreg_dask.readers import limits
from distreg_dask.readers.cell_parser import decode_column
from distreg_dask.readers.table import Column, Portion, RowBatch, SourceTable

ColumnReader = Callable[[int, int], Column]  # It reads rows start:stop of one column.


@dataclass(frozen=True)
class RowRange:
    """A `Portion` of a matrix: its rows from `start` up to `stop`."""

    start: int
    stop: int
    has_whole_bags = False

    @property
    def rows(self) -> int:
        """The number of rows."""
        return self.stop - self.start


def numbered_columns(dim: int) -> tuple[str, ...]:
    """Return names for columns that have none: x1, x2 and so on."""
    return tuple(f"x{position + 1}" for position in range(dim))


def to_column(values: Any) -> Column:
    """Convert an array of any byte order or string type to Arrow. A matrix gives a list a row."""
    array = np.asarray(values)
    if array.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(to_column(array.ravel()), array.shape[1])
    if array.dtype.kind in "OTU":
        return decode_column(pa.array(array.tolist()))
    if array.dtype.kind == "S":
        with suppress(pa.ArrowInvalid):
            return pa.array(array.tolist(), pa.binary()).cast(pa.large_string())
    if array.dtype.kind in "SV":  # Bytes that are no text matter only if they are used.
        content = pa.py_buffer(array.tobytes())
        return pa.Array.from_buffers(pa.binary(array.itemsize), len(array), [None, content])
    return pa.array(array.astype(array.dtype.newbyteorder("="), copy=False))


def matrix_table(
    display_name: str,
    length: int,
    names: tuple[str, ...],
    points: Callable[[int, int], Array],
    others: Mapping[str, ColumnReader],
    step: int | None = None,
    *,
    portion: Portion | None = None,
    chunk_rows: int | None = None,
) -> SourceTable:
    """Build a table of `length` rows, or of a `RowRange` of them, which is read `step` at a time.

    ``points(start, stop)`` returns rows of the matrix, whose columns are called `names`. The
    columns in `others` are read only when they are asked for. The table can be split if it has
    `chunk_rows`, the rows that are decoded together.
    """
    step = step or limits.batch_rows(len(names))
    first, last = (portion.start, portion.stop) if isinstance(portion, RowRange) else (0, length)
    if last > length:
        raise ValueError("it has lost rows since it was opened")

    def read(columns: Sequence[str]) -> Iterator[RowBatch]:
        wanted = set(columns)
        for aligned in range(first - first % step, last, step):
            start, stop = max(aligned, first), min(aligned + step, last)
            by_column = zip(names, np.ascontiguousarray(points(start, stop).T), strict=True)
            cells = {name: to_column(values) for name, values in by_column if name in wanted}
            cells |= {name: rows(start, stop) for name, rows in others.items() if name in wanted}
            yield RowBatch(cells, range(start, stop))

    def split(rows: int) -> list[RowRange]:
        unit = chunk_rows or 1
        cuts = [*range(0, length, max(unit, rows - rows % unit)), length]
        return [RowRange(start, stop) for start, stop in pairwise(cuts)]

    return SourceTable(display_name, (*names, *others), read, split=split if chunk_rows else None)
