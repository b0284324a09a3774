"""Array vocabulary shared by the whole package."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# Lets loops vectorise, but keeps NaN and infinity meaningful so that they can be reported.
_REORDER = {"reassoc", "contract", "arcp", "nsz"}


def compiled(function: Function) -> Function:
    """Compile a loop with Numba: cached on disk, free of the GIL, sums in any order."""
    jit = numba.njit(cache=True, nogil=True, fastmath=_REORDER, error_model="numpy")
    return cast(Function, jit(function))


def inlined(function: Function) -> Function:
    """The same for a helper of inner loops, where a call would count references to its arrays."""
    jit = numba.njit(inline="always", fastmath=_REORDER, error_model="numpy")
    return cast(Function, jit(function))


def offsets_of(sizes: Array) -> Array:
    """The n + 1 boundaries of consecutive runs of the given sizes."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def ranges(starts: Array, sizes: Array) -> Array:
    """The concatenation of ``arange(start, start + size)`` over all pairs."""
    offsets = offsets_of(sizes)
    rows: Array = np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])
    return rows


def batches(costs: Array, limit: float) -> Iterator[slice]:
    """Cut a sequence into runs that cost at most `limit`; a dearer item stands alone."""
    spent = offsets_of(costs)
    start = 0
    while start < len(costs):
        stop = max(start + 1, int(np.searchsorted(spent, spent[start] + limit, "right")) - 1)
        yield slice(start, stop)
        start = stop
