"""The task that scans some sources or a portion of one, on a thread or on a worker."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.errors import InputError, RunError
from distreg_dask.readers.filesystems import is_local
from distreg_dask.readers.formats import open_table
from distreg_dask.readers.formats.fcs import ChannelTable
from distreg_dask.readers.formats.fcs.spillover import no_matrix_error
from distreg_dask.readers.grouping.blocks import LocalBlock, PointLayout, RowBlock, SortedRows
from distreg_dask.readers.grouping.codes import Vocabulary
from distreg_dask.readers.grouping.digests import MinHash
from distreg_dask.readers.grouping.external_sort import ExternalSorter, SpillFile
from distreg_dask.readers.grouping.fast_path import apply_schema, can_use_directly, summarize_bags
from distreg_dask.readers.grouping.numbering import with_row_numbers
from distreg_dask.readers.grouping.scan import TableScan
from distreg_dask.readers.grouping.summaries import ScanSummary
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.binding import bind_columns, unknown_columns
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.schema.event_tables import as_points
from distreg_dask.readers.schema.paths import id_from_path
from distreg_dask.readers.schema.spelling import as_arrow_prints
from distreg_dask.readers.sources import Source
from distreg_dask.readers.table import Portion, SourceTable


@dataclass(frozen=True, eq=False)
class ScanItem:
    """A source, or a portion of it, that is to be scanned.

    Attributes
    ----------
    is_first : whether the schema was inferred from this source, which is opened as it was then
    known_sketch : the sketch of an earlier source of the same name
    stamp : the source's `current_stamp` as the driver saw it, if a task is to compare it
    """

    source: Source
    portion: Portion | None = None
    is_first: bool = False
    known_sketch: Array | None = None
    stamp: str | None = None


@dataclass(frozen=True, eq=False)
class ScannedRows:
    """An item's summary, and its rows grouped by bag. `in_driver` says that no task read them."""

    job: ScanJob
    item: ScanItem
    summary: ScanSummary
    block: RowBlock
    in_driver: bool = False

    def read(self, rows: Array) -> BagArray:
        """Read some fragments, each as one bag."""
        ids = self.summary.ids.take(rows).to_numpy(zero_copy_only=False)
        return replace(self.block.read(rows), ids=ids)


class Staging(Protocol):
    """Decides where scanned rows wait until they are used. It is pickled with each task."""

    def keep(self, scans: Sequence[ScannedRows]) -> Sequence[RowBlock]:
        """Return blocks that hold, one after another, all the fragments of a task's scans."""

    def release(self, blocks: Sequence[RowBlock]) -> None:
        """Free all the blocks that were kept. The driver calls this, at the end."""


class Holding:
    """A `Staging` that leaves the rows in the memory or temporary file of the one process."""

    def keep(self, scans: Sequence[ScannedRows]) -> Sequence[RowBlock]:
        return [scan.block for scan in scans]

    def release(self, blocks: Sequence[RowBlock]) -> None:
        pass


class Rereading(Holding):
    """A `Staging` that writes nothing. Whoever wants a task's rows scans them again."""

    def keep(self, scans: Sequence[ScannedRows]) -> Sequence[RowBlock]:
        return [scan.block if scan.in_driver else SourceBlock.of(scan) for scan in scans]


@dataclass(frozen=True, eq=False)
class SourceBlock:
    """A `RowBlock` that is scanned again for each read, and must then have the same `digest`."""

    job: ScanJob
    item: ScanItem
    count: int
    digest: str
    is_shared = True

    @classmethod
    def of(cls, scan: ScannedRows) -> SourceBlock:
        """Refer to the rows that were just scanned."""
        return cls(scan.job, scan.item, len(scan.summary), scan.summary.fingerprint())

    def read(self, rows: Array) -> BagArray:
        """Read some fragments, each as one bag."""
        with self.job.with_spill_file() as job, job.open(self.item) as table:
            scan = job.scan(self.item, table)
            if scan.summary.fingerprint() != self.digest:
                raise RunError(
                    f"{table.display_name} changed while it was being read. Run the command again."
                )
            return scan.block.read(rows)


@dataclass(frozen=True, eq=False)
class ScanJob:
    """What all the scans of one intake have in common.

    Attributes
    ----------
    keep : the columns to carry as categories, whatever their role
    memory : the bytes of rows that one scan may hold
    spill_file, progress : given only to the threads of the driver. `progress` is called with the
        number of rows in each batch
    """

    options: ReadOptions
    schema: Schema
    keep: Sequence[str]
    staging: Staging
    memory: int
    spill_file: SpillFile | None = None
    progress: Callable[[int], None] | None = None

    @contextmanager
    def with_spill_file(self) -> Iterator[ScanJob]:
        """Yield this job, with a temporary file of its own unless it has the driver's."""
        with closing(SpillFile(self.memory // 2)) as own:
            yield replace(self, spill_file=self.spill_file or own)

    @contextmanager
    def open(self, item: ScanItem) -> Iterator[SourceTable]:
        """Open an item as a table of points."""
        schema = None if item.is_first else self.schema
        with open_table(item.source, self.options, schema, portion=item.portion) as table:
            yield self.points_of(item.source, table)

    def points_of(self, source: Source, table: SourceTable) -> SourceTable:
        """Apply the schema's filter, time and composite id to a source's own table."""
        if self.schema.compensate and not isinstance(table, ChannelTable) and source.name:
            raise no_matrix_error(source.display_name)
        name = id_from_path(source, self.schema.bag_from, self.schema)
        if self.schema.raw_arrays:
            names = filter(None, map(table.lookup.find, self.schema.text_columns))
            table = as_arrow_prints(table, {*names})
        table = with_row_numbers(table) if self.schema.numbered else table
        return as_points(table, self.schema, self.options.decimal, name)

    def scan(
        self, item: ScanItem, table: SourceTable, levels: dict[str, Vocabulary] | None = None
    ) -> ScannedRows:
        """Check an open item's rows and group them by bag, adding its categories to `levels`."""
        assert self.spill_file is not None
        schema, levels = self.schema, {} if levels is None else levels
        binding = bind_columns(table, schema, self.options, self.keep)
        scan = TableScan(
            table,
            schema,
            self.options,
            binding,
            id_from_path(item.source, self.options.bag_from or schema.bag_from, schema),
            {name: levels.setdefault(name, Vocabulary()) for name in binding.categories},
            MinHash(item.known_sketch),
        )
        sorter = ExternalSorter(self.memory, self.spill_file)
        for codes, arrays in scan:
            sorter.add(codes, arrays)
            if self.progress:
                self.progress(len(codes))
        sorter.finish()
        unknown = () if item.is_first else tuple(unknown_columns(table, schema, binding))
        summary = replace(scan.summary(), unknown_columns=unknown)
        layout = PointLayout(
            schema.stored_numeric,
            tuple(binding.categories),
            summary.dtype,
            binding.weight is not None,
        )
        block = SortedRows(sorter, summary.sizes, scan.levels, layout)
        return ScannedRows(self, item, summary, block)

    def use_directly(self, item: ScanItem, table: SourceTable) -> ScannedRows | None:
        """Summarize bags in memory that fit the schema as they are, or else return None."""
        bags, schema = item.source.content, self.schema
        binding = bind_columns(table, schema, self.options, self.keep)
        if not can_use_directly(bags, schema, binding):
            return None
        unknown = () if item.is_first else tuple(unknown_columns(table, schema, binding))
        summary = summarize_bags(bags, schema, binding, MinHash(item.known_sketch))
        if self.progress:
            self.progress(len(bags.points))
        block = LocalBlock(apply_schema(bags, schema, binding).__getitem__, len(bags))
        return ScannedRows(self, item, replace(summary, unknown_columns=unknown), block)


@dataclass(frozen=True, eq=False)
class TaskResult:
    """What a task returns to the driver.

    Attributes
    ----------
    summaries : one for each item, or None where its scan failed. The driver then scans that source
        itself, so that any error is the one that a single pass over all the input would meet
    blocks : where the fragments of those summaries lie, one after another
    unseen : the names of the sources that the task could not open, or did not see as the driver did
    error : what a custom task found wrong with its source, which the driver does not scan itself
    """

    summaries: Sequence[ScanSummary | None]
    blocks: Sequence[RowBlock] = ()
    unseen: Sequence[str] = field(default_factory=list)
    error: InputError | None = None


def scan_items(job: ScanJob, items: Sequence[ScanItem]) -> TaskResult:
    """Scan some items, and hand their rows to the job's staging."""
    scans: list[ScannedRows | None] = []
    unseen: list[str] = []
    with job.with_spill_file() as own:
        for item in items:
            scan, is_open = None, False
            try:
                with own.open(item) as table:
                    is_open = True
                    scan = replace(own.scan(item, table), job=job)
            except (InputError, ConnectionError):
                pass
            if not is_open or (item.stamp is not None and item.stamp != current_stamp(item.source)):
                scan = None
                unseen.append(item.source.name)
            scans.append(scan)
        try:
            blocks = job.staging.keep([scan for scan in scans if scan is not None])
        except InputError:
            return TaskResult([None] * len(items))
    return TaskResult([None if scan is None else scan.summary for scan in scans], blocks, unseen)


def current_stamp(source: Source) -> str:
    """Return what tells a file or a folder from another at its path, or from a later version."""
    try:
        if not is_local(source.filesystem):
            return str(source.filesystem.ukey(source.path)) if source.layout == "file" else ""
        status = os.stat(source.path)
    except OSError:
        return "absent"
    return f"{status.st_size}:{status.st_mtime_ns}"
