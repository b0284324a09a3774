"""Opening a study for one command: its store, a lease on it, and an executor for the work."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import cache
from typing import Any, Literal

from distreg_dask.artifacts import catalogs
from distreg_dask.artifacts.keys import (
    FOLDERS,
    NESTED,
    NOTES,
    VERSIONS,
)
from distreg_dask.errors import InputError, RunError
from distreg_dask.output import PathOrUrl
from distreg_dask.pipeline.run import Run
from distreg_dask.readers.sources import Source
from distreg_dask.runtime.executor import Executor, StudyNotSeen, ThreadExecutor
from distreg_dask.runtime.monitor import Monitor
from distreg_dask.runtime.provider import ExecutorProvider
from distreg_dask.settings import ComputeSettings
from distreg_storage import DamagedError, FormatError, Ledger, StorageError, ZarrStore, lease
from distreg_storage.overlay import OverlayFiles
from distreg_storage.probe import probe, probe_once
from distreg_storage.root import (
    FORMAT_VERSION,
    migrate,
    read_root_format,
    remove_if_unused,
    write_root,
)

# Beyond either of these, a job is worth the seconds that a local cluster takes to start.
_LARGE_BAGS = 30_000
_LARGE_NUMBERS = 500_000_000
# The counts of bags and of values that a job works on, or all those of the study.
JobSize = tuple[int, int] | Literal["study"]


@contextmanager
def translate_storage_errors() -> Iterator[None]:
    """Turn the storage package's errors into `InputError` and `RunError`, which users expect."""
    try:
        yield
    except FormatError as error:
        raise InputError(str(error)) from None
    except DamagedError as error:
        raise RunError(
            f"{error}. Run `distreg verify` to list all the damage, and how to repair it."
        ) from None
    except StorageError as error:
        raise RunError(str(error)) from None


def study_folders(store: ZarrStore) -> Iterator[str]:
    """Yield each folder of a study that is above its objects and documents, parents first."""
    for folder in sorted(set(FOLDERS).intersection(store.files.list(""))):
        yield folder
        if folder in NESTED:
            yield from store.children(folder)


class Workspace:
    """A study's store, and a cluster that is started when first needed and kept until `close`.

    A command opens the study with one of six context managers, which yield its `Run`:

    ===================  =====================  ==========================
    method               lease                  executor
    ===================  =====================  ==========================
    `open_for_writing`   always                 chosen by the job's size
    `open_for_reading`   if it can be written   chosen by the job's size
    `open_for_analysis`  if it can be written   chosen by the study's size
    `open_in_process`    if it can be written   threads of this process
    `open_for_input`     if it can be written   chosen by the input's size
    `open_for_ingest`    once the study exists  chosen by the input's size
    ===================  =====================  ==========================

    Where no lease can be written, the run's checkpoints go to a temporary folder. A command of
    several steps opens the study for each within `hold`, so that they share a lease and a cache.
    """

    def __init__(
        self, location: PathOrUrl, compute: ComputeSettings, client: Any, monitor: Monitor
    ) -> None:
        with translate_storage_errors():
            self.store = ZarrStore.at(location)
        self.compute, self.monitor = compute, monitor
        self._has_outside_cluster = client is not None or bool(compute.scheduler)
        self._probed = False
        self._holder: str | None = None
        self._confirm: Callable[[], None] = lambda: None
        self._executors = ExecutorProvider(compute, client, self.store, monitor)

    def exists(self) -> bool:
        """Return whether the study exists. Raise if another Zarr group is in its place."""
        return self._format() > 0

    def require_study(self) -> int:
        """Return the study's format, or raise `InputError` if there is no study."""
        if not (found := self._format()):
            raise InputError(
                f"There is no study at {self.store.files.root}. Check the path, or create one with "
                "`distreg add`."
            )
        return found

    def create(self) -> None:
        """Create the study, unless it exists."""
        root = self.store.files.root
        # Another writer makes the root before any folder, so the folders must be listed first.
        taken = set(FOLDERS).intersection(self.store.files.list(""))
        if self.exists():
            return
        if taken:
            raise InputError(
                f"{root} is not a study, and already holds {min(taken)!r}, a name that a study "
                "needs. Choose a new folder."
            )
        try:
            with translate_storage_errors():
                probe(self.store.files)
                write_root(self.store, "study")
        except (NotADirectoryError, FileExistsError):
            raise InputError(
                f"{root} is a file, and a study is a folder. Name the study first."
            ) from None

    @contextmanager
    def hold(self) -> Iterator[Workspace]:
        """Yield a workspace that keeps one writer's lease on the study, which must exist.

        Its `store` caches what it reads. A study of an older format is migrated first.
        """
        if self._holder is not None:
            yield self
            return
        holder = uuid.uuid4().hex
        with (
            translate_storage_errors(),
            lease.shared(self.store, self.monitor.warn, holder) as confirm,
            self.store.cached() as store,
        ):
            self.require_exclusive_create()
            migrate(self.store, "study", study_folders(self.store))
            held = copy(self)
            held.store, held._holder, held._confirm = store, holder, confirm
            yield held

    @contextmanager
    def hold_alone(self, dry_run: bool) -> Iterator[tuple[ZarrStore, Callable[[], None]]]:
        """Yield the store under an exclusive lease, and `Lease.confirm`. Or raise `BusyError`."""
        self._confirm()  # After a lapse, the cache may hold what another collection has deleted.
        with (
            lease.exclusive_if_writable(self.store)
            if dry_run
            else lease.exclusive(self.store, self._holder) as confirm,
            self.store.alone() as store,
        ):
            yield store, confirm

    @contextmanager
    def open_for_writing(self, size: JobSize = (0, 0)) -> Iterator[Run]:
        """Yield a run that may commit."""
        self.require_study()
        with self.hold() as held, translate_storage_errors():
            yield Run(held.store, held._executor(size), self.monitor, held._confirm)

    @contextmanager
    def open_for_reading(self, size: JobSize = (0, 0)) -> Iterator[Run]:
        """Yield a run that commits nothing."""
        with self.open_in_process() as run:
            yield replace(run, executor=self._executor(size))

    @contextmanager
    def open_for_analysis(self) -> Iterator[Run]:
        """Yield a run that commits nothing, but whose workers write checkpoints."""
        with self.open_in_process() as run:
            if run.is_read_only and self._has_outside_cluster:
                run.note(
                    "The study cannot be written, and the cluster's workers may not see this "
                    "machine's temporary folder, so the work is done in this process."
                )
                yield run
            else:
                yield replace(run, executor=self._executor("study"))

    @contextmanager
    def open_in_process(self) -> Iterator[Run]:
        """Yield a run that commits nothing, and that neither starts nor connects to a cluster."""
        # Such a run migrates nothing, so a reader of the older format must understand its objects.
        inlines = self.require_study() == FORMAT_VERSION
        with translate_storage_errors(), ExitStack() as resources:
            store = self.store
            if self._holder is None:
                if not resources.enter_context(lease.shared_if_writable(store, self.monitor.warn)):
                    with suppress(OSError):  # Many commands need no temporary folder.
                        store = ZarrStore(OverlayFiles.of(store.files))
                store = resources.enter_context(store.cached(inlines))
            yield Run(store, ThreadExecutor(self.compute.memory), self.monitor)

    @contextmanager
    def open_for_input(self) -> Iterator[Run]:
        """Yield a run that commits nothing, and that may have a cluster read some input."""
        with self.open_in_process() as run:

            def executor_for_input(sources: Sequence[Source]) -> Executor | None:
                wanted = self._executors.reads_on_cluster(sources, run.note)
                return self._executors.get(large=True) if wanted else None

            run.executor_for_input = executor_for_input
            yield run

    @contextmanager
    def open_for_ingest(self, dry_run: bool = False) -> Iterator[tuple[Run, Callable[[], None]]]:
        """Yield a run in this process, and a function that it must call before it writes.

        Only that function creates the study, so bad input leaves nothing behind. If a cluster is to
        read the input, the study is created first, and removed again if nothing comes of it.
        """
        run = Run(self.store, ThreadExecutor(self.compute.memory), self.monitor)
        with translate_storage_errors(), ExitStack() as resources:
            undo = resources.enter_context(ExitStack())  # This runs once the lease is released.

            @cache
            def prepare() -> None:
                if not exists:
                    self.create()
                held = resources.enter_context(self.hold())
                run.store, run.confirm = held.store, held._confirm

            @cache
            def prepare_for_tasks() -> None:
                if not dry_run:
                    if not exists:
                        undo.push(self._remove_if_unused)
                    prepare()

            def executor_for_input(sources: Sequence[Source]) -> Executor | None:
                if not self._executors.reads_on_cluster(sources, run.note):
                    return None
                if dry_run and not exists:
                    return resources.enter_context(self._executors.without_study()).get(large=True)
                prepare_for_tasks()
                try:
                    return self._executors.get(large=True)
                except StudyNotSeen as error:
                    run.warn(f"This process reads the input itself. {error}")
                    return None
                except RunError:
                    if not exists:  # There is no cluster, so no task can be writing.
                        undo.callback(self._remove_if_unused, None)
                    raise

            run.executor_for_input, run.prepare_for_tasks = executor_for_input, prepare_for_tasks
            if (exists := self.exists()) and not dry_run:
                prepare()
            yield run, prepare

    def require_exclusive_create(self) -> None:
        """Raise unless the store can keep two writers from committing the same number."""
        if not self._probed:
            probe_once(self.store, NOTES)
            self._probed = True

    def executor_for(self, bags: int, numbers: int) -> Executor:
        """Return the executor for a job on `bags` bags whose points hold `numbers` values."""
        return self._executors.get(bags > _LARGE_BAGS or numbers > _LARGE_NUMBERS, bags)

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

    def _format(self) -> int:
        """Return the study's format, or 0 if there is no study. One that is held is migrated."""
        with translate_storage_errors():
            return FORMAT_VERSION if self._holder else read_root_format(self.store, "study")

    def _remove_if_unused(self, kind: type[BaseException] | None, *details: object) -> None:
        """Remove a study that got no data, but not after an interruption: tasks may yet write."""
        if (kind is None or issubclass(kind, InputError)) and self.exists():
            remove_if_unused(self.store, "study", FOLDERS, NOTES)

    def _executor(self, size: JobSize) -> Executor:
        return self.executor_for(*(self.size() if size == "study" else size))
