"""Embedded bags that are finite vectors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled

# ‖a‖² + ‖b‖² − 2a·b is trusted while it cancels at most eight bits.
_CANCELLATION = 2.0**-8
_PENDING = -1.0  # Marks an entry that is not trusted.
_STRIP = 256  # Rows whose products stay in cache, and repay BLAS for packing the columns.
_SMALLEST_CLUSTER = (
    32  # With fewer columns, or a quarter as many rows, differences beat a second product.
)


@dataclass(frozen=True, eq=False)
class Vectors:
    """n bags as vectors, in which Euclidean distance is the Hilbert distance.

    Attributes
    ----------
    values : (n, D) float32 or float64 array
        Distances are accurate wherever the origin lies, and quickest when it is central.
    """

    values: Array

    @property
    def nbytes(self) -> int:
        """The memory that they occupy."""
        return self.values.nbytes

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: slice | Array) -> Vectors:
        return Vectors(self.values[index])

    @classmethod
    def concatenate(cls, groups: Sequence[Vectors]) -> Vectors:
        """Join groups end to end."""
        return cls(np.concatenate([group.values for group in groups]))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Vectors:
        """The inverse of `to_arrays`."""
        return cls(arrays["values"])

    def to_arrays(self) -> dict[str, Array]:
        """Everything that must be stored."""
        return {"values": self.values}

    def squared_norms(self) -> Array:
        """The (n,) float64 squared distances from the origin."""
        return self._norms

    def squared_distances(self, other: Vectors, dtype: DTypeLike) -> Array:
        """The C-ordered (n, m) matrix ‖a − b‖², accurate near zero and 0 between equal bags."""
        tile = np.empty((len(self), len(other)), dtype)
        for _ in self.fill(other, tile):
            pass
        return tile

    def fill(self, other: Vectors, tile: Array) -> Iterator[slice]:
        """Write `squared_distances` into `tile`, and yield each strip of rows as it is done."""
        common = np.result_type(self.values, other.values)
        left = np.ascontiguousarray(self.values, common)
        right = left if other is self else np.ascontiguousarray(other.values, common)
        rows = left.astype(tile.dtype, copy=False)
        columns = rows if other is self else right.astype(tile.dtype, copy=False)
        row_norms, column_norms = self._norms.astype(tile.dtype), other._norms.astype(tile.dtype)

        def finish(strip: slice) -> bool:
            """Turn products into distances. Returns whether any but a diagonal had cancelled."""
            pending = _expand(tile[strip], row_norms[strip], column_norms)
            if left.shape[1] > _SMALLEST_CLUSTER:
                _resolve_clusters(tile[strip], left[strip], right, pending)
            _resolve_pairs(tile[strip], left[strip], right, pending, other is self)
            return bool(pending.max(initial=0) > 1)

        strips = [slice(start, start + _STRIP) for start in range(0, len(rows), _STRIP)]
        if other is not self:
            for strip in strips:
                np.matmul(rows[strip], columns.T, out=tile[strip])
                finish(strip)
                yield strip
            return
        for strip in strips:
            np.matmul(rows[strip], rows[strip.start :].T, out=tile[strip, strip.start :])
        _mirror(tile)
        if finish(slice(None)):
            _mirror(tile)
        yield slice(None)

    @cached_property
    def _norms(self) -> Array:
        return _squared_norms(np.ascontiguousarray(self.values))


def _resolve_clusters(tile: Array, left: Array, right: Array, pending: Array) -> None:
    """Redo each dense block of pending entries about one of its rows, where little cancels."""
    for anchor in np.flatnonzero(pending >= _SMALLEST_CLUSTER):
        columns = np.flatnonzero(tile[anchor] == _PENDING)
        if len(columns) < _SMALLEST_CLUSTER:
            continue
        rows = np.flatnonzero(tile[:, columns[len(columns) // 2]] == _PENDING)
        if len(rows) < _SMALLEST_CLUSTER // 4:
            continue
        # The anchor's own row cannot cancel at the new origin, so the recursion ends.
        origin = left[anchor].astype(np.float64)
        near, far = Vectors(left[rows] - origin), Vectors(right[columns] - origin)
        _scatter(tile, rows, columns, near.squared_distances(far, np.float64))


@compiled
def _squared_norms(values: Array) -> Array:
    norms = np.empty(len(values))
    for i in range(len(values)):
        total = 0.0
        for k in range(values.shape[1]):
            total += np.float64(values[i, k]) ** 2
        norms[i] = total
    return norms


@compiled
def _expand(tile: Array, row_norms: Array, column_norms: Array) -> Array:
    """Turn products into squared distances in place, and count each row's pending entries."""
    pending = np.zeros(len(tile), np.int64)
    cancellation, mark = tile.dtype.type(_CANCELLATION), tile.dtype.type(_PENDING)
    for i in range(len(tile)):
        row, norm, count = tile[i], row_norms[i], 0
        for j in range(len(row)):
            norms = norm + column_norms[j]
            distance = norms - (row[j] + row[j])
            cancelled = distance < cancellation * norms
            row[j] = mark if cancelled else distance
            count += cancelled
        pending[i] = count
    return pending


@compiled
def _resolve_pairs(tile: Array, left: Array, right: Array, pending: Array, upper: bool) -> None:
    for i in np.flatnonzero(pending):
        for j in range(i if upper else 0, len(right)):
            if tile[i, j] == _PENDING:
                total = 0.0
                for k in range(left.shape[1]):
                    total += (np.float64(left[i, k]) - np.float64(right[j, k])) ** 2
                tile[i, j] = total


@compiled
def _scatter(tile: Array, rows: Array, columns: Array, block: Array) -> None:
    for i in range(len(rows)):
        for j in range(len(columns)):
            tile[rows[i], columns[j]] = block[i, j]


@compiled
def _mirror(tile: Array) -> None:
    """Copy the upper triangle to the lower, in bands that stay in cache."""
    for start in range(0, len(tile), 8):
        for i in range(start + 1, len(tile)):
            for j in range(start, min(start + 8, i)):
                tile[i, j] = tile[j, i]
