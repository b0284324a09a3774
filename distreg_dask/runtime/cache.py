"""Data that a process keeps in memory between the tasks of a run, such as Gram tiles.

It is only a cache: a task that lands on a new worker loads what it lacks, so nothing is lost with
a worker. Several runs may share a process, as when two fits use one Dask cluster. They share one
budget, which is the smallest that any active run gives, under these rules:

- A run may fill any room that is free.
- A run that needs more takes it from idle runs, since a killed driver never cleans up.
- While it holds less than an equal share, it also takes from runs that hold more than that.
- What a run has pinned is taken from it only once it is idle.
"""

import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

from distreg_dask.runtime.executor import Executor

# A run that has not used the cache for this long may lose all of its data to another run.
IDLE_SECONDS = 300.0


class HasNbytes(Protocol):
    """Anything that knows its size in memory."""

    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=HasNbytes)


@dataclass
class _RunData:
    """One run's cached values in this process, by section and key, in order of arrival."""

    process_bytes: int
    last_used: float = 0.0
    pinned_bytes: int = 0
    values: dict[tuple[str, Hashable], Any] = field(default_factory=dict)
    pinned: dict[Hashable, Any] = field(default_factory=dict)
    section_sizes: Counter[str] = field(default_factory=Counter)

    @property
    def nbytes(self) -> int:
        return self.section_sizes.total() + self.pinned_bytes

    def evict_newest(self) -> None:
        (section, _), value = self.values.popitem()
        self.section_sizes[section] -= value.nbytes


_runs: dict[str, _RunData] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class WorkerCache:
    """A handle on one section of a run's cache, in whichever process uses the handle.

    Attributes
    ----------
    run_id : the id that `cache_scope` yielded
    section : a name for one kind of value, such as tiles or blocks of embeddings
    section_bytes : the most that this section may hold in a process
    process_bytes : the most that all sections of all runs together may hold in a process
    """

    run_id: str
    section: str
    section_bytes: int
    process_bytes: int

    def has(self, key: Hashable) -> bool:
        """Return whether a value is cached. Another run may still evict it before `get`."""
        with _lock:
            return (self.section, key) in self._touch().values

    def admits(self, nbytes: int) -> bool:
        """Return whether a new value of this size would be cached."""
        with _lock:
            return self._can_hold(self._touch(), nbytes)

    def get(self, key: Hashable, load: Callable[[], Value]) -> Value:
        """Return the cached value, or else ``load()``, which is cached if there is room.

        A run never evicts its own values. Every pass needs all of them, so replacing one with
        another would save nothing.
        """
        with _lock:
            value: Value | None = self._touch().values.get((self.section, key))
        if value is None:
            value = load()
            with _lock:
                run = self._touch()
                if (self.section, key) not in run.values and self._can_hold(run, value.nbytes):
                    _make_room(value.nbytes)
                    run.values[self.section, key] = value
                    run.section_sizes[self.section] += value.nbytes
        return value

    def pin(self, key: Hashable, load: Callable[[], Value]) -> Value:
        """Do as `get` does for a value that is too costly to load again, and so is always kept.

        It displaces other values, even the run's own. The caller must keep within the budget.
        """
        with _lock:
            value: Value | None = self._touch().pinned.get((self.section, key))
        if value is None:
            value = load()
            with _lock:
                if (self.section, key) not in (run := self._touch()).pinned:
                    _make_room(value.nbytes)
                    run.pinned[self.section, key] = value
                    run.pinned_bytes += value.nbytes
        return value

    def unpin_all(self) -> None:
        """Drop all that the run has pinned in this process."""
        with _lock:
            run = self._touch()
            run.pinned, run.pinned_bytes = {}, 0

    def _touch(self) -> _RunData:
        """Return this run's data, and mark the run as active."""
        if self.run_id not in _runs:
            _runs[self.run_id] = _RunData(self.process_bytes)
        _runs[self.run_id].last_used = time.monotonic()
        return _runs[self.run_id]

    def _can_hold(self, run: _RunData, nbytes: int) -> bool:
        if run.section_sizes[self.section] + nbytes > self.section_bytes:
            return False
        active = _active_runs().values()
        budget = min(other.process_bytes for other in active)
        is_free = sum(other.nbytes for other in active) + nbytes <= budget
        return is_free or run.nbytes + nbytes <= budget / len(active)


def _active_runs() -> dict[str, _RunData]:
    """Return the runs that are not idle, counting back from the latest use of the cache."""
    now = max(run.last_used for run in _runs.values())
    return {run_id: run for run_id, run in _runs.items() if now - run.last_used <= IDLE_SECONDS}


def _make_room(nbytes: int) -> None:
    """Evict until `nbytes` more are within the budget, or only pinned values are left.

    Idle runs go first, and then the largest. If `_can_hold` has allowed the bytes, that one holds
    more than an equal share, because the run that asks will hold no more than one.
    """
    active = _active_runs()
    budget = min(run.process_bytes for run in active.values())
    while sum(run.nbytes for run in _runs.values()) + nbytes > budget:
        if idle := _runs.keys() - active.keys():
            del _runs[min(idle, key=lambda run_id: _runs[run_id].last_used)]
        elif holders := [run for run in active.values() if run.values]:
            max(holders, key=lambda run: run.nbytes).evict_newest()
        else:
            return


@contextmanager
def cache_scope(executor: Executor) -> Iterator[str]:
    """Yield a new run id for `WorkerCache`, and free that run's data everywhere at the end."""
    run_id = uuid.uuid4().hex
    try:
        yield run_id
    finally:
        _release(run_id)  # The driver may have cached data too.
        with suppress(OSError):  # A cluster that has gone holds nothing.
            executor.run_in_each_process(partial(_release, run_id))


def _release(run_id: str) -> None:
    with _lock:
        _runs.pop(run_id, None)
