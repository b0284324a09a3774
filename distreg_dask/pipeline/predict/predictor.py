"""Predictions for new files or for a study's own bags, batch by batch on the workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from distreg_dask.artifacts import catalogs
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.embeddings import EmbeddingIndex
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.embeddings.code_check import is_edited
from distreg_dask.core.sinkhorn.failures import catch_unconverged, raise_unconverged
from distreg_dask.core.table import Table, is_among, positions, slices
from distreg_dask.errors import InputError, RunError, counted, listing, suggestion
from distreg_dask.output import output_kind
from distreg_dask.output.folders import OutputFolder
from distreg_dask.pipeline.embed.bags import embed_in_space, embeddable
from distreg_dask.pipeline.ingest.links.checks import require_unchanged
from distreg_dask.pipeline.outputs import claim_output, refuse_added_file
from distreg_dask.pipeline.predict.additive import fit_additive
from distreg_dask.pipeline.predict.batches import (
    BATCH_BAGS,
    BatchPredictor,
    EmbeddedBatch,
    PointBatch,
    PredictionBatch,
)
from distreg_dask.pipeline.predict.columns import PredictionColumns
from distreg_dask.pipeline.predict.groups import by_group, groups_of
from distreg_dask.pipeline.predict.new_bags import roles_to_predict
from distreg_dask.pipeline.predict.request import PredictRequest
from distreg_dask.pipeline.predict.results import Predictions, collect
from distreg_dask.pipeline.predict.scorer import Scorer, bags_at_once
from distreg_dask.pipeline.predict.subgroups import (
    SubgroupScorer,
    known_labels,
    warn_of_other_points,
)
from distreg_dask.pipeline.predict.workload import (
    TASKS_PER_SLOT,
    Workload,
    input_workload,
    stored_workload,
)
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.budget import cache_room, spare_memory
from distreg_dask.runtime.cache import WorkerCache, cache_scope
from distreg_dask.runtime.executor import Executor
from distreg_storage import DamagedError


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
        columns = PredictionColumns.of(self.model, request)
        catalog, known = self.catalog, Table()
        self.require_stored(catalog_rows, request)
        if request.by:
            numeric = [target.name for target in self.model.targets if not target.classes]
            known |= {name: catalog.fields[name][catalog_rows] for name in numeric}
        elif not request.unlabelled:
            columns = replace(columns, marks_training=True)
            known["in_training"] = self._in_training(catalog_rows)
        if request.per_group:
            columns = columns.of_groups(catalog.roles.group)
            known["group"] = groups_of(catalog.fields, columns.bag, catalog.ids, catalog_rows)
        with self.claim(request.output) as folder:
            sized = self.for_stored(catalog_rows)
            if not request.by:
                workload = sized._stored_workload(catalog_rows)
                return sized._predict(workload, known, None, request, columns, folder)
            points = stored_workload(sized.run, catalog, catalog_rows, copies=2)
            subgroups = sized._subgroup_scorer(request, points, catalog.ids[catalog_rows], known)
            return sized._predict(points, known, subgroups, request, columns, folder)

    def of_files(self, request: PredictRequest) -> Predictions:
        """Predict the bags in a request's sources."""
        run, catalog, known, subgroups = self.run, self.catalog, Table(), None
        model = replace(self.model, schema=roles_to_predict(run, self.model, request))
        columns = PredictionColumns.of(model, request)
        columns = columns.of_groups(model.schema.group) if request.per_group else columns
        with (
            self.claim(request.output) as folder,
            input_workload(run, model, request, folder) as (bags, workload),
        ):
            if request.by:
                warn_of_other_points(run, catalog, bags.ids, bags.masses)
                fields = [(catalog.ids, catalog.fields), (bags.ids, bags.fields)]
                known = known_labels(bags.ids, model.targets, fields)
                subgroups = self._subgroup_scorer(request, workload, bags.ids, known)
            elif request.per_group:
                known["group"] = groups_of(bags.fields, columns.bag, bags.ids, slice(None))
            return self._predict(workload, known, subgroups, request, columns, folder)

    def for_stored(self, catalog_rows: Array) -> Predictor:
        """Check that the study's points are unchanged, and choose the executor for some bags."""
        sized, sizes = self, self.catalog.bags["size"][catalog_rows]
        if self.executor_for is not None:
            numbers = int(sizes.sum()) * len(self.model.space.encoder.points.names)
            executor = self.executor_for(len(sizes), numbers)
            sized = replace(self, run=replace(self.run, executor=executor))
        require_unchanged(sized.run, self.catalog)
        return sized

    def own_bags(self, unlabelled: bool = False) -> Array:
        """Return the catalog rows of the bags that are in use, or of those that have no label."""
        catalog = self.catalog
        wanted = ~(catalog.labelled & unlabelled)
        if len(waiting := catalog.ids[wanted & catalog.waiting]):
            self.run.note(
                f"Left out {counted(len(waiting), 'bag')} that the study does not use as yet, for "
                f"an open window or too few points: {listing(waiting)}."
            )
        return np.flatnonzero(wanted & ~catalog.waiting)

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
    def claim(self, output: str | None) -> Iterator[OutputFolder | None]:
        """Yield the folder that an `output` names, if it is one, ready for the workers."""
        if output is None or output_kind(output) == "file":
            yield None
        else:
            with claim_output(self.run, output) as folder:
                folder.begin()
                yield folder

    def require_stored(self, catalog_rows: Array, request: PredictRequest) -> None:
        """Refuse a request for the study's own bags that needs what the study does not hold."""
        catalog, ready = self.catalog, np.zeros(len(self.catalog), bool)
        ready[embeddable(catalog, self.model.space.encoder)] = True
        if len(incomplete := catalog_rows[~ready[catalog_rows]]):
            raise InputError(
                f"A covariate is missing for {counted(len(incomplete), 'bag')} "
                f"({listing(catalog.ids[incomplete])}). Add it with --targets."
            )
        columns = [*catalog.roles.features, *catalog.roles.extras]
        if absent := [name for name in request.by if name not in columns]:
            raise InputError(
                f"The study keeps no column {absent[0]!r} of the points. "
                f"{suggestion(absent[0], columns)} Or give the files that have it."
            )
        if request.output is not None:
            refuse_added_file(catalog, request.output)

    def _predict(
        self,
        workload: Workload[PredictionBatch],
        known: Table,
        subgroups: SubgroupScorer | None,
        request: PredictRequest,
        columns: PredictionColumns,
        folder: OutputFolder | None,
    ) -> Predictions:
        """Run the tasks. `known` has what `BatchPredictor.score` is to know of each bag."""
        run, costs = self.run, workload.costs
        return_table = request.keep_table or (request.output is not None and folder is None)
        staging = folder.staging if folder else None

        def attempt() -> Predictions:
            with self.scorer(workload.task_bytes(run, self.model)) as scorer:
                work = BatchPredictor(scorer, subgroups, columns, staging, return_table)
                tasks = (
                    (number, batch, known.take(workload.cuts[number]))
                    for number, batch in enumerate(workload.batches())
                )
                if columns.per_group and costs:
                    score = partial(catch_unconverged, work.score)
                    scored = list(raise_unconverged(run.map("Predicting", score, tasks, costs)))
                    return collect(run, request, columns, folder, [work.part(0, by_group(scored))])
                parts = run.map("Predicting", partial(catch_unconverged, work), tasks, costs)
                return collect(run, request, columns, folder, raise_unconverged(parts))

        return run.stage("predict", partial(with_recovery, run, attempt))

    def _subgroup_scorer(
        self, request: PredictRequest, workload: Workload[PointBatch], ids: Array, labels: Table
    ) -> SubgroupScorer:
        if not (request.additive and len(ids)):
            return SubgroupScorer(request.by, {})
        fitted = fit_additive(self.run, self.model, self.catalog, workload, ids, labels)
        return SubgroupScorer(request.by, fitted)

    def _in_training(self, catalog_rows: Array) -> Array:
        """Return the mask of the bags that the model was fitted on, and say what that means."""
        trained = is_among(self.catalog.bag_keys[catalog_rows], self.model.trained)
        if trained.any():
            self.run.note(
                f"The model was fitted on {trained.sum():,} of these bags, which `in_training` "
                "marks. Their predictions flatter it: `distreg evaluate -o FILE` gives honest ones."
            )
        return trained

    def _stored_workload(self, catalog_rows: Array) -> Workload[PredictionBatch]:
        run, catalog, encoder = self.run, self.catalog, self.model.space.encoder
        # Only the points show which categories are new to the model.
        has_categories = encoder.points.levels or encoder.covariates.levels
        if has_categories or self._cannot_store_embeddings(catalog_rows):
            return stored_workload(run, catalog, catalog_rows)
        tasks, at_once = TASKS_PER_SLOT * run.executor.slots, bags_at_once(self.model)
        step = int(np.clip(-(-len(catalog_rows) // tasks), at_once, BATCH_BAGS))
        cuts = list(slices(len(catalog_rows), step))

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

        return Workload(catalog.bags["size"][catalog_rows], cuts, from_embeddings, 0)

    def _cannot_store_embeddings(self, catalog_rows: Array) -> bool:
        if not self.run.is_read_only:
            return False
        with suppress(DamagedError):
            index = EmbeddingIndex.of(self.run.store, self.model.space.folders)
            return not index.holds(self.catalog.bag_keys[catalog_rows]).all()
        return True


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
