"""A minimal table of named NumPy columns, and functions to look up and group rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from distreg_dask.core.arrays import Array

# Text with no Python object for each cell. One of up to 15 bytes takes 16, and not about 70.
TEXT = np.dtype(object)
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

    @classmethod
    def stack(cls, tables: Sequence[Table]) -> Table:
        """Concatenate the rows of `tables`. A column that one lacks gets missing values there."""
        examples = {name: column for table in tables for name, column in table.items()}
        return cls(
            {
                name: np.concatenate(
                    [
                        table[name] if name in table else blank(example, Table(table).height)
                        for table in tables
                    ]
                )
                for name, example in examples.items()
            }
        )


def is_text(column: Array) -> bool:
    """Return whether a column holds text."""
    return column.dtype.kind in "OT"


def slices(count: int, size: int = _SLICE_ROWS) -> Iterator[slice]:
    """Cut `count` rows into slices, for work whose temporary arrays or objects must stay small."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def blank(like: Array, count: int) -> Array:
    """Return `count` missing values for a column like `like`: empty text, or NaN."""
    return np.full(count, "", like.dtype) if is_text(like) else np.full(count, np.nan)


def positions(values: Array, among: Array) -> Array:
    """Return the index of each of the `values` in `among`, or -1 where it is absent."""
    if among.dtype == object:
        indices = {value: index for index, value in enumerate(among)}
        return np.fromiter((indices.get(value, -1) for value in values), np.int64, len(values))
    if not len(among):
        return np.full(len(values), -1)
    order = np.argsort(among, kind="stable")
    found = order[np.searchsorted(among, values, sorter=order).clip(max=len(among) - 1)]
    return np.where(among[found] == values, found, -1)


def grouped(keys: Array) -> list[tuple[int, Array]]:
    """Return each distinct integer key with the indices that hold it, both in increasing order."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))
