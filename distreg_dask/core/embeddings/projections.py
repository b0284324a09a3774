"""The derivatives of what the embeddings keep of a bag's projections: moments and quantiles.

Each is a function of one projected point, up to a constant for each bag. Moving weight towards x
changes the mean by x, the standard deviation σ by (x − mean)² / 2σ, and the average of the quantile
function between the levels a and b by clip(x, qₐ, q_b) / (b − a).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings.quantiles import centred_quantiles, column_quantiles
from distreg_dask.core.jit import compiled
from distreg_dask.core.simd.ragged import Ragged, as_ragged, bag_means, mass_of, weight_of
from distreg_dask.core.table import slices

# A quantile at one level, such as an extreme, does not change with a small change of the weights.
# Its derivative is a difference quotient over at least this share of the bag on either side.
STEP = 0.02

_SCRATCH = 2**20  # The projected values that are held at once, unless one direction has more.
_STRIP = 256
_NUDGE = 1e-9  # A level this much higher lies beyond a step of the distribution function.
_TIE = 1e-5  # Quantiles are found in float32, so values this close to one count as equal to it.


@dataclass(frozen=True, eq=False)
class Projections:
    """n bags along L `directions`, or along their columns, and the P points `at` to differentiate.

    The methods take the gradients of K functions of each bag, and return (P, K) derivatives.
    """

    bags: Ragged
    at: BagArray
    directions: Array | None

    @classmethod
    def of(cls, bags: BagArray, at: BagArray, directions: Array | None = None) -> Projections:
        """Check that the bags have as many columns as the directions."""
        dim = bags.dim if directions is None else directions.shape[1]
        return cls(as_ragged(bags, dim), at, directions)

    @cached_property
    def means(self) -> Array:
        """The (n, d) means of the bags, before they are projected."""
        return bag_means(self.bags)

    def of_cells(self, gradient: Array, of_variances: Array | None = None) -> Array:
        """Differentiate the averages of the quantile function over Q equal cells, and variances.

        `gradient` is (n, K, L, Q), and `of_variances` is (n, K, L). The mean is a single cell.
        """
        count, outputs, width, n_cells = gradient.shape
        knots = np.empty((count, width, 0))
        if n_cells > 1:
            # Where a cell ends on a step, the two one-sided derivatives differ. This is their mean.
            levels = np.add.outer(np.arange(1, n_cells) / n_cells, [0, _NUDGE])
            knots = self._quantiles(levels.ravel()).reshape(count, width, -1, 2).mean(axis=3)
        squares = np.zeros(gradient.shape[:3]) if of_variances is None else of_variances
        result = np.zeros((outputs, len(self.at.points)))
        for cut, values in self._centred(self.at.points, self.at.offsets):
            terms = knots[:, cut].copy(), gradient[:, :, cut].copy(), squares[:, :, cut].copy()
            _add_cells(values, self.at.offsets, *terms, result)
        return result.T

    def of_quantiles(self, gradient: Array, levels: Array) -> Array:
        """Differentiate the quantiles at R `levels` by a finite `STEP`.

        `gradient` is (n, K, L, R). The step takes in all the points whose levels are that near. Its
        quotient is the gap between the nearest points outside it, over the share within it.
        """
        ends = np.add.outer(levels, [-STEP + _NUDGE, STEP]).clip(0, 1)
        distinct, places = np.unique(ends, return_inverse=True)
        windows = self._quantiles(distinct)[:, :, places.reshape(ends.shape)]
        result = np.zeros((gradient.shape[1], len(self.at.points)))
        own = self._centred(self.bags.points, self.bags.offsets)
        for (cut, values), (_, at) in zip(
            own, self._centred(self.at.points, self.at.offsets), strict=True
        ):
            terms = windows[:, cut].copy(), gradient[:, :, cut].copy()
            _add_windows(self.bags, values, at, self.at.offsets, *terms, result)
        return result.T

    def _quantiles(self, levels: Array) -> Array:
        """Return the (n, L, R) quantiles of the centred projections."""
        if self.directions is None:
            centred: Array = column_quantiles(self.bags, 0, levels) - self.means[:, :, None]
            return centred
        return centred_quantiles(self.bags, self.means, self.directions, 0, levels)

    def _centred(self, points: Array, offsets: Array) -> Iterator[tuple[slice, Array]]:
        """Yield a few of the directions at a time, with a row of centred projections for each."""
        directions, longest = self.directions, max(len(self.bags.points), len(self.at.points))
        width = points.shape[1] if directions is None else len(directions)
        for cut in slices(width, max(1, _SCRATCH // longest)):
            if directions is None:
                values, means = points[:, cut].T.copy(), self.means[:, cut].T
            else:
                values, means = directions[cut] @ points.T, directions[cut] @ self.means.T
            values -= np.repeat(means, np.diff(offsets), axis=1)
            yield cut, values


def through_deviations(gradient: Array, deviations: Array) -> Array:
    """Turn an (n, K, L) gradient in the (n, L) standard deviations into one in the variances."""
    result: Array = gradient / np.where(deviations > 0, 2 * deviations, np.inf)[:, None]
    return result


def mean_derivative(gradient: Array, at: BagArray) -> Array:
    """Differentiate the bags' means, given the (n, K, d) `gradient`."""
    result = np.empty((len(at.points), gradient.shape[1]))
    _fill_products(np.ascontiguousarray(at.points), at.offsets, gradient.copy(), result)
    return result


@compiled
def _fill_products(points: Array, offsets: Array, gradient: Array, result: Array) -> None:
    for bag in range(len(gradient)):
        for row in range(offsets[bag], offsets[bag + 1]):
            for output in range(gradient.shape[1]):
                total = 0.0
                for k in range(points.shape[1]):
                    gap = points[row, k] - points[offsets[bag], k]
                    total += gap * gradient[bag, output, k]
                result[row, output] = total


@compiled
def _add_cells(
    values: Array, offsets: Array, knots: Array, gradient: Array, squares: Array, result: Array
) -> None:
    """Add a continuous function of each projection: linear between its `knots`, plus a square."""
    n_bags, outputs, width, n_cells = gradient.shape
    cells, heights = np.empty(_STRIP, np.int64), np.zeros((outputs, n_cells))
    for bag in range(n_bags):
        for line in range(width):
            for output in range(outputs):
                for cell in range(1, n_cells):
                    bend = gradient[bag, output, line, cell - 1] - gradient[bag, output, line, cell]
                    heights[output, cell] = (
                        heights[output, cell - 1] + bend * knots[bag, line, cell - 1]
                    )
            for start in range(offsets[bag], offsets[bag + 1], _STRIP):
                strip = values[line, start : min(start + _STRIP, offsets[bag + 1])]
                for i in range(len(strip)):
                    cells[i] = 0
                for cell in range(n_cells - 1):
                    knot = knots[bag, line, cell]
                    for i in range(len(strip)):
                        cells[i] += strip[i] > knot
                for output in range(outputs):
                    square = squares[bag, output, line]
                    for i in range(len(strip)):
                        own = np.uint64(cells[i])  # An unsigned index needs no test of its sign.
                        linear = heights[output, own] + gradient[bag, output, line, own] * strip[i]
                        result[output, start + i] += n_cells * linear + square * strip[i] ** 2


@compiled
def _add_windows(
    bags: Ragged,
    values: Array,
    at: Array,
    at_offsets: Array,
    windows: Array,
    gradient: Array,
    result: Array,
) -> None:
    """Add the derivative of a quantile for each of the (n, L, R, 2) `windows` of the `values`."""
    _, offsets, weights = bags
    n_bags, outputs, width, n_levels = gradient.shape
    for bag in range(n_bags):
        start, stop = offsets[bag], offsets[bag + 1]
        mass = mass_of(weights, start, stop)
        for line in range(width):
            for level in range(n_levels):
                first, last = windows[bag, line, level, 0], windows[bag, line, level, 1]
                slack = _TIE * max(abs(first), abs(last), _TIE)
                below, above, within = -np.inf, np.inf, 0.0
                for row in range(start, stop):
                    value = values[line, row]
                    if value < first - slack:
                        below = max(below, value)
                    elif value > last + slack:
                        above = min(above, value)
                    else:
                        within += weight_of(weights, row)
                for output in range(outputs):
                    slope = gradient[bag, output, line, level] * mass / within
                    for row in range(at_offsets[bag], at_offsets[bag + 1]):
                        result[output, row] += slope * min(max(at[line, row], below), above)
