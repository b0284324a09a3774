"""The prior on the settings, which keeps the search from overfitting a study of few bags."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.search.loss import Loss

# Each prior is log-normal, with this median and this standard deviation of the logarithm.
_DISTANCE_MEDIAN, _DISTANCE_SD = (
    0.3,
    2.0,
)  # The mean of (distance / length scale)² over pairs of bags.
_VIEW_SD = 1.0  # Each view's share of that mean. The median is an equal share.
_NOISE_MEDIAN, _NOISE_SD = 0.05, 3.0  # nλ, which stands for the noise in the labels.

# Below this ridge, float32 tiles lose accuracy and conjugate gradients slow down. A penalty, in
# nats per bag, keeps the search above it unless the gain is real.
FLOAT32_RIDGE, _SMALL_RIDGE_PENALTY = 1e-6, 0.01
LOWEST_RIDGE = 1e-7  # Below this, rounding in the embeddings shows in the predictions.


@dataclass(frozen=True, eq=False)
class Prior:
    """A Gaussian prior on positions (θ₁, …, θ_V, log λ), with bounds.

    Attributes
    ----------
    lowest, highest : (V + 1,) arrays
        The bounds. An entry whose bounds are equal is fixed.
    small_ridge_penalty : float
        The penalty for a ridge below `FLOAT32_RIDGE`, per squared unit of its logarithm.
    first_weight : float or None
        exp(θ₁), if it is fixed.
    """

    mean: Array
    precision: Array
    lowest: Array
    highest: Array
    small_ridge_penalty: float
    first_weight: float | None

    @classmethod
    def of(cls, n_views: int, n_bags: int, first_weight: float | None, ridge: float | None) -> Self:
        """Build the prior for views of mean squared distance 1, fixing the values given."""
        mean = np.log([_DISTANCE_MEDIAN / n_views] * n_views + [_NOISE_MEDIAN / n_bags])
        covariance = np.diag([_VIEW_SD**2] * n_views + [_NOISE_SD**2])
        covariance[:-1, :-1] += _DISTANCE_SD**2
        lowest, highest = mean - 25, mean + 15
        lowest[-1] = math.log(LOWEST_RIDGE)
        for index, value in ((0, first_weight), (-1, ridge)):
            if value is not None:
                mean[index] = lowest[index] = highest[index] = math.log(max(value, 1e-30))
        small_ridge_penalty = _SMALL_RIDGE_PENALTY * n_bags if ridge is None else 0.0
        return cls(
            mean, np.linalg.inv(covariance), lowest, highest, small_ridge_penalty, first_weight
        )

    def clip(self, position: Array) -> Array:
        """Return the nearest position within the bounds."""
        clipped: Array = np.clip(position, self.lowest, self.highest)
        return clipped

    def penalty(self, position: Array) -> Loss:
        """Return the negative log-density, up to a constant, plus the penalty on a small ridge."""
        gradient, curvature = self.precision @ (position - self.mean), self.precision.copy()
        penalty = float((position - self.mean) @ gradient / 2)
        shortfall = math.log(FLOAT32_RIDGE) - position[-1]
        if shortfall > 0:
            penalty += self.small_ridge_penalty * shortfall**2
            gradient[-1] -= 2 * self.small_ridge_penalty * shortfall
            curvature[-1, -1] += 2 * self.small_ridge_penalty
        return Loss(penalty, gradient, curvature)
