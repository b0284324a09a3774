"""Connecting to a Dask scheduler, or starting a local cluster."""

from __future__ import annotations

import logging
import multiprocessing
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import dask
from distributed import Client, LocalCluster

from distreg_dask.errors import RunError, without_secrets
from distreg_dask.runtime.memory import worker_memory

_WORKER_ENVIRONMENT = "distributed.nanny.pre-spawn-environ"
# Dask tells malloc to return every freed array to the system, so each new tile costs a page fault
# for every page. These thresholds let a worker reuse the memory of a few tiles.
_MALLOC = {"MALLOC_TRIM_THRESHOLD_": 64 << 20, "MALLOC_MMAP_THRESHOLD_": 32 << 20}
# This monitoring serves only the dashboard, and takes a tenth of a core per process.
_NO_MONITORING = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.interval": "2s",
    "distributed.admin.tick.interval": "500ms",
}
# The client and the scheduler would each keep their last 1,000 messages, with the tasks in them.
_LARGE_TASKS = {
    "distributed.admin.large-graph-warning-threshold": "1GB",
    "distributed.admin.low-level-log-length": 0,
}
# A terminal sends Ctrl-C to the workers too, but it is this process that should stop them.
_IGNORE_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"
# A worker would otherwise search the libraries' objects for garbage at exit, for most of a second.
_EXIT_QUICKLY = "import atexit, gc; atexit.register(gc.freeze)"


@contextmanager
def connect(
    workers: int, scheduler: str | None, memory: int | None, dashboard: bool = False
) -> Iterator[Client]:
    """Yield a client of `scheduler` or, if that is None, of a new local cluster on loopback."""
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_LARGE_TASKS))
        # Under Prefect's logging, Dask logs every connection. Failures are raised in any case.
        logger = logging.getLogger("distributed")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        address = scheduler or stack.enter_context(_local_cluster(workers, memory, dashboard))
        try:
            client = Client(
                address, set_as_default=False, direct_to_workers=scheduler is None or None
            )
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise RunError(
                without_secrets(
                    f"No Dask scheduler answers at {scheduler} ({error}). Check --scheduler and, "
                    "for tls://, Dask's distributed.comm.tls settings."
                )
            ) from None
        stack.callback(client.close)
        yield client


@contextmanager
def _local_cluster(workers: int, memory: int | None, dashboard: bool) -> Iterator[LocalCluster]:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        # This is a new worker that is running a script with no main guard. The parent reports it.
        raise SystemExit(1)
    before, environment = dict(os.environ), dask.config.get(_WORKER_ENVIRONMENT) | _MALLOC
    monitoring = {} if dashboard else _NO_MONITORING
    try:
        with dask.config.set({**monitoring, _WORKER_ENVIRONMENT: environment}):
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                memory_limit=memory or worker_memory(workers),
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",  # None would still listen on port 8787.
                scheduler_kwargs={"dashboard": dashboard},
                silence_logs=logging.CRITICAL,
                preload=[_IGNORE_CTRL_C, _EXIT_QUICKLY],
            )
    except RuntimeError as error:
        raise RunError(
            f"The local Dask cluster could not start ({error}). In a script, put the code that "
            "uses distreg under `if __name__ == '__main__':`, or pass workers=0."
        ) from None
    finally:
        # Dask sets the workers' thread counts by writing them into this process's environment.
        written = {name: before.get(name) for name, _ in os.environ.items() - before.items()}
        _restore_environment(written)
    try:
        with cluster:
            yield cluster
    finally:
        _restore_environment(written)  # Dask writes them again whenever it restarts a worker.


def _restore_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
