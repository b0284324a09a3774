"""The root group of a study or a model file, which records its kind, format and id."""

import json
import os
import uuid
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from distreg_storage import lease
from distreg_storage.errors import DamagedError, FormatError, NewerFormatError
from distreg_storage.files import Buffers, LocalFiles, ZipFiles
from distreg_storage.hierarchy import DOCUMENT_FOLDER, HIERARCHY_ATTRIBUTE, consolidate
from distreg_storage.metadata import (
    METADATA_FILE,
    add_checksum,
    encode_json,
    group_metadata,
    read_json,
    strip_checksum,
)
from distreg_storage.store import Document
from distreg_storage.zarr_store import ZarrStore

FORMAT_VERSION = 2
# Every archive has this id, so that equal content gives equal bytes. Only a study needs its own.
_ARCHIVE_ID = "0" * 32


def read_root_id(store: ZarrStore, kind: str) -> str | None:
    """Return the id of the ``study`` or ``model`` in a store, or None if it has no root."""
    return _root_id(store, kind, read_json(store.files, METADATA_FILE, METADATA_FILE))


def read_root_format(store: ZarrStore, kind: str) -> int:
    """Return the format of the ``study`` or ``model`` in a store, or 0 if it has no root."""
    if (metadata := read_json(store.files, METADATA_FILE, METADATA_FILE)) is None:
        return 0
    _root_id(store, kind, metadata)
    return int(metadata["attributes"]["format"])


def _root_id(store: ZarrStore, kind: str, metadata: Document | None) -> str | None:
    if metadata is None:
        return None
    attributes = metadata.get("attributes")
    if not isinstance(attributes, dict) or attributes.get("distreg") != kind:
        raise FormatError(f"{store.files.root} is not a distreg {kind}.")
    require_supported_format(store, kind, attributes.get("format"))
    return str(attributes.get("id"))


def require_supported_format(store: ZarrStore, kind: str, version: object) -> None:
    """Raise unless `version` is a format that this package reads."""
    if not isinstance(version, int | float) or version < 1:
        raise DamagedError(METADATA_FILE, "it names no format")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{store.files.root} is a {kind} of format {version}, which is newer than this "
            f"version of distreg reads ({FORMAT_VERSION}). Upgrade distreg."
        )


def check_root(store: ZarrStore, kind: str) -> None:
    """Raise `DamagedError` if the root is missing or altered, or `NewerFormatError` if newer."""
    metadata = read_json(store.files, METADATA_FILE, METADATA_FILE)
    try:
        _root_id(store, kind, metadata)
    except NewerFormatError:
        raise
    except FormatError:
        raise DamagedError(METADATA_FILE, f"it does not describe a {kind}") from None
    if metadata is None:
        raise DamagedError(METADATA_FILE, "it is missing")
    if metadata != group_metadata(
        add_checksum(strip_checksum(METADATA_FILE, metadata["attributes"]))
    ):
        raise DamagedError(METADATA_FILE, "it is altered")


def write_root(store: ZarrStore, kind: str, replace: bool = False) -> None:
    """Write a root with a new id. Unless `replace`, one that another writer has made is kept."""
    _write_root(store, kind, uuid.uuid4().hex, exclusive=not replace)


def migrate(store: ZarrStore, kind: str, folders: Iterable[str]) -> None:
    """Bring a store of format 1 to the present format, by making its `folders` Zarr groups.

    The root is written last, so the next writer finishes a migration that was interrupted.
    `folders` is iterated only if there is something to do. It also writes a root again that
    `remove_if_unused` has just deleted.
    """
    if not store.folder_groups.is_hierarchy():
        root_id = read_root_id(store, kind) or uuid.uuid4().hex
        store.folder_groups.repair(folders)
        _write_root(store, kind, root_id, exclusive=False)


def remove_if_unused(store: ZarrStore, kind: str, own: Collection[str], spare: str) -> None:
    """Undo the creation of a store that has got nothing, unless another process is using it.

    `own` are the folders that it may have, and `spare` is one of them that can go even if it is
    not empty. The root goes last, so a kill leaves an empty store. Every writer takes its
    lease and then calls `migrate`, so either it writes the root again or its lease is seen here.
    """
    files = store.files

    def folders() -> set[str]:
        return set(own).intersection(files.list(""))

    with suppress(lease.BusyError, OSError):
        with lease.exclusive(store):
            if any(store.children(name) for name in folders() - {lease.FOLDER, spare}):
                return
            for name in folders() - {lease.FOLDER}:
                store.delete(name)
        for folder in (lease.FOLDER, ""):
            files.delete(f"{folder}/{METADATA_FILE}".lstrip("/"))
            if isinstance(files, LocalFiles):
                with suppress(OSError):  # It is not empty.
                    os.rmdir(os.path.join(files.root, folder))
            if folders():
                break
        if left := folders():
            store.folder_groups.repair(left)
            migrate(store, kind, left)


def _root_metadata(kind: str, root_id: str, **others: object) -> Document:
    attributes = {"distreg": kind, "format": FORMAT_VERSION, "id": root_id, **others}
    return group_metadata(add_checksum(attributes))


def _write_root(store: ZarrStore, kind: str, root_id: str, exclusive: bool) -> None:
    metadata = encode_json(_root_metadata(kind, root_id, **{HIERARCHY_ATTRIBUTE: True}))
    store.files.write(METADATA_FILE, [metadata], durable=True, exclusive=exclusive)
    store.folder_groups.forget()


class _ArchiveWriter(ZipFiles):
    """Writes an archive, and collects the Zarr metadata of what it writes, by path."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        super().__init__(archive, "archive")
        self.nodes: dict[str, Document] = {}

    def write(self, path: str, buffers: Buffers, durable: bool, exclusive: bool = False) -> bool:
        folder, _, name = path.rpartition("/")
        if name == METADATA_FILE:
            self.nodes[folder] = json.loads(b"".join(buffers))
        elif folder and name.endswith(".json"):
            self.nodes.setdefault(folder, DOCUMENT_FOLDER)
        return super().write(path, buffers, durable, exclusive)


@contextmanager
def new_archive(file: IO[bytes], kind: str) -> Iterator[ZarrStore]:
    """Yield a store that writes one uncompressed zip file.

    The root comes last, and describes the whole hierarchy. So the folders need no ``zarr.json``
    of their own.
    """
    with zipfile.ZipFile(file, "w") as archive:
        files = _ArchiveWriter(archive)
        yield ZarrStore(files)
        root = _root_metadata(kind, _ARCHIVE_ID)
        root["consolidated_metadata"] = consolidate(files.nodes)
        files.write(METADATA_FILE, [encode_json(root)], durable=False)


@contextmanager
def open_archive(file: IO[bytes], name: str | os.PathLike[str], kind: str) -> Iterator[ZarrStore]:
    """Yield a store that reads what `new_archive` wrote."""
    message = f"{name} is not a distreg {kind} file, or is cut short. Export or copy it again."
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, OSError, RuntimeError, ValueError) as error:
        raise FormatError(message) from error
    with archive:
        store = ZarrStore(ZipFiles(archive, str(name)))
        if read_root_id(store, kind) is None:
            raise FormatError(message)
        yield store
