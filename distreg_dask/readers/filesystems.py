"""Listing folders on a disk or in a store, without mistaking a failure for an empty folder.

fsspec's own ``exists``, ``find`` and ``glob`` cannot be used for this, since they omit whatever
they fail to list.
"""

import errno
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from fsspec.utils import glob_translate

from distreg_dask.errors import InputError
from distreg_storage.errors import FormatError
from distreg_storage.remote import open_filesystem

Details: TypeAlias = Mapping[str, Any]
ErrorHandler: TypeAlias = Callable[[str, OSError], None]

_BUCKET_PROTOCOLS = {"s3", "gs", "gcs", "abfs", "az", "oss"}
_MISCONFIGURED = {"NoCredentialsError", "PartialCredentialsError", "ParamValidationError"}


def filesystem_of(location: str) -> tuple[Any, str]:
    """Return the fsspec file system of a path or URL, and the path there."""
    try:
        return open_filesystem(location)
    except FormatError as error:
        raise InputError(str(error)) from None


def is_local(filesystem: Any) -> bool:
    """Return whether an fsspec file system is this machine's own."""
    return "file" in _protocols(filesystem)


def has_buckets(filesystem: Any) -> bool:
    """Return whether a file system is an object store, whose paths begin with a bucket."""
    return bool(_protocols(filesystem) & _BUCKET_PROTOCOLS)


def require_bucket(filesystem: Any, path: str) -> None:
    """Raise `InputError` if a path is in a bucket that does not exist."""
    if not has_buckets(filesystem):
        return
    bucket = path.partition("/")[0]
    try:
        with suppress(PermissionError):  # Access may be limited to some folders of the bucket.
            filesystem.info(bucket)
    except FileNotFoundError:
        raise InputError(
            f"There is no bucket {filesystem.unstrip_protocol(bucket)}. Check its name, or create "
            "it first."
        ) from None


def is_outage(error: BaseException) -> bool:
    """Return whether the store or the network failed, in which case the input may be sound."""
    cause = error.__cause__ or error
    library = type(cause).__module__.partition(".")[0]
    if library == "aiohttp":  # fsspec reports every failure of a web server as a missing file.
        return not isinstance(cause, ValueError) and getattr(cause, "status", 500) >= 500
    if library in ("azure", "gcsfs"):  # Their errors have the reply's status, if there was one.
        status = getattr(cause, "status_code", None) or getattr(cause, "code", None)
        return not isinstance(status, int) or status in (408, 429) or status >= 500
    if library in ("aiobotocore", "botocore"):
        refused = isinstance(error, PermissionError | FileNotFoundError)
        return not refused and type(cause).__name__ not in _MISCONFIGURED
    return isinstance(error, ConnectionError | TimeoutError) or (
        isinstance(error, OSError) and error.errno in (errno.EIO, errno.EBUSY, errno.ESTALE)
    )


def list_folder(filesystem: Any, folder: str) -> dict[str, Details]:
    """Return the details of each entry of a folder, by path. A link does not count as a folder."""
    if is_local(filesystem):
        with os.scandir(folder) as entries:
            return {
                posixpath.join(folder, entry.name): {"type": _type_of(entry)}
                for entry in entries
                if entry.name != "lost+found"  # It belongs to the disk, and only root may list it.
            }
    named = {entry["name"].rstrip("/"): entry for entry in filesystem.ls(folder, detail=True)}
    return {path: entry for path, entry in named.items() if path != folder}


def files_under(
    filesystem: Any, folder: str, on_error: ErrorHandler | None = None
) -> dict[str, Details]:
    """Return the details of every file below a folder, sorted by path.

    A folder that cannot be listed raises `OSError`, unless that can be passed to `on_error`.
    """

    def fail(path: str, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    found = _walk(filesystem, folder, on_error or fail)
    return dict(sorted((path, entry) for path, entry in found if entry["type"] != "directory"))


def fixed_folder(pattern: str) -> str:
    """Return the deepest folder of a pattern that has no wildcard in its path."""
    return posixpath.dirname(re.split(r"[*?[]", pattern)[0])


def find_matches(
    filesystem: Any, pattern: str, on_error: ErrorHandler
) -> tuple[dict[str, Details], list[str]]:
    """Return the details of what matches a pattern, by sorted path, and all the paths it saw.

    `on_error` is called for each folder that might hold a match and cannot be listed.
    """
    parts = pattern.split("/")

    def may_hold_matches(folder: str) -> bool:
        depth = folder.count("/") + 1
        if "**" in parts[:depth]:
            return True
        return depth < len(parts) and bool(
            re.match(glob_translate("/".join(parts[:depth])), folder)
        )

    matches = re.compile(glob_translate(pattern)).match
    top = fixed_folder(pattern)
    everything = "**" in parts and has_buckets(filesystem)
    found = dict(_walk(filesystem, top, on_error, None if everything else may_hold_matches))
    return {path: entry for path, entry in sorted(found.items()) if matches(path)}, list(found)


def _walk(
    filesystem: Any,
    folder: str,
    on_error: ErrorHandler,
    enters: Callable[[str], bool] | None = None,
) -> Iterator[tuple[str, Details]]:
    """Yield what is in a folder, and in all folders below it or those that it `enters`."""
    try:
        if enters is None and has_buckets(filesystem):  # One flat listing saves many requests.
            found = filesystem.find(folder, withdirs=True, detail=True)
            yield from ((path, entry) for path, entry in found.items() if path != folder)
            return
        entries = list_folder(filesystem, folder)
    except OSError as error:
        on_error(folder, error)
        return
    for path, entry in entries.items():
        yield path, entry
        if entry["type"] == "directory" and (enters is None or enters(path)):
            yield from _walk(filesystem, path, on_error, enters)


def _type_of(entry: os.DirEntry[str]) -> str:
    try:
        return "directory" if entry.is_dir(follow_symlinks=False) else "file"
    except OSError:  # It might be a folder, and the attempt to list it will report the fault.
        return "directory"


def _protocols(filesystem: Any) -> set[str]:
    protocol = filesystem.protocol
    return {protocol} if isinstance(protocol, str) else set(protocol)
