"""The loss that the search minimises, in nats, with its derivatives.

The loss blends two criteria that come from the same matrix inverse.

- The negative log-likelihood of a Gaussian process with the covariance σ²(K + nλI), whose mean is
  kernel ridge regression. σ² is set to its maximum-likelihood value. This criterion is stable on
  few bags, but it also rewards a kernel for telling which labels are noisy, which does not improve
  predictions.
- Half the logarithm of the squared leave-one-out error, times the number of labels. This is what
  users care about, but it is erratic on few bags.

With groups, a whole group is left out, and the likelihood is that of the groups' means. It then
counts only as far as the labels vary between the groups.

A *position* is the vector (θ₁, …, θ_V, log λ). It stands for the ridge λ and the kernel, at length
scale 1, of the squared distances Σ exp(θ_v)·D_v, where D_v holds those of view v.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import KERNELS, Kernel
from distreg_dask.core.search.held_out import shifted_inverse, solve_within_groups
from distreg_dask.core.search.inputs import LabelPattern, ViewDistances
from distreg_dask.errors import InputError, suggestion

_EVEN_BLEND = 100  # The number of labelled bags at which the two criteria weigh the same.
_NEGLIGIBLE = 1e-4  # Below this weight, the likelihood would be that of rounding.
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
    """The fit of one pattern of labels with the matrix C = K + nλI, and its loss.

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
    def of(cls, matrix: Array, shift: float, labels: LabelPattern, robust: bool = False) -> Self:
        """Fit the labels with a kernel `matrix` that is `labels.weighted`, at nλ = `shift`.

        If `robust`, the squared sum of the errors' sizes stands for the sum of their squares, so
        that the few bags with the largest errors do not decide many weights.
        """
        count, design = labels.n_effective, labels.design
        inverse, log_determinant = shifted_inverse(matrix, shift)
        coefficients = inverse @ labels.values
        errors = solve_within_groups(inverse, design, coefficients)
        squares = np.sum(errors**2, axis=1)
        slopes = _absolute_slopes(squares) if robust else np.ones(len(squares))
        error = slopes @ squares
        blend = 1 - labels.between_groups * _EVEN_BLEND / (count + _EVEN_BLEND)
        scaled = (2 * blend * count / error) * slopes[:, None] * errors
        pulls = solve_within_groups(inverse, design, scaled)
        value = blend * count * np.log(error)
        sensitivity = _between_inverses(inverse, pulls, errors, labels)
        if blend < 1 - _NEGLIGIBLE:
            likelihood, slope = (
                _likelihood(inverse, log_determinant, labels.values)
                if design.groups is None
                else _likelihood_of_groups(matrix, shift, labels)
            )
            value += (1 - blend) * likelihood
            sensitivity += np.multiply(slope, 1 - blend, out=slope)
        misfit, weight = np.vdot(labels.values, coefficients), labels.n_independent / 2
        return cls(inverse, coefficients, misfit, value, sensitivity, inverse @ pulls, weight)

    def matrix_gradient(self) -> Array:
        """Return the derivative of the loss in each entry of C."""
        gradient: Array = self.weight * (self.sensitivity - self.probe @ self.coefficients.T)
        return gradient


def _between_inverses(inverse: Array, pulls: Array, errors: Array, labels: LabelPattern) -> Array:
    """Return A·M·A for the `inverse` A, where M is ``pulls @ errors.T`` within groups, else 0."""
    is_alone = np.bincount(labels.units)[labels.units] == 1
    root = inverse.compress(is_alone, axis=1) * np.sqrt(np.sum(pulls * errors, axis=1)[is_alone])
    product: Array = root @ root.T
    if len(grouped := np.flatnonzero(~is_alone)):
        left, units = inverse[grouped], labels.design[grouped].units(len(grouped))
        if (units.max() + 1) * errors.shape[1] < len(grouped):  # M has a lower rank than size.
            members = units == np.arange(units.max() + 1)[:, None]
            left, right = (
                np.vstack([members * column for column in each[grouped].T]) @ left
                for each in (pulls, errors)
            )
        else:
            related = labels.design[grouped].related(len(grouped))
            right = (pulls[grouped] @ errors[grouped].T * related) @ left
        half = left.T @ (right / 2)
        product += half + half.T
    return product


def _likelihood(inverse: Array, log_determinant: float, values: Array) -> tuple[float, Array]:
    """Return −2 times the log-likelihood of some `values`, and its derivative in C."""
    count, coefficients = len(inverse), inverse @ values
    misfit = np.vdot(values, coefficients)
    slope = coefficients @ (coefficients.T * (-count / misfit))
    slope += inverse
    return float(count * np.log(misfit) + log_determinant), slope


def _likelihood_of_groups(matrix: Array, shift: float, labels: LabelPattern) -> tuple[float, Array]:
    """Do as `_likelihood` does, for the groups' means, scaled to the same size as the labels."""
    means = labels.group_means
    values = means @ labels.values / labels.between_groups**0.5
    value, slope = _likelihood(*shifted_inverse(means @ (means @ matrix).T, shift), values)
    return value, means.T @ (means.T @ slope).T


def _absolute_slopes(squares: Array) -> Array:
    """Return the derivatives of (Σ √(e² + δ²))² in the `squares` e², where δ smooths the kink."""
    sizes = np.sqrt(squares + _SMOOTHING * squares.mean())
    slopes: Array = sizes.sum() * (1 / sizes + _SMOOTHING * np.mean(1 / sizes))
    return slopes


def loss_at(position: Array, views: ViewDistances, labels: LabelPattern, kernel: str) -> Loss:
    """Compute the loss and its derivatives at a position, for one pattern of labels."""
    views = views.subset(labels.rows)
    if kernel == "linear" and np.allclose(
        np.sqrt(labels.design.relative_weights(len(labels.rows))) @ labels.values, 0
    ):
        # Centred bags and centred labels both sum to 0, so in a wide view the others would give
        # away each bag's label. A constant in the kernel stands for the intercept, and stops that.
        views = replace(views, norms=[norms + norms.mean() for norms in views.norms])
    count, weights = len(labels.rows), np.exp(position[:-1])
    squared, norms = views.combine(weights)
    matrix = labels.weighted(Kernel(kernel, 1.0).apply(squared, norms, norms))
    shift = count * np.exp(position[-1])
    fit = Residuals.of(matrix, shift, labels)
    coefficients, sensitivity, misfit = fit.coefficients, fit.sensitivity, fit.misfit

    # These are ⟨sensitivity, C′⟩ and C′α, for each entry of the position.
    traces, derivative_products = [], []
    for weight, derivative in zip(
        weights, _kernel_derivatives(views, labels, kernel, squared, matrix), strict=True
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
    curvature = labels.n_effective * (products / misfit - np.outer(misfit_slopes, misfit_slopes))
    return Loss(float(fit.weight * fit.value), fit.weight * gradient, fit.weight * curvature)


def _kernel_derivatives(
    views: ViewDistances, labels: LabelPattern, kernel: str, squared: Array, matrix: Array
) -> Iterator[Array]:
    """Yield the derivative of the kernel `matrix` in each view's weight, overwriting `matrix`."""
    if kernel == "linear":
        for view, norms in zip(views.distances, views.norms, strict=True):
            yield labels.weighted(Kernel(kernel, 1.0).apply(view, norms, norms, out=matrix))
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
