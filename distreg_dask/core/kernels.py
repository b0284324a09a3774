"""The outer kernels: from squared distances between bags to similarities."""

import math
from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array, compiled
from distreg_dask.core.exponential import decay, single_decay

KERNELS = ("gaussian", "laplace", "matern32", "matern52", "cauchy", "linear")

# Each of these is (1 + s·linear + s²·quadratic)·exp(−s), with s = rate·r.
_MATERN = {
    "laplace": (1.0, 0.0, 0.0),
    "matern32": (math.sqrt(3), 1.0, 0.0),
    "matern52": (math.sqrt(5), 1.0, 1 / 3),
}
_FAR = 700.0  # Beyond this s, every one of them is 0 to within rounding.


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
        if out is None:
            out = np.array(squared, order="C")
        elif out is not squared:
            out[...] = squared
        scale = self.length_scale**-2
        if self.name == "linear":
            _linear(out, row_norms, column_norms, scale)
        elif self.name == "cauchy":
            out *= scale
            out += 1
            np.reciprocal(out, out=out)
        else:
            rate, linear, quadratic = _MATERN.get(self.name, (1.0, 0.0, 0.0))
            shape = np.array([scale * rate**2, 1, linear, quadratic, _FAR], out.dtype)
            _matern(np.reshape(out, -1, copy=False), shape, self.name in _MATERN)
        return out

    def diagonal(self, norms: Array) -> Array:
        """Each bag's kernel with itself."""
        return norms / self.length_scale**2 if self.name == "linear" else np.ones(len(norms))


@compiled
def _matern(squared: Array, shape: Array, root: bool) -> None:
    """In place, the Gaussian kernel or, with `root`, a Matérn one."""
    scale, one, linear, quadratic = shape[0], shape[1], shape[2], shape[3]
    for i in range(len(squared)):
        s = np.sqrt(squared[i] * scale) if root else squared[i] * scale
        s = s if s < shape[4] else shape[4]
        if isinstance(s, np.float32):
            squared[i] = single_decay(-s) * (one + s * (linear + s * quadratic))
        else:
            squared[i] = decay(-s) * (one + s * (linear + s * quadratic))


@compiled
def _linear(squared: Array, rows: Array, columns: Array, scale: float) -> None:
    for i in range(squared.shape[0]):
        for j in range(squared.shape[1]):
            squared[i, j] = (rows[i] + columns[j] - squared[i, j]) * (0.5 * scale)
