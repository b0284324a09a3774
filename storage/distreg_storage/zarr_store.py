"""A `Store` whose objects are Zarr groups. ``FORMAT.md`` describes the bytes."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import google_crc32c
from numpy.typing import NDArray

from distreg_storage.chunks import ArrayLayout, read_chunks, write_chunks
from distreg_storage.errors import DamagedError
from distreg_storage.files import Files, files_at
from distreg_storage.store import Arrays, Document

RECORD = "zarr.json"


@dataclass(frozen=True)
class ZarrStore:
    """A group's own ``zarr.json`` is written last, and is the record that it is complete."""

    files: Files

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "ZarrStore":
        """The store at a path or URL. Nothing is read or written yet."""
        return cls(files_at(location))

    def put(
        self, key: str, arrays: Arrays, attributes: Document | None = None, durable: bool = False
    ) -> None:
        layouts = {name: ArrayLayout.of(array) for name, array in arrays.items()}
        for name, layout in layouts.items():
            write_chunks(self.files, f"{key}/{name}", layout, arrays[name], durable)
            self.files.write(f"{key}/{name}/{RECORD}", [_encode(layout.metadata())], durable)
        record = {"arrays": {name: asdict(layout) for name, layout in layouts.items()}}
        sealed = seal({**record, "content": attributes or {}})
        self.files.write(f"{key}/{RECORD}", [_encode(group_metadata(sealed))], durable)

    def attributes(self, key: str) -> Document | None:
        record = self._record(key)
        return None if record is None else dict(record["content"])

    def get(
        self, key: str, names: Iterable[str] | None = None, rows: slice | None = None
    ) -> dict[str, NDArray[Any]]:
        layouts = self.layouts(key)
        wanted = layouts if names is None else [name for name in names if name in layouts]
        return {name: read_chunks(self.files, key, name, layouts[name], rows) for name in wanted}

    def write(self, key: str, document: Document, exclusive: bool = False) -> bool:
        return self.files.write(key, [_encode(seal(document))], True, exclusive)

    def read(self, key: str) -> Document | None:
        document = self.load_json(key, key)
        return None if document is None else unseal(key, document)

    def children(self, folder: str) -> list[str]:
        return sorted(f"{folder}/{name}" for name in self.files.list(folder) if name[:1] != ".")

    def delete(self, key: str) -> None:
        self.files.delete(f"{key}/{RECORD}")  # First, so that a half-deleted object is not seen.
        self.files.delete(key)

    def check(self, key: str) -> None:
        for name, layout in self.layouts(key).items():
            if self.load_json(key, f"{key}/{name}/{RECORD}") != layout.metadata():
                raise DamagedError(key, f"{name}/{RECORD} is missing or altered")
            read_chunks(self.files, key, name, layout, None)

    def layouts(self, key: str) -> dict[str, ArrayLayout]:
        """The type and shape of each array of an object, from its record alone."""
        record = self._record(key)
        if record is None:
            raise DamagedError(key, "it is missing")
        return {
            name: ArrayLayout(layout["data_type"], tuple(layout["shape"]), layout["chunk_rows"])
            for name, layout in record["arrays"].items()
        }

    def load_json(self, key: str, path: str) -> Document | None:
        """The JSON file at `path`, unchecked. If it cannot be parsed, `key` is damaged."""
        try:
            with self.files.open(path) as file:
                document = json.load(file)
        except FileNotFoundError:
            return None
        except (ValueError, RecursionError):
            document = None
        if not isinstance(document, dict):
            raise DamagedError(key, f"{path} is not a JSON object")
        return document

    def _record(self, key: str) -> Document | None:
        metadata = self.load_json(key, f"{key}/{RECORD}")
        if metadata is None:
            return None
        if metadata != group_metadata(metadata.get("attributes")):
            raise DamagedError(key, f"{RECORD} is altered")
        return unseal(key, metadata["attributes"])


def group_metadata(attributes: Any) -> Document:
    """The ``zarr.json`` of a group."""
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def _encode(document: Document) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def seal(document: Document) -> Document:
    """A document with a checksum of itself."""
    return {**document, "crc32c": google_crc32c.value(_encode(document))}


def unseal(key: str, sealed: Any) -> Document:
    """The inverse of `seal`. If the checksum fails, `key` is damaged."""
    try:
        document = {name: value for name, value in sealed.items() if name != "crc32c"}
        if seal(document) == sealed:
            return document
    except (AttributeError, ValueError):
        pass
    raise DamagedError(key, "its JSON fails its checksum")
