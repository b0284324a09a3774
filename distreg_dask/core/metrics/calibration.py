"""Class probabilities and novelty, calibrated on held-out bags."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_softmax, softmax

from distreg_dask.core.arrays import Array
from distreg_dask.core.metrics.stored import ArrayFields


@dataclass(frozen=True, eq=False)
class Probabilities(ArrayFields):
    """Class probabilities, as ``softmax(sharpness * scores + offsets)``.

    Attributes
    ----------
    sharpness : float
        The inverse temperature, which is always positive. Leaving a bag out lowers the score of its
        own class, so with no signal an unconstrained fit would predict the opposite of the scores.
    offsets : (C,) array
    """

    sharpness: float
    offsets: Array

    @classmethod
    def fit(cls, scores: Array, labels: Array, weights: Array | None = None) -> Self:
        """Calibrate on (m, C) out-of-sample scores of one-hot targets, and (m,) class numbers."""
        from scipy.optimize import minimize

        count, n_classes = scores.shape
        # As in Platt scaling the targets are smoothed, so that k bags of a class support odds of at
        # most k + 1 to 1, even if the classes are separable.
        smoothing = 1 / (np.bincount(labels, minlength=n_classes)[labels] + 2)
        targets = np.repeat(smoothing[:, None] / max(1, n_classes - 1), n_classes, axis=1)
        targets[np.arange(count), labels] = 1 - smoothing if n_classes > 1 else 1
        shares = (np.ones(count) if weights is None else weights / weights.mean())[:, None]
        precision = np.concatenate([[1e-4], np.ones(n_classes)])

        def loss(parameters: Array) -> tuple[float, Array]:
            logs = log_softmax(parameters[0] * scores + parameters[1:], axis=1)
            excess = shares * (np.exp(logs) - targets)
            slope = np.concatenate([[np.vdot(excess, scores)], excess.sum(axis=0)])
            value = precision @ parameters**2 / 2 - np.vdot(shares * targets, logs)
            return value, slope + precision * parameters

        best = minimize(
            loss,
            np.concatenate([[4.0], np.zeros(n_classes)]),
            jac=True,
            method="L-BFGS-B",
            bounds=[(0.01, None)] + [(None, None)] * n_classes,
            options={"ftol": 1e-14, "gtol": 1e-8},
        )
        return cls(float(best.x[0]), best.x[1:])

    def predict(self, scores: Array) -> Array:
        """Return the (n, C) probabilities for (n, C) scores."""
        probabilities: Array = softmax(self.sharpness * scores + self.offsets, axis=1)
        return probabilities


@dataclass(frozen=True, eq=False)
class Novelty(ArrayFields):
    """A detector of bags that lie unusually far from their nearest training bag.

    Attributes
    ----------
    usual : float
        The median distance from a training bag to its nearest neighbour, ignoring duplicates.
    limit : float
        The distance that about 1% or fewer of ordinary bags exceed.
    """

    usual: float
    limit: float

    @classmethod
    def fit(cls, nearest_squared: Array) -> Self:
        """Calibrate on the (m,) squared distances from held-out bags to their nearest others."""
        distances = np.sqrt(nearest_squared[np.isfinite(nearest_squared) & (nearest_squared > 0)])
        if not len(distances):
            return cls(1.0, 0.0)
        # A small sample cannot estimate the 99th percentile, so the 99.5th is also extrapolated
        # from the 90th, under an exponential tail.
        q90, q99 = np.quantile(distances, [0.9, 0.99])
        tail = q90 + math.log(20) * np.mean(distances[distances >= q90] - q90)
        margin = 1 + 8 / len(distances)
        return cls(float(np.median(distances)), float(max(q99, tail) * margin))

    def ratio(self, nearest_squared: Array) -> Array:
        """Return the (n,) distances to the nearest training bag, as multiples of the usual one."""
        ratios: Array = np.sqrt(np.maximum(nearest_squared, 0)) / self.usual
        return ratios

    def flag(self, nearest_squared: Array) -> Array:
        """Return the (n,) mask of the bags that are unlike any seen in training."""
        return nearest_squared > self.limit**2
