"""Randomly pivoted Cholesky (Díaz et al., arXiv:2304.12465): K ≈ FᵀF, for every ridge at once."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from scipy.linalg import lapack

from distreg_dask.core.arrays import Array
from distreg_dask.core.simd.products import along_columns, along_rows
from distreg_dask.core.solver.systems import Operator, weighted_columns

_ROUNDS = 4  # Pivots are drawn in this many batches, each of which costs trips to the workers.
# A function of a matrix A, which returns W with W·A·Wᵀ = I.
Whiten = Callable[[Array], Array]


class Factor(Protocol):
    """The (r, n) matrix F, wherever it is held.

    F has the operator's precision, but is applied in float64: any F gives a valid preconditioner.

    Attributes
    ----------
    rank : r
    revision : a number that changes whenever an entry may have, if only by rounding
    """

    rank: int
    revision: int

    def extend(self, pivots: Array, whiten: Whiten) -> Array:
        """Append the rows W·R, where R is ``(K − FᵀF)[pivots]`` and W whitens ``R[:, pivots]``.

        Returns the (n,) squared norms of the new rows' columns.
        """

    def gram(self, mask: Array) -> Array:
        """Return FFᵀ over the columns of a mask, which may have weights, in float64."""

    def along_rows(self, vectors: Array) -> Array:
        """Return ``vectors @ Fᵀ``."""

    def along_columns(self, vectors: Array) -> Array:
        """Return ``vectors @ F``."""

    def transposed(self) -> Array:
        """Return Fᵀ, as one C-ordered array in this process."""


class DenseFactor:
    """A `Factor` that is one array in this process."""

    def __init__(self, operator: Operator) -> None:
        self._operator, self._matrix = operator, np.empty((0, operator.size), operator.dtype)
        self.rank = self.revision = 0

    def extend(self, pivots: Array, whiten: Whiten) -> Array:
        remainder = self._operator.columns(pivots) - self._matrix[:, pivots].T @ self._matrix
        added = whiten(remainder[:, pivots]) @ remainder
        self._matrix = np.concatenate([self._matrix, added])
        self.rank, self.revision = len(self._matrix), self.revision + 1
        return squared_column_norms(added)

    def gram(self, mask: Array) -> Array:
        columns = weighted_columns(self._matrix, mask)
        return np.asarray(columns @ columns.T)

    def along_rows(self, vectors: Array) -> Array:
        return along_rows(self._matrix, vectors)

    def along_columns(self, vectors: Array) -> Array:
        return along_columns(self._matrix, vectors)

    def transposed(self) -> Array:
        return np.ascontiguousarray(self._matrix.T)


class PivotedCholesky:
    """A partial Cholesky `factor` of the operator, which can grow.

    Attributes
    ----------
    missed : the (n,) diagonal of K − FᵀF
    next_eigenvalue : an estimate of the largest eigenvalue of K − FᵀF, from F's latest rows
    """

    def __init__(self, operator: Operator, factor: Factor, rng: np.random.Generator) -> None:
        self.factor, self._rng, self._dtype = factor, rng, operator.dtype
        self.missed, self.next_eigenvalue = operator.diagonal().copy(), np.inf
        # A pivot near the entries' own rounding would be divided by noise.
        self._noise = 100 * float(np.finfo(operator.dtype).eps * self.missed.max())

    def grow(self, rank: int, rows: Array) -> None:
        """Draw pivots among `rows` in proportion to what is `missed`, until `rank` or nothing."""
        factor, missed = self.factor, self.missed
        batch = max(32, -(-(rank - factor.rank) // _ROUNDS))
        while factor.rank < rank and (candidates := np.count_nonzero(weights := missed[rows])):
            count = min(batch, rank - factor.rank, int(candidates))
            pivots = np.sort(self._rng.choice(rows, count, False, weights / weights.sum()))
            explained = factor.extend(
                pivots, lambda matrix: whitener(matrix, self._noise).astype(self._dtype)
            )
            missed -= explained
            missed[pivots] = 0
            missed[missed < 2 * self._noise] = 0
            self.next_eigenvalue = min(float(explained.sum()) / count, float(missed[rows].sum()))


def squared_column_norms(matrix: Array) -> Array:
    """Return what some rows of F explain of the operator's diagonal."""
    return np.asarray(np.einsum("ij,ij->j", matrix, matrix))


def whitener(matrix: Array, noise: float) -> Array:
    """Return W with W·matrix·Wᵀ = I. It has as many rows as the matrix has rank above `noise`."""
    if not len(matrix) or matrix.diagonal().max() <= noise:
        return np.empty((0, len(matrix)))
    lower, order, rank, _ = lapack.dpstrf(matrix, tol=noise, lower=True)
    inverse, _ = lapack.dtrtri(lower[:rank, :rank], lower=True)
    rows = np.zeros((rank, len(matrix)))
    rows[:, order[:rank] - 1] = np.tril(inverse)
    return rows
