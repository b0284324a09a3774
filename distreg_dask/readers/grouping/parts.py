"""Summaries of parts. A part is the rows of one bag that came from one source."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled, compiled_strictly
from distreg_dask.core.table import TEXT, slices
from distreg_dask.readers.grouping.codes import grow
from distreg_dask.readers.grouping.digests import add_by_code, combine_hashes, hash_rows, hash_texts


@dataclass(frozen=True)
class Parts:
    """The summaries of k parts, in order of first appearance.

    A part is the rows of one bag that came from one source.

    Attributes
    ----------
    ids : (k,) array of str
        The bag of each part.
    source : (k,) array of int
        An index into `Intake.sources`.
    sizes : (k,) array of int64
        The number of rows.
    masses : (k,) array of float64
        The total weight.
    digests : (k, 3) array of uint64
        The digests of a bag's parts add up to the digest of the bag.
    fields : mapping of str to (k,) array
        Each target and covariate. Numbers are float64, with NaN where there is no value. Text is
        str objects, with "" where there is none.

    Examples
    --------
    >>> from distreg_dask.readers import ReadOptions, expand, gather
    >>> first, second = {"bag": ["a", "a"], "x": [1, 2]}, {"bag": ["a"], "x": [3]}
    >>> with gather(expand([first, second]), ReadOptions()) as intake:
    ...     intake.parts.ids.tolist(), intake.parts.sizes.tolist()
    (['a', 'a'], [2, 1])
    """

    ids: Array
    source: Array
    sizes: Array
    masses: Array
    digests: Array
    fields: Mapping[str, Array]

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: Array) -> Parts:
        """Return some of the parts."""
        columns = (self.ids, self.source, self.sizes, self.masses, self.digests)
        ids, source, sizes, masses, digests = (column[rows] for column in columns)
        fields = {name: values[rows] for name, values in self.fields.items()}
        return Parts(ids, source, sizes, masses, digests, fields)

    @classmethod
    def concatenate(cls, groups: Sequence[Parts], kinds: Mapping[str, str | None]) -> Parts:
        """Join the parts of several sources. `kinds` names the fields, which a source may lack."""

        def join(arrays: list[Array], dtype: DTypeLike, *shape: int) -> Array:
            if len(arrays) == 1:
                return arrays[0]
            return np.concatenate([np.empty((0, *shape), dtype), *arrays])

        def join_field(name: str) -> Array:
            blank, dtype = ("", object) if kinds[name] == "text" else (np.nan, float)
            columns = [
                group.fields[name] if name in group.fields else np.full(len(group), blank, dtype)
                for group in groups
            ]
            return join(columns, dtype)

        return cls(
            join([group.ids for group in groups], TEXT),
            join([group.source for group in groups], np.int64),
            join([group.sizes for group in groups], np.int64),
            join([group.masses for group in groups], np.float64),
            join([group.digests for group in groups], np.uint64, 3),
            {name: join_field(name) for name in kinds},
        )

    def digest(self) -> str:
        """Return a hash of the ids, rows and fields of these parts, whatever their order."""
        totals = np.zeros(3, "<u8")
        for rows in slices(len(self)):
            hashes = hash_texts(self.ids[rows])[:, 0].copy()
            for name, column in sorted(self.fields.items()):
                values = column[rows]
                is_text = values.dtype == object
                cells = hash_texts(values) if is_text else hash_rows(values[:, None], None, [], [])
                hashes = combine_hashes(hashes, np.repeat(hash_texts([name])[:, 0], len(values)))
                hashes = combine_hashes(hashes, cells[:, 0].copy())
            totals += np.array(
                [combine_hashes(hashes, c.copy()).sum() for c in self.digests[rows].T]
            )
        return hashlib.blake2b(totals.tobytes(), digest_size=16).hexdigest()


class CompensatedSums:
    """Running sums by code. Rounding errors are carried, to remove the effect of row order."""

    def __init__(self) -> None:
        self._sums = np.zeros((0, 2))

    def add(self, codes: Array, terms: Array, count: int) -> None:
        """Add each term to its code's sum. The codes are below `count`."""
        self._sums = grow(self._sums, count)
        _add_compensated(codes, np.require(terms, np.float64, ["C", "W"]), self._sums)

    def result(self, count: int) -> Array:
        """Return the (count, 2) sums, each as a rounded value and what remains to be added."""
        return grow(self._sums, count)[:count]


class MeanField:
    """The weighted mean of a field over the rows of each part that have a value."""

    def __init__(self) -> None:
        self._sums, self._masses = CompensatedSums(), CompensatedSums()

    def add(self, codes: Array, values: Array, weights: Array | None, count: int) -> int | None:
        """Add rows. Return None, since no value can conflict with a mean."""
        present = ~np.isnan(values)
        masses = present * (1.0 if weights is None else weights)
        self._sums.add(codes, np.where(present, values, 0) * masses, count)
        self._masses.add(codes, masses, count)
        return None

    def result(self, count: int) -> Array:
        """Return the (count, 4) compensated sums of the weighted values and of their weights."""
        return np.hstack([self._sums.result(count), self._masses.result(count)])


class ConstantField:
    """The value of a field that must be the same in all the rows of a part that have one."""

    def __init__(self) -> None:
        self._values = np.empty(0)

    def add(self, codes: Array, values: Array, weights: Array | None, count: int) -> int | None:
        """Add rows, and return the index of the first that disagrees with its part, or None."""
        self._values = grow(self._values, count, np.nan)
        row = _first_conflict(codes, np.require(values, np.float64, ["C", "W"]), self._values)
        return None if row < 0 else row

    def result(self, count: int) -> Array:
        """Return the (count,) values, with NaN where there is none."""
        return grow(self._values, count, np.nan)[:count]


class LatestField:
    """The latest of the times in the rows of each part."""

    def __init__(self) -> None:
        self._values = np.empty(0)

    def add(self, codes: Array, values: Array, weights: Array | None, count: int) -> int | None:
        """Add rows. Return None, since no time can conflict with another."""
        self._values = grow(self._values, count, np.nan)
        np.fmax.at(self._values, codes, values)
        return None

    def result(self, count: int) -> Array:
        """Return the (count,) times, with NaN where there is none."""
        return grow(self._values, count, np.nan)[:count]


class PartAccumulator:
    """Accumulates the sizes, masses and digests of one source's parts, a batch at a time."""

    def __init__(self) -> None:
        self.sizes = np.zeros(0, np.int64)
        self.digests = np.zeros((0, 3), np.uint64)
        self.masses = CompensatedSums()

    def add(self, codes: Array, hashes: Array, weights: Array | None, count: int) -> None:
        """Add rows, given each one's part code (below `count`), hashes and weight."""
        self.sizes, self.digests = grow(self.sizes, count), grow(self.digests, count)
        np.add.at(self.sizes, codes, 1)
        add_by_code(codes, hashes, self.digests)
        if weights is not None:
            self.masses.add(codes, weights, count)


def latest(times: Array, owners: Array, count: int) -> Array:
    """Return the latest of the `times` of each of `count` owners, or NaN if it has none."""
    field = LatestField()
    field.add(owners, times, None, count)
    return field.result(count)


@compiled_strictly
def _add_compensated(codes: Array, terms: Array, sums: Array) -> None:
    """Add by Knuth's two-sum. The fast math of `compiled` would cancel the error term."""
    for row in range(len(codes)):
        before, term = sums[codes[row], 0], terms[row]
        after = before + term
        kept = after - before
        sums[codes[row], 0] = after
        sums[codes[row], 1] += (before - (after - kept)) + (term - kept)


@compiled
def _first_conflict(codes: Array, values: Array, known: Array) -> int:
    for row in range(len(codes)):
        if np.isnan(known[codes[row]]):
            known[codes[row]] = values[row]
        elif values[row] != known[codes[row]] and not np.isnan(values[row]):
            return row
    return -1
