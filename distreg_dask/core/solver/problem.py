"""What the solver sees. Vectors are rows throughout: k of them make a (k, n) array."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from distreg_dask.core.arrays import Array


class Operator(Protocol):
    """A symmetric positive semi-definite (n, n) matrix K, wherever its entries come from."""

    dtype: str

    def multiply(self, vectors: Array) -> Array:
        """``vectors @ K``, in float64. One call is one pass over the matrix."""

    def diagonal(self) -> Array:
        """The (n,) diagonal."""

    def columns(self, indices: Array) -> Array:
        """``K[indices]``, of shape (len(indices), n), in the precision `dtype`."""


@dataclass(frozen=True, eq=False)
class System:
    """(K + mλI)α = y on m of the operator's rows, for k right-hand sides.

    Attributes
    ----------
    rows : (m,) int array
    targets : (k, m) array
    ridge : λ
    tolerance : the largest ‖y − (K + mλI)α‖ / ‖y‖ that counts as solved
    start : (k, m) array or None
        A guess at α.
    """

    rows: Array
    targets: Array
    ridge: float
    tolerance: float
    start: Array | None = None

    @property
    def shift(self) -> float:
        """mλ."""
        return len(self.rows) * self.ridge

    def spread(self, vectors: Array, size: int) -> Array:
        """Vectors over `rows` as vectors over all the operator's rows, zero elsewhere."""
        full = np.zeros((len(vectors), size))
        full[:, self.rows] = vectors
        return full
