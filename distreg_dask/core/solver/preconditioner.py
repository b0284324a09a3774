"""Randomly pivoted Cholesky (Díaz et al., arXiv:2304.12465): K ≈ FᵀF, for every ridge at once."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import lapack

from distreg_dask.core.arrays import Array
from distreg_dask.core.simd.products import along_columns, along_rows
from distreg_dask.core.solver.problem import Operator, System

Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

_ROUNDS = 4
STRIP = 2048  # Columns of the factor that a thread takes at once.


class PivotedCholesky:
    """A partial Cholesky factor F of the operator, pivoted among `rows`, that can be grown.

    F has the operator's precision, but is applied in float64: any F gives a valid preconditioner.
    """

    def __init__(
        self, operator: Operator, rows: Array, rng: np.random.Generator, spread: Spread = map
    ) -> None:
        self._operator, self._rng, self._spread = operator, rng, spread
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
            known = factor[:filled, pivots]
            whitener = _whitener(columns[:, pivots] - known.T @ known, noise).astype(factor.dtype)
            grown = factor[: (filled := filled + len(whitener))]
            extend = partial(_extend, grown, known, whitener, columns)
            self._unexplained -= np.concatenate(list(self._spread(extend, _strips(len(chances)))))
            self._unexplained[pivots] = 0
            self._unexplained[self._unexplained < 2 * noise] = 0
        self._factor = factor[:filled]
        self._gram = self._gram_over(np.arange(factor.shape[1]))

    def preconditioner(self, system: System) -> Callable[[Array], Array]:
        """An approximate inverse of a system's matrix, by the Woodbury identity."""
        factor, size = self._factor, self._factor.shape[1]
        gram = self._gram - self._gram_over(np.setdiff1d(np.arange(size), system.rows, True))
        # What F misses acts like more ridge. The floor keeps Woodbury's difference meaningful.
        shift = system.shift + self._unexplained[system.rows].mean()
        shift = max(shift, 1e-12 * np.trace(self._gram))
        whitener = _whitener(gram + shift * np.eye(len(gram)), 0.0)

        def apply(vectors: Array) -> Array:
            inner = along_rows(factor, system.spread(vectors, size)) @ whitener.T @ whitener
            result: Array = (vectors - along_columns(factor, inner)[:, system.rows]) / shift
            return result

        return apply

    def _gram_over(self, columns: Array) -> Array:
        """FFᵀ over some columns, in float64."""

        def share(strip: slice) -> Array:
            part = self._factor.take(columns[strip], axis=1).astype(np.float64, copy=False)
            product: Array = part @ part.T
            return product

        gram = np.zeros((self.rank, self.rank))
        for product in self._spread(share, _strips(len(columns))):
            gram += product
        return gram


def _strips(count: int) -> list[slice]:
    return [slice(start, start + STRIP) for start in range(0, count, STRIP)]


def _extend(factor: Array, known: Array, whitener: Array, columns: Array, strip: slice) -> Array:
    """Fill in a strip of the factor's last rows, and return what they explain of the diagonal."""
    remainder = columns[:, strip] - known.T @ factor[: len(known), strip]
    added = np.matmul(whitener, remainder, out=factor[len(known) :, strip])
    explained: Array = np.einsum("ij,ij->j", added, added)
    return explained


def _whitener(matrix: Array, noise: float) -> Array:
    """W with W·matrix·Wᵀ = I, and as many rows as the matrix has rank above `noise`."""
    if not len(matrix) or matrix.diagonal().max() <= noise:
        return np.empty((0, len(matrix)))
    lower, order, rank, _ = lapack.dpstrf(matrix, tol=noise, lower=True)
    inverse, _ = lapack.dtrtri(lower[:rank, :rank], lower=True)
    whitener = np.zeros((rank, len(matrix)))
    whitener[:, order[:rank] - 1] = np.tril(inverse)
    return whitener
