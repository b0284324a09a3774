"""The ``advise`` stage, which scores a sample of the study with fewer bags and fewer points."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial

import numpy as np

from distreg_dask.artifacts import keys, shards
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.core.arrays import Array
from distreg_dask.core.encoder import Encoder, centred
from distreg_dask.core.hilbert import Coordinates, Embedded
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.labels import Labels
from distreg_dask.core.metrics.advice import Advice, CurveGrid, make_advice
from distreg_dask.core.metrics.curves import (
    PairedScore,
    drop_constant_targets,
    explained_share,
    metric_name,
    predict_within_parts,
)
from distreg_dask.core.search import Choice, choose, sample_size
from distreg_dask.core.sinkhorn.failures import (
    catch_unconverged,
    raise_unconverged,
    with_optional_sinkhorn,
)
from distreg_dask.core.subsample import count_positive_weights, subsample
from distreg_dask.pipeline.run import Run
from distreg_dask.settings import RegressionSettings, Settings
from distreg_storage import DamagedError, Store

_BUDGET_POINTS = 1 << 24  # Over all the sampled bags, at the largest size.
_BUDGET_NUMBERS = 1 << 28
_TASKS_PER_SLOT = 4
_SEARCH_SETTINGS = {"fit_intercept", "kernel", "length_scale", "ridge", "effort"}

_EmbeddedViews = Mapping[str, Embedded]


def measure_learning_curves(
    run: Run, catalog: Catalog, labels: Labels, settings: Settings, encoder: Encoder
) -> Advice:
    """Measure the learning curves of the bags that have `labels`, and return the advice they give.

    The advice is stored, and reused. The `encoder` is that of `fit_encoder`, and its own limit on
    points is ignored.
    """
    encoder = replace(encoder, max_points=None)
    encoder = encoder.without_marginal_views()
    labelled, seed = np.flatnonzero(labels.labelled), settings.embedding.random_state
    catalog_rows = in_random_order(catalog, labelled, seed)[: sample_size(len(labelled))]
    relevant = settings.regression.model_dump(include=_SEARCH_SETTINGS)
    bag_keys, stored = catalog.bag_keys[catalog_rows], None
    key = keys.advice_key(encoder, bag_keys, labels[catalog_rows], len(labelled), relevant)
    with suppress(DamagedError):
        stored = run.store.read(key)
    if stored is None:
        budget = min(_BUDGET_POINTS, _BUDGET_NUMBERS // len(encoder.points.names))
        sample = _BagSample(run, catalog, catalog_rows)
        grid = CurveGrid.of(sample.sizes, len(labelled), budget)
        measuring = partial(_measure, sample, grid, labels[catalog_rows], settings.regression)
        _, advice = with_optional_sinkhorn(run.note, measuring, encoder)
    else:
        advice = Advice(**stored["advice"])
    if stored is None or stored["version"] != catalog.version:
        run.store.write(key, {"version": catalog.version, "advice": asdict(advice)})
    return advice


def _measure(
    sample: _BagSample, grid: CurveGrid, labels: Labels, given: RegressionSettings, encoder: Encoder
) -> Advice:
    run, scored = sample.run, drop_constant_targets(labels)
    if not scored.targets:
        sentence = "No target differs between the bags, so there is no score to advise on."
        return Advice(None, [], metric_name(labels), [sentence], {"bags": None, "points": None})

    sizes = np.minimum(sample.sizes, grid.sizes[-1])
    (largest,) = sample.embed(encoder, [sizes])
    # The search may not drop a named embedding, nor the covariates beside it.
    required = list(encoder.views) if "embedding" in encoder.views else []
    choice = run.call("Choosing", partial(_choose, scored, given, required), largest)

    limits = [np.full_like(sizes, size) for size in grid.sizes[:-1]]
    # Every bag is also halved, since a common limit leaves the small ones, which gain most, whole.
    halves = [(sizes + 1) // 2] if sizes.max() > 1 else []
    cuts = sample.embed(encoder.subset(choice.weights), halves + limits)
    cuts.append({view_name: largest[view_name] for view_name in choice.weights})
    score = partial(_score, scored, given, choice, grid.parts)
    columns = list(run.map("Scoring", score, cuts, [1] * len(cuts)))
    halved = columns.pop(0)[1] if halves else None
    scores = {
        (count, size): column[count]
        for size, column in zip(grid.sizes, columns, strict=True)
        for count in grid.parts
    }
    return make_advice(grid, scores, halved, metric_name(scored))


@dataclass(frozen=True, eq=False)
class _BagSample:
    """The bags at `catalog_rows`, which are in a random order."""

    run: Run
    catalog: Catalog
    catalog_rows: Array

    @cached_property
    def sizes(self) -> Array:
        """Each bag's number of points of positive weight, which are the only ones that count."""
        bags = self.catalog.bags.take(self.catalog_rows)
        if np.allclose(bags["effective"], bags["size"], rtol=0, atol=0.01):
            return bags["size"]
        work, costs = partial(_count, self.run.store), [part.points for part in self._selections]
        counts = np.concatenate(list(self.run.map("Counting", work, self._selections, costs)))
        sizes: Array = counts[np.argsort(np.concatenate(self._ranks))]
        return sizes

    def embed(self, encoder: Encoder, limits: Sequence[Array]) -> list[_EmbeddedViews]:
        """Embed the bags under each array of limits on their sizes, reading them only once."""
        if not limits:
            return []
        per_task = ([limit[ranks] for limit in limits] for ranks in self._ranks)
        tasks = zip(self._selections, per_task, strict=True)
        work = partial(catch_unconverged, partial(_embed, self.run.store, encoder))
        costs = [part.points for part in self._selections]
        parts = list(raise_unconverged(self.run.map("Embedding samples", work, tasks, costs)))
        order = np.argsort(np.concatenate(self._ranks))
        return [_joined(groups, order) for groups in zip(*parts, strict=True)]

    @cached_property
    def _selections(self) -> list[shards.Selection]:
        return shards.select(
            self.catalog, self.catalog_rows, _TASKS_PER_SLOT * self.run.executor.slots
        )

    @cached_property
    def _ranks(self) -> list[Array]:
        """The positions of each selection's bags in `catalog_rows`."""
        ranks = np.empty(len(self.catalog), np.int64)
        ranks[self.catalog_rows] = np.arange(len(self.catalog_rows))
        return [ranks[part.catalog_rows] for part in self._selections]


def _count(store: Store, selection: shards.Selection) -> Array:
    return count_positive_weights(selection.read(store))


def _embed(
    store: Store, encoder: Encoder, task: tuple[shards.Selection, list[Array]]
) -> list[_EmbeddedViews]:
    selection, limits = task
    bags, columns = selection.read(store), [*encoder.points.numeric, *encoder.points.levels]
    return [encoder.embed(subsample(bags, limit, encoder.seed, columns)) for limit in limits]


def _joined(groups: Sequence[_EmbeddedViews], order: Array) -> _EmbeddedViews:
    return {
        view_name: type(first).concatenate([group[view_name] for group in groups])[order]
        for view_name, first in groups[0].items()
    }


def _distances(views: _EmbeddedViews) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return each view's squared distances, and its squared norms about the mean."""
    distances, norms = {}, {}
    for view_name, view in views.items():
        moved = centred(view, view.values.mean(axis=0) if isinstance(view, Coordinates) else None)
        distances[view_name] = moved.squared_distances(moved, np.float64)
        norms[view_name] = moved.squared_norms()
    return distances, norms


def _choose(
    labels: Labels, given: RegressionSettings, required: Sequence[str], views: _EmbeddedViews
) -> Choice:
    return choose(
        *_distances(views),
        labels.matrix,
        classify=labels.classify,
        required=required,
        design=labels.design,
        **given.model_dump(include=_SEARCH_SETTINGS),
    )


def _score(
    labels: Labels,
    given: RegressionSettings,
    choice: Choice,
    parts: Sequence[int],
    views: _EmbeddedViews,
) -> dict[int, PairedScore]:
    """Score fits on 1/k of the bags for each k in `parts`, after tuning for these views."""
    distances, norms = _distances(views)
    tuned = choose(
        distances,
        norms,
        labels.matrix,
        classify=labels.classify,
        weights=choice.weights,
        kernel=choice.kernel,
        design=labels.design,
        **given.model_dump(include=_SEARCH_SETTINGS - {"kernel"}),
    )
    squared, norm = (
        np.sum([weight * values[view_name] for view_name, weight in choice.weights.items()], axis=0)
        for values in (distances, norms)
    )
    matrix = Kernel(tuned.kernel, tuned.length_scale).apply(squared, norm, norm)
    scores = {}
    for count in parts:
        # nλ stands for the labels' noise, which is the same however few the bags.
        ridge = given.ridge or tuned.ridge * count
        predicted = predict_within_parts(matrix, labels, count, ridge, given.fit_intercept)
        scores[count] = explained_share(labels, predicted)
    return scores
