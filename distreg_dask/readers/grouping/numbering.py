"""Carrying each row's place in the input through a scan, for results that have a row per point.

A scan cannot know how many rows came before its portion. So it numbers its own, in two numeric
columns that float32 holds exactly, and the driver knows where each fragment's scan began.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array
from distreg_dask.readers.schema.definition import ROW_NUMBER
from distreg_dask.readers.sources import Source
from distreg_dask.readers.table import RowBatch, SourceTable

_BASE = 1 << 24


@dataclass(frozen=True)
class NumberedSource:
    """A source, its number of rows before any were left out, and whether those have names."""

    source: Source
    n_rows: int
    has_row_names: bool


def with_row_numbers(table: SourceTable) -> SourceTable:
    """Return a table whose batches also hold the columns `ROW_NUMBER`, which count from 0."""

    def read(columns: Sequence[str]) -> Iterator[RowBatch]:
        start = 0
        for batch in table.read([name for name in columns if name not in ROW_NUMBER]):
            places = np.arange(start, start := start + len(batch))
            if table.empty_rows:
                places += np.searchsorted(table.empty_rows, batch.rows)
            digits = np.divmod(places, _BASE)
            numbers = zip(ROW_NUMBER, (pa.array(d.astype(np.float32)) for d in digits), strict=True)
            yield replace(batch, columns={**batch.columns, **dict(numbers)})

    return replace(table, read=read)


def row_numbers(points: Array) -> Array:
    """Return the numbers that the last two columns of some points hold."""
    numbers: Array = points[:, -2].astype(np.int64) * _BASE + points[:, -1].astype(np.int64)
    return numbers
