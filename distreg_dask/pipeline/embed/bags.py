"""The stage that embeds, shard by shard, whichever bags are not embedded yet."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from distreg_dask.artifacts import embeddings, shards
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.embeddings import EmbeddingIndex
from distreg_dask.core.arrays import Array
from distreg_dask.core.encoder import Encoder
from distreg_dask.core.hilbert import Embedded, Vectors
from distreg_dask.core.sinkhorn.failures import (
    catch_unconverged,
    raise_unconverged,
)
from distreg_dask.errors import counted, listing
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import Schema
from distreg_dask.runtime.budget import bag_bytes, spare_memory
from distreg_storage import Store

_TASKS_PER_SLOT = 4


def embed(run: Run, catalog: Catalog, encoder: Encoder, catalog_rows: Array) -> EmbeddingIndex:
    """Make sure that every view of the bags at `catalog_rows` is stored."""
    embedding_index = EmbeddingIndex.of(run.store, encoder)
    lacking = embedding_index.lacking(catalog.bag_keys[catalog_rows])
    view_names = [view_name for view_name, mask in lacking.items() if mask.any()]
    if not view_names:
        return embedding_index

    missing = catalog_rows[~embedding_index.holds(catalog.bag_keys[catalog_rows])]
    sizes, stored = catalog.bags["size"][missing], shards.row_bytes(catalog.roles)
    spare_memory(run.executor, bag_bytes(run.executor, sizes, stored, len(encoder.points.names)))
    selections = shards.select(catalog, missing, _TASKS_PER_SLOT * run.executor.slots)
    tasks = [(selection, catalog.bag_keys[selection.catalog_rows]) for selection in selections]
    folders = {view_name: embeddings.folders(encoder)[view_name] for view_name in view_names}
    work = partial(
        _embed, run.store, encoder.subset(view_names), folders, len(catalog) > SMALL_STUDY
    )
    costs = [selection.points for selection in selections]
    unseen = Counter[tuple[str, str]]()
    for bag_keys, strangers in raise_unconverged(
        run.map("Embedding", partial(catch_unconverged, work), tasks, costs)
    ):
        run.embedded.update(bag_keys.tolist())
        unseen += strangers
    warn_of_unseen(run, unseen, " To learn from them, fit with --retune.")
    return EmbeddingIndex.of(run.store, encoder)


def warn_of_unseen(run: Run, unseen: Counter[tuple[str, str]], remedy: str = "") -> None:
    """Say how many points, or bags for a covariate, had each value that the encoder lacks."""
    if unseen:
        values = listing(f"{column}={value}" for column, value in sorted(unseen))
        run.warn(
            f"Training never saw the category {values}, which comes up "
            f"{counted(unseen.total(), 'time')} and counts as none of the known ones.{remedy}"
        )


def _embed(
    store: Store,
    encoder: Encoder,
    folders: Mapping[str, str],
    compact: bool,
    task: tuple[shards.Selection, Array],
) -> tuple[Array, Counter[tuple[str, str]]]:
    selection, bag_keys = task
    bags = selection.read(store)
    for view_name, embedded in encoder.embed(bags).items():
        embeddings.write(
            store, folders[view_name], bag_keys, _compacted(embedded) if compact else embedded
        )
    return bag_keys, encoder.unseen(bags)


def _compacted(embedded: Embedded) -> Embedded:
    """Float32, if its rounding is small beside the differences between these bags."""
    if not isinstance(embedded, Vectors) or embedded.values.shape[1] <= 32:
        return embedded
    probe = embedded.values[:64]
    gap = np.median(np.square(np.diff(probe, axis=0)).sum(axis=1)) if len(probe) > 8 else 0.0
    safe = np.median(np.square(probe).sum(axis=1)) < 1e3 * gap
    return Vectors(embedded.values.astype(np.float32)) if safe else embedded


def embeddable(catalog: Catalog, encoder: Encoder) -> Array:
    """The places of the bags that have every covariate that the encoder needs."""
    return np.flatnonzero(
        has_covariates(catalog.fields, encoder.covariates.numeric, catalog.roles, len(catalog))
    )


def has_covariates(
    fields: Mapping[str, Array], names: Sequence[str], schema: Schema, count: int
) -> Array:
    """The mask of bags that lack none of the named numbers, or may have them imputed."""
    needed = [] if schema.missing == "impute" else [fields[name] for name in names]
    gaps = [np.isnan(column) for column in needed if column.dtype != object]
    complete: Array = ~np.any([np.zeros(count, bool), *gaps], axis=0)
    return complete


# Up to this many bags, a study can afford float64 throughout.
SMALL_STUDY = 4096
