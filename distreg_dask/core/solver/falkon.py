"""Regression on m landmarks (Nyström), preconditioned as in Falkon (arXiv:1705.10958).

With Z the (m, n) kernel between landmarks and bags, and K that among the landmarks, the
coefficients solve the normal equations (ZZᵀ + nλK)β = Zy. A sample of Z's columns gives
LLᵀ ≈ ZZᵀ + nλK, and CG runs on Lᵀβ, for which the matrix is near the identity. The relative
residual there is about the relative error of the fitted values.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from distreg_dask.core.arrays import Array
from distreg_dask.core.solver.block_cg import BlockCG, PassCallback
from distreg_dask.core.solver.systems import (
    Solution,
    System,
    distinct_masks,
    split_like,
    weighted_masks,
)


class NystromOperator(Protocol):
    """The (m, n) kernel matrix Z between m landmarks and all n bags.

    A mask is of booleans or, if the bags have weights, has those in the place of true.
    """

    size: int

    def landmark_kernel(self) -> Array:
        """Return the (m, m) float64 K, with enough jitter on its diagonal to outweigh rounding."""

    def project(self, vectors: Array, mask: Array) -> tuple[Array, Array]:
        """Return ``vectors @ Zᵀ`` for (k, n) vectors, and an estimate of ZZᵀ over a mask's bags."""

    def normal_matvec(
        self, coefficients: Array, masks: Array, mask_of: Array, watched: Array
    ) -> tuple[Array, Array]:
        """Return ``values[:, watched]`` and the (k, m) ``(values * masks[mask_of]) @ Zᵀ``.

        The values are ``coefficients @ Z``, and need never be all in one place.
        """


def solve_on_landmarks(
    operator: NystromOperator,
    systems: Sequence[System],
    watched: Array,
    *,
    max_iterations: int,
    on_pass: PassCallback,
) -> list[Solution]:
    """Solve as `solve` does, except that starts and coefficients are (k, m), over the landmarks.

    The solutions have fitted values at the increasing rows `watched` only.
    """
    penalty = operator.landmark_kernel()
    masks, mask_of = distinct_masks(systems, operator.size)
    used = weighted_masks(np.asarray(masks.any(axis=0)), systems[0])
    rights, normal_matrix = _project(operator, systems, used)
    masks = weighted_masks(masks, systems[0])
    factors = {
        ridge: _cholesky_factor(normal_matrix, penalty, ridge)
        for ridge in {system.ridge for system in systems}
    }
    del normal_matrix
    whitened = [
        _PreconditionedSystem(system, factors[system.ridge], right, mask)
        for system, right, mask in zip(systems, rights, mask_of, strict=True)
    ]

    for passes in range(1, max_iterations + 2):
        if not (active := [each for each in whitened if not each.method.stop_reason]):
            break
        for each in active if passes > max_iterations else ():
            each.method.recompute_residual()
        requests = [each.request() for each in active]
        mask_of = np.repeat([each.mask for each in active], [len(r) for r in requests])
        both = operator.normal_matvec(np.concatenate(requests), masks, mask_of, watched)
        values, products = (split_like(array, requests) for array in both)
        for each, request, fitted, product in zip(active, requests, values, products, strict=True):
            each.fitted = fitted  # A method's last request is its solution.
            each.method.receive(each.whiten(product + each.system.shift * request @ penalty))
        on_pass([each.method for each in whitened], lambda: [each.solution() for each in whitened])
    return [each.method.result(each.solution(), each.fitted) for each in whitened]


def _project(
    operator: NystromOperator, systems: Sequence[System], mask: Array
) -> tuple[list[Array], Array]:
    """Return each system's Zy, and ZZᵀ per bag. Targets that systems share are sent once."""
    distinct = {id(system.targets): system for system in systems}
    targets = [system.targets for system in distinct.values()]
    stacked = np.zeros((sum(map(len, targets)), operator.size))
    for system, own in zip(distinct.values(), split_like(stacked, targets), strict=True):
        own[:, system.rows] = system.targets * system.own_weights
    projected, normal_matrix = operator.project(stacked, mask)
    normal_matrix /= mask.sum()
    rights = dict(zip(distinct, split_like(projected, targets), strict=True))
    return [rights[id(system.targets)] for system in systems], normal_matrix


def _cholesky_factor(normal_matrix: Array, penalty: Array, ridge: float) -> Array:
    """Return L per bag. The floor on its diagonal changes the preconditioner, not the answer."""
    matrix = normal_matrix + ridge * penalty
    matrix[np.diag_indices_from(matrix)] += 1e-14 * np.trace(matrix) + np.finfo(float).tiny
    lower: Array = cholesky(matrix, lower=True, overwrite_a=True, check_finite=False)
    return lower


class _PreconditionedSystem:
    """One system in the variables Lᵀβ, for which its matrix is near the identity."""

    def __init__(self, system: System, lower: Array, right: Array, mask: int) -> None:
        self.system, self._lower, self._scale = system, lower, np.sqrt(system.total_weight)
        self.mask = mask
        self.fitted = np.empty((len(right), 0))
        start = None if system.start is None else system.start @ lower * self._scale
        inner = System(np.arange(len(lower)), self.whiten(right), 0.0, system.tolerance, start)
        self.method = BlockCG(inner)

    def request(self) -> Array:
        """Return the coefficients whose product is needed next."""
        if self.method.unpreconditioned is not None:  # The variables are preconditioned already.
            self.method.receive_preconditioned(self.method.unpreconditioned)
        return self.to_coefficients(self.method.request())

    def whiten(self, vectors: Array) -> Array:
        """Apply L⁻¹."""
        return self._solve_triangular(vectors, "N")

    def to_coefficients(self, vectors: Array) -> Array:
        """Apply L⁻ᵀ, which leads from CG's variables back to β."""
        return self._solve_triangular(vectors, "T")

    def solution(self) -> Array:
        """Return β as it stands."""
        return self.to_coefficients(self.method.solution)

    def _solve_triangular(self, vectors: Array, trans: str) -> Array:
        solved = solve_triangular(self._lower, vectors.T, trans, lower=True, check_finite=False)
        return np.ascontiguousarray(solved.T / self._scale)
