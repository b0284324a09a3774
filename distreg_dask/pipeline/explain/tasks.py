"""The task of an explanation: a batch's influences, as rows, as sums by type, or as a sample."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.pipeline.explain.influence import influences
from distreg_dask.pipeline.explain.types import TypeSums
from distreg_dask.pipeline.predict.batches import InputBatch, PointBatch
from distreg_dask.pipeline.predict.scorer import Scorer
from distreg_dask.readers.grouping.numbering import row_numbers


@dataclass(frozen=True, eq=False)
class ExplainedBatch:
    """What a task returns, which is only as much as was asked for.

    Attributes
    ----------
    unseen : as in `ScoredBatch`
    values : the (P, width) influences, bag after bag
    rows : each point's number among all the rows of the input, if those are numbered
    sample : some points of some of the bags, and those bags' predictions
    """

    unseen: Counter[tuple[str, str]]
    values: Array | None = None
    rows: Array | None = None
    sums: TypeSums | None = None
    sample: tuple[BagArray, Array] | None = None


@dataclass(frozen=True, eq=False)
class BatchExplainer:
    """The function of the tasks, each of which has a batch and the points to sample of each bag.

    It gives sums if it has columns to sum `by`, and otherwise any rows that it `returns_rows` of.
    A bag is high where its prediction is above the `average`.
    """

    scorer: Scorer
    by: tuple[str, ...]
    returns_rows: bool
    average: Array

    def __call__(self, task: tuple[PointBatch, Array]) -> ExplainedBatch:
        batch, limits = task
        bags = batch.read(self.scorer.store)
        model, chosen = self.scorer.model, limits > 0
        result = ExplainedBatch(model.space.encoder.unseen(bags))
        if self.by:
            found = influences(self.scorer, bags)
            return replace(result, sums=TypeSums.of(bags, self.by, found, self.average))
        if self.returns_rows:
            found = influences(self.scorer, bags)
            result = replace(result, values=found.values, rows=_places(batch, bags))
            predicted = found.predicted[chosen]
        else:
            predicted = model.outcomes.calibrated(
                self.scorer.score_bags(bags[chosen]).rows["scores"]
            )
        if chosen.any():
            drawn = model.space.encoder.draw(bags[chosen], limits[chosen])
            result = replace(result, sample=(drawn, predicted))
        return result


def _places(batch: PointBatch, bags: BagArray) -> Array | None:
    if not isinstance(batch, InputBatch) or (first := batch.parts.first_row) is None:
        return None
    return np.asarray(row_numbers(bags.points) + first.repeat(batch.parts.size))
