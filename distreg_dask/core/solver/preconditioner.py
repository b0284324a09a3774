"""Randomly pivoted Cholesky (Díaz et al., arXiv:2304.12465): K ≈ FᵀF, for every ridge at once."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import lapack

from distreg_dask.core.arrays import Array
from distreg_dask.core.simd.products import along_columns, along_rows
from distreg_dask.core.solver.systems import Operator, System

# A function like `map`, which may share the work among threads.
ThreadMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

_ROUNDS = 4  # Pivots are drawn in this many batches, each of which costs a trip to the workers.
STRIP = 2048  # Columns of the factor that a thread takes at once.


class PivotedCholesky:
    """A partial Cholesky factor F of the operator, pivoted among `rows`, that can be grown.

    F has the operator's precision, but is applied in float64: any F gives a valid preconditioner.
    """

    def __init__(
        self,
        operator: Operator,
        rows: Array,
        rng: np.random.Generator,
        thread_map:
        # A function like `map`, which may share the work among threads.
        ThreadMap = map,
    ) -> None:
        self._operator, self._rng, self._thread_map = operator, rng, thread_map
        diagonal = operator.diagonal()
        self._scale = float(diagonal.max())
        self._residual_diagonal = np.zeros_like(diagonal)
        self._residual_diagonal[rows] = diagonal[rows]
        self._factor = np.empty((0, len(diagonal)), operator.dtype)
        self._gram = np.empty((0, 0))

    @property
    def rank(self) -> int:
        """The number of rows of F."""
        return len(self._factor)

    def grow(self, rank: int) -> None:
        """Draw pivots in proportion to the residual diagonal, until `rank` or until that is 0."""
        filled = self.rank
        factor = np.empty((rank, self._factor.shape[1]), self._factor.dtype)
        factor[:filled] = self._factor
        batch = max(32, -(-(rank - filled) // _ROUNDS))
        while filled < rank and (candidates := np.count_nonzero(self._residual_diagonal)):
            probabilities = self._residual_diagonal / self._residual_diagonal.sum()
            count = min(batch, rank - filled, int(candidates))
            pivots = np.sort(
                self._rng.choice(len(probabilities), count, replace=False, p=probabilities)
            )
            columns = self._operator.columns(pivots)
            # A pivot near the columns' own rounding would be divided by noise.
            noise = 100 * np.finfo(columns.dtype).eps * self._scale
            known = factor[:filled, pivots]
            whitener = _whitener(columns[:, pivots] - known.T @ known, noise).astype(factor.dtype)
            grown = factor[: (filled := filled + len(whitener))]
            extend = partial(_extend, grown, known, whitener, columns)
            self._residual_diagonal -= np.concatenate(
                list(self._thread_map(extend, _strips(len(probabilities))))
            )
            self._residual_diagonal[pivots] = 0
            self._residual_diagonal[self._residual_diagonal < 2 * noise] = 0
        self._factor = factor[:filled]
        self._gram = self._gram_over(np.arange(factor.shape[1]))

    def preconditioner(self, system: System) -> Callable[[Array], Array]:
        """Return an approximate inverse of a system's matrix, by the Woodbury identity."""
        factor, size = self._factor, self._factor.shape[1]
        gram = self._gram - self._gram_over(np.setdiff1d(np.arange(size), system.rows, True))
        # The part of K that F misses acts like more ridge. Below the floor, the subtraction in the
        # Woodbury identity would leave only rounding.
        shift = system.shift + self._residual_diagonal[system.rows].mean()
        shift = max(shift, 1e-12 * np.trace(self._gram))
        whitener = _whitener(gram + shift * np.eye(len(gram)), 0.0)

        def apply(vectors: Array) -> Array:
            inner = along_rows(factor, system.scatter(vectors, size)) @ whitener.T @ whitener
            result: Array = (vectors - along_columns(factor, inner)[:, system.rows]) / shift
            return result

        return apply

    def _gram_over(self, columns: Array) -> Array:
        """Return FFᵀ over some columns, in float64."""

        def strip_product(strip: slice) -> Array:
            part = self._factor.take(columns[strip], axis=1).astype(np.float64, copy=False)
            product: Array = part @ part.T
            return product

        gram = np.zeros((self.rank, self.rank))
        for product in self._thread_map(strip_product, _strips(len(columns))):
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
    """Return W with W·matrix·Wᵀ = I. It has as many rows as the matrix has rank above `noise`."""
    if not len(matrix) or matrix.diagonal().max() <= noise:
        return np.empty((0, len(matrix)))
    lower, order, rank, _ = lapack.dpstrf(matrix, tol=noise, lower=True)
    inverse, _ = lapack.dtrtri(lower[:rank, :rank], lower=True)
    whitener = np.zeros((rank, len(matrix)))
    whitener[:, order[:rank] - 1] = np.tril(inverse)
    return whitener
