"""Leases keep deletion away from work in progress. Writers need none to exclude one another.

Work takes a shared lease and deletion an exclusive one. Each writes its lease before it looks for
the other kind, so at least one of any two sees the other.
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
_FULL = (errno.ENOSPC, errno.EDQUOT)


class BusyError(StorageError):
    """Another process is using the store."""


class Lease:
    """A claim that is renewed in the background, and lapses when its process stops."""

    def __init__(self, store: Store, exclusive: bool) -> None:
        self._store, self._exclusive = store, exclusive
        self._key = f"{FOLDER}/{uuid.uuid4().hex}.json"
        self._renewed = time.time()
        self._lapsed = False
        self._ended = threading.Event()
        self._renew()
        self._thread = threading.Thread(target=self._keep, daemon=True)
        self._thread.start()

    def confirm(self) -> None:
        """Call before a step that relies on the lease: a suspended process may have lost it."""
        if self._lapsed or time.time() - self._renewed > EXPIRY_SECONDS / 2:
            raise BusyError(
                "This process was out of touch with the study for minutes, and its unfinished "
                "work may have been collected. Run the command again."
            )

    def rivals(self) -> list[Document]:
        """The live leases that conflict with this one. Dead ones are removed."""
        found = []
        for key in self._store.children(FOLDER):
            try:
                other = self._store.read(key) if key != self._key else None
            except DamagedError:
                self._store.delete(key)  # If its holder lives, it is written again shortly.
                continue
            if other is not None and not _alive(other):
                self._store.delete(key)
            elif other is not None and (self._exclusive or other["exclusive"]):
                found.append(other)
        return found

    def end(self) -> None:
        """Give the lease up."""
        self._ended.set()
        self._thread.join()
        with suppress(OSError):
            self._store.delete(self._key)

    def _renew(self) -> None:
        now = time.time()
        holder = {"machine": _machine(), "process": os.getpid()}
        self._store.write(self._key, {"exclusive": self._exclusive, "renewed": now, **holder})
        self._lapsed |= now - self._renewed > EXPIRY_SECONDS / 2
        self._renewed = now

    def _keep(self) -> None:
        while not self._ended.wait(RENEW_SECONDS):
            with suppress(OSError):
                self._renew()


@contextmanager
def shared(store: Store) -> Iterator[Callable[[], None]]:
    """Hold off deletion, once any that is under way has ended. Yields `Lease.confirm`."""
    lease = Lease(store, exclusive=False)
    try:
        while lease.rivals():
            time.sleep(0.2)
        yield lease.confirm
    finally:
        lease.end()


@contextmanager
def shared_if_writable(store: Store) -> Iterator[None]:
    """`shared`, for a reader, which does without a lease where it cannot write one."""
    with ExitStack() as stack:
        try:
            stack.enter_context(shared(store))
        except OSError as error:
            if not isinstance(error, PermissionError) and error.errno not in (errno.EROFS, *_FULL):
                raise
        yield


@contextmanager
def exclusive(store: Store) -> Iterator[Callable[[], None]]:
    """Be the store's only user, or raise `BusyError` at once. Yields `Lease.confirm`."""
    try:
        lease = Lease(store, exclusive=True)
    except OSError as error:
        if error.errno not in _FULL:
            raise
        raise BusyError("the disk is too full to hold a lease; free a few kilobytes") from error
    try:
        if rivals := lease.rivals():
            host = rivals[0]["machine"].partition(" ")[0]
            raise BusyError(f"process {rivals[0]['process']} on {host} is using the study")
        yield lease.confirm
    finally:
        lease.end()


def _machine() -> str:
    """Names the space of process ids: containers can share a host name, but not this."""
    try:
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _alive(lease: Document) -> bool:
    if time.time() - lease["renewed"] > EXPIRY_SECONDS:
        return False
    if lease["machine"] != _machine():
        return True
    try:
        return bool(psutil.Process(lease["process"]).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)
