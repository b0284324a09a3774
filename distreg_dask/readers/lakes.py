"""Recognising the tables of data lakes, whose folders also hold files that are no longer live."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

from distreg_dask.readers.filesystems import is_local, is_outage, list_folder

DELTA = "a Delta table"
_ICEBERG_VERSION = re.compile(r"/(v\d+|\d+-[0-9a-f-]{36})(\.gz)?\.metadata\.json")
_MARKERS = ("_delta_log", ".hoodie", "metadata", ".hoodie_partition_metadata")
# What lies between a table and its files: keys, dates, Iceberg's data or Delta's random prefixes.
_INNER_FOLDER = re.compile(r".*=.*|[\d-]+|data|\w\w")


def find_lake_tables(filesystem: Any, paths: Iterable[str]) -> dict[str, str]:
    """Return the folders that some of their entries, among `paths`, show to be such tables.

    Each comes with what to call it. A Delta table may have the others' metadata too.
    """
    tables = {}
    for path in paths:
        folder, _, name = path.rpartition("/")
        if name == "_delta_log":
            tables[folder] = DELTA
        elif name == ".hoodie":
            tables.setdefault(folder, "a Hudi table")
        elif name.startswith(".hoodie_partition_metadata"):
            tables.setdefault(folder, "part of a Hudi table")
        elif name == "metadata" and any(map(_ICEBERG_VERSION.search, _entries(filesystem, path))):
            tables.setdefault(folder, "an Iceberg table")
    return tables


def lake_table_around(filesystem: Any, folder: str, is_listed: bool) -> dict[str, str]:
    """Do as `find_lake_tables` does, for the table of which a folder may be the whole or a part.

    `is_listed` says that the folder's own entries are known to show none. In a store each folder
    costs a request, so the search goes up only through names that a table's folders have.
    """
    place = PurePosixPath(posixpath.normpath(folder))
    if is_local(filesystem):
        marks = (str(above / name) for above in (place, *place.parents) for name in _MARKERS)
        tables = find_lake_tables(filesystem, filter(os.path.exists, marks))
    else:
        folders = [] if is_listed else [place]
        while _INNER_FOLDER.fullmatch(place.name) and place.parent.name:
            folders.append(place := place.parent)
        entries = (path for above in folders for path in _entries(filesystem, str(above)))
        tables = find_lake_tables(filesystem, entries)
    return {top: tables[top] for top in sorted(tables)[:1]}


def refusal(name: str, title: str) -> str:
    """Say why the files of a table cannot be read as they lie, and what to do."""
    remedy = (
        "Give the table's own folder, and choose rows with --where"
        if title == DELTA
        else "Export its rows to Parquet, or read them into a frame"
    )
    return f"{name} is {title}, whose files may hold deleted or outdated rows. {remedy}."


def _entries(filesystem: Any, folder: str) -> list[str]:
    try:
        return list(list_folder(filesystem, folder))
    except Exception as error:  # Each store has its own way to say that only files may be read.
        if is_outage(error):
            raise
        return []
