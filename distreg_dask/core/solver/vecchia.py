"""A sparse inverse of what a low-rank factor leaves of the kernel matrix, K − FᵀF.

That remainder is mostly between bags that lie close. So each bag is regressed on a few of its
neighbours among the later bags, which gives a sparse Cholesky factor of the inverse. This is
Vecchia's approximation, used on a Schur complement.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import csr_array

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled
from distreg_dask.core.solver.systems import Operator
from distreg_dask.core.table import slices

NEIGHBOURS = 12  # Twice as many save hardly any passes.
_BAGS_AT_ONCE = 2048
_MOST_ROUNDING = 2e-3  # The Gram matrix is added to I, so its rounding must be small beside 1.
_RUN = 64  # Most runs of this many entries have none that is among the largest, and are skipped.


def neighbourhood_bytes(n_bags: int, rank: int, itemsize: int) -> int:
    """Return the most memory that `Neighbourhoods` take, with the inverses made from them."""
    return n_bags * (rank * itemsize + (NEIGHBOURS + 1) ** 2 * (16 + itemsize)) + 64 * rank**2


@dataclass(frozen=True, eq=False)
class LargestEntries:
    """The (n, count) largest `values` that some rows have shown so far, and their `columns`."""

    values: Array
    columns: Array

    @classmethod
    def empty(cls, n_rows: int, count: int, dtype: DTypeLike) -> LargestEntries:
        """Start with no entries, which is a column of −1."""
        return cls(np.full((n_rows, count), -np.inf, dtype), np.full((n_rows, count), -1, np.int32))

    def add(self, tile: Array, first_column: int, on_diagonal: bool) -> None:
        """Take in a tile of these rows. Of one `on_diagonal`, only the upper triangle counts."""
        _insert_largest(tile, int(first_column), on_diagonal, self.values, self.columns)

    @staticmethod
    def merge(parts: Sequence[LargestEntries]) -> Array:
        """Return the columns of the largest entries of all the parts, which have the same rows."""
        values = np.hstack([part.values for part in parts])
        columns = np.hstack([part.columns for part in parts])
        best = np.lexsort((columns, -values))[:, : parts[0].values.shape[1]]
        return np.take_along_axis(columns, best, axis=1)


@dataclass(frozen=True, eq=False)
class Neighbourhoods:
    """Each bag with its m neighbours, and the remainder K − FᵀF among them.

    Attributes
    ----------
    members : (n, m + 1) array
        A bag's own row, and then its neighbours' rows, or −1 where it has too few.
    remainders : (n, m + 1, m + 1) array
    features : Fᵀ
    """

    members: Array
    remainders: Array
    features: Array

    @classmethod
    def of(cls, operator: Operator, features: Array) -> Neighbourhoods:
        """Find the neighbourhoods in two passes, given the (n, r) transpose of the factor."""
        own = np.arange(operator.size, dtype=np.int32)[:, None]
        members = np.hstack([own, np.sort(operator.later_neighbours(NEIGHBOURS), axis=1)])
        rows = np.where(members < 0, own, members)  # They increase, as `entries` needs.
        first, second = np.triu_indices(NEIGHBOURS + 1, 1)
        between = operator.entries(rows[:, first].ravel(), rows[:, second].ravel())
        remainders = np.empty((*rows.shape, NEIGHBOURS + 1), operator.dtype)
        remainders[:, first, second] = remainders[:, second, first] = between.reshape(len(rows), -1)
        np.einsum("ijj->ij", remainders)[...] = operator.diagonal()[rows]
        for cut in slices(len(rows), 16):  # So few bags' features stay in the processor's cache.
            near = features[rows[cut]]
            remainders[cut] -= near @ near.transpose(0, 2, 1)
        return cls(members, remainders, features)

    def whiten(self, rows: Array, shifts: Array) -> tuple[csr_array, Array]:
        """Return G, where GᵀG is near the inverse of the remainder, and the Gram matrix of G·Fᵀ.

        The remainder is that over some `rows`, with their `shifts` added to its diagonal.
        """
        size, width = len(self.members), NEIGHBOURS + 1
        is_used, diagonal = np.zeros(size + 1, bool), np.ones(size + 1)  # The last is that of −1.
        is_used[rows], diagonal[rows] = True, shifts
        members, weights = self.members[rows], np.empty((len(rows), width), self.features.dtype)
        for cut in slices(len(rows), _BAGS_AT_ONCE):
            used = is_used[members[cut]]
            matrices = (self.remainders[rows[cut]] * (used[:, None] & used[..., None])).astype(
                float
            )
            np.einsum("ijj->ij", matrices)[...] += diagonal[members[cut]]
            solved = np.linalg.solve(matrices, np.eye(width)[0])
            weights[cut] = solved / np.sqrt(np.abs(solved[:, :1]))
        starts = np.arange(len(rows) + 1) * width
        factor = csr_array((weights.ravel(), members.clip(0).ravel(), starts), (len(rows), size))
        gram = np.zeros((self.features.shape[1],) * 2)
        for cut in slices(len(rows), _BAGS_AT_ONCE):
            whitened = factor[cut] @ self.features
            if np.vdot(whitened, whitened) * np.finfo(whitened.dtype).eps > _MOST_ROUNDING:
                whitened = whitened.astype(np.float64)
            gram += whitened.T @ whitened
        return factor[:, rows].astype(np.float64), gram


@compiled
def _insert_largest(
    tile: Array, first_column: int, upper: bool, values: Array, columns: Array
) -> None:
    """Merge each row of the tile into the same row of `values`, which is in decreasing order."""
    last = values.shape[1] - 1
    for i in range(len(tile)):
        for start in range(i + 1 if upper else 0, tile.shape[1], _RUN):
            run, least, n_larger = tile[i, start : start + _RUN], values[i, last], 0
            for j in range(len(run)):
                n_larger += run[j] > least
            for j in range(len(run) if n_larger else 0):
                if run[j] > values[i, last]:
                    k = last
                    while k and run[j] > values[i, k - 1]:
                        values[i, k], columns[i, k] = values[i, k - 1], columns[i, k - 1]
                        k -= 1
                    values[i, k], columns[i, k] = run[j], first_column + start + j
