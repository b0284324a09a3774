"""Randomly pivoted Cholesky (Díaz et al., arXiv:2304.12465): K ≈ FᵀF, for every ridge at once."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack

from distreg_dask.core.arrays import Array
from distreg_dask.core.products import along_columns, along_rows
from distreg_dask.core.solver.problem import Operator, System

_ROUNDS = 4


class LowRank:
    """A partial Cholesky factor F of the operator, pivoted among `rows`, that can be grown.

    F has the operator's precision, but is applied in float64: any F gives a valid preconditioner.
    """

    def __init__(self, operator: Operator, rows: Array, rng: np.random.Generator) -> None:
        self._operator, self._rng = operator, rng
        diagonal = operator.diagonal()
        self._scale = float(diagonal.max())
        self._unexplained = np.zeros_like(diagonal)
        self._unexplained[rows] = diagonal[rows]
        self._factor = np.empty((0, len(diagonal)), operator.dtype)
        self._gram = np.empty((0, 0))

    @property
    def rank(self) -> int:
        """The number of rows of F."""
        return len(self._factor)

    def grow(self, rank: int) -> None:
        """Draw pivots in proportion to what is unexplained, until `rank` or nothing is."""
        filled = self.rank
        factor = np.empty((rank, self._factor.shape[1]), self._factor.dtype)
        factor[:filled] = self._factor
        batch = max(32, -(-(rank - filled) // _ROUNDS))
        while filled < rank and (candidates := np.count_nonzero(self._unexplained)):
            chances = self._unexplained / self._unexplained.sum()
            count = min(batch, rank - filled, int(candidates))
            pivots = np.sort(self._rng.choice(len(chances), count, replace=False, p=chances))
            columns = self._operator.columns(pivots)
            # A pivot near the columns' own rounding would be divided by noise.
            noise = 100 * np.finfo(columns.dtype).eps * self._scale
            remainder = factor[:filled, pivots].T @ factor[:filled]
            np.subtract(columns, remainder, out=remainder)
            whitener = _whitener(remainder[:, pivots], noise).astype(factor.dtype)
            added = np.matmul(whitener, remainder, out=factor[filled : filled + len(whitener)])
            filled += len(added)
            self._unexplained -= np.einsum("ij,ij->j", added, added)
            self._unexplained[pivots] = 0
            self._unexplained[self._unexplained < 2 * noise] = 0
        self._factor = factor[:filled]
        self._gram = _gram(self._factor, np.arange(factor.shape[1]))

    def preconditioner(self, system: System) -> Callable[[Array], Array]:
        """An approximate inverse of a system's matrix, by the Woodbury identity."""
        factor, size = self._factor, self._factor.shape[1]
        gram = self._gram - _gram(factor, np.setdiff1d(np.arange(size), system.rows, True))
        # What F misses acts like more ridge. The floor keeps Woodbury's difference meaningful.
        shift = system.shift + self._unexplained[system.rows].mean()
        shift = max(shift, 1e-12 * np.trace(self._gram))
        whitener = _whitener(gram + shift * np.eye(len(gram)), 0.0)

        def apply(vectors: Array) -> Array:
            inner = along_rows(factor, system.spread(vectors, size)) @ whitener.T @ whitener
            result: Array = (vectors - along_columns(factor, inner)[:, system.rows]) / shift
            return result

        return apply


def _gram(factor: Array, columns: Array) -> Array:
    """FFᵀ over some columns, in float64."""
    gram = np.zeros((len(factor), len(factor)))
    for start in range(0, len(columns), 4096):
        part = factor.take(columns[start : start + 4096], axis=1).astype(np.float64, copy=False)
        gram += part @ part.T
    return gram


def _whitener(matrix: Array, noise: float) -> Array:
    """W with W·matrix·Wᵀ = I, and as many rows as the matrix has rank above `noise`."""
    if not len(matrix) or matrix.diagonal().max() <= noise:
        return np.empty((0, len(matrix)))
    lower, order, rank, _ = lapack.dpstrf(matrix, tol=noise, lower=True)
    inverse, _ = lapack.dtrtri(lower[:rank, :rank], lower=True)
    whitener = np.zeros((rank, len(matrix)))
    whitener[:, order[:rank] - 1] = np.tril(inverse)
    return whitener
