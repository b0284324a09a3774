"""A `Store` whose objects are Zarr groups. ``FORMAT.md`` describes the bytes."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

from numpy.typing import NDArray

from distreg_storage.cache import CachedFiles, ReadCache
from distreg_storage.chunks import (
    ArrayLayout,
    InlineChunks,
    PendingFiles,
    choose_inline,
    read_chunks,
    write_chunks,
)
from distreg_storage.errors import DamagedError
from distreg_storage.files import Files, files_at
from distreg_storage.hierarchy import DOCUMENT_FOLDER, OBJECT_FOLDER, FolderGroups, members_among
from distreg_storage.metadata import (
    METADATA_FILE,
    add_checksum,
    encode_json,
    group_metadata,
    read_json,
    strip_checksum,
)
from distreg_storage.remote import RemoteFiles, concurrently
from distreg_storage.remote.listed import ListedFiles
from distreg_storage.store import Arrays, Document

Value = TypeVar("Value")
_PREFETCHED = 40  # So few records stay in the cache until they are used.
_MISSING = "it is missing"


@dataclass(frozen=True)
class ZarrStore:
    """A `Store` in which each object is a Zarr group, on a disk, at a URL or in an archive.

    An object's own ``zarr.json``, its *record*, is written last, and marks it as complete. In a
    study the folders above the objects are groups too: see `FolderGroups`.

    The store of one command has a `cache`: see `cached`. Any other reads the files every time.

    If it `inlines`, a remote store puts an object's small arrays in its record. But it writes files
    for an object that it has found damaged, so that they replace any damaged ones.
    """

    files: Files
    cache: ReadCache | None = field(default=None, repr=False, compare=False)
    inlines: bool = field(default=True, repr=False, compare=False)
    folder_groups: FolderGroups = field(init=False, repr=False, compare=False)
    _damaged: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "folder_groups", FolderGroups(self.files))

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "ZarrStore":
        """Return the store at a path or URL. Nothing is read or written yet."""
        return cls(files_at(location))

    @contextmanager
    def cached(self, inlines: bool = True) -> Iterator["ZarrStore"]:
        """Yield a store for one command, which must hold a lease for as long as it uses it."""
        cache = ReadCache()
        try:
            yield ZarrStore(self.files, cache, inlines)
        finally:
            cache.close()

    @contextmanager
    def alone(self) -> Iterator["ZarrStore"]:
        """Yield a store for the holder of the exclusive lease, which lists an object store once."""
        files, cache = self.files, self.cache or ReadCache()
        if isinstance(files, RemoteFiles):
            groups = map(encode_json, (OBJECT_FOLDER, DOCUMENT_FOLDER))
            files = ListedFiles(files.root, [*cache.contents(), *groups])
        self.forget()
        self.forget_listings()
        try:
            yield ZarrStore(files, cache)
        finally:
            self.folder_groups.forget()

    def put(
        self, key: str, arrays: Arrays, attributes: Document | None = None, durable: bool = False
    ) -> None:
        layouts = {name: ArrayLayout.of(array) for name, array in arrays.items()}
        self.folder_groups.ensure_above(key, is_document=False)
        files, pending, inline = self._immutable_files, PendingFiles(), {}
        target = pending if self.files.is_remote else files
        may_inline = self.files.is_remote and self.inlines and key not in self._damaged
        small = choose_inline(arrays) if may_inline else set()
        for name, layout in layouts.items():
            if name in small:
                write_chunks(chunks := PendingFiles(), name, layout, arrays[name], durable)
                inline[name] = chunks.as_text()
                continue
            write_chunks(target, f"{key}/{name}", layout, arrays[name], durable)
            target.write(f"{key}/{name}/{METADATA_FILE}", [encode_json(layout.metadata())], durable)
        concurrently(
            lambda path: files.write(path, pending.buffers[path], durable), pending.buffers
        )
        record = {
            "arrays": {name: asdict(layout) for name, layout in layouts.items()},
            "content": attributes or {},
            **({"inline": inline} if inline else {}),
        }
        metadata = group_metadata(add_checksum(record))
        files.write(f"{key}/{METADATA_FILE}", [encode_json(metadata)], durable)
        self._note_addition(key)

    def attributes(self, key: str) -> Document | None:
        record = self._read_record(key)
        return None if record is None else dict(record["content"])

    def get(
        self, key: str, names: Iterable[str] | None = None, rows: slice | None = None
    ) -> dict[str, NDArray[Any]]:
        record = self._require_record(key)
        layouts, inline = _layouts_in(record), record.get("inline", {})
        wanted = [*layouts] if names is None else [name for name in names if name in layouts]

        def read(name: str) -> NDArray[Any]:
            files = InlineChunks(key, inline[name]) if name in inline else self._immutable_files
            return read_chunks(files, key, name, layouts[name], rows, self.files.is_remote)

        with self._dropping_if_damaged(key):
            remote = [name for name in wanted if self.files.is_remote and name not in inline]
            fetched = dict(zip(remote, concurrently(read, remote), strict=True))
            return {name: fetched[name] if name in fetched else read(name) for name in wanted}

    def prefetching(self, keys: Sequence[str]) -> Iterator[str]:
        def fetch(key: str) -> None:
            with suppress(FileNotFoundError):
                self._immutable_files.open(f"{key}/{METADATA_FILE}").close()

        for start in range(0, len(keys), _PREFETCHED):
            batch = keys[start : start + _PREFETCHED]
            if isinstance(self._immutable_files, CachedFiles):
                concurrently(fetch, batch)
            yield from batch

    def write(self, key: str, document: Document, exclusive: bool = False) -> bool:
        self.folder_groups.ensure_above(key, is_document=True)
        data = encode_json(add_checksum(document))
        written = self._immutable_files.write(key, [data], True, exclusive)
        self._note_addition(key)
        return written

    def read(self, key: str, immutable: bool = False) -> Document | None:
        with self._dropping_if_damaged(key):
            files = self._immutable_files
            if isinstance(files, CachedFiles) and not immutable:
                files = replace(files, rereads=True)
            if (document := read_json(files, key, key)) is None:
                return None
            self._note_member(key, is_document=True)
            return strip_checksum(key, document)

    def children(self, folder: str) -> list[str]:
        def list_members() -> list[str]:
            names = self.files.list(folder)
            self.folder_groups.note_listing(folder, names)
            return members_among(names)

        files = self._immutable_files
        if isinstance(files, CachedFiles):
            members = files.cache.listing(folder, list_members)
        else:
            members = list_members()
        return sorted(f"{folder}/{name}" for name in members)

    def delete(self, *keys: str) -> None:
        objects = [key for key in keys if not key.endswith(".json")]
        if objects:
            self.folder_groups.forget()
        try:
            # The record goes first, so that a half-deleted object is not taken for a complete one.
            for paths in ([f"{key}/{METADATA_FILE}" for key in objects], keys):
                if isinstance(self.files, RemoteFiles):
                    self.files.delete_all(paths)
                else:
                    for path in paths:
                        self.files.delete(path)
        finally:
            for key in keys:
                self._drop(key)

    def check(self, key: str) -> None:
        stored = self if self.cache is None else ZarrStore(self.files)
        with self._dropping_if_damaged(key):
            record = stored._require_record(key)
            inline = record.get("inline", {})
            for name, layout in _layouts_in(record).items():
                if name in inline:
                    read_chunks(InlineChunks(key, inline[name]), key, name, layout, None)
                    continue
                if read_json(self.files, key, f"{key}/{name}/{METADATA_FILE}") != layout.metadata():
                    raise DamagedError(key, f"{name}/{METADATA_FILE} is missing or altered")
                read_chunks(self.files, key, name, layout, None, self.files.is_remote)

    def recall(self, question: str, ask: Callable[[], Value], fresh: bool = False) -> Value:
        return ask() if self.cache is None else self.cache.recall(question, ask, fresh)

    def forget(self) -> None:
        if self.cache is not None:
            self.cache.forget()

    def forget_listings(self) -> None:
        if self.cache is not None:
            self.cache.forget_listings()

    def layouts(self, key: str) -> dict[str, ArrayLayout]:
        """Return the type and shape of each array of an object, reading only its record."""
        return _layouts_in(self._require_record(key))

    @property
    def _immutable_files(self) -> Files | CachedFiles:
        """The files, through the cache if there is one. The system caches those of a disk."""
        if self.cache is None or not self.files.is_remote:
            return self.files
        return CachedFiles(self.files, self.cache)

    @contextmanager
    def _dropping_if_damaged(self, key: str) -> Iterator[None]:
        """Keep nothing of a damaged object in the cache, since any process may repair it."""
        try:
            yield
        except DamagedError as error:
            self._drop(key)
            if error.reason != _MISSING:
                self._damaged.add(key)
            raise

    def _drop(self, key: str) -> None:
        if self.cache is not None:
            self.cache.drop(key)

    def _note_member(self, key: str, is_document: bool) -> None:
        if isinstance(self._immutable_files, CachedFiles):  # Only there does it save a request.
            self.folder_groups.note_member(key, is_document)

    def _note_addition(self, key: str) -> None:
        if self.cache is not None:
            self.cache.note_addition(key)

    def _require_record(self, key: str) -> Document:
        if (record := self._read_record(key)) is None:
            raise DamagedError(key, _MISSING)
        return record

    def _read_record(self, key: str) -> Document | None:
        with self._dropping_if_damaged(key):
            metadata = read_json(self._immutable_files, key, f"{key}/{METADATA_FILE}")
            if metadata is None or metadata in (OBJECT_FOLDER, DOCUMENT_FOLDER):
                return None
            if metadata != group_metadata(metadata.get("attributes")):
                raise DamagedError(key, f"{METADATA_FILE} is altered")
            self._note_member(key, is_document=False)
            return strip_checksum(key, metadata["attributes"])


def _layouts_in(record: Document) -> dict[str, ArrayLayout]:
    return {
        name: ArrayLayout(layout["data_type"], tuple(layout["shape"]), layout["chunk_rows"])
        for name, layout in record["arrays"].items()
    }
