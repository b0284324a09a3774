"""The tasks of a prediction. Each says where some consecutive bags are, and holds no point."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from distreg_dask.artifacts import shards
from distreg_dask.artifacts.embeddings import Block
from distreg_dask.artifacts.shards import Selection
from distreg_dask.core.arrays import Array, batches, offsets_of
from distreg_dask.core.bags import BagArray
from distreg_dask.core.table import Table
from distreg_dask.output.files import parquet_bytes, part_name
from distreg_dask.output.folders import OutputStaging, StagedFile
from distreg_dask.pipeline.predict.columns import PredictionColumns
from distreg_dask.pipeline.predict.scorer import ScoredBatch, Scorer
from distreg_dask.pipeline.predict.subgroups import SubgroupScorer
from distreg_dask.readers import Schema
from distreg_dask.readers.grouping.blocks import StoredParts
from distreg_storage import Store

# A task's predictions are one Parquet part, which should not be tiny.
BATCH_BAGS = 1 << 15
_BATCH_POINTS = 20_000  # Fewer points than this are not worth a task.
NAMED_BAGS = 5


class PredictionBatch(Protocol):
    """Some bags that one task scores."""

    def score(self, scorer: Scorer) -> ScoredBatch:
        """Read the bags, and score them in order."""


class PointBatch(ABC):
    """A `PredictionBatch` whose points can be read."""

    @abstractmethod
    def read(self, store: Store) -> BagArray:
        """Read the bags, in order."""

    def score(self, scorer: Scorer) -> ScoredBatch:
        return scorer.score_bags(self.read(scorer.store))


@dataclass(frozen=True, eq=False)
class EmbeddedBatch:
    """Bags whose embeddings are stored, with each one's ``id``, ``n_points`` and ``effective``."""

    blocks: Sequence[Block]
    about: Table

    def score(self, scorer: Scorer) -> ScoredBatch:
        scored = Table.stack([scorer.score_block(block) for block in self.blocks])
        return ScoredBatch(Table(scored | self.about))


@dataclass(frozen=True, eq=False)
class StoredBatch(PointBatch):
    """Bags of the study, to be read from their shards."""

    selections: Sequence[Selection]

    def read(self, store: Store) -> BagArray:
        groups = [selection.read(store) for selection in self.selections]
        order = np.argsort(np.concatenate([each.catalog_rows for each in self.selections]))
        bags = groups.pop() if len(groups) == 1 else shards.joined(groups)
        groups.clear()
        return bags[order]


@dataclass(frozen=True, eq=False)
class InputBatch(PointBatch):
    """Bags of the input. Their `parts` are in order of bag."""

    parts: StoredParts
    ids: Array
    sizes: Array
    covariates: dict[str, Array]

    def read(self, store: Store) -> BagArray:
        offsets, ids = offsets_of(self.sizes), self.ids.astype(object)
        return replace(self.parts.read(), offsets=offsets, ids=ids, covariates=self.covariates)


@dataclass(frozen=True, eq=False)
class PredictedPart:
    """What a task returns: counts, and its predictions as a `table`, a `file`, both or neither.

    Attributes
    ----------
    n_flagged, flagged : the number of bags that have a flagged row, and the first of their ids
    unseen : as in `ScoredBatch`
    """

    n_rows: int
    n_flagged_rows: int
    n_flagged: int
    flagged: list[str]
    unseen: Counter[tuple[str, str]]
    table: Table | None
    file: StagedFile | None


@dataclass(frozen=True, eq=False)
class BatchPredictor:
    """The function of the tasks. It writes a part to any `staging`, and may `return_table`."""

    scorer: Scorer
    subgroups: SubgroupScorer | None
    columns: PredictionColumns
    staging: OutputStaging | None
    return_table: bool

    def __call__(self, task: tuple[int, PredictionBatch, Table]) -> PredictedPart:
        """Predict a numbered batch."""
        return self.part(task[0], self.score(task))

    def score(self, task: tuple[int, PredictionBatch, Table]) -> ScoredBatch:
        """Score a batch, and add what is known of its bags. For subgroups, that is the labels."""
        _, batch, known = task
        if self.subgroups and isinstance(batch, PointBatch):
            return self.subgroups.score(self.scorer, batch.read(self.scorer.store), known)
        scored = batch.score(self.scorer)
        return replace(scored, rows=Table(scored.rows | known))

    def part(self, number: int, scored: ScoredBatch) -> PredictedPart:
        """Make the numbered part of the predictions that holds some rows."""
        table = self.columns.table(scored.rows)
        ids, flags = table[self.columns.bag], self.columns.flags(table)
        flagged = list(dict.fromkeys(ids[flags]))
        return PredictedPart(
            len(ids),
            int(flags.sum()),
            len(flagged),
            flagged[:NAMED_BAGS],
            scored.unseen,
            table if self.return_table else None,
            self.staging.put(part_name(number), [parquet_bytes(table)]) if self.staging else None,
        )


def cut(sizes: Array, schema: Schema, min_tasks: int, places: Array | None = None) -> list[slice]:
    """Cut bags of these sizes into batches of bounded size, and into `min_tasks` if they suffice.

    `places` numbers the block of input in which each bag begins. A task reads all of a block that
    it needs, so a block is split only if it is far too large.
    """
    affordable = shards.SHARD_BYTES // shards.row_bytes(schema)
    limit = min(affordable, max(_BATCH_POINTS, int(sizes.sum()) // min_tasks + 1))
    costs = np.maximum(sizes, -(-limit // BATCH_BAGS))
    if places is None or not len(sizes):
        return list(batches(costs, limit))
    starts = np.flatnonzero(np.diff(places, prepend=-1))
    bounds = np.append(starts, len(sizes)).tolist()

    def within(first: int, last: int) -> Iterator[slice]:
        room = limit if costs[first:last].sum() > 2 * limit else 2 * limit
        return (slice(first + c.start, first + c.stop) for c in batches(costs[first:last], room))

    runs = batches(np.add.reduceat(costs, starts), limit)
    return [part for run in runs for part in within(bounds[run.start], bounds[run.stop])]
