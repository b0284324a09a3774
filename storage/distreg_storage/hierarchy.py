"""The ``zarr.json`` files that make a study's folders Zarr groups, so that Zarr can browse it.

They serve other programs only: distreg reads nothing from them. A folder's group is written
durably before anything in the folder, so that a kill leaves nothing outside the hierarchy. Writers
need not coordinate, since they all write the same bytes.
"""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

from distreg_storage.chunks import ArrayLayout
from distreg_storage.errors import DamagedError
from distreg_storage.files import Files
from distreg_storage.metadata import METADATA_FILE, encode_json, group_metadata, read_json
from distreg_storage.store import Document

# The attribute of the root that says that every folder is a group.
HIERARCHY_ATTRIBUTE = "hierarchy"
OBJECT_FOLDER = group_metadata({})
# Zarr warns of every plain file that it finds in a group, even in one with consolidated metadata.
# It does not look inside an array, so a folder of JSON documents is declared as an empty array.
DOCUMENT_FOLDER = ArrayLayout("uint8", (0,), 1).metadata() | {
    "attributes": {"note": "This is a folder of JSON documents. Read them as plain files."}
}


def list_members(files: Files, folder: str) -> list[str]:
    """Return the names in a folder, without its own metadata or any temporary file."""
    return members_among(files.list(folder))


def members_among(names: Iterable[str]) -> list[str]:
    """Do as `list_members` does, given all the names in a folder."""
    return [name for name in names if name[:1] != "." and name != METADATA_FILE]


def consolidate(nodes: Mapping[str, Document]) -> Document:
    """Return Zarr's consolidated metadata for these groups and arrays and the folders above them.

    `nodes` maps each path to its metadata. A root that holds the result is a complete hierarchy
    with no file in any folder, which suits a store that never changes.
    """
    folders = {str(folder) for path in nodes for folder in PurePosixPath(path).parents} - {"."}
    metadata = dict.fromkeys(folders, OBJECT_FOLDER) | dict(nodes)
    return {"kind": "inline", "must_understand": False, "metadata": dict(sorted(metadata.items()))}


class FolderGroups:
    """Writes, checks and repairs the groups of a store's folders.

    It remembers which folders it has checked, so that writing a tile costs no extra request. Copies
    that are sent to a worker with different tasks share that memory, through `session`.
    """

    def __init__(self, files: Files, session: str | None = None) -> None:
        self._files = files
        self._session = session or uuid.uuid4().hex
        self._checked = _checked_folders(self._session)

    def __reduce__(self) -> tuple[Any, ...]:
        return FolderGroups, (self._files, self._session)

    def forget(self) -> None:
        """Forget which folders were checked, here and in the copies that are sent from now on.

        The store calls this when it deletes what may be a folder. Another process deletes one only
        between leases, and each lease has a store of its own.
        """
        self._session = uuid.uuid4().hex
        self._checked = _checked_folders(self._session)

    def is_hierarchy(self) -> bool:
        """Return whether the store has a root that says that its folders are groups."""
        attributes = (self._read("") or {}).get("attributes")
        return isinstance(attributes, dict) and attributes.get(HIERARCHY_ATTRIBUTE) is True

    def note_listing(self, folder: str, names: Sequence[str]) -> None:
        """Take a folder that lists its group as checked, for the kinds of member that it holds."""
        members = members_among(names)
        if METADATA_FILE in names and members:
            self._checked.add((folder, True))
            if not _are_documents(members):
                self._checked.add((folder, False))

    def note_member(self, key: str, is_document: bool) -> None:
        """Take the folder of a key that exists as checked, since its group was written first."""
        self._checked.add((key.rpartition("/")[0], is_document))

    def ensure_above(self, key: str, is_document: bool) -> None:
        """Make the folders above a key groups, outermost first, if the store is a hierarchy."""
        folder, checked = key.rpartition("/")[0], self._checked
        if not folder or (folder, is_document) in checked:
            return
        metadata = self._read(folder)
        if metadata != (DOCUMENT_FOLDER if is_document else OBJECT_FOLDER) and self.is_hierarchy():
            self.ensure_above(folder, is_document=False)
            self._write(folder, is_document and _are_documents(list_members(self._files, folder)))
        checked.add((folder, is_document))

    def find_damage(self, folders: Iterable[str]) -> Iterator[DamagedError]:
        """Yield an error for each folder whose group is missing or altered."""
        for folder in folders if self.is_hierarchy() else ():
            # A running writer adds the group before any member, so the members are listed first.
            members, metadata = list_members(self._files, folder), self._read(folder)
            # A kill while a folder is created or deleted may leave it empty and without a group.
            if metadata is None and not members:
                continue
            if not _is_suitable(metadata, members):
                reason = "it is missing" if metadata is None else "it is altered"
                yield DamagedError(_metadata_path(folder), reason)

    def repair(self, folders: Iterable[str]) -> list[str]:
        """Write the groups that are missing or altered, and return the paths of their files."""
        written = []
        for folder in folders:
            members = list_members(self._files, folder)
            if not _is_suitable(self._read(folder), members):
                with suppress(FileExistsError):  # It is a stray file, and not a folder.
                    self._write(folder, bool(members) and _are_documents(members))
                    written.append(_metadata_path(folder))
        return written

    def _read(self, folder: str) -> Document | None:
        """Return a folder's metadata: None if it is missing, and empty if it cannot be parsed."""
        try:
            return read_json(self._files, folder, _metadata_path(folder))
        except DamagedError:
            return {}

    def _write(self, folder: str, only_documents: bool) -> None:
        metadata = DOCUMENT_FOLDER if only_documents else OBJECT_FOLDER
        self._files.write(_metadata_path(folder), [encode_json(metadata)], durable=True)


@lru_cache(maxsize=64)
def _checked_folders(session: str) -> set[tuple[str, bool]]:
    """Return this process's set of the (folder, is_document) pairs checked in a session."""
    return set()


def _metadata_path(folder: str) -> str:
    return f"{folder}/{METADATA_FILE}".lstrip("/")


def _are_documents(names: Iterable[str]) -> bool:
    return all(name.endswith(".json") for name in names)


def _is_suitable(metadata: Document | None, members: Iterable[str]) -> bool:
    """Return whether a folder's metadata is intact, and hides no object from Zarr."""
    return metadata == OBJECT_FOLDER or (metadata == DOCUMENT_FOLDER and _are_documents(members))
