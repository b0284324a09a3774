"""Backward elimination of the views that do not improve the fit enough to be worth computing.

A view is kept only if it lowers the loss by a *required gain*. A gain of x nats per label lowers
the RMSE by about a share x.
"""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.search.candidates import RAW, SAMPLED_BAGS, SIZE
from distreg_dask.core.search.optimiser import Iterate, Optimiser

# When the study is larger than the sample, a view that is kept must be computed for the other bags.
_GAIN_PER_LABEL = 0.002

# Otherwise every view is computed already, and an average of views is safer than a choice among
# them. The required gain is then negative, so that a view stays unless it clearly does harm.
_TOLERATED_LOSS, _TOLERATED_LOSS_PER_LABEL = 2.0, 0.015

# A bag's size is often an accident of collection, and a wild value a fault. So the views of those
# need odds of about 150 to 1.
_DOUBTFUL_GAIN = 5.0

_FEW_BAGS = 200  # Up to this many bags, each view is also tried alone.


def prune(optimiser: Optimiser, iterate: Iterate, required: Collection[str]) -> Iterate:
    """Remove the views that do not bring the required gain, except those named in `required`."""
    if not optimiser.labels:
        return iterate
    if optimiser.n_bags >= SAMPLED_BAGS:
        required_gain = _GAIN_PER_LABEL * optimiser.n_labels
    else:
        required_gain = -_TOLERATED_LOSS - _TOLERATED_LOSS_PER_LABEL * optimiser.n_labels
    required_gains = {name: required_gain for name in iterate.views.names if name not in required}
    for name in filter(_is_doubtful, required_gains):
        required_gains[name] = max(required_gain, _DOUBTFUL_GAIN)
    best = _eliminate(optimiser, iterate, required_gains)
    if required or optimiser.n_bags > _FEW_BAGS:
        return best
    alone = min(
        _fit_each_alone(optimiser, iterate, required_gain),
        key=lambda one: one.loss.value,
        default=best,
    )
    return alone if alone.loss.value - best.loss.value < required_gain else best


def _is_doubtful(view_name: str) -> bool:
    return view_name == SIZE or view_name.startswith(RAW)


def _eliminate(
    optimiser: Optimiser, iterate: Iterate, required_gains: Mapping[str, float]
) -> Iterate:
    """Try once to remove each view in `required_gains`, starting with the least useful."""
    untried = set(required_gains)
    while untried and len(iterate.views) > 1:
        names = iterate.views.names
        removals = {name: _predict_removal(iterate, names.index(name)) for name in untried}
        _, weakest = min(
            (increase - required_gains[name], name) for name, (increase, _) in removals.items()
        )
        untried.remove(weakest)
        rest = np.flatnonzero([name != weakest for name in names])
        trial = optimiser.refit_with_views(
            iterate, rest, removals[weakest][1], required_gains[weakest]
        )
        if trial.loss.value - iterate.loss.value < required_gains[weakest]:
            iterate = trial
    return iterate


def _fit_each_alone(
    optimiser: Optimiser, iterate: Iterate, required_gain: float
) -> Iterator[Iterate]:
    """Fit each view alone. On few bags the prior evens out the weights, and can hide the best."""
    start = np.array([np.logaddexp.reduce(iterate.position[:-1]), iterate.position[-1]])
    for view, name in enumerate(iterate.views.names):
        if not _is_doubtful(name):
            yield optimiser.refit_with_views(iterate, np.array([view]), start, required_gain)


def _predict_removal(iterate: Iterate, view: int) -> tuple[float, Array]:
    """Predict how much removing a view would add to the loss, and where the others would move.

    This is a second-order expansion in relative changes of the weights, among which removal is −1.
    """
    loss, prior = iterate.loss, iterate.prior
    free = prior.lowest < prior.highest
    free[view] = False
    curvature = (loss.curvature + prior.precision)[np.ix_(free, free)]
    change = np.zeros(len(free))
    change[free] = np.linalg.solve(curvature, loss.curvature[free, view])
    change[view] = -1
    increase = loss.gradient @ change + change @ loss.curvature @ change / 2
    return float(increase), np.delete(iterate.position + np.log1p(np.maximum(change, -0.5)), view)
