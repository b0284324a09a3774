"""Leases, which stop garbage collection from deleting what a running command needs.

A command takes a shared lease, and garbage collection takes an exclusive one. Each writes its own
lease before it looks for the other kind, so at least one of any two sees the other. Leases do not
keep writers apart: a ledger's exclusive create does that.

A full disk has no room for a document, but still has room for an empty file. So that garbage
collection can free space there, its lease may be an empty file whose name says what it would hold.
"""

import errno
import math
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import parse_qsl, urlencode

import psutil

from distreg_storage.errors import DamagedError, StorageError
from distreg_storage.files import DISK_FULL
from distreg_storage.store import Document
from distreg_storage.zarr_store import ZarrStore

FOLDER = "leases"
RENEW_SECONDS = 30.0
EXPIRY_SECONDS = 600.0
_EMPTY_SUFFIX = ".empty.json"
# A wait for a live process of this machine is not worth a message unless it lasts this long.
_BRIEF_SECONDS = 3.0


class BusyError(StorageError):
    """Another process is using the store, or this process's lease has lapsed."""


class Lease:
    """A claim on a store. A thread renews it, so it lapses if its process stops.

    Leases with the same `holder` do not conflict, so a command may collect garbage as one step.
    """

    def __init__(self, store: ZarrStore, exclusive: bool, holder: str | None = None) -> None:
        self._store, self._exclusive = store, exclusive
        self._prefix = f"{FOLDER}/{holder or uuid.uuid4().hex}"
        self._key = f"{self._prefix}{'-exclusive' * exclusive}.json"
        self._empty_key: str | None = None
        self._renewed_at = time.time()
        self._lapsed = False
        self._released = threading.Event()
        self._renew()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)
        self._thread.start()

    def confirm(self) -> None:
        """Raise `BusyError` if the lease may have lapsed, as when the process was suspended.

        Call this just before a commit or a deletion.
        """
        if self._lapsed or time.time() - self._renewed_at > EXPIRY_SECONDS / 2:
            raise BusyError(
                "This process did not renew its lease on the study for several minutes, so "
                "`distreg gc` may have deleted its unfinished work. Run the command again."
            )

    def conflicts(self) -> list[Document]:
        """Return the live leases that conflict with this one, and delete those that are dead."""
        others = _live_leases(self._store, self._prefix)
        return [other for other in others if self._exclusive or other["exclusive"]]

    def release(self) -> None:
        """Stop renewing the lease, and delete it or, if the store refuses, mark it as expired."""
        self._released.set()
        self._thread.join()
        with suppress(OSError):
            self._replace_empty_file(None)
            try:
                self._store.delete(self._key)
            except OSError:
                self._store.write(self._key, self._describe(0.0))

    def _describe(self, renewed: float) -> Document:
        holder = {"machine": _machine_id(), "process": os.getpid()}
        return {"exclusive": self._exclusive, "renewed": renewed, **holder}

    def _renew(self) -> None:
        now = time.time()
        try:
            self._store.write(self._key, self._describe(now))
        except OSError as error:
            if not self._exclusive or error.errno not in DISK_FULL:
                raise
            fields = urlencode(self._describe(now))
            self._replace_empty_file(f"{self._key.removesuffix('.json')}&{fields}{_EMPTY_SUFFIX}")
        self._lapsed |= now - self._renewed_at > EXPIRY_SECONDS / 2
        self._renewed_at = now

    def _replace_empty_file(self, key: str | None) -> None:
        if key is not None:
            self._store.files.write(key, [], durable=False)
        previous, self._empty_key = self._empty_key, key
        if previous not in (None, key):
            self._store.delete(str(previous))

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(OSError):
                self._renew()


@contextmanager
def shared(
    store: ZarrStore, say: Callable[[str], None] = lambda text: None, holder: str | None = None
) -> Iterator[Callable[[], None]]:
    """Hold a shared lease, after waiting for any exclusive one to end. Yield `Lease.confirm`.

    `say` is told what it waits for.
    """
    lease = Lease(store, exclusive=False, holder=holder)
    try:
        _wait_for(lease.conflicts, say)
        yield lease.confirm
    finally:
        lease.release()


@contextmanager
def shared_if_writable(
    store: ZarrStore, say: Callable[[str], None] = lambda text: None
) -> Iterator[bool]:
    """Hold a shared lease for a reader, unless the store is read-only or full. Yield whether so."""
    with ExitStack() as stack:
        try:
            stack.enter_context(shared(store, say))
            held = True
        except OSError as error:
            if not _is_unwritable(error):
                raise
            _wait_for(lambda: [other for other in _live_leases(store) if other["exclusive"]], say)
            held = False
        yield held


@contextmanager
def exclusive(store: ZarrStore, holder: str | None = None) -> Iterator[Callable[[], None]]:
    """Hold the store alone, or raise `BusyError` at once. Yield `Lease.confirm`."""
    lease = Lease(store, exclusive=True, holder=holder)
    try:
        _require_none(lease.conflicts())
        yield lease.confirm
    finally:
        lease.release()


@contextmanager
def exclusive_if_writable(store: ZarrStore) -> Iterator[Callable[[], None]]:
    """Do as `exclusive` does for a dry run, but hold no lease if the store cannot be written."""
    with ExitStack() as stack:
        try:
            confirm = stack.enter_context(exclusive(store))
        except OSError as error:
            if not _is_unwritable(error):
                raise
            _require_none(_live_leases(store))
            confirm = _never_lapses
        yield confirm


def _never_lapses() -> None:
    """Stand in for `Lease.confirm` where no lease is held."""


def _is_unwritable(error: OSError) -> bool:
    return isinstance(error, PermissionError) or error.errno in (errno.EROFS, *DISK_FULL)


def _live_leases(store: ZarrStore, own_prefix: str | None = None) -> list[Document]:
    """Return the live leases other than one's own, and delete the dead ones if that is allowed."""
    found = []
    for key in store.children(FOLDER):
        if own_prefix and key.startswith(own_prefix):
            continue
        try:
            if (lease := _read(store, key)) is None:
                continue
        except DamagedError:
            lease = None  # If its holder is alive, it will soon renew it.
        if lease is not None and _is_alive(lease):
            found.append(lease)
        else:
            with suppress(OSError):
                store.delete(key)
    return found


def _read(store: ZarrStore, key: str) -> Document | None:
    if not key.endswith(_EMPTY_SUFFIX):
        return store.read(key)
    fields = dict(parse_qsl(key.removesuffix(_EMPTY_SUFFIX)))
    try:
        holder = {"machine": fields["machine"], "process": int(fields["process"])}
        return {"exclusive": True, "renewed": float(fields["renewed"]), **holder}
    except (KeyError, ValueError):
        raise DamagedError(key, "its name is altered") from None


def _wait_for(conflicts: Callable[[], list[Document]], say: Callable[[str], None]) -> None:
    """Wait until there are no conflicts, and say once what they are."""
    start, said = time.time(), False
    while found := conflicts():
        if not said and (_is_remote(found[0]) or time.time() - start > _BRIEF_SECONDS):
            say(f"Waiting for `distreg gc` to finish: {_in_use_by(found[0])}.")
            said = True
        time.sleep(0.2)


def _require_none(conflicts: list[Document]) -> None:
    if conflicts:
        raise BusyError(_in_use_by(conflicts[0]))


def _in_use_by(lease: Document) -> str:
    text = f"process {lease['process']} on {lease['machine'].partition(' ')[0]} is using the study"
    if not _is_remote(lease):
        return text
    minutes = max(1, math.ceil((lease["renewed"] + EXPIRY_SECONDS - time.time()) / 60))
    return f"{text}. If it has died, its lease lapses within {minutes} min"


def _is_remote(lease: Document) -> bool:
    return bool(lease["machine"] != _machine_id())


def _machine_id() -> str:
    """Return the host name and the PID namespace, since containers can share a host name."""
    try:
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _is_alive(lease: Document) -> bool:
    if time.time() - lease["renewed"] > EXPIRY_SECONDS:
        return False
    if _is_remote(lease):
        return True
    try:
        return bool(psutil.Process(lease["process"]).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)
