"""The stage that chooses, on a bounded sample of labelled bags, whatever the user left open."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from distreg_dask.artifacts import choices
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.artifacts.choices import FrozenSpace, Space, Tuning, TuningStore
from distreg_dask.artifacts.embeddings import Block
from distreg_dask.core.arrays import Array
from distreg_dask.core.column_statistics import BagStatistics
from distreg_dask.core.encoder import Encoder, Geometry, centred
from distreg_dask.core.hilbert import Coordinates
from distreg_dask.core.labels import Labels
from distreg_dask.core.search import Choice, choose
from distreg_dask.core.sinkhorn.failures import with_optional_sinkhorn
from distreg_dask.pipeline.embed import encoders
from distreg_dask.pipeline.embed.bags import embed
from distreg_dask.pipeline.embed.freezing import encoder_for_fit
from distreg_dask.pipeline.fit.freshness import Freshness
from distreg_dask.pipeline.fit.learning_curves import measure_learning_curves
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.budget import require_room
from distreg_dask.settings import Settings
from distreg_storage import Store

_WEIGHED_BAGS = 4  # The size of the sample's embeddings is estimated from this many.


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
        choices.freeze_space(run.store, recipe, FrozenSpace(space, *chosen_on))
        return space, tuning

    def tunings(self, space: Space) -> TuningStore:
        """Return the store of this search's tunings of a space."""
        return TuningStore(self.run.store, space, self.labels.targets, self.settings.regression)

    def choose(self, encoder: Encoder) -> tuple[Space, Tuning]:
        """Choose among an encoder's views, and tune the result. Nothing is frozen."""
        given, named = self.settings.regression, self.settings.embedding.embedding is not None
        if self.settings.embedding.max_points == "auto":
            encoder = self._with_point_limit(encoder)
        if not named:
            work = partial(embed, self.run, self.catalog, catalog_rows=self._sample)
            encoder, _ = self.run.stage(
                "embed", partial(with_optional_sinkhorn, self.run.note, work, encoder)
            )
            # A length scale is in the units of the space, so it cannot be held while that varies.
            choice, centres = self._search(encoder, {}, length_scale=None, ridge=None)
        elif len(encoder.views) > 1:
            choice, centres = self._search(encoder, {}, required=list(encoder.views))
        else:
            choice, centres = self._search(encoder, {}, weights=dict.fromkeys(encoder.views, 1.0))
        weights = {name: float(weight) for name, weight in choice.weights.items()}
        geometry = Geometry(
            weights,
            {name: centres[name] for name in weights if name in centres},
        )
        space = Space.new(encoder.subset(weights), geometry)
        honoured = given.length_scale in (None, choice.length_scale)
        honoured &= given.ridge in (None, choice.ridge)
        return space, self._tuning(choice) if honoured else self.tune(space)

    def tune(self, space: Space) -> Tuning:
        """Choose the kernel, length scale and ridge for a space."""
        geometry = space.geometry
        return self._tuning(
            self._search(space.encoder, geometry.centres, weights=geometry.weights)[0]
        )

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
        self, encoder: Encoder, centres: Mapping[str, Array], **fixed: Any
    ) -> tuple[Choice, dict[str, Array]]:
        run, given = self.run, self.settings.regression
        arguments = {
            "classify": self.labels.classify,
            **given.model_dump(
                include={"fit_intercept", "kernel", "length_scale", "ridge", "effort"}
            ),
            "pilot": self._pilot,
            **fixed,
        }
        work = partial(_choose, run.store, centres, self.labels.matrix[self._sample], arguments)
        index = run.stage("embed", partial(embed, run, self.catalog, encoder, self._sample))
        block = index.block(self.catalog.bag_keys[self._sample])
        first = index.block(block.bag_keys[:_WEIGHED_BAGS])
        per_bag = sum(view.nbytes for view in first.read(run.store).values()) / len(first)
        # The embeddings are held as they were read, once joined, and once centred.
        purpose = f"compare the embeddings of {len(block):,} bags"
        require_room(run.executor, 3 * per_bag * len(block), purpose, "choose a smaller embedding")
        return run.stage("search", partial(run.call, "Choosing", work, block))


def centres_of(views: Mapping[str, Any]) -> dict[str, Array]:
    """Return the mean of each view that has coordinates."""
    return {
        name: view.values.mean(axis=0, dtype=np.float64)
        for name, view in views.items()
        if isinstance(view, Coordinates)
    }


def _choose(
    store: Store,
    centres: Mapping[str, Array],
    targets: Array,
    arguments: dict[str, Any],
    block: Block,
) -> tuple[Choice, dict[str, Array]]:
    views = block.read(store)
    centres = {**centres_of(views), **centres}
    if arguments.get("weights") and all(
        arguments[key] for key in ("kernel", "length_scale", "ridge")
    ):
        fixed = {key: arguments[key] for key in ("weights", "kernel", "length_scale", "ridge")}
        return Choice(**fixed, score=np.nan, evaluations=0), centres
    views = {name: centred(view, centres.get(name)) for name, view in views.items()}
    distances = {name: view.squared_distances(view, np.float64) for name, view in views.items()}
    norms = {name: view.squared_norms() for name, view in views.items()}
    return choose(distances, norms, targets, **arguments), centres
