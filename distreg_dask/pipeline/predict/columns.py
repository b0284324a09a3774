"""Turning a model's raw scores into the columns that users see."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distreg_dask.artifacts.models import Model
from distreg_dask.core.labels import target_columns
from distreg_dask.core.metrics.outcomes import OutputCalibration
from distreg_dask.core.table import Table
from distreg_dask.errors import InputError


@dataclass(frozen=True, eq=False)
class PredictionColumns:
    """The columns of one request. The first holds the ids, and the last flags doubtful rows.

    Attributes
    ----------
    bag : the name of the first column
    level, by : the level of any intervals, and the column that makes any subgroups
    """

    outcomes: OutputCalibration
    model: int
    bag: str
    level: float | None
    by: str | None

    @classmethod
    def of(cls, model: Model, level: float | None, by: str | None) -> PredictionColumns:
        """Refuse, before any work, intervals or subgroups that a model cannot give."""
        if by in (model.schema.bag, *(target.name for target in model.targets)):
            raise InputError(
                f"--by {by} names the bags or a target. Give a column that varies within bags."
            )
        if level is not None and by is not None:
            raise InputError(
                "There are no intervals for subgroups, since no labelled subgroup exists to "
                "calibrate them on. Leave out --interval or --by."
            )
        if level is not None and all(target.classes for target in model.targets):
            raise InputError("Classes have probabilities, not intervals. Leave out --interval.")
        model.outcomes.columns(model.intercept[None], np.ones(1), level)
        return cls(model.outcomes, model.number, model.schema.bag, level, by)

    def table(self, rows: Table) -> Table:
        """Return the table for the rows of a `ScoredBatch`, which for subgroups are anchored."""
        outcomes = self.outcomes
        predicted = outcomes.columns(rows["scores"], rows["effective"], self.level)
        unusual = outcomes.novelty.flag(rows["nearest"])
        # Every part of an output must have the same types, whatever its bags were read from.
        sizes = rows["n_points"].astype(np.int64)
        about = Table(n_points=sizes, model=np.full(len(unusual), self.model))
        names = Table({self.bag: rows["id"].astype(object)})
        if self.by is None:
            about["unusual"] = unusual
        else:
            names[self.by] = rows["group"]
            for target, columns in target_columns(outcomes.targets):
                if target.name in outcomes.ranges:
                    unclipped = target.in_own_units(rows["scores"][:, columns.start])
                    unusual = unusual | (predicted[target.name] != unclipped)
            about |= {
                "effective_size": rows["effective"],
                "anchored": rows["anchored"],
                "extrapolation": unusual,
            }
        # If a user's column has the name of one of ours, ours gets an underscore.
        ours = {f"{n}_" if n in {*names, *predicted} else n: column for n, column in about.items()}
        return Table(names | predicted | ours)

    def empty(self) -> Table:
        """Return the table of no bags."""
        nothing, width = np.empty(0), sum(target.width for target in self.outcomes.targets)
        return self.table(
            Table(
                dict.fromkeys(("id", "group"), nothing.astype(object)),
                scores=np.empty((0, width)),
                nearest=nothing,
                effective=nothing,
                n_points=nothing.astype(np.int64),
                anchored=nothing.astype(bool),
            )
        )
