"""A `Store` whose objects are Zarr groups. ``FORMAT.md`` describes the bytes."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from numpy.typing import NDArray

from distreg_storage.chunks import ArrayLayout, read_chunks, write_chunks
from distreg_storage.errors import DamagedError
from distreg_storage.files import Files, files_at
from distreg_storage.hierarchy import DOCUMENT_FOLDER, OBJECT_FOLDER, FolderGroups, list_members
from distreg_storage.metadata import (
    METADATA_FILE,
    add_checksum,
    encode_json,
    group_metadata,
    read_json,
    strip_checksum,
)
from distreg_storage.store import Arrays, Document


@dataclass(frozen=True)
class ZarrStore:
    """A `Store` in which each object is a Zarr group, on a disk, at a URL or in an archive.

    An object's own ``zarr.json``, its *record*, is written last, and marks it as complete. In a
    study the folders above the objects are groups too: see `FolderGroups`.
    """

    files: Files
    folder_groups: FolderGroups = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "folder_groups", FolderGroups(self.files))

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "ZarrStore":
        """Return the store at a path or URL. Nothing is read or written yet."""
        return cls(files_at(location))

    def put(
        self, key: str, arrays: Arrays, attributes: Document | None = None, durable: bool = False
    ) -> None:
        layouts = {name: ArrayLayout.of(array) for name, array in arrays.items()}
        self.folder_groups.ensure_above(key, is_document=False)
        for name, layout in layouts.items():
            write_chunks(self.files, f"{key}/{name}", layout, arrays[name], durable)
            self.files.write(
                f"{key}/{name}/{METADATA_FILE}", [encode_json(layout.metadata())], durable
            )
        record = {"arrays": {name: asdict(layout) for name, layout in layouts.items()}}
        checksummed = add_checksum({**record, "content": attributes or {}})
        self.files.write(
            f"{key}/{METADATA_FILE}", [encode_json(group_metadata(checksummed))], durable
        )

    def attributes(self, key: str) -> Document | None:
        record = self._read_record(key)
        return None if record is None else dict(record["content"])

    def get(
        self, key: str, names: Iterable[str] | None = None, rows: slice | None = None
    ) -> dict[str, NDArray[Any]]:
        layouts = self.layouts(key)
        wanted = layouts if names is None else [name for name in names if name in layouts]
        return {name: read_chunks(self.files, key, name, layouts[name], rows) for name in wanted}

    def write(self, key: str, document: Document, exclusive: bool = False) -> bool:
        self.folder_groups.ensure_above(key, is_document=True)
        return self.files.write(key, [encode_json(add_checksum(document))], True, exclusive)

    def read(self, key: str) -> Document | None:
        document = read_json(self.files, key, key)
        return None if document is None else strip_checksum(key, document)

    def children(self, folder: str) -> list[str]:
        return sorted(f"{folder}/{name}" for name in list_members(self.files, folder))

    def delete(self, key: str) -> None:
        self.folder_groups.forget()
        # The record goes first, so that a half-deleted object is not taken for a complete one.
        if not key.endswith(".json"):
            self.files.delete(f"{key}/{METADATA_FILE}")
        self.files.delete(key)

    def check(self, key: str) -> None:
        for name, layout in self.layouts(key).items():
            if read_json(self.files, key, f"{key}/{name}/{METADATA_FILE}") != layout.metadata():
                raise DamagedError(key, f"{name}/{METADATA_FILE} is missing or altered")
            read_chunks(self.files, key, name, layout, None)

    def layouts(self, key: str) -> dict[str, ArrayLayout]:
        """Return the type and shape of each array of an object, reading only its record."""
        record = self._read_record(key)
        if record is None:
            raise DamagedError(key, "it is missing")
        return {
            name: ArrayLayout(layout["data_type"], tuple(layout["shape"]), layout["chunk_rows"])
            for name, layout in record["arrays"].items()
        }

    def _read_record(self, key: str) -> Document | None:
        metadata = read_json(self.files, key, f"{key}/{METADATA_FILE}")
        if metadata is None or metadata in (OBJECT_FOLDER, DOCUMENT_FOLDER):
            return None
        if metadata != group_metadata(metadata.get("attributes")):
            raise DamagedError(key, f"{METADATA_FILE} is altered")
        return strip_checksum(key, metadata["attributes"])
