"""The Dask executor, which runs tasks on the workers of a `distributed.Client`."""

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
from distreg_storage.root import read_root_id

_WAIT_SECONDS = 120
_POLL_SECONDS = 2


class _Task(NamedTuple):
    """A future and, if it was meant for one worker, the pickles needed to submit it again."""

    future: Future[Any]
    pickled: tuple[bytes, ...] | None


class DaskExecutor:
    """An `Executor` on the workers of a client. No task depends on another's result."""

    remote = True

    def __init__(self, client: Client, memory: int | None = None) -> None:
        self._client, self._memory = client, memory
        self._store: ZarrStore | None = None
        self._workers: dict[str, Any] = {}
        self._refresh_workers()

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
        self._refresh_workers()
        pickled, addresses = _pickle(function), self._slot_addresses()
        with _task_queue() as running:
            for index, item in enumerate(items):
                address = addresses[affinity[index] % len(addresses)] if affinity else None
                running.append(self._submit(pickled, _pickle(item), worker=address))
                if len(running) > 2 * self.slots:
                    yield self._next_result(running)
            while running:
                yield self._next_result(running)

    def map_partitions(
        self,
        function: Callable[[Shared, Sequence[Item]], Result],
        shared: Shared,
        items: Sequence[Item],
        costs: Sequence[float],
    ) -> Iterator[Result]:
        self._refresh_workers()
        pickled, common, addresses = _pickle(function), _pickle(shared), self._slot_addresses()
        with _task_queue() as running:
            for address, part in zip(
                addresses, partition(items, costs, len(addresses)), strict=True
            ):
                if part:  # If its worker dies, another takes the partition and loads what it needs.
                    running.append(self._submit(pickled, common, _pickle(part), worker=address))
            while running:
                yield self._next_result(running)

    def run_in_each_process(self, function: Callable[[], object]) -> None:
        if self._client.status == "running":
            self._client.run(function, on_error="ignore")

    def check(self, store: ZarrStore) -> None:
        """Make sure that every worker has this version of distreg, and sees the same study.

        Workers that join later are checked at the start of the next batch of tasks.
        """
        self._store = store
        _require_version("The scheduler", self._client.run_on_scheduler(_version_probe()))
        self._check_workers(store, list(self._workers))

    def _slot_addresses(self) -> list[str]:
        """Return the address of each slot's worker.

        The workers are sorted by name, which a restarted worker keeps, so that a restart does not
        move the other workers' partitions.
        """
        by_name = sorted(self._workers, key=lambda address: str(self._workers[address]["name"]))
        return [address for address in by_name for _ in range(self._workers[address]["nthreads"])]

    def _check_workers(self, store: ZarrStore, addresses: list[str]) -> None:
        def run_on_workers(function: Callable[..., object], *arguments: object) -> dict[str, Any]:
            """Return each worker's answer, leaving out any worker that has just died."""
            answers = self._client.run(function, *arguments, workers=addresses, on_error="return")
            return {key: value for key, value in answers.items() if not isinstance(value, OSError)}

        for address, theirs in run_on_workers(_version_probe()).items():
            _require_version(f"The worker at {address}", theirs)
        ours = read_root_id(store, "study")
        for address, theirs in run_on_workers(_study_id_on_worker, store).items():
            if theirs != ours:
                raise InputError(
                    f"The worker at {address} cannot see the study at {store.files.root} "
                    f"({theirs}). Put it on a shared file system, at the same path, or at a URL "
                    "for which the workers have credentials."
                )

    def _submit(self, *pickled: bytes, worker: str | None = None) -> _Task:
        """Submit a task. It runs on `worker` if that is alive, and otherwise on any worker."""
        # Dask returns the old result for a key that it still holds, so every key must be new.
        key = f"distreg-{uuid.uuid4().hex}"
        placement = {"workers": [worker], "allow_other_workers": True} if worker else {}
        with self._translate_errors():
            future = self._client.submit(_call_pickled, *pickled, key=key, **placement)
        return _Task(future, pickled if worker else None)

    def _next_result(self, running: deque[_Task]) -> Any:
        """Return the oldest task's result, checking on the cluster while waiting for it.

        Dask alone would wait for ever on a cluster that has lost all its workers. It also does not
        give a new worker the tasks that were submitted for a dead one while there were none, so
        those are submitted again.
        """
        while not self._wait_briefly(running[0].future):
            self._refresh_workers()
            future, pickled = running[0]
            if pickled is not None and not self._is_assigned(future) and not future.done():
                future.release()
                running[0] = self._submit(*pickled)
        with self._translate_errors():
            return running.popleft().future.result()

    def _wait_briefly(self, future: Future[Any]) -> bool:
        """Wait a moment for a task, and return whether it is done."""
        with suppress(TimeoutError), self._translate_errors():
            future.exception(timeout=_POLL_SECONDS)
        return bool(future.done())

    def _is_assigned(self, future: Future[Any]) -> bool:
        with self._translate_errors():
            return any(future.key in keys for keys in self._client.processing().values())

    def _refresh_workers(self) -> None:
        """List the workers, waiting if there is none, and check any that have joined."""
        with self._translate_errors():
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
                self._check_workers(self._store, joined)
        self._workers = dict(workers)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn the ways in which Dask reports a lost worker or scheduler into short errors."""
        try:
            yield
        except KilledWorker:
            raise RunError(
                "Workers died repeatedly on one task, most likely for lack of memory. Raise "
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
def _task_queue() -> Iterator[deque[_Task]]:
    """Yield a queue for tasks, and cancel any that are still in it at the end."""
    running: deque[_Task] = deque()
    try:
        yield running
    finally:
        for task in running:
            task.future.release()


def _version_probe() -> Callable[[], str]:
    """Return a function that gives the installed version of distreg.

    It is a local function so that it is pickled by value: the other process may lack this module.
    """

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


def _pickle(value: object) -> bytes:
    """Pickle a value once. Dask would search it for futures, and pickle it, for every task."""
    return bytes(cloudpickle.dumps(value, protocol=5))


def _call_pickled(function: bytes, *arguments: bytes) -> Any:
    return pickle.loads(function)(*map(pickle.loads, arguments))


def _study_id_on_worker(store: ZarrStore) -> str:
    try:
        return read_root_id(store, "study") or "nothing is there"
    except (OSError, StorageError) as error:
        return without_secrets(str(error))


def lazy_array(shape_chunks: Sequence[Sequence[int]], dtype: str, chunk: Callable[..., Any]) -> Any:
    """Return a Dask array whose chunk (i, j) is ``chunk(i, j)``, given each axis's chunk sizes."""
    import dask.array

    name = f"distreg-{uuid.uuid4().hex}"
    pickled = _pickle(chunk)
    indices = itertools.product(*(range(len(sizes)) for sizes in shape_chunks))
    graph = {(name, *index): (_call_pickled, pickled, *map(_pickle, index)) for index in indices}
    return dask.array.Array(graph, name, tuple(map(tuple, shape_chunks)), dtype=dtype)
