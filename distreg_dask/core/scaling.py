"""Encoding the user's columns as points in R^d: numbers are z-scored, and text is one-hot."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from distreg_dask.core.arrays import Array, batches
from distreg_dask.core.bags import BagArray, Categorical
from distreg_dask.core.jit import compiled
from distreg_dask.core.table import name_positions
from distreg_dask.core.tails import TailTransform

_BATCH_NUMBERS = 1 << 20
# Each batch has a cost for every column, such as that of laying out a view's directions. If wider
# points came in ever smaller batches, that would grow as the square of the columns.
_FEWEST_BATCH_POINTS = 256


@dataclass(frozen=True, eq=False)
class Moments:
    """The means, variances and category frequencies of some bags, each bag weighing the same.

    The sum of two `Moments` is that of both sets of bags, so they can be computed in parts.

    Attributes
    ----------
    mass, mean, variance : (d,) arrays
        One entry per numeric column. `mass` is the number of bags, less the shares of their
        weight at which the column is missing.
    levels : mapping of str to Counter
        For each text column, the mass of each of its values.
    """

    mass: Array
    mean: Array
    variance: Array
    levels: Mapping[str, Counter[str]]

    @classmethod
    def of(cls, bags: BagArray, categorical: Sequence[str]) -> Moments:
        """Compute the moments of `bags`, including those of the text columns `categorical`.

        Points of zero weight are ignored.
        """
        shares, levels = bags.shares(), {}
        for name in categorical:
            column = bags.categories[name]
            masses = np.bincount(column.codes, shares, len(column.levels))
            levels[name] = +Counter(dict(zip(column.levels, masses, strict=True)))
        mass, mean, variance = _moments(bags.points, shares, np.array([0, len(shares)]))
        return cls(mass[0], mean[0], variance[0], levels)

    def __add__(self, other: Moments) -> Moments:
        mass = self.mass + other.mass
        share = other.mass / np.where(mass > 0, mass, 1)
        gap = other.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        levels = {name: masses + other.levels[name] for name, masses in self.levels.items()}
        return Moments(mass, self.mean + share * gap, variance, levels)


def moments_by_bag(bags: BagArray) -> tuple[Array, Array]:
    """Return the (n, d) means and variances of each bag. The mean of no values is NaN."""
    mass, mean, variance = _moments(bags.points, bags.shares(), bags.offsets)
    return np.where(mass > 0, mean, np.nan), variance


def unknown_shares(bags: BagArray, levels: Mapping[str, tuple[str, ...]]) -> Array:
    """Return the share of each bag, for each text column, that is none of its known `levels`."""
    shares, unknown = bags.shares(), np.zeros((len(bags), len(levels)))
    for index, (name, known) in enumerate(levels.items() if len(bags) else ()):
        outside = _level_indices(bags.categories[name], known) < 0
        unknown[:, index] = np.add.reduceat(shares * outside, bags.offsets[:-1])
    return unknown


def _moments(points: Array, shares: Array, offsets: Array) -> tuple[Array, Array, Array]:
    """Return the (n, d) masses, means and variances of the n runs of points at `offsets`.

    NaN is skipped. Sums are taken about a run's first value, so a constant has a variance of 0.
    """
    origin, mass, first, second = sums = np.empty((4, len(offsets) - 1, points.shape[1]))
    if sums.size:  # Most studies have no covariates, and need not compile the loop for those.
        _sum_powers(points, shares, offsets, sums)
    total = np.where(mass > 0, mass, 1.0)
    first /= total
    return mass, origin + first, np.maximum(second / total - first**2, 0.0)


@compiled
def _sum_powers(points: Array, shares: Array, offsets: Array, sums: Array) -> None:
    """Fill `sums` with each run's origin, and the sums of the powers 0, 1 and 2 of gaps from it."""
    dim = points.shape[1]
    for run in range(len(offsets) - 1):
        start, stop = offsets[run], offsets[run + 1]
        own, own_shares = points[start:stop], shares[start:stop]
        # New arrays can overlap no others, which spares the inner loop a test of that.
        origin, mass, first, second = np.zeros(dim), np.zeros(dim), np.zeros(dim), np.zeros(dim)
        for j in range(dim):
            for i in range(len(own)):
                if own_shares[i] > 0 and not np.isnan(own[i, j]):
                    origin[j] = own[i, j]
                    break
        for i in range(len(own)):
            for j in range(dim):
                absent = np.isnan(own[i, j])
                share = 0.0 if absent else own_shares[i]
                gap = 0.0 if absent else own[i, j] - origin[j]
                mass[j] += share
                first[j] += share * gap
                second[j] += share * gap * gap
        for j in range(dim):
            sums[0, run, j], sums[1, run, j] = origin[j], mass[j]
            sums[2, run, j], sums[3, run, j] = first[j], second[j]


@dataclass(frozen=True, eq=False)
class Scaling:
    """A fitted encoding of columns as points: the numeric columns, then a column per category.

    Attributes
    ----------
    numeric : tuple of str
        The names of the numeric columns that are used.
    mean, shift, scale : (len(numeric),) arrays
        x becomes ``(x - shift) / scale``, and a missing x is taken to be `mean`.
    levels : mapping of str to tuple of str
        The sorted values of each text column. Any other value is encoded as all zeros.
    tails : TailTransform, optional
        For heavy-tailed numeric columns, it takes the place of the shift and the scale.
    """

    numeric: tuple[str, ...]
    mean: Array
    shift: Array
    scale: Array
    levels: Mapping[str, tuple[str, ...]]
    tails: TailTransform | None = None

    @classmethod
    def of(
        cls, moments: Moments, columns: Sequence[str], used: Sequence[str], standardize: bool
    ) -> Scaling:
        """Build the scaling from `moments`, whose numeric columns are named by `columns`.

        Only the numeric columns in `used` are kept. They are z-scored if `standardize` is set.
        """
        picked = name_positions(used, columns)
        mean, deviation = moments.mean[picked], np.sqrt(moments.variance[picked])
        varies = deviation > 1e-13 * np.abs(mean)
        return cls(
            tuple(used),
            mean,
            mean if standardize else np.zeros_like(mean),
            np.where(varies & standardize, deviation, 1.0),
            {name: tuple(sorted(masses)) for name, masses in moments.levels.items()},
        )

    @property
    def tamed(self) -> list[str]:
        """The names of the columns that `tails` transforms."""
        return [self.numeric[index] for index in self.tails.columns] if self.tails else []

    def raw_tails(self) -> Scaling:
        """Return the plain scaling of only those columns that `tails` transforms."""
        own = self.tails.columns if self.tails else np.empty(0, np.intp)
        return Scaling(tuple(self.tamed), self.mean[own], self.shift[own], self.scale[own], {})

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of the encoded columns."""
        one_hot = (f"{name}={level}" for name, levels in self.levels.items() for level in levels)
        return (*self.numeric, *one_hot)

    @property
    def _batch_points(self) -> int:
        return max(_FEWEST_BATCH_POINTS, _BATCH_NUMBERS // max(1, len(self.names)))

    def cuts(self, bags: BagArray) -> Iterator[slice]:
        """Cut bags into small batches, since encoded points can be far larger than stored ones."""
        return batches(bags.sizes, self._batch_points)

    def encode(self, bags: BagArray) -> BagArray:
        """Return the bags as float64 points with no text columns, without points of zero weight."""
        kept = None if bags.weights is None or bags.weights.all() else np.flatnonzero(bags.weights)
        points = np.empty((len(bags.points if kept is None else kept), len(self.names)))
        step = self._batch_points
        for start in range(0, len(points), step):  # In strips, so that a long bag is not copied.
            strip = slice(start, start + step)
            self._encode_rows(bags, strip if kept is None else kept[strip], points[strip])
        encoded = replace(bags, points=points, columns=self.names, categories={})
        if kept is None:
            return encoded
        offsets = np.searchsorted(kept, bags.offsets)
        return replace(encoded, offsets=offsets, weights=bags.point_weights()[kept])

    def _encode_rows(self, bags: BagArray, rows: slice | Array, out: Array) -> None:
        picked, numbers = name_positions(self.numeric, bags.columns), bags.points[rows]
        numbers = numbers if picked == [*range(bags.dim)] else numbers.take(picked, axis=1)
        if picked:  # Most studies have no covariates, and need not compile a loop for them.
            _standardise(numbers, self.mean, self.shift, 1 / self.scale, out)
        if self.tails:
            out[:, self.tails.columns] = self.tails.apply(numbers)
        start = len(picked)
        out[:, start:] = 0
        for name, levels in self.levels.items():
            indices = _level_indices(bags.categories[name][rows], levels)
            known = np.flatnonzero(indices >= 0)
            out[known, start + indices[known]] = 1
            start += len(levels)

    def unseen(self, bags: BagArray) -> Counter[tuple[str, str]]:
        """Count the points that have each (column, value) which the scaling was not fitted on."""
        counts: Counter[tuple[str, str]] = Counter()
        for name, levels in self.levels.items():
            column = bags.categories[name]
            unknown = (_level_indices(column, levels) < 0) & (bags.point_weights() > 0)
            codes, sizes = np.unique(column.codes[unknown], return_counts=True)
            counts.update(
                {(name, column.levels[c]): int(n) for c, n in zip(codes, sizes, strict=True)}
            )
        return counts


def covariates_as_points(covariates: Mapping[str, Array], ids: Array) -> BagArray:
    """Turn each bag's covariates into a bag of one point, so that `Scaling` can encode them."""
    numeric = {name: column for name, column in covariates.items() if column.dtype != object}
    text = {
        name: Categorical(*np.unique(column, return_inverse=True)[::-1])
        for name, column in covariates.items()
        if name not in numeric
    }
    points = np.column_stack([np.empty((len(ids), 0)), *numeric.values()])
    return BagArray(points, np.arange(len(ids) + 1), ids, None, tuple(numeric), text)


def _level_indices(column: Categorical, levels: tuple[str, ...]) -> Array:
    """Return the index of each row's value among `levels`, or -1 if it is not there."""
    known = {level: index for index, level in enumerate(levels)}
    indices: Array = np.array([known.get(level, -1) for level in column.levels], int)[column.codes]
    return indices


@compiled
def _standardise(points: Array, mean: Array, shift: Array, inverse: Array, out: Array) -> None:
    for i in range(len(points)):
        for j in range(len(mean)):
            value, fallback = np.float64(points[i, j]), mean[j]
            out[i, j] = ((value if value == value else fallback) - shift[j]) * inverse[j]
