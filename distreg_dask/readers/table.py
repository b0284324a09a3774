"""The one shape that every format is read into: a long table, in batches of Arrow columns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError, listing
from distreg_dask.readers import limits
from distreg_dask.readers.names import Names, tidy

Column: TypeAlias = Any  # A pyarrow.Array.


class StoredFraction(str):
    """The text of a number that its format stores as one: its point is surely a decimal mark."""


@dataclass(frozen=True)
class Batch:
    """Some rows of a table.

    Attributes
    ----------
    columns : Arrow arrays, by name
    rows : the number under which the user would find each row
    stored : the text columns that were made from at least one `StoredFraction`
    """

    columns: Mapping[str, Column]
    rows: Sequence[int] | Array
    stored: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.rows)

    def head(self, count: int) -> Batch:
        """The first rows."""
        columns = {name: column[:count] for name, column in self.columns.items()}
        return Batch(columns, self.rows[:count], self.stored)

    def where(self, mask: Array) -> Batch:
        """The rows at which `mask` is true."""
        columns = {name: column.filter(mask) for name, column in self.columns.items()}
        return Batch(columns, np.asarray(self.rows)[mask], self.stored)


@dataclass(frozen=True)
class SourceTable:
    """An open source.

    Attributes
    ----------
    label : what messages call it
    columns : the names of its columns
    read : streams at least the named columns, from the start each time that it is called
    bag, weight, targets, covariates : the roles that the format itself gives to columns
    aside : columns that are features only if --features names them outright
    unnamed : the columns that are known only by their position
    self_describing : whether the format says if there are weights, so that none means equal ones
    one_bag : whether the format holds a single bag, unless a column says otherwise
    numbered : whether the bags have no ids but their positions or the names of their arrays
    decimal : the decimal mark to assume where nothing shows it, or None to ask
    notes : warnings, which may grow as it is read
    """

    label: str
    columns: tuple[str, ...]
    read: Callable[[Sequence[str]], Iterator[Batch]]
    bag: str | None = None
    weight: str | None = None
    targets: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()
    aside: tuple[str, ...] = ()
    unnamed: tuple[str, ...] = ()
    self_describing: bool = False
    one_bag: bool = False
    numbered: bool = False
    decimal: str | None = "."
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        limits.check_columns(self.label, len(self.columns))
        repeated = [name for name, count in Counter(self.columns).items() if count > 1]
        if repeated:
            raise InputError(
                f"{self.label} has more than one column named {listing(repeated)}. Rename them."
            )

    @cached_property
    def names(self) -> Names:
        """Its columns, to be searched by name or pattern."""
        return Names(self.columns, self.label)

    def place(self, batch: Batch, row: int, column: str) -> str:
        """Where a cell is, for the start of a message."""
        return f"{self.label}, row {batch.rows[row]}, column {column!r}"


def column_names(header: Iterable[object]) -> tuple[str, ...]:
    """Tidy names for a header's cells. An empty one is named after its position."""
    names = (" ".join(tidy(str(cell)).split()) for cell in header)
    return tuple(name or f"Unnamed: {position}" for position, name in enumerate(names))


def index_columns(names: Iterable[str]) -> tuple[str, ...]:
    """The columns with no name of their own, which is how pandas and R save row labels."""
    return tuple(
        name for name in names if name.startswith(("Unnamed: ", "__index_level_", "__null"))
    )
