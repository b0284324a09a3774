"""The marginal likelihood of a kernel's settings, and Newton's method on it.

Kernel ridge regression is the mean of a Gaussian process whose labels have the covariance
σ²(K + nλI). The density of the labels under that process rewards fit and charges for flexibility,
and unlike a held-out error it is smooth and cheap to differentiate. σ² is maximised away.

A *position* is the vector (θ₁, …, θ_V, log λ), for the kernel of Σ exp(θ_v)·D_v at length scale 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import cho_solve, lapack, solve_triangular

from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.search.held_out import factorise

_LONGEST_STEP = 2.0


@dataclass(frozen=True, eq=False)
class Labels:
    """Targets that label the same bags.

    Attributes
    ----------
    rows : (k,) int array
    values : (k, T) array
    independent : float
        How many unrelated targets they are worth, so that a repeated one counts once.
    """

    rows: Array
    values: Array
    independent: float

    @classmethod
    def of(cls, rows: Array, values: Array) -> Self:
        """Keep the principal components of `values`: the likelihood depends on nothing else."""
        left, singular, _ = np.linalg.svd(values, full_matrices=False)
        kept = singular > 1e-7 * singular[0]
        power = singular**2 / np.sum(singular**2)
        return cls(rows, left[:, kept] * np.sqrt(power[kept]), float(1 / np.sum(power**2)))


@dataclass(frozen=True, eq=False)
class Estimate:
    """A position, with the negative log-likelihood there and its first two derivatives."""

    kernel: str
    position: Array
    loss: float
    gradient: Array
    information: Array


@dataclass(frozen=True, eq=False)
class Prior:
    """A normal law on positions, which also says which entries are free to move."""

    mean: Array
    precision: Array
    lowest: Array
    highest: Array

    def penalty(self, position: Array) -> float:
        """The negative log-density, up to a constant."""
        return float((position - self.mean) @ self.precision @ (position - self.mean) / 2)


@dataclass(eq=False)
class Evidence:
    """The likelihood as a function of the position.

    Attributes
    ----------
    distances : (V, m, m) array
    norms : (V, m) array
    """

    distances: Array
    norms: Array
    labels: Sequence[Labels]
    evaluations: int = 0

    def at(self, kernel: str, position: Array) -> Estimate:
        """Evaluate the likelihood, for the price of one matrix inverse per group of labels."""
        self.evaluations += 1
        parts = [self._part(kernel, position, labels) for labels in self.labels]
        loss, gradient, information = (sum(terms) for terms in zip(*parts, strict=True))
        return Estimate(kernel, position, loss, gradient, information)

    def maximise(self, kernel: str, start: Array, prior: Prior, steps: int) -> Estimate:
        """Climb to the posterior's mode by at most `steps` damped Newton steps."""
        best = self.at(kernel, np.clip(start, prior.lowest, prior.highest))
        tolerance = 2e-5 * sum(len(labels.rows) * labels.independent for labels in self.labels)
        damping = 1.0
        for _ in range(steps):
            step, promised = _newton_step(best, prior)
            if promised * damping < tolerance:
                break
            moved = np.clip(best.position + damping * step, prior.lowest, prior.highest)
            trial = self.at(kernel, moved)
            if trial.loss + prior.penalty(moved) < best.loss + prior.penalty(best.position):
                best, damping = trial, min(1.0, 2 * damping)
            else:
                damping /= 3
        return best

    def _part(self, kernel: str, position: Array, labels: Labels) -> tuple[float, Array, Array]:
        count, weights = len(labels.rows), np.exp(position[:-1])
        distances, norms = self.distances, self.norms[:, labels.rows]
        if count < distances.shape[1]:
            distances = distances[:, labels.rows[:, None], labels.rows]
        squared, total_norms = np.tensordot(weights, distances, 1), weights @ norms
        matrix = Kernel(kernel, 1.0).apply(squared, total_norms, total_norms)
        shift = count * np.exp(position[-1])
        factor = factorise(matrix, shift)
        coefficients = cho_solve((factor, True), labels.values, check_finite=False)
        misfit = np.vdot(labels.values, coefficients)
        loss = count * np.log(misfit) + 2 * np.log(np.diag(factor)).sum()

        triangle = lapack.dpotri(factor, lower=True)[0].T
        slope = None if kernel == "linear" else _slope(kernel, squared, matrix)
        traces, pushes = [], []
        for weight, view, view_norms in zip(weights, distances, norms, strict=True):
            if slope is None:
                change = Kernel(kernel, 1.0).apply(view, view_norms, view_norms)
            else:
                change = np.multiply(slope, view, out=squared)
            trace = 2 * np.vdot(triangle, change) - np.diag(triangle) @ np.diag(change)
            traces.append(weight * trace)
            pushes.append(weight * (change @ coefficients))
        traces.append(shift * np.trace(triangle))
        pushes.append(shift * coefficients)

        # The average of the observed and expected information needs no further matrix product
        # (Gilmour, Thompson and Cullis 1995).
        pulls = np.tensordot(pushes, coefficients, 2) / misfit
        whitened = solve_triangular(factor, np.hstack(pushes), lower=True, check_finite=False)
        whitened = whitened.T.reshape(len(pushes), -1)
        information = count * (whitened @ whitened.T / misfit - np.outer(pulls, pulls))
        half = labels.independent / 2
        return half * loss, half * (traces - count * pulls), half * information


def _slope(kernel: str, squared: Array, matrix: Array) -> Array:
    """The derivative of each entry of the kernel `matrix` in its own squared distance."""
    stretch = 1e-5
    unused = np.empty(0)
    slope = Kernel(kernel, (1 + stretch) ** -0.5).apply(squared, unused, unused)
    slope -= matrix
    # Where the distance is 0 so is every view's, and the slope is multiplied away.
    slope /= stretch * np.maximum(squared, 1e-12)
    return slope


def _newton_step(estimate: Estimate, prior: Prior) -> tuple[Array, float]:
    """A step that respects the prior's bounds, and the gain that it promises."""
    position = estimate.position
    gradient = estimate.gradient + prior.precision @ (position - prior.mean)
    # A logarithm adds the gradient to the curvature, which matters for a weight bound for zero.
    curvature = estimate.information + np.diag(np.maximum(estimate.gradient, 0)) + prior.precision
    free = np.where(gradient > 0, position > prior.lowest, position < prior.highest)
    step = np.zeros(len(position))
    step[free] = -np.linalg.solve(curvature[np.ix_(free, free)], gradient[free])
    promised = -float(gradient @ step) / 2
    return step / max(1.0, np.abs(step).max() / _LONGEST_STEP), promised
