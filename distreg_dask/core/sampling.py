"""Samples of points and of bags that depend only on their content.

They do not change with the order of the rows or the bags, or with the scale of the weights.
"""

from typing import Any

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.jit import compiled

GAMMA = np.uint64(0x9E3779B97F4A7C15)  # What SplitMix64 adds to its state at each step.
_GOLDEN = (5**0.5 - 1) / 2
_STRIP_NUMBERS = (
    1 << 20
)  # How many numbers are projected at a time, so that a long bag is not copied.


def representatives(bags: BagArray, count: int) -> Array:
    """Pick `count` equally weighted points from each bag, and stack them as (n · count, d).

    The points are evenly spaced quantiles along one fixed oblique direction. Shifting a bag, or
    repeating a row instead of doubling its weight, therefore picks the same ones.
    """
    direction = np.sin(np.arange(1, bags.dim + 1) ** 2 * _GOLDEN)
    # An irrational offset keeps the levels off the steps of the cumulative weights.
    levels = (np.arange(count) + _GOLDEN**1.5) / count
    shares, rows = bags.shares(), []
    for start, stop in zip(bags.offsets[:-1], bags.offsets[1:], strict=True):
        strips = np.array_split(
            bags.points[start:stop], 1 + (stop - start) * bags.dim // _STRIP_NUMBERS
        )
        order = np.argsort(np.concatenate([(strip * direction).sum(axis=1) for strip in strips]))
        order += start
        rows.append(order[np.searchsorted(np.cumsum(shares[order]), levels)])
    picked: Array = bags.points[np.concatenate(rows)]
    return picked


def shuffled(digests: Array, ids: Array, seed: int) -> Array:
    """Return a pseudo-random permutation of bags that depends on their digests, not their order.

    Any prefix of it is a random sample, which changes little when bags are added. Identical bags
    are told apart by the order of their ids, so that they are not all drawn together.
    """
    order = np.argsort(digests, kind="stable")
    repeats = digests[order][1:] == digests[order][:-1]
    tied = np.flatnonzero(np.r_[repeats, False] | np.r_[False, repeats])
    by_id = order[tied][np.argsort(ids[order[tied]].astype(np.dtypes.StringDType()), kind="stable")]
    order[tied] = by_id[np.argsort(digests[by_id], kind="stable")]
    sorted_digests = digests[order]
    copy_number = (np.arange(len(order)) - np.searchsorted(sorted_digests, sorted_digests)).astype(
        np.uint64
    )
    salt = scramble(np.array([seed], np.uint64))
    permutation: Array = order[np.argsort(scramble(scramble(sorted_digests ^ salt) + copy_number))]
    return permutation


@compiled
def scramble(bits: Any) -> Any:
    """Apply SplitMix64's finaliser to a uint64 or an array, so that each bit affects all others.

    Studies store digests that are made with this function, so it must not change.
    """
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
