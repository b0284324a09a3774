"""What the solvers take and return. Vectors are rows throughout: k of them are a (k, n) array."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Protocol

import numpy as np

from distreg_dask.core.arrays import Array


class Operator(Protocol):
    """A symmetric positive semi-definite (n, n) matrix K, wherever its entries come from."""

    size: int
    dtype: str

    def multiply(self, vectors: Array) -> Array:
        """Return ``vectors @ K``, in float64. One call is one pass over the matrix."""

    def diagonal(self) -> Array:
        """Return the (n,) diagonal."""

    def columns(self, indices: Array) -> Array:
        """Return ``K[indices]``, of shape (len(indices), n), in the precision `dtype`."""

    def dense(self) -> Array:
        """Return all of K, in the precision `dtype`. This is one pass."""

    def later_neighbours(self, count: int) -> Array:
        """Return the (n, count) columns of each row's largest entries right of the diagonal.

        A row that has too few is filled up with −1. This is one pass.
        """

    def entries(self, rows: Array, columns: Array) -> Array:
        """Return ``K[rows, columns]``, where no row is after its column. This is one pass."""


@dataclass(frozen=True, eq=False)
class System:
    """The linear system (K + mλI)α = y on m of the operator's rows, for k right-hand sides.

    Attributes
    ----------
    rows : (m,) int array
    targets : (k, m) array
    ridge : λ
    tolerance : the largest ‖y − (K + mλI)α‖ / ‖y‖ that counts as solved
    start : (k, m) array or None
        An initial guess at α.
    weights : (n,) array or None
        The weight of each of the operator's rows, which all the systems of a solve share. m is then
        the sum over `rows`, and each entry of I is divided by its row's weight.
    """

    rows: Array
    targets: Array
    ridge: float
    tolerance: float
    start: Array | None = None
    weights: Array | None = None

    @cached_property
    def own_weights(self) -> Array | float:
        """The weights of `rows`."""
        return 1.0 if self.weights is None else self.weights[self.rows]

    @cached_property
    def total_weight(self) -> float:
        """The m of mλ."""
        return len(self.rows) * float(np.mean(self.own_weights))

    @property
    def shift(self) -> float:
        """The amount mλ that is added to the diagonal, at a row whose weight is 1."""
        return self.total_weight * self.ridge

    def scatter(self, vectors: Array, size: int) -> Array:
        """Extend vectors over `rows` to all `size` rows of the operator, with zeros elsewhere."""
        full = np.zeros((len(vectors), size))
        full[:, self.rows] = vectors
        return full


class StopReason(StrEnum):
    """Why the iteration on a system ended."""

    CONVERGED = "converged"
    # A restart did not halve the true residual, so rounding keeps it from falling further.
    STAGNATED = "stagnated"
    # The same, after a step met a singular or non-finite matrix.
    BREAKDOWN = "breakdown"
    MAX_ITERATIONS = "max_iterations"


@dataclass(frozen=True, eq=False)
class Solution:
    """Where the iteration on one system ended, converged or not.

    Attributes
    ----------
    coefficients : (k, m) array
    fitted : (k, n) array
        The coefficients times K, at all the operator's rows or else at those that were asked for.
    residual : the largest relative residual, recomputed from the coefficients
    """

    coefficients: Array
    fitted: Array
    residual: float
    iterations: int
    stop_reason: StopReason


def by_rows(systems: Sequence[System]) -> dict[bytes, list[System]]:
    """Group the systems that differ only in their ridges and targets."""
    groups: dict[bytes, list[System]] = {}
    for system in systems:
        groups.setdefault(system.rows.tobytes(), []).append(system)
    return groups


def distinct_masks(systems: Sequence[System], size: int) -> tuple[Array, Array]:
    """Return (d, size) masks of the systems' rows, and the index of each system's own.

    Systems that share one array of rows, as those of several ridges do, share a mask.
    """
    distinct = {id(system.rows): system.rows for system in systems}
    masks = np.zeros((len(distinct), size), bool)
    for mask, rows in zip(masks, distinct.values(), strict=True):
        mask[rows] = True
    return masks, np.array([list(distinct).index(id(system.rows)) for system in systems])


def weighted_masks(masks: Array, system: System) -> Array:
    """Put the rows' weights, if there are any, in the place of the true entries of some masks."""
    return masks if system.weights is None else masks * system.weights


def weighted_columns(matrix: Array, mask: Array) -> Array:
    """Return the columns of a mask, in float64, each times the root of any weight in the mask."""
    columns = matrix.compress(mask > 0, axis=1).astype(np.float64, copy=False)
    return columns if mask.dtype == bool else columns * np.sqrt(mask[mask > 0])


def split_like(stacked: Array, arrays: Sequence[Array]) -> list[Array]:
    """Undo the concatenation of some `arrays`, on another array that has as many rows."""
    return np.split(stacked, np.cumsum([len(array) for array in arrays])[:-1])
