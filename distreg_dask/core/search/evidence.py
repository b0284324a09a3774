"""The marginal likelihood of a kernel's settings, and its derivatives.

Kernel ridge regression is the mean of a Gaussian process whose labels have the covariance
σ²(K + nλI). The density of the labels under that process rewards fit and charges for flexibility,
and unlike a held-out error it is cheap to differentiate. σ² is maximised away.

A *position* is the vector (θ₁, …, θ_V, log λ), for the kernel of Σ exp(θ_v)·D_v at length scale 1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import add
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import cho_solve, lapack, solve_triangular

from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.search.held_out import factorise


@dataclass(frozen=True, eq=False)
class Views:
    """V views of m bags, each in a unit that makes its mean squared distance 1.

    Attributes
    ----------
    distances : V arrays of shape (m, m)
    norms : V arrays of shape (m,)
    units : (V,) array
        What each view's squared distances were divided by.
    """

    names: Sequence[str]
    distances: Sequence[Array]
    norms: Sequence[Array]
    units: Array

    @classmethod
    def of(
        cls, names: Sequence[str], distances: Mapping[str, Array], norms: Mapping[str, Array]
    ) -> Self:
        """The named views, rescaled."""
        units = {name: float(distances[name].mean()) or 1.0 for name in names}
        return cls(
            names,
            [np.divide(distances[name], units[name], dtype=np.float64) for name in names],
            [norms[name] / units[name] for name in names],
            np.array(list(units.values())),
        )

    def __len__(self) -> int:
        return len(self.names)

    def select(self, kept: Array) -> "Views":
        """The views at the positions `kept`."""
        return Views(
            [self.names[view] for view in kept],
            [self.distances[view] for view in kept],
            [self.norms[view] for view in kept],
            self.units[kept],
        )

    def among(self, rows: Array) -> "Views":
        """The same views of some of the bags, given in increasing order."""
        if len(rows) == len(self.norms[0]):
            return self
        distances = [view.take(rows, axis=0).take(rows, axis=1) for view in self.distances]
        return Views(self.names, distances, [view[rows] for view in self.norms], self.units)

    def combine(self, weights: Array) -> tuple[Array, Array]:
        """The weighted sums of the squared distances and of the squared norms."""
        squared = weights[0] * self.distances[0]
        for weight, view in zip(weights[1:], self.distances[1:], strict=True):
            squared += weight * view
        return squared, weights @ np.array(self.norms)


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
        power = singular**2 / np.sum(singular**2)
        kept = power > 1e-14
        return cls(rows, left[:, kept] * np.sqrt(power[kept]), float(1 / np.sum(power**2)))


class Evidence(NamedTuple):
    """How well a position explains some labels, in nats and up to a constant. Lower is better.

    Attributes
    ----------
    loss : float
        The negative log-likelihood, whose derivatives are `gradient` and `information`.
    held_out : float
        Half the logarithm of the squared leave-one-out error, for each label.
    """

    loss: float
    held_out: float
    gradient: Array
    information: Array

    def plus(self, other: "Evidence") -> "Evidence":
        """The evidence of two independent groups of labels."""
        return Evidence._make(map(add, self, other))


def weigh(views: Views, labels: Labels, kernel: str, position: Array) -> Evidence:
    """The evidence at a position, for the price of one matrix inverse."""
    views = views.among(labels.rows)
    count, weights = len(labels.rows), np.exp(position[:-1])
    squared, norms = views.combine(weights)
    matrix = Kernel(kernel, 1.0).apply(squared, norms, norms)
    shift = count * np.exp(position[-1])
    factor = factorise(matrix, shift)
    coefficients = cho_solve((factor, True), labels.values, check_finite=False)
    misfit = np.vdot(labels.values, coefficients)
    loss = count * np.log(misfit) + 2 * np.log(np.diag(factor)).sum()
    half_inverse = lapack.dpotri(factor, lower=True)[0].T
    held_out = count * np.log(np.sum((coefficients / np.diag(half_inverse)[:, None]) ** 2))

    # With C = K + nλI, each derivative C′ enters through tr(C⁻¹C′) and C′α alone.
    half_inverse[np.diag_indices(count)] /= 2
    slope = None if kernel == "linear" else _slope(kernel, squared, norms, matrix)
    traces, pushes = [], []
    for weight, view, view_norms in zip(weights, views.distances, views.norms, strict=True):
        if slope is None:
            change = Kernel(kernel, 1.0).apply(view, view_norms, view_norms, out=matrix)
        else:
            change = np.multiply(slope, view, out=matrix)
        traces.append(weight * 2 * np.vdot(half_inverse, change))
        pushes.append(weight * (change @ coefficients))
    traces.append(shift * 2 * np.trace(half_inverse))
    pushes.append(shift * coefficients)
    pulls = np.tensordot(pushes, coefficients, 2) / misfit
    gradient = np.array(traces) - count * pulls

    # The mean of the observed and the expected information needs no product of two matrices.
    whitened = solve_triangular(factor, np.hstack(pushes), lower=True, check_finite=False)
    whitened = whitened.T.reshape(len(pushes), -1)
    information = count * (whitened @ whitened.T / misfit - np.outer(pulls, pulls))
    half = labels.independent / 2
    return Evidence(half * loss, half * held_out, half * gradient, half * information)


def _slope(kernel: str, squared: Array, norms: Array, matrix: Array) -> Array:
    """The derivative of each entry of `matrix` in its own squared distance, by a difference."""
    stretch = 1e-4
    slope = Kernel(kernel, (1 + stretch) ** -0.5).apply(squared, norms, norms)
    slope -= matrix
    slope /= stretch * squared + 1e-300  # Equal bags get 0, and stay equal under any weights.
    return slope
