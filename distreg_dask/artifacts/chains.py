"""Tables stored as a chain of segments, so that a version writes only the rows that changed.

The first segment is the *base*. Each later one is a *delta* on the tables that the segments before
it make up: it has the rows that are new, and *runs* that pick the table's rows, in order, from the
earlier rows followed by its own. A delta absorbs those before it that are not much larger, so a
chain stays short, and a row is copied only a few times on its way into the base.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from distreg_dask.artifacts import segments
from distreg_dask.artifacts.segments import Copies, Segment, column_bytes, equal_rows, same_type
from distreg_dask.core.arrays import Array, ranges, runs_of
from distreg_dask.core.table import Table, blank, constant, is_text, positions, quick_hashes, slices
from distreg_storage import Store

# Segments are always merged while the result has at most this many bytes.
SMALL_BYTES = 200_000
# Until a chain is this long, a change pays only for merges of a few times its own size.
_SHORT_CHAIN = 6
_RUNS = "_runs"  # The suffix of the table that has the runs of another.
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class Edit:
    """What a segment does to one table.

    Attributes
    ----------
    below : the table's number of rows before it
    runs : (k, 2) pairs of first row and count, among those rows followed by the segment's own
    """

    below: int
    runs: Array

    @property
    def height(self) -> int:
        """The table's number of rows after it."""
        return int(self.runs[:, 1].sum())

    def picks(self) -> Array:
        """Return the rows that the runs pick."""
        return ranges(self.runs[:, 0], self.runs[:, 1])


@dataclass(frozen=True, eq=False)
class StoredSegment:
    """One segment of a chain: where it is, about how large, and what it does to each table."""

    copies: Copies
    nbytes: int
    edits: dict[str, Edit]


@dataclass(frozen=True, eq=False)
class Chain:
    """Some stored segments, and the tables that they make up.

    The tables' arrays are read-only, since the next change is found by comparison with them.
    """

    stored: tuple[StoredSegment, ...] = ()
    tables: Mapping[str, Table] = field(default_factory=dict)

    @property
    def copies(self) -> list[list[str]]:
        """The two keys of each segment, the base first."""
        return [list(segment.copies) for segment in self.stored]

    @classmethod
    def read(cls, store: Store, copies: Sequence[Sequence[str]]) -> Chain:
        """Read the segments with these keys, and put their tables together."""
        stored = [Segment(store, tuple(keys)) for keys in copies]
        edits: list[dict[str, Edit]] = [{} for _ in stored]
        tables: dict[str, Table] = {}
        names = (name for each in stored for name in each.tables if not name.endswith(_RUNS))
        for name in dict.fromkeys(names):
            editing = [index for index, each in enumerate(stored) if name in each.tables]
            height = 0
            for index in editing:
                edit = edits[index][name] = Edit(height, _read_runs(stored[index], name))
                height = edit.height
            pairs = [(stored[index], edits[index][name]) for index in editing]
            tables[name] = Table()
            for column_name, column in _read_columns(name, pairs):
                tables[name][column_name] = _lean(column_name, column, tables)
        described = (
            StoredSegment(each.copies, each.about.get("bytes") or _bytes(tables), edited)
            for each, edited in zip(stored, edits, strict=True)
        )
        return cls(tuple(described), tables)

    def compare(self, tables: Mapping[str, Table]) -> dict[str, Array]:
        """Return, for each table that differs from this chain's, each row's place there or -1."""
        found = {name: _match(self.tables.get(name), table) for name, table in tables.items()}
        return {name: sources for name, sources in found.items() if sources is not None}

    def extend(
        self,
        store: Store,
        tables: Mapping[str, Table],
        changes: Mapping[str, Array],
        merge: bool = True,
    ) -> Chain:
        """Write one segment, and return the chain that has `tables`. `compare` gives `changes`."""
        if not changes:
            return self
        kept = self._segments_to_keep(tables, changes) if merge else len(self.stored)
        sources = dict(changes)
        for segment in reversed(self.stored[kept:]):
            for name, edit in segment.edits.items():
                sources[name] = _sources_below(sources.get(name), edit)

        rows, edits = {}, {}
        for name in (name for name in tables if name in sources):
            heights = [
                segment.edits[name].height
                for segment in self.stored[:kept]
                if name in segment.edits
            ]
            below, is_new = [0, *heights][-1], sources[name] < 0
            if is_new.all():
                rows[name], runs = tables[name], np.array([[below, len(is_new)]])
            else:
                rows[name] = tables[name].take(is_new)
                runs = runs_of(np.where(is_new, below - 1 + np.cumsum(is_new), sources[name]))
            rows[name + _RUNS], edits[name] = Table(runs=runs), Edit(below, runs)
        nbytes = _bytes(rows)
        written = StoredSegment(segments.write(store, rows, {"bytes": nbytes}), nbytes, edits)
        frozen = {name: _read_only(table) for name, table in tables.items()}
        return Chain((*self.stored[:kept], written), frozen)

    def _segments_to_keep(self, tables: Mapping[str, Table], changes: Mapping[str, Array]) -> int:
        """Return how many segments stay as they are, below the one that absorbs the others."""
        if not self.stored:
            return 0
        size = _bytes({name: tables[name].pick(sources < 0) for name, sources in changes.items()})
        if size + sum(segment.nbytes for segment in self.stored) > 2 * _bytes(tables) + SMALL_BYTES:
            return 0  # Most of what a reader would fetch is out of date.
        kept = len(self.stored)
        affordable = 4 * size if kept < _SHORT_CHAIN else np.inf
        while kept:
            top = self.stored[kept - 1].nbytes
            if size + top > SMALL_BYTES and (top > 2 * size or size + top > affordable):
                break
            size, kept = size + top, kept - 1
        return kept


def _read_runs(segment: Segment, table: str) -> Array:
    if table + _RUNS in segment.tables:
        return segment.column(table + _RUNS, "runs")
    return np.array([[0, _own_rows(segment, table)]])  # Format 1 has whole tables only.


def _own_rows(segment: Segment, table: str) -> int:
    """Count the rows that a segment holds of a table."""
    name, entry = list(segment.tables[table].items())[-1]
    return int(entry["shape"][0]) if "shape" in entry else len(segment.column(table, name))


def _read_columns(
    table: str, editing: Sequence[tuple[Segment, Edit]]
) -> Iterator[tuple[str, Array]]:
    """Yield a table's columns, one at a time, from the segments that edit it."""
    newest = editing[-1][0]
    if len(editing) == 1:
        yield from ((name, newest.column(table, name)) for name in newest.tables[table])
        return
    counts, picked = [_own_rows(segment, table) for segment, _ in editing], np.empty(0, np.int64)
    for index, (_, edit) in enumerate(editing):
        picked = np.concatenate([picked, sum(counts[:index]) + np.arange(counts[index])])
        picked = picked[edit.picks()]
    only_appended = np.array_equal(picked, np.arange(sum(counts)))
    for name in newest.tables[table]:
        last, pieces = newest.column(table, name), []
        for (segment, _), count in zip(editing[:-1], counts, strict=False):
            pieces.append(
                segment.column(table, name) if name in segment.tables[table] else last[:0]
            )
            if len(pieces[-1]) != count or not same_type(pieces[-1], last):
                pieces[-1] = _missing(name, last, count)
        column = np.concatenate([*pieces, last])
        del pieces
        yield name, column if only_appended else column[picked]


def _lean(name: str, column: Array, earlier: Mapping[str, Table]) -> Array:
    """Return a column as read-only, and without memory of its own if it needs none."""
    for table in () if is_text(column) else earlier.values():
        if name in table and segments.is_equal(table[name], column):
            return table[name]
    values = column[:1].copy() if segments.is_constant(column) else column
    return np.broadcast_to(values, column.shape)


def _read_only(table: Table) -> Table:
    return Table({name: np.broadcast_to(column, column.shape) for name, column in table.items()})


def _missing(name: str, like: Array, count: int) -> Array:
    """Return a column's values in rows that are older than it: blank if a user named it, else 0."""
    if ":" in name or is_text(like):
        return blank(like, count)
    return np.zeros((count, *like.shape[1:]), like.dtype)


def _match(old: Table | None, new: Table) -> Array | None:
    """Return, for each new row, an equal old row or -1. Returns None if the tables are equal."""
    if old is None or not all(name in new and same_type(old[name], new[name]) for name in old):
        return constant(-1, new.height) if new.height or old is not None or _is_named(new) else None
    grew = len(new) > len(old)
    old = Table({n: old[n] if n in old else _missing(n, c, old.height) for n, c in new.items()})
    common = slice(min(old.height, new.height))
    in_place = _equal(old.take(common), new.take(common))
    if old.height == new.height and not grew and in_place.all():
        return None
    sources = np.full(new.height, -1)
    sources[common] = np.where(in_place, np.arange(len(in_place)), -1)
    free = np.ones(old.height, bool)
    free[common] = ~in_place
    if free.any() and len(moved := np.flatnonzero(sources < 0)):
        candidates = np.flatnonzero(free)
        found = positions(_hash_rows(new, moved), _hash_rows(old, candidates))
        for part in slices(len(moved)):
            rows, twins = moved[part], candidates[found[part]]
            sources[rows] = np.where(_equal(old.take(twins), new.take(rows)), twins, -1)
    return sources


def _is_named(table: Table) -> bool:
    """Return whether a table has a column that a user named, which even an empty one must keep."""
    return any(":" in name for name in table)


def _equal(left: Table, right: Table) -> Array:
    equal = np.ones(left.height, bool)
    for name in left:
        equal &= equal_rows(left[name], right[name])
    return equal


def _hash_rows(table: Table, rows: Array) -> Array:
    """Hash some rows. The hashes only propose matches, and need not outlive this process."""
    hashes = np.zeros(len(rows), np.uint64)
    for column in table.values():
        if is_text(column):
            lanes = quick_hashes(column[rows])[:, None]
        else:
            lanes = column[rows].reshape(len(rows), -1)
        for lane in segments.bits_of(lanes).T:
            hashes = (hashes ^ lane) * _MIXER
            hashes ^= hashes >> np.uint64(32)
    return hashes


def _sources_below(sources: Array | None, edit: Edit) -> Array:
    """Turn rows' places in a table after an edit (None: in order) into their places before it."""
    places = np.append(edit.picks(), -1)
    places[places >= edit.below] = -1
    return places[:-1] if sources is None else places[sources]


def _bytes(tables: Mapping[str, Table]) -> int:
    return sum(column_bytes(column) for table in tables.values() for column in table.values())
