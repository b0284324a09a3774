"""The form that every format is read into: a table that streams batches of Arrow columns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError, listing
from distreg_dask.readers import limits
from distreg_dask.readers.column_lookup import ColumnLookup, normalize_text

Column: TypeAlias = Any  # A pyarrow.Array.

_WITHOUT_VIEWS = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}


class EmptyPart(InputError):
    """A source with no rows that is not itself a bag. Among other sources it does no harm."""


class NativeNumber(str):
    """The text of a value that its format stores as a number, so that "." is its decimal mark."""


@dataclass(frozen=True)
class RowBatch:
    """Some consecutive rows of a table.

    Attributes
    ----------
    columns : the Arrow arrays, by column name
    rows : the number of each row as the user would see it, for messages
    native_numbers : the names of the text columns that hold at least one `NativeNumber`
    filtered : how many more rows it had before ``--where`` left them out
    """

    columns: Mapping[str, Column]
    rows: Sequence[int] | Array
    native_numbers: frozenset[str] = frozenset()
    filtered: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    def head(self, count: int, *names: str) -> RowBatch:
        """Return the first `count` rows, of only the columns with some `names` if any are given."""
        columns = {name: self.columns[name][:count] for name in names or self.columns}
        return RowBatch(columns, self.rows[:count], self.native_numbers)

    def where(self, mask: Array) -> RowBatch:
        """Return the rows at which `mask` is true."""
        columns = {name: _filter(column, mask) for name, column in self.columns.items()}
        return RowBatch(columns, np.asarray(self.rows)[mask], self.native_numbers)


class Portion(Protocol):
    """Some consecutive rows of a source, which a task can open on their own. It is picklable."""

    @property
    def rows(self) -> int:
        """About how many rows it has."""

    @property
    def has_whole_bags(self) -> bool:
        """Whether the format promises that no other portion has rows of its bags."""


@dataclass(frozen=True)
class SourceTable:
    """An open source, whose rows can be read in batches.

    Attributes
    ----------
    display_name : the name to use in messages
    columns : the names of its columns
    read : yields batches that hold at least the named columns, from the first row on every call
    bag, weight, targets, covariates : the columns to which the format itself gives these roles
    non_features : the columns that become features only if --features gives their full names
    unnamed : the columns that are known only by their position
    self_describing : whether the format itself says if there are weights, so that a table without
        them has equal weights even in a weighted study
    is_one_bag : whether the format holds a single bag, unless it has a column of ids
    has_generated_ids : whether the bags' ids are only their positions or their arrays' names
    decimal : the decimal mark to assume if no cell shows it, or None to ask the user
    notes : warnings for the user, to which reading may add
    split : cuts the table, in order, into portions of at most about so many rows, if its format
        can read one without the others
    row_names : reads the names of the rows from one place up to another, if the format has names
    empty_rows : if the schema numbers rows, reading adds the `RowBatch.rows` of those that it
        passes over because all their cells are empty. Other programs count them
    lists : the columns that may hold lists of single values
    vectors : for each of those that is read as a vector, the columns that stand in its place
    """

    display_name: str
    columns: tuple[str, ...]
    read: Callable[[Sequence[str]], Iterator[RowBatch]]
    bag: str | None = None
    weight: str | None = None
    targets: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()
    non_features: tuple[str, ...] = ()
    unnamed: tuple[str, ...] = ()
    self_describing: bool = False
    is_one_bag: bool = False
    has_generated_ids: bool = False
    decimal: str | None = "."
    notes: list[str] = field(default_factory=list)
    split: Callable[[int], Sequence[Portion]] | None = None
    row_names: Callable[[int, int], Column] | None = None
    empty_rows: list[int] = field(default_factory=list)
    lists: tuple[str, ...] = ()
    vectors: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        limits.check_columns(self.display_name, len(self.columns))
        refuse_repeated(self.display_name, self.columns)

    @cached_property
    def lookup(self) -> ColumnLookup:
        """The table's columns, to be searched by name or pattern."""
        if self.vectors:
            return _VectorLookup(self.columns, self.display_name, self.vectors)
        return ColumnLookup(self.columns, self.display_name)

    def locate(self, batch: RowBatch, row: int, column: str) -> str:
        """Describe a cell by its file, row and column, for the start of a message."""
        return f"{self.display_name}, row {batch.rows[row]}, column {column!r}"


class _VectorLookup(ColumnLookup):
    """A lookup in which a pattern that matches a vector's name matches all its columns."""

    def __init__(
        self, names: Iterable[str], display_name: str, vectors: Mapping[str, Sequence[str]]
    ) -> None:
        super().__init__(names, display_name)
        self._vectors, self._whole = vectors, ColumnLookup(vectors, display_name)

    def matching(self, *patterns: str) -> list[str]:
        vectors = (self._vectors[name] for name in self._whole.matching(*patterns))
        return super().matching(*patterns, *(name for vector in vectors for name in vector))


def feature_lookup(features: Sequence[str]) -> ColumnLookup:
    """Return a lookup of a study's features, in which ``emb`` matches ``emb_1``, ``emb_2``…"""
    vectors: dict[str, list[str]] = {}
    for feature in features:
        name, _, place = feature.rpartition("_")
        if name and place.isdecimal():
            vectors.setdefault(name, []).append(feature)
    return _VectorLookup(features, "the study", vectors)


def refuse_repeated(display_name: str, names: Iterable[str]) -> None:
    """Raise `InputError` if two of a table's columns have one name."""
    if repeated := [name for name, uses in Counter(names).items() if uses > 1]:
        raise InputError(
            f"{display_name} has more than one column named {listing(repeated)}. Rename them."
        )


def _filter(column: Column, mask: Array) -> Column:
    """Keep some values of any column. Arrow cannot filter views or runs, even nested ones."""
    try:
        return column.filter(mask)
    except pa.ArrowNotImplementedError:
        if plain := _WITHOUT_VIEWS.get(str(column.type)):
            return column.cast(plain).filter(mask)
        runs = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
        return pa.concat_arrays([column[start:stop] for start, stop in runs or [[0, 0]]])


def column_names(header: Iterable[object]) -> tuple[str, ...]:
    """Normalize a header's cells into names. An empty cell is named after its position."""
    names = (" ".join(normalize_text(str(cell)).split()) for cell in header)
    return tuple(name or f"Unnamed: {position}" for position, name in enumerate(names))


def distinct_names(names: Iterable[object]) -> tuple[str, ...]:
    """Do as `column_names` does, and give a repeated name the first free suffix: "-1", "-2"…

    That is how anndata makes the names of genes unique.
    """
    given, distinct = column_names(names), dict[str, None]()
    taken, suffixes = set(given), {name: count(1) for name in given}
    for name in given:
        spelling = name
        while name in distinct and spelling in taken:
            spelling = f"{name}-{next(suffixes[name])}"
        taken.add(spelling)
        distinct[spelling] = None
    return tuple(distinct)


def index_columns(names: Iterable[str]) -> tuple[str, ...]:
    """Return the columns that have no name, which is how pandas and R save a row index."""
    return tuple(
        name for name in names if name.startswith(("Unnamed: ", "__index_level_", "__null"))
    )
