"""The approximate inverses that make conjugate gradients converge in few passes.

Each is made when a system first needs a step, or when `finds_hard` is asked, and then serves all
later solves on the same operator.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np
from scipy.linalg import cho_solve
from scipy.sparse import csr_array, diags_array

from distreg_dask.core.arrays import Array
from distreg_dask.core.solver.cholesky import shifted_cholesky
from distreg_dask.core.solver.pivoted_cholesky import Factor, PivotedCholesky, whitener
from distreg_dask.core.solver.systems import Operator, System, by_rows, split_like, weighted_masks
from distreg_dask.core.solver.vecchia import Neighbourhoods, neighbourhood_bytes

_MOST_DIRECT_BAGS = 4096
_RANK_GROWTH = 3
# A solve takes about 8√κ passes, where κ is the condition number that the low-rank factor leaves.
# Above these values of κ, the neighbourhoods and twice the rank save more than they cost.
_WORTH_NEIGHBOURS, _WORTH_DOUBLING = 8.0, 30.0
_MOST_ROW_SETS = 4  # Each set of rows needs a sparse inverse of its own, which costs a few passes.
# Vecchia's approximation overstates the correlations that it does not see. Adding this share of
# the remainder's mean variance to the diagonal damps them.
_DAMPING = 0.5
# Below this share of the trace, the subtraction in the Woodbury identity would leave only rounding.
_LEAST_SHIFT = 1e-12


class Preconditioner(Protocol):
    """Approximate inverses of the matrices of any systems on one operator."""

    def apply(self, systems: Sequence[System], vectors: Sequence[Array]) -> list[Array]:
        """Multiply each system's vectors by an approximate inverse of its matrix."""

    def strengthen(self) -> bool:
        """Become more accurate if that is possible, and return whether it was."""


class DirectPreconditioner:
    """A Cholesky factor of the whole matrix of each set of rows, which all its ridges share.

    It is that of the middle ridge of the first systems on those rows.
    """

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._factors: dict[bytes, Array] = {}

    @staticmethod
    def is_affordable(row_counts: Sequence[int], size: int, memory: float) -> bool:
        """Return whether the factors of some sets of rows, and later ones, fit in `memory` bytes.

        The matrix is there twice as it arrives. A later solve adds the rows that were held out.
        """
        sizes = np.array(row_counts, float)
        return size <= _MOST_DIRECT_BAGS and 8 * (2 * size**2 + 3 * sizes @ sizes) <= memory

    def apply(self, systems: Sequence[System], vectors: Sequence[Array]) -> list[Array]:
        for key, own in by_rows(systems).items():
            if key not in self._factors:
                self._factors[key] = self._factorise(own[0], _middle_shift(own))
        return [
            cho_solve((self._factors[system.rows.tobytes()], True), each.T, check_finite=False).T
            for system, each in zip(systems, vectors, strict=True)
        ]

    def strengthen(self) -> bool:
        return False

    @cached_property
    def _matrix(self) -> Array:
        return self._operator.dense()

    def _factorise(self, system: System, shift: float) -> Array:
        shift = max(shift, np.finfo(self._matrix.dtype).eps * self._matrix.diagonal().max())
        own = self._matrix[system.rows].take(system.rows, axis=1)
        return shifted_cholesky(own, shift / system.own_weights)


class _Woodbury(NamedTuple):
    """The inverse of FᵀF + D over a system's rows: D⁻¹ is GᵀG, and W whitens I + F·D⁻¹·Fᵀ."""

    sparse_factor: csr_array
    whitener: Array

    def divide(self, vectors: Array) -> Array:
        """Return ``vectors @ D⁻¹``."""
        return np.asarray(self.sparse_factor.T @ (self.sparse_factor @ vectors.T)).T


class LowRankPreconditioner:
    """The inverse of FᵀF + D, for a pivoted Cholesky `factor` F and a D that stands for the rest.

    F starts at `rank`, and may grow to `max_rank`. D is diagonal, unless the systems are hard and
    there are the `spare` bytes for Vecchia's approximation.
    """

    def __init__(
        self, operator: Operator, factor: Factor, rank: int, max_rank: int, spare: float = 0
    ) -> None:
        self._operator, self._factor, self._spare = operator, factor, spare
        self._cholesky = PivotedCholesky(operator, factor, np.random.default_rng(0))
        self._rank, self._max_rank = min(rank, max_rank), min(max_rank, operator.size)
        self._revision = factor.revision
        self._neighbourhoods: Neighbourhoods | None = None
        self._grams: dict[bytes, Array] = {}
        self._shared: dict[bytes, _Woodbury] = {}
        self._inverses = WeakKeyDictionary[System, _Woodbury]()

    def apply(self, systems: Sequence[System], vectors: Sequence[Array]) -> list[Array]:
        """Use the Woodbury identity, in which all the systems share two products with F."""
        is_first, doubled = not self._factor.rank, min(2 * self._rank, self._max_rank)
        self._grow(systems)
        if is_first and self._suit_neighbours(systems, doubled, _WORTH_DOUBLING):
            self._rank = doubled
            self._grow(systems)
        if not self._factor.rank:
            return list(vectors)
        given = list(zip(systems, self._inverses_of(systems), vectors, strict=True))
        size = self._operator.size
        divided = [system.scatter(inverse.divide(each), size) for system, inverse, each in given]
        inner = split_like(self._factor.along_rows(np.concatenate(divided)), vectors)
        solved = [
            each @ inverse.whitener.T @ inverse.whitener
            for each, (_, inverse, _) in zip(inner, given, strict=True)
        ]
        explained = split_like(self._factor.along_columns(np.concatenate(solved)), vectors)
        return [
            inverse.divide(each - part[:, system.rows])
            for (system, inverse, each), part in zip(given, explained, strict=True)
        ]

    def strengthen(self) -> bool:
        if self._rank >= self._max_rank:
            return False
        self._rank = min(self._max_rank, self._rank * _RANK_GROWTH)
        return True

    def finds_hard(self, systems: Sequence[System]) -> bool:
        """Return whether F alone would leave some systems many passes."""
        self._grow(systems)
        return self._condition(systems) > _WORTH_NEIGHBOURS

    def _grow(self, systems: Sequence[System]) -> None:
        if self._factor.rank < self._rank:
            rows = np.unique(np.concatenate([own[0].rows for own in by_rows(systems).values()]))
            self._cholesky.grow(self._rank, rows)

    def _suit_neighbours(self, systems: Sequence[System], rank: int, least: float) -> bool:
        """Return whether neighbourhoods fit at a `rank`, and the condition is above `least`."""
        size, itemsize = self._operator.size, np.dtype(self._operator.dtype).itemsize
        return (
            len(by_rows(systems)) <= _MOST_ROW_SETS
            and neighbourhood_bytes(size, rank, itemsize) <= self._spare
            and self._condition(systems) > least
        )

    def _condition(self, systems: Sequence[System]) -> float:
        """Estimate the largest condition number that F and a diagonal D leave.

        The least eigenvalues of what F misses are taken to be a tenth of their mean.
        """
        return self._cholesky.next_eigenvalue / min(
            _middle_shift(own) / float(np.mean(own[0].own_weights)) + self._missed(own[0]) / 10
            for own in by_rows(systems).values()
        )

    def _missed(self, system: System) -> float:
        return float(self._cholesky.missed[system.rows].mean())

    def _inverses_of(self, systems: Sequence[System]) -> list[_Woodbury]:
        if self._revision != self._factor.revision:
            self._revision, self._neighbourhoods = self._factor.revision, None
            for stale in (self._grams, self._shared, self._inverses):
                stale.clear()
        if new := [system for system in systems if system not in self._inverses]:
            rank = self._factor.rank
            if not self._neighbourhoods and self._suit_neighbours(new, rank, _WORTH_NEIGHBOURS):
                self._neighbourhoods = Neighbourhoods.of(self._operator, self._factor.transposed())
            for key, own in by_rows(new).items():
                if self._neighbourhoods and key not in self._shared:
                    self._shared[key] = self._with_neighbours(self._neighbourhoods, own)
                for system in own:
                    self._inverses[system] = self._shared.get(key) or self._with_diagonal(system)
        return [self._inverses[system] for system in systems]

    def _with_neighbours(
        self, neighbourhoods: Neighbourhoods, alike: Sequence[System]
    ) -> _Woodbury:
        """Make the inverse that all ridges share on the rows of some systems, later ones too."""
        system = alike[0]
        shifts = _middle_shift(alike) / system.own_weights + _DAMPING * self._missed(system)
        diagonal, rounding = self._operator.diagonal(), 16 * np.finfo(self._operator.dtype).eps
        floor = max(_LEAST_SHIFT * diagonal.sum(), rounding * diagonal.max())
        sparse_factor, gram = neighbourhoods.whiten(system.rows, np.maximum(shifts, floor))
        return _Woodbury(sparse_factor, whitener(gram + np.eye(len(gram)), 0.0))

    def _with_diagonal(self, system: System) -> _Woodbury:
        outside = np.ones(self._operator.size, bool)
        whole = self._gram(weighted_masks(outside, system))
        outside[system.rows] = False
        gram = whole - (self._gram(weighted_masks(outside, system)) if outside.any() else 0)
        # The part of K that F misses acts like more ridge.
        missed = self._cholesky.missed[system.rows] * system.own_weights
        shift = max(system.shift + missed.mean(), _LEAST_SHIFT * np.trace(whole))
        roots = np.sqrt(np.broadcast_to(system.own_weights / shift, len(system.rows)))
        return _Woodbury(
            diags_array(roots).tocsr(), whitener(gram / shift + np.eye(len(gram)), 0.0)
        )

    def _gram(self, mask: Array) -> Array:
        if (key := mask.tobytes()) not in self._grams:
            # Only the first, which is over all the columns, and the latest are kept.
            self._grams = dict(islice(self._grams.items(), 1)) | {key: self._factor.gram(mask)}
        return self._grams[key]


def _middle_shift(systems: Sequence[System]) -> float:
    """Return the shift that is the fewest times too large or too small for any of the systems."""
    shifts = [system.shift for system in systems]
    return float(np.sqrt(min(shifts) * max(shifts)))
