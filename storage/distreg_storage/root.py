"""The root group of a study or a model file, which says what it is and in which format."""

import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from distreg_storage.errors import DamagedError, FormatError, NewerFormatError
from distreg_storage.files import ZipFiles
from distreg_storage.zarr_store import RECORD, ZarrStore, group_metadata, seal, unseal

FORMAT_VERSION = 1


def identify(store: ZarrStore, kind: str) -> str | None:
    """The unique id of the ``study`` or ``model`` at the root, or None if there is no root."""
    metadata = store.load_json(RECORD, RECORD)
    if metadata is None:
        return None
    mark = metadata.get("attributes")
    if not isinstance(mark, dict) or mark.get("distreg") != kind:
        raise FormatError(f"{store.files.root} is not a distreg {kind}.")
    require_readable(store, kind, mark.get("format"))
    return str(mark.get("id"))


def require_readable(store: ZarrStore, kind: str, version: object) -> None:
    """Raise unless `version` is a format that this package reads."""
    if not isinstance(version, int | float) or version < 1:
        raise DamagedError(RECORD, "it names no format")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{store.files.root} is a {kind} of format {version}, which is newer than this "
            f"version of distreg reads ({FORMAT_VERSION}). Upgrade distreg."
        )


def check(store: ZarrStore, kind: str) -> None:
    """Raise `DamagedError` unless the root is as `establish` wrote it, or is of a newer format."""
    try:
        identify(store, kind)
    except NewerFormatError:
        raise
    except FormatError:
        raise DamagedError(RECORD, f"it does not describe a {kind}") from None
    metadata = store.load_json(RECORD, RECORD)
    if metadata is None:
        raise DamagedError(RECORD, "it is missing")
    if metadata != group_metadata(seal(unseal(RECORD, metadata["attributes"]))):
        raise DamagedError(RECORD, "it is altered")


def establish(store: ZarrStore, kind: str, replace: bool = False) -> None:
    """Write the root, unless another writer has and it is not to be replaced."""
    mark = seal({"distreg": kind, "format": FORMAT_VERSION, "id": uuid.uuid4().hex})
    store.files.write(RECORD, [json.dumps(group_metadata(mark)).encode()], True, not replace)


@contextmanager
def new_archive(file: IO[bytes], kind: str) -> Iterator[ZarrStore]:
    """A store that writes one uncompressed zip file."""
    with zipfile.ZipFile(file, "w") as archive:
        store = ZarrStore(ZipFiles(archive, "archive"))
        establish(store, kind)
        yield store


@contextmanager
def open_archive(file: IO[bytes], name: str | os.PathLike[str], kind: str) -> Iterator[ZarrStore]:
    """A store that reads what `new_archive` wrote."""
    wrong = f"{name} is not a distreg {kind} file, or is cut short. Export or copy it again."
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, OSError, RuntimeError, ValueError) as error:
        raise FormatError(wrong) from error
    with archive:
        store = ZarrStore(ZipFiles(archive, str(name)))
        if identify(store, kind) is None:
            raise FormatError(wrong)
        yield store
