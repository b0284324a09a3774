"""Choosing the views' weights, the outer kernel, its length scale and the ridge."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.labels import INDEPENDENT, Design
from distreg_dask.core.search.held_out import leave_one_out
from distreg_dask.core.search.inputs import ViewDistances, affordable_patterns, standardise_targets
from distreg_dask.core.search.optimiser import Iterate, Optimiser
from distreg_dask.core.search.pruning import prune
from distreg_dask.errors import InputError

_KERNELS = ("laplace", "matern32", "gaussian")
_STEPS = 12
_ROUNDING = 1e-24  # Squared distances below this share of the largest view's are only rounding.


@dataclass(frozen=True)
class Choice:
    """The settings that `choose` returns.

    Attributes
    ----------
    weights : dict
        For each view that is kept, the factor by which its squared distances are multiplied.
    ridge : float
        λ, as in K + nλI.
    score : float
        Leave-one-out R² on the sample. It is a little optimistic, since the settings were chosen
        on the same labels.
    evaluations : int
        How many settings were tried on all m bags. Those tried on the pilot's bags are not counted.
    """

    weights: dict[str, float]
    kernel: str
    length_scale: float
    ridge: float
    score: float
    evaluations: int


def choose(
    distances: Mapping[str, Array],
    norms: Mapping[str, Array],
    targets: Array,
    *,
    classify: bool = False,
    fit_intercept: bool = True,
    weights: Mapping[str, float] | None = None,
    kernel: str | None = None,
    length_scale: float | None = None,
    ridge: float | None = None,
    required: Sequence[str] = (),
    effort: float = 1.0,
    pilot: Array | None = None,
    design: Design = INDEPENDENT,
) -> Choice:
    """Choose every setting that is None, on a sample of m bags. The others stay as given.

    Parameters
    ----------
    distances : (m, m) array for each view
        Squared distances.
    norms : (m,) array for each view
        Squared norms, for the ``linear`` kernel.
    targets : (m, T) array
        NaN where a bag has no label. Classes are one-hot columns. All share the settings.
    required : names of views
        Views that must be kept. The first has the weight 1, so a length scale is in its units.
        With none, the weights are scaled to make the mean squared distance 1.
    effort : float
        Scales the number of steps allowed.
    pilot : increasing int array
        The rows of a random subset of the m bags. Most steps are then taken on that subset, where
        they are cheaper.
    design : the groups and weights of the m bags
    """
    if not 0 < effort < math.inf:
        raise InputError(f"The search's effort must be a positive number, such as 1, not {effort}.")
    targets, steps = (
        standardise_targets(targets, classify, fit_intercept, design),
        math.ceil(_STEPS * effort),
    )
    optimiser = Optimiser(affordable_patterns(targets, effort, design), len(targets), ridge, steps)
    if pilot is not None:
        own = standardise_targets(targets[pilot], classify, fit_intercept, design[pilot])
        labels = affordable_patterns(own, effort, design[pilot])
        optimiser.pilot = (Optimiser(labels, len(pilot), ridge, steps), pilot) if labels else None
    kernels = _KERNELS if kernel is None else (kernel,)
    if kernel == "linear" and length_scale is None:
        length_scale = 1.0

    if weights is None:
        views = ViewDistances.of(_informative_views(distances, required), distances, norms)
        first_weight = _first_weight(views, length_scale) if required else None
        best = optimiser.best_kernel(views, kernels, first_weight)
        best = optimiser.converge(prune(optimiser, best, required))
        absolute = np.exp(best.position[:-1]) / best.views.units
        scale = absolute[0] if required else absolute @ best.views.units
        weights = dict(zip(best.views.names, (absolute / scale).tolist(), strict=True))
        if length_scale is None or required:
            length_scale = length_scale or float(scale**-0.5)
            return _make_choice(
                optimiser, best, weights, length_scale, targets, fit_intercept, design
            )
        # Free weights could cancel a given length scale, so it is applied after they are fixed.

    views = _merge_views(weights, distances, norms)
    best = optimiser.best_kernel(views, kernels, _first_weight(views, length_scale))
    length_scale = length_scale or math.sqrt(views.units[0] / math.exp(best.position[0]))
    return _make_choice(optimiser, best, weights, length_scale, targets, fit_intercept, design)


def _informative_views(distances: Mapping[str, Array], required: Sequence[str]) -> list[str]:
    """Return the required views' names, then those in which bags differ by more than rounding."""
    means = {name: distances[name].mean() for name in sorted(distances)}
    floor = _ROUNDING * max(means.values())
    optional = [name for name, mean in means.items() if mean > floor and name not in required]
    return [*required, *optional] or list(distances)[:1]


def _merge_views(
    weights: Mapping[str, float], distances: Mapping[str, Array], norms: Mapping[str, Array]
) -> ViewDistances:
    """Merge views with fixed `weights` into a single view."""
    squared = np.sum([weight * distances[name] for name, weight in weights.items()], axis=0)
    total = np.sum([weight * norms[name] for name, weight in weights.items()], axis=0)
    return ViewDistances.of(["merged"], {"merged": squared}, {"merged": total})


def _first_weight(views: ViewDistances, length_scale: float | None) -> float | None:
    """Return the weight of the first view that amounts to a given length scale."""
    return None if length_scale is None else float(views.units[0]) / length_scale**2


def _make_choice(
    optimiser: Optimiser,
    best: Iterate,
    weights: Mapping[str, float],
    length_scale: float,
    targets: Array,
    fit_intercept: bool,
    design: Design,
) -> Choice:
    """Assemble the result, and compute its leave-one-out R²."""
    ridge = math.exp(best.position[-1]) if optimiser.ridge is None else optimiser.ridge
    squared, norms = best.views.combine(np.exp(best.position[:-1]))
    matrix = Kernel(best.kernel, 1.0).apply(squared, norms, norms)
    errors = leave_one_out(matrix, targets, ridge, fit_intercept, design) - targets
    total_squares = np.nansum((targets - np.nanmean(targets, axis=0)) ** 2)
    score = float(1 - np.nansum(errors**2) / total_squares) if total_squares else 0.0
    return Choice(dict(weights), best.kernel, length_scale, ridge, score, optimiser.evaluations)
