"""Statistics of columns that can be kept up to date as bags come and go, and how they change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.hashing import scramble
from distreg_dask.core.scaling import moments_by_bag, unknown_shares
from distreg_dask.core.table import name_positions

# A sample keeps between one and two times this many bags, or numbers if that means fewer bags.
SAMPLED_BAGS = 2048
_SAMPLED_NUMBERS = 1 << 19
_FEWEST_BAGS = 64

_FAR = 4.0  # A bag is far if its points lie this many deviations from the mean, on average.
_FAR_SHARE = 0.05
_UNKNOWN_SHARE = 0.03
_NARROWING = 2.0
_HEAVIEST_TAIL = 15.0


@dataclass(frozen=True, eq=False)
class ColumnSummary:
    """What some bags' columns were like, with each bag weighing the same.

    Attributes
    ----------
    mean, deviation : (d,) arrays
        Of the numeric columns. A constant one has a deviation of exactly 0.
    far : (d,) array
        The share of the bags that lay far from the mean.
    unknown : (c,) array
        The share of each text column that was of no known category.
    """

    mean: Array
    deviation: Array
    far: Array
    unknown: Array


@dataclass(frozen=True, eq=False)
class BagStatistics:
    """The moments of each of some bags: all of a small study, or a priority sample of a large one.

    The more a bag adds to some column's variance, the likelier it is to be kept, so that an outlier
    always is. Weighting by 1 / `chances` then estimates the moments of any subset without bias.

    Attributes
    ----------
    bag_keys, chances : (m,) arrays
    means, variances : (m, d) arrays
        Of the numeric columns. The mean is NaN where a bag has no value.
    unknown : (m, c) array
        The share of each text column that is of no known category.
    """

    bag_keys: Array
    chances: Array
    means: Array
    variances: Array
    unknown: Array

    @classmethod
    def of(
        cls,
        bags: BagArray,
        bag_keys: Array,
        numeric: Sequence[str],
        levels: Mapping[str, tuple[str, ...]],
    ) -> BagStatistics:
        """Measure the `numeric` columns of some bags, and the text columns with known `levels`."""
        picked = name_positions(numeric, bags.columns)
        means, variances = (moment[:, picked] for moment in moments_by_bag(bags))
        return cls(bag_keys, np.ones(len(bags)), means, variances, unknown_shares(bags, levels))

    def __len__(self) -> int:
        return len(self.bag_keys)

    def __getitem__(self, rows: Array) -> BagStatistics:
        return BagStatistics(*(array[rows] for array in vars(self).values()))

    def __add__(self, other: BagStatistics) -> BagStatistics:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return BagStatistics(*map(np.concatenate, pairs))._thinned()

    def summary(self, mean: Array | None = None, deviation: Array | None = None) -> ColumnSummary:
        """Summarise the columns, about their own mean and deviation unless others are given."""
        mean = self._average(self.means) if mean is None else mean
        squares, rounding = self._squares(mean), 1e-12 * np.abs(mean)
        if deviation is None:
            deviation = np.sqrt(self._average(squares))
            deviation = np.where(deviation > rounding, deviation, 0.0)
        far = np.sqrt(squares) > np.maximum(_FAR * deviation, rounding)
        return ColumnSummary(mean, deviation, self._average(far), self._average(self.unknown))

    def change_since(
        self, then: ColumnSummary, numeric: Sequence[str], text: Sequence[str]
    ) -> str | None:
        """Describe a material change in a column as ``'name' has ...``, if there is one.

        The test is one-sided. An outlier that has gone counts, since it had set the scale. One that
        has come does not, since a scale that was chosen without it is the better one.
        """
        if not len(self):
            return None
        now, moved = self.summary(), self.summary(then.mean, then.deviation)
        limit = _NARROWING * np.exp(3 / np.sqrt(len(self))) * self._tails(now) ** 2
        narrowed = (now.deviation > 0) & (then.deviation > limit * now.deviation)
        for j in np.flatnonzero(narrowed).tolist():
            return (
                f"{numeric[j]!r} has a standard deviation of {now.deviation[j]:.3g}, and had "
                f"{then.deviation[j]:.3g}"
            )
        for j in np.flatnonzero(moved.far - then.far > _FAR_SHARE + 3 / len(self)).tolist():
            return (
                f"{numeric[j]!r} has moved far from its earlier values in {moved.far[j]:.0%} of "
                "the bags"
                if then.deviation[j]
                else f"{numeric[j]!r} was constant, and is no longer"
            )
        unknown = now.unknown - then.unknown > _UNKNOWN_SHARE + 1 / len(self)
        for j in np.flatnonzero(unknown).tolist():
            return f"{text[j]!r} has new categories, which make up {now.unknown[j]:.0%} of it"
        return None

    def _squares(self, mean: Array) -> Array:
        """Return the mean squared distance of each bag's points from `mean`, by column."""
        squares: Array = self.variances + np.square(self.means - mean)
        return squares

    def _average(self, values: Array) -> Array:
        """Estimate the mean over all bags of each column of `values`, skipping NaN."""
        weights = ~np.isnan(values) / self.chances[:, None]
        total = (weights * np.nan_to_num(values)).sum(axis=0)
        return np.asarray(total / np.maximum(weights.sum(axis=0), 1))

    def _tails(self, now: ColumnSummary) -> Array:
        """Return by how many times each column's deviation exceeds that of a typical bag.

        It is about 1 for normal values. Where it is large, so is the deviation's sampling noise.
        """
        squares = np.nan_to_num(self._squares(now.mean))
        order = np.argsort(squares, axis=0)
        cumulative = np.cumsum(1 / self.chances[order], axis=0)
        columns = np.arange(squares.shape[1])
        rows = order[np.argmax(cumulative >= 2 / 3 * cumulative[-1], axis=0), columns]
        typical = np.maximum(np.sqrt(squares[rows, columns]), now.deviation / _HEAVIEST_TAIL)
        tails: Array = np.maximum(now.deviation / np.where(typical > 0, typical, 1), 1)
        return tails

    def _thinned(self) -> BagStatistics:
        """Return a priority sample of the bags if they are too many, and otherwise all of them."""
        affordable = _SAMPLED_NUMBERS // max(1, self.means.shape[1])
        size = min(SAMPLED_BAGS, max(_FEWEST_BAGS, affordable))
        if len(self) <= 2 * size:
            return self
        squares = np.nan_to_num(self._squares(self._average(self.means)))
        variance = self._average(squares)
        weights = 1 + (squares / np.where(variance > 0, variance, 1)).max(axis=1, initial=0)
        # A bag's draw never changes, so thinning again only lowers the chances.
        draws = (scramble(self.bag_keys.astype(np.uint64)) + 1.0) / 2.0**64
        chances = np.minimum(self.chances, weights / np.sort(weights / draws)[-size])
        return replace(self, chances=chances)[draws <= chances]
