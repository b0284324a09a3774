"""Leases, which stop garbage collection from deleting what a running command needs.

A command takes a shared lease, and garbage collection takes an exclusive one. Each writes its own
lease before it looks for the other kind, so at least one of any two sees the other. Leases do not
keep writers apart: a ledger's exclusive create does that.
"""

import errno
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil

from distreg_storage.errors import DamagedError, StorageError
from distreg_storage.store import Document, Store

FOLDER = "leases"
RENEW_SECONDS = 30.0
EXPIRY_SECONDS = 600.0
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class BusyError(StorageError):
    """Another process is using the store, or this process's lease has lapsed."""


class Lease:
    """A claim on a store. A thread renews it, so it lapses if its process stops."""

    def __init__(self, store: Store, exclusive: bool) -> None:
        self._store, self._exclusive = store, exclusive
        self._key = f"{FOLDER}/{uuid.uuid4().hex}.json"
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
        found = []
        for key in self._store.children(FOLDER):
            try:
                other = self._store.read(key) if key != self._key else None
            except DamagedError:
                self._store.delete(key)  # If its holder is alive, it will soon renew it.
                continue
            if other is not None and not _is_alive(other):
                self._store.delete(key)
            elif other is not None and (self._exclusive or other["exclusive"]):
                found.append(other)
        return found

    def release(self) -> None:
        """Stop renewing the lease, and delete it."""
        self._released.set()
        self._thread.join()
        with suppress(OSError):
            self._store.delete(self._key)

    def _renew(self) -> None:
        now = time.time()
        holder = {"machine": _machine_id(), "process": os.getpid()}
        self._store.write(self._key, {"exclusive": self._exclusive, "renewed": now, **holder})
        self._lapsed |= now - self._renewed_at > EXPIRY_SECONDS / 2
        self._renewed_at = now

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(OSError):
                self._renew()


@contextmanager
def shared(store: Store) -> Iterator[Callable[[], None]]:
    """Hold a shared lease, after waiting for any exclusive one to end. Yield `Lease.confirm`."""
    lease = Lease(store, exclusive=False)
    try:
        while lease.conflicts():
            time.sleep(0.2)
        yield lease.confirm
    finally:
        lease.release()


@contextmanager
def shared_if_writable(store: Store) -> Iterator[None]:
    """Hold a shared lease for a reader, or no lease if the store is read-only or full."""
    with ExitStack() as stack:
        try:
            stack.enter_context(shared(store))
        except OSError as error:
            if not isinstance(error, PermissionError) and error.errno not in (
                errno.EROFS,
                *_DISK_FULL,
            ):
                raise
        yield


@contextmanager
def exclusive(store: Store) -> Iterator[Callable[[], None]]:
    """Hold the store's only lease, or raise `BusyError` at once. Yield `Lease.confirm`."""
    try:
        lease = Lease(store, exclusive=True)
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise
        raise BusyError("the disk is too full to hold a lease; free a few kilobytes") from error
    try:
        if conflicts := lease.conflicts():
            host = conflicts[0]["machine"].partition(" ")[0]
            raise BusyError(f"process {conflicts[0]['process']} on {host} is using the study")
        yield lease.confirm
    finally:
        lease.release()


def _machine_id() -> str:
    """Return the host name and the PID namespace, since containers can share a host name."""
    try:
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _is_alive(lease: Document) -> bool:
    if time.time() - lease["renewed"] > EXPIRY_SECONDS:
        return False
    if lease["machine"] != _machine_id():
        return True
    try:
        return bool(psutil.Process(lease["process"]).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)
