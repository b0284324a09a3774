"""Reading the tables of targets that a run follows, each on its own."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from io import BufferedReader
from typing import cast

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError
from distreg_dask.pipeline.ingest.add_remove import warn_of_tables
from distreg_dask.pipeline.ingest.rolling import are_expired
from distreg_dask.pipeline.ingest.statements import hash_values
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import ReadOptions, Schema, Source, TargetTable, read_targets
from distreg_dask.readers.events.ids import window_starts
from distreg_dask.readers.filesystems import is_outage
from distreg_dask.readers.sources import describe_error
from distreg_dask.readers.targets import FilesByBag
from distreg_dask.refresh.deliveries.labels import StatedFields
from distreg_dask.refresh.deliveries.tracking import (
    Differences,
    FileTracker,
    TrackedFile,
    find_renamed,
)


@dataclass(eq=False)
class LabelTables:
    """The tables that could be read, oldest first, and the roles that they give the study.

    Attributes
    ----------
    read, deleted : the numbers of those files, and of the files that have just gone
    copied : the numbers of the files of which a new one is a copy
    errors : by name, why each of the others cannot be used
    """

    schema: Schema
    stated: list[StatedFields] = field(default_factory=list)
    read: set[int] = field(default_factory=set)
    deleted: set[int] = field(default_factory=set)
    copied: set[int] = field(default_factory=set)
    errors: dict[str, str] = field(default_factory=dict)


def read_label_files(
    run: Run,
    head: Catalog,
    schema: Schema,
    ids: Array,
    options: ReadOptions,
    tracker: FileTracker,
    differences: Differences,
    files_by_bag: FilesByBag,
) -> LabelTables:
    """Read the tables for the bags `ids`, and record in the `tracker` those that can be used."""
    settled = _settled_tables(head, schema, ids, differences)
    tables, was_bag, unseen = LabelTables(schema), _former_bags(head), list[TargetTable]()
    known = {file.digest: file.number for file in tracker if file.kind == "labels"}

    def age(entry: tuple[Source, TrackedFile | None, str]) -> tuple[bool, float]:
        source, file, digest = entry
        is_new = digest not in known
        return is_new, source.modified() if is_new or file is None else file.number

    for source, file, digest in sorted(_identify(differences, tables.errors), key=age):
        if file is not None and file.decided("rejected", digest):
            file.stamp, file.state = source.stamp, "present"
            continue
        if file in settled:
            continue
        # Rows with no bag are an error only the first time.
        unmatched = "skip" if digest in known else options.unmatched
        try:
            its_options = replace(options, targets=source, unmatched=unmatched)
            table = read_targets(its_options, tables.schema, ids, was_bag, files_by_bag)
        except InputError as error:
            tables.errors[source.name] = str(error)
            continue
        file = file or tracker.new("labels", source.name, differences.path_of(source))
        if digest not in known:
            unseen.append(table)
        elif digest != file.digest:
            tables.copied.add(known[digest])
        file.stamp, file.digest, file.state = source.stamp, digest, "present"
        if schema.window:
            starts = window_starts([*table.ids, *table.unmatched, *table.former])
            file.first, file.last = np.fmin.reduce(starts), np.fmax.reduce(starts)
            file.read_in = head.version + 1
        file.clear_decision()
        origins = np.full(len(table.ids), file.number)
        tables.stated.append(StatedFields(table.ids, origins, table.fields, is_table=True))
        tables.schema = table.extend(tables.schema)
        tables.read.add(file.number)

    warn_of_tables(run, unseen)
    for file in differences.unclaimed:
        if file.state != "kept":
            file.state = "gone"
            tables.deleted.add(file.number)
    return tables


def _settled_tables(
    head: Catalog, schema: Schema, ids: Array, differences: Differences
) -> set[TrackedFile]:
    """Return the tables for windows that can say nothing new, so that a run need not read them.

    They are unchanged, and span no window that got rows since they were read. If any table was
    corrected or deleted, none is settled, since another may now have the last word.
    """
    corrected = any(file for _, file in differences.changed) or differences.just_left
    if not schema.window or corrected or schema.fields != head.roles.fields:
        return set()
    new = window_starts(ids[head.rows_of(ids) < 0])
    owners = np.searchsorted(head.ordinals, head.parts["ordinal"])
    starts = np.concatenate([new, head.times[owners]])
    since = np.concatenate([np.full(len(new), head.version + 1), head.parts["since"]])
    order = np.argsort(starts)
    starts, since = starts[order], since[order]

    def is_settled(file: TrackedFile) -> bool:
        spanned = slice(
            np.searchsorted(starts, file.first), starts.searchsorted(file.last, "right")
        )
        return file.read_in >= int(since[spanned].max(initial=0))

    return {file for _, file in differences.listed if file is not None and is_settled(file)}


def _identify(
    differences: Differences, errors: dict[str, str]
) -> Iterator[tuple[Source, TrackedFile | None, str]]:
    """Yield each table with the file that had its name or else its content, and its digest."""
    renamed = find_renamed(differences.missing)
    for source, file in differences.listed:
        try:
            digest = file.digest if file and file.stamp == source.stamp else _digest(source)
        except OSError as error:
            if is_outage(error):
                raise
            errors[source.name] = f"It cannot be read ({describe_error(error, source.name)})."
            continue
        yield source, file or differences.claim(source, renamed.get(digest)), digest


def _former_bags(head: Catalog) -> Callable[[Array], Array]:
    """Return a function that masks the ids of bags which the study has had."""
    removed = np.concatenate([head.overruled["id"], head.displaced_parts["id"]])
    hashes = np.concatenate([head.statements["bag"], hash_values(removed)])
    return lambda ids: np.isin(hash_values(ids), hashes) | are_expired(head, ids)


def _digest(source: Source) -> str:
    if source.layout != "file":
        return source.stamp
    with source.open() as file:
        return hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()
