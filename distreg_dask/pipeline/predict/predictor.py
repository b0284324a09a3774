"""Predictions for new files or for a study's own bags, batch by batch on the workers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from distreg_dask.artifacts import shards
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.embeddings import EmbeddingIndex
from distreg_dask.artifacts.models import Model
from distreg_dask.artifacts.shards import Selection
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings.code_check import is_edited
from distreg_dask.core.labels import target_columns
from distreg_dask.core.sinkhorn.failures import catch_unconverged, raise_unconverged
from distreg_dask.core.table import Table, positions
from distreg_dask.errors import InputError, RunError, counted, listing, suggestion
from distreg_dask.pipeline.embed.bags import embed_in_space, embeddable, warn_of_unseen
from distreg_dask.pipeline.ingest.link_checks import require_unchanged
from distreg_dask.pipeline.predict.new_bags import NewBags
from distreg_dask.pipeline.predict.scorer import ScoredBatch, Scorer
from distreg_dask.pipeline.predict.subgroups import anchor, warn_of_other_points
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import ReadOptions, Schema, Source, gather
from distreg_dask.runtime.budget import bag_bytes, cache_room, grouping_room, spare_memory
from distreg_dask.runtime.cache import WorkerCache, cache_scope
from distreg_dask.runtime.executor import Executor
from distreg_storage import DamagedError


def support(run: Run, model: Model, catalog: Catalog) -> EmbeddingIndex:
    """Return the index of a model's embeddings, after computing again any that were lost."""
    index = EmbeddingIndex.of(run.store, model.space.folders)
    lost = positions(model.bag_keys[~index.holds(model.bag_keys)], catalog.bag_keys)
    if (lost < 0).any():
        raise RunError(
            f"Model {model.number} has lost the embeddings of "
            f"{counted(int((lost < 0).sum()), 'bag')} "
            "whose points are no longer here. Fit again, or use another model."
        )
    return embed_in_space(run, catalog, model.space, lost) if len(lost) else index


@dataclass(frozen=True, eq=False)
class Predictor:
    """Makes predictions with a model. `catalog` is that of its study, or empty for a model file.

    `executor_for` chooses the executor for a job, from its counts of bags and of numbers. Without
    it, the run's own executor is used.
    """

    run: Run
    model: Model
    catalog: Catalog
    executor_for: Callable[[int, int], Executor] | None = None

    def score_stored(self, catalog_rows: Array, by: str | None = None) -> Table:
        """Score the study's own bags at `catalog_rows`, and return the rows of `ScoredBatch`."""
        sized = self._with_executor_for(self.catalog.bags["size"][catalog_rows])
        require_unchanged(sized.run, self.catalog)
        return sized._score_stored(catalog_rows, by)

    def _score_stored(self, catalog_rows: Array, by: str | None) -> Table:
        catalog, encoder = self.catalog, self.model.space.encoder
        if len(incomplete := np.setdiff1d(catalog_rows, embeddable(catalog, encoder))):
            raise InputError(
                f"A covariate is missing for {counted(len(incomplete), 'bag')} "
                f"({listing(catalog.ids[incomplete])}). Add it with --targets."
            )
        columns = [*catalog.roles.features, *catalog.roles.extras]
        if by is not None and by not in columns:
            raise InputError(
                f"The study keeps no column {by!r} of the points. {suggestion(by, columns)} Or "
                "give the files that have it."
            )

        def from_points(scorer: Scorer) -> Table:
            selections = shards.select(catalog, catalog_rows, 2 * self.run.executor.slots)
            costs = [selection.points for selection in selections]
            return self._score_points(scorer, by, selections, costs)

        def from_embeddings(scorer: Scorer) -> Table:
            index = embed_in_space(self.run, catalog, self.model.space, catalog_rows)
            blocks = index.blocks(catalog.bag_keys[catalog_rows])
            rows = self.run.map("Predicting", scorer.score_block, blocks, map(len, blocks))
            bags = catalog.bags.take(catalog_rows)
            about = Table(id=bags["id"], n_points=bags["size"], effective=bags["effective"])
            return Table(self._concatenate(map(ScoredBatch, rows)) | about)

        def cannot_store_embeddings() -> bool:
            if not self.run.is_read_only:
                return False
            with suppress(DamagedError):
                index = EmbeddingIndex.of(self.run.store, self.model.space.folders)
                return not index.holds(catalog.bag_keys[catalog_rows]).all()
            return True

        # Only the points show which categories are new to the model.
        if by or encoder.points.levels or encoder.covariates.levels or cannot_store_embeddings():
            stored = shards.row_bytes(catalog.roles) * (2 if by else 1)
            rows = self._with_scorer(
                from_points, self._bag_bytes(catalog.bags["size"][catalog_rows], stored)
            )
        else:
            rows = self._with_scorer(from_embeddings, 0)
        rows = rows.take(
            np.argsort(positions(rows["id"], catalog.ids[catalog_rows]), kind="stable")
        )
        return (
            rows
            if by is None
            else anchor(rows, self.model.targets, [(catalog.ids, catalog.fields)])
        )

    def score_files(
        self, files: Sequence[Source], options: ReadOptions, by: str | None = None
    ) -> Table:
        """Score the bags in some files, and return the rows of `ScoredBatch`."""
        encoder = self.model.space.encoder
        covariates = (*encoder.covariates.numeric, *encoder.covariates.levels)
        schema = _schema_to_read(self.model, covariates, files)
        memory = grouping_room(self.run.executor)
        with gather(files, options, schema, keep=[by] if by else (), memory=memory) as intake:
            for note in intake.notes:
                self.run.warn(note)
            new_bags = NewBags.of(intake, schema, options, encoder.covariates)
            sized = self._with_executor_for(new_bags.sizes)
            rows = sized._score_new(new_bags, schema, covariates, by)
        if by is not None:
            warn_of_other_points(self.run, self.catalog, new_bags)
        known = [(self.catalog.ids, self.catalog.fields), (new_bags.ids, new_bags.fields)]
        return rows if by is None else anchor(rows, self.model.targets, known)

    def table(self, rows: Table, level: float | None = None, by: str | None = None) -> Table:
        """Turn scored rows into the columns that users see, with intervals at any `level`."""
        model = self.model
        predicted = model.outcomes.columns(rows["scores"], rows["effective"], level)
        unusual = model.outcomes.novelty.flag(rows["nearest"])
        about = Table(n_points=rows["n_points"], model=np.full(len(unusual), model.number))
        if by is None:
            names, about["unusual"] = Table({model.schema.bag: rows["id"]}), unusual
        else:
            names = Table({model.schema.bag: rows["id"], by: rows["group"]})
            for target, columns in target_columns(model.targets):
                if target.name in model.outcomes.ranges:
                    unusual = unusual | (predicted[target.name] != rows["scores"][:, columns.start])
            about |= {
                "effective_size": rows["effective"],
                "anchored": rows["anchored"],
                "extrapolation": unusual,
            }
        # If a user's column has the name of one of ours, ours gets an underscore.
        about = Table(
            {
                f"{name}_" if name in {*names, *predicted} else name: column
                for name, column in about.items()
            }
        )
        return Table(names | predicted | about)

    def check(self, level: float | None, by: str | None) -> None:
        """Refuse, before any work, intervals or subgroups that this model cannot give."""
        if by in (self.model.schema.bag, *(target.name for target in self.model.targets)):
            raise InputError(
                f"--by {by} names the bags or a target. Give a column that varies within bags."
            )
        if level is None:
            return
        if by is not None:
            raise InputError(
                "There are no intervals for subgroups, since no labelled subgroup exists to "
                "calibrate them on. Leave out --interval or --by."
            )
        if all(target.classes for target in self.model.targets):
            raise InputError("Classes have probabilities, not intervals. Leave out --interval.")
        self.model.outcomes.columns(self.model.intercept[None], np.ones(1), level)

    @contextmanager
    def scorer(self, task_bytes: int = 0) -> Iterator[Scorer]:
        """Yield the model in the form that is sent to workers, whose tasks take `task_bytes`."""
        run, model = self.run, self.model
        _warn_of_edited_code(run, model)
        blocks = support(run, model, self.catalog).blocks(model.bag_keys)
        with cache_scope(run.executor) as run_id:
            spare = spare_memory(run.executor, task_bytes)
            room = max(spare // 2, cache_room(run.executor, spare))
            cache = WorkerCache(run_id, "support", spare // 2, room)
            yield Scorer(
                run.store, replace(model, held_out={}, trained=model.trained[:0]), blocks, cache
            )

    def _with_executor_for(self, sizes: Array) -> Predictor:
        if self.executor_for is None:
            return self
        numbers = int(sizes.sum()) * len(self.model.space.encoder.points.names)
        executor = self.executor_for(len(sizes), numbers)
        return replace(self, run=replace(self.run, executor=executor))

    def _score_new(
        self, new_bags: NewBags, schema: Schema, covariates: Sequence[str], by: str | None
    ) -> Table:
        executor = self.run.executor
        cuts = new_bags.batches(schema, 2 * executor.slots)
        costs = [new_bags.sizes[cut].sum() for cut in cuts]

        def work(scorer: Scorer) -> Table:
            return self._score_points(scorer, by, new_bags.read(cuts, covariates), costs)

        # Points that are sent to a worker are there as a message, as a task and as an array.
        copies = (3 if executor.remote else 1) + bool(by)
        return self._with_scorer(
            work, self._bag_bytes(new_bags.sizes, copies * shards.row_bytes(schema))
        )

    def _bag_bytes(self, sizes: Array, stored: int) -> int:
        return bag_bytes(
            self.run.executor, sizes, stored, len(self.model.space.encoder.points.names)
        )

    def _with_scorer(self, work: Callable[[Scorer], Table], task_bytes: int) -> Table:
        def attempt() -> Table:
            with self.scorer(task_bytes) as scorer:
                return work(scorer)

        return self.run.stage("predict", partial(with_recovery, self.run, attempt))

    def _score_points(
        self,
        scorer: Scorer,
        by: str | None,
        batches: Iterable[BagArray | Selection],
        costs: list[int],
    ) -> Table:
        work = partial(catch_unconverged, partial(scorer.score_bags, by))
        return self._concatenate(
            raise_unconverged(self.run.map("Predicting", work, batches, costs))
        )

    def _concatenate(self, results: Iterable[ScoredBatch]) -> Table:
        nothing, width = np.empty(0), len(self.model.intercept)
        text, scores = nothing.astype(object), np.empty((0, width))
        tables, unseen = [], Counter[tuple[str, str]]()
        for result in results:
            tables.append(result.rows)
            unseen += result.unseen
        warn_of_unseen(self.run, unseen)
        if tables:
            return Table.stack(tables)
        return Table(
            id=text,
            group=text,
            scores=scores,
            whole=scores,
            nearest=nothing,
            n_points=nothing.astype(int),
            effective=nothing,
        )


def _warn_of_edited_code(run: Run, model: Model) -> None:
    """Warn of an edit that leaves the probe's values as they were. Any other is an error."""
    encoder = model.space.encoder
    for view in encoder.views.values():
        name = view.embedding.name
        edited = view.code is not None and is_edited(type(view.embedding), view.code)
        if edited and name not in encoder.changed_embeddings():
            run.warn(
                f"The code of the embedding {name!r} has been edited since this model was fitted. "
                "If it now gives other values for any bag, fit again."
            )


def _schema_to_read(model: Model, covariates: tuple[str, ...], files: Sequence[Source]) -> Schema:
    """Return the model's schema less the columns that it ignores, unless columns go by position."""
    schema, scaling = model.schema, model.space.encoder.points
    if schema.width or any(isinstance(source.content, BagArray) for source in files):
        return schema
    used = {*scaling.numeric, *scaling.levels, *covariates}
    unused = [name for name in (*schema.features, *schema.covariates) if name not in used]
    return replace(
        schema,
        numeric=scaling.numeric,
        categorical=tuple(scaling.levels),
        covariates=covariates,
        ignored=(*schema.ignored, *unused),
    )
