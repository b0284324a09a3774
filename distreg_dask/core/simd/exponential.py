"""Exponentials that Numba can vectorise inside a loop, which it cannot do with `np.exp`."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from distreg_dask.core.jit import compiled

UNDERFLOW = -690.0  # Below this the result is 0, well before slow subnormal numbers begin.

_LOG_2 = math.log(2)
_EVEN = tuple(1 / math.factorial(power) for power in range(12, -1, -2))
_ODD = tuple(1 / math.factorial(power) for power in range(11, 0, -2))
# This polynomial, highest power first, is 2ˣ on [−½, ½] to within 6e-9. It interpolates at the
# Chebyshev nodes.
_EXP2_SERIES = tuple(
    map(np.float32, (1.5461489e-4, 1.3390963e-3, 9.618057e-3, 5.550357e-2, 0.24022651, _LOG_2, 1))
)


@intrinsic  # type: ignore[untyped-decorator]
def _float_from_bits(typing_context: Any, bits: Any) -> Any:
    """``_float_from_bits(bits)`` reinterprets an integer as the float of the same width."""
    real = types.float32 if bits.bitwidth == 32 else types.float64

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(real))

    return real(bits), generate


@compiled
def fast_exp(exponent: float) -> float:
    """Compute exp(x) for x ≤ 0 to a relative error of (3 + |x|)·2⁻⁵², or 0 below `UNDERFLOW`."""
    clipped = UNDERFLOW if exponent < UNDERFLOW else exponent
    binary_exponent = np.rint(clipped * (1 / _LOG_2))
    remainder = clipped - binary_exponent * _LOG_2
    # The Taylor series is split into even and odd terms, which the processor can overlap.
    square, even, odd = remainder * remainder, _EVEN[0], _ODD[0]
    for coefficient in _EVEN[1:]:
        even = even * square + coefficient
    for coefficient in _ODD[1:]:
        odd = odd * square + coefficient
    power: float = _float_from_bits((np.int32(binary_exponent) + 1023) << 52)
    return 0.0 if exponent < UNDERFLOW else (even + remainder * odd) * power


@compiled
def fast_exp32(exponent: np.float32) -> np.float32:
    """Compute exp(x) for x ≤ 0 in float32, clipped below at 2⁻⁶⁰ to avoid subnormal numbers."""
    scaled = exponent * np.float32(1 / _LOG_2)
    clipped = np.float32(-60) if scaled < np.float32(-60) else scaled
    binary_exponent = np.rint(clipped)
    remainder, value = clipped - binary_exponent, _EXP2_SERIES[0]
    for coefficient in _EXP2_SERIES[1:]:
        value = value * remainder + coefficient
    power: np.float32 = _float_from_bits(
        np.int32(np.int32(binary_exponent + np.float32(127)) << 23)
    )
    return np.float32(value * power)
