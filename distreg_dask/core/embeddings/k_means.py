"""Lloyd's k-means for a few thousand points, whose result does not depend on their order."""

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.table import slices

_ITERATIONS = 10
_STRIP = 8192


def fit_k_means(points: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return at most `count` distinct k-means centres, and the sizes of their clusters."""
    mean = points.mean(axis=0)
    distinct, repeats = np.unique(points, axis=0, return_counts=True)
    if len(distinct) <= count:
        return distinct, repeats.astype(np.float64)
    distinct = distinct - mean
    centres = rng.choice(distinct, count, replace=False, p=repeats / repeats.sum())
    for _ in range(_ITERATIONS):
        nearest = nearest_centres(distinct, centres)
        sizes, sums = np.bincount(nearest, repeats, len(centres)), np.zeros_like(centres)
        np.add.at(sums, nearest, repeats[:, None] * distinct)
        centres = sums[sizes > 0] / sizes[sizes > 0, None]
    return centres + mean, sizes[sizes > 0]


def nearest_centres(points: Array, centres: Array) -> Array:
    """Return the index of each point's nearest centre."""
    halves, strips = (centres**2).sum(axis=1) / 2, slices(len(points), _STRIP)
    return np.concatenate([np.argmax(points[rows] @ centres.T - halves, axis=1) for rows in strips])
