"""The `Array` type, and index arithmetic for ragged arrays."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def offsets_of(sizes: Array) -> Array:
    """Return the n + 1 boundaries of n consecutive runs of the given sizes, starting at 0."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def ranges(starts: Array, sizes: Array) -> Array:
    """Return the concatenation of ``arange(start, start + size)`` for each start and size."""
    offsets = offsets_of(sizes)
    rows: Array = np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])
    return rows


def runs_of(numbers: Array) -> Array:
    """Return the first number and the length of each run of consecutive numbers, as (k, 2)."""
    starts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
    return np.column_stack([numbers[starts], np.diff(starts, append=len(numbers))])


def batches(costs: Array, limit: float) -> Iterator[slice]:
    """Yield slices that cut a sequence into runs whose `costs` sum to at most `limit`.

    An item that costs more than `limit` by itself gets a slice of its own.
    """
    cumulative = offsets_of(costs)
    start = 0
    while start < len(costs):
        fitting = int(np.searchsorted(cumulative, cumulative[start] + limit, "right")) - 1
        stop = max(start + 1, fitting)
        yield slice(start, stop)
        start = stop


def row_by_row(rows: Array, vectors: Array) -> Array:
    """Return ``rows @ vectors.T``. Unlike BLAS, this rounds a row alike in a batch of any size."""
    return np.asarray(np.einsum("ik,jk->ij", *map(np.ascontiguousarray, (rows, vectors))))
