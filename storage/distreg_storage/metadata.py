"""JSON files with checksums, and the metadata of Zarr groups."""

import json
from typing import Any

import google_crc32c

from distreg_storage.errors import DamagedError
from distreg_storage.files import Readable
from distreg_storage.store import Document

METADATA_FILE = "zarr.json"


def group_metadata(attributes: Any) -> Document:
    """Return the content of the ``zarr.json`` of a group with these attributes."""
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def encode_json(document: Document) -> bytes:
    """Return a document as compact ASCII JSON, which is the form that its checksum covers."""
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def read_json(files: Readable, key: str, path: str) -> Document | None:
    """Return the JSON object in the file at `path`, or None if there is no such file.

    No checksum is checked. If the file cannot be parsed, `key` is reported as damaged.
    """
    try:
        with files.open(path) as file:
            document = json.load(file)
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise DamagedError(key, f"{path} is not a JSON object")
    return document


def add_checksum(document: Document) -> Document:
    """Return a document with the extra key ``crc32c``, a checksum of its other keys."""
    return {**document, "crc32c": google_crc32c.value(encode_json(document))}


def strip_checksum(key: str, checksummed: Any) -> Document:
    """Undo `add_checksum`. If the checksum is wrong, `key` is reported as damaged."""
    try:
        document = {name: value for name, value in checksummed.items() if name != "crc32c"}
        if add_checksum(document) == checksummed:
            return document
    except (AttributeError, ValueError):
        pass
    raise DamagedError(key, "its JSON fails its checksum")
