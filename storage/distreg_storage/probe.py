"""Checking that a store offers exclusive create, without which writers overwrite one another."""

import uuid
from contextlib import suppress

from distreg_storage.errors import DamagedError, UnsafeStoreError
from distreg_storage.files import PARTIAL_SUFFIX, Files
from distreg_storage.keys import fingerprint
from distreg_storage.remote import RemoteFiles
from distreg_storage.zarr_store import ZarrStore


def probe(files: Files) -> None:
    """Create a file twice, and raise `UnsafeStoreError` unless just the first attempt succeeds."""
    path = f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    try:
        # The write is durable because it may be the one that creates the study's folder.
        created = [files.write(path, [data], True, exclusive=True) for data in (b"1", b"2")]
    finally:
        with suppress(OSError):
            files.delete(path)
    if created != [True, False]:
        raise UnsafeStoreError(
            files.root, "the store ignores conditional writes (If-None-Match), and replaces files"
        )


def probe_once(store: ZarrStore, folder: str) -> None:
    """Probe a store, unless a document in `folder` says that it has passed.

    That document is named after the server and the URL, so a copy of the study elsewhere is probed
    anew. A disk needs none, since probing it costs less than reading one.
    """
    files = store.files
    if not isinstance(files, RemoteFiles):
        probe(files)
        return
    key = f"{folder}/probe-{fingerprint(files.server(), files.root)}.json"
    with suppress(DamagedError):
        if store.read(key) is not None:
            return
    probe(files)
    store.write(key, {"exclusive_create": True})
