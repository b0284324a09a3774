"""Reading a list of sources and grouping their rows by bag, in bounded memory."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.table import constant
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.readers import limits
from distreg_dask.readers.cell_parser import CellParser
from distreg_dask.readers.formats import open_table
from distreg_dask.readers.formats.fcs import ChannelTable
from distreg_dask.readers.formats.fcs.spillover import no_matrix_error
from distreg_dask.readers.grouping.backups import backup_warnings
from distreg_dask.readers.grouping.blocks import PointLayout, RowBlock, StoredParts
from distreg_dask.readers.grouping.codes import Vocabulary
from distreg_dask.readers.grouping.external_sort import SpillFile
from distreg_dask.readers.grouping.intake import Intake, SourceRecord
from distreg_dask.readers.grouping.numbering import NumberedSource
from distreg_dask.readers.grouping.parts import Parts
from distreg_dask.readers.grouping.scheduling import (
    CustomTasks,
    ScanQueue,
    SourceScans,
    Workers,
    record_result,
)
from distreg_dask.readers.grouping.summaries import (
    Fragments,
    ScansDisagree,
    ScanSummary,
    join_scans,
)
from distreg_dask.readers.grouping.tasks import Holding, ScanItem, ScanJob, Staging, TaskResult
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.binding import bind_columns
from distreg_dask.readers.schema.consistency import inherit_options, update_schema
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.schema.inference import infer_schema
from distreg_dask.readers.schema.input_warnings import (
    category_warnings,
    field_warnings,
    id_case_warnings,
    target_warnings,
)
from distreg_dask.readers.schema.paths import namesake_fault, with_path_root
from distreg_dask.readers.sources import Source, passed_over_warnings
from distreg_dask.readers.table import EmptyPart, SourceTable
from distreg_dask.readers.targets import find_targets_source, options_for_points, read_target_names


@contextmanager
def gather(
    sources: Sequence[Source],
    options: ReadOptions,
    schema: Schema | None = None,
    *,
    skip_bad: bool = False,
    keep: Sequence[str] = (),
    known_sketches: Mapping[str, Array] = MappingProxyType({}),
    memory: int = 2**29,
    progress: Callable[[int], None] | None = None,
    workers: Workers | None = None,
    staging: Staging | None = None,
    custom_tasks: CustomTasks | None = None,
    allow_namesakes: bool = False,
) -> Iterator[Intake]:
    """Stream each source, check it, and group its rows by bag.

    The result, and any error, is the same however the work is divided among `workers`.

    Parameters
    ----------
    sources : sequence of Source
        What to read. If the table of targets is among them, it is left out.
    options : ReadOptions
        How to read them.
    schema : Schema, optional
        The roles fixed earlier. By default, they are inferred from the first source.
    skip_bad : bool
        Leave out a bad source as a whole, instead of raising `InputError`.
    keep : sequence of str
        Columns to carry as categories, whatever their role.
    known_sketches : mapping
        The sketches of sources that were read earlier, by name.
    memory : int
        The bytes of rows for each process to hold. The rest are written to a temporary file.
    progress : callable, optional
        Called with the number of rows in each batch.
    workers : executor, optional
        What runs the scans. By default, and for what the workers cannot read, this thread does.
    staging : Staging, optional
        Where scanned rows wait. By default they stay in this process, which suits only threads.
    custom_tasks : callable, optional
        Given a `ScanJob` and a `ScanItem`, it returns the tasks to run in place of that scan.
    allow_namesakes : bool
        Read files whose names give them the same bag, and leave it to the caller to part them.
        The caller must then also notice any file that is a backup of another.

    Yields
    ------
    Intake
        The grouped rows, which can be taken until the ``with`` block ends.

    Examples
    --------
    >>> from distreg_dask.readers import expand
    >>> with gather(expand({"bag": ["a", "b", "a"], "x": [1, 2, 3]}), ReadOptions()) as intake:
    ...     intake.schema.numeric, intake.parts.ids.tolist()
    (('x',), ['a', 'b'])
    """
    target_table = find_targets_source(options)
    given = [*sources, *filter(None, [target_table])]
    unread = [name for source in given for name in source.passed_over if name != given[-1].name]
    if target_table is not None and target_table.name:
        sources = [
            source
            for source in sources
            if not f"{source.name}/".startswith(f"{target_table.name}/")
        ]
    staging = staging or Holding()
    threads = -(-workers.slots // workers.processes) if workers else 1
    kept: list[RowBlock] = []
    with ExitStack() as resources:
        spill_file = resources.enter_context(closing(SpillFile(memory // 2)))
        resources.callback(staging.release, kept)
        job = ScanJob(options, Schema(), keep, staging, memory // threads, spill_file, progress)
        builder = _IntakeBuilder(
            job, schema, sources, known_sketches, skip_bad, kept, allow_namesakes
        )
        while builder.waiting:
            builder.read(workers, custom_tasks)
        intake = builder.finish()
        del builder  # Its share of the summaries is not needed while the rows are used.
        yield replace(intake, notes=[*passed_over_warnings(unread), *intake.notes])


class _IntakeBuilder:
    """Accumulates sources into an `Intake`, in order. One that fails adds nothing to the result."""

    def __init__(
        self,
        job: ScanJob,
        schema: Schema | None,
        sources: Sequence[Source],
        known_sketches: Mapping[str, Array],
        skip_bad: bool,
        kept: list[RowBlock],
        allow_namesakes: bool,
    ) -> None:
        self._allow_namesakes = allow_namesakes
        self._initial_schema = schema or Schema()
        self._by_path = sources if job.options.bag_from == "path" else ()
        updated = schema and update_schema(schema, job.options, has_points=bool(sources))
        self._schema = updated and with_path_root(updated, self._by_path)
        self._options = inherit_options(job.options, self._schema)
        self._job = replace(job, options=self._options)
        self._external_targets = read_target_names(job.options) if not schema and sources else ()
        self.waiting = deque(ScanItem(s, known_sketch=known_sketches.get(s.name)) for s in sources)
        self._has_several_sources, self._skip_bad, self._kept = len(sources) > 1, skip_bad, kept
        self._skipped: list[tuple[Source, str]] = []
        self._empty: list[tuple[Source, InputError]] = []
        self._records: list[SourceRecord] = []
        self._parts: list[Parts] = []
        # For each source: its parts' numbers of fragments, and each fragment's block, row and size.
        self._places: list[tuple[Array, Array, Array, Array]] = []
        self._numbered: list[NumberedSource] = []
        self._first_rows, self._n_rows = [np.empty(0, np.int64)], 0
        self._levels: dict[str, Vocabulary] = {}
        self._dtypes: set[np.dtype[np.generic]] = set()
        self._is_weighted = False
        self._source_of_id: dict[str, Source] = {}
        self._fields_seen: set[str] = set()
        self._notes: list[str] = []
        self._unseen: list[str] = []
        self._counts = Counter(dropped_rows=0, imputed_values=0)
        self._filtered = 0

    def read(self, workers: Workers | None, custom_tasks: CustomTasks | None) -> None:
        """Read the waiting sources, or stop early if the one that was to fix the schema is bad."""
        with ExitStack() as first:
            schema, table, notes = self._schema, None, list[str]()
            if schema is None:
                try:
                    table, schema, notes = self._infer_schema(first)
                except InputError as error:
                    self._leave_out(self.waiting.popleft(), error)
                    return

            def current_job() -> ScanJob:
                return replace(self._job, schema=self._schema or schema)

            progress = self._job.progress or (lambda rows: None)
            queue = ScanQueue(
                current_job, self.waiting, table, workers, custom_tasks, self._kept, progress
            )
            with closing(queue):
                try:
                    for scans in queue:
                        self.waiting.popleft()
                        try:
                            self._add(current_job(), scans, table, notes)
                        except InputError as error:
                            self._leave_out(scans.item, error)
                        if self._schema is None:
                            break
                        table, notes = None, []
                        first.close()
                except InputError:
                    queue.drain()
                    raise
                queue.drain()

    def _infer_schema(self, resources: ExitStack) -> tuple[SourceTable, Schema, list[str]]:
        self.waiting[0] = replace(self.waiting[0], is_first=True)
        source = self.waiting[0].source
        table = resources.enter_context(open_table(source, self._options, None))
        is_one_of_many = source.layout != "memory" and (source.listed or self._has_several_sources)
        self._levels.clear()
        options = options_for_points(self._options, table)
        schema, notes = infer_schema(table, options, is_one_of_many, self._external_targets)
        schema = with_path_root(_with_channels(schema, table, options), self._by_path)
        return replace(self._job, schema=schema).points_of(source, table), schema, notes

    def _skip(self, source: Source, error: InputError) -> None:
        if not self._skip_bad:
            raise error
        self._skipped.append((source, str(error)))

    def _add(
        self, job: ScanJob, scans: SourceScans, table: SourceTable | None, notes: list[str]
    ) -> None:
        """Take in a source as the tasks found it or, if they had any trouble, scan it here."""
        # The last source must have each new target that no other has had.
        required = [] if self.waiting or self._skip_bad else self._unseen_targets(job.schema)
        if scans.error is not None:
            raise scans.error
        if scans.is_custom and job.schema.compensate:
            raise no_matrix_error(scans.item.source.display_name)
        repeated: Sequence[str] = ()
        if scans.is_complete:
            try:
                self._add_from_tasks(job.schema, scans, required, notes)
                return
            except ScansDisagree as disagreement:
                repeated = disagreement.repeated
            except InputError:
                if scans.is_custom:
                    raise
        item = scans.item
        with self._undoing_levels(), nullcontext(table) if table else job.open(item) as opened:
            bind_columns(opened, job.schema, job.options, job.keep)
            for name in required:
                opened.lookup.require(name, "--target")
            if scans.is_custom:
                raise _disagreement_error(opened.display_name, repeated)
            direct = None if self._has_several_sources else job.use_directly(item, opened)
            scan = replace(direct or job.scan(item, opened, self._levels), in_driver=True)
            warnings = [] if direct else scan.summary.check(opened.display_name)
            own = SourceScans(item)
            record_result(TaskResult([scan.summary], job.staging.keep([scan])), [own], self._kept)
            fragments = Fragments(scan.summary.sizes, np.array([[len(scan.summary), 0]]))
            self._accept(job.schema, own, scan.summary, fragments, notes, warnings)
        if scans.is_unseen:
            self._unseen.append(item.source.display_name)

    @contextmanager
    def _undoing_levels(self) -> Iterator[None]:
        """Forget the categories that the block adds, if it raises `InputError`."""
        lengths = {name: len(levels) for name, levels in self._levels.items()}
        try:
            yield
        except InputError:
            for name, levels in self._levels.items():
                levels.truncate(lengths.get(name, 0))
            raise

    def _add_from_tasks(
        self, schema: Schema, scans: SourceScans, required: list[str], notes: list[str]
    ) -> None:
        summary, fragments = join_scans(scans.summaries, schema, scans.has_whole_bags)
        if not set(required) <= set(summary.field_names):
            raise ScansDisagree
        with self._undoing_levels():
            for name, texts in summary.levels.items():
                (levels := self._levels.setdefault(name, Vocabulary())).encode(texts)
                most = limits.EXTRA_LEVELS if name in schema.extras else limits.CATEGORY_LEVELS
                if len(levels) > most:
                    raise ScansDisagree
            warnings = scans.notes + summary.check(scans.item.source.display_name)
            self._accept(schema, scans, summary, fragments, notes, warnings)

    def _accept(
        self,
        schema: Schema,
        scans: SourceScans,
        summary: ScanSummary,
        fragments: Fragments,
        notes: list[str],
        warnings: list[str],
    ) -> None:
        """Record a source, with the `notes` on its schema and the `warnings` on its rows."""
        source = scans.item.source
        parts = summary.parts(len(self._records))
        bag_from = self._options.bag_from or schema.bag_from
        is_own = not self._allow_namesakes if summary.is_one_bag else summary.has_generated_ids
        if is_own and self._has_several_sources:
            self._reserve_ids(parts.ids, source, summary.has_generated_ids)
        schema = self._with_orders(schema, scans.item, summary)
        self._schema = replace(schema, kinds=dict(summary.kinds))
        self._fields_seen.update(summary.field_names)
        self._dtypes.add(summary.dtype)
        self._is_weighted |= summary.masses is not None
        self._counts.update(
            dropped_rows=summary.counts.dropped, imputed_values=summary.counts.imputed.total()
        )
        self._filtered += summary.counts.filtered
        self._notes += notes
        if schema.compensate and source.layout == "memory":
            self._notes.append(
                f"The study's points are compensated, and {source.display_name} has no spillover "
                "matrix. Its values are taken as compensated already."
            )
        if summary.unknown_columns:
            self._notes.append(
                "These columns are left out, because the study has no role for them: "
                f"{listing(summary.unknown_columns)}."
            )
        self._notes += warnings
        self._parts.append(parts)
        sketch = summary.sketch
        self._records.append(
            SourceRecord(
                source.name,
                source.stamp,
                parts.digest(),
                sketch.smallest,
                sketch.overlap,
                summary.has_generated_ids,
                summary.is_one_bag and bag_from != "folder",
            )
        )
        block, row = np.concatenate(scans.blocks), np.concatenate(scans.rows)
        order: slice | Array = slice(None)
        if (owners := fragments.owners) is None:
            self._places.append((constant(1, len(parts)), block, row, parts.sizes))
        else:
            order = np.argsort(owners, kind="stable")
            sizes = fragments.sizes[order]
            self._places.append((np.bincount(owners), block[order], row[order], sizes))
        if schema.numbered:
            counts, starts = fragments.scans.T
            self._first_rows.append(np.repeat(self._n_rows + starts, counts)[order])
            self._n_rows += (n_rows := summary.counts.total)
            self._numbered.append(NumberedSource(source, n_rows, summary.has_row_names))

    def _with_orders(self, schema: Schema, item: ScanItem, summary: ScanSummary) -> Schema:
        """Add the order of the classes of any target whose first values a later source brings."""
        known = (self._schema or schema).kinds
        new = [n for n in schema.targets if n not in known and summary.kinds.get(n) == "text"]
        if item.is_first or not new:
            return schema
        with suppress(InputError), replace(self._job, schema=schema).open(item) as table:
            columns = {name: table.lookup.find(name) for name in new}
            for batch in filter(len, table.read([*filter(None, columns.values())])):
                orders = CellParser(table, batch).orders(batch, columns)
                return replace(schema, orders={**orders, **schema.orders})
        return schema

    def _reserve_ids(self, ids: Array, source: Source, are_generated: bool) -> None:
        """Refuse a generated id that another source has, since their rows would be merged."""
        bag_from = self._options.bag_from or self._initial_schema.bag_from
        if (bag := next((bag for bag in ids if bag in self._source_of_id), None)) is not None:
            names = self._source_of_id[bag].display_name, source.display_name
            lack_ids = are_generated and not self._options.bag_from
            raise InputError(namesake_fault(*names, bag, bag_from, lack_ids))
        if bag_from != "folder":
            self._source_of_id.update(dict.fromkeys(ids, source))

    def _leave_out(self, item: ScanItem, error: InputError) -> None:
        """Set an empty part aside. One that had rows before may be caught half written."""
        if isinstance(error, EmptyPart) and item.known_sketch is None:
            self._empty.append((item.source, error))
        else:
            self._skip(item.source, error)

    def _unseen_targets(self, schema: Schema) -> list[str]:
        seen = {*self._initial_schema.targets, *self._fields_seen}
        return [name for name in schema.targets if name not in seen]

    def finish(self) -> Intake:
        """Return the result, once every source has been read or skipped."""
        schema = self._schema
        if not (self._records or (self._skip_bad and schema)):
            for source, error in self._empty:
                self._skip(source, error)
        elif names := [source.display_name for source, _ in self._empty]:
            self._notes.append(
                f"Passed over {counted(len(names), 'file')} with no rows: {listing(names)}."
            )
        if schema is not None and (unseen := self._unseen_targets(schema)):
            if self._records or not self._skipped:
                raise InputError(f"No file has the column {listing(unseen)}. Check --target.")
            schema = self._initial_schema
        kinds = {name: schema.kinds.get(name) for name in schema.fields} if schema else {}
        parts = Parts.concatenate(self._parts, kinds)
        self._parts.clear()
        for name in schema.categorical if schema else ():
            self._notes += category_warnings(name, self._levels.get(name, Vocabulary()).texts)
        targets = schema.targets if schema else ()
        self._notes += target_warnings({name: parts.fields[name] for name in targets})
        for name in schema.covariates if schema else ():
            self._notes += field_warnings(name, parts.fields[name])
        self._notes += id_case_warnings(parts.ids)
        if not self._allow_namesakes:
            self._notes += backup_warnings([record.name for record in self._records], parts)
        if schema and self._filtered and not len(parts):
            self._notes.append(
                f"None of the {counted(self._filtered, 'row')} passes --where {schema.where!r}."
            )
        if self._unseen:
            self._notes.append(
                f"This process read {counted(len(self._unseen), 'source')} itself "
                f"({listing(self._unseen, 3)}), which the workers could not open, or saw with "
                "another size or time. For them to read it, put the input on a shared file system "
                "at the same path, or at a URL for which they have credentials."
            )
        notes, take = list(dict.fromkeys(self._notes)), self._stored_parts(parts.ids)
        found = (self._records, self._skipped, notes, dict(self._counts))
        return Intake(schema, parts, *found, take, self._numbered)

    def _stored_parts(self, ids: Array) -> StoredParts:
        schema, places = self._schema or Schema(), self._places or [(np.empty(0, np.int32),) * 4]
        counts, block, row, size = (
            columns[0] if len(columns) == 1 else np.concatenate(columns)
            for columns in zip(*places, strict=True)
        )
        layout = PointLayout(
            schema.stored_numeric,
            tuple(dict.fromkeys([*schema.categorical, *schema.extras, *self._job.keep])),
            np.result_type(*self._dtypes or [np.float64]),
            self._is_weighted,
        )
        first = np.concatenate(self._first_rows) if schema.numbered else None
        return StoredParts(self._kept, ids, offsets_of(counts), block, row, size, layout, first)


def _with_channels(schema: Schema, table: SourceTable, options: ReadOptions) -> Schema:
    """Record how the first source was read, if it is an FCS file."""
    if not isinstance(table, ChannelTable):
        if options.compensate:
            raise no_matrix_error(table.display_name)
        return schema
    return replace(
        schema,
        compensate=options.compensate,
        channels=options.channels or "marker",
        detectors=table.detectors,
        divides_gains=True,
    )


def _disagreement_error(display_name: str, repeated: Sequence[str]) -> InputError:
    """Say why the summaries of a linked source's ranges do not add up."""
    if repeated:
        return InputError(
            f"{display_name}: the id {listing(repeated)} is repeated. Give each bag its own or, if "
            "a bag's rows are scattered, sort them or leave out --link."
        )
    return InputError(
        f"{display_name} has a column with too many categories, or a field with numbers for some "
        "bags and text for others. Leave the first out with --ignore, or give --categorical."
    )
