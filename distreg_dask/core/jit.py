"""The decorators that compile the package's inner loops with Numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# These fast-math flags let loops vectorise. The flags that assume finite values are left out, so
# that NaN and infinity can still be detected and reported.
_REORDER = {"reassoc", "contract", "arcp", "nsz"}


def compiled(function: Function) -> Function:
    """Compile a function with Numba on first use, and cache the machine code on disk.

    The function releases the GIL, and the compiler may reorder its floating-point arithmetic.
    """
    jit = numba.njit(cache=True, nogil=True, fastmath=_REORDER, error_model="numpy")
    return cast(Function, jit(function))


def compiled_strictly(function: Function) -> Function:
    """Compile like `compiled`, but keep the floating-point operations in the order written."""
    return cast(Function, numba.njit(cache=True, nogil=True)(function))


def inlined(function: Function) -> Function:
    """Compile a helper into each of its callers.

    Use this inside inner loops, where a call would update the reference counts of its arrays.
    """
    jit = numba.njit(inline="always", fastmath=_REORDER, error_model="numpy")
    return cast(Function, jit(function))
