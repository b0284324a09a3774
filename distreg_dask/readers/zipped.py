"""A Zarr store in a zip archive, as a file system."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from typing import Any
from zipfile import ZipFile

from fsspec import AbstractFileSystem

ZARR_MARKERS = {"zarr.json", ".zgroup", ".zarray"}


def zarr_prefix(archive: ZipFile) -> str | None:
    """Return what the names of a store's files begin with, if the archive holds exactly one."""
    parts = (name.rpartition("/") for name in archive.namelist())
    nodes = {folder + slash for folder, slash, name in parts if name in ZARR_MARKERS}
    top = min(nodes, key=len, default="")
    return top if nodes and all(node.startswith(top) for node in nodes) else None


class ZippedStore(AbstractFileSystem):  # type: ignore[misc]
    """The files of an archive that have a `prefix`, in the folder `root`.

    fsspec's own reader of archives goes through every file to list one folder, and a store may
    have a folder for each chunk.
    """

    protocol, cachable, root = "zip", False, "store"

    def __init__(self, archive: ZipFile, prefix: str) -> None:
        super().__init__()
        self._archive, self._prefix = archive, prefix
        self._folders: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
        for member in archive.infolist():
            if member.is_dir() or not member.filename.startswith(prefix):
                continue
            path = f"{self.root}/{member.filename.removeprefix(prefix)}"
            details = {"type": "file", "size": member.file_size}
            while path:
                self._folders[posixpath.dirname(path)][path] = {"name": path, **details}
                path, details = posixpath.dirname(path), {"type": "directory", "size": 0}

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        path = path.strip("/")
        if (details := self._folders.get(posixpath.dirname(path), {}).get(path)) is None:
            raise FileNotFoundError(path)
        return details

    def ls(self, path: str, detail: bool = True, **options: Any) -> list[Any]:
        entries = self._folders.get(path.strip("/")) or {path: self.info(path)}
        return list(entries.values() if detail else entries)

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        if (details := self.info(path))["type"] != "file":
            raise FileNotFoundError(path)
        file: Any = self._archive.open(self._prefix + details["name"].partition("/")[2])
        file.size = details["size"]  # fsspec needs it to read from the end of a shard.
        return file
