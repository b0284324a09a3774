"""An object store as garbage collection sees it: listed once, since nobody else is writing."""

import hashlib
import io
import threading
from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import IO

from distreg_storage.remote.files import RemoteFiles

_RECOGNISED_FILES, _RECOGNISED_BYTES = 256, 256 << 10


class ListedFiles(RemoteFiles):
    """Files that no other process changes, so that one listing of them all answers every question.

    Use this only under an exclusive lease. On S3 a file's ETag is usually the MD5 of its content,
    so a small file is not fetched if its ETag shows that it equals one that has been `seen`, or
    that was read since. A study has many such copies.
    """

    def __init__(self, root: str, seen: Sequence[bytes] = ()) -> None:
        super().__init__(root)
        found = self._find("")
        self._known = {path: entry["size"] for path, entry in found.items()}
        self._etags = {path: str(entry.get("ETag")).strip('"') for path, entry in found.items()}
        self._paths = sorted(found)
        self._by_md5: dict[str, bytes] = {}
        self._lock = threading.Lock()
        for data in reversed(seen):
            self._recognise(data)

    def _recognise(self, data: bytes) -> None:
        if len(data) <= _RECOGNISED_BYTES and len(self._by_md5) < _RECOGNISED_FILES:
            self._by_md5[hashlib.md5(data, usedforsecurity=False).hexdigest()] = data

    def open(self, path: str) -> IO[bytes]:
        if path not in self._known:
            raise FileNotFoundError(path)
        if (data := self._by_md5.get(self._etags.get(path, ""))) is None:
            self._recognise(data := super().open(path).read())
        return io.BytesIO(data)

    def write(
        self,
        path: str,
        buffers: Sequence[bytes | memoryview],
        durable: bool,
        exclusive: bool = False,
    ) -> bool:
        written = super().write(path, buffers, durable, exclusive)
        with self._lock:
            if path not in self._known:
                insort(self._paths, path)
            self._known[path] = sum(map(len, buffers))
            self._etags.pop(path, None)
        return written

    def list(self, folder: str) -> Sequence[str]:
        depth = len(folder.split("/")) if folder else 0
        below = (path.split("/") for path in self._sizes(folder) if path != folder)
        return sorted({parts[depth] for parts in below} - {""})

    def _delete_files(self, paths: Sequence[str]) -> None:
        present = [path for path in paths if path in self._known]
        super()._delete_files(present)
        with self._lock:
            for path in present:
                del self._known[path], self._paths[bisect_left(self._paths, path)]

    def _sizes(self, folder: str) -> dict[str, int]:
        with self._lock:
            if not folder:
                return dict(self._known)
            # The character after the slash is 0, so the paths under a folder lie between these.
            start, stop = (bisect_left(self._paths, folder + end) for end in "/0")
            paths = [*self._paths[start:stop], *[folder] * (folder in self._known)]
            return {path: self._known[path] for path in paths}
