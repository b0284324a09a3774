"""Predictions for new files or for a study's own bags, batch by batch on the workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from distreg_dask.artifacts import catalogs, shards
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.embeddings import EmbeddingIndex
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings.code_check import is_edited
from distreg_dask.core.sinkhorn.failures import catch_unconverged, raise_unconverged
from distreg_dask.core.table import Table, is_among, positions, slices
from distreg_dask.errors import InputError, RunError, counted, listing, suggestion
from distreg_dask.output import output_kind
from distreg_dask.output.folders import OutputFolder
from distreg_dask.pipeline.embed.bags import embed_in_space, embeddable
from distreg_dask.pipeline.ingest.add_remove import read_sources
from distreg_dask.pipeline.ingest.links.checks import require_unchanged
from distreg_dask.pipeline.ingest.staging import is_scattered, shuffled
from distreg_dask.pipeline.outputs import claim_output, refuse_added_file
from distreg_dask.pipeline.predict.batches import (
    BATCH_BAGS,
    BatchPredictor,
    EmbeddedBatch,
    PredictionBatch,
    StoredBatch,
    cut,
)
from distreg_dask.pipeline.predict.columns import PredictionColumns
from distreg_dask.pipeline.predict.groups import by_group, groups_of
from distreg_dask.pipeline.predict.new_bags import NewBags, complete_bags, roles_to_predict
from distreg_dask.pipeline.predict.request import PredictRequest
from distreg_dask.pipeline.predict.results import Predictions, collect
from distreg_dask.pipeline.predict.scorer import Scorer, bags_at_once
from distreg_dask.pipeline.predict.scratch import scratch_store
from distreg_dask.pipeline.predict.subgroups import known_labels, warn_of_other_points
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import Schema, Source
from distreg_dask.readers.grouping.blocks import StoredParts
from distreg_dask.readers.grouping.tasks import Rereading
from distreg_dask.runtime.budget import bag_bytes, cache_room, spare_memory
from distreg_dask.runtime.cache import WorkerCache, cache_scope
from distreg_dask.runtime.executor import Executor
from distreg_storage import DamagedError

_TASKS_PER_SLOT = 4


def support(run: Run, model: Model, catalog: Catalog) -> EmbeddingIndex:
    """Return the index of a model's embeddings, after computing again any that were lost."""
    index = EmbeddingIndex.of(run.store, model.space.folders)
    if not index.holds(model.bag_keys).all():
        run.store.forget_listings()  # Another process may have made the model since.
        index = EmbeddingIndex.of(run.store, model.space.folders)
    if (held := index.holds(model.bag_keys)).all():
        return index
    catalog = catalog if len(catalog) else catalogs.load(run.store)
    lost = positions(model.bag_keys[~held], catalog.bag_keys)
    if (lost < 0).any():
        raise RunError(
            f"Model {model.number} has lost the embeddings of "
            f"{counted(int((lost < 0).sum()), 'bag')} "
            "whose points are no longer here. Fit again, or use another model."
        )
    return embed_in_space(run, catalog, model.space, lost)


@dataclass(frozen=True, eq=False)
class _Workload:
    """Some bags to predict, cut into tasks.

    Attributes
    ----------
    sizes, cuts : each bag's number of points, and the bags of each task
    batches : makes the tasks' batches, one at a time. It is called again after any recovery
    known : the bags' labels if they are split into subgroups, or else any of their ``group`` and
        whether they are ``in_training``
    point_bytes : the memory that a task needs for each point, or 0 if it reads none
    """

    sizes: Array
    cuts: Sequence[slice]
    batches: Callable[[], Iterable[PredictionBatch]]
    known: Table
    point_bytes: int


@dataclass(frozen=True, eq=False)
class Predictor:
    """Makes predictions with a model. `catalog` is that of its study, or empty if none is needed.

    `executor_for` chooses the executor for the study's own bags, from their counts of bags and of
    numbers. Without it, the run's own executor is used.
    """

    run: Run
    model: Model
    catalog: Catalog
    executor_for: Callable[[int, int], Executor] | None = None

    def of_stored(self, catalog_rows: Array, request: PredictRequest) -> Predictions:
        """Predict the study's own bags at increasing `catalog_rows`."""
        columns = PredictionColumns.of(self.model, request.interval, request.by)
        self._require_stored(catalog_rows, request.by)
        known = Table()
        if request.by is None and not request.unlabelled:
            columns = replace(columns, marks_training=True)
            known["in_training"] = self._in_training(catalog_rows)
        if request.per_group:
            columns, catalog = columns.of_groups(self.catalog.roles.group), self.catalog
            known["group"] = groups_of(catalog.fields, columns.bag, catalog.ids, catalog_rows)
        if request.output is not None:
            refuse_added_file(self.catalog, request.output)
        sizes = self.catalog.bags["size"][catalog_rows]
        with self._claim(request) as folder:
            sized = self
            if self.executor_for is not None:
                numbers = int(sizes.sum()) * len(self.model.space.encoder.points.names)
                executor = self.executor_for(len(sizes), numbers)
                sized = replace(self, run=replace(self.run, executor=executor))
            require_unchanged(sized.run, self.catalog)
            workload = sized._stored_workload(catalog_rows, sizes, request.by)
            workload = replace(workload, known=Table(workload.known | known))
            return sized._predict(workload, request, columns, folder)

    def of_files(self, request: PredictRequest) -> Predictions:
        """Predict the bags in a request's sources.

        Tasks first check the input and say which bags lie where. Each bag is then read again where
        it lies, by the task that embeds and scores it.
        """
        run, model, by = self.run, self.model, request.by
        model = replace(model, schema=roles_to_predict(run, model.schema, request))
        columns = PredictionColumns.of(model, request.interval, by)
        columns = columns.of_groups(model.schema.group) if request.per_group else columns
        scaling = model.space.encoder.covariates
        covariates = (*scaling.numeric, *scaling.levels)
        schema, keep = _schema_to_read(model, covariates, request.sources), [by] if by else []
        here = run.executor
        with ExitStack() as stack:
            folder = stack.enter_context(self._claim(request))
            intake = stack.enter_context(
                read_sources(
                    run, request.sources, request.reading, schema, keep=keep, staging=Rereading()
                )
            )
            intake = complete_bags(run, intake)
            if run.executor.remote and not intake.take.is_shared:
                run.note("The workers cannot read all of the input, so this process predicts it.")
                run.executor = here
            bags, labels = NewBags.of(intake, schema, request.reading, scaling), Table()
            if by is not None:
                warn_of_other_points(run, self.catalog, bags.ids, bags.masses)
                known = [(self.catalog.ids, self.catalog.fields), (bags.ids, bags.fields)]
                labels = known_labels(bags.ids, model.targets, known)
            elif request.per_group:
                labels["group"] = groups_of(bags.fields, columns.bag, bags.ids, slice(None))
            cuts = cut(bags.sizes, schema, _TASKS_PER_SLOT * run.executor.slots, bags.places())
            parts = self._regrouped(stack, folder, schema, intake.take, bags.readers(cuts))
            # A worker holds the points as they were scanned, as a batch, and in any subgroups.
            point_bytes = (1 + run.executor.remote + bool(by)) * shards.row_bytes(schema)
            batches = partial(bags.batches, parts, cuts, covariates)
            workload = _Workload(bags.sizes, cuts, batches, labels, point_bytes)
            return self._predict(workload, request, columns, folder)

    @contextmanager
    def scorer(self, task_bytes: int = 0) -> Iterator[Scorer]:
        """Yield the model in the form that is sent to workers, whose tasks take `task_bytes`."""
        run, model = self.run, self.model
        _warn_of_edited_code(run, model)
        index = support(run, model, self.catalog)
        with cache_scope(run.executor) as run_id:
            spare = spare_memory(run.executor, task_bytes)
            room = max(spare // 2, cache_room(run.executor, spare))
            cache = WorkerCache(run_id, "support", spare // 2, room)
            yield Scorer.of(run.store, model, index, cache)

    @contextmanager
    def _claim(self, request: PredictRequest) -> Iterator[OutputFolder | None]:
        """Yield the request's output folder, if it has one, ready for the workers."""
        if request.output is None or output_kind(request.output) == "file":
            yield None
        else:
            with claim_output(self.run, request.output) as folder:
                folder.begin()
                yield folder

    def _predict(
        self,
        workload: _Workload,
        request: PredictRequest,
        columns: PredictionColumns,
        folder: OutputFolder | None,
    ) -> Predictions:
        run, width = self.run, len(self.model.space.encoder.points.names)
        task_bytes = workload.point_bytes and bag_bytes(
            run.executor, workload.sizes, workload.point_bytes, width
        )
        return_table = request.keep_table or (request.output is not None and folder is None)
        staging = folder.staging if folder else None

        def attempt() -> Predictions:
            with self.scorer(task_bytes) as scorer:
                work = BatchPredictor(scorer, columns, staging, return_table)
                tasks = (
                    (number, batch, workload.known.take(workload.cuts[number]))
                    for number, batch in enumerate(workload.batches())
                )
                costs = [workload.sizes[rows].sum() for rows in workload.cuts]
                if columns.per_group and costs:
                    score = partial(catch_unconverged, work.score)
                    scored = list(raise_unconverged(run.map("Predicting", score, tasks, costs)))
                    return collect(run, request, columns, folder, [work.part(0, by_group(scored))])
                parts = run.map("Predicting", partial(catch_unconverged, work), tasks, costs)
                return collect(run, request, columns, folder, raise_unconverged(parts))

        return run.stage("predict", partial(with_recovery, run, attempt))

    def _in_training(self, catalog_rows: Array) -> Array:
        """Return the mask of the bags that the model was fitted on, and say what that means."""
        trained = is_among(self.catalog.bag_keys[catalog_rows], self.model.trained)
        if trained.any():
            self.run.note(
                f"The model was fitted on {trained.sum():,} of these bags, which `in_training` "
                "marks. Their predictions flatter it: `distreg evaluate -o FILE` gives honest ones."
            )
        return trained

    def _require_stored(self, catalog_rows: Array, by: str | None) -> None:
        catalog, ready = self.catalog, np.zeros(len(self.catalog), bool)
        ready[embeddable(catalog, self.model.space.encoder)] = True
        if len(incomplete := catalog_rows[~ready[catalog_rows]]):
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

    def _stored_workload(self, catalog_rows: Array, sizes: Array, by: str | None) -> _Workload:
        run, catalog, encoder = self.run, self.catalog, self.model.space.encoder
        tasks, at_once = _TASKS_PER_SLOT * run.executor.slots, bags_at_once(self.model)

        def from_points() -> Iterator[PredictionBatch]:
            return (StoredBatch(shards.select(catalog, catalog_rows[rows])) for rows in cuts)

        def from_embeddings() -> Iterator[PredictionBatch]:
            index = embed_in_space(run, catalog, self.model.space, catalog_rows)
            names = {"id": "id", "n_points": "size", "effective": "effective"}
            return (
                EmbeddedBatch(
                    index.blocks(catalog.bag_keys[rows], at_once),
                    Table({name: catalog.bags[stored][rows] for name, stored in names.items()}),
                )
                for rows in map(catalog_rows.__getitem__, cuts)
            )

        # Only the points show which categories are new to the model.
        has_categories = encoder.points.levels or encoder.covariates.levels
        if not (by or has_categories or self._cannot_store_embeddings(catalog_rows)):
            step = int(np.clip(-(-len(sizes) // tasks), at_once, BATCH_BAGS))
            cuts = list(slices(len(sizes), step))
            return _Workload(sizes, cuts, from_embeddings, Table(), 0)
        cuts = cut(sizes, catalog.roles, tasks)
        numeric = [target.name for target in self.model.targets if by and not target.classes]
        labels = Table({name: catalog.fields[name][catalog_rows] for name in numeric})
        point_bytes = shards.row_bytes(catalog.roles) * (2 if by else 1)
        return _Workload(sizes, cuts, from_points, labels, point_bytes)

    def _cannot_store_embeddings(self, catalog_rows: Array) -> bool:
        if not self.run.is_read_only:
            return False
        with suppress(DamagedError):
            index = EmbeddingIndex.of(self.run.store, self.model.space.folders)
            return not index.holds(self.catalog.bag_keys[catalog_rows]).all()
        return True

    def _regrouped(
        self,
        stack: ExitStack,
        folder: OutputFolder | None,
        schema: Schema,
        parts: StoredParts,
        readers: Array,
    ) -> StoredParts:
        """Return where the parts lie, after a shuffle if their `readers` would read too much."""
        if not self.run.executor.remote or not is_scattered(parts, readers):
            return parts
        if (store := stack.enter_context(scratch_store(self.run, folder))) is None:
            self.run.warn(
                "The bags' rows are scattered, and the workers share no folder to regroup them in, "
                "so each reads most of the input. Give an output folder that they can write."
            )
            return parts
        return stack.enter_context(shuffled(self.run, store, schema, parts, readers))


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
