"""Predictions for new files or for a study's own bags, batch by batch on the workers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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
from distreg_dask.core.labels import spans
from distreg_dask.core.sinkhorn.failures import catch_unconverged, raise_unconverged
from distreg_dask.core.table import Table, positions
from distreg_dask.errors import InputError, RunError, counted, listing, suggestion
from distreg_dask.pipeline.embed.bags import embed_in_space, embeddable, warn_of_unseen
from distreg_dask.pipeline.predict.new_bags import NewBags
from distreg_dask.pipeline.predict.scorer import Scored, Scorer
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import ReadOptions, Schema, Source, gather
from distreg_dask.runtime.budget import bag_bytes, cache_room, spare_memory
from distreg_dask.runtime.cache import WorkerCache, cache_scope
from distreg_dask.runtime.executor import Executor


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
    """A model at work. `catalog` is that of its study, or empty if it came from a file.

    `executor_for` chooses where to predict new files, from their count of bags and of numbers.
    """

    run: Run
    model: Model
    catalog: Catalog
    executor_for: Callable[[int, int], Executor] | None = None

    def own(self, catalog_rows: Array, by: str | None = None) -> Table:
        """The rows of `Scored` for the study's bags at `catalog_rows`."""
        catalog, encoder = self.catalog, self.model.space.encoder
        if len(lacking := np.setdiff1d(catalog_rows, embeddable(catalog, encoder))):
            raise InputError(
                f"A covariate is missing for {counted(len(lacking), 'bag')} "
                f"({listing(catalog.ids[lacking])}). Add it with --targets."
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
            return self._from_points(scorer, by, selections, costs)

        def from_embeddings(scorer: Scorer) -> Table:
            index = embed_in_space(self.run, catalog, self.model.space, catalog_rows)
            blocks = index.blocks(catalog.bag_keys[catalog_rows])
            rows = self.run.map("Predicting", scorer.block, blocks, map(len, blocks))
            bags = catalog.bags.take(catalog_rows)
            about = Table(id=bags["id"], n_points=bags["size"], effective=bags["effective"])
            return Table(self._collected(map(Scored, rows)) | about)

        # Only the points show which categories are new to the model.
        if by or encoder.points.levels or encoder.covariates.levels:
            stored = shards.row_bytes(catalog.roles) * (2 if by else 1)
            rows = self._scoring(
                from_points, self._bag_bytes(catalog.bags["size"][catalog_rows], stored)
            )
        else:
            rows = self._scoring(from_embeddings, 0)
        rows = rows.take(
            np.argsort(positions(rows["id"], catalog.ids[catalog_rows]), kind="stable")
        )
        return rows if by is None else self._anchored(rows, [(catalog.ids, catalog.fields)])

    def new(self, files: Sequence[Source], options: ReadOptions, by: str | None = None) -> Table:
        """The rows of `Scored` for the bags in some files."""
        encoder = self.model.space.encoder
        covariates = (*encoder.covariates.numeric, *encoder.covariates.levels)
        schema = _needed(self.model, covariates, files)
        with gather(files, options, schema, keep=[by] if by else ()) as intake:
            for note in intake.notes:
                self.run.warn(note)
            incoming = NewBags.of(intake, schema, options, encoder.covariates)
            rows = self._sized_for(incoming)._incoming(incoming, schema, covariates, by)
        if by is not None:
            self._warn_of_other_points(incoming)
        known = [(self.catalog.ids, self.catalog.fields), (incoming.ids, incoming.fields)]
        return rows if by is None else self._anchored(rows, known)

    def table(self, rows: Table, level: float | None = None, by: str | None = None) -> Table:
        """Scored rows as the columns that users see."""
        model = self.model
        predicted = model.outcomes.columns(rows["scores"], rows["effective"], level)
        unusual = model.outcomes.novelty.flag(rows["nearest"])
        about = Table(n_points=rows["n_points"], model=np.full(len(unusual), model.number))
        if by is None:
            names, about["unusual"] = Table({model.schema.bag: rows["id"]}), unusual
        else:
            names = Table({model.schema.bag: rows["id"], by: rows["group"]})
            for target, columns in spans(model.targets):
                if target.name in model.outcomes.ranges:
                    unusual = unusual | (predicted[target.name] != rows["scores"][:, columns.start])
            about |= {
                "effective_size": rows["effective"],
                "anchored": rows["anchored"],
                "extrapolation": unusual,
            }
        # A user's own column keeps its name, should it be one of ours.
        about = Table(
            {
                f"{name}_" if name in {*names, *predicted} else name: column
                for name, column in about.items()
            }
        )
        return Table(names | predicted | about)

    def check(self, level: float | None, by: str | None) -> None:
        """Refuse what cannot be given, before any work."""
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
        """The model, ready to be sent to workers whose tasks take `task_bytes` besides."""
        run, model = self.run, self.model
        _warn_of_edited_code(run, model)
        blocks = support(run, model, self.catalog).blocks(model.bag_keys)
        with cache_scope(run.executor) as stage:
            spare = spare_memory(run.executor, task_bytes)
            room = max(spare // 2, cache_room(run.executor, spare))
            kept = WorkerCache(stage, "support", spare // 2, room)
            yield Scorer(
                run.store, replace(model, held_out={}, trained=model.trained[:0]), blocks, kept
            )

    def _sized_for(self, incoming: NewBags) -> Predictor:
        if self.executor_for is None:
            return self
        numbers = int(incoming.sizes.sum()) * len(self.model.space.encoder.points.names)
        executor = self.executor_for(len(incoming.ids), numbers)
        return replace(self, run=replace(self.run, executor=executor))

    def _incoming(
        self, incoming: NewBags, schema: Schema, covariates: Sequence[str], by: str | None
    ) -> Table:
        executor = self.run.executor
        cuts = incoming.cuts(schema, 2 * executor.slots)
        costs = [incoming.sizes[cut].sum() for cut in cuts]

        def work(scorer: Scorer) -> Table:
            return self._from_points(scorer, by, incoming.read(cuts, covariates), costs)

        # Points that are sent to a worker are there as a message, as a task and as an array.
        copies = (3 if executor.remote else 1) + bool(by)
        return self._scoring(
            work, self._bag_bytes(incoming.sizes, copies * shards.row_bytes(schema))
        )

    def _bag_bytes(self, sizes: Array, stored: int) -> int:
        return bag_bytes(
            self.run.executor, sizes, stored, len(self.model.space.encoder.points.names)
        )

    def _scoring(self, work: Callable[[Scorer], Table], task_bytes: int) -> Table:
        def attempt() -> Table:
            with self.scorer(task_bytes) as scorer:
                return work(scorer)

        return self.run.stage("predict", partial(with_recovery, self.run, attempt))

    def _from_points(
        self,
        scorer: Scorer,
        by: str | None,
        batches: Iterable[BagArray | Selection],
        costs: list[int],
    ) -> Table:
        work = partial(catch_unconverged, partial(scorer.bags, by))
        return self._collected(raise_unconverged(self.run.map("Predicting", work, batches, costs)))

    def _collected(self, results: Iterable[Scored]) -> Table:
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

    def _warn_of_other_points(self, incoming: NewBags) -> None:
        catalog_rows = positions(incoming.ids, self.catalog.ids)
        rows = np.flatnonzero(catalog_rows >= 0)
        rows = rows[self.catalog.labelled[catalog_rows[rows]]]
        other = incoming.ids[
            rows[~np.isclose(incoming.masses[rows], self.catalog.masses[catalog_rows[rows]])]
        ]
        if len(other):
            self.run.warn(
                f"The subgroups of {listing(other)} are anchored to the study's labels, but the "
                "study has other points under those ids. If these are other bags, rename them."
            )

    def _anchored(self, rows: Table, known: Sequence[tuple[Array, Mapping[str, Array]]]) -> Table:
        """Move each subgroup by its bag's own error, where the bag's label is known."""
        scores, anchored = rows["scores"].copy(), np.zeros(len(rows["id"]), bool)
        for ids, fields in known:
            catalog_rows = positions(rows["id"], ids)
            for target, columns in spans(self.model.targets):
                if target.name in fields and not target.classes:
                    labels = np.append(fields[target.name], np.nan)[catalog_rows]
                    given, column = ~np.isnan(labels), columns.start
                    scores[given, column] = (labels + (rows["scores"] - rows["whole"])[:, column])[
                        given
                    ]
                    anchored |= given
        return Table(rows, scores=scores, anchored=anchored)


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


def _needed(model: Model, covariates: tuple[str, ...], files: Sequence[Source]) -> Schema:
    """The model's schema less the columns that it ignores, unless columns go by position."""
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
