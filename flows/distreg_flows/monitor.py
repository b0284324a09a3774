"""A run as Prefect sees it: a task per stage, and progress in the log."""

from __future__ import annotations

import errno
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State

from distreg_dask.errors import DistregError, without_secrets
from distreg_dask.runtime.monitor import Monitor
from distreg_dask.runtime.progress import progress_lines
from distreg_storage import StorageError

Result = TypeVar("Result")

RETRY_SECONDS = [2.0, 10.0, 30.0]
_LASTING = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
_EXPECTED = (DistregError, StorageError, OSError, MemoryError, KeyboardInterrupt)


class PrefectMonitor(Monitor):
    """Runs each stage as a task. The study is the only checkpoint, so Prefect keeps no result."""

    def __init__(self) -> None:
        self._in_task = False

    def stage(self, name: str, work: Callable[[], Result]) -> Result:
        if self._in_task:  # Retries within retries would multiply.
            return work()
        results: list[Result] = []

        # Prefect walks through a task's arguments and result, so this one has neither.
        @task(
            name=name,
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=len(RETRY_SECONDS),
            retry_delay_seconds=RETRY_SECONDS,
            retry_condition_fn=_may_pass,
        )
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

    def warn(self, text: str) -> None:
        get_run_logger().warning("%s", without_secrets(text))


def is_passing(error: object) -> bool:
    """Whether an error is an I/O fault that may be gone a little later."""
    return (
        isinstance(error, OSError)
        and not isinstance(error, _LASTING)
        and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
    )


@contextmanager
def redact_errors() -> Iterator[None]:
    """Keep credentials out of an error, whose text Prefect stores with the run."""
    try:
        yield
    except Exception as error:
        if (text := without_secrets(str(error))) == str(error):
            raise
        kind = type(error) if isinstance(error, DistregError) else RuntimeError
        raise (OSError if is_passing(error) else kind)(text) from None


def _may_pass(task: object, task_run: object, state: State[Any]) -> bool:
    return is_passing(state.data)


def _brief(record: logging.LogRecord) -> bool:
    """An expected error's message says all, and its traceback would bury it."""
    if record.exc_info and isinstance(record.exc_info[1], _EXPECTED):
        record.exc_info = None
    return True


for _name in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_name).addFilter(_brief)
