"""Randomly pivoted Cholesky (Díaz et al., arXiv:2304.12465): K ≈ FᵀF, for every ridge at once."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np
from scipy.linalg import lapack

from distreg_dask.core.arrays import Array
from distreg_dask.core.simd.products import along_columns, along_rows
from distreg_dask.core.solver.systems import (
    Operator,
    System,
    split_like,
    weighted_columns,
    weighted_masks,
)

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


class PivotedCholesky:
    """The preconditioner that a partial Cholesky `factor` of the operator gives. It can grow."""

    def __init__(self, operator: Operator, factor: Factor, rng: np.random.Generator) -> None:
        self._factor, self._rng, self._dtype = factor, rng, operator.dtype
        self._residual_diagonal = operator.diagonal().copy()
        # A pivot near the entries' own rounding would be divided by noise.
        self._noise = 100 * float(np.finfo(operator.dtype).eps * self._residual_diagonal.max())
        self._revision = factor.revision
        self._grams: dict[bytes, Array] = {}
        self._woodbury = WeakKeyDictionary[System, tuple[Array, float]]()

    @property
    def rank(self) -> int:
        """The number of rows of F."""
        return self._factor.rank

    def grow(self, rank: int, rows: Array) -> None:
        """Draw pivots among `rows` in proportion to the residual diagonal, until `rank` or 0."""
        batch, diagonal = max(32, -(-(rank - self.rank) // _ROUNDS)), self._residual_diagonal
        while self.rank < rank and (candidates := np.count_nonzero(weights := diagonal[rows])):
            count = min(batch, rank - self.rank, int(candidates))
            pivots = np.sort(self._rng.choice(rows, count, False, weights / weights.sum()))
            diagonal -= self._factor.extend(
                pivots, lambda matrix: _whitener(matrix, self._noise).astype(self._dtype)
            )
            diagonal[pivots] = 0
            diagonal[diagonal < 2 * self._noise] = 0

    def apply(self, systems: Sequence[System], vectors: Sequence[Array]) -> list[Array]:
        """Multiply each system's vectors by an approximate inverse of its matrix.

        This is the Woodbury identity, in which all the systems share two products with F.
        """
        if not self.rank:
            return list(vectors)
        size, given = len(self._residual_diagonal), list(zip(systems, vectors, strict=True))
        scattered = np.concatenate(
            [system.scatter(each * system.own_weights, size) for system, each in given]
        )
        inner = split_like(self._factor.along_rows(scattered), vectors)
        whiteners, shifts = zip(*self._woodbury_terms(systems), strict=True)
        solved = [each @ w.T @ w for each, w in zip(inner, whiteners, strict=True)]
        explained = split_like(self._factor.along_columns(np.concatenate(solved)), vectors)
        return [
            (each - part[:, system.rows]) * (system.own_weights / shift)
            for (system, each), part, shift in zip(given, explained, shifts, strict=True)
        ]

    def _woodbury_terms(self, systems: Sequence[System]) -> list[tuple[Array, float]]:
        """Return for each system a shift s, after the whitener of FFᵀ + sI over its rows."""
        if self._revision != self._factor.revision:
            self._revision = self._factor.revision
            self._grams.clear()
            self._woodbury.clear()
        for system in systems:
            if system not in self._woodbury:
                outside = np.ones(len(self._residual_diagonal), bool)
                whole = self._gram(weighted_masks(outside, system))
                outside[system.rows] = False
                gram = whole - (self._gram(weighted_masks(outside, system)) if outside.any() else 0)
                # The part of K that F misses acts like more ridge. Below the floor, the subtraction
                # in the Woodbury identity would leave only rounding.
                missed = self._residual_diagonal[system.rows] * system.own_weights
                shift = system.shift + missed.mean()
                shift = max(shift, 1e-12 * np.trace(whole))
                gram[np.diag_indices_from(gram)] += shift
                self._woodbury[system] = _whitener(gram, 0.0), shift
        return [self._woodbury[system] for system in systems]

    def _gram(self, mask: Array) -> Array:
        if (key := mask.tobytes()) not in self._grams:
            # Only the first, which is over all the columns, and the latest are kept.
            self._grams = dict(islice(self._grams.items(), 1)) | {key: self._factor.gram(mask)}
        return self._grams[key]


def squared_column_norms(matrix: Array) -> Array:
    """Return what some rows of F explain of the operator's diagonal."""
    return np.asarray(np.einsum("ij,ij->j", matrix, matrix))


def _whitener(matrix: Array, noise: float) -> Array:
    """Return W with W·matrix·Wᵀ = I. It has as many rows as the matrix has rank above `noise`."""
    if not len(matrix) or matrix.diagonal().max() <= noise:
        return np.empty((0, len(matrix)))
    lower, order, rank, _ = lapack.dpstrf(matrix, tol=noise, lower=True)
    inverse, _ = lapack.dtrtri(lower[:rank, :rank], lower=True)
    whitener = np.zeros((rank, len(matrix)))
    whitener[:, order[:rank] - 1] = np.tril(inverse)
    return whitener
