"""Reading the tables of targets that a run follows, each on its own."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError
from distreg_dask.pipeline.ingest.add_remove import warn_of_table
from distreg_dask.pipeline.ingest.statements import hash_values
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import ReadOptions, Schema, Source, TargetTable, read_targets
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
) -> LabelTables:
    """Read every table for the bags `ids`, and record in the `tracker` those that can be used."""
    tables, renamed = LabelTables(schema), find_renamed(differences.missing)
    claimed = {file for _, file in differences.listed}
    digests = {file.digest: file.number for file in tracker if file.kind == "labels"}
    found: list[tuple[tuple[bool, float], Source, TrackedFile | None, str]] = []
    for source, file in differences.listed:
        try:
            digest = file.digest if file and file.stamp == source.stamp else _digest(source)
        except PermissionError as error:
            tables.errors[source.name] = f"It cannot be read ({error}). Check its permissions."
            continue
        if file is None and digest in renamed and renamed[digest] not in claimed:
            claimed.add(file := renamed[digest])
            file.name, file.path = source.name, differences.path_of(source)
        is_new = file is None or (file.digest != digest and digest not in digests)
        age = source.modified() if is_new or file is None else file.number
        found.append(((is_new and digest not in digests, age), source, file, digest))

    for (is_new, _), source, file, digest in sorted(found, key=lambda entry: entry[0]):
        if file is not None and file.decided("rejected", digest):
            file.stamp, file.state = source.stamp, "present"
            continue
        try:
            table = _read(head, source, options, tables.schema, ids, strict=is_new)
        except InputError as error:
            tables.errors[source.name] = str(error)
            continue
        if is_new:
            warn_of_table(run, table)
        file = file or tracker.new("labels", source.name, differences.path_of(source))
        if file.digest != digest and digest in digests:
            tables.copied.add(digests[digest])
        file.stamp, file.digest, file.state = source.stamp, digest, "present"
        file.clear_decision()
        origins = np.full(len(table.ids), file.number)
        tables.stated.append(StatedFields(table.ids, origins, table.fields, is_table=True))
        tables.schema = table.extend(tables.schema)
        tables.read.add(file.number)

    for file in differences.missing:
        if file not in claimed and file.state != "kept":
            file.state = "gone"
            tables.deleted.add(file.number)
    return tables


def _read(
    head: Catalog, source: Source, options: ReadOptions, schema: Schema, ids: Array, strict: bool
) -> TargetTable:
    """Read one table. A row for a bag that the study once had is no error, and is left out."""
    options = replace(options, targets=source)
    table = read_targets(replace(options, unmatched="skip"), schema, ids)
    unmatched = np.array(table.unmatched, object)
    former = np.concatenate([head.overruled["id"], head.displaced_parts["id"]])
    was_bag = np.isin(
        hash_values(unmatched), np.concatenate([head.statements["bag"], hash_values(former)])
    )
    if strict and options.unmatched == "error" and not was_bag.all():
        read_targets(options, schema, [*ids, *unmatched[was_bag]])  # This raises the error.
    return replace(table, unmatched=tuple(unmatched[~was_bag]))


def _digest(source: Source) -> str:
    if source.layout != "file":
        return source.stamp
    digest = xxhash.xxh3_128()
    with source.open() as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
