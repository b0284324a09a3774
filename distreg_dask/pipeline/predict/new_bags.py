"""Bags that are read in order to be predicted, and never enter the study."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.bags import BagArray
from distreg_dask.core.labels import is_given
from distreg_dask.core.scaling import Scaling
from distreg_dask.core.table import Table, blank, positions
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.pipeline.embed.bags import has_covariates
from distreg_dask.pipeline.ingest import fields
from distreg_dask.pipeline.predict.batches import InputBatch
from distreg_dask.pipeline.predict.request import PredictRequest
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import Intake, ReadOptions, Schema, read_targets
from distreg_dask.readers.grouping.blocks import StoredParts


@dataclass(frozen=True, eq=False)
class NewBags:
    """The bags of an intake, each made of all the parts that share its id.

    Attributes
    ----------
    parts : the parts in order of bag; bag i has ``parts[bounds[i]:bounds[i + 1]]``
    fields : the labels and covariates that came with them
    """

    intake: Intake
    ids: Array
    sizes: Array
    masses: Array
    parts: Array
    bounds: Array
    fields: Table

    @classmethod
    def of(
        cls, intake: Intake, schema: Schema, options: ReadOptions, covariates: Scaling
    ) -> NewBags:
        """Join parts into bags, and check that each has weight and the `covariates`."""
        parts = intake.parts
        ids = np.array(list(dict.fromkeys(parts.ids)), object)
        owners, count = positions(parts.ids, ids), len(ids)
        masses = np.bincount(owners, parts.masses, count)
        _refuse(ids[~(masses > 0)], "Every weight is zero in {}. Give each a positive weight.")

        names = np.array([source.name for source in intake.sources], object)
        columns = fields.by_bag(parts, np.arange(len(parts)), owners, count, schema, names)
        for name in schema.targets if schema.aggregate else ():
            columns[name] = fields.weighted_means(parts.fields[name], parts.masses, owners, count)
        if options.targets is not None:
            lenient = replace(options, unmatched="skip")
            table = read_targets(lenient, intake.schema or schema, ids, None, intake.files_by_bag)
            for name, values in table.fields.items():
                if name in schema.fields:
                    columns.setdefault(name, blank(values, count))[positions(table.ids, ids)] = (
                        values
                    )
        # A blank is one more category, but a text column that is all blanks was not given at all.
        absent = any(
            "" not in levels and not is_given(columns[name]).any()
            for name, levels in covariates.levels.items()
        )
        _refuse(
            ids[absent | ~has_covariates(columns, covariates.numeric, schema, count)],
            f"The model needs the covariates {listing([*covariates.numeric, *covariates.levels])}, "
            "and some are missing for {}. Give them as columns of the points, or with --targets.",
        )
        sizes = np.bincount(owners, parts.sizes, count).astype(np.int64)
        bounds = offsets_of(np.bincount(owners, minlength=count))
        return cls(intake, ids, sizes, masses, np.argsort(owners, kind="stable"), bounds, columns)

    def places(self) -> Array:
        """Return the number of the block of input in which each bag begins."""
        stored = self.intake.take
        blocks: Array = stored.block[stored.bounds[self.parts[self.bounds[:-1]]]]
        return blocks

    def readers(self, cuts: Sequence[slice]) -> Array:
        """Return, for each part of the intake, the number of the batch that its bag is in."""
        counts = [self.bounds[rows.stop] - self.bounds[rows.start] for rows in cuts]
        readers = np.empty(len(self.parts), np.int64)
        readers[self.parts] = np.repeat(np.arange(len(cuts)), counts)
        return readers

    def batches(
        self, stored: StoredParts, cuts: Sequence[slice], covariates: Sequence[str]
    ) -> Iterator[InputBatch]:
        """Yield the batch of each cut of the bags, given where the parts are `stored`."""
        for rows in cuts:
            parts = stored.subset(self.parts[self.bounds[rows.start] : self.bounds[rows.stop]])
            given = {name: self.fields[name][rows] for name in covariates}
            yield InputBatch(parts, self.ids[rows], self.sizes[rows], given)


def roles_to_predict(run: Run, model: Model, request: PredictRequest) -> Schema:
    """Return the roles by which a request's input is read, given those of the model.

    The input may have other names for the ids, weights and times, and another filter.
    """
    are_bags = [isinstance(source.content, BagArray) for source in request.sources]
    if model.read_as and any(are_bags) and not all(are_bags):
        raise InputError(
            "This model takes Bags as they are, and reads tables as its own Bags were read. Give "
            "it one kind at a time."
        )
    trained = model.read_as if model.read_as and not any(are_bags) else model.schema
    options, roles = request.reading, trained
    if all(are_bags):
        if trained.where and not options.where:
            run.warn(
                f"The model was fitted to the rows that pass {trained.where!r}, and bags in memory "
                "are taken as they are. Filter them alike, as with Bags.from_frame(..., where=...)."
            )
        roles = replace(roles, keys=(), window=None, close_after=0.0, where=None, min_points=None)
    # Groups and times are read only if they are needed, so that no prediction can fail on them.
    needs_clock = roles.window or roles.where or options.where
    roles = replace(
        roles,
        weight=options.weight or roles.weight,
        where=options.where or roles.where,
        group=roles.group if request.per_group else None,
        bag_weight=None,
        time=options.time or (roles.time if needs_clock else None),
        ignored=(*roles.ignored, *trained.design),
    )
    if not roles.time:
        roles = replace(roles, time_zone=None, time_format=None)
    if len(given := options.bag_columns) == len(roles.keys):
        roles = replace(roles, keys=given)
    elif len(given) == 1 and not roles.window:
        roles = replace(roles, bag=given[0], keys=())
    elif given:
        roles = replace(roles, keys=given, bag="bag_id" if "bag" in given else "bag")
    return roles.with_options(replace(options, bag_weight=None, time_zone=None))


def complete_bags(run: Run, intake: Intake) -> Intake:
    """Leave out the bags that have too few points, and warn of windows that are still open."""
    enough, roles = intake.without_small_bags(), intake.schema or Schema()
    for note in enough.notes:
        run.warn(note)
    if roles.window and roles.time:
        is_open = enough.parts.fields[roles.time] >= roles.first_open_window()
        if ids := list(dict.fromkeys(enough.parts.ids[is_open])):
            run.warn(
                f"The window is still open for {counted(len(ids), 'bag')} ({listing(ids)}), and "
                "the model was fitted to whole ones. More rows may change those predictions."
            )
    return enough


def _refuse(ids: Array, message: str) -> None:
    if len(ids):
        raise InputError(message.replace("{}", f"{counted(len(ids), 'bag')} ({listing(ids)})"))
