"""Bags as a tuple of plain arrays, which is the form that the compiled loops take."""

from typing import NamedTuple

import numpy as np

from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.bags import BagArray
from distreg_dask.core.jit import compiled
from distreg_dask.errors import InputError, listing


class Ragged(NamedTuple):
    """Bags that each hold at least one point, and only points of positive weight.

    Attributes
    ----------
    points : (P, d) C-ordered float64 array
    offsets : (n + 1,) int64 array
    weights : (P,) float64 array, or (0,) for equal weights
    """

    points: Array
    offsets: Array
    weights: Array


def as_ragged(bags: BagArray, dim: int) -> Ragged:
    """Convert bags to `Ragged`, after checking what the compiled loops assume of them.

    The points must have `dim` columns, and those of zero weight are dropped. Bags that are already
    encoded are not copied.
    """
    if bags.dim != dim:
        raise InputError(
            f"The embedding was fitted to points of {dim} columns, but these have {bags.dim}. "
            "Give the columns that it was fitted to."
        )
    points, offsets, weights = bags.points, bags.offsets, bags.weights
    unusable = bags.sizes < 1
    if weights is not None and not unusable.any() and not weights.min(initial=1) > 0:
        sizes = np.add.reduceat(weights > 0, offsets[:-1], dtype=np.int64)
        unusable = (sizes == 0) | ~(np.minimum.reduceat(weights, offsets[:-1]) >= 0)
        points, offsets, weights = points[weights > 0], offsets_of(sizes), weights[weights > 0]
    if unusable.any():
        raise InputError(
            "A bag needs a point of positive weight, and none of negative weight. Correct or "
            f"remove {listing(bags.ids[unusable])}."
        )
    if weights is not None and np.array_equal(
        weights, np.repeat(weights[offsets[:-1]], np.diff(offsets))
    ):
        # The weights are equal within each bag, as in a subsample. Dropping them makes sorting
        # twice as fast.
        weights = None
    return Ragged(
        np.ascontiguousarray(points, np.float64),
        np.ascontiguousarray(offsets, np.int64),
        np.empty(0) if weights is None else np.ascontiguousarray(weights, np.float64),
    )


@compiled
def weight_of(weights: Array, row: int) -> float:
    """Return a point's weight, which is 1 if `weights` is empty."""
    return weights[row] if len(weights) else 1.0


@compiled
def mass_of(weights: Array, start: int, stop: int) -> float:
    """Return the total weight of the points `start` to `stop`."""
    return add_up(weights[start:stop]) if len(weights) else float(stop - start)


@compiled
def add_up(values: Array) -> float:
    """Return ``values.sum()``, which Numba is slow to compile."""
    total = 0.0
    for i in range(len(values)):
        total += values[i]
    return total


@compiled
def bag_means(bags: Ragged) -> Array:
    """Compute the bags' (n, d) weighted means. The mean of a constant column is exact."""
    points, offsets, weights = bags
    means = np.zeros((len(offsets) - 1, points.shape[1]))
    for bag in range(len(means)):
        start, stop = offsets[bag], offsets[bag + 1]
        mass = mass_of(weights, start, stop)
        for row in range(start + 1, stop):
            fraction = weight_of(weights, row) / mass
            for k in range(points.shape[1]):
                means[bag, k] += fraction * (points[row, k] - points[start, k])
        for k in range(points.shape[1]):
            means[bag, k] += points[start, k]
    return means
