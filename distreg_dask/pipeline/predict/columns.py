"""Turning a model's raw scores into the columns that users see."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import target_columns
from distreg_dask.core.metrics.outcomes import OutputCalibration
from distreg_dask.core.table import Table
from distreg_dask.errors import InputError
from distreg_dask.pipeline.predict.request import PredictRequest
from distreg_dask.readers.events.ids import split_ids


@dataclass(frozen=True, eq=False)
class PredictionColumns:
    """The columns of one request. The first holds the ids.

    Attributes
    ----------
    bag : the name of the first column
    level, by : the level of any intervals, and the columns that make any subgroups
    per_group : whether a row is a group of bags
    id_parts : the columns that follow a composite id, one for each of its parts
    marks_training : whether a last column says which rows the model was trained on
    """

    outcomes: OutputCalibration
    model: int
    bag: str
    level: float | None
    by: tuple[str, ...]
    per_group: bool = False
    marks_training: bool = False
    id_parts: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: Model, request: PredictRequest) -> PredictionColumns:
        """Refuse, before any work, intervals or subgroups that a model cannot give."""
        bag, parts = model.schema.bag, model.schema.id_parts
        level, by = request.interval, request.by
        require_within_bags(model, by)
        if request.additive and all(target.classes for target in model.targets):
            raise InputError(
                "--additive splits a bag's mean among its points, and a class is no mean. Fit a "
                "numeric target, such as a share, or leave out --additive."
            )
        if level is not None and by:
            raise InputError(
                "There are no intervals for subgroups, since no labelled subgroup exists to "
                "calibrate them on. Leave out --interval or --by."
            )
        if level is not None and all(target.classes for target in model.targets):
            raise InputError("Classes have probabilities, not intervals. Leave out --interval.")
        columns = cls(model.outcomes, model.number, bag, level, by, id_parts=parts)
        columns.empty()
        return columns

    def of_groups(self, name: str | None) -> PredictionColumns:
        """Return the columns for a row per group, which the column `name` gives."""
        if name is None:
            raise InputError(
                "--per-group needs to know the groups. Name their column with --group, in `distreg "
                "add` or with the files to predict."
            )
        return replace(self, bag=name, per_group=True, id_parts=())

    def flags(self, table: Table) -> Array:
        """Return the column of a `table` that marks its doubtful rows."""
        return [*table.values()][-1 - self.marks_training]

    def table(self, rows: Table) -> Table:
        """Return the table for the rows of a `ScoredBatch`, which for subgroups are anchored."""
        outcomes = self.outcomes
        predicted = outcomes.columns(rows, self.level)
        unusual = outcomes.novelty.flag(rows["nearest"])
        # Every part of an output must have the same types, whatever its bags were read from.
        sizes = rows["n_points"].astype(np.int64)
        about = Table({"n_bags": rows["n_bags"]} if self.per_group else {})
        about |= {"n_points": sizes, "model": np.full(len(unusual), self.model)}
        names = Table({self.bag: rows["id"].astype(object)} | split_ids(rows["id"], self.id_parts))
        if not self.by:
            about["unusual"] = unusual
        else:
            names |= dict(zip(self.by, rows["values"].T, strict=True))
            unusual = unusual | rows["outside"]
            for target, columns in target_columns(outcomes.targets):
                if f"additive.{target.name}" in rows:
                    predicted[target.name] = rows[f"additive.{target.name}"]
                elif target.name in outcomes.ranges:
                    unclipped = target.in_own_units(rows["scores"][:, columns.start])
                    unusual = unusual | (predicted[target.name] != unclipped)
            about |= {
                "effective_size": rows["effective"],
                "anchored": rows["anchored"],
                "extrapolation": unusual,
            }
        about |= {"in_training": rows["in_training"]} if self.marks_training else {}
        # If a user's column has the name of one of ours, ours gets an underscore.
        ours = {f"{n}_" if n in {*names, *predicted} else n: column for n, column in about.items()}
        return Table(names | predicted | ours)

    def empty(self) -> Table:
        """Return the table of no bags."""
        nothing, width = np.empty(0), sum(target.width for target in self.outcomes.targets)
        return self.table(
            Table(
                id=nothing.astype(object),
                values=np.empty((0, len(self.by)), object),
                scores=np.empty((0, width)),
                nearest=nothing,
                effective=nothing,
                **dict.fromkeys(("n_points", "n_bags"), nothing.astype(np.int64)),
                **dict.fromkeys(("anchored", "outside", "in_training"), nothing.astype(bool)),
            )
        )


def require_within_bags(model: Model, by: Sequence[str]) -> None:
    """Refuse to split bags by a column that names them, or by a target."""
    whole = (model.schema.bag, *model.schema.id_parts, *(target.name for target in model.targets))
    if named := [name for name in by if name in whole]:
        raise InputError(
            f"--by {named[0]} names the bags or a target. Give a column that varies within bags."
        )
