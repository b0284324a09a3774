"""The observer of a run's stages, progress, notes and warnings."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from distreg_dask.errors import DistregWarning

Result = TypeVar("Result")


class Monitor:
    """Watches a run. This one is silent; subclasses draw progress bars or make Prefect tasks."""

    def stage(self, name: str, work: Callable[[], Result]) -> Result:
        """Run a stage. It may be run again if it fails, since its results are checkpointed."""
        return work()

    @contextmanager
    def progress(self, title: str, total: float | None) -> Iterator[Callable[[float], None]]:
        """Yield a function that takes how much of `total` is done so far."""
        yield lambda done: None

    def note(self, text: str) -> None:
        """Hear of a decision that the run made."""

    def warn(self, text: str) -> None:
        """Hear of something that the user should know."""
        warnings.warn(text, DistregWarning, stacklevel=4)
