"""SplitMix64, and a random order of bags that depends only on their content."""

from typing import Any

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled_in_loops

GAMMA = np.uint64(0x9E3779B97F4A7C15)  # What SplitMix64 adds to its state at each step.


def order_by_hash(digests: Array, ids: Array, seed: int) -> Array:
    """Return a pseudo-random permutation of bags that depends on their digests, not their order.

    Any prefix of it is a random sample, which changes little when bags are added. Identical bags
    are told apart by the order of their ids, so that they are not all drawn together.
    """
    ordered = np.sort(digests)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    del ordered
    tied = np.flatnonzero(np.isin(digests, repeated))
    by_id = tied[np.argsort(ids[tied].astype(np.dtypes.StringDType()), kind="stable")]
    tied = by_id[np.argsort(digests[by_id], kind="stable")]
    copy_numbers = np.arange(len(tied)) - np.searchsorted(digests[tied], digests[tied])
    draws = scramble(digests ^ scramble(np.array([seed], np.uint64)))
    draws[tied] += copy_numbers.astype(np.uint64)
    draws = scramble(draws)
    permutation: Array = np.argsort(draws)
    return permutation


@compiled_in_loops
def scramble(bits: Any) -> Any:
    """Apply SplitMix64's finaliser to a uint64 or an array, so that each bit affects all others.

    Studies store digests that are made with this function, so it must not change.
    """
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
