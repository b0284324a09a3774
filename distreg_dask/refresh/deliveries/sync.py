"""One run's update of the data: read what has changed, apply it, and commit one version."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from distreg_dask.artifacts import catalogs, service
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.config import Config
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import positions
from distreg_dask.errors import InputError, counted
from distreg_dask.pipeline.ingest import displaced, known_files, rolling
from distreg_dask.pipeline.ingest.add_remove import AddResult, commit, finish_fields, read_sources
from distreg_dask.pipeline.ingest.bag_columns import with_design_columns, with_times_read
from distreg_dask.pipeline.ingest.links.linker import Linker
from distreg_dask.pipeline.ingest.statements import in_force
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import Intake, ReadOptions, Source
from distreg_dask.readers.sources import Listing
from distreg_dask.readers.targets import FilesByBag, read_target_names
from distreg_dask.refresh.deliveries import labels
from distreg_dask.refresh.deliveries.label_files import LabelTables, read_label_files
from distreg_dask.refresh.deliveries.labels import StatedFields
from distreg_dask.refresh.deliveries.points import PointsPlanner, PointsUpdate
from distreg_dask.refresh.deliveries.tracking import FileTracker, TrackedFile
from distreg_storage import DamagedError

_NO_ROWS = "empty"  # The digest of a file that has never had rows.


@dataclass(frozen=True, eq=False)
class Inbox:
    """The files of points and the tables of targets that are there, and how to read them."""

    points: Listing
    labels: Listing
    options: ReadOptions


def synchronise(
    run: Run, head: Catalog, inbox: Inbox, config: Config, prepare: Callable[[], None]
) -> AddResult:
    """Bring the study's data, whose newest version is `head`, up to date with an inbox.

    `prepare` is called before anything is written. The result's ``skipped_files`` has every file
    that is there and cannot be used, each of which is tried again by the next run.
    """
    while True:
        result, catalog = _Update(run, head, inbox, config).make(prepare)
        if catalog is None:
            return result
        if committed := commit(run, catalog, result):
            return committed
        head = catalogs.load(run.store)


class _Update:
    """An attempt at the version that follows `head`."""

    def __init__(self, run: Run, head: Catalog, inbox: Inbox, config: Config) -> None:
        self.run, self.stored, self.inbox, self.config = run, head, inbox, config
        self.mirror = config.data.sync == "mirror"
        self.tracker = FileTracker(head)
        self.head = self.tracker.adopt(head, inbox.points, config.data.files, self.mirror)
        self.points = self.tracker.compare("points", inbox.points)
        self.labels = self.tracker.compare("labels", inbox.labels)
        self.errors = inbox.points.faults | inbox.labels.faults

    def make(self, prepare: Callable[[], None]) -> tuple[AddResult, Catalog | None]:
        """Return the result, and the catalog to commit if anything has changed."""
        head, run = self.head, self.run
        linker = Linker(run, head) if self.config.data.link else None
        sources, options = self._to_read(), self._options()
        with read_sources(
            run, sources, options, head.schema, True, linker=linker, allow_namesakes=True
        ) as intake:
            self.errors |= {source.name: reason for source, reason in intake.skipped}
            read = {record.name for record in intake.sources}
            self._settle_empty({source.name for source in sources} - read - self.errors.keys())
            catalog = with_times_read(
                replace(head, schema=intake.schema or head.schema), head.roles
            )
            planner = PointsPlanner(
                run, catalog, intake, self.tracker, self.points, self.config.data
            )
            plan = planner.plan(
                self.config.checks.max_removed, options.bag_from or catalog.roles.bag_from
            )
            change = plan.change
            self.errors |= planner.skipped
            untouched = np.delete(head.ids, change.catalog_rows[change.catalog_rows >= 0])
            ids = np.concatenate([untouched, change.ids[change.total("size") > 0]])
            left_out = read - {arrival.source.name for arrival in plan.arrivals}
            files = cache(partial(known_files.files_by_bag, head, intake, left_out))
            # A file that takes over the name of a bag is another sample, with a label of its own.
            has_new_bags = bool((change.catalog_rows < 0).any()) or any(
                arrival.is_named_bag and not arrival.predecessor for arrival in plan.arrivals
            )
            tables = self._read_labels(catalog, ids, has_new_bags, files)
            if not head.version and not len(ids):
                return AddResult(skipped_files=self._skipped()), None
            prepare()
            update = planner.apply(plan)

        catalog = replace(update.catalog, schema=tables.schema)
        catalog = self._with_fields(catalog, intake, update, tables)
        if head.schema is not None:
            catalog = with_design_columns(run, catalog, head.roles)
        catalog, relabelled = finish_fields(head, catalog)
        result = AddResult.of(head, change, catalog.schema)
        result = replace(
            result, relabelled=relabelled, repaired=update.repaired, skipped_files=self._skipped()
        )
        catalog, result = self._as_of_now(catalog, result)
        state, catalog = self._service(), self.tracker.store(catalog)
        # While a breach stands, `distreg reject` may need all that was displaced.
        keep_seconds = self.config.data.keep_removed.total_seconds()
        oldest = 0 if state.breaches else time.time() - keep_seconds
        has_news = self._has_news(catalog, bool(intake.sources or plan.deleted))
        if not has_news and not displaced.has_expired(catalog, oldest):
            return result, None
        return result, displaced.expire(catalog, oldest, state.version)

    def _settle_empty(self, names: set[str]) -> None:
        """Follow the parts with no rows, so as to name them once. One that had rows is an error."""
        for source, file in self.points.changed:
            if source.name not in names:
                continue
            if file is not None and file.digest != _NO_ROWS:  # It may be half written.
                self.errors[source.name] = f"{source.display_name} has no rows."
                continue
            file = file or self.tracker.new("points", source.name, self.points.path_of(source))
            file.stamp, file.digest, file.state = source.stamp, _NO_ROWS, "present"

    def _as_of_now(self, catalog: Catalog, result: AddResult) -> tuple[Catalog, AddResult]:
        """Close the windows that are over, and remove the bags that are too old."""
        head, store, keep = self.head, self.run.store, self.config.data.keep
        whole = rolling.close_windows(head, catalog)
        catalog = rolling.without_expired(store, head, whole)
        if keep is not None:
            catalog = rolling.remove_before(store, catalog, rolling.start_of_kept(catalog, keep))
        if len(catalog) < len(whole):
            gone = whole.ids[positions(whole.ordinals, catalog.ordinals) < 0]
            if n_new := int(np.sum(head.rows_of(gone) < 0)):
                self.run.note(f"Left out {counted(n_new, 'bag')} whose time is no longer kept.")
            removed = result.removed + len(gone) - n_new
            result = replace(result, added=result.added - n_new, removed=removed)
        return catalog, replace(result, n_bags=len(catalog), waiting=int(catalog.waiting.sum()))

    def _has_news(self, catalog: Catalog, points_changed: bool) -> bool:
        """Return whether a catalog is worth a version.

        Starting to follow files that were added by hand, or by an earlier release, is not.
        """
        has_decisions = any(file.decision for file in self.tracker)
        if len(self.stored.files["number"]) or points_changed or has_decisions:
            return catalog.fingerprint() != self.stored.fingerprint()
        return catalog.identity() != self.head.identity()

    def _to_read(self) -> list[Source]:
        """Return the changed files, and the others on which a change may bear.

        Those are the files that contradicted a changed one and, if rows may leave, the files that
        have copies of rows.
        """
        changed, deleted = self.points.changed, self.points.just_left if self.mirror else []
        names = {source.name for source, _ in changed}
        revised = {file.number for file in (*(file for _, file in changed), *deleted) if file}
        # The rows of a linked store leave with it, even in an inbox.
        is_unlinked = self.config.data.link and self.points.just_left
        rows_may_leave = revised or (self.mirror and self.points.missing) or is_unlinked

        def is_affected(file: TrackedFile) -> bool:
            if file.decision == "refused":
                return file.contradicts in revised
            return bool(rows_may_leave) and file.shares

        return [
            source
            for source, file in self.points.listed
            if source.name in names or (file is not None and is_affected(file))
        ]

    def _options(self) -> ReadOptions:
        """Return the options for points, which look at a table only to learn its targets' names."""
        options, tables = self.inbox.options, self.inbox.labels.sources
        for index, source in enumerate(tables):
            options = replace(options, targets=source)
            try:
                if self.head.schema is None:
                    read_target_names(options)
                break
            except InputError:
                if index == len(tables) - 1:
                    raise
        return options

    def _read_labels(
        self, catalog: Catalog, ids: Array, has_new_bags: bool, files: FilesByBag
    ) -> LabelTables:
        differences, options = self.labels, self.inbox.options
        is_stale = (
            has_new_bags
            or catalog.roles.design != self.head.roles.design
            or differences.changed
            or differences.just_left
            or (self.mirror and differences.missing)
        )
        if not (differences.listed and len(ids) and is_stale):
            return LabelTables(catalog.roles)
        if self.errors or any(
            file.decision in ("held", "refused", "rejected") for file in self.tracker
        ):
            options = replace(options, unmatched="skip")  # Their bags may be in those files.
        tables = read_label_files(
            self.run, self.head, catalog.roles, ids, options, self.tracker, differences, files
        )
        if tables.errors and not tables.schema.targets:  # The fault is likely to be in the config.
            raise InputError(next(iter(tables.errors.values())))
        self.errors |= tables.errors
        return tables

    def _with_fields(
        self, catalog: Catalog, intake: Intake, update: PointsUpdate, tables: LabelTables
    ) -> Catalog:
        head, parts, roles = self.head, intake.parts, catalog.roles
        catalog = labels.keep_fields_of_removed(head, catalog, update.removed_by)
        catalog = labels.apply_aggregates(head, catalog, update.change.ids)
        taken = update.origins > 0
        columns = {n: each[taken] for n, each in parts.fields.items() if n not in roles.aggregates}
        stated = [StatedFields(parts.ids[taken], update.origins[taken], columns, is_table=False)]
        if not (update.taken or tables.read or tables.deleted):
            return catalog
        catalog = labels.apply_fields(
            head,
            catalog,
            stated + tables.stated,
            read=update.taken | tables.read,
            related=update.related | tables.copied,
            retracting=tables.read | tables.deleted if self.mirror else (),
            tables=[f.number for f in self.tracker if f.kind == "labels" and f.state == "present"],
        )
        # What a deleted file said is remembered only for as long as it stands.
        statements = catalog.statements
        gone = np.isin(statements["origin"], [f.number for f in self.tracker if f.state == "gone"])
        gone[gone] = in_force(catalog, statements.take(gone)) < 0
        return replace(catalog, statements=statements.take(~gone))

    def _skipped(self) -> list[dict[str, str]]:
        refused = {
            f.name: f.reason
            for f in self.tracker
            if (f.decision, f.state) == ("refused", "present")
        }
        return [
            {"file": name, "error": text} for name, text in sorted((refused | self.errors).items())
        ]

    def _service(self) -> service.Service:
        try:
            return service.read(self.run.store)
        except DamagedError:
            return service.Service()
