"""Embedded bags that are finite vectors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.hilbert.coordinates import Coordinates, mirror_upper_triangle
from distreg_dask.core.jit import compiled

# The formula ‖a‖² + ‖b‖² − 2a·b is used while it loses at most eight bits to cancellation.
_CANCELLATION = 2.0**-8
_INACCURATE = -1.0  # Marks an entry that lost more, and must be computed again.
# With fewer columns than this, or a quarter as many rows, it is faster to recompute inaccurate
# entries from differences than by a second matrix product.
_MIN_CLUSTER = 32


@dataclass(frozen=True, eq=False)
class Vectors(Coordinates):
    """n bags as vectors, in which Euclidean distance is the Hilbert distance.

    Distances are accurate wherever the origin lies, and fastest when it is among the bags.
    """

    stored_as: ClassVar[str] = "values"
    power: ClassVar[int] = 2

    def squared_norms(self) -> Array:
        """Return the (n,) float64 squared distances from the origin."""
        return self._norms

    def fill(self, other: Vectors, tile: Array) -> Iterator[slice]:
        """Write the squared distances to `other` into `tile`, and yield each finished strip."""
        common = np.result_type(self.values, other.values)
        left = np.ascontiguousarray(self.values, common)
        right = left if other is self else np.ascontiguousarray(other.values, common)
        rows = left.astype(tile.dtype, copy=False)
        columns = rows if other is self else right.astype(tile.dtype, copy=False)
        row_norms, column_norms = self._norms.astype(tile.dtype), other._norms.astype(tile.dtype)

        def finish(strip: slice) -> bool:
            """Turn products into distances. Returns whether any row recomputed more than one."""
            n_inaccurate = _products_to_distances(tile[strip], row_norms[strip], column_norms)
            if left.shape[1] > _MIN_CLUSTER:
                _recompute_clusters(tile[strip], left[strip], right, n_inaccurate)
            _recompute_pairs(tile[strip], left[strip], right, n_inaccurate, other is self)
            return bool(n_inaccurate.max(initial=0) > 1)

        strips = self._strips()
        if other is not self:
            for strip in strips:
                np.matmul(rows[strip], columns.T, out=tile[strip])
                finish(strip)
                yield strip
            return
        for strip in strips:
            np.matmul(rows[strip], rows[strip.start :].T, out=tile[strip, strip.start :])
        mirror_upper_triangle(tile)
        if finish(slice(None)):
            mirror_upper_triangle(tile)
        yield slice(None)

    def gradient(self, other: Vectors, weights: Array) -> Array:
        """Return the (n, K, D) gradients of Σⱼ weightsₖᵢⱼ·d²(bag i, bag j of `other`) in bag i."""
        halves = weights.sum(axis=2, keepdims=True) * self.values - weights @ other.values
        gradient: Array = 2 * halves.transpose(1, 0, 2)
        return gradient

    @cached_property
    def _norms(self) -> Array:
        values = np.ascontiguousarray(self.values)
        return np.asarray(np.einsum("ij,ij->i", values, values, dtype=np.float64))


def _recompute_clusters(tile: Array, left: Array, right: Array, n_inaccurate: Array) -> None:
    """Recompute each dense block of inaccurate entries, with one of its rows as the origin.

    The block's vectors are all near that row, so little cancels in the new matrix product.
    """
    for pivot in np.flatnonzero(n_inaccurate >= _MIN_CLUSTER):
        columns = np.flatnonzero(tile[pivot] == _INACCURATE)
        if len(columns) < _MIN_CLUSTER:
            continue
        rows = np.flatnonzero(tile[:, columns[len(columns) // 2]] == _INACCURATE)
        if len(rows) < _MIN_CLUSTER // 4:
            continue
        # The pivot's own row cannot cancel at the new origin, so the recursion ends.
        origin = left[pivot].astype(np.float64)
        shifted_left, shifted_right = Vectors(left[rows] - origin), Vectors(right[columns] - origin)
        _scatter(tile, rows, columns, shifted_left.squared_distances(shifted_right, np.float64))


@compiled
def _products_to_distances(tile: Array, row_norms: Array, column_norms: Array) -> Array:
    """Turn inner products into squared distances in place, marking those that are inaccurate.

    Returns the number of marked entries in each row.
    """
    n_inaccurate = np.zeros(len(tile), np.int64)
    cancellation, mark = tile.dtype.type(_CANCELLATION), tile.dtype.type(_INACCURATE)
    for i in range(len(tile)):
        row, norm, count = tile[i], row_norms[i], 0
        for j in range(len(row)):
            norms = norm + column_norms[j]
            distance = norms - (row[j] + row[j])
            cancelled = distance < cancellation * norms
            row[j] = mark if cancelled else distance
            count += cancelled
        n_inaccurate[i] = count
    return n_inaccurate


@compiled
def _recompute_pairs(
    tile: Array, left: Array, right: Array, n_inaccurate: Array, upper: bool
) -> None:
    """Recompute the remaining inaccurate entries from float64 differences.

    With `upper`, the entries below the diagonal are skipped.
    """
    for i in range(len(tile)):
        if n_inaccurate[i] == 0:
            continue
        for j in range(i if upper else 0, len(right)):
            if tile[i, j] == _INACCURATE:
                total = 0.0
                for k in range(left.shape[1]):
                    total += (np.float64(left[i, k]) - np.float64(right[j, k])) ** 2
                tile[i, j] = total


@compiled
def _scatter(tile: Array, rows: Array, columns: Array, block: Array) -> None:
    """Assign ``tile[np.ix_(rows, columns)] = block``."""
    for i in range(len(rows)):
        for j in range(len(columns)):
            tile[rows[i], columns[j]] = block[i, j]
