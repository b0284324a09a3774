"""JSON Lines: an object per line, with a key per column."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from distreg_dask.errors import InputError, listing
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.formats.text import read_blocks
from distreg_dask.readers.table import Column, NativeNumber, RowBatch, SourceTable, column_names

# Numbers stay as they are written, so that a long id is not rounded and "7" and 7 can mix.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=NativeNumber, parse_constant=str)


def open_json_lines(context: ReadContext) -> SourceTable:
    """Open JSON Lines, with the keys in the first block of lines as the columns.

    A key that a row leaves out is a missing value.
    """
    display_name, notes = context.display_name, list[str]()
    first = _parse_records(*next(read_blocks(context, notes), (1, "")), display_name)
    keys = dict.fromkeys(key for record in first.values() for key in record)
    if not keys:
        raise InputError(f"{display_name} has no rows of data.")
    names = column_names(keys)
    lists = tuple(
        name
        for key, name in zip(keys, names, strict=True)
        if any(isinstance(record.get(key), list) for record in first.values())
    )

    def read(columns: Sequence[str]) -> Iterator[RowBatch]:
        for line, text in read_blocks(context, notes):
            records = first if line == 1 else _parse_records(line, text, display_name)
            for row, record in records.items():
                if not record.keys() <= keys.keys():
                    raise InputError(
                        f"{display_name}, row {row} has the key {listing(record.keys() - keys)}, "
                        "which the first rows lack. Add it to the first row, as null if need be."
                    )
            values = {
                name: [record.get(key) for record in records.values()]
                for key, name in zip(keys, names, strict=True)
                if name in columns
            }
            native_numbers = frozenset(
                name
                for name, cells in values.items()
                if NativeNumber in map(type, _flatten(cells) if name in lists else cells)
            )
            yield RowBatch(
                {name: _to_text_column(values[name]) for name in values},
                list(records),
                native_numbers,
            )

    return SourceTable(display_name, names, read, notes=notes, lists=lists)


def _parse_records(first: int, text: str, display_name: str) -> dict[int, dict[str, Any]]:
    records = {}
    for row, line in enumerate(text.split("\n"), first):
        if not line.strip():
            continue
        try:
            record = _DECODER.decode(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f"{display_name}, row {row} is not a complete JSON object. Give JSON Lines: one "
                "object per line, with no list around them."
            )
        records[row] = record
    return records


def _flatten(cells: list[Any]) -> list[Any]:
    return [value for cell in cells if isinstance(cell, list) for value in cell]


def _to_text_column(values: list[Any]) -> Column:
    kinds = set(map(type, values))
    if dict in kinds or (list in kinds and {list, dict} & set(map(type, _flatten(values)))):
        # Nested values are refused later, and only if their column is used.
        return pa.array([None if value is None else {} for value in values], pa.struct([]))
    if list in kinds:
        rows = (row if row is None or isinstance(row, list) else [row] for row in values)
        return pa.array([row and _as_texts(row) for row in rows], pa.list_(pa.string()))
    return pa.array(_as_texts(values), pa.string())


def _as_texts(values: list[Any]) -> list[str | None]:
    return [None if value is None else str(value) for value in values]
