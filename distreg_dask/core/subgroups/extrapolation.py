"""Telling that a subgroup is made up as no whole bag was.

The distance to the nearest training bag misses that, since it mixes all the columns, and weighs
little a column in which the bags hardly differ. That is just where a subgroup can lie furthest out.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.scaling import Scaling, moments_by_bag
from distreg_dask.core.table import grouped

_MARGIN = 0.1  # A mean may lie outside the range by this share of the range's width.
_STANDARD_ERRORS = 3.0
_ROUNDING = 1e-6


class MeanRanges(dict[str, tuple[float, float]]):
    """The lowest and highest of some bags' means of each column, and shares of each category.

    The sum of two is that of both sets of bags. A category that one lacks has a share of 0 there.
    """

    @classmethod
    def of(
        cls, bags: BagArray, numeric: Sequence[str], means: Array, categorical: Sequence[str]
    ) -> MeanRanges:
        """Measure bags, given their (n, d) `means` of the `numeric` columns, or NaN for none."""
        ends = zip(np.fmin.reduce(means), np.fmax.reduce(means), strict=True)
        ranges = cls(zip(numeric, ends, strict=True))
        for name in categorical:
            column, count = bags.categories[name], len(bags)
            pairs = column.codes * np.int64(count) + np.arange(count).repeat(bags.sizes)
            distinct, places = np.unique(pairs, return_inverse=True)
            shares = np.bincount(places, bags.shares())
            for code, rows in grouped(distinct // count):
                lowest = shares[rows].min() if len(rows) == count else 0.0
                ranges[f"{name}={column.levels[code]}"] = lowest, shares[rows].max()
        return ranges

    def __add__(self, other: MeanRanges) -> MeanRanges:
        both = ((name, self.get(name, (0, 0)), other.get(name, (0, 0))) for name in self | other)
        return MeanRanges({name: (np.fmin(a[0], b[0]), np.fmax(a[1], b[1])) for name, a, b in both})


@dataclass(frozen=True, eq=False)
class ObservedMeans:
    """`MeanRanges` as arrays, in the columns that a scaling gives without its `tails`."""

    low: Array
    high: Array

    @classmethod
    def of(cls, ranges: MeanRanges, scaling: Scaling) -> ObservedMeans:
        """Standardise the ranges. A column that never had a value is at its mean."""
        ends, count = np.array([ranges[name] for name in scaling.names]).T, len(scaling.numeric)
        numbers = np.where(np.isnan(ends[:, :count]), scaling.mean, ends[:, :count])
        ends[:, :count] = (numbers - scaling.shift) / scaling.scale
        return cls(*ends.copy())

    def are_exceeded_by(self, bags: BagArray, scaling: Scaling) -> Array:
        """Return the mask of the bags with a mean that is further out than chance allows."""
        plain = replace(scaling, tails=None)
        return np.concatenate([self._exceeded(plain.encode(bags[c])) for c in plain.cuts(bags)])

    def _exceeded(self, bags: BagArray) -> Array:
        means, variances = moments_by_bag(bags)
        errors = np.sqrt(variances / bags.effective_sizes()[:, None])
        margin = _MARGIN * (self.high - self.low) + _ROUNDING * (abs(self.high) + abs(self.low))
        excess = np.maximum(self.low - means, means - self.high)
        return np.asarray((excess > margin + _STANDARD_ERRORS * errors).any(axis=1))
