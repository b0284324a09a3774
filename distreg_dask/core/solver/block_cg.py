"""Block conjugate gradients in Dubrulle's residual-orthogonalising form (arXiv:2502.16998).

The residuals are kept as R = σW with W orthonormal under the preconditioner. W comes from a
Householder QR, so it has full rank even when right-hand sides are zero or depend on one another,
which is where the textbook method breaks down.
"""

from collections.abc import Callable, Sequence

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.solver.systems import Solution, StopReason, System


class BlockCG:
    """The iteration on one system, by reverse communication so that many can share each pass.

    Until there is a `stop_reason`, the caller applies the preconditioner to `unpreconditioned`,
    if that is not None, and gives the result to `receive_preconditioned`. It then multiplies
    `request` by the operator, and gives the result to `receive`.

    Unlike the textbook method, this stops only on a residual that it has recomputed from the
    solution. The one that it updates can drift from the truth, and then it restarts.
    """

    def __init__(self, system: System):
        self.system = system
        self.solution = np.zeros_like(system.targets)
        self.iterations = 0
        self.stop_reason: StopReason | None = None
        self.fitted = np.zeros((len(system.targets), 0))  # solution @ K over all rows
        self.unpreconditioned: Array | None = None
        self._norms = np.linalg.norm(system.targets, axis=1)
        self._last_true_residual = np.inf
        self._broke_down = False
        self._directions: Array | None = None  # None while the true residual is to be computed.
        self.residual = self._relative(system.targets)
        if system.start is not None:
            self.solution = system.start * (self._norms > 0)[:, None]
        elif self.residual > 0:
            self._restart(system.targets)

    def request(self) -> Array:
        """Return the vectors, over the system's rows, whose product is needed next."""
        return self.solution if self._directions is None else self._directions

    def receive(self, product: Array) -> None:
        """Take the product of `request` with the operator, over all the operator's rows."""
        shifts = self.system.shift / self.system.own_weights
        shifted = product[:, self.system.rows] + shifts * self.request()
        if self._directions is None:
            self.fitted = product
            self._check_true_residual(self.system.targets - shifted)
        else:
            self._step(self._directions, shifted)

    def receive_preconditioned(self, preconditioned: Array) -> None:
        """Take M⁻¹ times `unpreconditioned`, and make W·M⁻¹·Wᵀ = I and the next directions."""
        orthogonal, self.unpreconditioned = self.unpreconditioned, None
        assert orthogonal is not None
        try:
            lower = np.linalg.cholesky(preconditioned @ orthogonal.T)
        except np.linalg.LinAlgError:
            self._break_down()
            return
        inverse, mixing = np.linalg.inv(lower), self._triangle.T @ lower
        self._basis, directions = inverse @ orthogonal, inverse @ preconditioned
        if self._directions is None:
            self._sigma, self._directions = mixing, directions
        else:
            self._sigma = self._sigma @ mixing
            self._directions = directions + mixing.T @ self._directions

    def recompute_residual(self) -> None:
        """Make the next pass recompute the residual, and go on from there with a fresh basis."""
        self._directions = self.unpreconditioned = None
        self._last_true_residual = np.inf

    def result(self, coefficients: Array, fitted: Array) -> Solution:
        """Return the outcome. If the method has not stopped itself, the caller's limit has."""
        reason = self.stop_reason or StopReason.MAX_ITERATIONS
        return Solution(coefficients, fitted, self.residual, self.iterations, reason)

    def _check_true_residual(self, residuals: Array) -> None:
        worse_than_zero = ~(np.linalg.norm(residuals, axis=1) <= self._norms)
        if self.iterations == 0 and worse_than_zero.any():  # The initial guess is of no use.
            self.solution[worse_than_zero] = 0
            residuals[worse_than_zero] = self.system.targets[worse_than_zero]
        self.residual = self._relative(residuals)
        if self.residual <= self.system.tolerance:
            self.stop_reason = StopReason.CONVERGED
        elif self.residual < self._last_true_residual / 2:
            self._last_true_residual = self.residual
            self._restart(residuals)
        elif self._broke_down or not np.isfinite(self.residual):
            self.stop_reason = StopReason.BREAKDOWN
        else:
            self.stop_reason = StopReason.STAGNATED

    def _restart(self, residuals: Array) -> None:
        self._broke_down = False
        self._orthogonalise(residuals)

    def _step(self, directions: Array, shifted: Array) -> None:
        self.iterations += 1
        try:
            inverse = np.linalg.inv(directions @ shifted.T)
        except np.linalg.LinAlgError:
            self._break_down()
            return
        remainder = self._basis - inverse @ shifted
        if not np.isfinite(residual := self._relative(self._sigma @ remainder)):
            self._break_down()
            return
        self.solution, self.residual = self.solution + self._sigma @ inverse @ directions, residual
        if residual > self.system.tolerance * 0.9:
            self._orthogonalise(remainder)
        else:
            self._directions = None

    def _orthogonalise(self, vectors: Array) -> None:
        orthogonal, self._triangle = np.linalg.qr(vectors.T)
        self.unpreconditioned = orthogonal.T

    def _break_down(self) -> None:
        """Turn to the true residual, since rounding has made a matrix look singular."""
        self._directions, self._broke_down = None, True

    def _relative(self, residuals: Array) -> float:
        scale = np.where(self._norms > 0, self._norms, np.inf)
        return float(np.max(np.linalg.norm(residuals, axis=1) / scale))


# Called after each pass with the iterations, and a function that returns their coefficients so far.
PassCallback = Callable[[Sequence[BlockCG], Callable[[], list[Array]]], None]
