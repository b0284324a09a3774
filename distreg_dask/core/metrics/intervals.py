"""Conformal prediction intervals, whose width follows whatever makes a bag hard to predict."""

import math
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Self

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import INDEPENDENT, Design
from distreg_dask.core.metrics.stored import ArrayFields
from distreg_dask.errors import InputError, counted

# The scale may be constant in the predicted value, or linear between these quantiles of it.
_KNOTS = ((0.5,), (0.02, 0.98), (0.02, 0.25, 0.5, 0.75, 0.98))
_BAGS_PER_PARAMETER = 20
_SMALLEST_ERROR = 0.01  # As a share of the mean. Exact predictions would ask for a scale of 0.
_FARTHEST = 1e6  # No bag counts as farther from the training bags, in usual distances.
_NEWTON_STEPS = 100
_NEGLIGIBLE_GAIN = 1e-12  # In the mean log-likelihood.


@dataclass(frozen=True, eq=False)
class Intervals(ArrayFields):
    """Normalised conformal intervals, with the scale √(1 + N₀/N) · exp g(f) · (1 + r)ᵖ.

    N is a bag's effective size, f its prediction, and r its distance from the nearest training bag
    as a multiple of the usual one.

    Attributes
    ----------
    crossover : float
        N₀, the size at which sampling the points causes half of the squared error.
    scores, weights : (m,) arrays
        The sorted absolute residuals, each divided by its bag's scale, and their bags' weights.
        Those have a mean of 1, and are left out if they are equal.
    knots, log_scales : (k,) arrays
        g is linear between these points, and constant beyond them.
    power : float
        p, which is never negative.
    """

    crossover: float
    scores: Array
    weights: Array = field(default_factory=lambda: np.empty(0))
    knots: Array = field(default_factory=lambda: np.zeros(1))
    log_scales: Array = field(default_factory=lambda: np.zeros(1))
    power: float = 0.0

    @classmethod
    def fit(
        cls,
        residuals: Array,
        effective_sizes: Array,
        predicted: Array,
        novelty: Array,
        design: Design = INDEPENDENT,
    ) -> Self:
        """Calibrate on (m,) out-of-sample residuals, NaN where a bag has no label."""
        known = ~np.isnan(residuals)
        errors, design = np.abs(residuals[known]), Design(design.groups, design.bag_weights)[known]
        bags = effective_sizes[known], predicted[known], novelty[known]
        fitted = cls(_estimate_crossover(errors, bags[0]), errors)
        if errors.any():
            knots, log_scales, power = _fit_scale(errors / fitted.scale(*bags), *bags[1:], design)
            fitted = replace(fitted, knots=knots, log_scales=log_scales, power=power)
        scores = errors / fitted.scale(*bags)
        order, weights = np.argsort(scores), design.relative_weights(len(scores))
        kept = fitted.weights if design.weights is None else weights[order]
        return replace(fitted, scores=scores[order], weights=kept)

    def scale(self, effective_sizes: Array, predicted: Array, novelty: Array) -> Array:
        """Return the size of each bag's error, up to a factor that all share."""
        logs = np.interp(predicted, self.knots, self.log_scales) + self.power * _reach(novelty)
        return np.asarray(np.sqrt(1 + self.crossover / effective_sizes) * np.exp(logs))

    def quantile(self, level: float) -> float:
        """Return the multiple of its `scale` that covers the error of a share `level` of bags."""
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
        if len(self.weights):
            rank = 1 + int(np.searchsorted(np.cumsum(self.weights)[:-1], rank - 1e-9))
        return float(self.scores[rank - 1])


def _reach(novelty: Array) -> Array:
    return np.asarray(np.log1p(np.minimum(novelty, _FARTHEST)))


def _fit_scale(
    errors: Array, predicted: Array, novelty: Array, design: Design
) -> tuple[Array, Array, float]:
    """Return the knots, g at them, and p, of the scale with the best information criterion."""
    errors = np.maximum(errors / errors.mean(), _SMALLEST_ERROR)
    shares = design.relative_weights(len(errors)) / len(errors)
    n_effective = _effective_count(np.log(errors), design.units(len(errors)))
    found = []
    for levels, uses_distance in product(_KNOTS, (False, True)):
        knots = np.unique(np.quantile(predicted, levels))
        count = len(knots) - 1 + uses_distance
        if count * _BAGS_PER_PARAMETER <= n_effective:
            hats = [np.interp(predicted, knots, unit) for unit in np.eye(len(knots))]
            basis = np.column_stack([*hats, uses_distance * _reach(novelty)])
            loss, (*log_scales, power) = _fit_log_linear(errors, basis, shares)
            criterion = n_effective * loss + count * math.log(n_effective) / 2
            found.append((criterion, knots, np.subtract(log_scales, log_scales[0]), float(power)))
    return min(found, key=lambda each: each[0])[1:]


def _effective_count(values: Array, units: Array) -> float:
    """Return how many independent values would tell as much as these, which come in groups."""
    deviations, n_groups = values - values.mean(), units.max() + 1
    between = np.sum(np.bincount(units, deviations) ** 2)
    if n_groups == 1 or not between > 0:
        return float(n_groups)
    design_effect = between / np.sum(deviations**2)
    return float(np.clip(len(values) / design_effect, n_groups, len(values)))


def _fit_log_linear(errors: Array, basis: Array, shares: Array) -> tuple[float, Array]:
    """Fit Laplace errors whose log-scale is linear in a `basis`. The last slope is in [0, 2].

    The loss is convex, so a slope that would lie outside its range is best at the nearer end.
    """
    power = np.clip(_best_slopes(errors, basis, shares)[-1], 0, 2)
    others = _best_slopes(errors * np.exp(-power * basis[:, -1]), basis[:, :-1], shares)
    slopes = np.append(others, power)
    return _misfit(errors, basis @ slopes, shares), slopes


def _misfit(errors: Array, log_scales: Array, shares: Array) -> float:
    """Return the mean negative log-likelihood of Laplace errors, up to a constant."""
    with np.errstate(over="ignore", invalid="ignore"):
        return float(shares @ (errors * np.exp(-log_scales) + log_scales))


def _best_slopes(errors: Array, basis: Array, shares: Array) -> Array:
    """Return the slopes of least misfit, by Newton's method.

    L-BFGS can stop short of them, at a point that depends on the order of the bags.
    """
    slopes = np.zeros(basis.shape[1])
    for _ in range(_NEWTON_STEPS):
        curvatures = shares * errors * np.exp(-basis @ slopes)
        descent = (curvatures - shares) @ basis
        step = np.linalg.lstsq((basis.T * curvatures) @ basis, descent, rcond=None)[0]
        if step @ descent < _NEGLIGIBLE_GAIN:
            return np.asarray(slopes + step)
        misfit = _misfit(errors, basis @ slopes, shares)
        while not _misfit(errors, basis @ (slopes + step), shares) <= misfit:
            step /= 2
        slopes += step
    return slopes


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
