"""What a scan finds in a source or in a portion of it, and how the portions' findings add up.

A *fragment* is the rows of one bag that one scan read. A part is all its fragments, in order.
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import is_given
from distreg_dask.core.table import TEXT, blank, constant, slices
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.readers.grouping.digests import MinHash, add_by_code, hash_strings
from distreg_dask.readers.grouping.parts import CompensatedSums, Parts, latest
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.schema.input_warnings import id_warnings
from distreg_dask.readers.table import Column

_TOTALS = re.compile(r"(grand )?totals?:?|sum:?|average:?", re.IGNORECASE)


class ScansDisagree(InputError):
    """Scans that ran apart do not add up to one scan of the whole source, which must decide.

    `repeated` are the ids that several portions have, where each was to have whole bags.
    """

    def __init__(self, repeated: Sequence[str] = ()) -> None:
        super().__init__()
        self.repeated = repeated


@dataclass
class RowCounts:
    """The rows that a scan read, and what it did about their missing values.

    Attributes
    ----------
    read, dropped : the numbers of rows
    filtered : the number of further rows, which ``--where`` left out
    empty : the number of the table's `empty_rows`
    last : the number of the last row that was kept, as the user would see it
    thinned : the bags that had a row dropped
    imputed : the number of imputed values in each column
    """

    read: int = 0
    dropped: int = 0
    filtered: int = 0
    empty: int = 0
    last: int = 0
    thinned: set[str] = field(default_factory=set)
    imputed: Counter[str] = field(default_factory=Counter)

    @property
    def total(self) -> int:
        """The number of rows that the input has."""
        return self.read + self.filtered + self.empty

    def __iadd__(self, later: RowCounts) -> RowCounts:
        self.read, self.dropped = self.read + later.read, self.dropped + later.dropped
        self.filtered, self.empty = self.filtered + later.filtered, self.empty + later.empty
        self.last = later.last or self.last
        self.thinned |= later.thinned
        self.imputed += later.imputed
        return self


@dataclass(frozen=True, eq=False)
class ScanSummary:
    """The k fragments that a scan found, in order of first appearance, and all else that it saw.

    Attributes
    ----------
    ids : (k,) Arrow strings, which need no Python object each
    sizes, digests : as in `Parts`
    masses : (k, 2) compensated sums of the weights, or None if there are no weights
    fields : each field that has a kind. It is (k,) values as in `Parts` or, if it is averaged, the
        (k, 4) compensated sums of its weighted values and of their weights
    dtype : the precision of the points
    kinds : the kinds of the fields, as they were given or as the scan found them
    undecided : the fields whose kind was unknown at some rows that would read otherwise as text
    field_names : the fields that the table has a column for
    levels : the categories that the scan added to each column's vocabulary
    conventions : the decimal marks and units that it took the columns to have
    has_generated_ids, has_row_names : as in `SourceTable`
    is_one_bag : whether the table has no ids, and is a bag named after its file or folder
    unknown_columns : the columns that the schema has no role for
    """

    ids: Column
    sizes: Array
    digests: Array
    masses: Array | None
    fields: Mapping[str, Array]
    dtype: np.dtype[np.generic]
    sketch: MinHash
    counts: RowCounts
    kinds: Mapping[str, str]
    undecided: frozenset[str] = frozenset()
    field_names: tuple[str, ...] = ()
    levels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    conventions: Mapping[tuple[str, str], str | None] = field(default_factory=dict)
    has_generated_ids: bool = False
    is_one_bag: bool = False
    unknown_columns: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    has_row_names: bool = False

    def __len__(self) -> int:
        return len(self.sizes)

    def fingerprint(self) -> str:
        """Hash the ids and the rows of the fragments, in their order."""
        columns = np.hstack([hash_strings(self.ids), self.digests])
        return hashlib.blake2b(columns.tobytes(), digest_size=16).hexdigest()

    def parts(self, source: int = 0) -> Parts:
        """Return the fragments as the parts of the source with this index."""
        with np.errstate(invalid="ignore"):
            fields = {
                name: sums if sums.ndim == 1 else sums[:, :2].sum(axis=1) / sums[:, 2:].sum(axis=1)
                for name, sums in self.fields.items()
            }
        ids = np.empty(len(self), TEXT)
        for rows in slices(len(self)):
            ids[rows] = self.ids[rows].to_numpy(zero_copy_only=False)
        return Parts(
            ids,
            constant(source, len(self)),
            self.sizes,
            self.sizes.astype(float) if self.masses is None else self.masses.sum(axis=1),
            self.digests,
            fields,
        )

    def check(self, display_name: str) -> list[str]:
        """Raise `InputError` for a fault of the source as a whole, and return its warnings."""
        counts, notes = self.counts, list(self.notes)
        if counts.filtered and not counts.read:
            return notes
        if not counts.read:
            raise InputError(f"{display_name} has no rows. Give a row per point.")
        if not len(self):
            raise InputError(f"{display_name} has a missing value in every row. Fill them in.")
        last = self.ids[-1].as_py()
        if len(self) > 1 and self.sizes[-1] == 1 and _TOTALS.fullmatch(last):
            raise InputError(
                f"{display_name}, row {counts.last}: {last!r} looks like a row of totals. Remove "
                "it, or rename it if it is a bag."
            )
        if counts.dropped:
            notes.append(
                f"{display_name}: dropped {counted(counts.dropped, 'row')} with missing values."
            )
            thinned = pa.array(sorted(counts.thinned), self.ids.type)
            if emptied := thinned.filter(pc.invert(pc.is_in(thinned, self.ids))).to_pylist():
                notes.append(
                    f"{display_name}: no row is left of {counted(len(emptied), 'bag')}: "
                    f"{listing(emptied)}."
                )
        if counts.imputed:
            notes.append(
                f"{display_name}: the column's mean is used for "
                f"{counted(counts.imputed.total(), 'missing value')} of {listing(counts.imputed)}."
            )
        suspects = self.ids.filter(pc.match_substring(self.ids, "E+")).to_pylist()
        return [*notes, *id_warnings(display_name, suspects)]


@dataclass(frozen=True, eq=False)
class Fragments:
    """The `sizes` of a source's fragments, and the parts that own them, unless each is a part.

    `scans` has a row for each scan, with its number of fragments and the rows that came before it.
    """

    sizes: Array
    scans: Array
    owners: Array | None = None


def join_scans(
    scans: list[ScanSummary], schema: Schema, has_whole_bags: bool
) -> tuple[ScanSummary, Fragments]:
    """Add up the scans of a source's portions, given the `schema` that earlier sources have fixed.

    Raises `ScansDisagree` unless one scan of the source would have found the same. It empties the
    list, so that each column's pieces are freed as soon as they are joined.
    """
    kinds, conventions = dict(schema.kinds), dict[tuple[str, str], str | None]()
    counts, starts = RowCounts(), []
    for scan in scans:
        starts.append((len(scan), counts.total))
        if (
            any(kinds.get(name) == "text" for name in scan.undecided)
            or any(kinds.setdefault(name, kind) != kind for name, kind in scan.kinds.items())
            or any(conventions.setdefault(key, own) != own for key, own in scan.conventions.items())
        ):
            raise ScansDisagree
        counts += scan.counts
    first = scans[0]
    field_pieces = {
        name: _field_pieces(scans, name, kinds[name]) for name in first.field_names if name in kinds
    }
    summary = replace(
        first,
        ids=pa.concat_arrays([scan.ids for scan in scans]),
        dtype=np.result_type(*{scan.dtype for scan in scans}),
        sketch=reduce(add, (scan.sketch for scan in scans)),
        counts=counts,
        kinds=kinds,
        levels={name: [t for scan in scans for t in scan.levels[name]] for name in first.levels},
        notes=tuple(dict.fromkeys(note for scan in scans for note in scan.notes)),
    )
    may_repeat = len(scans) > 1 and _may_repeat([scan.ids for scan in scans])
    sizes, digests = np.concatenate([scan.sizes for scan in scans]), [s.digests for s in scans]
    masses = [scan.masses for scan in scans if scan.masses is not None]
    scans.clear()
    ids, owners = summary.ids, None
    if may_repeat and len((encoded := ids.dictionary_encode()).dictionary) < len(ids):
        ids, owners = encoded.dictionary, encoded.indices.to_numpy().copy()
        if has_whole_bags:
            raise ScansDisagree(ids.filter(np.bincount(owners) > 1).to_pylist())

    def joined(pieces: list[Array], is_time: bool = False) -> Array:
        column = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        pieces.clear()
        if owners is None:
            return column
        return latest(column, owners, len(ids)) if is_time else _by_part(column, owners, len(ids))

    summary = replace(
        summary,
        ids=ids,
        sizes=joined([sizes]),
        digests=joined(digests),
        masses=joined(masses) if masses else None,
        fields={name: joined(each, name == schema.time) for name, each in field_pieces.items()},
    )
    return summary, Fragments(sizes, np.array(starts), owners)


def _may_repeat(ids: Sequence[Column]) -> bool:
    """Return False if all the ids differ. Sorting hashes takes less memory than a dictionary."""
    hashes = np.concatenate([hash_strings(some)[:, 0].copy() for some in ids])
    hashes.sort()
    return bool((hashes[1:] == hashes[:-1]).any())


def _field_pieces(scans: Sequence[ScanSummary], name: str, kind: str) -> list[Array]:
    """Return each scan's column of a field, which is blank where it met no value."""
    found = (scan.fields[name] for scan in scans if name in scan.fields)
    like = next(found, np.empty(0, object if kind == "text" else float))
    return [s.fields[name] if name in s.fields else _no_values(like, len(s)) for s in scans]


def _no_values(like: Array, count: int) -> Array:
    return blank(like, count) if like.ndim == 1 else np.zeros((count, like.shape[1]))


def _by_part(column: Array, owners: Array, count: int) -> Array:
    """Reduce a column of `ScanSummary` from fragments to the `count` parts that own them."""
    if column.dtype == np.int64:
        return np.bincount(owners, column, count).astype(np.int64)
    if column.dtype == np.uint64:
        digests = np.zeros((count, 3), np.uint64)
        add_by_code(owners, column, digests)
        return digests
    if column.ndim == 2:
        totals = [CompensatedSums() for _ in range(column.shape[1] // 2)]
        for position, terms in enumerate(column.T):
            totals[position // 2].add(owners, terms, count)
        return np.hstack([total.result(count) for total in totals])
    given = is_given(column)
    column, owners, values = column[given], owners[given], blank(column, count)
    values[owners[::-1]] = column[::-1]
    if (values[owners] != column).any():
        raise ScansDisagree
    return values
