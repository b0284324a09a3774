"""How far to trust a prediction, learnt from bags that the model did not see."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax, softmax

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError, counted


@dataclass(frozen=True, eq=False)
class _Stored:
    """A dataclass of floats and numeric arrays."""

    def to_arrays(self) -> dict[str, Array]:
        """Every field, as a float64 array."""
        return {
            field.name: np.asarray(getattr(self, field.name), dtype=np.float64)
            for field in fields(self)
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """The inverse of `to_arrays`."""
        values: dict[str, Any] = {}
        for field in fields(cls):
            array = np.asarray(arrays[field.name])
            values[field.name] = array.item() if field.type is float else array
        return cls(**values)


@dataclass(frozen=True, eq=False)
class Intervals(_Stored):
    """Normalised conformal intervals, in which a bag of N points has the scale √(1 + N₀/N).

    Attributes
    ----------
    crossover : float
        N₀, the size at which sampling the points causes half of the squared error.
    scores : (m,) array
        The sorted absolute residuals, each divided by its bag's scale.
    """

    crossover: float
    scores: Array

    @classmethod
    def fit(cls, residuals: Array, effective_sizes: Array) -> Self:
        """Calibrate on (m,) out-of-sample residuals, NaN where a bag has no label."""
        labelled = ~np.isnan(residuals)
        errors, sizes = np.abs(residuals[labelled]), effective_sizes[labelled]
        crossover = _crossover(errors, sizes)
        return cls(crossover, np.sort(errors / np.sqrt(1 + crossover / sizes)))

    def half_width(self, effective_sizes: Array, level: float) -> Array:
        """The (n,) half-widths of intervals that cover a share `level` of new bags."""
        if not 0 < level < 1:
            raise InputError(f"An interval's level lies between 0 and 1, such as 0.9, not {level}.")
        count = len(self.scores)
        rank = max(1, math.ceil(round((count + 1) * level, 9)))
        if rank > count:
            needed = math.ceil(round(level / (1 - level), 6))
            lower = f", or ask for a level of at most {100 * count // (count + 1) / 100}"
            raise InputError(
                f"An interval at level {level} needs {counted(needed, 'labelled bag')}, and the "
                f"model was calibrated on {count:,}. Fit on more bags{lower if count else ''}."
            )
        widths: Array = self.scores[rank - 1] * np.sqrt(1 + self.crossover / effective_sizes)
        return widths


def _crossover(errors: Array, sizes: Array) -> float:
    """Estimate N₀ under a Laplace law for the errors, which a few wild ones do not sway."""
    if not errors.any():
        return 0.0
    typical = float(np.median(sizes))

    def loss(growth: float) -> float:
        scales = np.sqrt(1 + typical * math.expm1(growth) / sizes)
        misfit = len(errors) * np.log(np.mean(errors / scales)) + np.log(scales).sum()
        return float(misfit + 0.1 * growth)  # Settles on 0 when the sizes cannot tell.

    best = minimize_scalar(loss, bounds=(0, 5), method="bounded", options={"xatol": 1e-8})
    return typical * math.expm1(best.x) if best.fun < loss(0) else 0.0


@dataclass(frozen=True, eq=False)
class Probabilities(_Stored):
    """Class probabilities, as ``softmax(sharpness * scores + offsets)``.

    Attributes
    ----------
    sharpness : float
        Always positive. Leaving a bag out lowers the score of its own class, so with no signal an
        unconstrained fit would learn to predict the opposite of the scores.
    offsets : (C,) array
    """

    sharpness: float
    offsets: Array

    @classmethod
    def fit(cls, scores: Array, labels: Array) -> Self:
        """Calibrate on (m, C) out-of-sample scores of one-hot targets, and (m,) class numbers."""
        count, n_classes = scores.shape
        # Platt's targets: k bags of a class, all told apart, support odds of k + 1 to 1 at most.
        doubt = 1 / (np.bincount(labels, minlength=n_classes)[labels] + 2)
        targets = np.repeat(doubt[:, None] / max(1, n_classes - 1), n_classes, axis=1)
        targets[np.arange(count), labels] = 1 - doubt if n_classes > 1 else 1
        precision = np.concatenate([[1e-4], np.ones(n_classes)])

        def loss(parameters: Array) -> tuple[float, Array]:
            logs = log_softmax(parameters[0] * scores + parameters[1:], axis=1)
            excess = np.exp(logs) - targets
            slope = np.concatenate([[np.vdot(excess, scores)], excess.sum(axis=0)])
            value = precision @ parameters**2 / 2 - np.vdot(targets, logs)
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
        """The (n, C) probabilities for (n, C) scores."""
        probabilities: Array = softmax(self.sharpness * scores + self.offsets, axis=1)
        return probabilities


@dataclass(frozen=True, eq=False)
class Novelty(_Stored):
    """How far a bag lies from its nearest training bag, against what is usual.

    Attributes
    ----------
    usual : float
        The median distance from a training bag to its nearest other, duplicates aside.
    limit : float
        The distance that about 1% or fewer of ordinary bags exceed.
    """

    usual: float
    limit: float

    @classmethod
    def fit(cls, nearest_squared: Array) -> Self:
        """Learn from the (m,) squared distances of held-out training bags to their nearest."""
        distances = np.sqrt(nearest_squared[np.isfinite(nearest_squared) & (nearest_squared > 0)])
        if not len(distances):
            return cls(1.0, 0.0)
        # Few bags hold no 99th percentile, so an exponential tail carries the 90th to the 99.5th.
        shoulder, high = np.quantile(distances, [0.9, 0.99])
        tail = shoulder + math.log(20) * np.mean(distances[distances >= shoulder] - shoulder)
        margin = 1 + 8 / len(distances)
        return cls(float(np.median(distances)), float(max(high, tail) * margin))

    def ratio(self, nearest_squared: Array) -> Array:
        """The (n,) distances to the nearest training bag, as multiples of the usual one."""
        ratios: Array = np.sqrt(np.maximum(nearest_squared, 0)) / self.usual
        return ratios

    def flag(self, nearest_squared: Array) -> Array:
        """The (n,) mask of the bags that are unlike any seen in training."""
        return nearest_squared > self.limit**2
