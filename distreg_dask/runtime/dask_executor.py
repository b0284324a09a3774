"""The Dask executor, which runs tasks on the workers of a `distributed.Client`."""

from __future__ import annotations

import itertools
import pickle
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress
from functools import reduce
from queue import Empty, SimpleQueue
from typing import Any

from distributed import Client, KilledWorker
from distributed.comm.core import CommClosedError

from distreg_dask.errors import RunError, without_secrets
from distreg_dask.runtime.dask_jobs import Job, call_pickled, new_key, pickled
from distreg_dask.runtime.executor import Item, Result, StudyNotSeen
from distreg_dask.runtime.memory import machine_memory
from distreg_dask.runtime.monitor import Monitor
from distreg_dask.runtime.software import PACKAGE, Software
from distreg_storage import StorageError, ZarrStore
from distreg_storage.root import read_root_id

_WAIT_SECONDS = 120
_QUIET_SECONDS = 5
_POLL_SECONDS = 2
_TASKS_PER_SLOT = 2  # One task runs while the next is on its way.
# Results that finish before an earlier one wait in this process, up to this size in all.
_EARLY_BYTES = 100_000_000
_NO_WORKER = ("The Dask cluster has no worker", "Start one")
_ALL_PAUSED = (
    "Every Dask worker is paused for lack of memory",
    "Restart the workers or give them more memory",
)


class DaskExecutor:
    """An `Executor` on the workers of a client.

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
        self._next_poll = 0.0
        self._spent: list[Job] = []
        with self._translate_errors():
            self._check_software()
            # An adaptive cluster starts a worker only for a waiting task, and keeps its last one
            # only while that holds a result. This task does both until `close`.
            self._demand = client.submit(int, key=new_key())
        try:
            self._refresh_workers()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Let an adaptive cluster stop its last worker. The client stays open."""
        self._release_spent()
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
        work = pickled(function)
        jobs = (
            Job(work, [pickled(item)], affinity[index : index + 1])
            for index, item in enumerate(items)
        )
        try:
            with closing(self._run(jobs, placed=bool(affinity))) as results:
                for (result,) in results:
                    yield pickle.loads(result)
        finally:
            self._release_spent()

    def reduce(
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        combine: Callable[[Result, Result], Result],
        affinity: Sequence[int] = (),
    ) -> Result:
        job = Job(pickled(function), [*map(pickled, items)], affinity, pickled(combine))
        (results,) = self._run([job], placed=bool(affinity))
        total: Result = reduce(combine, map(pickle.loads, results))
        return total

    def run_in_each_process(self, function: Callable[[], object]) -> None:
        self._release_spent()
        if self._client.status == "running":
            checked = self._workers.keys() & self._list_workers().keys()
            self._client.run(function, workers=list(checked), on_error="ignore")

    def check(self, store: ZarrStore) -> None:
        """Make sure that every worker sees the same study.

        Workers that join later are checked at the start of the next batch of tasks.
        """
        self._store = store
        self._check_study(store, list(self._workers))

    def _run(self, jobs: Iterable[Job], placed: bool) -> Generator[list[bytes], None, None]:
        """Yield the jobs' results in order, and submit another job whenever any one finishes.

        So a slow worker holds up only the tasks that it has, and one that joins is given some.
        """
        if not placed or time.monotonic() > self._next_poll:
            self._refresh_workers()  # A task that is not placed may go to a worker that is new.
        waiting, finished = enumerate(jobs), SimpleQueue[Job]()
        running: dict[Job, int] = {}
        early: dict[int, list[bytes] | Exception] = {}
        turn = early_bytes = 0
        try:
            while True:
                room = _TASKS_PER_SLOT * self.slots - len(running)
                room = max(0, room) if early_bytes < _EARLY_BYTES else 0
                for index, job in itertools.islice(waiting, room):
                    running[job] = index
                    self._submit(job, finished)
                if turn in early:
                    if isinstance(results := early.pop(turn), Exception):
                        raise results
                    turn, early_bytes = turn + 1, early_bytes - sum(map(len, results))
                    yield results
                elif not running:
                    return
                elif over := self._wait(running, finished):
                    early[running.pop(over)] = results = self._fetch(over)
                    if isinstance(results, Exception):
                        waiting = enumerate(())
                    else:
                        early_bytes += sum(map(len, results))
        finally:
            for job in running:
                job.release()

    def _submit(self, job: Job, finished: SimpleQueue[Job]) -> None:
        with self._translate_errors():
            job.submit(self._client, self._slot_addresses(), finished.put)
        self._release_spent()

    def _release_spent(self) -> None:
        """Release the jobs that have been fetched.

        This waits until the next one is submitted, which Dask would otherwise hold back for 10 ms.
        """
        spent, self._spent = self._spent, []
        for job in spent:
            job.release()

    def _wait(self, running: Collection[Job], finished: SimpleQueue[Job]) -> Job | None:
        """Return a job that has finished, or else None once it is time to check on the cluster."""
        with suppress(Empty):
            while (patience := self._next_poll - time.monotonic()) > 0:
                if (job := finished.get(timeout=patience)) in running and job.is_over():
                    return job
        self._refresh_workers()
        for job in self._stranded(running):
            job.release()
            job.affinity = ()
            self._submit(job, finished)
        # A result that was lost with its worker, and computed again, is not announced again.
        return next(filter(Job.is_over, running), None)

    def _fetch(self, job: Job) -> list[bytes] | Exception:
        """Return a job's results, or the error to raise when its turn comes."""
        try:
            with self._translate_errors():
                if job.has_failed():  # A worker that has only just joined may be the cause.
                    self._check_software()
                return job.results(self._client)
        except Exception as error:
            return error
        finally:
            self._spent.append(job)

    def _stranded(self, running: Collection[Job]) -> list[Job]:
        """Return the jobs that Dask would leave waiting, though some worker could run them.

        Dask leaves a paused worker its tasks. It also does not give a new worker the tasks that
        were submitted for a dead one while there were none.
        """
        stalled = [address for address, worker in self._workers.items() if _is_stalled(worker)]
        orphans = {job for job in running if not job.workers <= self._workers.keys()}
        if not stalled and not orphans:
            return []
        with self._translate_errors():
            assigned = self._client.processing()
        stuck = {key for address in stalled for key in assigned.get(address, ())}
        started = {key for keys in assigned.values() for key in keys}
        return [
            job
            for job in running
            if not job.is_over()
            and (stuck & job.keys or (job in orphans and not started & job.keys))
        ]

    def _slot_addresses(self) -> list[str | None]:
        """Return the address of each slot's worker, or None if that is paused.

        The workers are sorted by name, which a restarted worker keeps, so that a restart does not
        move the other workers' slots.
        """
        by_name = sorted(self._workers.items(), key=lambda entry: str(entry[1]["name"]))
        return [
            None if _is_stalled(worker) else address
            for address, worker in by_name
            for _ in range(worker["nthreads"])
        ]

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
                raise StudyNotSeen(
                    f"The worker at {address} cannot see the study at {store.files.root} "
                    f"({theirs}). Put it on a shared file system, at the same path, or at a URL "
                    "for which the workers have credentials."
                )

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
        self._next_poll = time.monotonic() + _POLL_SECONDS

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


def _is_stalled(worker: dict[str, Any]) -> bool:
    """Return whether a worker is paused. One that is still finishing a task may yet resume."""
    busy = worker["metrics"].get("task_counts", {}).get("executing")
    return worker["status"] == "paused" and not busy


def _study_id_on_worker(store: ZarrStore) -> str:
    try:
        return read_root_id(store, "study") or "nothing is there"
    except (OSError, StorageError) as error:
        return without_secrets(str(error))


def lazy_array(shape_chunks: Sequence[Sequence[int]], dtype: str, chunk: Callable[..., Any]) -> Any:
    """Return a Dask array whose chunk (i, j) is ``chunk(i, j)``, given each axis's chunk sizes."""
    import dask.array

    name, task = new_key(), (call_pickled, tuple(Software.here()), pickled(chunk))
    indices = itertools.product(*(range(len(sizes)) for sizes in shape_chunks))
    graph = {(name, *index): (*task, *map(pickled, index)) for index in indices}
    return dask.array.Array(graph, name, tuple(map(tuple, shape_chunks)), dtype=dtype)
