"""A view of read-only files that accepts changes, and keeps them in a temporary folder."""

import atexit
import errno
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import quote, unquote

from distreg_storage.files import Buffers, Files, LocalFiles

_overlays: dict[str, "OverlayFiles"] = {}


class OverlayFiles:
    """The files of `base`, as changed by writes and deletions that never reach it.

    Pickled copies share the changes, on the same machine. The temporary folder is deleted when the
    process that made it ends, since a lazy array may hold a copy for that long.
    """

    def __init__(self, base: Files) -> None:
        folder = tempfile.mkdtemp(prefix="distreg-overlay-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        self.root, self.is_remote = base.root, base.is_remote
        self._base, self._written = base, LocalFiles(os.path.join(folder, "written"))
        self._deleted = Path(folder, "deleted")  # It has an empty file for each deleted path.
        self._deleted.mkdir()

    @classmethod
    def of(cls, base: Files) -> "OverlayFiles":
        """Return this process's overlay of some files, so that its commands share checkpoints."""
        overlay = _overlays.get(base.root)
        if overlay is None or not overlay._deleted.exists():
            overlay = _overlays[base.root] = cls(base)
        return overlay

    def open(self, path: str) -> IO[bytes]:
        try:
            return self._written.open(path)
        except FileNotFoundError:
            if _is_under(path, self._deleted_paths()):
                raise
        return self._base.open(path)

    def write(self, path: str, buffers: Buffers, durable: bool, exclusive: bool = False) -> bool:
        if exclusive:  # Only a commit is exclusive, and it must not seem to have happened.
            raise OSError(errno.EROFS, f"{self.root} cannot be written")
        self._require_same_machine()
        return self._written.write(path, buffers, durable=False)

    def list(self, folder: str) -> Sequence[str]:
        deleted = self._deleted_paths()
        kept = (
            name
            for name in self._base.list(folder)
            if not (deleted and _is_under(f"{folder}/{name}".lstrip("/"), deleted))
        )
        return sorted({*kept, *self._written.list(folder)})

    def delete(self, path: str) -> None:
        self._require_same_machine()
        (self._deleted / quote(path, safe="")).touch()
        self._written.delete(path)

    def size(self, folder: str) -> int:
        return self._base.size(folder)

    def partial_files(self, folder: str) -> Sequence[str]:
        return []

    def free_space(self) -> int | None:
        return shutil.disk_usage(self._deleted).free

    def _deleted_paths(self) -> set[str]:
        with suppress(FileNotFoundError):
            return set(map(unquote, os.listdir(self._deleted)))
        return set()

    def _require_same_machine(self) -> None:
        if not self._deleted.exists():
            raise PermissionError(
                f"{self.root} cannot be written, and a worker on another machine cannot use the "
                "temporary folder that stands in for it. Use a local cluster, with --workers"
            )


def _is_under(path: str, folders: set[str]) -> bool:
    return path in folders or not folders.isdisjoint(map(str, PurePosixPath(path).parents))
