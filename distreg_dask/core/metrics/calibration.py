"""Prediction intervals, class probabilities and novelty, calibrated on held-out bags."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from scipy.special import log_softmax, softmax

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError, counted


@dataclass(frozen=True, eq=False)
class _ArrayFields:
    """A base for dataclasses of floats and numeric arrays, which are saved as named arrays."""

    def to_arrays(self) -> dict[str, Array]:
        """Return every field as a float64 array, by name."""
        return {
            field.name: np.asarray(getattr(self, field.name), dtype=np.float64)
            for field in fields(self)
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """Rebuild an instance from the result of `to_arrays`."""
        values: dict[str, Any] = {}
        for field in fields(cls):
            array = np.asarray(arrays[field.name])
            values[field.name] = array.item() if field.type is float else array
        return cls(**values)


@dataclass(frozen=True, eq=False)
class Intervals(_ArrayFields):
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
        crossover = _estimate_crossover(errors, sizes)
        return cls(crossover, np.sort(errors / np.sqrt(1 + crossover / sizes)))

    def half_width(self, effective_sizes: Array, level: float) -> Array:
        """Return the (n,) half-widths of intervals that cover a share `level` of new bags."""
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


def _estimate_crossover(errors: Array, sizes: Array) -> float:
    """Estimate N₀ by maximum likelihood. The errors are taken as Laplace, to resist outliers."""
    from scipy.optimize import minimize_scalar  # It is slow to import, and only a fit needs it.

    if not errors.any():
        return 0.0
    typical = float(np.median(sizes))

    def loss(growth: float) -> float:
        scales = np.sqrt(1 + typical * math.expm1(growth) / sizes)
        misfit = len(errors) * np.log(np.mean(errors / scales)) + np.log(scales).sum()
        # The small penalty gives N₀ = 0 when the likelihood is flat, as it is with equal sizes.
        return float(misfit + 0.1 * growth)

    best = minimize_scalar(loss, bounds=(0, 5), method="bounded", options={"xatol": 1e-8})
    return typical * math.expm1(best.x) if best.fun < loss(0) else 0.0


@dataclass(frozen=True, eq=False)
class Probabilities(_ArrayFields):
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
    def fit(cls, scores: Array, labels: Array) -> Self:
        """Calibrate on (m, C) out-of-sample scores of one-hot targets, and (m,) class numbers."""
        from scipy.optimize import minimize

        count, n_classes = scores.shape
        # As in Platt scaling the targets are smoothed, so that k bags of a class support odds of at
        # most k + 1 to 1, even if the classes are separable.
        smoothing = 1 / (np.bincount(labels, minlength=n_classes)[labels] + 2)
        targets = np.repeat(smoothing[:, None] / max(1, n_classes - 1), n_classes, axis=1)
        targets[np.arange(count), labels] = 1 - smoothing if n_classes > 1 else 1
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
        """Return the (n, C) probabilities for (n, C) scores."""
        probabilities: Array = softmax(self.sharpness * scores + self.offsets, axis=1)
        return probabilities


@dataclass(frozen=True, eq=False)
class Novelty(_ArrayFields):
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
