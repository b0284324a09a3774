"""The stage that embeds, shard by shard, whichever bags are not embedded yet."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from distreg_dask.artifacts import embeddings, keys, shards
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.choices import Space
from distreg_dask.artifacts.embeddings import EmbeddingIndex
from distreg_dask.core.arrays import Array
from distreg_dask.core.encoder import Encoder
from distreg_dask.core.hilbert import Coordinates, Embedded
from distreg_dask.core.sinkhorn.failures import catch_unconverged, raise_unconverged
from distreg_dask.core.table import pick, slices
from distreg_dask.errors import counted, listing
from distreg_dask.pipeline.embed.encoders import require_memory
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import Schema
from distreg_storage import Store

# Up to this many bags, a study can afford float64 throughout.
SMALL_STUDY = 4096
# A view of up to this many numbers is always stored in float64.
NARROW_VIEW = 32
_TASKS_PER_SLOT = 4


def embed(run: Run, catalog: Catalog, encoder: Encoder, catalog_rows: Array) -> EmbeddingIndex:
    """Store every view of the bags at `catalog_rows`, and return the index of those views."""
    return _embed_missing(run, catalog, encoder, keys.view_folders(encoder), catalog_rows)


def embed_in_space(run: Run, catalog: Catalog, space: Space, catalog_rows: Array) -> EmbeddingIndex:
    """Do as `embed` does for the views of a space, in the folders that the space has recorded."""
    return _embed_missing(run, catalog, space.encoder, space.folders, catalog_rows)


def _embed_missing(
    run: Run, catalog: Catalog, encoder: Encoder, folders: Mapping[str, str], catalog_rows: Array
) -> EmbeddingIndex:
    index, bag_keys = EmbeddingIndex.of(run.store, folders), pick(catalog.bag_keys, catalog_rows)
    view_names = [name for name, mask in index.missing(bag_keys).items() if mask.any()]
    if not view_names:
        return index

    missing = pick(catalog_rows, ~index.holds(bag_keys))
    require_memory(run, catalog, missing, encoder.points)
    selections = shards.select(
        catalog, missing, _TASKS_PER_SLOT * run.executor.slots, bounded=False
    )
    tasks = ((selection, catalog.bag_keys[selection.catalog_rows]) for selection in selections)
    large = len(catalog) > SMALL_STUDY
    work = partial(_embed_selection, run.store, encoder.subset(view_names), folders, large)
    costs = [selection.points for selection in selections]
    unseen = Counter[tuple[str, str]]()
    results = run.map("Embedding", partial(catch_unconverged, work), tasks, costs)
    written: dict[str, Array] = {}
    for embedded_keys, pieces, categories in raise_unconverged(results):
        written |= pieces
        run.embedded.update(embedded_keys)
        unseen += categories
    del selections, missing
    warn_of_unseen(run, unseen, " To learn from them, give --retune.")
    return index.with_pieces(written)


def warn_of_unseen(run: Run, unseen: Counter[tuple[str, str]], remedy: str = "") -> None:
    """Warn of the (column, category) pairs that the encoder was not fitted on, with their count."""
    if unseen:
        values = listing(f"{column}={value}" for column, value in sorted(unseen))
        run.warn(
            f"Training never saw the category {values}, which comes up "
            f"{counted(unseen.total(), 'time')} and counts as none of the known ones.{remedy}"
        )


def _embed_selection(
    store: Store,
    encoder: Encoder,
    folders: Mapping[str, str],
    try_float32: bool,
    task: tuple[shards.Selection, Array],
) -> tuple[Array, dict[str, Array], Counter[tuple[str, str]]]:
    """Store some bags' views. Return their keys, those in each piece, and any new categories."""
    selection, bag_keys = task
    bags, pieces = selection.read(store), {}
    for cut in slices(len(bags), shards.TASK_BAGS):
        for rows, views in encoder.embed_in_groups(bags[cut]):
            own = bag_keys[cut][rows]
            for name, embedded in views.items():
                stored = _float32_if_safe(embedded) if try_float32 else embedded
                pieces[embeddings.write_piece(store, folders[name], own, stored)] = own
    return bag_keys, pieces, encoder.unseen(bags)


def _float32_if_safe(embedded: Embedded) -> Embedded:
    """Cast coordinates to float32, if that rounding is small beside the bags' distances."""
    if not isinstance(embedded, Coordinates) or embedded.values.shape[1] <= NARROW_VIEW:
        return embedded
    sample = embedded.values[:64]
    gap = np.median(np.square(np.diff(sample, axis=0)).sum(axis=1)) if len(sample) > 8 else 0.0
    safe = np.median(np.square(sample).sum(axis=1)) < 1e3 * gap
    return type(embedded)(embedded.values.astype(np.float32)) if safe else embedded


def embeddable(catalog: Catalog, encoder: Encoder) -> Array:
    """Return the rows of the bags that are not waiting, and have the encoder's covariates."""
    names = encoder.covariates.numeric
    complete = has_covariates(catalog.fields, names, catalog.roles, len(catalog))
    return np.flatnonzero(complete & ~catalog.waiting)


def has_covariates(
    fields: Mapping[str, Array], names: Sequence[str], schema: Schema, count: int
) -> Array:
    """Return the mask of `count` bags whose named numeric fields are all given, or are imputed."""
    needed = [] if schema.missing == "impute" else [fields[name] for name in names]
    gaps = [np.isnan(column) for column in needed if column.dtype != object]
    complete: Array = ~np.any([np.zeros(count, bool), *gaps], axis=0)
    return complete
