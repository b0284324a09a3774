"""The Dask executor, and the only module that imports Dask."""

from __future__ import annotations

import itertools
import logging
import os
import pickle
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import cloudpickle
import dask
from distributed import Client, Future, KilledWorker, LocalCluster

from distreg_dask.errors import InputError, RunError
from distreg_dask.pipeline.executor import Item, Result, Shared, hands, machine_memory
from distreg_dask.readers.sources import without_secrets
from distreg_storage import ZarrStore
from distreg_storage.root import identify

_WAIT_SECONDS = 120


class DaskExecutor:
    """An `Executor` on the workers of a client. No task depends on another's result."""

    remote = True

    def __init__(self, client: Client, memory: int | None = None) -> None:
        self._client, self._memory = client, memory
        self._workers = self._survey()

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

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        self._workers = self._survey()
        packed = _pack(function)
        running: deque[Future[Result]] = deque()
        with self._watching(running):
            for item in items:
                running.append(self._submit(packed, _pack(item)))
                if len(running) > 2 * self.slots:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()

    def deal(
        self,
        function: Callable[[Shared, Sequence[Item]], Result],
        shared: Shared,
        items: Sequence[Item],
        costs: Sequence[float],
    ) -> Iterator[Result]:
        self._workers = self._survey()
        # By name, which a restarted worker keeps, so that the others keep their hands.
        by_name = sorted(self._workers, key=lambda address: str(self._workers[address]["name"]))
        seats = [address for address in by_name for _ in range(self._workers[address]["nthreads"])]
        packed, common = _pack(function), _pack(shared)
        running = deque(
            self._submit(packed, common, _pack(hand), workers=[address], allow_other_workers=True)
            for address, hand in zip(seats, hands(items, costs, len(seats)), strict=True)
            if hand
        )
        with self._watching(running):
            while running:
                yield running.popleft().result()

    def everywhere(self, function: Callable[[], object]) -> None:
        self._client.run(function, on_error="ignore")

    def check(self, store: ZarrStore) -> None:
        """Make sure that every worker has this version of distreg, and sees the same study."""

        def installed() -> str:  # Sent by value: a worker may lack this module.
            try:
                return version("distreg-dask")
            except PackageNotFoundError:
                return "none"

        for address, theirs in self._client.run(installed).items():
            if theirs != installed():
                raise InputError(
                    f"The worker at {address} has distreg version {theirs}, and this process has "
                    f"{installed()}. Install the same version on every worker."
                )
        ours = identify(store, "study")
        for address, theirs in self._client.run(_seen, store).items():
            if theirs != ours:
                raise InputError(
                    f"The worker at {address} cannot see the study at {store.files.root} "
                    f"({theirs or 'nothing is there'}). Put it on a shared file system, at the "
                    "same "
                    "path, or at a URL for which the workers have credentials."
                )

    def _submit(self, *packed: bytes, **options: Any) -> Future[Any]:
        # Dask answers a live key with its old result, whatever the arguments: never reuse one.
        key = f"distreg-{uuid.uuid4().hex}"
        return self._client.submit(_call, *packed, key=key, **options)

    def _survey(self) -> dict[str, Any]:
        try:
            while not (workers := self._client.scheduler_info(n_workers=-1)["workers"]):
                self._client.wait_for_workers(1, timeout=_WAIT_SECONDS)
        except TimeoutError:
            raise RunError(
                f"The Dask cluster has had no worker for {_WAIT_SECONDS} s. Start one, and run the "
                "command again."
            ) from None
        return dict(workers)

    @contextmanager
    def _watching(self, running: Iterable[Future[Any]]) -> Iterator[None]:
        try:
            yield
        except KilledWorker:
            raise RunError(
                "Workers died again and again on one task, most likely for want of memory. Raise "
                "--memory, and run the command again: finished work is kept."
            ) from None
        except CancelledError as error:
            raise ConnectionError(f"The Dask cluster went away ({error}).") from None
        finally:
            for future in running:
                with suppress(OSError):
                    future.cancel()


def _pack(value: object) -> bytes:
    """Dask would walk through every argument in search of futures, and pickle it for each task."""
    return bytes(cloudpickle.dumps(value, protocol=5))


def _call(function: bytes, *arguments: bytes) -> Any:
    return pickle.loads(function)(*map(pickle.loads, arguments))


def _seen(store: ZarrStore) -> str | None:
    try:
        return identify(store, "study")
    except OSError as error:
        return without_secrets(str(error))


@contextmanager
def connect(workers: int, scheduler: str | None, memory: int | None) -> Iterator[Client]:
    """A client of the given scheduler, or of a new cluster of processes on loopback."""
    with ExitStack() as stack:
        stack.enter_context(
            dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"})
        )
        address = scheduler or stack.enter_context(_local_cluster(workers, memory))
        try:
            client = Client(
                address, set_as_default=False, direct_to_workers=scheduler is None or None
            )
        except (OSError, ValueError, TypeError) as error:
            raise RunError(
                without_secrets(
                    f"No Dask scheduler answers at {scheduler} ({error}). Check --scheduler."
                )
            ) from None
        stack.callback(client.close)
        yield client


@contextmanager
def _local_cluster(workers: int, memory: int | None) -> Iterator[LocalCluster]:
    environment = dict(os.environ)
    try:
        cluster = LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            memory_limit=memory or machine_memory() // (workers + 1),
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",  # None would still listen on port 8787.
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.ERROR,
        )
    except RuntimeError as error:
        raise RunError(
            "The local Dask cluster could not start. In a script, put the code that uses distreg "
            "under `if __name__ == '__main__':`, or pass workers=0."
        ) from error
    finally:
        # Dask sets the workers' thread counts by writing them into this process's environment.
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
    with cluster:
        yield cluster


def lazy_array(shape_chunks: Sequence[Sequence[int]], dtype: str, chunk: Callable[..., Any]) -> Any:
    """A Dask array with these chunk sizes per axis, whose chunk (i, j) is ``chunk(i, j)``."""
    import dask.array

    name = f"distreg-{uuid.uuid4().hex}"
    packed = _pack(chunk)
    places = itertools.product(*(range(len(sizes)) for sizes in shape_chunks))
    graph = {(name, *place): (_call, packed, *map(_pack, place)) for place in places}
    return dask.array.Array(graph, name, tuple(map(tuple, shape_chunks)), dtype=dtype)
