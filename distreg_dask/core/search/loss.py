"""The loss that the search minimises, in nats, with its derivatives.

The loss blends two criteria that come from the same matrix inverse.

- The negative log-likelihood of a Gaussian process with the covariance σ²(K + nλI), whose mean is
  kernel ridge regression. σ² is set to its maximum-likelihood value. This criterion is stable on
  few bags, but it also rewards a kernel for telling which labels are noisy, which does not improve
  predictions.
- Half the logarithm of the squared leave-one-out error, times the number of labels. This is what
  users care about, but it is erratic on few bags.

A *position* is the vector (θ₁, …, θ_V, log λ). It stands for the ridge λ and the kernel, at length
scale 1, of the squared distances Σ exp(θ_v)·D_v, where D_v holds those of view v.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import KERNELS, Kernel
from distreg_dask.core.search.held_out import shifted_inverse
from distreg_dask.core.search.inputs import TargetGroup, ViewDistances
from distreg_dask.errors import InputError, suggestion

_EVEN_BLEND = 100  # The number of labelled bags at which the two criteria weigh the same.
_SMOOTHING = 0.01  # δ² as a share of the mean squared error.


@dataclass(frozen=True, eq=False)
class Loss:
    """The loss at a position, up to a constant.

    Attributes
    ----------
    gradient : (V + 1,) array
    curvature : (V + 1, V + 1) array
        A positive semi-definite approximation of the Hessian.
    """

    value: float
    gradient: Array
    curvature: Array

    def __add__(self, other: "Loss") -> "Loss":
        return Loss(
            self.value + other.value,
            self.gradient + other.gradient,
            self.curvature + other.curvature,
        )


@dataclass(frozen=True, eq=False)
class Residuals:
    """The fit of one group of targets with the matrix C = K + nλI, and its loss.

    A change C′ changes `value` by ⟨sensitivity, C′⟩ − ⟨probe, C′α⟩, where α is `coefficients`.
    The loss is `value` times `weight`.
    """

    inverse: Array
    coefficients: Array
    misfit: float
    value: float
    sensitivity: Array
    probe: Array
    weight: float

    @classmethod
    def of(cls, matrix: Array, shift: float, labels: TargetGroup, robust: bool = False) -> Self:
        """Fit the labels with a kernel `matrix`, at nλ = `shift`.

        If `robust`, the squared sum of the errors' sizes stands for the sum of their squares, so
        that the few bags with the largest errors do not decide many weights.
        """
        count = len(labels.rows)
        inverse, log_determinant = shifted_inverse(matrix, shift)
        coefficients, diagonal = inverse @ labels.values, np.diag(inverse)[:, None]
        errors = coefficients / diagonal
        misfit, squares = np.vdot(labels.values, coefficients), np.sum(errors**2, axis=1)
        slopes = _absolute_slopes(squares) if robust else np.ones(count)
        error, blend = slopes @ squares, count / (count + _EVEN_BLEND)
        likelihood = count * np.log(misfit) + log_determinant
        value = (1 - blend) * likelihood + blend * count * np.log(error)

        scale = 2 * blend * count / error
        pulls = scale * slopes[:, None] * errors / diagonal
        probe = (1 - blend) * count * coefficients / misfit + inverse @ pulls
        root = inverse * np.sqrt(np.sum(pulls * errors, axis=1))
        sensitivity = root @ root.T
        sensitivity += np.multiply(inverse, 1 - blend, out=root)
        weight = labels.n_independent / 2
        return cls(inverse, coefficients, misfit, value, sensitivity, probe, weight)

    def matrix_gradient(self) -> Array:
        """Return the derivative of the loss in each entry of C."""
        gradient: Array = self.weight * (self.sensitivity - self.probe @ self.coefficients.T)
        return gradient


def _absolute_slopes(squares: Array) -> Array:
    """Return the derivatives of (Σ √(e² + δ²))² in the `squares` e², where δ smooths the kink."""
    sizes = np.sqrt(squares + _SMOOTHING * squares.mean())
    slopes: Array = sizes.sum() * (1 / sizes + _SMOOTHING * np.mean(1 / sizes))
    return slopes


def loss_at(position: Array, views: ViewDistances, labels: TargetGroup, kernel: str) -> Loss:
    """Compute the loss and its derivatives at a position, for one group of targets."""
    views = views.subset(labels.rows)
    if kernel == "linear" and np.allclose(labels.values.sum(axis=0), 0):
        # Centred bags and centred labels both sum to 0, so in a wide view the others would give
        # away each bag's label. A constant in the kernel stands for the intercept, and stops that.
        views = replace(views, norms=[norms + norms.mean() for norms in views.norms])
    count, weights = len(labels.rows), np.exp(position[:-1])
    squared, norms = views.combine(weights)
    matrix = Kernel(kernel, 1.0).apply(squared, norms, norms)
    shift = count * np.exp(position[-1])
    fit = Residuals.of(matrix, shift, labels)
    coefficients, sensitivity, misfit = fit.coefficients, fit.sensitivity, fit.misfit

    # These are ⟨sensitivity, C′⟩ and C′α, for each entry of the position.
    traces, derivative_products = [], []
    for weight, derivative in zip(
        weights, _kernel_derivatives(views, kernel, squared, matrix), strict=True
    ):
        traces.append(weight * np.vdot(sensitivity, derivative))
        derivative_products.append(weight * (derivative @ coefficients))
    traces.append(shift * np.trace(sensitivity))
    derivative_products.append(shift * coefficients)
    gradient = np.array(traces) - np.tensordot(derivative_products, fit.probe, 2)

    # The curvature is the average information: the mean of the likelihood's observed and expected
    # information, which needs only products with vectors.
    misfit_slopes = np.tensordot(derivative_products, coefficients, 2) / misfit
    solved = np.hsplit(fit.inverse @ np.hstack(derivative_products), len(derivative_products))
    products = np.tensordot(derivative_products, solved, ([1, 2], [1, 2]))
    curvature = count * (products / misfit - np.outer(misfit_slopes, misfit_slopes))
    return Loss(float(fit.weight * fit.value), fit.weight * gradient, fit.weight * curvature)


def _kernel_derivatives(
    views: ViewDistances, kernel: str, squared: Array, matrix: Array
) -> Iterator[Array]:
    """Yield the derivative of the kernel `matrix` in each view's weight, overwriting `matrix`."""
    if kernel == "linear":
        for view, norms in zip(views.distances, views.norms, strict=True):
            yield Kernel(kernel, 1.0).apply(view, norms, norms, out=matrix)
        return
    slope = matrix * log_slope(kernel, squared)
    for view in views.distances:
        yield np.multiply(slope, view, out=matrix)


def log_slope(kernel: str, squared: Array) -> Array | float:
    """Return the derivative of the log-kernel in the squared distance, at length scale 1."""
    slope: Array | float
    match kernel:
        case "gaussian":
            slope = -1.0
        case "laplace":  # The slope is infinite between equal bags, but there it multiplies 0.
            slope = -0.5 / np.sqrt(squared + 1e-100)
        case "matern32":
            slope = -1.5 / (1 + np.sqrt(3 * squared))
        case "matern52":
            linear = 1 + np.sqrt(5 * squared)
            slope = -2.5 * linear / (3 * linear + 5 * squared)
        case "cauchy":
            slope = -1 / (1 + squared)
        case _:
            raise InputError(f"There is no kernel {kernel!r}. {suggestion(kernel, KERNELS)}")
    return slope
