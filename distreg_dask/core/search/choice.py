"""Choosing the views' weights, the outer kernel, its length scale and the ridge."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.search.evidence import Estimate, Evidence, Labels, Prior
from distreg_dask.core.search.held_out import label_patterns, leave_one_out

_KERNELS = ("laplace", "matern32", "gaussian")
_STEPS = 15
_SCALE, _SCALE_SPREAD, _VIEW_SPREAD = 0.3, 2.0, 2.0
_NOISE, _NOISE_SPREAD = 0.05, 3.0
_LOWEST_RIDGE = 1e-7
_WORTH = 0.002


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
        How many settings were tried.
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
) -> Choice:
    """Choose every setting that is None, on a sample of m bags."""
    targets = _standardise(targets, classify, fit_intercept)
    labels = [Labels.of(r, targets[np.ix_(r, c)]) for r, c in label_patterns(targets)][:4]
    kernels = _KERNELS if kernel is None else (kernel,)
    if kernel == "linear" and length_scale is None:
        length_scale = 1.0
    steps = math.ceil(_STEPS * effort)
    count = len(targets)
    evaluations = 0

    def run(names, stack, lengths, fixed_scale, kernels, start=None):
        nonlocal evaluations
        prior = _prior(len(names), count, fixed_scale, ridge)
        if not labels:
            position = np.clip(prior.mean, prior.lowest, prior.highest)
            return Estimate(kernels[0], position, 0, 0 * position, 0 * prior.precision)
        evidence = Evidence(stack, lengths, labels)
        found = []
        for name in kernels:
            begin = found[-1].position if found else prior.mean if start is None else start
            found.append(evidence.maximise(name, begin, prior, steps))
        evaluations += evidence.evaluations
        return min(found, key=lambda e: e.loss + prior.penalty(e.position))

    if weights is None:
        names = [*required, *(v for v in distances if v not in required and distances[v].any())]
        names = names or list(distances)[:1]
        typical = np.array([_typical(distances[v]) for v in names])
        stack = np.stack([distances[v] for v in names]) / typical[:, None, None]
        lengths = np.stack([norms[v] for v in names]) / typical[:, None]
        anchor = typical[0] / length_scale**2 if required and length_scale else None
        best = run(names, stack, lengths, anchor, kernels)
        found = np.exp(best.position[:-1]) / typical
        found /= found[0] if required else found @ typical
        weights = dict(zip(names, found.tolist(), strict=True))
        kernels = (best.kernel,)
    squared = sum(weight * distances[v] for v, weight in weights.items())
    total = sum(weight * norms[v] for v, weight in weights.items())
    unit = _typical(squared)
    anchor = unit / length_scale**2 if length_scale else None
    best = run([0], squared[None] / unit, total[None] / unit, anchor, kernels)
    length_scale = length_scale or math.sqrt(unit / math.exp(best.position[0]))
    ridge = math.exp(best.position[1]) if ridge is None else ridge
    matrix = Kernel(best.kernel, length_scale).apply(squared, total, total)
    errors = leave_one_out(matrix, targets, ridge, fit_intercept) - targets
    score = 1 - np.nansum(errors**2) / np.nansum(targets**2) if labels else 0.0
    return Choice(dict(weights), best.kernel, length_scale, ridge, float(score), evaluations)


def _standardise(targets: Array, classify: bool, fit_intercept: bool) -> Array:
    columns = []
    for column in targets.T:
        known = column[~np.isnan(column)]
        if len(known) > 1 and np.ptp(known) > 1e-13 * np.abs(known).max():
            centre = known.mean() if fit_intercept else 0
            columns.append((column - centre) / (1 if classify else known.std()))
    return np.array(columns).reshape(len(columns), len(targets)).T


def _typical(squared: Array) -> float:
    return float(squared.mean()) or 1.0


def _prior(views: int, count: int, anchor: float | None, ridge: float | None) -> Prior:
    mean = np.log([_SCALE / views] * views + [_NOISE / count])
    covariance = np.diag([_VIEW_SPREAD**2] * views + [_NOISE_SPREAD**2])
    covariance[:-1, :-1] += _SCALE_SPREAD**2
    lowest, highest = mean - 25, mean + 15
    lowest[-1] = math.log(_LOWEST_RIDGE)
    if anchor is not None:
        lowest[0] = highest[0] = math.log(anchor)
    if ridge is not None:
        lowest[-1] = highest[-1] = math.log(max(ridge, 1e-300))
    return Prior(mean, np.linalg.inv(covariance), lowest, highest)
