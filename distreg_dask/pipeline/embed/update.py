"""The whole of ``distreg embed``: keep every bag embedded, with no labels and no model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from distreg_dask.artifacts import catalogs, frozen_encoders
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.embeddings import EmbeddingIndex
from distreg_dask.core.arrays import Array
from distreg_dask.core.sinkhorn.failures import with_optional_sinkhorn
from distreg_dask.errors import InputError, counted, listing, without_secrets
from distreg_dask.pipeline.embed.bags import embed, has_covariates
from distreg_dask.pipeline.embed.encoders import used_columns
from distreg_dask.pipeline.embed.freezing import freeze, frozen_key, require_vectors
from distreg_dask.pipeline.embed.vector_output import VectorTable, VectorWriter, open_vector_output
from distreg_dask.pipeline.ingest.links.checks import require_unchanged
from distreg_dask.pipeline.outputs import refuse_added_file
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.executor import Executor
from distreg_dask.settings import EmbeddingSettings


class NothingToEmbed(InputError):
    """No bag can be embedded as yet. A scheduled run waits for some."""


@dataclass(frozen=True)
class EmbedResult:
    """The outcome of `Study.embed`.

    Attributes
    ----------
    n_bags : int
        The number of bags that are embedded, by this call or earlier.
    n_waiting : int
        The number of bags that are left out until they have their covariates.
    encoder : str
        The name of the frozen encoder. Vectors are comparable if, and only if, it is the same.
    views : dict
        How many of each vector's numbers come from each view, in order.
    computed : dict
        The ``bags_embedded`` by this call.
    output : str or None
        Where the vectors are.
    written : bool
        False if there is no output, or if it was up to date.
    notes : list of str
        The decisions that the call made and reported.
    """

    n_bags: int
    n_waiting: int
    encoder: str
    views: dict[str, int]
    computed: dict[str, int]
    output: str | None = None
    written: bool = False
    notes: list[str] = field(default_factory=list)


def update_embeddings(
    run: Run,
    executor_for: Callable[[int, int], Executor],
    settings: EmbeddingSettings,
    output: str | None = None,
    retune: bool = False,
) -> EmbedResult:
    """Embed the newest version's new bags, and bring an `output` up to date.

    `executor_for` is asked for an executor only when there is work, by its bags and numbers.
    """
    catalog = catalogs.load(run.store)
    catalog_rows = _complete_rows(run, catalog, settings)
    if output is not None:
        refuse_added_file(catalog, output)
    require_unchanged(run, catalog)

    def working_on(rows: Array) -> Run:
        numbers = int(catalog.bags["size"][rows].sum()) * len(catalog.roles.features)
        return replace(run, executor=executor_for(len(rows), numbers))

    def attempt(write: VectorWriter | None) -> EmbedResult:
        frozen = None if retune else frozen_encoders.read(run.store, frozen_key(catalog, settings))
        frozen = frozen or freeze(
            working_on(catalog_rows), catalog, catalog_rows, settings, retune, write is not None
        )
        space, encoder = frozen.space, frozen.to_embed(len(catalog))
        table = VectorTable(catalog, catalog_rows, space)
        if write is not None:
            require_vectors(space)
        index = EmbeddingIndex.of(run.store, {name: space.folders[name] for name in encoder.views})
        if len(missing := catalog_rows[~index.holds(catalog.bag_keys[catalog_rows])]):
            work = partial(embed, working_on(missing), catalog, catalog_rows=missing)
            _, index = run.stage("embed", partial(with_optional_sinkhorn, run.note, work, encoder))
        index = EmbeddingIndex({name: index.views[name] for name in space.geometry.weights})
        written = write is not None and run.stage("write", partial(write, table, index, working_on))
        return EmbedResult(
            len(catalog_rows),
            len(catalog) - len(catalog_rows),
            space.name,
            table.widths,
            {"bags_embedded": len(run.embedded)},
            output and without_secrets(output),
            written,
            list(run.notes),
        )

    with open_vector_output(run, output) as write:
        return with_recovery(run, partial(attempt, write))


def forget_encoder(run: Run, settings: EmbeddingSettings) -> bool:
    """Let ``gc`` free the frozen encoder of some settings, and return whether there was one."""
    key = frozen_key(catalogs.load(run.store), settings)
    found = key in run.store.children(key.rpartition("/")[0])
    run.store.delete(key)
    return found


def _complete_rows(run: Run, catalog: Catalog, settings: EmbeddingSettings) -> Array:
    """Return the catalog rows of the bags in use that have every covariate, and warn of others."""
    if not len(catalog):
        raise NothingToEmbed("The study has no bags. Add some with `distreg add`.")
    covariates = used_columns(catalog.roles, settings.ignore).covariates
    complete = has_covariates(catalog.fields, covariates, catalog.roles, len(catalog))
    if not (in_use := ~catalog.waiting).any():
        raise NothingToEmbed("Every bag waits for its window to close, or for more points.")
    complete &= in_use
    if len(lacking := catalog.ids[in_use & ~complete]):
        problem = f"A covariate is missing for {counted(len(lacking), 'bag')} ({listing(lacking)})"
        remedy = "Add it with --targets, or leave it out with --ignore."
        if not complete.any():
            raise NothingToEmbed(f"{problem}. {remedy}")
        run.warn(f"{problem}, which cannot be embedded as yet. {remedy}")
    return np.flatnonzero(complete)
