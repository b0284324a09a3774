"""What one command remembers of a store, so that it asks for nothing twice.

A cache lasts only as long as its command's lease. Garbage collection cannot run meanwhile, and an
object's key determines its content, so no other process can make a cached file wrong. Nothing is
kept from one command to the next, in between which a study may be collected or restored.
"""

import io
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, TypeVar

from distreg_storage.files import Buffers, Files

Value = TypeVar("Value")

COMMAND_BYTES = 64 << 20
# Each task on a worker has a cache of its own, which is mainly for the records of objects.
TASK_BYTES = 8 << 20
# A larger file is a chunk of bulk data, which would push out all the small ones.
_FILE_BYTES = 2 << 20


class ReadCache:
    """Immutable files, of at most `limit` bytes in all, and answers that hold until a commit.

    It also has the listings of folders of objects, by folder. They lack what other processes have
    added since, which at worst is computed again.
    """

    def __init__(self, limit: int = COMMAND_BYTES) -> None:
        self._limit, self.nbytes = limit, 0
        self._files: OrderedDict[str, bytes] = OrderedDict()
        self._answers: dict[str, Any] | None = {}
        self._additions = 0
        self._listings: dict[str, set[str]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadCache, (min(self._limit, TASK_BYTES),)

    def get(self, path: str) -> bytes | None:
        """Return a file's content, if it is cached."""
        with self._lock:
            if path in self._files:
                self._files.move_to_end(path)
            return self._files.get(path)

    def contents(self) -> list[bytes]:
        """Return the content of every cached file."""
        with self._lock:
            return list(self._files.values())

    def add(self, path: str, data: bytes) -> None:
        """Cache a file, and drop those that were used least recently to make room for it."""
        with self._lock:
            self.nbytes -= len(self._files.pop(path, b""))
            if len(data) <= _FILE_BYTES:
                self._files[path] = data
                self.nbytes += len(data)
            while self.nbytes > self._limit:
                self.nbytes -= len(self._files.popitem(last=False)[1])

    def drop(self, key: str) -> None:
        """Forget the file at a key, or all those under it, and any listing that shows them."""
        with self._lock:
            for folder in list(self._listings):
                if key.startswith(f"{folder}/") or f"{folder}/".startswith(f"{key}/"):
                    del self._listings[folder]
            for path in [path for path in self._files if f"{path}/".startswith(f"{key}/")]:
                self.nbytes -= len(self._files.pop(path))

    def listing(self, folder: str, list_members: Callable[[], list[str]]) -> list[str]:
        """Return the names in a folder. A folder that has documents is always listed."""
        with self._lock:
            if folder in self._listings:
                return list(self._listings[folder])
        additions, members = self._additions, list_members()
        with self._lock:  # What another thread has added meanwhile may be missing from the listing.
            is_whole = self._limit and additions == self._additions
            if is_whole and members and not any(name.endswith(".json") for name in members):
                self._listings[folder] = set(members)
        return members

    def note_addition(self, key: str) -> None:
        """Show a key that has just been written in the listings of the folders above it."""
        with self._lock:
            self._additions += 1
            while "/" in key:
                key, _, name = key.rpartition("/")
                if key in self._listings:
                    self._listings[key].add(name)

    def forget_listings(self) -> None:
        """Forget every listing."""
        with self._lock:
            self._additions += 1
            self._listings.clear()

    def recall(self, question: str, ask: Callable[[], Value], fresh: bool) -> Value:
        """Return the last answer to a question or, if there is none or it must be `fresh`, ask."""
        # An answer that was sought before `forget` was called goes to the discarded dictionary.
        if (answers := self._answers) is None:
            return ask()
        if fresh or question not in answers:
            answers[question] = ask()
        answer: Value = answers[question]
        return answer

    def forget(self) -> None:
        """Forget every answer, and keep the files."""
        if self._answers is not None:
            self._answers = {}

    def close(self) -> None:
        """Forget everything, and remember nothing more, since the lease has ended."""
        with self._lock:
            self._limit, self.nbytes, self._answers = 0, 0, None
            self._files.clear()
            self._listings.clear()


@dataclass(frozen=True)
class CachedFiles:
    """Immutable files, which a cache serves once they have been read or written.

    With `rereads`, every file is fetched, and only `ListedFiles` gains from its being cached.
    """

    files: Files
    cache: ReadCache
    rereads: bool = False

    def open(self, path: str) -> IO[bytes]:
        """Open a file for reading. That a file is missing is never cached."""
        if self.rereads or (data := self.cache.get(path)) is None:
            with self.files.open(path) as file:
                self.cache.add(path, data := file.read())
        return io.BytesIO(data)

    def write(self, path: str, buffers: Buffers, durable: bool, exclusive: bool = False) -> bool:
        """Write a file as `Files.write` does, and cache it."""
        data = b"".join(buffers)
        if written := self.files.write(path, [data], durable, exclusive):
            self.cache.add(path, data)
        return written
