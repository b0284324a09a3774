"""The root group of a study or a model file, which says what it is and in which format."""

import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from distreg_storage.errors import FormatError
from distreg_storage.files import ZipFiles
from distreg_storage.zarr_store import RECORD, ZarrStore, group_metadata

FORMAT_VERSION = 1


def identify(store: ZarrStore, kind: str) -> str | None:
    """The unique id of the ``study`` or ``model`` at the root, or None if there is no root."""
    metadata = store.load_json(RECORD, RECORD)
    if metadata is None:
        return None
    mark = metadata.get("attributes")
    if not isinstance(mark, dict) or mark.get("distreg") != kind:
        raise FormatError(f"{store.files.root} is not a distreg {kind}.")
    if mark.get("format") != FORMAT_VERSION:
        raise FormatError(
            f"{store.files.root} is a {kind} of format {mark.get('format')}, which is newer than "
            f"this version of distreg reads ({FORMAT_VERSION}). Upgrade distreg."
        )
    return str(mark.get("id"))


def establish(store: ZarrStore, kind: str) -> None:
    """Write the root, unless another writer has."""
    mark = {"distreg": kind, "format": FORMAT_VERSION, "id": uuid.uuid4().hex}
    store.files.write(RECORD, [json.dumps(group_metadata(mark)).encode()], True, exclusive=True)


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
