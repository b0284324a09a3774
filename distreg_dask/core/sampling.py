"""Samples that do not depend on the order of rows or bags, or on the scale of the weights."""

from typing import Any

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.jit import compiled

GAMMA = np.uint64(0x9E3779B97F4A7C15)  # What SplitMix64 adds to its state at each step.
_GOLDEN = (5**0.5 - 1) / 2
_STRIP = 1 << 20  # Numbers at a time, so that a long bag is not copied.


def representatives(bags: BagArray, count: int) -> Array:
    """`count` equally weighted points of each bag, stacked: (n · count, d).

    They are evenly spaced quantiles along one oblique direction, so that shifting the points,
    or repeating a row in place of doubling its weight, picks the same ones.
    """
    direction = np.sin(np.arange(1, bags.dim + 1) ** 2 * _GOLDEN)
    # An irrational offset keeps the levels off the steps of the cumulated weights.
    levels = (np.arange(count) + _GOLDEN**1.5) / count
    shares, rows = bags.shares(), []
    for start, stop in zip(bags.offsets[:-1], bags.offsets[1:], strict=True):
        strips = np.array_split(bags.points[start:stop], 1 + (stop - start) * bags.dim // _STRIP)
        order = np.argsort(np.concatenate([(strip * direction).sum(axis=1) for strip in strips]))
        order += start
        rows.append(order[np.searchsorted(np.cumsum(shares[order]), levels)])
    picked: Array = bags.points[np.concatenate(rows)]
    return picked


def shuffled(digests: Array, ids: Array, seed: int) -> Array:
    """A random permutation of bags that follows their content, not their position.

    A prefix of it is a sample, which changes little when bags are added. Equal bags are told
    apart by the order of their ids, so they are not drawn all together.
    """
    order = np.argsort(digests, kind="stable")
    repeats = digests[order][1:] == digests[order][:-1]
    tied = np.flatnonzero(np.r_[repeats, False] | np.r_[False, repeats])
    by_id = order[tied][np.argsort(ids[order[tied]].astype(np.dtypes.StringDType()), kind="stable")]
    order[tied] = by_id[np.argsort(digests[by_id], kind="stable")]
    ranked = digests[order]
    copy = (np.arange(len(order)) - np.searchsorted(ranked, ranked)).astype(np.uint64)
    salt = scramble(np.array([seed], np.uint64))
    permutation: Array = order[np.argsort(scramble(scramble(ranked ^ salt) + copy))]
    return permutation


@compiled
def scramble(bits: Any) -> Any:
    """SplitMix64's finaliser, on a uint64 or an array: each bit affects all the others.

    Studies store digests that are made with it, so it must not change.
    """
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
