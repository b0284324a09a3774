"""Adding, changing and removing bags by hand. A call commits one data version, or nothing."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from distreg_dask.artifacts import catalogs
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import Table, is_among, pick, positions
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.pipeline.ingest import (
    change_plan,
    corrections,
    fields,
    file_matching,
    known_files,
    rolling,
    shard_writer,
)
from distreg_dask.pipeline.ingest.bag_columns import with_design_columns, with_times_read
from distreg_dask.pipeline.ingest.change_plan import Change, Mode
from distreg_dask.pipeline.ingest.links.linker import Linker
from distreg_dask.pipeline.ingest.staging import ShardStaging
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import (
    Intake,
    ReadOptions,
    Schema,
    Source,
    TargetTable,
    gather,
    read_targets,
)
from distreg_dask.readers.grouping.tasks import Rereading, Staging
from distreg_dask.runtime.budget import grouping_room, reading_threads
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_dask.runtime.memory import release_free_memory


@dataclass(frozen=True)
class AddResult:
    """What a change to the data did, counted in bags.

    Attributes
    ----------
    added, removed : int
        The bags that entered the study, and those that left it.
    replaced : int
        The bags whose points changed, as by `replace` or `append`.
    unchanged : int
        The bags that were read with the points that the study already has.
    relabelled : int
        The bags that kept their points, and had a target or covariate changed.
    repaired : int
        The bags whose stored points were damaged, and were written again.
    version, n_bags : int
        The version of the data afterwards, and its number of bags.
    skipped_files : list of dict
        The ``file`` and the ``error`` of each that a scheduled run could not use.
    roles : list of str
        The columns' roles, if this call set or changed them.
    waiting : int
        The study's bags that are not used as yet: open windows, and those with too few points.
    """

    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    removed: int = 0
    relabelled: int = 0
    repaired: int = 0
    version: int = 0
    n_bags: int = 0
    skipped_files: list[dict[str, str]] = field(default_factory=list)
    roles: list[str] = field(default_factory=list)
    waiting: int = 0

    @classmethod
    def of(cls, head: Catalog, change: Change, schema: Schema | None) -> AddResult:
        """Count what a change does to the points of `head`, which then has this `schema`."""
        known, remains = change.catalog_rows >= 0, change.total("size") > 0
        return cls(
            added=int((~known & remains).sum()),
            replaced=int((known & remains & ~change.same).sum()),
            unchanged=int(change.same.sum()),
            removed=int((known & ~remains).sum()),
            version=head.version,
            n_bags=len(head) + int(remains.sum() - known.sum()),
            roles=schema.describe() if schema and schema != head.schema else [],
        )


def add(
    run: Run,
    files: Sequence[Source],
    options: ReadOptions,
    mode: Mode = "add",
    dry_run: bool = False,
    prepare: Callable[[], None] = lambda: None,
    link: bool = False,
) -> AddResult:
    """Take in files, a table of targets, or both.

    `prepare` is called once the input is known to be good, before this process writes anything.
    With `link`, the files are Zarr stores whose points are left where they are.
    """
    head = catalogs.load(run.store)
    if mode == "add" and (head.roles.window or options.window):
        mode = "append"  # A window has all the rows of its time, whichever files they come in.
    sketches = known_files.sketches(head) if mode == "append" else {}
    staging = Rereading() if dry_run else None
    linker = Linker(run, head, dry_run) if link else None
    with read_sources(
        run, files, options, head.schema, False, sketches, staging=staging, linker=linker
    ) as intake:
        while True:
            result, catalog = _apply(run, head, intake, options, mode, dry_run, prepare, link)
            if catalog is None:
                return result
            if committed := commit(run, catalog, result):
                return committed
            newer = catalogs.load(run.store)
            if head.schema is None and newer.schema not in (None, intake.schema):
                break  # Another writer has fixed the columns' roles meanwhile.
            head = newer
    return add(run, files, options, mode, dry_run, prepare, link)


def remove(
    run: Run, ids: Sequence[str], before: object = None, missing_ok: bool = False
) -> AddResult:
    """Remove the bags with some `ids` or `before` some time, and any displaced points of theirs.

    If an id is unknown, none is removed, unless it is `missing_ok`.
    """
    wanted = np.array(list(dict.fromkeys(ids)), object)
    while True:
        head = catalogs.load(run.store)
        catalog_rows = positions(wanted, head.ids)
        is_known = (catalog_rows >= 0) | (positions(wanted, head.displaced_parts["id"]) >= 0)
        if len(unknown := wanted[~is_known]) and not missing_ok:
            raise InputError(
                f"The study lacks {counted(len(unknown), 'bag')} ({listing(unknown)}), so nothing "
                "was removed. Ids are text: check their spelling, and any leading zeros."
            )
        catalog = head.subset(~is_among(np.arange(len(head)), catalog_rows))
        if is_known.any():
            leaving = ~is_among(head.parts["ordinal"], catalog.ordinals)
            catalog = corrections.overrule_points(run.store, head, catalog, leaving, wanted)
        if before is not None:
            moment = head.roles.clock.moment(before, "--before")
            catalog = rolling.remove_before(run.store, catalog, moment)
        removed, waiting = len(head) - len(catalog), int(catalog.waiting.sum())
        result = AddResult(
            removed=removed, version=head.version, n_bags=len(catalog), waiting=waiting
        )
        if not (removed or is_known.any()):
            return result
        if committed := commit(run, catalog, result):
            return committed


@contextmanager
def read_sources(
    run: Run,
    files: Sequence[Source],
    options: ReadOptions,
    schema: Schema | None,
    skip_bad: bool = False,
    sketches: Mapping[str, Array] | None = None,
    *,
    keep: Sequence[str] = (),
    staging: Staging | None = None,
    linker: Linker | None = None,
    allow_namesakes: bool = False,
) -> Iterator[Intake]:
    """Run `gather` within the run's memory, with its progress and warnings reported.

    Until the block ends, the run has the executor that suits the input. If that is a cluster, its
    workers put the rows in `staging`: by default, in shards of the run's store.
    """
    with ExitStack() as stack:
        stack.callback(setattr, run, "executor", run.executor)
        workers = run.executor = run.executor_for_input(files) or run.executor
        threads = ThreadExecutor(workers.memory, reading_threads(workers))
        if workers.remote:
            staging = staging or ShardStaging(run.store, workers.memory)
        else:
            workers, staging = threads, None
        if linker is not None:  # This deletes the links that are written and not used.
            staging = ShardStaging(run.store, workers.memory)
        with run.monitor.progress("Reading", None) as report:
            rows_read, lock = 0, threading.Lock()

            def advance(rows: int) -> None:
                nonlocal rows_read
                threads.raise_if_cancelled()
                with lock:
                    report(rows_read := rows_read + rows)

            reading = gather(
                files,
                options,
                schema,
                skip_bad=skip_bad,
                keep=keep,
                known_sketches=sketches or {},
                memory=grouping_room(workers),
                progress=advance,
                workers=workers,
                staging=staging,
                custom_tasks=linker,
                allow_namesakes=allow_namesakes,
            )
            intake = stack.enter_context(reading)
        for note in intake.notes:
            run.warn(note)
        if run.executor.remote:
            release_free_memory()  # That of the tasks' summaries, which are now joined.
        yield intake


def warn_of_tables(run: Run, tables: Sequence[TargetTable]) -> None:
    """Pass on the warnings about some tables of targets, and name their rows that have no bag."""
    for note in (note for table in tables for note in table.notes):
        run.warn(note)
    if unmatched := [bag for table in tables for bag in table.unmatched]:
        rows = counted(len(unmatched), "row")
        run.warn(f"Skipped {rows} of targets with no bag: {listing(unmatched)}.")


def finish_fields(head: Catalog, catalog: Catalog) -> tuple[Catalog, int]:
    """Renumber the bags whose covariates differ from `head`'s, and count the relabelled ones.

    A time that a bag's rows give outranks any that a table does.
    """
    if (time := catalog.roles.time) and time in (of_rows := fields.aggregated(catalog)):
        catalog = fields.assign(catalog, catalog.ids, {time: of_rows[time]}, erase=False)
    relabelled = fields.differing(head, catalog, catalog.roles.fields)
    # A covariate is part of a bag's embedding, and a target is not.
    stale = fields.differing(head, catalog, catalog.roles.covariates)
    return fields.renumbered(catalog, stale), int(relabelled.sum())


def commit(run: Run, catalog: Catalog, result: AddResult) -> AddResult | None:
    """Commit a catalog, and return `result` with its version, or None if another writer won."""
    run.confirm()
    kinds = ("added", "replaced", "removed", "relabelled", "repaired")
    committed = catalogs.commit(run.store, catalog, {kind: getattr(result, kind) for kind in kinds})
    return None if committed is None else replace(result, version=committed.version)


def _apply(
    run: Run,
    head: Catalog,
    intake: Intake,
    options: ReadOptions,
    mode: Mode,
    dry_run: bool,
    prepare: Callable[[], None],
    link: bool,
) -> tuple[AddResult, Catalog | None]:
    """Apply rows that were read to `head`. Returns the catalog to commit, if anything changed."""
    if head.schema is None and intake.sources and not len(intake.parts):
        raise InputError(f"There is no bag to start the study with. {intake.notes[-1]}")
    catalog = with_times_read(replace(head, schema=_merged_schema(head, intake)), head.roles)
    files = known_files.describe(intake)
    revised = files.take(file_matching.revised(run, catalog, intake, files))
    outdated = known_files.outdated(catalog, revised, set(files["name"]))
    change = change_plan.plan(catalog, intake.parts, files, mode, outdated)
    if link:
        change.require_one_store(files["name"])
    new, remains = change.new, change.total("size") > 0
    values = fields.by_bag(
        intake.parts, new["part"], new["bag"], len(change.ids), catalog.roles, files["name"]
    )
    table = None
    if options.targets is not None:
        untouched = np.delete(catalog.ids, change.catalog_rows[change.catalog_rows >= 0])
        ids, was_bag = [*untouched, *change.ids[remains]], partial(rolling.are_expired, head)
        files_by_bag = partial(known_files.files_by_bag, head, intake)
        table = read_targets(options, catalog.schema, ids, was_bag, files_by_bag)
        warn_of_tables(run, [table])
        catalog = replace(catalog, schema=table.extend(catalog.roles))
    result = AddResult.of(head, change, catalog.schema)
    if mode == "append" and catalog.roles.window and result.replaced and not revised.height:
        run.note(
            f"The rows join those that the study has in {counted(result.replaced, 'window')}. If "
            "they repeat or correct those, add the windows' rows again, whole, with --replace."
        )
    if dry_run:
        return result, None

    prepare()
    repaired = shard_writer.repairable(run, catalog, change)
    catalog = shard_writer.apply(run, catalog, change, intake.take, repaired)
    catalog = _with_fields(catalog, pick(change.ids, remains), values.pick(remains), table)
    catalog = with_design_columns(run, catalog, head.roles)
    catalog = corrections.overrule_fields(head, catalog)
    if mode == "replace":
        replaced = change.ids[(change.catalog_rows >= 0) & ~change.same]
        leaving = is_among(head.parts["ordinal"], head.ordinals[head.rows_of(replaced)])
        catalog = corrections.overrule_points(run.store, head, catalog, leaving, replaced)
    catalog, relabelled = finish_fields(head, catalog)
    catalog = replace(catalog, sources=known_files.updated(head, files, outdated))
    catalog = rolling.close_windows(head, catalog)
    waiting = int(catalog.waiting.sum())
    result = replace(result, relabelled=relabelled, repaired=int(repaired.sum()), waiting=waiting)
    changed = known_files.any_unknown(head, files) or catalog.identity() != head.identity()
    return result, catalog if changed else None


def _merged_schema(head: Catalog, intake: Intake) -> Schema | None:
    """Return the roles as read, with any fields that another writer has added meanwhile."""
    schema, other = intake.schema, head.roles
    if schema is None:
        return head.schema
    return replace(
        schema,
        targets=tuple(dict.fromkeys(other.targets + schema.targets)),
        covariates=tuple(dict.fromkeys(other.covariates + schema.covariates)),
        kinds={**schema.kinds, **other.kinds},
        group=schema.group or other.group,
        bag_weight=schema.bag_weight or other.bag_weight,
        time=schema.time or other.time,
    )


def _with_fields(catalog: Catalog, ids: Array, values: Table, table: TargetTable | None) -> Catalog:
    """Give bags the `values` that came with their points, and then those of a table of targets."""
    if means := fields.aggregated(catalog):
        means = means.take(catalog.rows_of(ids))
    catalog = fields.assign(catalog, ids, values | means, erase=False)
    return catalog if table is None else fields.assign(catalog, table.ids, table.fields, erase=True)
