"""What the search believes before it sees a label. On 50 bags this is what stops it overfitting."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.search.loss import Loss

# Each law is normal in the logarithm, with these medians and standard deviations.
_REACH, _REACH_SPREAD = 0.3, 2.0  # The mean of (distance / length scale)² over pairs of bags.
_VIEW_SPREAD = 1.0  # A view's share of that, about an equal one.
_NOISE, _NOISE_SPREAD = 0.05, 3.0  # nλ.

# Float32 tiles and conjugate gradients struggle below the comfortable ridge, so only a real gain
# goes there: the price is in nats per bag.
COMFORTABLE_RIDGE, _PRICE = 1e-6, 0.01
LOWEST_RIDGE = 1e-7  # Further down, rounding in the embeddings shows in the predictions.


@dataclass(frozen=True, eq=False)
class Prior:
    """A law on positions (θ₁, …, θ_V, log λ). An entry whose bounds are equal is fixed.

    Attributes
    ----------
    price : float
        What a ridge too small for float32 costs, per squared unit of its logarithm.
    first_weight : float or None
        exp(θ₁), if it is fixed.
    """

    mean: Array
    precision: Array
    lowest: Array
    highest: Array
    price: float
    first_weight: float | None

    @classmethod
    def of(cls, n_views: int, n_bags: int, first_weight: float | None, ridge: float | None) -> Self:
        """The prior for views of mean squared distance 1. A value that is given is fixed."""
        mean = np.log([_REACH / n_views] * n_views + [_NOISE / n_bags])
        covariance = np.diag([_VIEW_SPREAD**2] * n_views + [_NOISE_SPREAD**2])
        covariance[:-1, :-1] += _REACH_SPREAD**2
        lowest, highest = mean - 25, mean + 15
        lowest[-1] = math.log(LOWEST_RIDGE)
        for index, value in ((0, first_weight), (-1, ridge)):
            if value is not None:
                mean[index] = lowest[index] = highest[index] = math.log(max(value, 1e-30))
        price = _PRICE * n_bags if ridge is None else 0.0
        return cls(mean, np.linalg.inv(covariance), lowest, highest, price, first_weight)

    def clip(self, position: Array) -> Array:
        """The nearest position within the bounds."""
        clipped: Array = np.clip(position, self.lowest, self.highest)
        return clipped

    def penalty(self, position: Array) -> Loss:
        """The negative log-density, up to a constant."""
        gradient, curvature = self.precision @ (position - self.mean), self.precision.copy()
        penalty = float((position - self.mean) @ gradient / 2)
        shortfall = math.log(COMFORTABLE_RIDGE) - position[-1]
        if shortfall > 0:
            penalty += self.price * shortfall**2
            gradient[-1] -= 2 * self.price * shortfall
            curvature[-1, -1] += 2 * self.price
        return Loss(penalty, gradient, curvature)
