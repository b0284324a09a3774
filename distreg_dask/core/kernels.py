"""The outer kernels: from squared distances between bags to similarities."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from distreg_dask.core.arrays import Array, compiled

KERNELS = ("gaussian", "laplace", "matern32", "matern52", "cauchy", "linear")

# Each of these is (1 + s·linear + s²·quadratic)·exp(−s), with s = rate·r.
_MATERN = {
    "laplace": (1.0, 0.0, 0.0),
    "matern32": (math.sqrt(3), 1.0, 0.0),
    "matern52": (math.sqrt(5), 1.0, 1 / 3),
}


@dataclass(frozen=True)
class Kernel:
    """A function of r = distance / `length_scale`.

    ``gaussian`` is exp(−r²), ``laplace`` exp(−r), ``cauchy`` 1 / (1 + r²), and ``linear`` the
    inner product over ``length_scale²``.
    """

    name: str
    length_scale: float

    def apply(
        self, squared: Array, row_norms: Array, column_norms: Array, out: Array | None = None
    ) -> Array:
        """The kernel of (n, m) `squared` distances, in their precision. `out` may be `squared`.

        Only ``linear`` uses the (n,) and (m,) squared norms.
        """
        squared = np.ascontiguousarray(squared)
        out = np.empty_like(squared) if out is None else out
        scale = self.length_scale**-2
        if self.name == "linear":
            _linear(squared, row_norms, column_norms, scale, out)
        elif self.name == "cauchy":
            np.reciprocal(squared * scale + 1, out=out)
        else:
            rate, linear, quadratic = _MATERN.get(self.name, (1.0, 0.0, 0.0))
            shape = np.array([scale * rate**2, linear, quadratic], squared.dtype)
            root = self.name in _MATERN
            series, numbers, bits = _EXPONENTIAL[squared.itemsize]
            _decay(squared.reshape(-1), root, shape, series, numbers, bits, out.reshape(-1))
        return out

    def diagonal(self, norms: Array) -> Array:
        """Each bag's kernel with itself."""
        return norms / self.length_scale**2 if self.name == "linear" else np.ones(len(norms))


def _exponential(real: Any, whole: Any, degree: int) -> tuple[Any, ...]:
    """What `_decay` needs to take exp in one precision. Tuples, so that their loops unroll."""
    info = np.finfo(real)
    series = tuple(real((-math.log(2)) ** k / math.factorial(k)) for k in range(degree, -1, -1))
    # Flooring the result far above the subnormals keeps later products at full speed.
    numbers = tuple(real(x) for x in (1 / math.log(2), -info.minexp // 2, 0.5, 1))
    return series, numbers, np.array([1 - info.minexp, 1 << info.nmant], whole)


_EXPONENTIAL = {
    4: _exponential(np.float32, np.int32, 7),
    8: _exponential(np.float64, np.int64, 13),
}
_STRIP = 1024


@compiled
def _decay(
    squared: Array, root: bool, shape: Array, series: Any, numbers: Any, bits: Array, out: Array
) -> None:
    """The Gaussian and Matérn kernels, by a polynomial that vectorises where libm's exp cannot.

    exp(−s) = 2^−k · 2^−f with k whole and |f| ≤ ½; 2^−k is written straight into float bits.
    """
    scale, linear, quadratic = shape[0], shape[1], shape[2]
    log2_e, floor, half, one = numbers
    bias, unit = bits[0], bits[1]
    fractions = np.empty(_STRIP, squared.dtype)
    exponents = np.empty(_STRIP, bits.dtype)
    powers = exponents.view(squared.dtype)
    for start in range(0, len(squared), _STRIP):
        source, target = squared[start : start + _STRIP], out[start : start + _STRIP]
        for i in range(len(source)):
            s = source[i] * scale
            t = min((np.sqrt(s) if root else s) * log2_e, floor)
            s = t / log2_e
            k = np.floor(t + half)
            value = series[0]
            for term in series[1:]:
                value = value * (t - k) + term
            fractions[i] = value * (one + s * (linear + s * quadratic))
            exponents[i] = (bias - np.int32(k)) * unit
        for i in range(len(source)):
            target[i] = fractions[i] * powers[i]


@compiled
def _linear(squared: Array, rows: Array, columns: Array, scale: float, out: Array) -> None:
    for i in range(squared.shape[0]):
        for j in range(squared.shape[1]):
            out[i, j] = (rows[i] + columns[j] - squared[i, j]) * (0.5 * scale)
