"""Choosing the views' weights, the outer kernel, its length scale and the ridge."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.search.ascent import Ascent, Estimate
from distreg_dask.core.search.evidence import TargetGroup, Views
from distreg_dask.core.search.held_out import label_patterns, leave_one_out
from distreg_dask.core.search.pruning import prune
from distreg_dask.errors import InputError

_KERNELS = ("laplace", "matern32", "gaussian")
_STEPS = 12
_ROUNDING = 1e-24
_WORK = 2 * 1024**3  # Σ (labelled bags)³ over the groups of targets that the search heeds.


@dataclass(frozen=True)
class Choice:
    """The settings that `choose` arrives at.

    Attributes
    ----------
    weights : dict
        For each view that is kept, what its squared distances are multiplied by.
    ridge : float
        λ, as in K + nλI.
    score : float
        Leave-one-out R² on the sample. It flatters a little, as the settings saw every label.
    evaluations : int
        How many settings were tried on all m bags. Those of a pilot are not counted.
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
    required : labels of views
        Views that must be kept. The first has the weight 1, so a length scale is in its units.
        With none, the weights are scaled to make the mean squared distance 1.
    effort : float
        Scales the number of steps allowed.
    pilot : increasing int array
        A fair sample of the m bags, on which to find roughly where to look.
    """
    if not 0 < effort < math.inf:
        raise InputError(f"The search's effort must be a positive number, such as 1, not {effort}.")
    targets, steps = _standardise(targets, classify, fit_intercept), math.ceil(_STEPS * effort)
    ascent = Ascent(_heeded(targets, effort), len(targets), ridge, steps)
    if pilot is not None:
        labels = _heeded(_standardise(targets[pilot], classify, fit_intercept), effort)
        ascent.pilot = (Ascent(labels, len(pilot), ridge, steps), pilot) if labels else None
    kernels = _KERNELS if kernel is None else (kernel,)
    if kernel == "linear" and length_scale is None:
        length_scale = 1.0

    if weights is None:
        views = Views.of(_informative(distances, required), distances, norms)
        first_weight = _first_weight(views, length_scale) if required else None
        best = ascent.best_kernel(views, kernels, first_weight)
        best = ascent.settle(prune(ascent, best, required))
        absolute = np.exp(best.position[:-1]) / best.views.units
        scale = absolute[0] if required else absolute @ best.views.units
        weights = dict(zip(best.views.names, (absolute / scale).tolist(), strict=True))
        if length_scale is None or required:
            length_scale = length_scale or float(scale**-0.5)
            return _conclude(ascent, best, weights, length_scale, targets, fit_intercept)
        # Free weights would cancel a given length scale, so it applies once they are settled.

    views = _merged(weights, distances, norms)
    best = ascent.best_kernel(views, kernels, _first_weight(views, length_scale))
    length_scale = length_scale or math.sqrt(views.units[0] / math.exp(best.position[0]))
    return _conclude(ascent, best, weights, length_scale, targets, fit_intercept)


def _standardise(targets: Array, classify: bool, fit_intercept: bool) -> Array:
    """Put targets on one scale, and drop those with nothing to explain."""
    columns = []
    for column in targets.T.astype(np.float64):
        known = column[~np.isnan(column)]
        if len(known) > 1 and np.ptp(known) > 1e-14 * np.abs(known).max():
            centre = known.mean() if fit_intercept else 0.0
            # One-hot columns keep their scale, or the rarest class would count for the most.
            scale = 1.0 if classify else np.sqrt(np.mean((known - centre) ** 2))
            columns.append((column - centre) / scale)
    return np.array(columns).reshape(len(columns), len(targets)).T


def _heeded(targets: Array, effort: float) -> list[TargetGroup]:
    """The best-labelled groups of targets, as many as the budget has factorisations for."""
    patterns = label_patterns(targets)
    work = np.cumsum([max(len(rows), 256) ** 3 for rows, _ in patterns])
    affordable = max(1, int(np.searchsorted(work, _WORK * effort, "right")))
    return [
        TargetGroup.of(rows, targets[rows][:, columns]) for rows, columns in patterns[:affordable]
    ]


def _informative(distances: Mapping[str, Array], required: Sequence[str]) -> list[str]:
    """The required views, then those in which the bags differ by more than rounding."""
    means = {name: distances[name].mean() for name in sorted(distances)}
    floor = _ROUNDING * max(means.values())
    optional = [name for name, mean in means.items() if mean > floor and name not in required]
    return [*required, *optional] or list(distances)[:1]


def _merged(
    weights: Mapping[str, float], distances: Mapping[str, Array], norms: Mapping[str, Array]
) -> Views:
    squared = np.sum([weight * distances[name] for name, weight in weights.items()], axis=0)
    total = np.sum([weight * norms[name] for name, weight in weights.items()], axis=0)
    return Views.of(["merged"], {"merged": squared}, {"merged": total})


def _first_weight(views: Views, length_scale: float | None) -> float | None:
    return None if length_scale is None else float(views.units[0]) / length_scale**2


def _conclude(
    ascent: Ascent,
    best: Estimate,
    weights: Mapping[str, float],
    length_scale: float,
    targets: Array,
    fit_intercept: bool,
) -> Choice:
    ridge = math.exp(best.position[-1]) if ascent.ridge is None else ascent.ridge
    squared, norms = best.views.combine(np.exp(best.position[:-1]))
    matrix = Kernel(best.kernel, 1.0).apply(squared, norms, norms)
    errors = leave_one_out(matrix, targets, ridge, fit_intercept) - targets
    spread = np.nansum((targets - np.nanmean(targets, axis=0)) ** 2)
    score = float(1 - np.nansum(errors**2) / spread) if spread else 0.0
    return Choice(dict(weights), best.kernel, length_scale, ridge, score, ascent.evaluations)
