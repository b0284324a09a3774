"""The tasks that the Dask executor submits, and what a worker does with each."""

from __future__ import annotations

import pickle
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import cloudpickle
from dask.base import annotate
from dask.task_spec import Task, TaskRef
from distributed import Client, Future

from distreg_dask.runtime.software import Software

# The driver fetches up to this many results of a job itself, which is quicker than a further task.
_FETCHED = 2
_FAN_IN = 4  # The results that one task combines.


@dataclass(frozen=True, eq=False)
class _Call:
    """A pickled function and its item, which Dask would otherwise hash to name the graph."""

    function: bytes
    item: bytes

    def __dask_tokenize__(self) -> None:
        return None  # The task's key is unique already.


@dataclass(eq=False)
class Job:
    """A pickled function to call on some pickled items, as one graph that can be submitted again.

    Attributes
    ----------
    affinity : the slot of each item, or nothing if any worker will do
    combine : a pickled function of two results, with which a tree of tasks reduces many to one
    keys, workers : those of the tasks that were last submitted, and the workers they are meant for
    """

    function: bytes
    items: Sequence[bytes]
    affinity: Sequence[int]
    combine: bytes = b""
    keys: set[str] = field(default_factory=set)
    workers: set[str] = field(default_factory=set)
    _futures: list[Future[bytes]] = field(default_factory=list)

    def submit(
        self, client: Client, addresses: Sequence[str | None], notify: Callable[[Job], None]
    ) -> None:
        """Submit the graph, given each slot's worker, and `notify` as each of its results ends.

        If a task's worker dies, another takes the task and loads what it needs.
        """
        graph: dict[str, Task] = {}
        placement: dict[str, list[str]] = {}

        def add(workers: list[str], runner: Callable[..., bytes], *arguments: object) -> str:
            key = new_key()
            graph[key] = Task(key, runner, tuple(Software.here()), *arguments)
            placement[key] = workers
            return key

        keys = []
        for index, item in enumerate(self.items):
            address = addresses[self.affinity[index] % len(addresses)] if self.affinity else None
            keys.append(add([address] if address else [], _run, _Call(self.function, item)))
        while len(keys) > _FETCHED:
            groups = [keys[start : start + _FAN_IN] for start in range(0, len(keys), _FAN_IN)]
            keys = [
                add(placement[group[0]], _combine, self.combine, *map(TaskRef, group))
                for group in groups
            ]
        self.keys, self.workers = set(graph), set().union(*placement.values())
        # The client sends a message every 10 ms at most, so all the tasks go in one.
        with annotate(workers=placement.get, allow_other_workers=True):
            self._futures = client.get(graph, keys, sync=False, fifo_timeout=0)
        for future in self._futures:
            future.add_done_callback(lambda _: notify(self))

    def has_failed(self) -> bool:
        """Return whether a task has raised an error."""
        return any(future.status == "error" for future in self._futures)

    def is_over(self) -> bool:
        """Return whether `results` would return or raise without waiting for a task."""
        return self.has_failed() or all(future.done() for future in self._futures)

    def results(self, client: Client) -> list[bytes]:
        """Fetch the pickled results that remain to be combined, or raise a task's error."""
        return list(client.gather(self._futures))

    def release(self) -> None:
        """Let the cluster forget the tasks, and cancel any that have not started."""
        for future in self._futures:
            future.release()


def new_key() -> str:
    """Return a key for a task. Dask would return the old result for a key that it still holds."""
    return f"distreg-{uuid.uuid4().hex}"


def pickled(value: object) -> bytes:
    """Pickle a value. Dask would search it for futures, and misjudge the size of a result."""
    return bytes(cloudpickle.dumps(value, protocol=5))


def call_pickled(sender: tuple[str, str], function: bytes, *arguments: bytes) -> Any:
    """Run a task. A worker can be given one as it joins, before the driver has checked it."""
    Software(*sender).require("A worker", Software.here())
    return pickle.loads(function)(*map(pickle.loads, arguments))


def _run(sender: tuple[str, str], call: _Call) -> bytes:
    return pickled(call_pickled(sender, call.function, call.item))


def _combine(sender: tuple[str, str], combine: bytes, *results: bytes) -> bytes:
    Software(*sender).require("A worker", Software.here())
    return pickled(reduce(pickle.loads(combine), map(pickle.loads, results)))
