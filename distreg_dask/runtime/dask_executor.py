"""The Dask executor, which runs tasks on the workers of a `distributed.Client`."""

from __future__ import annotations

import itertools
import pickle
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import cloudpickle
from distributed import Client, Future, KilledWorker
from distributed.comm.core import CommClosedError

from distreg_dask.errors import InputError, RunError, without_secrets
from distreg_dask.runtime.executor import Item, Result, Shared, partition
from distreg_dask.runtime.memory import machine_memory
from distreg_dask.runtime.monitor import Monitor
from distreg_dask.runtime.software import PACKAGE, Software
from distreg_storage import StorageError, ZarrStore
from distreg_storage.root import read_root_id

_WAIT_SECONDS = 120
_QUIET_SECONDS = 5
_POLL_SECONDS = 2
_NO_WORKER = ("The Dask cluster has no worker", "Start one")
_ALL_PAUSED = (
    "Every Dask worker is paused for lack of memory",
    "Restart the workers or give them more memory",
)


class _Task(NamedTuple):
    """A future, the pickles needed to submit it again, and whether it is meant for one worker."""

    future: Future[Any]
    pickled: tuple[bytes, ...]
    placed: bool


class DaskExecutor:
    """An `Executor` on the workers of a client. No task depends on another's result.

    No function is sent to the scheduler or to a worker before its software has been compared with
    that of this process.
    """

    remote = True

    def __init__(
        self, client: Client, memory: int | None = None, monitor: Monitor | None = None
    ) -> None:
        self._client, self._memory, self._monitor = client, memory, monitor or Monitor()
        self._store: ZarrStore | None = None
        self._workers: dict[str, Any] = {}
        with self._translate_errors():
            self._check_software()
            # An adaptive cluster starts a worker only for a waiting task, and keeps its last one
            # only while that holds a result. This task does both until `close`.
            self._demand = client.submit(int, key=_new_key())
        try:
            self._refresh_workers()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Let an adaptive cluster stop its last worker. The client stays open."""
        self._demand.release()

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
            checked = self._workers.keys() & self._list_workers().keys()
            self._client.run(function, workers=list(checked), on_error="ignore")

    def check(self, store: ZarrStore) -> None:
        """Make sure that every worker sees the same study.

        Workers that join later are checked at the start of the next batch of tasks.
        """
        self._store = store
        self._check_study(store, list(self._workers))

    def _slot_addresses(self) -> list[str]:
        """Return the address of each slot's worker.

        The workers are sorted by name, which a restarted worker keeps, so that a restart does not
        move the other workers' partitions.
        """
        by_name = sorted(self._workers, key=lambda address: str(self._workers[address]["name"]))
        return [address for address in by_name for _ in range(self._workers[address]["nthreads"])]

    def _check_software(self) -> set[str]:
        """Refuse a scheduler or a worker with other software, and return the workers that answered.

        Dask asks for versions with a plain message. A function could crash another Python.
        """
        versions: Any = self._client.get_versions(packages=[PACKAGE])
        Software.here().require("The scheduler", Software.reported(versions["scheduler"]))
        for address, report in versions["workers"].items():
            Software.here().require(f"The worker at {address}", Software.reported(report))
        return set(versions["workers"])

    def _check_study(self, store: ZarrStore, addresses: list[str]) -> None:
        ours = read_root_id(store, "study")
        answers = self._client.run(_study_id_on_worker, store, workers=addresses, on_error="return")
        for address, theirs in answers.items():
            if theirs != ours and not isinstance(theirs, OSError):  # That is a worker's death.
                raise InputError(
                    f"The worker at {address} cannot see the study at {store.files.root} "
                    f"({theirs}). Put it on a shared file system, at the same path, or at a URL "
                    "for which the workers have credentials."
                )

    def _submit(self, *pickled: bytes, worker: str | None = None) -> _Task:
        """Submit a task. It runs on `worker` if that is alive, and otherwise on any worker."""
        placement = {"workers": [worker], "allow_other_workers": True} if worker else {}
        with self._translate_errors():
            future = self._client.submit(
                _call_pickled, tuple(Software.here()), *pickled, key=_new_key(), **placement
            )
        return _Task(future, pickled, placed=worker is not None)

    def _next_result(self, running: deque[_Task]) -> Any:
        """Return the oldest task's result, checking on the cluster while waiting for it."""
        while not self._wait_briefly(running[0].future):
            self._refresh_workers()
            if self._is_stranded(running[0]) and not running[0].future.done():
                running[0].future.release()
                running[0] = self._submit(*running[0].pickled)
        with self._translate_errors():
            future = running.popleft().future
            if future.status == "error":  # A worker that has only just joined may be the cause.
                self._check_software()
            return future.result()

    def _wait_briefly(self, future: Future[Any]) -> bool:
        """Wait a moment for a task, and return whether it is done."""
        with suppress(TimeoutError), self._translate_errors():
            future.exception(timeout=_POLL_SECONDS)
        return bool(future.done())

    def _is_stranded(self, task: _Task) -> bool:
        """Return whether Dask would leave a task waiting, though some worker could run it.

        Dask leaves a paused worker its tasks. It also does not give a new worker the tasks that
        were submitted for a dead one while there were none.
        """
        with self._translate_errors():
            assigned = self._client.processing()
        for address, keys in assigned.items():
            if task.future.key in keys:
                return address in self._workers and _is_stalled(self._workers[address])
        return task.placed

    def _list_workers(self) -> dict[str, Any]:
        return dict(self._client.scheduler_info(n_workers=-1)["workers"])

    def _refresh_workers(self) -> None:
        """List the workers, and check any that have joined. Wait a while if none can work.

        Dask alone would wait for ever, and say nothing.
        """
        start, announced = time.monotonic(), False
        while all(map(_is_stalled, (workers := self._checked_workers()).values())):
            waited = time.monotonic() - start
            problem, remedy = _ALL_PAUSED if workers else _NO_WORKER
            if waited > _QUIET_SECONDS and not announced:
                self._monitor.warn(f"{problem}. Waiting for up to {_WAIT_SECONDS} s.")
                announced = True
            elif waited > _WAIT_SECONDS:
                raise RunError(
                    f"{problem}, and that has not changed in {_WAIT_SECONDS} s. {remedy}, and run "
                    "the command again: finished work is kept."
                )
            time.sleep(0.2)

    def _checked_workers(self) -> dict[str, Any]:
        """Check the workers that have joined, and return and remember all that have passed."""
        with self._translate_errors():
            listed = self._list_workers()
            if joined := listed.keys() - self._workers.keys():
                joined &= self._check_software()
            if joined and self._store is not None:
                self._check_study(self._store, list(joined))
        passed = joined | self._workers.keys()
        workers = {address: about for address, about in listed.items() if address in passed}
        self._workers = workers or self._workers  # Plans need some worker to go by.
        return workers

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


def _is_stalled(worker: dict[str, Any]) -> bool:
    """Return whether a worker is paused. One that is still finishing a task may yet resume."""
    busy = worker["metrics"].get("task_counts", {}).get("executing")
    return worker["status"] == "paused" and not busy


def _new_key() -> str:
    """Return a key for a task. Dask would return the old result for a key that it still holds."""
    return f"distreg-{uuid.uuid4().hex}"


def _pickle(value: object) -> bytes:
    """Pickle a value once. Dask would search it for futures, and pickle it, for every task."""
    return bytes(cloudpickle.dumps(value, protocol=5))


def _call_pickled(sender: tuple[str, str], function: bytes, *arguments: bytes) -> Any:
    """Run a task. A worker can be given one as it joins, before the driver has checked it."""
    Software(*sender).require("A worker", Software.here())
    return pickle.loads(function)(*map(pickle.loads, arguments))


def _study_id_on_worker(store: ZarrStore) -> str:
    try:
        return read_root_id(store, "study") or "nothing is there"
    except (OSError, StorageError) as error:
        return without_secrets(str(error))


def lazy_array(shape_chunks: Sequence[Sequence[int]], dtype: str, chunk: Callable[..., Any]) -> Any:
    """Return a Dask array whose chunk (i, j) is ``chunk(i, j)``, given each axis's chunk sizes."""
    import dask.array

    name, task = _new_key(), (_call_pickled, tuple(Software.here()), _pickle(chunk))
    indices = itertools.product(*(range(len(sizes)) for sizes in shape_chunks))
    graph = {(name, *index): (*task, *map(_pickle, index)) for index in indices}
    return dask.array.Array(graph, name, tuple(map(tuple, shape_chunks)), dtype=dtype)
