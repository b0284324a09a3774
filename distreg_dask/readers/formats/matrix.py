"""A matrix of points, and any arrays that run beside it, as a table."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array
from distreg_dask.readers import limits
from distreg_dask.readers.cells import decoded
from distreg_dask.readers.table import Batch, Column, SourceTable

Rows = Callable[[int, int], Column]  # The cells of one column, from a start to a stop.


def numbered_columns(dim: int) -> tuple[str, ...]:
    """The names of columns that have none: x1, x2 and so on."""
    return tuple(f"x{position + 1}" for position in range(dim))


def to_column(values: Any) -> Column:
    """A one-dimensional array as Arrow, in any byte order and with any kind of string."""
    array = np.asarray(values)
    if array.dtype.kind in "OSTU":
        return decoded(pa.array(array.tolist()))
    return pa.array(array.astype(array.dtype.newbyteorder("="), copy=False))


def matrix_table(
    label: str,
    length: int,
    names: tuple[str, ...],
    points: Callable[[int, int], Array],
    others: Mapping[str, Rows],
    step: int | None = None,
) -> SourceTable:
    """A table of a matrix's columns, and of `others` that are read only when they are asked for."""
    step = step or limits.batch_rows(len(names))

    def read(columns: Sequence[str]) -> Iterator[Batch]:
        wanted = set(columns)
        for start in range(0, length, step):
            stop = min(start + step, length)
            by_column = zip(names, np.ascontiguousarray(points(start, stop).T), strict=True)
            cells = {name: to_column(values) for name, values in by_column if name in wanted}
            cells |= {name: rows(start, stop) for name, rows in others.items() if name in wanted}
            yield Batch(cells, range(start, stop))

    return SourceTable(label, (*names, *others), read)
