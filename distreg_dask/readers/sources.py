"""Expanding paths, folders, patterns, URLs and objects in memory into a list of sources."""

from __future__ import annotations

import glob
import hashlib
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import IO, Any, Literal, cast

import fsspec

from distreg_dask.errors import InputError, without_secrets

COMPRESSIONS = {".gz", ".bz2", ".xz"}
FORMATS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".data"], "delimited"),
    **dict.fromkeys([".jsonl", ".ndjson"], "json_lines"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".feather", ".arrow"], "feather"),
    **dict.fromkeys([".xlsx", ".xlsm"], "workbook"),
    **dict.fromkeys([".fcs", ".lmd"], "fcs"),
    ".npy": "npy",
    ".npz": "npz",
    ".h5ad": "h5ad",
    ".zarr": "zarr",
}
_ZARR_MARKERS = {"zarr.json", ".zgroup", ".zarray"}
_STAMP_KEYS = ("size", "ETag", "etag", "mtime", "LastModified", "last_modified", "created")


@dataclass(frozen=True)
class Source:
    """One file, one folder that is a single data set, or one object in memory.

    Attributes
    ----------
    name : str
        The absolute path, or the URL without its credentials and query. It is empty for an object
        in memory.
    stamp : str
        A token, made from sizes and modification times or ETags, that changes whenever the content
        does. Making it reads no content.
    layout : {"file", "zarr", "partitioned", "memory"}
        Whether it is a file, a Zarr store, a partitioned Parquet folder or an object in memory.
    listed : bool
        Whether it was found in a folder or by a pattern, rather than named by the user.
    filesystem, path
        The fsspec file system that holds it, and its path there.
    content
        The frame or `Bags`, if it is in memory.

    Examples
    --------
    >>> (source,) = expand({"bag": ["a"], "x": [1.5]})
    >>> source.layout, source.display_name
    ('memory', 'the dict')
    """

    name: str
    stamp: str
    layout: Literal["file", "zarr", "partitioned", "memory"] = "file"
    listed: bool = field(default=False, compare=False)
    filesystem: Any = field(default=None, repr=False, compare=False)
    path: str = field(default="", repr=False, compare=False)
    content: Any = field(default=None, repr=False, compare=False)

    @property
    def display_name(self) -> str:
        """The name to use in messages. A path inside the working folder is made relative."""
        if self.layout == "memory":
            return f"the {type(self.content).__name__}"
        return self.name.removeprefix(os.getcwd() + os.sep)

    def open(self) -> IO[bytes]:
        """Open the file for reading bytes."""
        return cast(IO[bytes], self.filesystem.open(self.path, "rb"))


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

    Examples
    --------
    >>> expand("no-such-folder/*.csv", allow_empty=True)
    []
    """
    several = isinstance(patterns, list | tuple | set | Iterator)
    sources: dict[object, Source] = {}
    for pattern in patterns if several else [patterns]:
        if not isinstance(pattern, str | os.PathLike):
            sources[id(pattern)] = Source("", "", "memory", content=pattern)
            continue
        found = _search(os.fspath(pattern))
        if not found and not allow_empty:
            raise InputError(
                f"{without_secrets(os.fspath(pattern))}: there is no such file, or no data file in "
                "that folder or matching that pattern. Check the path."
            )
        for source in found:
            sources.setdefault(source.name, source)
    return list(sources.values())


def as_partitioned(sources: list[Source]) -> Source | None:
    """Return the sources' folder as one table if they are all its files and are Parquet."""
    if any(split_name(source.name)[1] != "parquet" for source in sources):
        return None
    first = sources[0]
    folder = posixpath.commonpath([source.path for source in sources])
    files = files_under(first.filesystem, folder)
    if sum(not is_hidden(path[len(folder) :]) for path in files) != len(sources):
        return None
    name = first.name.removesuffix(first.path[len(folder) :])
    stamp = " ".join(source.stamp for source in sources)
    return Source(name, stamp, "partitioned", False, first.filesystem, folder)


def describe_error(error: Exception, address: str) -> str:
    """Summarize a library's error in one short line that is safe to print.

    If `address` holds secrets, only the error's type is given, since its text may quote them.
    """
    text = str(error) if without_secrets(address) == address else ""
    return re.sub(r"[^ -~]+", " ", without_secrets(text)).strip()[:160] or type(error).__name__


def split_name(path: str) -> tuple[str, str | None]:
    """Split a path into its stem and format: ``a/b.csv.gz`` gives ``("b", "delimited")``."""
    file = PurePosixPath(path.replace("\\", "/"))
    if file.suffix.lower() in COMPRESSIONS:
        file = PurePosixPath(file.stem)
    kind = FORMATS.get(file.suffix.lower())
    return (file.stem if kind else file.name), kind


def files_under(filesystem: Any, folder: str) -> dict[str, Any]:
    """Return fsspec's details of every file below a folder, sorted by path."""
    return dict(sorted(filesystem.find(folder, detail=True).items()))


def is_hidden(relative_path: str) -> bool:
    """Return whether a path holds no data, but a lock, a marker or a download in progress."""
    return any(
        part.startswith((".", "~$"))
        or (part.startswith("_") and not split_name(part)[1] and "=" not in part)
        for part in relative_path.split("/")
    )


def _search(pattern: str) -> list[Source]:
    try:
        filesystem, path = fsspec.core.url_to_fs(pattern, use_listings_cache=False)
        is_web = pattern.startswith(("http://", "https://"))
        if is_web or filesystem.exists(path):
            return list(
                _find_sources(filesystem, path, filesystem.info(path), listed=False, is_file=is_web)
            )
        if not glob.has_magic(path):
            return []
        matches = sorted(filesystem.glob(path, detail=True).items())
        return [
            source
            for match, details in matches
            if not is_hidden(PurePosixPath(match).name)
            for source in _find_sources(filesystem, match, details, listed=True)
        ]
    except FileNotFoundError:
        return []
    except (ConnectionError, TimeoutError):
        raise
    except Exception as error:  # Each of fsspec's back ends has exceptions of its own.
        reason = describe_error(error, pattern)
        raise InputError(f"{without_secrets(pattern)} cannot be opened ({reason}).") from None


def _find_sources(
    filesystem: Any, path: str, details: Mapping[str, Any], listed: bool, is_file: bool = False
) -> Iterator[Source]:
    local = "file" in filesystem.protocol
    name = path if local else without_secrets(filesystem.unstrip_protocol(path))
    if is_file or not (os.path.isdir(path) if local else details["type"] == "directory"):
        yield Source(name, _make_stamp(path, details, local), "file", listed, filesystem, path)
        return
    entries = {
        entry["name"].rstrip("/"): entry
        for entry in filesystem.ls(path, detail=True)
        if entry["name"].rstrip("/") != path
    }
    layout = _detect_layout(path, [PurePosixPath(child).name for child in entries])
    if layout is not None:
        files = files_under(filesystem, path).items()
        stamps = "\n".join(f"{file} {_make_stamp(file, entry, local)}" for file, entry in files)
        stamp = hashlib.blake2b(os.fsencode(stamps), digest_size=16).hexdigest()
        yield Source(name, stamp, layout, listed, filesystem, path)
        return
    for child in _select_data_entries(entries):
        yield from _find_sources(filesystem, child, entries[child], listed=True)


def _detect_layout(folder: str, children: list[str]) -> Literal["zarr", "partitioned"] | None:
    if _ZARR_MARKERS.intersection(children):
        return "zarr"
    visible = [child for child in children if not is_hidden(child)]
    by_key = all("=" in child and split_name(child)[1] is None for child in visible)
    if visible and (by_key or split_name(folder)[1] == "parquet"):
        return "partitioned"
    return None


def _select_data_entries(entries: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Return a folder's data files and subfolders.

    Tables beside FCS or .npy files are left out, because they describe those files.
    """
    kinds = {}
    for path, details in sorted(entries.items()):
        stem, kind = split_name(path)
        if not is_hidden(PurePosixPath(path).name) and stem.lower() not in ("readme", "license"):
            kinds[path] = "folder" if details["type"] == "directory" else kind
    samples = {"fcs", "npy"}
    if samples.intersection(kinds.values()):
        return [path for path, kind in kinds.items() if kind in (*samples, "folder")]
    return [path for path, kind in kinds.items() if kind]


def _make_stamp(path: str, details: Mapping[str, Any], local: bool) -> str:
    if local:
        status = os.stat(path)  # fsspec rounds the time, and describes a link, not its target.
        return f"{status.st_size}:{status.st_mtime_ns}"
    return ":".join(str(details[key]) for key in _STAMP_KEYS if key in details)
