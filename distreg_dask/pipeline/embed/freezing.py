"""Freezing an encoder without labels, and lending it to a fit."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from distreg_dask.artifacts import choices, frozen_encoders, keys
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.choices import Space
from distreg_dask.artifacts.embeddings import Block, EmbeddingIndex
from distreg_dask.artifacts.evidence import ColumnRecord
from distreg_dask.artifacts.frozen_encoders import FrozenEncoder
from distreg_dask.core.arrays import Array
from distreg_dask.core.column_statistics import BagStatistics, ColumnSummary
from distreg_dask.core.embeddings import ExactMeanEmbedding, Sinkhorn
from distreg_dask.core.encoder import Encoder, Geometry
from distreg_dask.core.hilbert import Vectors
from distreg_dask.core.sinkhorn.failures import with_optional_sinkhorn
from distreg_dask.errors import InputError, counted
from distreg_dask.pipeline.embed import encoders
from distreg_dask.pipeline.embed.bags import embed
from distreg_dask.pipeline.run import Run
from distreg_dask.settings import EmbeddingSettings
from distreg_storage import Store

# `auto` gives a study of this many bags only views that are vectors, and cheap at any size.
_ANY_SIZE = 10**9
# A view whose variance is below this share of its mean square is constant but for rounding.
_CONSTANT = 1e-12


def frozen_key(catalog: Catalog, settings: EmbeddingSettings) -> str:
    """Return the key of the document that names the frozen encoder of some settings."""
    return keys.frozen_encoder_key(encoders.recipe(catalog.roles, settings))


def freeze(
    run: Run,
    catalog: Catalog,
    catalog_rows: Array,
    settings: EmbeddingSettings,
    retune: bool,
    needs_vectors: bool,
) -> FrozenEncoder:
    """Fit an encoder to some bags and weigh its views, and return the one that is then frozen.

    If the caller `needs_vectors`, an encoder that gives none is refused and is not frozen.
    """
    key = frozen_key(catalog, settings)
    # A document that is there already names an encoder that is lost, changed or unwanted.
    replacing = run.store.read(key) is not None
    if not retune and (frozen := frozen_encoders.read(run.store, key)) is not None:
        return frozen
    borrowed = None if retune else _encoder_of_fits(run.store, catalog, settings)
    candidates, scalable, columns = borrowed or run.stage(
        "survey", partial(_fit_encoders, run, catalog, catalog_rows, settings)
    )
    scalable = scalable.without_marginal_views()
    encoder = replace(candidates, views={**scalable.views, **candidates.views})
    sample = encoders.search_sample(catalog, catalog_rows, settings.random_state)
    work = partial(embed, run, catalog, catalog_rows=sample)
    encoder, index = run.stage("embed", partial(with_optional_sinkhorn, run.note, work, encoder))
    bag_keys = catalog.bag_keys[sample]
    first = index.block(bag_keys[:1]).read(run.store)
    vectors = {
        name: index.views[name] for name in scalable.views if isinstance(first[name], Vectors)
    }
    weigh = partial(_weigh, run.store, list(scalable.views), settings.embedding is not None)
    geometry = run.call("Weighing", weigh, EmbeddingIndex(vectors).block(bag_keys))

    names = tuple(name for name in candidates.views if name in encoder.views)
    frozen = FrozenEncoder(Space.new(encoder, geometry), names, len(catalog_rows), columns)
    if needs_vectors:
        require_vectors(frozen.space)
    run.confirm()
    if not frozen_encoders.write(run.store, key, frozen, replacing):
        return freeze(run, catalog, catalog_rows, settings, False, needs_vectors)
    run.note(
        f"Froze the encoder {frozen.space.name[:8]} on {counted(frozen.n_bags, 'bag')}. Vectors "
        "are comparable only if they come from the same encoder."
    )
    return frozen


def require_vectors(space: Space) -> None:
    """Raise `InputError` if a view has distances only."""
    if not space.geometry.all_coordinates:
        raise InputError(
            f"The embedding {next(iter(space.weights()))!r} has distances, but no vectors to "
            "write. Name another embedding, such as 'mean' or 'sliced', or give no output."
        )


def encoder_for_fit(
    run: Run, catalog: Catalog, labelled: Array, settings: EmbeddingSettings
) -> tuple[Encoder, BagStatistics] | None:
    """Return the frozen encoder and the `labelled` bags' statistics, if it still suits those."""
    if (frozen := frozen_encoders.read(run.store, frozen_key(catalog, settings))) is None:
        return None
    encoder = frozen.for_fit(len(catalog))
    scaling = encoder.points
    statistics = encoders.measure_bags(run, catalog, scaling, labelled)
    if change := statistics.change_since(frozen.columns, scaling.numeric, list(scaling.levels)):
        run.note(
            "The embeddings of `distreg embed` are not used: since its encoder was frozen, the "
            f"column {change}."
        )
        return None
    run.note(f"Using the encoder that `distreg embed` froze on {counted(frozen.n_bags, 'bag')}.")
    return encoder, statistics


def _encoder_of_fits(
    store: Store, catalog: Catalog, settings: EmbeddingSettings
) -> tuple[Encoder, Encoder, ColumnSummary] | None:
    """Return, as `_fit_encoders` does, the encoder that fits use for a named embedding.

    That of ``auto`` will not do, since labels have chosen its views.
    """
    chosen = choices.frozen_space(store, encoders.recipe(catalog.roles, settings))
    if settings.embedding is None or chosen is None:
        return None
    record = ColumnRecord.read(store, keys.evidence_prefix(chosen.space.name, chosen.basis))
    return (chosen.space.encoder, chosen.space.encoder, record.then) if record else None


def _fit_encoders(
    run: Run, catalog: Catalog, catalog_rows: Array, settings: EmbeddingSettings
) -> tuple[Encoder, Encoder, ColumnSummary]:
    """Return the encoder that a fit would make, one that suits any size, and the columns."""
    if settings.max_points == "auto":
        raise InputError(
            "embedding.max_points is 'auto', which needs labels. Give a number, such as the one "
            "that `distreg advise` finds, or leave it out."
        )
    fit = partial(encoders.compute_encoder, run, catalog, catalog_rows, settings)
    encoder, statistics = fit(len(catalog_rows))
    costly = settings.embedding is None and any(
        isinstance(view.embedding, ExactMeanEmbedding | Sinkhorn) for view in encoder.views.values()
    )
    return encoder, fit(_ANY_SIZE)[0] if costly else encoder, statistics.summary()


def _weigh(store: Store, view_names: list[str], named: bool, block: Block) -> Geometry:
    """Give each view the same share of the variance among a sample of bags.

    The `block` has the views that are vectors. A `named` embedding keeps its own units. Otherwise
    the mean squared distance is 1.
    """
    views = block.read(store)
    centres, variances = {}, dict.fromkeys(view_names, 1.0)
    for name in view_names:
        if isinstance(view := views.get(name), Vectors):
            centres[name] = view.values.mean(axis=0, dtype=np.float64)
            variance = float(view.values.var(axis=0, dtype=np.float64).sum())
            if variance > _CONSTANT * view.squared_norms().mean():
                variances[name] = variance
    share = variances[view_names[0]] if named else 1 / (2 * len(view_names))
    return Geometry({name: share / variance for name, variance in variances.items()}, centres)
