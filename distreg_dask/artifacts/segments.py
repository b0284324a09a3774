"""Segments: the objects that hold the rows of a catalog's tables. ``FORMAT.md`` has the bytes.

A segment is stored twice, since nothing else says which bag owns which points. Its short columns
lie in its record, so that a small segment is a single file. A column that has one value, or that
repeats an earlier column, is stored once, and takes no memory of its own when it is read.
"""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias, TypeVar

import numpy as np

from distreg_dask.artifacts.keys import CATALOGS
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import TEXT, Table, is_text, slices
from distreg_storage import DamagedError, Document, Store, fingerprint
from distreg_storage.chunks import TEXT_CHUNK_ROWS

Copies: TypeAlias = tuple[str, ...]  # The keys of a segment's two equal objects.
Result = TypeVar("Result")

_INLINE_BYTES = 128 << 10
# Only this text is held compactly. Other text is rare, or repeats a few values that can be shared.
_COMPACT_TEXT = ("bags", "id")


def write(store: Store, tables: Mapping[str, Table], about: Document) -> Copies:
    """Store some tables twice, with more attributes `about` them."""
    arrays: dict[str, Array] = {}
    described: Document = {}
    earlier: dict[str, tuple[str, Array]] = {}
    for table_name, table in tables.items():
        columns = described[table_name] = {}
        for index, (name, column) in enumerate(table.items()):
            entry = columns[name] = {"type": _type_name(column), "shape": list(column.shape)}
            if name in earlier and is_equal(earlier[name][1], column):
                entry["same_as"] = earlier[name][0]
                continue
            if not is_text(column):
                earlier.setdefault(name, (table_name, column))
            values = column[:1] if is_constant(column) else column
            if len(values) == len(column) and column_bytes(values) > _INLINE_BYTES:
                entry["array"] = f"{table_name}.{index if ':' in name else name}"
                arrays[entry["array"]] = values
            elif is_text(values):
                entry["values"] = [text or "" for text in values.tolist()]
            else:
                little = values.astype(values.dtype.newbyteorder("<"))
                entry["base64"] = base64.b64encode(little.tobytes()).decode()
    attributes = {**about, "tables": described}
    name = fingerprint(attributes, fingerprint_table(arrays))
    copies = tuple(f"{CATALOGS}/{name}-{copy}" for copy in "ab")
    for key in copies:
        store.put(key, arrays, attributes, durable=True)
    return copies


class Segment:
    """Reads a stored segment a column at a time, each from whichever copy is sound.

    Attributes
    ----------
    about : the segment's attributes
    tables : for each table, the description of each of its columns
    """

    def __init__(self, store: Store, copies: Copies) -> None:
        self._store, self.copies = store, copies
        self.about = self._from_either(self._attributes)
        self.tables: dict[str, Document] = dict(self.about.get("tables", {}))
        # Format 1 has an array for every column, and says nothing else of them.
        for array, name in self.about.get("columns", {}).items():
            self.tables.setdefault(array.partition(".")[0], {})[name] = {"array": array}

    def column(self, table: str, name: str) -> Array:
        """Read one column."""
        entry = self.tables[table][name]
        if "same_as" in entry:
            return self.column(entry["same_as"], name)
        text_type = TEXT if (table, name) == _COMPACT_TEXT else np.dtype(object)
        if "values" in entry:
            return np.array(entry["values"], text_type)
        if "base64" in entry:
            dtype = np.dtype(entry["type"]).newbyteorder("<")
            values = np.frombuffer(base64.b64decode(entry["base64"]), dtype)
            return np.broadcast_to(values.reshape(-1, *entry["shape"][1:]), entry["shape"])
        if entry.get("type") != "string":
            whole = self._array(entry["array"])
            return _hold_as(whole, text_type) if is_text(whole) else whole
        texts = np.empty(entry["shape"], text_type)
        for rows in slices(len(texts), TEXT_CHUNK_ROWS):
            texts[rows] = _hold_as(self._array(entry["array"], rows), text_type)
        return texts

    def restore(self, key: str) -> None:
        """Write one of the copies again, from what is sound of both."""
        entries = (entry for table in self.tables.values() for entry in table.values())
        names = [entry["array"] for entry in entries if "array" in entry]
        self._store.put(key, {name: self._array(name) for name in names}, self.about, durable=True)

    def _attributes(self, key: str) -> Document:
        if (about := self._store.attributes(key)) is None:
            raise DamagedError(key, "it is missing")
        return about

    def _array(self, name: str, rows: slice | None = None) -> Array:
        return self._from_either(lambda key: self._store.get(key, [name], rows)[name])

    def _from_either(self, read: Callable[[str], Result]) -> Result:
        try:
            return read(self.copies[0])
        except DamagedError:
            return read(self.copies[1])


def column_bytes(column: Array) -> int:
    """Return about how many bytes a column takes if each of its rows is stored."""
    if not is_text(column):
        return column.nbytes
    if column.dtype.kind == "T":
        return 4 * len(column) + int(np.strings.str_len(column).sum())
    return 4 * len(column) + sum(map(len, filter(None, column)))


def fingerprint_table(table: Mapping[str, Array]) -> str:
    """Fingerprint named columns a slice at a time, so that no column is copied whole."""
    return fingerprint(
        {
            name: [fingerprint(column[rows]) for rows in slices(len(column))]
            for name, column in table.items()
        }
    )


def same_type(left: Array, right: Array) -> bool:
    """Return whether two columns have the same stored type and width."""
    return (_type_name(left), left.shape[1:]) == (_type_name(right), right.shape[1:])


def equal_rows(left: Array, right: Array) -> Array:
    """Compare two columns of the same type row by row. Numbers are compared bit by bit."""
    equal: Array = left == right if is_text(left) else bits_of(left) == bits_of(right)
    return np.asarray(equal.all(axis=tuple(range(1, equal.ndim))))


def is_equal(left: Array, right: Array) -> bool:
    """Return whether two columns have the same type and the same rows."""
    if len(left) != len(right) or not same_type(left, right):
        return False
    return left is right or all(_equal_slices(left, right))


def is_constant(column: Array) -> bool:
    """Return whether a column of numbers has several rows, all of which are the same."""
    if len(column) < 2 or is_text(column):
        return False
    return all(_equal_slices(column, np.broadcast_to(column[0], column.shape)))


def bits_of(column: Array) -> Array:
    """View numbers as unsigned integers, among which NaN equals itself."""
    return column.view(f"u{column.itemsize}")


def _equal_slices(left: Array, right: Array) -> Iterator[bool]:
    return (bool(equal_rows(left[rows], right[rows]).all()) for rows in slices(len(left)))


def _type_name(column: Array) -> str:
    return "string" if is_text(column) else column.dtype.name


def _hold_as(texts: Array, dtype: np.dtype) -> Array:
    """Convert decoded text. Among objects, equal values become one object."""
    if dtype.kind == "T":
        return texts.astype(dtype)
    distinct: dict[str, str] = {}
    return np.fromiter(map(distinct.setdefault, texts, texts), object, len(texts))
