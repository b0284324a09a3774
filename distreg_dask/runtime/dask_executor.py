"""The Dask executor, and the only module that imports Dask."""

from __future__ import annotations

import itertools
import pickle
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NamedTuple

import cloudpickle
from distributed import Client, Future, KilledWorker
from distributed.comm.core import CommClosedError

from distreg_dask.errors import InputError, RunError, without_secrets
from distreg_dask.runtime.executor import Item, Result, Shared, partition
from distreg_dask.runtime.memory import machine_memory
from distreg_storage import StorageError, ZarrStore
from distreg_storage.root import identify

_WAIT_SECONDS = 120
_LOOK_SECONDS = 2


class _Task(NamedTuple):
    """A future and, if it was meant for one worker, what it takes to submit it again."""

    future: Future[Any]
    packed: tuple[bytes, ...] | None


class DaskExecutor:
    """An `Executor` on the workers of a client. No task depends on another's result."""

    remote = True

    def __init__(self, client: Client, memory: int | None = None) -> None:
        self._client, self._memory = client, memory
        self._store: ZarrStore | None = None
        self._workers: dict[str, Any] = {}
        self._survey()

    @property
    def slots(self) -> int:
        return sum(int(worker["nthreads"]) for worker in self._workers.values())

    @property
    def processes(self) -> int:
        return len(self._workers)

    @property
    def memory(self) -> int:
        limits = [worker["memory_limit"] for worker in self._workers.values()]
        return int(
            min(filter(None, [*limits, self._memory]), default=machine_memory() // len(limits))
        )

    def map(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        affinity: Sequence[int] = (),
    ) -> Iterator[Result]:
        self._survey()
        packed, addresses = _pack(function), self._slot_addresses()
        with _cancelling() as running:
            for index, item in enumerate(items):
                address = addresses[affinity[index] % len(addresses)] if affinity else None
                running.append(self._submit(packed, _pack(item), worker=address))
                if len(running) > 2 * self.slots:
                    yield self._next(running)
            while running:
                yield self._next(running)

    def map_partitions(
        self,
        function: Callable[[Shared, Sequence[Item]], Result],
        shared: Shared,
        items: Sequence[Item],
        costs: Sequence[float],
    ) -> Iterator[Result]:
        self._survey()
        packed, common, affinity = _pack(function), _pack(shared), self._slot_addresses()
        with _cancelling() as running:
            for address, hand in zip(affinity, partition(items, costs, len(affinity)), strict=True):
                if hand:  # If its worker dies, another takes the hand and loads what it needs.
                    running.append(self._submit(packed, common, _pack(hand), worker=address))
            while running:
                yield self._next(running)

    def everywhere(self, function: Callable[[], object]) -> None:
        if self._client.status == "running":
            self._client.run(function, on_error="ignore")

    def check(self, store: ZarrStore) -> None:
        """Make sure that every worker has this version of distreg, and sees the same study.

        Workers that join later are checked at the start of the next batch of tasks.
        """
        self._store = store
        _require_version("The scheduler", self._client.run_on_scheduler(_version_probe()))
        self._admit(store, list(self._workers))

    def _slot_addresses(self) -> list[str]:
        """Each slot's worker. By name, which a restarted one keeps, so that no other moves."""
        by_name = sorted(self._workers, key=lambda address: str(self._workers[address]["name"]))
        return [address for address in by_name for _ in range(self._workers[address]["nthreads"])]

    def _admit(self, store: ZarrStore, addresses: list[str]) -> None:
        def ask(function: Callable[..., object], *arguments: object) -> dict[str, Any]:
            """A worker that has just died gives no answer, and needs none."""
            answers = self._client.run(function, *arguments, workers=addresses, on_error="return")
            return {key: value for key, value in answers.items() if not isinstance(value, OSError)}

        for address, theirs in ask(_version_probe()).items():
            _require_version(f"The worker at {address}", theirs)
        ours = identify(store, "study")
        for address, theirs in ask(_seen, store).items():
            if theirs != ours:
                raise InputError(
                    f"The worker at {address} cannot see the study at {store.files.root} "
                    f"({theirs}). Put it on a shared file system, at the same path, or at a URL "
                    "for which the workers have credentials."
                )

    def _submit(self, *packed: bytes, worker: str | None = None) -> _Task:
        """A task, for a `worker` if that lives, and otherwise for any."""
        # Dask answers a live key with its old result, whatever the arguments: never reuse one.
        key = f"distreg-{uuid.uuid4().hex}"
        place = {"workers": [worker], "allow_other_workers": True} if worker else {}
        with self._connected():
            future = self._client.submit(_call, *packed, key=key, **place)
        return _Task(future, packed if worker else None)

    def _next(self, running: deque[_Task]) -> Any:
        """The oldest task's result, with a look at the cluster now and then.

        Dask alone would wait for ever on a cluster that has lost its workers. Nor does it give a
        new worker the tasks that were meant for another while there was none.
        """
        while not self._settles(running[0].future):
            self._survey()
            future, packed = running[0]
            if packed is not None and not self._is_assigned(future) and not future.done():
                future.release()
                running[0] = self._submit(*packed)
        with self._connected():
            return running.popleft().future.result()

    def _settles(self, future: Future[Any]) -> bool:
        with suppress(TimeoutError), self._connected():
            future.exception(timeout=_LOOK_SECONDS)
        return bool(future.done())

    def _is_assigned(self, future: Future[Any]) -> bool:
        with self._connected():
            return any(future.key in keys for keys in self._client.processing().values())

    def _survey(self) -> None:
        with self._connected():
            try:
                while not (workers := self._client.scheduler_info(n_workers=-1)["workers"]):
                    self._client.wait_for_workers(1, timeout=_WAIT_SECONDS)
            except TimeoutError:
                raise RunError(
                    f"The Dask cluster has had no worker for {_WAIT_SECONDS} s. Start one, and run "
                    "the command again."
                ) from None
            joined = [address for address in workers if address not in self._workers]
            if joined and self._store is not None:
                self._admit(self._store, joined)
        self._workers = dict(workers)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """Turn the ways in which Dask reports a lost worker or scheduler into short errors."""
        try:
            yield
        except KilledWorker:
            raise RunError(
                "Workers died again and again on one task, most likely for want of memory. Raise "
                "--memory, and run the command again: finished work is kept."
            ) from None
        except Exception as error:
            lost = isinstance(error, CancelledError | CommClosedError)
            if not lost and self._client.status == "running":
                raise
            raise RunError(
                "The Dask scheduler went away. Start it, and run the command again: finished work "
                "is kept."
            ) from None


@contextmanager
def _cancelling() -> Iterator[deque[_Task]]:
    """A queue of tasks, of which any that are left at the end are cancelled."""
    running: deque[_Task] = deque()
    try:
        yield running
    finally:
        for task in running:
            task.future.release()


def _version_probe() -> Callable[[], str]:
    """A function that is pickled by value, since the other end may lack this module."""

    def installed() -> str:
        try:
            return version("distreg-dask")
        except PackageNotFoundError:
            return "none"

    return installed


def _require_version(who: str, theirs: object) -> None:
    if theirs != (ours := _version_probe()()):
        raise InputError(
            f"{who} has distreg version {theirs}, and this process has {ours}. Install the same "
            "version on the scheduler and on every worker."
        )


def _pack(value: object) -> bytes:
    """Dask would walk through every argument in search of futures, and pickle it for each task."""
    return bytes(cloudpickle.dumps(value, protocol=5))


def _call(function: bytes, *arguments: bytes) -> Any:
    return pickle.loads(function)(*map(pickle.loads, arguments))


def _seen(store: ZarrStore) -> str:
    try:
        return identify(store, "study") or "nothing is there"
    except (OSError, StorageError) as error:
        return without_secrets(str(error))


def lazy_array(shape_chunks: Sequence[Sequence[int]], dtype: str, chunk: Callable[..., Any]) -> Any:
    """A Dask array with these chunk sizes per axis, whose chunk (i, j) is ``chunk(i, j)``."""
    import dask.array

    name = f"distreg-{uuid.uuid4().hex}"
    packed = _pack(chunk)
    places = itertools.product(*(range(len(sizes)) for sizes in shape_chunks))
    graph = {(name, *place): (_call, packed, *map(_pack, place)) for place in places}
    return dask.array.Array(graph, name, tuple(map(tuple, shape_chunks)), dtype=dtype)
