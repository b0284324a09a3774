"""Removing the views that do not earn their cost.

Each view must lower the loss by a *fee*. A gain of x nats per label is about a share x of the RMSE.
"""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.search.ascent import Ascent, Estimate
from distreg_dask.core.search.views import SAMPLED_BAGS, SIZE

# When the sample is full, a view that is kept must be computed for every other bag as well.
_FEE_PER_LABEL = 0.002

# Otherwise it is paid for already, and an average of views is safer than a pick among them. The
# fee is then negative: a view stays unless it clearly does harm.
_CREDIT, _CREDIT_PER_LABEL = 2.0, 0.015

# Size is often an accident of how bags were collected, so it needs odds of about 150 to 1.
_SIZE_FEE = 5.0

_FEW_BAGS = 200


def prune(ascent: Ascent, estimate: Estimate, required: Collection[str]) -> Estimate:
    """The estimate without the views that fail to pay their fee, other than the `required`."""
    if not ascent.labels:
        return estimate
    if ascent.n_bags >= SAMPLED_BAGS:
        fee = _FEE_PER_LABEL * ascent.n_labels
    else:
        fee = -_CREDIT - _CREDIT_PER_LABEL * ascent.n_labels
    fees = {name: fee for name in estimate.views.names if name not in required}
    if SIZE in fees:
        fees[SIZE] = max(fee, _SIZE_FEE)
    best = _eliminate(ascent, estimate, fees)
    if required or ascent.n_bags > _FEW_BAGS:
        return best
    alone = min(_each_alone(ascent, estimate, fee), key=lambda one: one.loss.value, default=best)
    return alone if alone.loss.value - best.loss.value < fee else best


def _eliminate(ascent: Ascent, estimate: Estimate, fees: Mapping[str, float]) -> Estimate:
    """Try once to do without each view that has a fee, starting from the least promising."""
    untried = set(fees)
    while untried and len(estimate.views) > 1:
        names = estimate.views.names
        forecasts = {name: _forecast(estimate, names.index(name)) for name in untried}
        _, weakest = min((lost - fees[name], name) for name, (lost, _) in forecasts.items())
        untried.remove(weakest)
        rest = np.flatnonzero([name != weakest for name in names])
        trial = ascent.narrow(estimate, rest, forecasts[weakest][1], fees[weakest])
        if trial.loss.value - estimate.loss.value < fees[weakest]:
            estimate = trial
    return estimate


def _each_alone(ascent: Ascent, estimate: Estimate, fee: float) -> Iterator[Estimate]:
    """Each view by itself: on few bags, a prior that pulls weights together can hide the best."""
    start = np.array([np.logaddexp.reduce(estimate.position[:-1]), estimate.position[-1]])
    for view, name in enumerate(estimate.views.names):
        if name != SIZE:
            yield ascent.narrow(estimate, np.array([view]), start, fee)


def _forecast(estimate: Estimate, view: int) -> tuple[float, Array]:
    """What removing a view would lose, and the position that the rest would move to.

    This is a second-order expansion in relative changes of the weights, among which removal is −1.
    """
    loss, prior = estimate.loss, estimate.prior
    free = prior.lowest < prior.highest
    free[view] = False
    curvature = (loss.curvature + prior.precision)[np.ix_(free, free)]
    change = np.zeros(len(free))
    change[free] = np.linalg.solve(curvature, loss.curvature[free, view])
    change[view] = -1
    lost = loss.gradient @ change + change @ loss.curvature @ change / 2
    return float(lost), np.delete(estimate.position + np.log1p(np.maximum(change, -0.5)), view)
