"""A whole explanation: of some input or of a study's own bags, batch by batch on the workers."""

from __future__ import annotations

import os
import uuid
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, compress
from typing import TYPE_CHECKING, Any

import numpy as np

from distreg_dask.artifacts import shards
from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.bags import BagArray
from distreg_dask.core.influence.populations import InfluenceSample
from distreg_dask.core.influence.probe import supplies_derivative
from distreg_dask.core.sinkhorn.failures import catch_unconverged, raise_unconverged
from distreg_dask.core.table import Table
from distreg_dask.errors import without_secrets
from distreg_dask.output import PathOrUrl
from distreg_dask.output.files import parquet_bytes, part_name, write_tables
from distreg_dask.output.folders import OutputFolder
from distreg_dask.pipeline.embed.bags import warn_of_unseen
from distreg_dask.pipeline.explain import cells
from distreg_dask.pipeline.explain.paths import sample_along_paths
from distreg_dask.pipeline.explain.populations import Population, average_prediction, outputs_of
from distreg_dask.pipeline.explain.rows import PointColumns, SortedInfluences
from distreg_dask.pipeline.explain.tasks import BatchExplainer
from distreg_dask.pipeline.explain.types import TypeSums
from distreg_dask.pipeline.predict.batches import PointBatch
from distreg_dask.pipeline.predict.columns import require_within_bags
from distreg_dask.pipeline.predict.new_bags import roles_to_predict
from distreg_dask.pipeline.predict.predictor import Predictor
from distreg_dask.pipeline.predict.request import PredictRequest
from distreg_dask.pipeline.predict.workload import (
    Workload,
    input_workload,
    sample_sizes,
    stored_workload,
)
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.readers import ReadOptions
from distreg_dask.readers.grouping.numbering import NumberedSource
from distreg_dask.readers.sources import is_anndata_object

if TYPE_CHECKING:
    import pandas as pd

# The most points, bytes and bags in the sample from which populations are found.
_SAMPLED_POINTS, _SAMPLED_BYTES, _SAMPLED_BAGS = 100_000, 64 << 20, 2000


@dataclass(frozen=True)
class ExplainResult:
    """The outcome of `Study.write_explanation`. Its fields are the keys of ``explain --json``.

    Attributes
    ----------
    output : str
        The file or folder that holds the table.
    model : int
        The number of the model that was explained.
    n_bags, n_rows : int
        The number of bags, and of the table's rows.
    populations : list of Population
        Those of each target, with the most important first. There are none with ``by``.
    types : list of dict
        With ``by``, the table's first ten rows.
    """

    output: str
    model: int
    n_bags: int
    n_rows: int
    populations: list[Population] = field(default_factory=list)
    types: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Explanation:
    """A request's `result`, its `table`, and any `sample` of the points.

    The table has no points unless they were to be kept. Its last `width` columns are influences.
    """

    result: ExplainResult
    table: Table
    width: int
    sample: InfluenceSample | None = None


def explain_request(
    files: Sequence[Any],
    by: str | Sequence[str] | None,
    output: PathOrUrl | None,
    keep_table: bool,
    **options: Any,
) -> PredictRequest:
    """List the files, and refuse arguments that conflict."""
    ReadOptions.of(**options)  # This refuses the keywords that only a prediction has.
    name = None if output is None else os.fspath(output)
    if name is None or not cells.is_h5ad(name):
        return PredictRequest.of(files, by=by, output=name, keep_table=keep_table, **options)
    request = replace(explain_request(files, by, None, keep_table, **options), output=name)
    cells.require_one_file(request.sources, request.by, name)
    request.refuse_to_overwrite(name)
    return request


def explain(
    predictor: Predictor,
    request: PredictRequest,
    sampled: bool = False,
    catalog_rows: Array | None = None,
) -> Explanation:
    """Explain a request's sources or else the study's own bags, or those at some `catalog_rows`.

    If it is to be `sampled`, and the request has no ``by``, the result has a sample of the points.
    """
    with (
        predictor.claim(None if cells.is_h5ad(request.output) else request.output) as folder,
        _planned(predictor, request, folder, catalog_rows) as (sized, workload, columns),
    ):
        for view in sized.model.space.encoder.views.values():
            if not supplies_derivative(view.embedding):
                sized.run.note(
                    f"The embedding {view.embedding.name!r} has no derivative, so each bag is "
                    "embedded twice for each of its points. Give it one if that is too slow."
                )
        each = max(8 * len(sized.model.space.encoder.points.names), workload.point_bytes)
        budget = min(_SAMPLED_POINTS, _SAMPLED_BYTES // each) if sampled and not request.by else 0
        limits = sample_sizes(columns.ids, workload.sizes, budget, _SAMPLED_BAGS)
        attempt = partial(_attempt, sized, request, workload, columns, limits, folder)
        return sized.run.stage("explain", partial(with_recovery, sized.run, attempt))


def explain_as_frame(predictor: Predictor, request: PredictRequest, obs: bool) -> pd.DataFrame:
    """Return the table, and if `obs` is set also add its influences to the request's AnnData."""
    import pandas as pd

    if obs:
        cells.require_one_object(request.sources, request.by)
    explanation = explain(predictor, request)
    frame = pd.DataFrame(table := explanation.table)
    content = request.sources[0].content if len(request.sources) == 1 else None
    given = content.obs if content is not None and is_anndata_object(content) else content
    if not request.by and isinstance(given, pd.DataFrame):
        frame.index = given.index[frame.iloc[:, 1]]
    if obs:
        cells.add_to_obs(content, table, [*table][-explanation.width :])
    return frame


@contextmanager
def _planned(
    predictor: Predictor,
    request: PredictRequest,
    folder: OutputFolder | None,
    catalog_rows: Array | None,
) -> Iterator[tuple[Predictor, Workload[PointBatch], PointColumns]]:
    """Yield the predictor with the executor that suits the bags, their tasks, and their names."""
    run, model, catalog, sources = (
        predictor.run,
        predictor.model,
        predictor.catalog,
        request.sources,
    )
    if not sources:
        rows = predictor.own_bags() if catalog_rows is None else catalog_rows
        require_within_bags(model, request.by)
        predictor.require_stored(rows, request)
        sized = predictor.for_stored(rows)
        workload = stored_workload(sized.run, catalog, rows)
        yield sized, workload, PointColumns(model, catalog.ids[rows], workload.sizes)
        return
    roles = roles_to_predict(run, model, request)
    # Bags in memory are in order, and so need no numbers, unless rows may be left out.
    drops_rows = (request.reading.missing or roles.missing) == "drop"
    is_whole = not (drops_rows or roles.where or roles.min_points)
    is_in_order = is_whole and len(sources) == 1 and isinstance(sources[0].content, BagArray)
    model = replace(model, schema=replace(roles, numbered=not (is_in_order or request.by)))
    require_within_bags(model, request.by)
    with input_workload(run, model, request, folder) as (bags, workload):
        numbered = bags.intake.numbered or [NumberedSource(sources[0], bags.sizes.sum(), False)]
        yield (
            predictor,
            workload,
            PointColumns(model, bags.ids, bags.sizes, numbered, request.reading),
        )


def _attempt(
    predictor: Predictor,
    request: PredictRequest,
    workload: Workload[PointBatch],
    columns: PointColumns,
    limits: Array,
    folder: OutputFolder | None,
) -> Explanation:
    run, model, width = predictor.run, predictor.model, len(outputs_of(predictor.model.targets))
    returns_rows = not request.by and (request.keep_table or request.output is not None)
    is_needed = [bool(request.by or returns_rows or limits[rows].any()) for rows in workload.cuts]
    cuts, offsets = [*compress(workload.cuts, is_needed)], offsets_of(workload.sizes)
    batches = zip(compress(workload.batches(), is_needed), (limits[c] for c in cuts), strict=True)
    sums, samples, unseen = TypeSums.empty(width), [], Counter[tuple[str, str]]()
    with SortedInfluences.temporary(width) as points:
        # A task holds its influences as they are summed, returned and sent.
        with predictor.scorer(workload.task_bytes(run, model, 24 * width)) as scorer:
            work = BatchExplainer(scorer, request.by, returns_rows, average_prediction(model))
            costs = compress(workload.costs, is_needed)
            parts = run.map("Explaining", partial(catch_unconverged, work), batches, costs)
            for rows, part in zip(cuts, raise_unconverged(parts), strict=True):
                unseen.update(part.unseen)
                sums += part.sums or TypeSums.empty(width)
                samples += [part.sample] if part.sample else []
                if part.values is not None:
                    bags = np.arange(rows.start, rows.stop).repeat(workload.sizes[rows])
                    in_order = np.arange(offsets[rows.start], offsets[rows.stop])
                    points.add(in_order if part.rows is None else part.rows, bags, part.values)
            sample = None
            if samples:
                drawn, predicted = zip(*samples, strict=True)
                sample = sample_along_paths(run, scorer, shards.joined(drawn), np.vstack(predicted))
        tables = [sums.table(model, request.by)] if request.by else columns.tables(points)
        table, n_rows = _deliver(tables, request, columns, folder)
    warn_of_unseen(run, unseen)
    result = ExplainResult(
        without_secrets(request.output or ""), model.number, len(workload.sizes), n_rows
    )
    if request.by:
        result = replace(result, types=_first_rows(table))
    return Explanation(result, table, width, sample)


def _deliver(
    tables: Iterable[Table],
    request: PredictRequest,
    columns: PointColumns,
    folder: OutputFolder | None,
) -> tuple[Table, int]:
    """Write any output, and return the rows that are to be kept and the number of all the rows."""
    tables, n_rows = iter(tables), 0
    kept = [first := next(tables)]

    def passing() -> Iterator[Table]:
        nonlocal n_rows
        for table in chain([first], tables):
            n_rows += table.height
            if request.keep_table and table is not first:
                kept.append(table)
            yield table

    if folder is not None:
        paths = []
        for number, table in enumerate(passing()):
            paths.append(part_name(number))
            folder.receive([folder.staging.put(paths[-1], [parquet_bytes(table)])])
        folder.publish(dict.fromkeys(paths, uuid.uuid4().hex))
    elif request.output is None:
        deque(passing(), maxlen=0)
    elif cells.is_h5ad(request.output):
        names = [*first][-len(outputs_of(columns.model.targets)) :]
        cells.write_h5ad(columns.sources[0], passing(), names, request.output)
    else:
        write_tables(passing(), request.output)
    return Table.stack(kept, copy=False), n_rows


def _first_rows(table: Table) -> list[dict[str, Any]]:
    """Return the first rows as JSON values, with None for NaN."""
    rows = zip(*(column[:10].tolist() for column in table.values()), strict=True)
    return [{n: v if v == v else None for n, v in zip(table, row, strict=True)} for row in rows]
