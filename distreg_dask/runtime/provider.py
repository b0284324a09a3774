"""The choice between threads of this process, a local Dask cluster and the user's own cluster."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from importlib.util import find_spec
from typing import Any, Self

from distreg_dask.errors import InputError
from distreg_dask.readers.sources import Source
from distreg_dask.runtime.executor import Executor, ThreadExecutor
from distreg_dask.runtime.memory import affordable_workers
from distreg_dask.runtime.monitor import Monitor
from distreg_dask.settings import ComputeSettings
from distreg_storage import ZarrStore

# More input than this is worth the seconds that a local cluster takes to start.
_LARGE_INPUT_BYTES = 2_000_000_000


class ExecutorProvider:
    """Provides executors. It connects to a cluster when one is first needed, until `close`.

    Parameters
    ----------
    compute
        The user's ``workers``, ``scheduler``, ``memory`` and ``dashboard``.
    client
        A `distributed.Client` to use. The provider never closes it.
    store
        The study that the tasks will use, if any. Every worker must be able to see it.
    monitor
        What is told when the work waits for the cluster.
    """

    def __init__(
        self,
        compute: ComputeSettings,
        client: Any = None,
        store: ZarrStore | None = None,
        monitor: Monitor | None = None,
    ) -> None:
        if compute.workers is not None and (compute.scheduler or client is not None):
            raise InputError(
                "Give --workers for a local cluster or --scheduler for another, not both."
            )
        if compute.workers == 0 and compute.dashboard:
            raise InputError(
                "--workers 0 starts no cluster, so there is no dashboard. Leave out one of them."
            )
        self._compute, self._client, self._store = compute, client, store
        self._monitor = monitor or Monitor()
        self._cluster: Executor | None = None
        self._resources = ExitStack()

    def get(self, large: bool, bags: int = 0) -> Executor:
        """Return the executor for a job.

        A cluster that the user asked for, or that is already connected, runs every job. To ask for
        a dashboard is to ask for a cluster. If the user has not chosen, a `large` job starts a
        local cluster, provided that the machine has room for two workers on a job of that many
        `bags`. Any other job runs on threads.
        """
        compute = self._compute
        if self._cluster is None and self.uses_cluster(large, bags):
            workers = compute.workers or affordable_workers(compute.memory, bags)
            self._cluster = self._connect(max(1, workers))
        return self._cluster or ThreadExecutor(compute.memory)

    def uses_cluster(self, large: bool, bags: int = 0) -> bool:
        """Return whether `get` would give a cluster, without starting one."""
        compute = self._compute
        if self._cluster or self._client is not None or compute.scheduler or compute.workers:
            return True
        worthwhile = compute.workers is None and large
        return compute.dashboard or (worthwhile and affordable_workers(compute.memory, bags) > 1)

    def reads_on_cluster(self, sources: Sequence[Source], say: Callable[[str], None]) -> bool:
        """Return whether a cluster is to read some of the sources, and `say` if not all."""
        is_large = sum(source.size for source in sources) > _LARGE_INPUT_BYTES and (
            len(sources) > 1 or sources[0].may_have_portions
        )
        if not sources or not self.uses_cluster(is_large):
            return False
        in_memory = [source.layout == "memory" for source in sources]
        if any(in_memory):
            say("The workers cannot see data in memory, so this process reads it itself.")
        return not all(in_memory)

    def without_study(self) -> ExecutorProvider:
        """Return another provider, of the same cluster, whose workers need not see the study."""
        return ExecutorProvider(self._compute, self._client, None, self._monitor)

    def close(self) -> None:
        """Stop the local cluster, or disconnect from the scheduler. `get` may be called again."""
        self._cluster = None
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _connect(self, workers: int) -> Executor:
        # Dask is slow to import, and small jobs never need it.
        from distreg_dask.runtime.cluster import connect
        from distreg_dask.runtime.dask_executor import DaskExecutor

        compute, client = self._compute, self._client
        with ExitStack() as resources:
            if client is None:
                client = resources.enter_context(
                    connect(workers, compute.scheduler, compute.memory, compute.dashboard)
                )
            if compute.dashboard:
                self._announce_dashboard(client)
            executor = DaskExecutor(client, compute.memory, self._monitor)
            resources.enter_context(closing(executor))
            if self._store is not None:
                executor.check(self._store)
            self._resources = resources.pop_all()
        return executor

    def _announce_dashboard(self, client: Any) -> None:
        is_local = self._client is None and not self._compute.scheduler
        if is_local and find_spec("bokeh") is None:
            self._monitor.warn(
                "Dask's dashboard needs Bokeh for its plots: pip install 'distreg-dask[dashboard]'."
            )
        self._monitor.dashboard(client.dashboard_link)
