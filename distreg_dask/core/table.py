"""Columns of one length, by name."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from distreg_dask.core.arrays import Array


class Table(dict[str, Array]):
    """Arrays that share their first axis. Text is held as str objects."""

    def take(self, rows: slice | Array) -> Table:
        """Some rows of every column."""
        return Table({name: column[rows] for name, column in self.items()})

    @classmethod
    def stack(cls, tables: Sequence[Table]) -> Table:
        """Tables end to end. A column that one lacks is blank there."""
        models = {name: column for table in tables for name, column in table.items()}
        heights = [len(next(iter(table.values()))) for table in tables]
        return cls(
            {
                name: np.concatenate(
                    [
                        table[name] if name in table else blank(model, height)
                        for table, height in zip(tables, heights, strict=True)
                    ]
                )
                for name, model in models.items()
            }
        )


def blank(like: Array, count: int) -> Array:
    """`count` missing values for a column: empty text, or NaN."""
    return np.full(count, "", object) if like.dtype == object else np.full(count, np.nan)


def positions(values: Array, among: Array) -> Array:
    """Where each value stands in `among`, or -1."""
    if among.dtype == object:
        places = {value: place for place, value in enumerate(among)}
        return np.fromiter((places.get(value, -1) for value in values), np.int64, len(values))
    if not len(among):
        return np.full(len(values), -1)
    order = np.argsort(among, kind="stable")
    found = order[np.searchsorted(among, values, sorter=order).clip(max=len(among) - 1)]
    return np.where(among[found] == values, found, -1)


def grouped(keys: Array) -> list[tuple[int, Array]]:
    """Each distinct integer key with the positions that hold it, both in order."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))
