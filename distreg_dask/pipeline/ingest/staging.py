"""Shards that workers write as they scan, and the shuffle that regroups their rows.

A staged shard of whole bags goes into the catalog as it is. The others are deleted once their rows
have been copied. That is safe beside other writers, because each staging marks its shards as its
own, so that no other process can have written or committed one under the same key.
"""

from __future__ import annotations

import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np

from distreg_dask.artifacts import shards
from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.bags import BagArray
from distreg_dask.errors import RunError
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import Schema
from distreg_dask.readers.grouping.blocks import RowBlock, StoredParts
from distreg_dask.readers.grouping.tasks import ScannedRows
from distreg_dask.runtime.budget import require_room
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_storage import Store

_DELETING_THREADS = 8
# A shuffle goes on until so many readers share a shard, and a pass splits a shard so many ways.
_READERS_PER_SHARD = 3
_FAN_OUT = 32


@dataclass(eq=False)
class StagedShard:
    """A `RowBlock` that is stored as a shard.

    Attributes
    ----------
    count, points : the numbers of its fragments, and of their rows in all
    dtype : the precision of its points
    effective : each fragment's effective size, or None if there are no weights
    is_link : whether it only refers to rows in the user's own store, so that it is never copied
    rows : each fragment's row in the shard, if that is not its own index
    is_adopted : whether the driver has put it in a catalog, so that it must not be deleted
    """

    store: Store
    key: str
    count: int
    points: int
    dtype: np.dtype[np.generic]
    effective: Array | None
    is_link: bool = False
    rows: Array | None = None
    is_adopted: bool = False
    is_shared = True

    def read(self, rows: Array) -> BagArray:
        """Read some fragments in the order asked, each as one bag with no id."""
        order = np.argsort(rows := rows if self.rows is None else self.rows[rows])
        selection = shards.Selection(self.key, rows[order], order, np.full(len(rows), ""), {}, 0)
        try:
            return selection.read(self.store)[np.argsort(order)]
        except shards.DamagedPoints:
            raise RunError(
                f"The rows that were just written to {self.key} are missing or damaged. Check the "
                "disk, and run the command again."
            ) from None


@dataclass(frozen=True)
class ShardStaging:
    """A `Staging` in a store that every worker sees. `memory` is the bytes that each may use."""

    store: Store
    memory: int
    writer: str = field(default_factory=lambda: uuid.uuid4().hex)

    def keep(self, scans: Sequence[ScannedRows]) -> Sequence[RowBlock]:
        if not (scans := [scan for scan in scans if len(scan.summary)]):
            return []
        schema, sizes = scans[0].job.schema, np.concatenate([scan.summary.sizes for scan in scans])
        for summary in (scan.summary for scan in scans):
            largest = int(summary.sizes.argmax())
            if (stored := summary.sizes[largest] * shards.row_bytes(schema)) > shards.SHARD_BYTES:
                bag = summary.ids[largest].as_py()
                require_room_for_bag(self.memory, 1.5 * stored, bag, summary.sizes[largest])
        starts = offsets_of(np.array([len(scan.summary) for scan in scans]))
        bounds = {0, len(sizes)}
        if (portion := scans[0].item.portion) and not portion.has_whole_bags:
            # A bag at either end may go on in the next portion. Apart, it leaves no dead rows.
            bounds |= {1, len(sizes) - 1}

        def read(start: int, stop: int) -> BagArray:
            spans = zip(scans, pairwise((starts.clip(start, stop)).tolist()), starts, strict=False)
            return shards.joined([s.read(np.arange(a, b) - at) for s, (a, b), at in spans if a < b])

        return [
            self.write(read(first + cut.start, first + cut.stop))
            for first, last in pairwise(sorted(bounds))
            for cut in shards.cut(sizes[first:last], schema)
        ]

    def write(self, bags: BagArray) -> StagedShard:
        """Store some fragments as one shard."""
        key = shards.write(self.store, bags, self.writer)
        effective = None
        if bags.weights is not None:
            with np.errstate(invalid="ignore"):  # A fragment may have no weight.
                effective = bags.effective_sizes()
        points = bags.points
        return StagedShard(self.store, key, len(bags), len(points), points.dtype, effective)

    def release(self, blocks: Sequence[RowBlock]) -> None:
        staged = [block for block in blocks if isinstance(block, StagedShard)]
        needed = {shard.key for shard in staged if shard.is_adopted}
        spent = {shard.key for shard in staged} - needed
        with suppress(OSError):  # What is left is garbage, which `gc` collects.
            list(ThreadExecutor(slots=_DELETING_THREADS).map(self.store.delete, spent))


def require_room_for_bag(memory: int, nbytes: float, bag: str, size: int) -> None:
    """Raise `InputError` unless a process with this `memory` can take `nbytes` to store a bag."""
    purpose = f"store the {size:,} points of bag {bag!r}"
    require_room(ThreadExecutor(memory, 1), nbytes, purpose, "give it fewer points or columns")


@contextmanager
def shuffled(
    run: Run, store: Store, schema: Schema, parts: StoredParts, readers: Array
) -> Iterator[StoredParts]:
    """Yield where shared `parts` lie once their `readers` can each read their own cheaply.

    `readers` numbers, from 0, the task that will read each part. If the rows are scattered, every
    reader would read every block, at a cost that grows with the square of their size. So the
    workers first copy the rows into shards for fewer and fewer readers, as a radix sort does.
    """
    reader = np.repeat(readers, np.diff(parts.bounds))
    groups = math.ceil((int(readers.max(initial=0)) + 1) / _READERS_PER_SHARD)
    passes = math.ceil(math.log(groups, _FAN_OUT))
    fan_out = math.ceil(groups ** (1 / max(passes, 1)))
    staging, written = ShardStaging(store, run.executor.memory), list[RowBlock]()
    try:
        for level in reversed(range(passes)):
            if not is_scattered(parts, readers):
                break
            destination = reader // (_READERS_PER_SHARD * fan_out**level)
            order = np.lexsort((parts.block, destination // fan_out))
            parts = _copy_apart(run, staging, schema, parts, order, destination, written)
        yield parts
    finally:
        staging.release(written)


def is_scattered(parts: StoredParts, readers: Array) -> bool:
    """Return whether the rows are read too often, if each reader reads the whole of each block."""
    count, reader = len(parts.blocks), np.repeat(readers, np.diff(parts.bounds))
    pairs = np.unique(reader * count + parts.block)
    rows_read = np.bincount(parts.block, parts.size)[pairs % count].sum()
    return bool(rows_read > (_READERS_PER_SHARD + 1) * parts.size.sum())


def _copy_apart(
    run: Run,
    staging: ShardStaging,
    schema: Schema,
    parts: StoredParts,
    order: Array,
    destination: Array,
    written: list[RowBlock],
) -> StoredParts:
    """Copy runs of fragments in `order` into a shard for each `destination`, added to `written`."""
    count = len(order)
    fragments = replace(parts, ids=np.broadcast_to(np.str_(), count), bounds=np.arange(count + 1))
    runs = [order[cut] for cut in shards.cut(parts.size[order], schema)]
    runs = [members[np.argsort(destination[members], kind="stable")] for members in runs]
    tasks = (
        (fragments.subset(members), np.unique(destination[members], return_counts=True)[1])
        for members in runs
    )
    costs = [parts.size[members].sum() for members in runs]
    block, row, first = np.empty(count, np.int32), np.empty(count, np.int32), len(written)
    results = run.map("Shuffling", partial(_write_apart, staging), tasks, costs)
    for members, copies in zip(runs, results, strict=True):
        counts = np.array([copy.count for copy in copies])
        block[members] = np.repeat(len(written) - first + np.arange(len(copies)), counts)
        row[members] = np.arange(len(members)) - np.repeat(offsets_of(counts)[:-1], counts)
        written += copies
    return replace(parts, blocks=written[first:], block=block, row=row)


def _write_apart(staging: ShardStaging, task: tuple[StoredParts, Array]) -> list[StagedShard]:
    fragments, counts = task
    bags = fragments.read()
    copies = (staging.write(bags[start:stop]) for start, stop in pairwise(offsets_of(counts)))
    return [replace(copy, effective=None) for copy in copies]
