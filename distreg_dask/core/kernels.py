"""The outer kernels, which turn squared distances between embedded bags into similarities."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from distreg_dask.core.arrays import Array
from distreg_dask.core.hilbert import Joint
from distreg_dask.core.jit import compiled
from distreg_dask.core.simd.exponential import fast_exp, fast_exp32

KERNELS = ("gaussian", "laplace", "matern32", "matern52", "cauchy", "linear")

# Each entry is (rate, linear, quadratic), for (1 + s·linear + s²·quadratic)·exp(−s) at s = rate·r.
_MATERN = {
    "laplace": (1.0, 0.0, 0.0),
    "matern32": (math.sqrt(3), 1.0, 0.0),
    "matern52": (math.sqrt(5), 1.0, 1 / 3),
}
_MATERN_CUTOFF = 700.0  # Beyond this s, every Matérn kernel is 0 to within rounding.


@dataclass(frozen=True)
class Kernel:
    """A kernel between bags, as a function of r = distance / `length_scale`.

    ``gaussian`` is exp(−r²), ``laplace`` is exp(−r), and ``cauchy`` is 1 / (1 + r²). ``matern32``
    and ``matern52`` are the Matérn kernels of smoothness 3/2 and 5/2. ``linear`` is the inner
    product divided by ``length_scale²``.
    """

    name: str
    length_scale: float

    def apply(
        self, squared: Array, row_norms: Array, column_norms: Array, out: Array | None = None
    ) -> Array:
        """Compute the kernel from (n, m) `squared` distances, in their precision.

        Only ``linear`` uses the (n,) and (m,) squared norms. To work in place, pass `squared` as
        `out`.
        """
        if out is None:
            out = np.array(squared, order="C")
        elif out is not squared:
            out[...] = squared
        scale, real = self.length_scale**-2, out.dtype.type
        entries = np.reshape(out, -1, copy=False)
        if self.name == "linear":
            _linear(out, row_norms, column_norms, scale)
        elif self.name == "cauchy":
            _cauchy(entries, real(scale), real(1))
        elif self.name == "gaussian":
            _gaussian(entries, real(-scale))
        else:
            rate, linear, quadratic = _MATERN[self.name]
            _matern(
                entries, tuple(map(real, (scale * rate**2, 1, linear, quadratic, _MATERN_CUTOFF)))
            )
        return out

    def to_slopes(self, squared: Array, values: Array, floors: Array) -> None:
        """Replace (n, m) `squared` distances with the derivative in them of the kernel's `values`.

        The norms are held. The Laplace kernel has a cusp where two bags are the same, and its
        slopes there cancel, so a distance of at most its row's entry of `floors` gets a slope of 0.
        """
        scale = self.length_scale**-2
        if self.name in _MATERN:
            rate, linear, quadratic = _MATERN[self.name]
            _matern_slopes(squared, values, floors, scale * rate**2, linear, quadratic)
        elif self.name == "linear":
            squared[...] = -scale / 2
        else:
            np.multiply(values if self.name == "gaussian" else values**2, -scale, out=squared)

    def between(self, rows: Joint, columns: Joint, dtype: DTypeLike) -> Array:
        """Compute the (n, m) kernel matrix between two sets of embedded bags.

        The kernel is applied to each strip of distances while it is still in the CPU's cache.
        """
        tile = np.empty((len(rows), len(columns)), dtype)
        row_norms, column_norms = rows.squared_norms(), columns.squared_norms()
        for strip in rows.fill(columns, tile):
            squared = tile[strip]
            self.apply(squared, row_norms[strip], column_norms, out=squared)
        return tile

    def diagonal(self, norms: Array) -> Array:
        """Return the kernel of each bag with itself, given the bags' (n,) squared `norms`."""
        return norms / self.length_scale**2 if self.name == "linear" else np.ones(len(norms))


@compiled
def _gaussian(entries: Array, rate: Any) -> None:
    """Replace each entry x with exp(rate·x).

    The two halves of the array are processed together. One exponential is a chain of dependent
    instructions, and a second chain keeps the processor busy while the first one waits.
    """
    half = len(entries) // 2
    front, back = entries[:half], entries[half:]
    for i in range(half):
        one, other = front[i], back[i]
        front[i], back[i] = _fast_exp(one * rate), _fast_exp(other * rate)
    if len(back) > half:
        back[half] = _fast_exp(back[half] * rate)


@compiled
def _matern(entries: Array, shape: tuple[Any, ...]) -> None:
    scale, one, linear, quadratic, cutoff = shape
    for i in range(len(entries)):
        s = np.sqrt(entries[i] * scale)
        s = s if s < cutoff else cutoff
        entries[i] = _fast_exp(-s) * (one + s * (linear + s * quadratic))


@compiled
def _matern_slopes(
    squared: Array, values: Array, floors: Array, scale: float, linear: float, quadratic: float
) -> None:
    for i in range(len(squared)):
        for j in range(squared.shape[1]):
            s = np.sqrt(squared[i, j] * scale)
            above = linear - 1 + s * (2 * quadratic - linear - quadratic * s)
            slope = scale / 2 * values[i, j] * above / (s * (1 + s * (linear + s * quadratic)))
            squared[i, j] = slope if squared[i, j] > floors[i] else 0.0


@compiled
def _fast_exp(exponent: Any) -> Any:
    if isinstance(exponent, np.float32):
        return fast_exp32(exponent)
    return fast_exp(exponent)


@compiled
def _cauchy(entries: Array, scale: Any, one: Any) -> None:
    for i in range(len(entries)):
        entries[i] = one / (one + entries[i] * scale)


@compiled
def _linear(squared: Array, rows: Array, columns: Array, scale: float) -> None:
    for i in range(squared.shape[0]):
        for j in range(squared.shape[1]):
            squared[i, j] = (rows[i] + columns[j] - squared[i, j]) * (0.5 * scale)
