"""The `Store` protocol, and a store that holds everything in memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from numpy.typing import NDArray

from distreg_storage.errors import DamagedError

Arrays: TypeAlias = Mapping[str, NDArray[Any]]
Document: TypeAlias = dict[str, Any]
Value = TypeVar("Value")


class Store(Protocol):
    """Objects (named arrays with JSON attributes) and JSON documents, under ``/``-separated keys.

    An object appears whole or not at all. Its key must determine its content, since two writers
    may put it at once. Do not modify an array after passing it to `put` or receiving it from
    `get`.
    """

    def put(
        self, key: str, arrays: Arrays, attributes: Document | None = None, durable: bool = False
    ) -> None:
        """Write an object. Only a `durable` one is sure to survive a power cut."""

    def attributes(self, key: str) -> Document | None:
        """Return the attributes of an object, or None if it is missing or unfinished."""

    def get(
        self, key: str, names: Iterable[str] | None = None, rows: slice | None = None
    ) -> dict[str, NDArray[Any]]:
        """Return an object's arrays, or those among `names`, sliced to `rows`.

        Raises `DamagedError` if the object is missing or fails a checksum.
        """

    def prefetching(self, keys: Sequence[str]) -> Iterator[str]:
        """Yield the keys of objects that are to be read, and fetch their records ahead of that."""

    def check(self, key: str) -> None:
        """Read every stored byte of an object, and raise `DamagedError` at the first fault."""

    def write(self, key: str, document: Document, exclusive: bool = False) -> bool:
        """Write a document durably. If `exclusive`, return False where one exists already."""

    def read(self, key: str, immutable: bool = False) -> Document | None:
        """Return a document, or None if it is missing. An `immutable` one may be cached."""

    def children(self, folder: str) -> list[str]:
        """Return the sorted keys directly under a folder, including unfinished objects.

        A command in an object store lists a folder of objects once: see `forget_listings`.
        """

    def forget_listings(self) -> None:
        """Make `children` show what other processes, such as workers, have written."""

    def delete(self, *keys: str) -> None:
        """Remove objects, documents or folders, if they are there, or raise `OSError`."""

    def recall(self, question: str, ask: Callable[[], Value], fresh: bool = False) -> Value:
        """Return ``ask()``, or what it returned earlier in this command, unless it must be `fresh`.

        This is for what other writers may change at any time, such as a ledger's newest number, so
        that every answer is possibly stale. The command forgets its answers whenever it tries to
        commit: so it sees its own commits, and a commit that rests on a stale answer loses.
        """

    def forget(self) -> None:
        """Forget the answers that `recall` has kept."""


class MemoryStore:
    """A `Store` for one process. It keeps references to the arrays, and copies nothing."""

    def __init__(self) -> None:
        self._objects: dict[str, tuple[Arrays, Document]] = {}
        self._documents: dict[str, Document] = {}

    def put(
        self, key: str, arrays: Arrays, attributes: Document | None = None, durable: bool = False
    ) -> None:
        self._objects[key] = (arrays, attributes or {})

    def attributes(self, key: str) -> Document | None:
        return self._objects[key][1] if key in self._objects else None

    def get(
        self, key: str, names: Iterable[str] | None = None, rows: slice | None = None
    ) -> dict[str, NDArray[Any]]:
        if key not in self._objects:
            raise DamagedError(key, "it is missing")
        arrays = self._objects[key][0]
        wanted = arrays if names is None else [name for name in names if name in arrays]
        return {name: arrays[name] if rows is None else arrays[name][rows] for name in wanted}

    def prefetching(self, keys: Sequence[str]) -> Iterator[str]:
        return iter(keys)

    def check(self, key: str) -> None:
        self.get(key)

    def write(self, key: str, document: Document, exclusive: bool = False) -> bool:
        if exclusive:
            return self._documents.setdefault(key, document) is document
        self._documents[key] = document
        return True

    def read(self, key: str, immutable: bool = False) -> Document | None:
        return self._documents.get(key)

    def children(self, folder: str) -> list[str]:
        depth = folder.count("/") + 2
        below = [key for key in [*self._objects, *self._documents] if key.startswith(f"{folder}/")]
        return sorted({"/".join(key.split("/")[:depth]) for key in below})

    def forget_listings(self) -> None:
        pass

    def delete(self, *keys: str) -> None:
        prefixes = tuple(f"{key}/" for key in keys)
        for entries in (self._objects, self._documents):
            for name in [name for name in list(entries) if f"{name}/".startswith(prefixes)]:
                del entries[name]

    def recall(self, question: str, ask: Callable[[], Value], fresh: bool = False) -> Value:
        return ask()

    def forget(self) -> None:
        pass
