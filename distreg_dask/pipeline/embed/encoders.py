"""The ``survey`` stage, which fits the encoder to the points. It never looks at a label."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial, reduce
from operator import add
from typing import NamedTuple, TypeAlias

import numpy as np

from distreg_dask.artifacts import keys, records, shards
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.column_statistics import BagStatistics
from distreg_dask.core.embeddings import ColumnSummaries, Covariates, Embedding, Sample
from distreg_dask.core.encoder import Encoder, View
from distreg_dask.core.scaling import Moments, Scaling, covariates_as_points
from distreg_dask.core.search import Profile, candidate_views, raw_views, sample_size
from distreg_dask.core.subgroups import MeanRanges, ObservedMeans
from distreg_dask.core.subsample import quantile_points
from distreg_dask.core.table import name_positions
from distreg_dask.core.tails import TailTransform
from distreg_dask.errors import InputError, suggestion
from distreg_dask.pipeline.run import Result, Run
from distreg_dask.readers import Schema
from distreg_dask.runtime.budget import bag_bytes, require_room, spare_memory
from distreg_dask.settings import EmbeddingSettings
from distreg_storage import Store

_SAMPLE_POINTS = 4096
_POOL_NUMBERS = 1 << 23

_Task: TypeAlias = tuple[shards.Selection, Array]  # Some bags of one shard, and their keys.


class UsedColumns(NamedTuple):
    """The names of the columns that a fit uses, by role."""

    numeric: list[str]
    categorical: list[str]
    covariates: list[str]


def recipe(schema: Schema, settings: EmbeddingSettings) -> str:
    """Return the fingerprint of all that an encoder depends on except the bags."""
    return keys.recipe(settings, used_columns(schema, settings.ignore))


def used_columns(schema: Schema, ignore: Sequence[str]) -> UsedColumns:
    """Return the columns that match none of the patterns to `ignore`."""
    every = [*schema.features, *schema.covariates]
    ignored: set[str] = set()
    for pattern in ignore:
        matches = {name for name in every if name == pattern or fnmatchcase(name, pattern)}
        if not matches:
            raise InputError(
                f"--ignore {pattern!r} matches no feature. {suggestion(pattern, every)}"
            )
        ignored |= matches
    if ignored.issuperset(schema.features):
        raise InputError("--ignore leaves the points with no feature. Keep at least one.")
    roles = (schema.numeric, schema.categorical, schema.covariates)
    return UsedColumns(*([name for name in names if name not in ignored] for names in roles))


def search_sample(catalog: Catalog, catalog_rows: Array, seed: int) -> Array:
    """Return the bounded sample of bags on which choices are made, in the catalog's order."""
    return np.sort(in_random_order(catalog, catalog_rows, seed)[: sample_size(len(catalog_rows))])


def fit_encoder(
    run: Run, catalog: Catalog, catalog_rows: Array, settings: EmbeddingSettings
) -> Encoder:
    """Fit and store the encoder of some bags, with the named view or every candidate view."""
    return fit_encoder_with_statistics(run, catalog, catalog_rows, settings)[0]


def fit_encoder_with_statistics(
    run: Run, catalog: Catalog, catalog_rows: Array, settings: EmbeddingSettings
) -> tuple[Encoder, BagStatistics | None]:
    """Do as `fit_encoder` does, and also return the bags' statistics if it had to read them."""
    key = keys.encoder_key(recipe(catalog.roles, settings), catalog.bag_keys[catalog_rows])
    if (document := run.store.attributes(key)) is not None:
        stored = records.restore_encoder(run.store.get(key), document)
        if not stored.changed_embeddings():
            require_memory(run, catalog, catalog_rows, stored.points)
            return stored, None
        run.store.delete(key)
    encoder, statistics = compute_encoder(run, catalog, catalog_rows, settings, len(catalog_rows))
    run.store.put(key, *records.describe_encoder(encoder))
    return encoder, statistics


def with_own_components(
    run: Run, catalog: Catalog, catalog_rows: Array, encoder: Encoder
) -> Encoder:
    """Return the encoder with any principal components fitted again, to only some bags."""
    views = dict(encoder.views)
    if stale := [name for name, view in views.items() if _has_components(view)]:
        chosen = search_sample(catalog, catalog_rows, encoder.seed)
        points = _pool(run, catalog, chosen, encoder.points)
        origin, unit = np.zeros(points.shape[1]), np.ones(points.shape[1])
        sample = Sample(points, points.mean(axis=0), points.var(axis=0), origin, unit)
        for name in stale:
            state = views[name].embedding.fit(sample, np.random.default_rng(encoder.seed))
            views[name] = replace(views[name], state=state)
    return replace(encoder, views=views)


def _has_components(view: View) -> bool:
    return isinstance(view.embedding, ColumnSummaries) and "components" in view.state


def measure_bags(
    run: Run, catalog: Catalog, scaling: Scaling, catalog_rows: Array
) -> BagStatistics:
    """Read some bags, and return the statistics of the columns that a scaling uses."""
    work = partial(_statistics, run.store, scaling)
    return reduce(add, _measure(run, catalog, catalog_rows, work))


def require_memory(run: Run, catalog: Catalog, catalog_rows: Array, scaling: Scaling) -> None:
    """Raise `InputError` unless the workers can hold the largest of some bags, once encoded."""
    sizes, stored = catalog.bags["size"][catalog_rows], shards.row_bytes(catalog.roles)
    try:
        spare_memory(run.executor, bag_bytes(run.executor, sizes, stored, len(scaling.names)))
    except InputError as error:
        widest = max(scaling.levels, key=lambda name: len(scaling.levels[name]), default=None)
        if widest is None or 2 * len(scaling.levels[widest]) < len(scaling.names):
            raise
        raise InputError(
            f"{error} Or leave out {widest!r} with --ignore: each of its "
            f"{len(scaling.levels[widest]):,} categories is a column, and bag "
            f"{catalog.ids[catalog_rows[sizes.argmax()]]!r} has {sizes.max():,} points."
        ) from None


def compute_encoder(
    run: Run, catalog: Catalog, catalog_rows: Array, settings: EmbeddingSettings, n_bags: int
) -> tuple[Encoder, BagStatistics]:
    """Fit an encoder to some bags of a study of `n_bags`, without storing it, and measure them."""
    numeric, categorical, covariates = used_columns(catalog.roles, settings.ignore)
    work = partial(_moments, run.store, numeric, categorical)
    moments, statistics, ranges = reduce(
        lambda total, part: (total[0] + part[0], total[1] + part[1], total[2] + part[2]),
        _measure(run, catalog, catalog_rows, work),
    )
    scaling = Scaling.of(moments, catalog.roles.numeric, numeric, settings.standardize)
    require_memory(run, catalog, catalog_rows, scaling)

    fields = catalog.fields
    given = covariates_as_points(
        {name: fields[name][catalog_rows] for name in covariates}, catalog_rows
    )
    covariate_moments = Moments.of(given, list(given.categories))
    covariate_scaling = Scaling.of(covariate_moments, given.columns, given.columns, True)

    chosen = search_sample(catalog, catalog_rows, settings.random_state)
    if settings.embedding is None and settings.standardize:
        numbers = _sample_numbers(run, catalog, chosen, scaling)
        scaling = replace(scaling, tails=TailTransform.fit(numbers, scaling.scale))
        numbers = given.points[np.searchsorted(catalog_rows, chosen)]
        tails = TailTransform.fit(numbers, covariate_scaling.scale)
        covariate_scaling = replace(covariate_scaling, tails=tails)
    sample = _sample(run, catalog, chosen, scaling, moments)
    embeddings: dict[str, Embedding]
    if settings.embedding is None:
        masses = catalog.masses[catalog_rows]
        varies = bool(np.ptp(masses) > 1e-6 * masses.max())
        sizes = catalog.bags["size"][chosen]
        embeddings = candidate_views(Profile(n_bags, sizes, sample, varies, bool(covariates)))
    else:
        embeddings = {"embedding": settings.embedding}
        embeddings |= {"covariates": Covariates()} if covariates else {}

    views = _fit_views(embeddings, sample, settings.random_state)
    for view_name, embedding in raw_views(len(scaling.tamed), len(covariate_scaling.tamed)).items():
        views[view_name] = View(embedding, {}, raw=True)
    limit = settings.max_points if isinstance(settings.max_points, int) else None
    observed = ObservedMeans.of(ranges, scaling)
    encoder = Encoder(scaling, covariate_scaling, views, limit, settings.random_state, observed)
    weighted = catalog.roles.weight is not None
    return encoder.with_code_checks(sample.points, weighted), statistics


def _fit_views(embeddings: Mapping[str, Embedding], sample: Sample, seed: int) -> dict[str, View]:
    views = {}
    # Principal components come last and copy the sample, so they are fitted while memory is free.
    for index, (view_name, embedding) in reversed(list(enumerate(embeddings.items()))):
        state = embedding.fit(sample, np.random.default_rng([seed, index]))
        views[view_name] = View(embedding, {key: np.asarray(value) for key, value in state.items()})
    return {view_name: views[view_name] for view_name in embeddings}


def _sample_numbers(run: Run, catalog: Catalog, chosen: Array, scaling: Scaling) -> Array:
    """Pool some values of the numeric columns in their own units, with NaN for missing ones."""
    # A wild value may have made the mean so large that subtracting it would erase the others.
    unshifted = replace(scaling, shift=np.zeros_like(scaling.shift))
    numbers = _pool(run, catalog, chosen, unshifted)[:, : len(scaling.numeric)]
    numbers *= scaling.scale
    if catalog.roles.missing == "impute":
        numbers[np.isclose(numbers, scaling.mean, rtol=1e-12, atol=0)] = np.nan
    return numbers


def _pool(run: Run, catalog: Catalog, chosen: Array, scaling: Scaling) -> Array:
    """Pool some encoded points of the `chosen` bags, each of which weighs the same."""
    # Each bag gives as many points as keep the pool small, and more if there are few bags.
    affordable = max(4, _POOL_NUMBERS // (len(chosen) * len(scaling.names)))
    per_bag = min(affordable, max(64, 2 * _SAMPLE_POINTS // len(chosen)))
    # The pool is held twice as it is joined, and an embedding may copy the points drawn from it.
    nbytes = 8 * len(scaling.names) * 2 * max(per_bag * len(chosen), _SAMPLE_POINTS)
    purpose = f"sample points of {len(scaling.names):,} columns, with one for each category"
    require_room(run.executor, nbytes, purpose, "leave some out with --ignore")
    selections = shards.select(catalog, chosen)
    draw = partial(_draw, run.store, scaling, per_bag)
    pool = np.concatenate(
        list(run.map("Sampling", draw, selections, [s.points for s in selections]))
    )
    return quantile_points(
        BagArray(pool, np.array([0, len(pool)]), np.array([""], object)), _SAMPLE_POINTS
    )


def _sample(
    run: Run, catalog: Catalog, chosen: Array, scaling: Scaling, moments: Moments
) -> Sample:
    """Summarise the encoded points, for the embeddings to be fitted to."""
    picked = name_positions(scaling.numeric, catalog.roles.numeric)
    totals = {name: moments.levels[name].total() for name in scaling.levels}
    shares = np.array(
        [
            moments.levels[name][level] / totals[name]
            for name, levels in scaling.levels.items()
            for level in levels
        ]
    )
    return Sample(
        _pool(run, catalog, chosen, scaling),
        np.concatenate([(scaling.mean - scaling.shift) / scaling.scale, shares]),
        np.concatenate([moments.variance[picked] / scaling.scale**2, shares * (1 - shares)]),
        np.concatenate([scaling.shift, np.zeros_like(shares)]),
        np.concatenate([scaling.scale, np.ones_like(shares)]),
    )


def _measure(
    run: Run, catalog: Catalog, catalog_rows: Array, work: Callable[[_Task], Result]
) -> Iterator[Result]:
    selections = shards.select(catalog, catalog_rows, bounded=False)
    tasks = ((selection, catalog.bag_keys[selection.catalog_rows]) for selection in selections)
    return run.map("Measuring", work, tasks, [selection.points for selection in selections])


def _moments(
    store: Store, numeric: Sequence[str], categorical: Sequence[str], task: _Task
) -> tuple[Moments, BagStatistics, MeanRanges]:
    bags = task[0].read(store)
    moments = Moments.of(bags, categorical)
    levels = {name: tuple(masses) for name, masses in moments.levels.items()}
    statistics = BagStatistics.of(bags, task[1], numeric, levels)
    return moments, statistics, MeanRanges.of(bags, numeric, statistics.means, categorical)


def _statistics(store: Store, scaling: Scaling, task: _Task) -> BagStatistics:
    return BagStatistics.of(task[0].read(store), task[1], scaling.numeric, scaling.levels)


def _draw(store: Store, scaling: Scaling, per_bag: int, selection: shards.Selection) -> Array:
    bags = selection.read(store)
    drawn = [quantile_points(scaling.encode(bags[rows]), per_bag) for rows in scaling.cuts(bags)]
    return np.concatenate(drawn)
