"""Exponentials that compiled loops can vectorise, which the C library's are not."""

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
# 2ˣ on [−½, ½] to within 6e-9, fitted at Chebyshev's nodes. Highest power first.
_SINGLE_SERIES = tuple(
    map(np.float32, (1.5461489e-4, 1.3390963e-3, 9.618057e-3, 5.550357e-2, 0.24022651, _LOG_2, 1))
)


@intrinsic  # type: ignore[untyped-decorator]
def _from_bits(typing_context: Any, bits: Any) -> Any:
    real = types.float32 if bits.bitwidth == 32 else types.float64

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(real))

    return real(bits), generate


@compiled
def fast_exp(exponent: float) -> float:
    """exp(x) for x ≤ 0, to a relative error of (3 + |x|)·2⁻⁵², and 0 below `UNDERFLOW`."""
    bounded = UNDERFLOW if exponent < UNDERFLOW else exponent
    halvings = np.rint(bounded * (1 / _LOG_2))
    rest = bounded - halvings * _LOG_2
    # Taylor's series, in two halves that the processor can overlap.
    square, even, odd = rest * rest, _EVEN[0], _ODD[0]
    for coefficient in _EVEN[1:]:
        even = even * square + coefficient
    for coefficient in _ODD[1:]:
        odd = odd * square + coefficient
    power: float = _from_bits((np.int32(halvings) + 1023) << 52)
    return 0.0 if exponent < UNDERFLOW else (even + rest * odd) * power


@compiled
def fast_exp32(exponent: np.float32) -> np.float32:
    """The same in float32, eight at a time. It stops falling at 2⁻⁶⁰, far above the subnormals."""
    scaled = exponent * np.float32(1 / _LOG_2)
    bounded = np.float32(-60) if scaled < np.float32(-60) else scaled
    halvings = np.rint(bounded)
    rest, value = bounded - halvings, _SINGLE_SERIES[0]
    for coefficient in _SINGLE_SERIES[1:]:
        value = value * rest + coefficient
    power: np.float32 = _from_bits(np.int32(np.int32(halvings + np.float32(127)) << 23))
    return np.float32(value * power)
