"""The stage that chooses, on a bounded sample of labelled bags, whatever the user left open."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from distreg_dask.artifacts import choices
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.artifacts.choices import FrozenSpace, Space, Tuning, TuningStore
from distreg_dask.artifacts.embeddings import Block
from distreg_dask.core.arrays import Array
from distreg_dask.core.column_statistics import BagStatistics
from distreg_dask.core.encoder import Encoder, Geometry, LearnedWeights
from distreg_dask.core.hilbert import Coordinates
from distreg_dask.core.labels import Labels
from distreg_dask.core.search import Choice, MarginalView, choose, learn_weights, pool_size
from distreg_dask.core.sinkhorn.failures import with_optional_sinkhorn
from distreg_dask.pipeline.embed import encoders
from distreg_dask.pipeline.embed.bags import embed
from distreg_dask.pipeline.embed.freezing import encoder_for_fit
from distreg_dask.pipeline.fit.freshness import Freshness
from distreg_dask.pipeline.fit.labelling import warn_of_likely_groups
from distreg_dask.pipeline.fit.learning_curves import measure_learning_curves
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.budget import require_room
from distreg_dask.settings import Settings
from distreg_storage import Store

_WEIGHED_BAGS = 4  # The size of the sample's embeddings is estimated from this many.


@dataclass(frozen=True, eq=False)
class Draft:
    """The search's choice before any weights of columns are learned.

    Attributes
    ----------
    encoder : the views that were kept, and the marginal ones
    centres : the origins of the kept views
    pool : the catalog rows of the bags to learn on, in a random order
    """

    encoder: Encoder
    choice: Choice
    centres: Mapping[str, Array]
    pool: Array


@dataclass(frozen=True, eq=False)
class Search:
    """Chooses the space and the tuning for the bags of a catalog that have `labels`."""

    run: Run
    catalog: Catalog
    labels: Labels
    settings: Settings

    @property
    def labelled(self) -> Array:
        """The catalog rows of the labelled bags."""
        return np.flatnonzero(self.labels.labelled)

    @cached_property
    def freshness(self) -> Freshness:
        """The comparison of these bags and labels with those of the frozen choices."""
        return Freshness(self.run, self.catalog, self.labels, self.settings)

    def frozen_choices(self, retune: bool) -> tuple[Space, Tuning]:
        """Return the frozen choices, making first those that are missing or stale."""
        decision = self.freshness.decide(retune)
        for note in decision.notes:
            self.run.note(note)
        if (space := decision.space) is None:
            return self._freeze_space(retune)
        self.freshness.save()
        if (tuning := decision.tuning) is None:
            tuning = self.tune(space)
            self.freshness.record(space)
            self.tunings(space).save(tuning)
        return space, tuning

    def _freeze_space(self, retune: bool) -> tuple[Space, Tuning]:
        run, catalog, rows, asked = self.run, self.catalog, self.labelled, self.settings.embedding

        def survey() -> tuple[Encoder, BagStatistics | None]:
            lent = None if retune else encoder_for_fit(run, catalog, rows, asked)
            return lent or encoders.fit_encoder_with_statistics(run, catalog, rows, asked)

        encoder, statistics = run.stage("survey", survey)
        warn_of_likely_groups(run, catalog, self.labels)
        if statistics is None:
            statistics = run.stage(
                "survey", partial(encoders.measure_bags, run, catalog, encoder.points, rows)
            )
        space, tuning = self.choose(encoder)
        # The evidence is stored first, so that a killed run leaves no choice without its evidence.
        self.freshness.record(space, statistics)
        self.tunings(space).save(tuning)
        chosen_on = (self.freshness.targets, len(rows), catalog.next_ordinal, tuning.basis)
        recipe = encoders.recipe(catalog.roles, asked)
        frozen = FrozenSpace(space, *chosen_on, self.freshness.terms)
        choices.freeze_space(run.store, recipe, frozen)
        return space, tuning

    def tunings(self, space: Space) -> TuningStore:
        """Return the store of this search's tunings of a space."""
        return self.freshness.tunings(space)

    def choose(self, encoder: Encoder) -> tuple[Space, Tuning]:
        """Choose among an encoder's views, and tune the result. Nothing is frozen."""
        return self.finish(self.weigh_views(encoder))

    def weigh_views(self, encoder: Encoder) -> Draft:
        """Choose among the views that are weighed as a whole, on the sample."""
        named = self.settings.embedding.embedding is not None
        if self.settings.embedding.max_points == "auto":
            encoder = self._with_point_limit(encoder)
        if not named:
            work = partial(embed, self.run, self.catalog, catalog_rows=self._sample)
            encoder, _ = self.run.stage(
                "embed", partial(with_optional_sinkhorn, self.run.note, work, encoder)
            )
            # A length scale is in the units of the space, so it cannot be held while that varies.
            whole = encoder.without_marginal_views()
            choice, centres = self._search(whole, None, length_scale=None, ridge=None)
        elif len(encoder.views) > 1:
            choice, centres = self._search(encoder, None, required=list(encoder.views))
        else:
            choice, centres = self._search(encoder, None, weights=dict.fromkeys(encoder.views, 1.0))
        centres = {name: centres[name] for name in choice.weights if name in centres}
        marginal = {} if choice.kernel == "linear" else encoder.marginal_views
        width = sum(map(len, centres.values())) + sum(len(names) for names, _ in marginal.values())
        count = pool_size(len(self.labelled), width) if marginal else 0
        seed = self.settings.embedding.random_state
        pool = (
            in_random_order(self.catalog, self.labelled, seed)[:count]
            if count
            else self._sample[:0]
        )
        return Draft(encoder.subset([*choice.weights, *marginal]), choice, centres, pool)

    def finish(self, draft: Draft) -> tuple[Space, Tuning]:
        """Learn the columns' weights, and return the space and the tuning that result."""
        given, better = self.settings.regression, self._learn_weights(draft)
        choice, geometry = better or (draft.choice, _geometry(draft.choice, draft.centres))
        space = Space.new(draft.encoder.subset(choice.weights), geometry)
        honoured = given.length_scale in (None, choice.length_scale)
        honoured &= given.ridge in (None, choice.ridge)
        return space, self._tuning(choice) if honoured else self.tune(space)

    def tune(self, space: Space) -> Tuning:
        """Choose the kernel, length scale and ridge for a space."""
        weights = space.geometry.weights
        return self._tuning(self._search(space.encoder, space.geometry, weights=weights)[0])

    def _learn_weights(self, draft: Draft) -> tuple[Choice, Geometry] | None:
        if not len(draft.pool):
            return None
        rows = np.sort(draft.pool)
        arguments = {
            "classify": self.labels.classify,
            "design": self.labels.design[draft.pool],
            **self.settings.regression.model_dump(include={"fit_intercept", "kernel", "effort"}),
        }
        work = partial(
            _learn,
            self.run.store,
            draft.encoder.marginal_views,
            draft.choice,
            draft.centres,
            self.labels.matrix[draft.pool],
            arguments,
            np.searchsorted(rows, draft.pool),
        )
        block = self._embedded(draft.encoder, rows)
        return self.run.stage("search", partial(self.run.call, "Weighing columns", work, block))

    @cached_property
    def _sample(self) -> Array:
        return encoders.search_sample(
            self.catalog, self.labelled, self.settings.embedding.random_state
        )

    @cached_property
    def _pilot(self) -> Array | None:
        """The half of the sample on which the search starts, unless that is the whole study."""
        if len(self._sample) == len(self.labelled):
            return None
        order = in_random_order(self.catalog, self._sample, self.settings.embedding.random_state)
        return np.searchsorted(self._sample, np.sort(order[: len(order) // 2]))

    def _with_point_limit(self, encoder: Encoder) -> Encoder:
        """Return the encoder, limited to the bag size beyond which the score stops improving."""
        work = partial(
            measure_learning_curves, self.run, self.catalog, self.labels, self.settings, encoder
        )
        enough = self.run.stage("advise", work).sufficient_points
        self.run.note(
            f"Embedding at most {enough:,} points of each bag: more do not improve the score."
            if enough
            else "Embedding every point: no smaller size is known to be enough."
        )
        return replace(encoder, max_points=enough)

    def _tuning(self, choice: Choice) -> Tuning:
        saw_all = len(self._sample) == len(self.labelled)
        settled = saw_all or self.settings.regression.ridge is not None
        scale, ridge = float(choice.length_scale), float(choice.ridge)
        return Tuning(choice.kernel, scale, ridge, settled, self.freshness.basis)

    def _search(
        self, encoder: Encoder, geometry: Geometry | None, **fixed: Any
    ) -> tuple[Choice, dict[str, Array]]:
        run, given = self.run, self.settings.regression
        arguments = {
            "classify": self.labels.classify,
            **given.model_dump(
                include={"fit_intercept", "kernel", "length_scale", "ridge", "effort"}
            ),
            "pilot": self._pilot,
            "design": self.labels.design[self._sample],
            **fixed,
        }
        work = partial(_choose, run.store, geometry, self.labels.matrix[self._sample], arguments)
        block = self._embedded(encoder, self._sample)
        return run.stage("search", partial(run.call, "Choosing", work, block))

    def _embedded(self, encoder: Encoder, catalog_rows: Array) -> Block:
        """Embed some bags, and check that a task can hold them all."""
        run = self.run
        index = run.stage("embed", partial(embed, run, self.catalog, encoder, catalog_rows))
        block = index.block(self.catalog.bag_keys[catalog_rows])
        first = index.block(block.bag_keys[:_WEIGHED_BAGS])
        per_bag = sum(view.nbytes for view in first.read(run.store).values()) / len(first)
        # The embeddings are held as they were read, once joined, and once centred.
        purpose = f"compare the embeddings of {len(block):,} bags"
        require_room(run.executor, 3 * per_bag * len(block), purpose, "choose a smaller embedding")
        return block


def centres_of(views: Mapping[str, Any]) -> dict[str, Array]:
    """Return the mean of each view that has coordinates."""
    return {
        name: view.values.mean(axis=0, dtype=np.float64)
        for name, view in views.items()
        if isinstance(view, Coordinates)
    }


def _choose(
    store: Store,
    geometry: Geometry | None,
    targets: Array,
    arguments: dict[str, Any],
    block: Block,
) -> tuple[Choice, dict[str, Array]]:
    views = block.read(store)
    geometry = geometry or Geometry({}, centres_of(views))
    centres = dict(geometry.centres)
    if arguments.get("weights") and all(
        arguments[key] for key in ("kernel", "length_scale", "ridge")
    ):
        fixed = {key: arguments[key] for key in ("weights", "kernel", "length_scale", "ridge")}
        return Choice(**fixed, score=np.nan, evaluations=0), centres
    views = {name: geometry.place(name, view) for name, view in views.items()}
    distances = {name: view.squared_distances(view, np.float64) for name, view in views.items()}
    norms = {name: view.squared_norms() for name, view in views.items()}
    return choose(distances, norms, targets, **arguments), centres


def _learn(
    store: Store,
    marginal: Mapping[str, tuple[list[str], list[str]]],
    choice: Choice,
    centres: Mapping[str, Array],
    targets: Array,
    arguments: dict[str, Any],
    order: Array,
    block: Block,
) -> tuple[Choice, Geometry] | None:
    """Learn weights on a block's bags, which `order` puts in the random order of `targets`."""
    views = {name: view[order] for name, view in block.read(store).items()}
    centres = {**centres_of(views), **centres}
    marginals = {
        name: MarginalView(cast(Coordinates, views.pop(name)).values, *names)
        for name, names in marginal.items()
    }
    if found := learn_weights(views, marginals, targets, choice, **arguments):
        return found[0], _geometry(found[0], centres, found[1])
    return None


def _geometry(
    choice: Choice, centres: Mapping[str, Array], learned: LearnedWeights | None = None
) -> Geometry:
    weights = {name: float(weight) for name, weight in choice.weights.items()}
    return Geometry(weights, {name: centres[name] for name in weights if name in centres}, learned)
