"""The distinct points of bags that repeat them: pixel grids, survey cells, categories."""

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled

_MIXER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio.
_HALF = np.uint64(32)


def shared_support(points: Array, limit: int) -> tuple[Array, Array] | None:
    """Find the distinct rows of a (P, d) array, giving up as soon as they exceed `limit`.

    Returns
    -------
    support : (S, d) float64 array
        The distinct rows, in order of first appearance.
    codes : (P,) int32 array
        ``support[codes]`` is `points`.
    """
    points = np.ascontiguousarray(points, np.float64)
    slots = np.full(1 << (2 * limit).bit_length(), -1, np.int32)
    firsts, codes = np.empty(limit, np.int64), np.empty(len(points), np.int32)
    count = _number_rows(points.view(np.uint64), slots, firsts, codes)
    return None if count < 0 else (points[firsts[:count]], codes)


def whole_support(points: Array) -> tuple[Array, Array]:
    """`shared_support` without a limit."""
    found = shared_support(points, len(points))
    assert found is not None
    return found


@compiled
def _number_rows(bits: Array, slots: Array, firsts: Array, codes: Array) -> int:
    """Number the rows through an open hash table. Gives their count, or −1 if `firsts` fills."""
    count, mask = 0, len(slots) - 1
    for row in range(len(bits)):
        digest = np.uint64(0)
        for k in range(bits.shape[1]):
            digest ^= bits[row, k]
            digest = (digest ^ (digest >> _HALF)) * _MIXER
        slot = np.int64(digest >> _HALF) & mask
        while slots[slot] >= 0 and not _same(bits, row, firsts[slots[slot]]):
            slot = (slot + 1) & mask
        if slots[slot] < 0:
            if count == len(firsts):
                return -1
            slots[slot], firsts[count] = count, row
            count += 1
        codes[row] = slots[slot]
    return count


@compiled
def _same(bits: Array, first: int, second: int) -> bool:
    difference = np.uint64(0)
    for k in range(bits.shape[1]):
        difference |= bits[first, k] ^ bits[second, k]
    return bool(difference == 0)
