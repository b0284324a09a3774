"""The task of an explanation: a batch's influences, as rows, as sums by type, or as a sample."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.influence.populations import InfluenceSample
from distreg_dask.pipeline.explain.influence import Influences, influences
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
    """

    unseen: Counter[tuple[str, str]]
    values: Array | None = None
    rows: Array | None = None
    sums: TypeSums | None = None
    sample: InfluenceSample | None = None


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
        if not (self.by or self.returns_rows):
            bags, limits = bags[limits > 0], limits[limits > 0]
        found = influences(self.scorer, bags)
        result = ExplainedBatch(self.scorer.model.space.encoder.unseen(bags))
        if self.by:
            return replace(result, sums=TypeSums.of(bags, self.by, found, self.average))
        if limits.any():
            result = replace(result, sample=self._sample(bags, found, limits))
        if not self.returns_rows:
            return result
        if isinstance(batch, InputBatch) and (first := batch.parts.first_row) is not None:
            result = replace(result, rows=row_numbers(bags.points) + first.repeat(batch.parts.size))
        return replace(result, values=found.values)

    def _sample(self, bags: BagArray, found: Influences, limits: Array) -> InfluenceSample:
        encoder, chosen = self.scorer.model.space.encoder, limits > 0
        drawn, rows = encoder.draw(bags[chosen], limits[chosen])
        values = found.values[chosen.repeat(bags.sizes)][rows]
        points = replace(encoder.points, tails=None).encode(drawn).points.astype(np.float32)
        predicted = found.predicted[chosen]
        return InfluenceSample(drawn.ids, drawn.sizes, predicted, points, drawn.shares(), values)
