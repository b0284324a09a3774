"""Cutting bags into tasks that read their points, from a study's shards or from some input."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from distreg_dask.artifacts import shards
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.hashing import order_by_hash
from distreg_dask.output.folders import OutputFolder
from distreg_dask.pipeline.ingest.add_remove import read_sources
from distreg_dask.pipeline.ingest.staging import is_scattered, shuffled
from distreg_dask.pipeline.predict.batches import PointBatch, PredictionBatch, StoredBatch, cut
from distreg_dask.pipeline.predict.new_bags import NewBags, complete_bags
from distreg_dask.pipeline.predict.request import PredictRequest
from distreg_dask.pipeline.run import Result, Run
from distreg_dask.pipeline.scratch import scratch_store
from distreg_dask.readers import Schema, Source
from distreg_dask.readers.grouping.blocks import StoredParts
from distreg_dask.readers.grouping.digests import hash_texts
from distreg_dask.readers.grouping.tasks import Rereading
from distreg_dask.runtime.budget import bag_bytes
from distreg_storage import Store

TASKS_PER_SLOT = 4
# A sample takes this many points of each bag, unless that would leave it with too few bags.
_POINTS_PER_BAG, _FEWEST_BAGS = 500, 100

Batch_co = TypeVar("Batch_co", bound=PredictionBatch, covariant=True)


@dataclass(frozen=True, eq=False)
class Workload(Generic[Batch_co]):
    """Some bags, cut into tasks.

    Attributes
    ----------
    sizes, cuts : each bag's number of points, and the bags of each task
    batches : makes the tasks' batches, one at a time. It is called again after any recovery
    point_bytes : the memory that a task needs for each point, or 0 if it reads none
    """

    sizes: Array
    cuts: Sequence[slice]
    batches: Callable[[], Iterable[Batch_co]]
    point_bytes: int

    @property
    def costs(self) -> list[int]:
        """The number of points in each task."""
        return [self.sizes[rows].sum() for rows in self.cuts]

    def task_bytes(self, run: Run, model: Model, per_point: int = 0) -> int:
        """Estimate a task's memory, if it holds this many more bytes for each point."""
        width, stored = len(model.space.encoder.points.names), self.point_bytes + per_point
        return self.point_bytes and bag_bytes(run.executor, self.sizes, stored, width)


def stored_workload(
    run: Run, catalog: Catalog, catalog_rows: Array, copies: int = 1
) -> Workload[PointBatch]:
    """Cut a study's own bags into tasks, which hold some `copies` of their points."""
    sizes = catalog.bags["size"][catalog_rows]
    cuts = cut(sizes, catalog.roles, TASKS_PER_SLOT * run.executor.slots)

    def batches() -> Iterator[PointBatch]:
        return (StoredBatch(shards.select(catalog, catalog_rows[rows])) for rows in cuts)

    point_bytes = copies * shards.row_bytes(catalog.roles)
    return Workload(sizes, cuts, batches, point_bytes)


@contextmanager
def input_workload(
    run: Run, model: Model, request: PredictRequest, folder: OutputFolder | None
) -> Iterator[tuple[NewBags, Workload[PointBatch]]]:
    """Check a request's input by the roles of the `model`, and cut its bags into tasks.

    Tasks first say which bags lie where. Each bag is then read again where it lies, by the task
    that uses it. Until the block ends, the run has the executor that suits the input.
    """
    scaling, here = model.space.encoder.covariates, run.executor
    covariates = (*scaling.numeric, *scaling.levels)
    schema = _schema_to_read(model, covariates, request.sources)
    with ExitStack() as stack:
        reading = read_sources(
            run, request.sources, request.reading, schema, keep=request.by, staging=Rereading()
        )
        intake = complete_bags(run, stack.enter_context(reading))
        if run.executor.remote and not intake.take.is_shared:
            run.note("The workers cannot read all of the input, so this process predicts it.")
            run.executor = here
        bags = NewBags.of(intake, schema, request.reading, scaling)
        cuts = cut(bags.sizes, schema, TASKS_PER_SLOT * run.executor.slots, bags.places())
        parts = _regrouped(run, stack, folder, schema, intake.take, bags.readers(cuts))
        # A worker holds the points as they were scanned, as a batch, and in any subgroups.
        point_bytes = (1 + run.executor.remote + bool(request.by)) * shards.row_bytes(schema)
        batches = partial(bags.batches, parts, cuts, covariates)
        yield bags, Workload(bags.sizes, cuts, batches, point_bytes)


def sample_sizes(ids: Array, sizes: Array, budget: int, most_bags: int) -> Array:
    """Return how many points to draw from each bag, or 0, for a sample of about `budget` points."""
    enough = max(1, min(_POINTS_PER_BAG, budget // _FEWEST_BAGS))
    order = order_by_hash(hash_texts(ids)[:, 0], ids, 0)[:most_bags]
    wanted = sizes[order].clip(max=max(enough, budget // max(1, len(order))))
    limits = np.zeros(len(ids), np.int64)
    limits[order] = wanted * (np.cumsum(wanted) - wanted < budget)
    return limits


def map_sample(
    run: Run,
    work: Callable[[BagArray, Array], Result],
    workload: Workload[PointBatch],
    limits: Array,
) -> list[Result]:
    """Call `work` with the bags of each task that `sample_sizes` chose, and with their `limits`."""
    tasks = [
        (batch, limits[rows])
        for batch, rows in zip(workload.batches(), workload.cuts, strict=True)
        if limits[rows].any()
    ]
    costs = [task[1].sum() for task in tasks]
    return list(run.map("Sampling", partial(_of_chosen, run.store, work), tasks, costs))


def _of_chosen(
    store: Store, work: Callable[[BagArray, Array], Result], task: tuple[PointBatch, Array]
) -> Result:
    batch, limits = task
    return work(batch.read(store)[limits > 0], limits[limits > 0])


def _regrouped(
    run: Run,
    stack: ExitStack,
    folder: OutputFolder | None,
    schema: Schema,
    parts: StoredParts,
    readers: Array,
) -> StoredParts:
    """Return where the parts lie, after a shuffle if their `readers` would read too much."""
    if not run.executor.remote or not is_scattered(parts, readers):
        return parts
    if (store := stack.enter_context(scratch_store(run, folder))) is None:
        run.warn(
            "The bags' rows are scattered, and the workers share no folder to regroup them in, "
            "so each reads most of the input. Give an output folder that they can write."
        )
        return parts
    return stack.enter_context(shuffled(run, store, schema, parts, readers))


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
