"""Telling that a subgroup is made up as no whole bag was.

The distance to the nearest training bag misses that, since it mixes all the columns, and weighs
little a column in which the bags hardly differ. That is just where a subgroup can lie furthest out.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.scaling import moments_by_bag

_MARGIN = 0.1  # A mean may lie outside the range by this share of the range's width.
_STANDARD_ERRORS = 3.0
_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class ObservedMeans:
    """The lowest and the highest mean that any of some bags has, for each encoded column."""

    low: Array
    high: Array

    @classmethod
    def of(cls, bags: BagArray) -> ObservedMeans:
        """Measure encoded bags."""
        means = moments_by_bag(bags)[0]
        return cls(means.min(axis=0), means.max(axis=0))

    def __or__(self, other: ObservedMeans) -> ObservedMeans:
        return ObservedMeans(np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    def are_exceeded_by(self, bags: BagArray) -> Array:
        """Return the mask of the encoded bags with a mean further out than chance allows."""
        means, variances = moments_by_bag(bags)
        errors = np.sqrt(variances / bags.effective_sizes()[:, None])
        margin = _MARGIN * (self.high - self.low) + _ROUNDING * (abs(self.high) + abs(self.low))
        excess = np.maximum(self.low - means, means - self.high)
        return np.asarray((excess > margin + _STANDARD_ERRORS * errors).any(axis=1))
