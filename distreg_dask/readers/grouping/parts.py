"""What is known of each part: the rows of one bag that came from one source."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled, compiled_strictly
from distreg_dask.readers.grouping.codes import grown
from distreg_dask.readers.grouping.digests import add_by_code, hash_rows, hash_texts, mixed


@dataclass(frozen=True)
class Parts:
    """k parts, in order of first appearance.

    Attributes
    ----------
    ids : (k,) str objects, the bag of each part
    source : (k,) int, an index into `Intake.sources`
    sizes : (k,) int64, the number of rows
    masses : (k,) float64, the total weight
    digests : (k, 3) uint64, which add up over the parts of a bag
    fields : each target and covariate: (k,) float64 with NaN, or str objects with "", for absent
    """

    ids: Array
    source: Array
    sizes: Array
    masses: Array
    digests: Array
    fields: Mapping[str, Array]

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def concatenate(cls, groups: Sequence[Parts], kinds: Mapping[str, str | None]) -> Parts:
        """Join the parts of several sources. `kinds` names the fields, which a source may lack."""

        def joined(arrays: list[Array], dtype: type, *shape: int) -> Array:
            return np.concatenate([np.empty((0, *shape), dtype), *arrays])

        def field(name: str) -> Array:
            blank, dtype = ("", object) if kinds[name] == "text" else (np.nan, float)
            columns = [
                group.fields.get(name, np.full(len(group), blank, dtype)) for group in groups
            ]
            return joined(columns, dtype)

        return cls(
            joined([group.ids for group in groups], object),
            joined([group.source for group in groups], np.int64),
            joined([group.sizes for group in groups], np.int64),
            joined([group.masses for group in groups], np.float64),
            joined([group.digests for group in groups], np.uint64, 3),
            {name: field(name) for name in kinds},
        )

    def digest(self) -> str:
        """A digest of everything in these parts, whatever their order."""
        hashes = hash_texts(self.ids)[:, 0].copy()
        for name, values in sorted(self.fields.items()):
            hashes = mixed(hashes, np.repeat(hash_texts([name])[:, 0], len(self)))
            if values.dtype == object:
                hashes = mixed(hashes, hash_texts(values)[:, 0].copy())
            else:
                hashes = mixed(hashes, hash_rows(values[:, None], None, [], [])[:, 0].copy())
        totals = np.array([mixed(hashes, lane.copy()).sum() for lane in self.digests.T], "<u8")
        return hashlib.blake2b(totals.tobytes(), digest_size=16).hexdigest()


class Totals:
    """Running sums by code. Rounding errors are carried, so the order of the terms is lost."""

    def __init__(self) -> None:
        self._sums = np.zeros((0, 2))

    def add(self, codes: Array, terms: Array, count: int) -> None:
        """Add each term to its code's sum. The codes are below `count`."""
        self._sums = grown(self._sums, count)
        _add_exactly(codes, np.require(terms, np.float64, ["C", "W"]), self._sums)

    def result(self, count: int) -> Array:
        """The (count,) sums."""
        sums: Array = grown(self._sums, count)[:count].sum(axis=1)
        return sums


class Mean:
    """The weighted mean of a field over the rows of each part that have a value."""

    def __init__(self) -> None:
        self._sums, self._masses = Totals(), Totals()

    def add(self, codes: Array, values: Array, weights: Array | None, count: int) -> int | None:
        """Take in rows. None of them can be in conflict."""
        present = ~np.isnan(values)
        masses = present * (1.0 if weights is None else weights)
        self._sums.add(codes, np.where(present, values, 0) * masses, count)
        self._masses.add(codes, masses, count)
        return None

    def result(self, count: int) -> Array:
        """The (count,) means, NaN where there is no weight."""
        with np.errstate(invalid="ignore"):
            means: Array = self._sums.result(count) / self._masses.result(count)
        return means


class Constant:
    """The one value of a field among the rows of each part that have a value."""

    def __init__(self) -> None:
        self._values = np.empty(0)

    def add(self, codes: Array, values: Array, weights: Array | None, count: int) -> int | None:
        """Take in rows, and return the first that disagrees with an earlier one, if any does."""
        self._values = grown(self._values, count, np.nan)
        row = _first_conflict(codes, np.require(values, np.float64, ["C", "W"]), self._values)
        return None if row < 0 else row

    def result(self, count: int) -> Array:
        """The (count,) values, NaN where there is none."""
        return grown(self._values, count, np.nan)[:count]


class Tally:
    """The sizes, masses and digests of one source's parts, as its rows go by."""

    def __init__(self) -> None:
        self.sizes = np.zeros(0, np.int64)
        self.digests = np.zeros((0, 3), np.uint64)
        self.masses = Totals()

    def add(self, codes: Array, hashes: Array, weights: Array | None, count: int) -> None:
        """Take in rows whose codes are below `count`."""
        self.sizes, self.digests = grown(self.sizes, count), grown(self.digests, count)
        np.add.at(self.sizes, codes, 1)
        add_by_code(codes, hashes, self.digests)
        if weights is not None:
            self.masses.add(codes, weights, count)


@compiled_strictly
def _add_exactly(codes: Array, terms: Array, sums: Array) -> None:
    """Knuth's two-sum. `compiled` would let the compiler cancel the error term."""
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
