"""The distinct points of bags that share points, such as pixel grids and survey cells."""

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio.
_HALF_WORD = np.uint64(32)


def find_support_up_to(points: Array, limit: int) -> tuple[Array, Array] | None:
    """Find the distinct rows of a (P, d) array, or return None if there are more than `limit`.

    Returns
    -------
    support : (S, d) float64 array
        The distinct rows, in order of first appearance.
    codes : (P,) int32 array
        ``support[codes]`` is `points`.
    """
    points = np.ascontiguousarray(points, np.float64)
    slots = np.full(1 << (2 * limit).bit_length(), -1, np.int32)
    first_rows, codes = np.empty(limit, np.int64), np.empty(len(points), np.int32)
    count = _number_rows(points.view(np.uint64), slots, first_rows, codes)
    return None if count < 0 else (points[first_rows[:count]], codes)


def find_support(points: Array) -> tuple[Array, Array]:
    """Find the distinct rows and their codes as `find_support_up_to` does, without a limit."""
    found = find_support_up_to(points, len(points))
    assert found is not None
    return found


@compiled
def _number_rows(bits: Array, slots: Array, first_rows: Array, codes: Array) -> int:
    """Fill `codes` with a number for each distinct row, using `slots` as an open hash table.

    `first_rows` receives the row at which each number first appears. Returns the count of distinct
    rows, or −1 if `first_rows` cannot hold them all.
    """
    count, mask = 0, len(slots) - 1
    for row in range(len(bits)):
        digest = np.uint64(0)
        for k in range(bits.shape[1]):
            digest ^= bits[row, k]
            digest = (digest ^ (digest >> _HALF_WORD)) * _HASH_MULTIPLIER
        slot = np.int64(digest >> _HALF_WORD) & mask
        while slots[slot] >= 0 and not _rows_equal(bits, row, first_rows[slots[slot]]):
            slot = (slot + 1) & mask
        if slots[slot] < 0:
            if count == len(first_rows):
                return -1
            slots[slot], first_rows[count] = count, row
            count += 1
        codes[row] = slots[slot]
    return count


@compiled
def _rows_equal(bits: Array, first: int, second: int) -> bool:
    difference = np.uint64(0)
    for k in range(bits.shape[1]):
        difference |= bits[first, k] ^ bits[second, k]
    return bool(difference == 0)
