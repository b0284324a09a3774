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
from distreg_dask.runtime.monitor import Monitor
from distreg_dask.runtime.provider import ExecutorProvider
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
        with explained():
            self.store = ZarrStore.at(location)
        self.compute, self.monitor = compute, monitor
        self._executors = ExecutorProvider(compute, client, self.store)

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

    def executor_for(self, bags: int, numbers: int) -> Executor:
        """Return the executor for a job on `bags` bags whose points hold `numbers` values."""
        return self._executors.get(is_large(bags, numbers))

    def executor(self, large: bool | None) -> Executor:
        """Return the executor for a job. If `large` is None, the job is the whole study."""
        return self.executor_for(*self.size()) if large is None else self._executors.get(large)

    def size(self) -> tuple[int, int]:
        """Return the study's counts of bags and of stored values, as `executor_for` takes them."""
        version = Ledger(self.store, VERSIONS).head()
        if not version:
            return 0, 0
        manifest = catalogs.read_manifest(self.store, version)
        columns = len((manifest["schema"] or {}).get("numeric", ())) + 1
        return manifest["n_bags"], manifest["n_points"] * columns

    def close(self) -> None:
        """Stop the local cluster, or disconnect from the scheduler. A user's client stays open."""
        self._executors.close()


def is_large(bags: int, numbers: int) -> bool:
    """Return whether a job of this size is worth starting a local cluster for."""
    return bags > _LARGE_BAGS or numbers > _LARGE_NUMBERS
