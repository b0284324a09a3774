"""Differentiating an embedding that supplies no derivative, by embedding altered bags.

Each point is doubled, and also left out. Rows are repeated and removed, not reweighted, so that an
embedding that ignores the weights responds too. The cost grows with the square of the bag's size.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings import Embedding
from distreg_dask.core.hilbert.support import find_support
from distreg_dask.core.table import slices

_SCRATCH = 2**20  # The numbers in the altered bags that are held at a time.
_AT_ONCE = 1024


def supplies_derivative(embedding: Embedding) -> bool:
    """Return whether an embedding has a derivative that was written for its own ``transform``."""
    for base in type(embedding).__mro__:
        if "derivative" in vars(base) or "transform" in vars(base):
            return "derivative" in vars(base)
    return False


def probe(function: Callable[[BagArray], Array], bag: BagArray, points: Array) -> Array:
    """Estimate the (P, K) derivatives at some `points` of a `function` of a single `bag`.

    The function gives K values for each of some altered bags, whose weights keep their total.
    """
    size, shares = len(bag.points), bag.shares()
    support, codes = find_support(np.concatenate([bag.points, points]))
    members = np.full(len(support), -1)
    members[codes[:size]] = np.arange(size)
    distinct, places = np.unique(codes[size:], return_inverse=True)
    # The points that the bag lacks follow its own rows, with the mean weight.
    weights = np.append(shares, np.where(members < 0, 1 / size, shares[members]))
    pool = replace(bag, points=np.concatenate([bag.points, support]), weights=weights)

    def changes(rows: Array) -> Array:
        count = len(rows)
        altered = pool.regroup(rows.ravel(), np.full(count, rows.shape[1]), np.zeros(count, int))
        kept = None if bag.weights is None else altered.shares() * bag.masses()
        return np.asarray(function(replace(altered, weights=kept)) - unaltered)

    unaltered, own, slopes = function(bag), np.arange(size), []
    for cut in slices(len(distinct), int(np.clip(_SCRATCH // bag.points.size, 1, _AT_ONCE))):
        added, removed = size + distinct[cut], members[distinct[cut]]
        share = weights[added, None]
        forward = share / (1 + share)
        slope = changes(np.column_stack([np.tile(own, (len(added), 1)), added])) / forward
        if (both := (removed >= 0) & (share[:, 0] < 1)).any():
            others = own[:-1] + (own[:-1] >= removed[both, None])
            ahead, back = forward[both], share[both] / (1 - share[both])
            # This is the slope of the parabola through the three values.
            slope[both] = (back * slope[both] - ahead * changes(others) / back) / (ahead + back)
        slopes.append(slope)
    return np.concatenate(slopes)[places]
