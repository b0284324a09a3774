"""Expanding paths, folders, patterns, URLs and objects in memory into a list of sources."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any

from distreg_dask.errors import InputError, counted, listing, without_secrets
from distreg_dask.readers.filesystems import (
    files_under,
)
from distreg_dask.readers.sources.names import (
    is_parquet,
    table_files,
)
from distreg_dask.readers.sources.search import Lakes, search_pattern
from distreg_dask.readers.sources.source import (
    Listing,
    Source,
)


def list_sources(patterns: Any) -> Listing:
    """List the sources under some patterns, and go on past any entry that cannot be examined.

    Parameters
    ----------
    patterns
        A path, folder, pattern or URL, or a list of them. One that matches nothing is no fault.

    Returns
    -------
    Listing
        The sources, the faults and the folder that holds them all.

    Raises
    ------
    InputError
        If a pattern is not valid, or its bucket does not exist.
    ConnectionError
        If a remote store fails to answer, so that the listing should be tried again.

    Examples
    --------
    >>> list_sources(["/no-such-folder/a", "/no-such-folder/b/c.csv"]).root
    '/no-such-folder'
    """
    lakes: Lakes = {}
    searches = [search_pattern(os.fspath(pattern), lakes) for pattern in _as_list(patterns)]
    sources: dict[str, Source] = {}
    for source in (source for search in searches for source in search.sources):
        sources.setdefault(source.name, source)
    faults = {name: text for search in searches for name, text in search.faults.items()}
    others = tuple(name for search in searches for name in search.unread if name not in sources)
    root = _common_folder([search.root for search in searches])
    return Listing(list(sources.values()), faults, root, others)


def expand(patterns: Any, *, allow_empty: bool = False) -> list[Source]:
    """List the sources that paths, folders, patterns, URLs, frames or `Bags` stand for.

    Parameters
    ----------
    patterns
        One such input, or a list, tuple, set or iterator of them.
    allow_empty : bool
        Whether a path or pattern may match nothing. By default, that raises `InputError`.

    Returns
    -------
    list of Source
        Each source once, in the order given. The matches of a folder or pattern are sorted by name.

    Raises
    ------
    InputError
        If any entry is a dangling link or cannot be examined, or any folder cannot be listed.

    Examples
    --------
    >>> expand("no-such-folder/*.csv", allow_empty=True)
    []
    """
    sources: dict[object, Source] = {}
    unread: list[str] = []
    lakes: Lakes = {}
    for pattern in _as_list(patterns):
        if not isinstance(pattern, str | os.PathLike):
            listed = isinstance(pattern, Source)
            sources[id(pattern)] = pattern if listed else Source("", "", "memory", content=pattern)
            continue
        found = search_pattern(os.fspath(pattern), lakes)
        if found.faults:
            first, *others = found.faults.values()
            raise InputError(first + (f" {len(others):,} more cannot be read." if others else ""))
        if not found.sources and not allow_empty:
            if found.unread:
                raise InputError(
                    f"{without_secrets(os.fspath(pattern))} has no data file. "
                    f"{passed_over_warnings(found.unread)[0]}"
                )
            raise InputError(
                f"{without_secrets(os.fspath(pattern))}: there is no such file, or no data file in "
                "that folder or matching that pattern. Check the path."
            )
        for source in found.sources:
            sources.setdefault(source.name, source)
        unread += found.unread
    result = list(sources.values())
    if result and (passed_over := tuple(name for name in unread if name not in sources)):
        result[0] = replace(result[0], passed_over=passed_over)
    return result


def passed_over_warnings(names: Iterable[str]) -> list[str]:
    """Return a warning that names the files of a folder that are not read, if there are any."""
    if not (short := [name.removeprefix(os.getcwd() + os.sep) for name in dict.fromkeys(names)]):
        return []
    return [
        f"Passed over {counted(len(short), 'file')} with an unknown extension, or beside data "
        f"of another kind: {listing(short)}. To read such files, give their names or a pattern."
    ]


def as_partitioned(sources: list[Source]) -> Source | None:
    """Return the sources' folder as one table if they are all its files and are Parquet."""
    if not all(source.layout == "file" and is_parquet(source.name) for source in sources):
        return None
    first = sources[0]
    folder = posixpath.commonpath([source.path for source in sources])
    try:
        files = [folder] if folder == first.path else list(files_under(first.filesystem, folder))
    except PermissionError:
        return None
    if set(table_files(folder, files)) != {source.path for source in sources}:
        return None
    name = first.name.removesuffix(first.path[len(folder) :])
    stamp = " ".join(source.stamp for source in sources)
    modified = max(source.modified() for source in sources)
    whole = Source(name, stamp, "partitioned", False, first.filesystem, folder, None, modified)
    return replace(whole, passed_over=first.passed_over)


def _as_list(patterns: Any) -> list[Any]:
    return list(patterns) if isinstance(patterns, list | tuple | set | Iterator) else [patterns]


def _common_folder(folders: list[str]) -> str:
    columns = zip(*(folder.split("/") for folder in folders), strict=False)
    shared = [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, columns)]
    common = "/".join(shared)
    if not shared or common.endswith(":/"):  # URLs may have only their scheme in common.
        return ""
    return common or "/"
