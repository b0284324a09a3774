"""Add, change and remove bags. Each call commits one version of the data, or nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from distreg_dask.artifacts import catalogs
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import Table, positions
from distreg_dask.errors import InputError, counted, listing, without_secrets
from distreg_dask.pipeline.ingest import (
    change_plan,
    fields,
    file_matching,
    known_files,
    shard_writer,
)
from distreg_dask.pipeline.ingest.change_plan import Change, FileRefused, Mode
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

_GROUPING_BYTES = 512 << 20


@dataclass(frozen=True)
class AddResult:
    """What a change to the data did, counted in bags.

    Attributes
    ----------
    replaced : had their points changed, by `replace` or `append`
    unchanged : were read, with the points that the study has
    relabelled : kept their points, and had a target or covariate changed
    repaired : had damaged points, which were written again
    version : of the data afterwards
    skipped_files : the ``file`` and the ``error`` of each that a scheduled run left out
    roles : the columns' roles, if this call set or changed them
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


def add(
    run: Run,
    files: Sequence[Source],
    options: ReadOptions,
    mode: Mode = "add",
    dry_run: bool = False,
    prepare: Callable[[], None] = lambda: None,
) -> AddResult:
    """Take in files, a table of targets, or both.

    ``refresh`` reads only files that are new or changed, lets a changed one replace its own rows,
    and skips a bad one. `prepare` is called once the input is known to be good, before any write.
    """
    head = catalogs.load(run.store)
    wanted = known_files.unread(head, files) if mode == "refresh" else files
    with ExitStack() as stack:
        with run.monitor.progress("Reading", None) as report:
            rows_read = 0

            def advance(rows: int) -> None:
                nonlocal rows_read
                report(rows_read := rows_read + rows)

            reading = gather(
                wanted,
                options,
                head.schema,
                skip_bad=mode == "refresh",
                known_sketches=known_files.sketches(head) if mode == "append" else {},
                memory=min(_GROUPING_BYTES, run.executor.memory // 4),
                progress=advance,
            )
            intake = stack.enter_context(reading)
        for note in intake.notes:
            run.warn(note)
        addition = _Addition(run, intake, options, mode, {source.name for source in files})
        while True:
            result, catalog = addition.attempt(head, dry_run, prepare)
            if catalog is None or _commit(run, catalog, result):
                return replace(result, version=head.version + (catalog is not None))
            newer = catalogs.load(run.store)
            if head.schema is None and newer.schema not in (None, intake.schema):
                break  # Another writer has fixed the columns' roles meanwhile.
            head = newer
    return add(run, files, options, mode, dry_run, prepare)


def remove(run: Run, ids: Sequence[str]) -> AddResult:
    """Remove bags. An id that is no bag is an error, and then none is removed."""
    wanted = np.array(list(dict.fromkeys(ids)), object)
    while True:
        head = catalogs.load(run.store)
        catalog_rows = positions(wanted, head.ids)
        if (catalog_rows < 0).any():
            unknown = wanted[catalog_rows < 0]
            raise InputError(
                f"The study lacks {counted(len(unknown), 'bag')} ({listing(unknown)}), so nothing "
                "was removed. Ids are text: check their spelling, and any leading zeros."
            )
        catalog = head.subset(np.setdiff1d(np.arange(len(head)), catalog_rows))
        result = AddResult(removed=len(wanted), version=head.version, n_bags=len(catalog))
        if not len(wanted):
            return result
        if _commit(run, catalog, result):
            return replace(result, version=head.version + 1)


def _commit(run: Run, catalog: Catalog, result: AddResult) -> bool:
    run.confirm()
    kinds = ("added", "replaced", "removed", "relabelled", "repaired")
    return catalogs.commit(run.store, catalog, {k: getattr(result, k) for k in kinds}) is not None


def _with_fields(catalog: Catalog, ids: Array, values: Table, table: TargetTable | None) -> Catalog:
    """Give bags the `values` that came with their points, and then those of a table of targets."""
    means = fields.aggregated(catalog).take(positions(ids, catalog.ids))
    catalog = fields.assign(catalog, ids, values | means, erase=False)
    return catalog if table is None else fields.assign(catalog, table.ids, table.fields, erase=True)


class _Addition:
    """Rows that were read once, to be set against whichever version is the newest."""

    def __init__(
        self, run: Run, intake: Intake, options: ReadOptions, mode: Mode, present: set[str]
    ) -> None:
        self.run, self.intake, self.options, self.mode = run, intake, options, mode
        self.present = present
        self.files = known_files.describe(intake)
        self.refused: dict[int, str] = {}

    def attempt(
        self, head: Catalog, dry_run: bool, prepare: Callable[[], None]
    ) -> tuple[AddResult, Catalog | None]:
        """The result, and the catalog to commit if anything has changed."""
        catalog = replace(head, schema=self._schema(head))
        change, values, files, dropped = self._plan(catalog)
        skipped = self._skipped()
        errors = [{"file": name, "error": message} for name, _, message in skipped]
        known, remains = change.catalog_rows >= 0, change.total("size") > 0
        untouched = np.delete(catalog.ids, change.catalog_rows[known])
        ids = np.concatenate([untouched, change.ids[remains]])
        table = self._targets(catalog, ids, errors)
        if table is not None:
            catalog = replace(catalog, schema=table.extend(catalog.roles))
        result = AddResult(
            added=int((~known & remains).sum()),
            replaced=int((known & remains & ~change.same).sum()),
            unchanged=int(change.same.sum()),
            removed=int((known & ~remains).sum()),
            n_bags=len(ids),
            skipped_files=errors,
            roles=catalog.roles.describe() if catalog.schema != head.schema else [],
        )
        if dry_run:
            return result, None

        prepare()
        repaired = shard_writer.repairable(self.run, catalog, change)
        catalog = shard_writer.apply(self.run, catalog, change, self.intake, repaired)
        catalog = _with_fields(catalog, change.ids[remains], values.take(remains), table)
        relabelled = fields.differing(head, catalog, catalog.roles.fields)
        result = replace(result, relabelled=int(relabelled.sum()), repaired=int(repaired.sum()))
        # A covariate is part of a bag's embedding, and a target is not.
        stale = fields.differing(head, catalog, catalog.roles.covariates)
        noted = known_files.updated(head, files, known_files.refusals(skipped), dropped)
        catalog = replace(fields.renumbered(catalog, stale), sources=noted)

        # A scheduled run notes every file that it tried, so as not to read it again.
        tried = self.mode == "refresh" and bool(len(self.files["name"]) or skipped)
        changed = (
            tried or known_files.any_unknown(head, files) or catalog.identity() != head.identity()
        )
        return result, catalog if changed else None

    def _skipped(self) -> list[tuple[str, str, str]]:
        """The name, stamp and fault of each file that is left out."""
        names, stamps = self.files["name"], self.files["stamp"]
        unread = [(source.name, source.stamp, fault) for source, fault in self.intake.skipped]
        return unread + [(names[file], stamps[file], fault) for file, fault in self.refused.items()]

    def _schema(self, head: Catalog) -> Schema | None:
        """The roles as read, with any targets that another writer has brought meanwhile."""
        schema, other = self.intake.schema, head.roles
        if schema is None:
            return head.schema
        return replace(
            schema,
            targets=tuple(dict.fromkeys(other.targets + schema.targets)),
            covariates=tuple(dict.fromkeys(other.covariates + schema.covariates)),
            kinds={**schema.kinds, **other.kinds},
        )

    def _plan(self, catalog: Catalog) -> tuple[Change, Table, Table, Array]:
        """The change, its bags' fields, the files that count, and the contents that they oust."""
        parts = self.intake.parts
        revised = file_matching.revised(self.run, catalog, self.intake, self.files)
        while True:
            good = ~np.isin(np.arange(len(revised)), list(self.refused))
            ousting = good & (revised | (self.mode == "refresh"))
            dropped = known_files.outdated(catalog, self.files.take(ousting), self.present)
            try:
                change = change_plan.plan(
                    catalog, parts, self.files, self.mode, dropped, np.flatnonzero(~good)
                )
                new, count = change.new, len(change.ids)
                values = fields.by_bag(
                    parts, new["part"], new["bag"], count, catalog.roles, self.files["name"]
                )
            except FileRefused as error:
                if self.mode != "refresh" or error.file in self.refused:
                    raise
                self.refused[error.file] = str(error)
            else:
                return change, values, self.files.take(good), dropped

    def _targets(
        self, catalog: Catalog, ids: Array, errors: list[dict[str, str]]
    ) -> TargetTable | None:
        options = self.options
        if options.targets is None or (self.mode == "refresh" and not len(ids)):
            return None
        if self.mode == "refresh" and (errors or (catalog.sources["error"] != "").any()):
            options = replace(options, unmatched="skip")  # Their bags may be in the skipped files.
        try:
            table = read_targets(options, catalog.schema, ids)
        except InputError as error:
            if self.mode != "refresh" or not catalog.roles.targets:
                raise
            errors.append({"file": without_secrets(str(options.targets)), "error": str(error)})
            return None
        for note in table.notes:
            self.run.warn(note)
        if table.unmatched:
            rows = counted(len(table.unmatched), "row")
            self.run.warn(f"Skipped {rows} of targets with no bag: {listing(table.unmatched)}.")
        return table
