"""Regression on m landmarks (Nyström), preconditioned as in Falkon (arXiv:1705.10958).

With Z the (m, n) kernel between landmarks and bags, and K that among the landmarks, the
coefficients solve (ZZᵀ + nλK)β = Zy. A sample of Z's columns gives LLᵀ ≈ ZZᵀ + nλK, and CG runs on
Lᵀβ, for which the matrix is near the identity. The relative residual there is about the relative
error of the fitted values.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from distreg_dask.core.arrays import Array
from distreg_dask.core.solver.block_cg import BlockCG
from distreg_dask.core.solver.lockstep import Solution, split_like
from distreg_dask.core.solver.problem import System


class NystromOperator(Protocol):
    """The (m, n) kernel matrix Z between the bags of the rows `landmarks` and all n."""

    size: int
    landmarks: Array

    def among_landmarks(self) -> Array:
        """The (m, m) float64 matrix K, with enough on its diagonal to outweigh Z's rounding."""

    def project(self, vectors: Array, rows: Array) -> tuple[Array, Array]:
        """``vectors @ Zᵀ`` for (k, n) vectors, and an estimate of ZZᵀ over the columns `rows`."""

    def normal_matvec(self, coefficients: Array, masks: Array) -> tuple[Array, Array]:
        """The (k, n) values ``coefficients @ Z``, and the (k, m) ``(values * masks) @ Zᵀ``."""


def solve_on_landmarks(
    rectangle: NystromOperator,
    systems: Sequence[System],
    *,
    max_iterations: int,
    on_pass: Callable[[Sequence[BlockCG], Callable[[], list[Array]]], None],
) -> list[Solution]:
    """As `solve`, except that starts and coefficients are over the landmarks, (k, m)."""
    size, penalty = rectangle.size, rectangle.among_landmarks()
    rows = np.unique(np.concatenate([system.rows for system in systems]))
    targets = [system.spread(system.targets, size) for system in systems]
    projected, curvature = rectangle.project(np.concatenate(targets), rows)
    factors = {
        ridge: _factor(curvature / len(rows), penalty, ridge)
        for ridge in {s.ridge for s in systems}
    }
    del curvature
    changed = [
        _Changed(system, factors[system.ridge], right, size)
        for system, right in zip(systems, split_like(projected, targets), strict=True)
    ]

    passes = 0
    while (
        active := [each for each in changed if not each.method.settled]
    ) and passes <= max_iterations:
        passes += 1
        for each in active if passes > max_iterations else ():
            each.method.recompute()
        requests = [each.coefficients(each.method.request()) for each in active]
        masks = np.repeat([each.mask for each in active], [len(r) for r in requests], axis=0)
        both = rectangle.normal_matvec(np.concatenate(requests), masks)
        values, returned = (split_like(array, requests) for array in both)
        for each, request, fitted, back in zip(active, requests, values, returned, strict=True):
            each.fitted = fitted  # A method's last request is its solution.
            each.method.receive(each.inward(back + each.system.shift * request @ penalty))
        on_pass([each.method for each in changed], lambda: [each.solution() for each in changed])
    return [
        Solution(e.solution(), e.fitted, e.method.residual, e.method.iterations) for e in changed
    ]


def _factor(curvature: Array, penalty: Array, ridge: float) -> Array:
    """L per bag. The floor on its diagonal changes only the preconditioner, not the answer."""
    matrix = curvature + ridge * penalty
    matrix[np.diag_indices_from(matrix)] += 1e-14 * np.trace(matrix) + np.finfo(float).tiny
    lower: Array = cholesky(matrix, lower=True, overwrite_a=True, check_finite=False)
    return lower


class _Changed:
    """One system, in the variables for which its matrix is near the identity."""

    def __init__(self, system: System, lower: Array, right: Array, size: int) -> None:
        self.system, self._lower, self._scale = system, lower, np.sqrt(len(system.rows))
        self.mask = np.isin(np.arange(size), system.rows)
        self.fitted = np.empty((len(right), 0))
        start = None if system.start is None else system.start @ lower * self._scale
        inner = replace(
            system, rows=np.arange(len(lower)), targets=self.inward(right), ridge=0.0, start=start
        )
        self.method = BlockCG(inner, lambda: lambda vectors: vectors)

    def inward(self, vectors: Array) -> Array:
        return self._divide(vectors, "N")

    def coefficients(self, vectors: Array) -> Array:
        return self._divide(vectors, "T")

    def solution(self) -> Array:
        return self.coefficients(self.method.solution)

    def _divide(self, vectors: Array, trans: str) -> Array:
        solved = solve_triangular(self._lower, vectors.T, trans, lower=True, check_finite=False)
        return np.ascontiguousarray(solved.T / self._scale)
