"""A model of individuals, whose weighted mean over a bag is fitted to the bag's label.

This follows Flaxman, Wang and Smola (2015). A point's outcome is link(β·φ(x)), where φ has the
encoded columns, the bag's covariates, and a few kinks in each numeric column. Few bags say little
about how far β should be shrunk, so each Gauss-Newton step averages the ridge solutions of a grid
of priors and noises, by their marginal likelihoods.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.special import expit, logit, softmax

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.scaling import moments_by_bag
from distreg_dask.core.table import slices

_KINKS = np.array([-1.0, 0.0, 1.0])  # In standard deviations from the column's mean.
_MOST_KINKED = 64  # With more numeric columns than this, the model is linear in each.
# The grid: the prior variance of a kink over that of a slope, the share of the labels' noise that
# falls with a bag's size, and the penalty over the largest eigenvalue of the normal equations.
_KINK_VARIANCES = (0.0, 0.01, 0.1, 1.0)
_SAMPLING_SHARES = (0.0, 0.5, 0.9, 0.99)
_PENALTIES = np.logspace(-6, 2, 33)

_STEPS, _TOLERANCE = 30, 1e-3
_LONGEST_STEP = 1.0  # The root mean square change of the logits in one step.
_SATURATED = 40.0  # A logit beyond this gives 0 or 1, to within rounding.
_BISECTIONS = 60
_SCRATCH = 2**21


@dataclass(frozen=True, eq=False)
class AdditiveModel:
    """The outcome of an encoded point: logistic between two `limits` if there are any, or linear.

    Attributes
    ----------
    mean, deviation : (d,) arrays that standardise the columns and the covariates
    kinked : the number of leading columns that have kinks
    coefficients : β, with the intercept last
    """

    mean: Array
    deviation: Array
    kinked: int
    limits: tuple[float, float] | None
    coefficients: Array

    @classmethod
    def fit(
        cls,
        bags: BagArray,
        n_numeric: int,
        labels: Array,
        weights: Array,
        sizes: Array,
        limits: tuple[float, float] | None,
    ) -> AdditiveModel:
        """Fit encoded bags, with positive `weights`, whose labels average over `sizes` points.

        The first `n_numeric` columns are numbers. The others are indicators, and are not scaled.
        """
        means, variances = moments_by_bag(bags)
        means = np.column_stack([means, *bags.covariates.values()])
        variance = means.var(axis=0)
        variance[: bags.dim] += variances.mean(axis=0)
        variance[n_numeric : bags.dim] = 1
        deviation = np.where(variance > 1e-24 * (means**2).mean(axis=0), np.sqrt(variance), np.inf)
        kinked = n_numeric * (n_numeric <= _MOST_KINKED)
        coefficients = np.zeros(len(deviation) + kinked * len(_KINKS) + 1)
        if limits:
            labels = ((labels - limits[0]) / (limits[1] - limits[0])).clip(0, 1)
            coefficients[-1] = logit(np.average(labels, weights=weights).clip(1e-12, 1 - 1e-12))
        model = cls(means.mean(axis=0), deviation, kinked, limits, coefficients)
        return model._refined(bags, labels, weights, sizes)

    def outcomes(self, bags: BagArray, means: Array) -> Array:
        """Return each point's outcome, shifted on the link's scale to give the bags' `means`."""
        scores, shares, starts = self._scores(bags), bags.shares(), bags.offsets[:-1]
        if self.limits is None:
            shifts = means - np.add.reduceat(shares * scores, starts)
            return np.asarray(scores + shifts.repeat(bags.sizes))
        low, high = self.limits
        wanted = (means - low) / (high - low)
        middle = logit(wanted).clip(-_SATURATED, _SATURATED)
        least, most = (middle - f.reduceat(scores, starts) for f in (np.maximum, np.minimum))
        for _ in range(_BISECTIONS):
            shifts = (least + most) / 2
            chances = expit(scores + shifts.repeat(bags.sizes))
            is_low = np.add.reduceat(shares * chances, starts) < wanted
            least, most = np.where(is_low, shifts, least), np.where(is_low, most, shifts)
        return np.asarray(low + (high - low) * chances)

    def _refined(
        self, bags: BagArray, labels: Array, weights: Array, sizes: Array
    ) -> AdditiveModel:
        """Take Gauss-Newton steps. The first is exact if the link is linear."""
        model, shares, scores = self, bags.shares(), self._scores(bags)
        for step in range(_STEPS if self.limits else 1):
            outcomes = expit(scores) if self.limits else scores
            slopes = shares * outcomes * (1 - outcomes) if self.limits else shares
            jacobian = np.zeros((len(bags), len(self.coefficients)))
            for rows, owners, features in self._features(bags):
                starts = np.flatnonzero(np.diff(owners, prepend=-1))
                jacobian[owners[starts]] += np.add.reduceat(features * slopes[rows, None], starts)
            residuals = labels - np.add.reduceat(shares * outcomes, bags.offsets[:-1])
            response = residuals + jacobian @ model.coefficients
            best = _average_of_ridges(jacobian, response, weights, sizes, len(self.mean))
            changes = replace(self, coefficients=best)._scores(bags) - scores
            length = float(np.sqrt(shares @ changes**2 / len(bags)))
            # The average can swing between two priors, so later steps go only part of the way.
            rate = (
                _LONGEST_STEP / max(length, _LONGEST_STEP) / (1 + step // 5) if self.limits else 1
            )
            model = replace(
                self, coefficients=model.coefficients + rate * (best - model.coefficients)
            )
            scores = scores + rate * changes
            if length < _TOLERANCE:
                break
        return model

    def _scores(self, bags: BagArray) -> Array:
        return np.concatenate([each @ self.coefficients for _, _, each in self._features(bags)])

    def _features(self, bags: BagArray) -> Iterator[tuple[slice, Array, Array]]:
        """Yield a strip of the points at a time: its rows, their bags, and φ."""
        covariates = np.column_stack([np.empty((len(bags), 0)), *bags.covariates.values()])
        owners = np.repeat(np.arange(len(bags)), bags.sizes)
        for rows in slices(len(owners), max(1, _SCRATCH // len(self.coefficients))):
            columns = np.hstack([bags.points[rows], covariates[owners[rows]]])
            columns = (columns - self.mean) / self.deviation
            kinks = [np.abs(columns[:, : self.kinked] - kink) for kink in _KINKS]
            yield rows, owners[rows], np.column_stack([columns, *kinks, np.ones(len(columns))])


def _average_of_ridges(
    design: Array, response: Array, weights: Array, sizes: Array, n_linear: int
) -> Array:
    """Return the posterior mean of a linear model, whose last column has no penalty."""
    solutions, deviances, sampling = [], [], 1 / sizes / np.mean(1 / sizes)
    kink_variances = _KINK_VARIANCES if design.shape[1] > n_linear + 1 else (0.0,)
    for kink_variance, share in product(kink_variances, _SAMPLING_SHARES):
        roots = np.sqrt(weights / (1 - share + share * sampling))
        priors = np.where(np.arange(design.shape[1] - 1) < n_linear, 1, kink_variance**0.5)
        free, others = design[:, -1] * roots, design[:, :-1] * priors * roots[:, None]
        # The unpenalised column is projected out, and its coefficient is found afterwards.
        of_others, of_response = (
            free @ others / (free @ free),
            free @ (response * roots) / (free @ free),
        )
        target = response * roots - of_response * free
        left, values, right = np.linalg.svd(others - np.outer(free, of_others), full_matrices=False)
        along, penalties = target @ left, _PENALTIES[:, None] * (values[0] ** 2 or 1.0)
        slopes = (along * values / (values**2 + penalties)) @ right
        solutions.append(np.column_stack([slopes * priors, of_response - slopes @ of_others]))
        unexplained = np.sum((target - left @ along) ** 2) + np.finfo(float).tiny
        squares = unexplained + (along**2 * penalties / (values**2 + penalties)).sum(axis=1)
        volume = np.log1p(values**2 / penalties).sum(axis=1) + np.log(free @ free)
        deviances.append((len(target) - 1) * np.log(squares) + volume - 2 * np.log(roots).sum())
    return np.asarray(softmax(-np.concatenate(deviances) / 2) @ np.vstack(solutions))
