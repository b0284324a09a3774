"""Opening a study for one command: its store, a lease on it, and somewhere to do the work."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from distreg_dask.artifacts import catalogs
from distreg_dask.artifacts.keys import (
    FOLDERS,
    VERSIONS,
)
from distreg_dask.errors import InputError, RunError
from distreg_dask.output import PathOrUrl
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.executor import Executor, ThreadExecutor
from distreg_dask.runtime.memory import cores
from distreg_dask.runtime.monitor import Monitor
from distreg_dask.settings import ComputeSettings
from distreg_storage import DamagedError, FormatError, Ledger, StorageError, ZarrStore, lease
from distreg_storage.root import establish, identify

# Beyond either of these, a job is worth the seconds that a local cluster takes to start.
_LARGE_BAGS = 30_000
_LARGE_NUMBERS = 500_000_000
_UNWRITABLE = (errno.EROFS, errno.ENOSPC)


@contextmanager
def explained() -> Iterator[None]:
    """Turn the store's errors into those that users expect."""
    try:
        yield
    except FormatError as error:
        raise InputError(str(error)) from None
    except DamagedError as error:
        raise RunError(
            f"{error}. Run `distreg verify` to see what else is, and what to do."
        ) from None
    except StorageError as error:
        raise RunError(str(error)) from None


class Workspace:
    """A study's store, and a cluster that is started when first needed and kept until `close`."""

    def __init__(
        self, location: PathOrUrl, compute: ComputeSettings, client: Any, monitor: Monitor
    ) -> None:
        if compute.workers is not None and (compute.scheduler or client is not None):
            raise InputError(
                "Give --workers for a local cluster or --scheduler for another, not both."
            )
        with explained():
            self.store = ZarrStore.at(location)
        self.compute, self.monitor = compute, monitor
        self._client = client
        self._cluster: Executor | None = None
        self._resources = ExitStack()

    def exists(self) -> bool:
        """Whether there is a study here. Something else in its place is an error."""
        with explained():
            return identify(self.store, "study") is not None

    def require(self) -> None:
        """Raise unless there is a study here."""
        if not self.exists():
            raise InputError(
                f"There is no study at {self.store.files.root}. Check the path, or create one with "
                "`distreg add`."
            )

    def create(self) -> None:
        """Make the study, unless it is there."""
        root = self.store.files.root
        taken = set(FOLDERS).intersection(self.store.files.list(""))
        if self.exists():
            return
        if taken:
            raise InputError(
                f"{root} is no study, and has its own {min(taken)!r}. Choose a new folder."
            )
        try:
            establish(self.store, "study")
        except (NotADirectoryError, FileExistsError):
            raise InputError(
                f"{root} is a file, and a study is a folder. Name the study first."
            ) from None

    @contextmanager
    def writing(self, large: bool | None = False) -> Iterator[Run]:
        """A run on the study, with a lease. `large` is None if the study's size should tell."""
        self.require()
        with explained(), lease.shared(self.store) as confirm:
            yield Run(self.store, self.executor(large), self.monitor, confirm)

    @contextmanager
    def reading(self, large: bool | None = False) -> Iterator[Run]:
        """The same for a run that commits nothing, and so can do without a lease."""
        with self.looking() as run:
            yield replace(run, executor=self.executor(large))

    @contextmanager
    def looking(self) -> Iterator[Run]:
        """A run in this process, with a lease unless the study cannot be written to."""
        self.require()
        with explained(), ExitStack() as resources:
            try:
                resources.enter_context(lease.shared(self.store))
            except OSError as error:
                if not isinstance(error, PermissionError) and error.errno not in _UNWRITABLE:
                    raise
            yield Run(self.store, ThreadExecutor(self.compute.memory), self.monitor)

    @contextmanager
    def ingesting(self, dry_run: bool = False) -> Iterator[tuple[Run, Callable[[], None]]]:
        """A run in this process, and a function to call before it writes.

        Only that function creates the study, so bad input leaves nothing behind.
        """
        run = Run(self.store, ThreadExecutor(self.compute.memory), self.monitor)
        with explained(), ExitStack() as resources:

            @cache
            def prepare() -> None:
                self.create()
                run.confirm = resources.enter_context(lease.shared(self.store))

            if self.exists() and not dry_run:
                prepare()
            yield run, prepare

    def executor(self, large: bool | None) -> Executor:
        """The cluster that the user named; else this process, or a local cluster if `large`."""
        compute = self.compute
        named = self._client is not None or compute.scheduler or compute.workers
        if self._cluster is None and (
            named or (compute.workers is None and (self._is_large() if large is None else large))
        ):
            from distreg_dask.runtime import cluster, dask_executor

            with ExitStack() as resources:
                client = self._client
                if client is None:
                    workers = compute.workers or cores()
                    client = resources.enter_context(
                        cluster.connect(workers, compute.scheduler, compute.memory)
                    )
                executor = dask_executor.DaskExecutor(client, compute.memory)
                executor.check(self.store)
                self._cluster, self._resources = executor, resources.pop_all()
        return self._cluster or ThreadExecutor(compute.memory)

    def executor_for(self, bags: int, numbers: int) -> Executor:
        """`executor`, for a job of this size."""
        return self.executor(is_large(bags, numbers))

    def close(self) -> None:
        """Stop the local cluster, or leave the other. A client that was handed in stays open."""
        self._cluster = None
        self._resources.close()

    def _is_large(self) -> bool:
        version = Ledger(self.store, VERSIONS).head()
        if not version:
            return False
        manifest = catalogs.read_manifest(self.store, version)
        columns = len((manifest["schema"] or {}).get("numeric", ())) + 1
        return is_large(manifest["n_bags"], manifest["n_points"] * columns)


def is_large(bags: int, numbers: int) -> bool:
    """Whether a job starts a local cluster when the user has not said."""
    return cores() > 1 and (bags > _LARGE_BAGS or numbers > _LARGE_NUMBERS)
