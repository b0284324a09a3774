"""Checking a kernel, its length scale and the ridge on bags that lie as close as a whole study's.

The bags of the search's sample lie far apart, so it cannot show detail that a large study can
resolve. A few patches of the study can, at a cost that does not grow with the study.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.labels import Design
from distreg_dask.core.search.held_out import leave_one_out

_BY_SMOOTHNESS = ("laplace", "matern32", "gaussian")
_SCALE_STEP, _RIDGE_STEP = 2.0, 4.0
_MOST_STEPS = 8
_LEAST_GAIN = 0.005  # A step must lower the loss by this share.


@dataclass(frozen=True)
class Hyperparameters:
    """An outer kernel, its length scale, and the ridge λ."""

    kernel: str
    length_scale: float
    ridge: float

    def neighbours(self, free: Sequence[str]) -> list[Hyperparameters]:
        """Return the settings that are one step away, in the fields that are `free`."""
        steps: list[Hyperparameters] = []
        for sign in (-1, 1):
            ridge = self.ridge * _RIDGE_STEP**sign if "ridge" in free else self.ridge
            steps.append(replace(self, ridge=ridge))
            if "length_scale" in free:
                # A shorter scale at the same ridge is also a weaker penalty, so both are tried.
                scale = self.length_scale / _SCALE_STEP**sign
                steps += [replace(self, length_scale=scale, ridge=r) for r in (self.ridge, ridge)]
        if "kernel" in free and self.kernel in _BY_SMOOTHNESS:
            steps += [replace(self, kernel=name) for name in _BY_SMOOTHNESS]
        return [step for step in dict.fromkeys(steps) if step != self]


@dataclass(frozen=True, eq=False)
class SampledPatch:
    """The k bags of a patch: their (k, k) squared `distances`, labels, shares and design."""

    distances: Array
    targets: Array
    shares: Array
    design: Design

    def errors(
        self, candidates: Sequence[Hyperparameters], total_weight: float, fit_intercept: bool
    ) -> Array:
        """Return each candidate's sums of squared and of absolute leave-one-out errors.

        The patch is solved with the nλ of a study whose bags have that `total_weight`.
        """
        sums, norms = np.zeros((len(candidates), 2)), np.zeros(len(self.shares))
        own_weight = self.design.total_weight(len(norms))
        shares = self.shares * self.design.relative_weights(len(norms)) * own_weight / len(norms)
        for out, each in zip(sums, candidates, strict=True):
            matrix = self.distances.astype(np.float64)
            Kernel(each.kernel, each.length_scale).apply(matrix, norms, norms, out=matrix)
            ridge = each.ridge * total_weight / own_weight
            errors = leave_one_out(matrix, self.targets, ridge, fit_intercept, self.design)
            errors -= self.targets
            out[:] = [shares @ np.nansum(np.abs(errors) ** power, axis=1) for power in (2, 1)]
        return sums


def descend(
    start: Hyperparameters,
    free: Sequence[str],
    errors: Callable[[list[Hyperparameters]], Array],
    least_ridge: float,
) -> Hyperparameters:
    """Step from `start` to the best neighbour, for as long as that is clearly better.

    `errors` sums `SampledPatch.errors` over the patches. The loss is the geometric mean of the root
    mean square and the mean absolute error, so that neither a few bags nor the easy ones decide.
    No step raises the squared error, or lowers the ridge below `least_ridge`.
    """
    losses: dict[Hyperparameters, float] = {}
    squares: dict[Hyperparameters, float] = {}
    for _ in range(_MOST_STEPS):
        floor = min(least_ridge, start.ridge)
        steps = [step for step in start.neighbours(free) if step.ridge >= floor]
        if untried := [each for each in (start, *steps) if each not in losses]:
            squared, absolute = errors(untried).T
            losses |= zip(untried, np.sqrt(np.sqrt(squared) * absolute), strict=True)
            squares |= zip(untried, squared, strict=True)
        steps = [step for step in steps if squares[step] <= squares[start]]
        best = min(steps, key=losses.__getitem__, default=start)
        if not losses[best] < (1 - _LEAST_GAIN) * losses[start]:
            break
        start = best
    return start
