"""A minimal table of named NumPy columns, and functions to look up and group rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from distreg_dask.core.arrays import Array

# Text with no Python object for each cell. One of up to 15 bytes takes 16, and not about 70.
TEXT = np.dtypes.StringDType()
_SLICE_ROWS = 1 << 16


class Table(dict[str, Array]):
    """A dictionary of arrays that have the same length. Text is held as str objects or `TEXT`."""

    @property
    def height(self) -> int:
        """The number of rows."""
        return len(next(iter(self.values()), ()))

    def take(self, rows: slice | Array) -> Table:
        """Return the table of the given rows."""
        return Table({name: column[rows] for name, column in self.items()})

    def with_objects(self) -> Table:
        """Return the table with its text as str objects, which is how pandas recognises text."""
        return Table({n: c.astype(object) if c.dtype == TEXT else c for n, c in self.items()})

    def pick(self, rows: Array) -> Table:
        """Do as `take` does, but share memory where possible. Do not modify the result."""
        if is_every_row(rows, self.height):
            return Table(self)
        return Table({name: _pick_some(column, rows) for name, column in self.items()})

    @classmethod
    def stack(cls, tables: Sequence[Table], copy: bool = True) -> Table:
        """Concatenate the rows of `tables`. A column that one lacks gets missing values there.

        Without `copy`, the result shares the columns of the only table that has rows, if any.
        """
        examples = {name: column for table in tables for name, column in table.items()}
        heights, stacked = [Table(table).height for table in tables], cls()
        for name, example in examples.items():
            pieces = [
                table[name] if name in table else blank(example, height)
                for table, height in zip(tables, heights, strict=True)
            ]
            types = [piece.dtype for piece in pieces]
            dtype = TEXT if TEXT in types else np.result_type(*types)
            # Casting `TEXT` to itself would copy it.
            filled = [p if p.dtype == dtype else p.astype(dtype) for p in pieces if len(p)]
            is_shared = len(filled) == 1 and not copy
            stacked[name] = (
                filled[0] if is_shared else np.concatenate([example[:0].astype(dtype), *filled])
            )
        return stacked


def is_text(column: Array) -> bool:
    """Return whether a column holds text."""
    return column.dtype.kind in "OT"


def slices(count: int, size: int = _SLICE_ROWS) -> Iterator[slice]:
    """Cut `count` rows into slices, for work whose temporary arrays or objects must stay small."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def blank(like: Array, count: int) -> Array:
    """Return `count` missing values for a column like `like`: empty text, or NaN."""
    return np.full(count, "", like.dtype) if is_text(like) else np.full(count, np.nan)


def constant(value: object, count: int) -> Array:
    """Return a read-only column that repeats one value, and takes no memory."""
    array = np.asarray(value)
    return np.broadcast_to(array, (count, *array.shape))


def pick(column: Array, rows: Array) -> Array:
    """Return ``column[rows]``, sharing memory where possible. Do not modify the result."""
    return column if is_every_row(rows, len(column)) else _pick_some(column, rows)


def is_every_row(rows: Array, count: int) -> bool:
    """Return whether a mask or some indices select all of `count` rows, in order."""
    if len(rows) != count or rows.dtype == bool:
        return len(rows) == count and bool(rows.all())
    return all(np.array_equal(rows[cut], np.arange(cut.start, cut.stop)) for cut in slices(count))


def _pick_some(column: Array, rows: Array) -> Array:
    if len(column) and not column.strides[0] and not is_text(column):
        return constant(column[0], int(rows.sum()) if rows.dtype == bool else len(rows))
    picked: Array = column[rows]
    return picked


def positions(values: Array, among: Array) -> Array:
    """Return the index of each of the `values` in `among`, or -1 where it is absent.

    Where `among` repeats a value, this is the first index of a number, and the last of a text.
    """
    found = np.full(len(values), -1)
    if not len(values) or not len(among):
        return found
    if is_text(among):
        return _text_positions(values, among)
    order = None if is_sorted(among) else np.argsort(among, kind="stable")
    ordered = among if order is None else among[order]
    for cut in slices(len(values), 4 * _SLICE_ROWS):
        asked = np.argsort(values[cut], kind="stable")  # A search in order stays in the cache.
        wanted = values[cut][asked]
        places = np.searchsorted(ordered, wanted).clip(max=len(among) - 1)
        indices = places if order is None else order[places]
        found[cut][asked] = np.where(ordered[places] == wanted, indices, -1)
    return found


def name_positions(names: Iterable[str], among: Sequence[str]) -> list[int]:
    """Return the index of each of some `names`, which must all be `among` some distinct ones."""
    position = {name: index for index, name in enumerate(among)}
    return [position[name] for name in names]


def is_among(values: Array, among: Array) -> Array:
    """Do as `np.isin` does for numbers, in a fraction of its time and memory."""
    among = among if is_sorted(among) else np.sort(among)
    found = np.zeros(len(values), bool)
    for cut in slices(len(values) if len(among) else 0):
        found[cut] = (
            among[np.searchsorted(among, values[cut]).clip(max=len(among) - 1)] == values[cut]
        )
    return found


def is_sorted(values: Array) -> bool:
    """Return whether numbers never decrease."""
    return bool((values[:-1] <= values[1:]).all())


def factorize(texts: Array) -> tuple[Array, Array]:
    """Return the distinct `texts` in order of first appearance, and each one's index among them."""
    hashes = quick_hashes(texts)
    hashes.sort()
    if (hashes[:-1] != hashes[1:]).all():
        return texts, np.arange(len(texts))
    del hashes
    first = len(texts) - 1 - positions(texts, texts[::-1])
    is_first = first == np.arange(len(texts))
    return texts[is_first], (np.cumsum(is_first) - 1)[first]


def quick_hashes(texts: Array) -> Array:
    """Return an int64 hash of each text, which means nothing outside this process."""
    return np.fromiter(map(hash, texts), np.int64, len(texts))


def _text_positions(values: Array, among: Array) -> Array:
    """Match texts by their hashes, and check each match. A dictionary takes 150 bytes a row."""
    hashes = quick_hashes(among)
    found = positions(quick_hashes(values), hashes[::-1])
    np.subtract(len(among) - 1, found, out=found, where=found >= 0)
    for cut in slices(len(values)):
        rows = cut.start + np.flatnonzero(found[cut] >= 0)
        for row in rows[values[rows] != among[found[rows]]]:
            alike = np.flatnonzero(hashes == hashes[found[row]])
            found[row] = max((index for index in alike if among[index] == values[row]), default=-1)
    return found


def grouped(keys: Array) -> list[tuple[int, Array]]:
    """Return each distinct integer key with the indices that hold it, both in increasing order."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    starts = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]])[: len(keys)]
    return list(zip(ordered[starts].tolist(), np.split(order, starts[1:]), strict=False))
