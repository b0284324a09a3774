"""A file, folder or object to be read, and the stamp that shows when it has changed."""

from __future__ import annotations

import io
import os
import re
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import IO, Any, Literal, TypeAlias, cast

from distreg_dask.errors import without_secrets
from distreg_dask.readers.filesystems import (
    Details,
    has_buckets,
)
from distreg_dask.readers.sources.names import (
    is_parquet,
    split_name,
)
from distreg_storage.remote import download

Layout: TypeAlias = Literal["file", "zarr", "partitioned", "delta", "memory"]

# A file of an object store is fetched whole up to this size, since its client reads as far ahead.
_DOWNLOAD_BYTES = 32 << 20
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "created")
_STAMP_KEYS = ("size", "ETag", "etag", *_TIME_KEYS)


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
    layout : {"file", "zarr", "partitioned", "delta", "memory"}
        Whether it is a file, a Zarr store, a partitioned Parquet folder, a Delta table or an
        object in memory.
    listed : bool
        Whether it was found in a folder or by a pattern, rather than named by the user.
    filesystem, path
        The fsspec file system that holds it, and its path there.
    content
        The frame, AnnData or `Bags`, if it is in memory.
    members : tuple of Source
        The files of a folder of ``key=value`` partitions, if each can also be read on its own.
    size : int
        The bytes of its files, or 0 if that is not known.
    passed_over : tuple of str
        The names of the files in the same folders that were not taken for data. `expand` gives
        them to its first source.
    root : str
        The folder that it was searched for in, spelled as `name` is.

    Examples
    --------
    >>> from distreg_dask.readers import expand
    >>> (source,) = expand({"bag": ["a"], "x": [1.5]})
    >>> source.layout, source.display_name
    ('memory', 'the dict')
    """

    name: str
    stamp: str
    layout: Layout = "file"
    listed: bool = field(default=False, compare=False)
    filesystem: Any = field(default=None, repr=False, compare=False)
    path: str = field(default="", repr=False, compare=False)
    content: Any = field(default=None, repr=False, compare=False)
    _modified: float = field(default=0.0, repr=False, compare=False)
    members: tuple[Source, ...] = field(default=(), repr=False, compare=False)
    size: int = field(default=0, repr=False, compare=False)
    _display_name: str = field(default="", repr=False, compare=False)
    passed_over: tuple[str, ...] = field(default=(), repr=False, compare=False)
    root: str = field(default="", repr=False, compare=False)

    @property
    def display_name(self) -> str:
        """The name to use in messages. A path inside the working folder is made relative."""
        if self.layout == "memory":
            return f"the {type(self.content).__name__}"
        return self._display_name or self.name.removeprefix(os.getcwd() + os.sep)

    @property
    def may_have_portions(self) -> bool:
        """Whether its name and layout suggest a format that several tasks can read at once."""
        is_folder = self.layout in ("zarr", "partitioned")
        return is_folder or is_parquet(self.name) or split_name(self.name)[1] in ("npy", "h5ad")

    def for_worker(self) -> Source:
        """Return a small copy that has the same `display_name` in any working folder."""
        return replace(self, members=(), passed_over=(), _display_name=self.display_name)

    def open(self) -> IO[bytes]:
        """Open the file for reading bytes."""
        if 0 < self.size <= _DOWNLOAD_BYTES and has_buckets(self.filesystem):
            return io.BytesIO(download(self.filesystem, self.path))
        return cast(IO[bytes], self.filesystem.open(self.path, "rb"))

    def modified(self) -> float:
        """Return when its newest file had last changed at the time of listing.

        Returns
        -------
        float
            Seconds since the epoch, or 0 if the store cannot say.
        """
        return self._modified


@dataclass(frozen=True)
class Listing:
    """What some patterns stand for at one moment, and what of it could not be examined.

    Attributes
    ----------
    sources : list of Source
        Each source once, in the order of the patterns.
    faults : dict
        A sentence for each dangling link, entry that cannot be examined and folder that cannot be
        listed, by the name that a source there would have. Nothing is known of what is at or below
        such a name. A Zarr store with a fault inside is a fault as a whole. A partitioned folder
        with one cannot be read, but its `members` can.
    root : str
        The deepest folder that holds the fixed part of every pattern, spelled as the sources' names
        are. It is empty if there is no such folder, as for patterns in two buckets.
    passed_over : tuple of str
        The names of the files in the folders that were not taken for data, except hidden ones and
        those that plainly hold none, such as pictures.

    Examples
    --------
    >>> from distreg_dask.readers import list_sources
    >>> list_sources("/no-such-folder/*/*.csv")
    Listing(sources=[], faults={}, root='/no-such-folder')
    """

    sources: list[Source]
    faults: dict[str, str]
    root: str
    passed_over: tuple[str, ...] = field(default=(), repr=False)


def is_anndata_object(data: object) -> bool:
    """Recognise an AnnData in memory, without importing the library."""
    return all(hasattr(type(data), name) for name in ("obs", "obsm", "layers", "var_names"))


def describe_error(error: Exception, address: str) -> str:
    """Summarize a library's error in one short line that is safe to print.

    If `address` holds secrets, only the error's type is given, since its text may quote them.
    """
    text = str(error) if without_secrets(address) == address else ""
    return re.sub(r"[^ -~]+", " ", without_secrets(text)).strip()[:160] or type(error).__name__


def make_stamp(details: Details) -> str:
    """Return a text that changes when a file does, from its size and its time or ETag."""
    keys = ("size", "mtime_ns") if "mtime_ns" in details else _STAMP_KEYS
    return ":".join(str(details[key]) for key in keys if key in details)


def modified_at(details: Details) -> float:
    """Return a file's time in seconds. A store may give it as a number, a date or text."""
    if "mtime_ns" in details:
        return float(details["mtime_ns"] / 1e9)
    time = next((details[key] for key in _TIME_KEYS if details.get(key)), 0)
    try:
        time = datetime.fromisoformat(time) if isinstance(time, str) else time
        return time.timestamp() if isinstance(time, datetime) else float(time)
    except (TypeError, ValueError):
        return 0.0
