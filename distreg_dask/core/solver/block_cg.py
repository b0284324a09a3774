"""Block conjugate gradients in Dubrulle's residual-orthogonalising form (arXiv:2502.16998).

The residuals are kept as R = σW with W orthonormal under the preconditioner. W comes from a
Householder QR, so it has full rank even when right-hand sides are zero or depend on one another,
which is where the textbook method breaks down.
"""

from collections.abc import Callable

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.solver.problem import System


class BlockCG:
    """One system's iteration, turned inside out so that many can share each pass.

    The caller multiplies `request` by the operator and hands the result to `receive`, until
    `settled`. The method only ever settles on a residual recomputed from the solution: the one it
    updates can drift from the truth, and then it restarts.
    """

    def __init__(self, system: System, preconditioner: Callable[[], Callable[[Array], Array]]):
        self.system = system
        self.solution = np.zeros_like(system.targets)
        self.iterations = 0
        self.settled = False
        self.fitted = np.zeros((len(system.targets), 0))  # solution @ K over all rows
        self._preconditioner = preconditioner
        self._norms = np.linalg.norm(system.targets, axis=1)
        self._confirmed = np.inf
        self._directions: Array | None = None
        self.residual = self._relative(system.targets)
        if system.start is not None:
            self.solution = system.start * (self._norms > 0)[:, None]
        elif self.residual > 0:
            self._restart(system.targets)

    @property
    def converged(self) -> bool:
        """Whether it has settled within the tolerance, not merely stalled."""
        return self.settled and self.residual <= self.system.tolerance

    def request(self) -> Array:
        """The vectors, over the system's rows, whose product is needed next."""
        return self.solution if self._directions is None else self._directions

    def receive(self, product: Array) -> None:
        """Take the product of `request` with the operator, over all the operator's rows."""
        shifted = product[:, self.system.rows] + self.system.shift * self.request()
        if self._directions is None:
            self.fitted = product
            self._confirm(self.system.targets - shifted)
        else:
            self._step(self._directions, shifted)

    def recompute(self) -> None:
        """Make the next pass recompute the residual, and go on from there with a fresh basis."""
        self._directions = None
        self._confirmed = np.inf
        self.settled = False

    def _confirm(self, residuals: Array) -> None:
        worse_than_zero = ~(np.linalg.norm(residuals, axis=1) <= self._norms)
        if self.iterations == 0 and worse_than_zero.any():
            self.solution[worse_than_zero] = 0
            residuals[worse_than_zero] = self.system.targets[worse_than_zero]
        self.residual = self._relative(residuals)
        stalled = not self.residual < self._confirmed / 2
        self._confirmed = self.residual
        self.settled = stalled or self.residual <= self.system.tolerance
        if not self.settled:
            self._restart(residuals)

    def _restart(self, residuals: Array) -> None:
        self._precondition = self._preconditioner()
        self._basis, self._directions, self._weights = self._orthonormalise(residuals)

    def _step(self, directions: Array, shifted: Array) -> None:
        self.iterations += 1
        try:
            inverse = np.linalg.inv(directions @ shifted.T)
            basis, preconditioned, mixing = self._orthonormalise(self._basis - inverse @ shifted)
        except np.linalg.LinAlgError:  # Rounding has made the matrix look singular.
            self._directions = None
            return
        self.solution = self.solution + self._weights @ inverse @ directions
        self._basis, self._weights = basis, self._weights @ mixing
        self.residual = self._relative(self._weights @ basis)
        promising = self.system.tolerance * 0.9 < self.residual < np.inf
        self._directions = preconditioned + mixing.T @ directions if promising else None

    def _orthonormalise(self, vectors: Array) -> tuple[Array, Array, Array]:
        """W, M⁻¹W and σ such that vectors = σW and W·M⁻¹·Wᵀ = I."""
        orthogonal, triangle = np.linalg.qr(vectors.T)
        preconditioned = self._precondition(orthogonal.T)
        lower = np.linalg.cholesky(preconditioned @ orthogonal)
        inverse = np.linalg.inv(lower)
        return inverse @ orthogonal.T, inverse @ preconditioned, triangle.T @ lower

    def _relative(self, residuals: Array) -> float:
        scale = np.where(self._norms > 0, self._norms, np.inf)
        return float(np.max(np.linalg.norm(residuals, axis=1) / scale))
