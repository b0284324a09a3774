"""Embedded bags whose squared Hilbert distance is an L¹ distance."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.hilbert.coordinates import Coordinates, mirror_upper_triangle
from distreg_dask.core.jit import compiled

_PANEL = 64  # This many columns' coordinates stay in cache while a strip of rows passes them.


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
        rows = np.ascontiguousarray(self.values, common)
        if other is self:
            for strip in self._strips():
                _sum_absolute_differences(rows[strip], rows, tile[strip], strip.start)
            mirror_upper_triangle(tile)
            yield slice(None)
            return
        columns = np.ascontiguousarray(other.values, common)
        for strip in self._strips():
            _sum_absolute_differences(rows[strip], columns, tile[strip], 0)
            yield strip

    def gradient(self, other: L1Coordinates, weights: Array, steps: Array) -> Array:
        """Return the (n, K, D) gradients of Σⱼ weightsₖᵢⱼ·d²(bag i, bag j of `other`) in bag i.

        The distance has a kink wherever two bags tie in a coordinate, so each slope is a central
        difference, with that coordinate's positive entry of `steps`.
        """
        rows, columns = (np.ascontiguousarray(bags.values / steps) for bags in (self, other))
        gradient = np.zeros((len(rows), len(weights), rows.shape[1]))
        _add_weighted_slopes(rows, columns, np.ascontiguousarray(weights), gradient)
        return gradient

    def sum_differences(self, weights: Array) -> Array:
        """Return Σᵢⱼ weightsᵢⱼ·|xᵢₖ − xⱼₖ| for each coordinate k, given (n, n) `weights`."""
        values = np.ascontiguousarray(self.values)
        return _sum_weighted_differences(values, (weights + weights.T).astype(values.dtype))

    @cached_property
    def _norms(self) -> Array:
        norms: Array = np.abs(self.values).sum(axis=1, dtype=np.float64)
        return norms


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
def _add_weighted_slopes(rows: Array, columns: Array, weights: Array, gradient: Array) -> None:
    """Add up each row's differences from the columns, clipped to ±1, with four at a time."""
    last = len(columns) - 1
    for start in range(0, len(columns), _PANEL):
        for i in range(len(rows)):
            for output in range(len(weights)):
                for j0 in range(start, min(start + _PANEL, len(columns)), 4):
                    j1, j2, j3 = min(j0 + 1, last), min(j0 + 2, last), min(j0 + 3, last)
                    w0, w1 = weights[output, i, j0], weights[output, i, j1] * (j1 > j0)
                    w2, w3 = weights[output, i, j2] * (j2 > j1), weights[output, i, j3] * (j3 > j2)
                    for k in range(rows.shape[1]):
                        value = rows[i, k]
                        gradient[i, output, k] += (
                            w0 * _clipped(value - columns[j0, k])
                            + w1 * _clipped(value - columns[j1, k])
                            + w2 * _clipped(value - columns[j2, k])
                            + w3 * _clipped(value - columns[j3, k])
                        )


@compiled
def _clipped(value: float) -> float:
    value = value if value > -1.0 else -1.0
    return value if value < 1.0 else 1.0
