"""From paths, folders, patterns, URLs and objects in memory to a list of sources."""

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
    name : the absolute path, or the URL without credentials and query; "" for an object in memory
    stamp : changes whenever the content does, and costs no reading
    layout : whether it is a file, a Zarr store, a partitioned Parquet folder or in memory
    listed : whether it was found in a folder or by a pattern, and not named outright
    filesystem, path : where fsspec finds it
    content : the frame or `Bags`, if it is in memory
    """

    name: str
    stamp: str
    layout: Literal["file", "zarr", "partitioned", "memory"] = "file"
    listed: bool = field(default=False, compare=False)
    filesystem: Any = field(default=None, repr=False, compare=False)
    path: str = field(default="", repr=False, compare=False)
    content: Any = field(default=None, repr=False, compare=False)

    @property
    def label(self) -> str:
        """What messages call it: a path relative to the working folder, if it is inside."""
        if self.layout == "memory":
            return f"the {type(self.content).__name__}"
        return self.name.removeprefix(os.getcwd() + os.sep)

    def open(self) -> IO[bytes]:
        """The file, for reading."""
        return cast(IO[bytes], self.filesystem.open(self.path, "rb"))


def expand(patterns: Any, *, allow_empty: bool = False) -> list[Source]:
    """The sources that one or several paths, folders, patterns, URLs, frames or `Bags` stand for.

    Each is listed once, in the order given; matches are sorted by name. A path or pattern that
    matches nothing is an error unless `allow_empty`.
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
    """The folder as one table, if the sources are all its files and are Parquet."""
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


def reason_of(error: Exception, address: str) -> str:
    """A short line on a library's error. It may quote parts of an address that holds secrets."""
    text = str(error) if without_secrets(address) == address else ""
    return re.sub(r"[^ -~]+", " ", without_secrets(text)).strip()[:160] or type(error).__name__


def split_name(path: str) -> tuple[str, str | None]:
    """A file's name without folder and extensions, and its format: ``a/b.csv.gz`` gives ``b``."""
    file = PurePosixPath(path.replace("\\", "/"))
    if file.suffix.lower() in COMPRESSIONS:
        file = PurePosixPath(file.stem)
    kind = FORMATS.get(file.suffix.lower())
    return (file.stem if kind else file.name), kind


def files_under(filesystem: Any, folder: str) -> dict[str, Any]:
    """fsspec's details of every file below a folder, by path, in order."""
    return dict(sorted(filesystem.find(folder, detail=True).items()))


def is_hidden(relative_path: str) -> bool:
    """Whether a file is a program's own: a lock, a marker, or a download in progress."""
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
            return list(_visit(filesystem, path, filesystem.info(path), listed=False, leaf=is_web))
        if not glob.has_magic(path):
            return []
        matches = sorted(filesystem.glob(path, detail=True).items())
        return [
            source
            for match, details in matches
            if not is_hidden(PurePosixPath(match).name)
            for source in _visit(filesystem, match, details, listed=True)
        ]
    except FileNotFoundError:
        return []
    except (ConnectionError, TimeoutError):
        raise
    except Exception as error:  # Each of fsspec's back ends has exceptions of its own.
        reason = reason_of(error, pattern)
        raise InputError(f"{without_secrets(pattern)} cannot be opened ({reason}).") from None


def _visit(
    filesystem: Any, path: str, details: Mapping[str, Any], listed: bool, leaf: bool = False
) -> Iterator[Source]:
    local = "file" in filesystem.protocol
    name = path if local else without_secrets(filesystem.unstrip_protocol(path))
    if leaf or not (os.path.isdir(path) if local else details["type"] == "directory"):
        yield Source(name, _stamp(path, details, local), "file", listed, filesystem, path)
        return
    entries = {
        entry["name"].rstrip("/"): entry
        for entry in filesystem.ls(path, detail=True)
        if entry["name"].rstrip("/") != path
    }
    layout = _layout(path, [PurePosixPath(child).name for child in entries])
    if layout is not None:
        files = files_under(filesystem, path).items()
        stamps = "\n".join(f"{file} {_stamp(file, about, local)}" for file, about in files)
        stamp = hashlib.blake2b(os.fsencode(stamps), digest_size=16).hexdigest()
        yield Source(name, stamp, layout, listed, filesystem, path)
        return
    for child in _data_among(entries):
        yield from _visit(filesystem, child, entries[child], listed=True)


def _layout(folder: str, children: list[str]) -> Literal["zarr", "partitioned"] | None:
    if _ZARR_MARKERS.intersection(children):
        return "zarr"
    visible = [child for child in children if not is_hidden(child)]
    by_key = all("=" in child and split_name(child)[1] is None for child in visible)
    if visible and (by_key or split_name(folder)[1] == "parquet"):
        return "partitioned"
    return None


def _data_among(entries: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """A folder's data files and subfolders. Tables beside FCS or .npy files only describe them."""
    kinds = {}
    for path, details in sorted(entries.items()):
        stem, kind = split_name(path)
        if not is_hidden(PurePosixPath(path).name) and stem.lower() not in ("readme", "license"):
            kinds[path] = "folder" if details["type"] == "directory" else kind
    samples = {"fcs", "npy"}
    if samples.intersection(kinds.values()):
        return [path for path, kind in kinds.items() if kind in (*samples, "folder")]
    return [path for path, kind in kinds.items() if kind]


def _stamp(path: str, details: Mapping[str, Any], local: bool) -> str:
    if local:
        status = os.stat(path)  # fsspec rounds the time, and describes a link, not its target.
        return f"{status.st_size}:{status.st_mtime_ns}"
    return ":".join(str(details[key]) for key in _STAMP_KEYS if key in details)
