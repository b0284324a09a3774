"""Recognising the tables of data lakes, whose folders also hold files that are no longer live."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from distreg_dask.readers.filesystems import list_folder

DELTA = "a Delta table"
_ICEBERG_VERSION = re.compile(r"/(v\d+|\d+-[0-9a-f-]{36})(\.gz)?\.metadata\.json")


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
        elif name == "metadata" and any(map(_ICEBERG_VERSION.search, _entries(filesystem, path))):
            tables.setdefault(folder, "an Iceberg table")
    return tables


def lake_table_above(filesystem: Any, folder: str) -> dict[str, str]:
    """Do as `find_lake_tables` does, for the table of which a folder may be a part."""
    top = folder
    while "=" in posixpath.basename(top):
        top = posixpath.dirname(top)
    tables = find_lake_tables(filesystem, _entries(filesystem, top)) if top != folder else {}
    if posixpath.basename(top) == "data":  # Iceberg keeps its files there, beside its metadata.
        tables |= find_lake_tables(filesystem, [f"{posixpath.dirname(top)}/metadata"])
    return tables


def refusal(name: str, title: str) -> str:
    """Say why the files of a table cannot be read as they lie, and what to do."""
    remedy = (
        "Give the table's own folder, and choose rows with --where"
        if title == DELTA
        else "Export its rows to Parquet, or read them into a frame"
    )
    return f"{name} is {title}, whose files may hold deleted or outdated rows. {remedy}."


def _entries(filesystem: Any, folder: str) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return list(list_folder(filesystem, folder))
    return []
