"""Reporting a run to Prefect: each stage becomes a task, and progress goes to the log."""

from __future__ import annotations

import errno
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from prefect import get_client, get_run_logger, task
from prefect.artifacts import create_link_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State

from distreg_dask.errors import DistregError, without_secrets
from distreg_dask.runtime.monitor import Monitor
from distreg_dask.runtime.progress import progress_lines
from distreg_storage import StorageError

Result = TypeVar("Result")

RETRY_SECONDS = [2.0, 10.0, 30.0]
_RESTART_SECONDS = 600
_PERMANENT_ERRORS = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
_EXPECTED_ERRORS = (DistregError, StorageError, OSError, MemoryError, KeyboardInterrupt)


def _should_retry(task: object, task_run: object, state: State[Any]) -> bool:
    return is_transient(state.data)


# The study holds all checkpoints, so Prefect neither caches nor stores any task's result.
TASK_OPTIONS: dict[str, Any] = {
    "cache_policy": NO_CACHE,
    "persist_result": False,
    "retries": len(RETRY_SECONDS),
    "retry_delay_seconds": RETRY_SECONDS,
    "retry_condition_fn": _should_retry,
}


class PrefectMonitor(Monitor):
    """A monitor that runs each stage as a Prefect task, and retries transient I/O errors.

    If it is made `in_task`, the stages are part of that task.
    """

    def __init__(self, in_task: bool = False) -> None:
        self._in_task = in_task

    def stage(self, name: str, work: Callable[[], Result]) -> Result:
        # A stage within a stage is not a task of its own, since their retries would multiply.
        if self._in_task:
            return work()
        results: list[Result] = []

        # Prefect inspects a task's arguments and result recursively, so this task has neither.
        @task(name=name, **TASK_OPTIONS)
        def stage() -> None:
            with redact_errors():
                results.append(work())

        self._in_task = True
        try:
            stage()
        finally:
            self._in_task = False
        return results[-1]

    @contextmanager
    def progress(self, title: str, total: float | None) -> Iterator[Callable[[float], None]]:
        yield progress_lines(self.note, title, total)

    def note(self, text: str) -> None:
        get_run_logger().info("%s", without_secrets(text))

    def dashboard(self, url: str) -> None:
        super().dashboard(url)
        create_link_artifact(url, "Dask's dashboard", key="distreg-dashboard")

    def warn(self, text: str) -> None:
        get_run_logger().warning("%s", without_secrets(text))


def wait_for_server() -> None:
    """Wait a while for Prefect's server, if it is restarting.

    The work goes on without the server, but publishing an artifact would fail at once.
    """
    deadline = time.monotonic() + _RESTART_SECONDS
    with get_client(sync_client=True) as client:
        if client.api_healthcheck() is not None:
            get_run_logger().warning("The work is done, and is waiting for Prefect's server.")
            while client.api_healthcheck() is not None and time.monotonic() < deadline:
                time.sleep(2)


def is_transient(error: object) -> bool:
    """Return whether an error is an I/O fault that a retry may get past."""
    return (
        isinstance(error, OSError)
        and not isinstance(error, _PERMANENT_ERRORS)
        and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
    )


@contextmanager
def redact_errors() -> Iterator[None]:
    """Remove credentials from any error that is raised, since Prefect stores the error's text."""
    try:
        yield
    except Exception as error:
        if (text := without_secrets(str(error))) == str(error):
            raise
        kind = type(error) if isinstance(error, DistregError) else RuntimeError
        raise (OSError if is_transient(error) else kind)(text) from None


def _drop_expected_traceback(record: logging.LogRecord) -> bool:
    """Log an expected error without its traceback, which would only hide the message."""
    if record.exc_info and isinstance(record.exc_info[1], _EXPECTED_ERRORS):
        record.exc_info = None
    return True


for _name in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_name).addFilter(_drop_expected_traceback)
