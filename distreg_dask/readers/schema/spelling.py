"""Typed ids as Arrow prints them, with all their zeros, which is how release 0.1.0 spelled them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

import pyarrow as pa

from distreg_dask.readers.cell_parser import as_ids, short_time
from distreg_dask.readers.table import Column, RowBatch, SourceTable

_PADDED = (pa.types.is_decimal, pa.types.is_timestamp, pa.types.is_fixed_size_binary)
_DECIMAL = re.compile(r"-?\d+\.\d+|\d(\.\d+)?E-\d+")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?")


def as_arrow_prints(table: SourceTable, names: Collection[str]) -> SourceTable:
    """Return a table in which those of the named columns that have such a type are text."""

    def printed(column: Column) -> Column:
        if any(check(getattr(column.type, "value_type", column.type)) for check in _PADDED):
            with suppress(pa.ArrowException):
                return column.cast(pa.large_string())
        return column

    def read(columns: Sequence[str]) -> Iterator[RowBatch]:
        for batch in table.read(columns):
            cells = {n: printed(c) if n in names else c for n, c in batch.columns.items()}
            yield replace(batch, columns=cells)

    return replace(table, read=read)


def without_padding(texts: Sequence[str]) -> list[str] | None:
    """Respell texts that are all decimals of one scale, or all timestamps, as typed ids are."""
    if all(map(_DECIMAL.fullmatch, texts)):
        numbers = [*map(Decimal, texts)]
        if len({number.as_tuple().exponent for number in numbers}) == 1:
            with suppress(pa.ArrowException):
                return as_ids(pa.array(numbers))
    elif all(map(_TIMESTAMP.fullmatch, texts)):
        return [*map(short_time, texts)]
    return None
