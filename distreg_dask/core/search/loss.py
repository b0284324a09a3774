"""How badly a kernel's settings explain the labels, in nats, with derivatives.

The loss blends two measures that come from the same matrix inverse.

- The negative log-likelihood of a Gaussian process with the covariance σ²(K + nλI), whose mean is
  kernel ridge regression. σ² is maximised away. It is steady on few bags, but it also rewards a
  kernel for telling which labels are noisy, which predicts nothing.
- Half the logarithm of the squared leave-one-out error, for each label. This is what users care
  about, but it is erratic on few bags.

A *position* is the vector (θ₁, …, θ_V, log λ), for the kernel of Σ exp(θ_v)·D_v at length scale 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import KERNELS, Kernel
from distreg_dask.core.search.evidence import TargetGroup, Views
from distreg_dask.core.search.held_out import shifted_inverse
from distreg_dask.errors import InputError, suggestion

_EVEN_BLEND = 100  # The number of labelled bags at which the two measures count the same.


@dataclass(frozen=True, eq=False)
class Loss:
    """The loss at a position, up to a constant.

    Attributes
    ----------
    gradient : (V + 1,) array
    curvature : (V + 1, V + 1) array
        A positive semi-definite stand-in for the second derivatives.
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


def loss_at(position: Array, views: Views, labels: TargetGroup, kernel: str) -> Loss:
    """The loss on one group of labels."""
    views = views.among(labels.rows)
    count, weights = len(labels.rows), np.exp(position[:-1])
    squared, norms = views.combine(weights)
    matrix = Kernel(kernel, 1.0).apply(squared, norms, norms)
    shift = count * np.exp(position[-1])
    inverse, log_determinant = shifted_inverse(matrix, shift)
    coefficients, diagonal = inverse @ labels.values, np.diag(inverse)[:, None]
    errors = coefficients / diagonal
    misfit, error = np.vdot(labels.values, coefficients), np.vdot(errors, errors)
    blend = count / (count + _EVEN_BLEND)
    value = (1 - blend) * (count * np.log(misfit) + log_determinant) + blend * count * np.log(error)

    # A change C′ of K + nλI changes the value by ⟨sensitivity, C′⟩ − ⟨probe, C′α⟩.
    scale = 2 * blend * count / error
    probe = (1 - blend) * count * coefficients / misfit + scale * inverse @ (errors / diagonal)
    root = inverse * np.sqrt(scale * np.sum(errors**2 / diagonal, axis=1))
    sensitivity = root @ root.T
    sensitivity += np.multiply(inverse, 1 - blend, out=root)
    traces, pushes = [], []
    for weight, change in zip(weights, _changes(views, kernel, squared, matrix), strict=True):
        traces.append(weight * np.vdot(sensitivity, change))
        pushes.append(weight * (change @ coefficients))
    traces.append(shift * np.trace(sensitivity))
    pushes.append(shift * coefficients)
    gradient = np.array(traces) - np.tensordot(pushes, probe, 2)

    # The mean of the likelihood's observed and expected information, which comes almost free.
    pulls = np.tensordot(pushes, coefficients, 2) / misfit
    solved = np.hsplit(inverse @ np.hstack(pushes), len(pushes))
    products = np.tensordot(pushes, solved, ([1, 2], [1, 2]))
    curvature = count * (products / misfit - np.outer(pulls, pulls))
    half = labels.independent / 2
    return Loss(float(half * value), half * gradient, half * curvature)


def _changes(views: Views, kernel: str, squared: Array, matrix: Array) -> Iterator[Array]:
    """The derivative of the kernel `matrix` in each view's weight. Each overwrites `matrix`."""
    if kernel == "linear":
        for view, norms in zip(views.distances, views.norms, strict=True):
            yield Kernel(kernel, 1.0).apply(view, norms, norms, out=matrix)
        return
    slope = matrix * _log_slope(kernel, squared)
    for view in views.distances:
        yield np.multiply(slope, view, out=matrix)


def _log_slope(kernel: str, squared: Array) -> Array | float:
    """The derivative of the kernel's logarithm in the squared distance, at length scale 1."""
    slope: Array | float
    match kernel:
        case "gaussian":
            slope = -1.0
        case "laplace":  # Infinite between equal bags, where it multiplies only zeros.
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
