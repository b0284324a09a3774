"""SplitMix64, and a random order of bags that depends only on their content."""

from typing import Any

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled

GAMMA = np.uint64(0x9E3779B97F4A7C15)  # What SplitMix64 adds to its state at each step.


def order_by_hash(digests: Array, ids: Array, seed: int) -> Array:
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
