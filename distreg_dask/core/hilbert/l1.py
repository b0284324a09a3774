"""Embedded bags whose squared Hilbert distance is an L¹ distance."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, ClassVar

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.hilbert.coordinates import Coordinates, mirror_upper_triangle
from distreg_dask.core.jit import compiled, inlined
from distreg_dask.core.simd.intrinsics import aligned_rows
from distreg_dask.core.table import slices

_PANEL = 64  # This many columns' coordinates stay in cache while a strip of rows passes them.
_SLOPE_ROWS = 16  # So do this many rows of weights, while all the coordinates pass them.


@dataclass(frozen=True, eq=False)
class L1Coordinates(Coordinates):
    """n bags as rows of numbers, whose L¹ distance is the *squared* Hilbert distance.

    A number x stands for the step function that is 1 between 0 and x, or −1 if x is negative. The
    squared L² distance between two such functions is |x − y|. So these bags lie in a Hilbert space,
    though not in one of finitely many dimensions, and every outer kernel is positive definite.
    """

    stored_as: ClassVar[str] = "l1_values"
    power: ClassVar[int] = 1

    def squared_norms(self) -> Array:
        """Return the (n,) float64 squared distances from the origin."""
        return self._norms

    def fill(self, other: L1Coordinates, tile: Array) -> Iterator[slice]:
        """Write the squared distances to `other` into `tile`, and yield each finished strip."""
        if self.values.shape[1] != other.values.shape[1]:
            raise ValueError(f"The shapes {self.values.shape} and {other.values.shape} mismatch.")
        # Float64 values are subtracted in float64, so that small distances stay accurate.
        common = np.result_type(self.values, other.values, tile)
        rows = _in_cache_lines(self.values, common)
        if other is self:
            for strip in self._strips():
                _sum_absolute_differences(rows[strip], rows, tile[strip], strip.start)
            mirror_upper_triangle(tile)
            yield slice(None)
            return
        columns = _in_cache_lines(other.values, common)
        for strip in self._strips():
            _sum_absolute_differences(rows[strip], columns, tile[strip], 0)
            yield strip

    def gradient(self, other: L1Coordinates, weights: Array, steps: Array) -> Array:
        """Return the (n, K, D) gradients of Σⱼ weightsₖᵢⱼ·d²(bag i, bag j of `other`) in bag i.

        The distance has a kink wherever two bags tie in a coordinate, so each slope is a central
        difference, with that coordinate's positive entry of `steps`.
        """
        rows, columns = self.values / steps, np.divide(other.values.T, steps[:, None], order="C")
        sums = np.empty((len(weights), *rows.shape))
        for strip, cut in product(slices(len(rows), _SLOPE_ROWS), slices(len(weights), 3)):
            own = np.ascontiguousarray(weights[cut, strip])
            found = np.empty((*own.shape[:2], len(columns)))
            if len(own) == 1:
                _sum_slopes(rows[strip], columns, own[0], found[0])
            else:
                _sum_slopes_thrice(rows[strip], columns, own, found)
            sums[cut, strip] = found
        return sums.transpose(1, 0, 2)

    def sum_differences(self, weights: Array) -> Array:
        """Return Σᵢⱼ weightsᵢⱼ·|xᵢₖ − xⱼₖ| for each coordinate k, given (n, n) `weights`."""
        values = np.ascontiguousarray(self.values)
        return _sum_weighted_differences(values, (weights + weights.T).astype(values.dtype))

    @cached_property
    def _norms(self) -> Array:
        norms: Array = np.abs(self.values).sum(axis=1, dtype=np.float64)
        return norms


def _in_cache_lines(values: Array, dtype: np.dtype[Any]) -> Array:
    """Copy rows so that each fills whole cache lines, with zeros after its end.

    A loop over a row then has no remainder, and none of its loads straddles two lines.
    """
    padded = aligned_rows(len(values), values.shape[1], dtype)
    padded[:, : values.shape[1]] = values
    return padded


@compiled
def _sum_absolute_differences(rows: Array, columns: Array, tile: Array, first: int) -> None:
    """Fill the columns of `tile` from `first` on with the L¹ distances of `rows` to `columns`.

    BLAS has no such product. Four rows meet two columns at a time, so that the eight sums stay in
    registers and each number that is loaded is used several times.
    """
    zero, last_row, last_column = rows.dtype.type(0), len(rows) - 1, len(columns) - 1
    for start in range(first, len(columns), _PANEL):
        for i0 in range(0, len(rows), 4):
            i1, i2, i3 = min(i0 + 1, last_row), min(i0 + 2, last_row), min(i0 + 3, last_row)
            for j0 in range(start, min(start + _PANEL, len(columns)), 2):
                j1 = min(j0 + 1, last_column)
                a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = zero
                for k in range(rows.shape[1]):
                    u, v = columns[j0, k], columns[j1, k]
                    r0, r1, r2, r3 = rows[i0, k], rows[i1, k], rows[i2, k], rows[i3, k]
                    a0, b0 = a0 + abs(r0 - u), b0 + abs(r0 - v)
                    a1, b1 = a1 + abs(r1 - u), b1 + abs(r1 - v)
                    a2, b2 = a2 + abs(r2 - u), b2 + abs(r2 - v)
                    a3, b3 = a3 + abs(r3 - u), b3 + abs(r3 - v)
                tile[i0, j0], tile[i1, j0], tile[i2, j0], tile[i3, j0] = a0, a1, a2, a3
                tile[i0, j1], tile[i1, j1], tile[i2, j1], tile[i3, j1] = b0, b1, b2, b3


@compiled
def _sum_weighted_differences(values: Array, weights: Array) -> Array:
    """Sum each coordinate's absolute differences over the pairs below the diagonal."""
    totals, sums = np.zeros(values.shape[1]), np.empty(values.shape[1], values.dtype)
    for i in range(len(values)):
        for k in range(len(sums)):
            sums[k] = 0
        for j in range(i):
            weight = weights[i, j]
            for k in range(len(sums)):
                sums[k] += weight * abs(values[i, k] - values[j, k])
        for k in range(len(sums)):
            totals[k] += sums[k]
    return totals


@compiled
def _sum_slopes(rows: Array, columns: Array, weights: Array, sums: Array) -> None:
    """Fill the (n, D) `sums` of each row's slopes to some (D, m) columns, with (n, m) `weights`.

    Two rows meet four coordinates at a time, so that the eight sums stay in registers.
    """
    last_row, last = len(rows) - 1, len(columns) - 1
    for k0 in range(0, len(columns), 4):
        k1, k2, k3 = min(k0 + 1, last), min(k0 + 2, last), min(k0 + 3, last)
        for i0 in range(0, len(rows), 2):
            i1 = min(i0 + 1, last_row)
            x0, x1, x2, x3 = rows[i0, k0], rows[i0, k1], rows[i0, k2], rows[i0, k3]
            y0, y1, y2, y3 = rows[i1, k0], rows[i1, k1], rows[i1, k2], rows[i1, k3]
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = 0.0
            for j in range(columns.shape[1]):
                u, v = weights[i0, j], weights[i1, j]
                c0, c1, c2, c3 = columns[k0, j], columns[k1, j], columns[k2, j], columns[k3, j]
                a0, b0 = a0 + u * _slope(x0 - c0), b0 + v * _slope(y0 - c0)
                a1, b1 = a1 + u * _slope(x1 - c1), b1 + v * _slope(y1 - c1)
                a2, b2 = a2 + u * _slope(x2 - c2), b2 + v * _slope(y2 - c2)
                a3, b3 = a3 + u * _slope(x3 - c3), b3 + v * _slope(y3 - c3)
            sums[i0, k0], sums[i0, k1], sums[i0, k2], sums[i0, k3] = a0, a1, a2, a3
            sums[i1, k0], sums[i1, k1], sums[i1, k2], sums[i1, k3] = b0, b1, b2, b3


@compiled
def _sum_slopes_thrice(rows: Array, columns: Array, weights: Array, sums: Array) -> None:
    """Do as `_sum_slopes` does for two or three sets of weights, which share the slopes."""
    last, top = len(columns) - 1, len(weights) - 1
    for k0 in range(0, len(columns), 3):
        k1, k2 = min(k0 + 1, last), min(k0 + 2, last)
        for i in range(len(rows)):
            x0, x1, x2 = rows[i, k0], rows[i, k1], rows[i, k2]
            a0 = a1 = a2 = b0 = b1 = b2 = c0 = c1 = c2 = 0.0
            for j in range(columns.shape[1]):
                u, v, w = weights[0, i, j], weights[1, i, j], weights[top, i, j]
                s0, s1 = _slope(x0 - columns[k0, j]), _slope(x1 - columns[k1, j])
                s2 = _slope(x2 - columns[k2, j])
                a0, b0, c0 = a0 + u * s0, b0 + v * s0, c0 + w * s0
                a1, b1, c1 = a1 + u * s1, b1 + v * s1, c1 + w * s1
                a2, b2, c2 = a2 + u * s2, b2 + v * s2, c2 + w * s2
            sums[0, i, k0], sums[0, i, k1], sums[0, i, k2] = a0, a1, a2
            sums[1, i, k0], sums[1, i, k1], sums[1, i, k2] = b0, b1, b2
            sums[top, i, k0], sums[top, i, k1], sums[top, i, k2] = c0, c1, c2


@inlined
def _slope(gap: float) -> float:
    """Return the central difference of |gap|, with a step of 1."""
    gap = gap if gap > -1.0 else -1.0
    return gap if gap < 1.0 else 1.0
