"""Dividing sources among tasks, and putting the tasks' results back in the order of the sources.

A large source is split into portions if its format allows. Small sources share a task.
"""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyarrow.compute as pc

from distreg_dask.core.arrays import Array, offsets_of, ranges
from distreg_dask.errors import InputError
from distreg_dask.readers import limits
from distreg_dask.readers.cell_parser import CellParser
from distreg_dask.readers.filesystems import is_local
from distreg_dask.readers.grouping.blocks import RowBlock
from distreg_dask.readers.grouping.summaries import ScanSummary
from distreg_dask.readers.grouping.tasks import (
    ScanItem,
    ScanJob,
    TaskResult,
    current_stamp,
    scan_items,
)
from distreg_dask.readers.schema.binding import bind_columns
from distreg_dask.readers.sources import Source
from distreg_dask.readers.table import Portion, SourceTable

_TASKS_PER_SLOT = 4
_OPENING_BYTES = 2**16  # Opening a file takes about as long as reading this much of it.

# Gives the tasks of a source, each of which returns one summary. They replace the usual ones.
CustomTasks: TypeAlias = Callable[[ScanJob, ScanItem], Sequence[Callable[[], TaskResult]]]


class Workers(Protocol):
    """What scanning needs of an executor."""

    @property
    def slots(self) -> int:
        """The number of tasks that run at once."""

    @property
    def processes(self) -> int:
        """The number of processes that run them."""

    @property
    def remote(self) -> bool:
        """Whether those are other processes than this one."""

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """Yield ``function(item)`` in order, taking only a few items in advance."""


@dataclass(eq=False)
class SourceScans:
    """The scans of one source's portions, in order.

    Attributes
    ----------
    expected : how many scans were planned. If it is 0, the source is left to the driver
    summaries : those that have succeeded
    blocks, rows : for each summary, the index of each fragment's block, and its place there
    notes : the warnings that came from opening the source whole
    is_custom, error : whether the caller made its tasks, and the first fault that those met
    """

    item: ScanItem
    expected: int = 0
    received: int = 0
    has_whole_bags: bool = False
    is_unseen: bool = False
    summaries: list[ScanSummary] = field(default_factory=list)
    blocks: list[Array] = field(default_factory=list)
    rows: list[Array] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_custom: bool = False
    error: InputError | None = None

    @property
    def is_complete(self) -> bool:
        """Whether tasks have scanned all of the source."""
        return len(self.summaries) == self.expected > 0


@dataclass(frozen=True, eq=False)
class _PlannedTask:
    """Some items, or a task that the caller made, and the source that each summary belongs to."""

    owners: list[SourceScans]
    items: list[ScanItem]
    custom: Callable[[], TaskResult] | None = None


def record_result(result: TaskResult, owners: Sequence[SourceScans], kept: list[RowBlock]) -> None:
    """Give each source its summary and its fragments' places, and add the blocks to `kept`."""
    counts = np.array([block.count for block in result.blocks], np.int64)
    blocks = np.repeat(len(kept) + np.arange(len(counts), dtype=np.int32), counts)
    rows = ranges(np.zeros_like(counts), counts).astype(np.int32)
    kept.extend(result.blocks)
    sizes = np.array([len(summary or ()) for summary in result.summaries])
    for owner, summary, start in zip(owners, result.summaries, offsets_of(sizes), strict=False):
        owner.received += 1
        owner.error = owner.error or result.error
        owner.is_unseen |= owner.item.source.name in result.unseen
        if summary is not None:
            owner.summaries.append(summary)
            owner.blocks.append(blocks[start : start + len(summary)])
            owner.rows.append(rows[start : start + len(summary)])


class ScanQueue:
    """Runs the tasks for some sources a little ahead of the driver, which takes them in order.

    Parameters
    ----------
    current_job : returns the job, with the kinds of fields that the driver has learnt so far
    first_table : the first source, if the driver has opened it
    kept : the list to which the tasks' blocks are added
    progress : called with the number of rows of each scan that ran in another process
    """

    def __init__(
        self,
        current_job: Callable[[], ScanJob],
        items: Sequence[ScanItem],
        first_table: SourceTable | None,
        workers: Workers | None,
        custom: CustomTasks | None,
        kept: list[RowBlock],
        progress: Callable[[int], None],
    ) -> None:
        self._current_job, self._kept, self._progress = current_job, kept, progress
        self._slots = workers.slots if workers else 1
        self._is_remote = bool(workers and workers.remote)
        self._tasks_write = self._is_remote or custom is not None
        self._total = sum(_cost(item.source) for item in items)
        self._waiting = deque(SourceScans(item) for item in items)
        self._planned = deque(self._plan(first_table, custom))
        self._running: deque[_PlannedTask] = deque()
        self._results = (workers.map if workers else map)(operator.call, self._tasks())

    def __iter__(self) -> Iterator[SourceScans]:
        while self._waiting:
            while self._waiting[0].received < self._waiting[0].expected:
                self._receive(next(self._results))
            yield self._waiting.popleft()

    def drain(self) -> None:
        """Start no more tasks, and wait for those that may yet write to the store."""
        self._planned.clear()
        for result in self._results if self._tasks_write else ():
            self._receive(result)

    def close(self) -> None:
        """Cancel the tasks that are left."""
        getattr(self._results, "close", lambda: None)()

    def _receive(self, result: TaskResult) -> None:
        owners = self._running.popleft().owners
        record_result(result if self._is_remote else replace(result, unseen=()), owners, self._kept)
        if self._is_remote:
            self._progress(sum(s.counts.read for s in result.summaries if s is not None))
        if result.summaries[-1] is None:  # That source's other portions are of no use now.
            while self._planned and self._planned[0].owners == owners[-1:]:
                self._planned.popleft()
                owners[-1].received += 1

    def _tasks(self) -> Iterator[Callable[[], TaskResult]]:
        while self._planned:
            self._running.append(task := self._planned.popleft())
            yield task.custom or partial(scan_items, self._job_for_tasks(), task.items)

    def _job_for_tasks(self) -> ScanJob:
        job = self._current_job()
        return replace(job, spill_file=None, progress=None) if self._is_remote else job

    def _plan(self, table: SourceTable | None, custom: CustomTasks | None) -> list[_PlannedTask]:
        tasks: list[_PlannedTask] = []
        share = self._total / (_TASKS_PER_SLOT * self._slots)
        limit, room = np.clip(share, limits.LEAST_TASK_BYTES, limits.PORTION_BYTES), 0.0
        is_parallel = self._is_remote or (self._slots > 1 and self._total > limits.THREADED_BYTES)
        for scans in self._waiting:
            source, own, room_before = scans.item.source, [], room
            item, room = replace(scans.item, source=source.for_worker()), 0.0
            if custom:
                scans.is_custom = scans.has_whole_bags = True
                try:
                    made = custom(self._job_for_tasks(), item)
                    own = [_PlannedTask([scans], [], task) for task in made]
                except InputError as error:
                    scans.error = error
            elif is_parallel and source.layout != "memory":
                is_large = _cost(source) > max(share, limits.LEAST_TASK_BYTES)
                portions = (
                    self._split(scans, table) if is_large and source.may_have_portions else []
                )
                if len(portions) > 1 or is_local(source.filesystem):
                    item = replace(item, stamp=current_stamp(source))
                if len(portions) > 1:
                    own = [_PlannedTask([scans], [replace(item, portion=p)]) for p in portions]
                    scans.has_whole_bags = all(portion.has_whole_bags for portion in portions)
                elif (room := room_before - _cost(source)) >= 0:
                    tasks[-1].owners.append(scans)
                    tasks[-1].items.append(item)
                    scans.expected = 1
                elif self._is_remote or len(self._waiting) > 1:
                    own = [_PlannedTask([scans], [item])]
                    room = limit - _cost(source)
            scans.expected += len(own)
            tasks += own
            table = None
        return tasks

    def _split(self, scans: SourceScans, opened: SourceTable | None) -> Sequence[Portion]:
        """Cut a source into portions. If it has a fault, its scan will come upon that again."""
        job = self._current_job()
        with suppress(InputError), nullcontext(opened) if opened else job.open(scans.item) as table:
            bag = bind_columns(table, job.schema, job.options, job.keep).bag
            if table.split is None or bag is None:
                return []
            whole = table.split(2**62)
            length = sum(portion.rows for portion in whole)
            slots = self._slots * _cost(scans.item.source) / self._total
            columns = len(job.schema.features) + len(job.schema.extras)
            rows = min(limits.portion_rows(columns), length / (_TASKS_PER_SLOT * slots))
            if not all(portion.has_whole_bags for portion in whole) and _is_scattered(table, bag):
                # Every portion has a fragment of nearly every bag, so there should be few of them.
                rows = length / math.ceil(slots)
            scans.notes += table.notes
            return table.split(math.ceil(rows) or 1)
        return []


def _cost(source: Source) -> int:
    return source.size + _OPENING_BYTES


def _is_scattered(table: SourceTable, bag: str) -> bool:
    """Return whether most of the first rows belong to another bag than the row above."""
    batch = next((batch for batch in table.read([bag]) if len(batch) > 1), None)
    if batch is None:
        return False
    ids = CellParser(table, batch).column(batch, bag)[:10_000]
    codes = pc.dictionary_encode(ids, null_encoding="encode").indices.to_numpy()
    return bool((codes[1:] != codes[:-1]).mean() > 0.5)
