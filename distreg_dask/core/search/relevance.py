"""Automatic relevance determination: a weight for each column, and for each summary of a column.

So many weights can fit noise. They are therefore learned without some of the labels, and are kept
only if they predict those labels better than the settings that the search chose.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.encoder import LearnedWeights
from distreg_dask.core.hilbert import Embedded
from distreg_dask.core.labels import INDEPENDENT, Design
from distreg_dask.core.search.candidates import COVARIATES, sample_size
from distreg_dask.core.search.choice import Choice
from distreg_dask.core.search.inputs import standardise_targets
from distreg_dask.core.search.learner import Learner, SearchBatch, WeightedKernel
from distreg_dask.core.search.neighbourhoods import batches_of_neighbours
from distreg_dask.core.search.prior import FLOAT32_RIDGE

_FEWEST_BAGS = 24  # With fewer, no gain could be told from chance.
_LARGEST_POOL, _POOL_NUMBERS = 16_384, 1 << 23
# Up to this many bags every fold is held out in turn. With more, the first fold is enough.
_CROSS_VALIDATED_BAGS, _FOLDS = 2048, 3
_MOST_BATCHES = 12
_KERNEL = "matern32"

# The learned weights must lower the mean held-out error by the first share. And even two standard
# errors worse, they must not raise it by the second, which a study of few bags can rarely show.
_LEAST_GAIN, _RISKED_LOSS = 0.01, 0.05
_NEGLIGIBLE_SHARE = 0.01  # A view with less of the mean squared distance is dropped.
_ROUNDING = 1e-5  # The summaries are computed in float32.
_LISTED_COLUMNS = 20


@dataclass(frozen=True, eq=False)
class MarginalView:
    """The bags in one marginal view, and the column and the summary that each coordinate is."""

    values: Array
    columns: Sequence[str]
    summaries: Sequence[str]


def pool_size(n_bags: int, width: int) -> int:
    """Return how many of a study's bags to learn on, given the numbers in a bag's views."""
    if n_bags < _FEWEST_BAGS:
        return 0
    return min(n_bags, max(_CROSS_VALIDATED_BAGS, _POOL_NUMBERS // width), _LARGEST_POOL)


def learn_weights(
    views: Mapping[str, Embedded],
    marginals: Mapping[str, MarginalView],
    targets: Array,
    choice: Choice,
    *,
    classify: bool = False,
    fit_intercept: bool = True,
    kernel: str | None = None,
    effort: float = 1.0,
    design: Design = INDEPENDENT,
) -> tuple[Choice, LearnedWeights] | None:
    """Improve on a `choice`, or return None if the held-out labels do not bear that out.

    Parameters
    ----------
    views : n embedded bags for each view that `choice` has kept
    marginals : the same bags in each marginal view
    targets : (n, T) array
        NaN where a bag has no label. The bags are in a random order, and the first third of
        their groups is the first fold.
    kernel : str, optional
        The outer kernel, if the user has given one. It must not be ``linear``.
    """
    count, targets = len(targets), standardise_targets(targets, classify, fit_intercept, design)
    table, units = _Standardised.of(marginals), design.units(count)
    if not (targets.size and table.values.size and units.max() >= 2 * _FOLDS):
        return None

    def neighbours_in(coordinates: Array) -> list[SearchBatch]:
        dealt = batches_of_neighbours(coordinates, _MOST_BATCHES)
        by_bag = table.values, targets, design
        return [SearchBatch.of(views, choice.weights, *by_bag, rows) for rows in dealt]

    batches = neighbours_in(table.values)
    # The bags are in a random order, so those that follow each other are a random pair.
    means = np.abs(np.diff(table.values, axis=0)).mean(axis=0, dtype=float)
    n_sampled, folds = sample_size(count), units * _FOLDS // (units.max() + 1)
    # Each covariate has a weight of its own here, so the view that treats them alike is left out.
    used = np.array([name != COVARIATES for name in choice.weights])
    least_noise = FLOAT32_RIDGE * n_sampled
    learner = Learner.of(
        kernel or _KERNEL, batches, used, table.columns, table.summaries, means, least_noise
    )

    def errors(weighted: WeightedKernel) -> Array:
        """Return each bag's squared leave-one-out error in its batch, or NaN if it is in none."""
        squares = np.full(count, np.nan)
        for batch in batches:
            squares[batch.rows] = batch.errors(weighted, fit_intercept)
        return squares

    found, unseen = [], np.full(count, np.nan)
    for fold in range(_FOLDS if count <= _CROSS_VALIDATED_BAGS else 1):
        rest = [batch[folds[batch.rows] != fold] for batch in batches]
        found.append(learner.minimise([each for each in rest if len(each.rows)], effort))
        unseen[folds == fold] = errors(learner.weighted_kernel(found[-1]))[folds == fold]
    held_out = ~np.isnan(unseen)
    as_chosen = np.full(len(choice.weights), choice.length_scale**-2)
    before = errors(WeightedKernel(choice.kernel, as_chosen, 0 * means, choice.ridge * n_sampled))
    if not _is_improvement(before[held_out], unseen[held_out], design[held_out]):
        return None

    best = learner.weighted_kernel(np.mean(found, axis=0))
    if len(found) < _FOLDS and len(batches) < _MOST_BATCHES:
        # A third of the labels has had no say yet, and the weights now tell which bags are near.
        near = neighbours_in(table.values * best.coordinates.astype(table.values.dtype))
        best = learner.weighted_kernel(learner.minimise(near, effort))
    optimism = math.sqrt(max(1.0, unseen[held_out].sum() / errors(best)[held_out].sum()))
    return _as_choice(replace(choice, ridge=best.noise / n_sampled), table, learner, best, optimism)


def _is_improvement(before: Array, after: Array, design: Design) -> bool:
    """Compare squared errors by their roots, since a few bags would decide among the squares."""
    units, weights = design.units(len(before)), design.relative_weights(len(before))
    gains = np.bincount(units, weights * (np.sqrt(before) - np.sqrt(after)))
    error = weights @ np.sqrt(before) / len(gains)
    lower_bound = gains.mean() - 2 * gains.std() / math.sqrt(len(gains))
    return bool(gains.mean() > _LEAST_GAIN * error and lower_bound > -_RISKED_LOSS * error)


def _as_choice(
    choice: Choice, table: _Standardised, learner: Learner, best: WeightedKernel, optimism: float
) -> tuple[Choice, LearnedWeights]:
    """Express the result as the search does: with a mean squared distance of about 1."""
    of_views, of_coordinates = (
        best.views * learner.view_means,
        best.coordinates * learner.coordinate_means,
    )
    total = float(of_views.sum() + of_coordinates.sum())
    weights = {
        name: float(weight * factor / total)
        for (name, weight), factor, part in zip(
            choice.weights.items(), best.views, of_views, strict=True
        )
        if part >= _NEGLIGIBLE_SHARE * total
    }
    scales, columns = {}, Counter[str]()
    for name, varies in table.varies.items():
        own = table.views == name
        if (part := float(of_coordinates[own].sum())) >= _NEGLIGIBLE_SHARE * total:
            weights[name], scales[name] = part / total, np.zeros(len(varies))
            scales[name][varies] = best.coordinates[own] / table.deviations[own] / part
            for column, share in zip(table.columns[own], of_coordinates[own] / total, strict=True):
                columns[str(column)] += share.item()
    learned = LearnedWeights(scales, dict(columns.most_common(_LISTED_COLUMNS)), optimism)
    return replace(choice, weights=weights, kernel=best.kernel, length_scale=total**-0.5), learned


@dataclass(frozen=True, eq=False)
class _Standardised:
    """Those coordinates of all the marginal views that vary between the bags, standardised.

    Attributes
    ----------
    values : (n, D) float32 array
    deviations, views, columns, summaries : (D,) arrays
        What each coordinate was divided by, and the names of what it belongs to.
    varies : for each view, the mask of its coordinates that are among the D
    """

    values: Array
    deviations: Array
    views: Array
    columns: Array
    summaries: Array
    varies: Mapping[str, Array]

    @classmethod
    def of(cls, marginals: Mapping[str, MarginalView]) -> _Standardised:
        values = np.hstack([view.values for view in marginals.values()])
        views = np.repeat([*marginals], [len(view.columns) for view in marginals.values()])
        columns = np.concatenate([view.columns for view in marginals.values()])
        summaries = np.concatenate([view.summaries for view in marginals.values()])
        means, deviations = values.mean(axis=0, dtype=float), values.std(axis=0, dtype=float)
        # Rounding is relative to the size of a column's values, whichever summary it shows in.
        sizes, column_of = np.zeros(len(columns)), np.unique(columns, return_inverse=True)[1]
        np.maximum.at(sizes, column_of, np.abs(means) + deviations)
        varies = deviations > _ROUNDING * sizes[column_of]
        standardised = ((values[:, varies] - means[varies]) / deviations[varies]).astype(np.float32)
        return cls(
            standardised,
            deviations[varies],
            views[varies],
            columns[varies],
            summaries[varies],
            {name: varies[views == name] for name in marginals},
        )
