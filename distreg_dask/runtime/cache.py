"""What a worker keeps in memory between the tasks of one stage.

It is only a cache: a task that lands on a fresh worker loads what it lacks, so nothing is lost
with a worker. A process serves one stage at a time, which bounds its memory even when a driver
is killed before it can clean up.
"""

import threading
import uuid
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from distreg_dask.runtime.executor import Executor


class Measured(Protocol):
    """Anything that knows its size."""

    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=Measured)


@dataclass
class _Shelf:
    values: dict[Hashable, Any] = field(default_factory=dict)
    used: int = 0


_shelves: dict[tuple[str, str], _Shelf] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class WorkerCache:
    """A handle, sent with each task, on up to `budget` bytes of every process's memory."""

    stage: str
    shelf: str
    budget: int

    def has(self, key: Hashable) -> bool:
        """Whether a value is kept."""
        return key in _shelves.get((self.stage, self.shelf), _Shelf()).values

    def admits(self, nbytes: int) -> bool:
        """Whether there is room for a value."""
        return _shelves.get((self.stage, self.shelf), _Shelf()).used + nbytes <= self.budget

    def get(self, key: Hashable, load: Callable[[], Value]) -> Value:
        """The kept value, or ``load()``, which is kept if there is room.

        Nothing is evicted: every pass needs every value, so one is as good to keep as another.
        """
        with _lock:
            if any(stage != self.stage for stage, _ in _shelves):
                _shelves.clear()
            shelf = _shelves.setdefault((self.stage, self.shelf), _Shelf())
        value: Value | None = shelf.values.get(key)
        if value is None:
            value = load()
            with _lock:
                if key not in shelf.values and shelf.used + value.nbytes <= self.budget:
                    shelf.values[key] = value
                    shelf.used += value.nbytes
        return value


@contextmanager
def cache_scope(executor: Executor) -> Iterator[str]:
    """Yield a name for `WorkerCache.stage`, and free what was kept under it at the end."""
    try:
        yield uuid.uuid4().hex
    finally:
        _vacate()
        with suppress(OSError):  # A cluster that has gone keeps nothing.
            executor.everywhere(_vacate)


def _vacate() -> None:
    with _lock:
        _shelves.clear()
