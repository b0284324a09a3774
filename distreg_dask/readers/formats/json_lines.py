"""JSON Lines: an object per line, with a key per column."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from distreg_dask.errors import InputError, listing
from distreg_dask.readers.formats.request import Request
from distreg_dask.readers.formats.text import blocks
from distreg_dask.readers.table import Batch, Column, SourceTable, StoredFraction, column_names

# Numbers stay as they are written, so that a long id is not rounded and "7" and 7 can mix.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=StoredFraction, parse_constant=str)


def open_json_lines(request: Request) -> SourceTable:
    """The columns are the keys in the first block of lines. A key left out is a missing value."""
    label, notes = request.label, list[str]()
    first = _records(*next(blocks(request, notes), (1, "")), label)
    keys = dict.fromkeys(key for record in first.values() for key in record)
    if not keys:
        raise InputError(f"{label} has no rows of data.")
    names = column_names(keys)

    def read(columns: Sequence[str]) -> Iterator[Batch]:
        for line, text in blocks(request, notes):
            records = first if line == 1 else _records(line, text, label)
            for row, record in records.items():
                if not record.keys() <= keys.keys():
                    raise InputError(
                        f"{label}, row {row} has the key {listing(record.keys() - keys)}, which "
                        "the first rows lack. Add it to the first row, as null if need be."
                    )
            values = {
                name: [record.get(key) for record in records.values()]
                for key, name in zip(keys, names, strict=True)
                if name in columns
            }
            stored = frozenset(name for name in values if StoredFraction in map(type, values[name]))
            yield Batch({name: _column(values[name]) for name in values}, list(records), stored)

    return SourceTable(label, names, read, notes=notes)


def _records(first: int, text: str, label: str) -> dict[int, dict[str, Any]]:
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
                f"{label}, row {row} is not a complete JSON object. Give JSON Lines: one object "
                "per line, with no list around them."
            )
        records[row] = record
    return records


def _column(values: list[Any]) -> Column:
    if any(isinstance(value, list | dict) for value in values):
        return pa.nulls(len(values), pa.list_(pa.null()))  # Refused by name if it is used.
    return pa.array([None if value is None else str(value) for value in values], pa.string())
