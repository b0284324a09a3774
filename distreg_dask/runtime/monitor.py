"""The observer of a run's stages, progress, notes and warnings."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from distreg_dask.errors import DistregWarning

Result = TypeVar("Result")


class Monitor:
    """Receives a run's stages, progress, notes and warnings.

    This base class issues the warnings as `DistregWarning`, and ignores the rest. Subclass it to
    show or record a run, and pass an instance as a study's ``progress``.

    Examples
    --------
    >>> class PrintStages(Monitor):
    ...     def stage(self, name, work):
    ...         print("starting", name)
    ...         return work()
    >>> PrintStages().stage("embed", lambda: 42)
    starting embed
    42
    """

    def stage(self, name: str, work: Callable[[], Result]) -> Result:
        """Return ``work()``, the stage `name`. It is checkpointed, so it may be retried."""
        return work()

    @contextmanager
    def progress(self, title: str, total: float | None) -> Iterator[Callable[[float], None]]:
        """Yield a callback for the amount done so far. `total` is None if it is unknown."""
        yield lambda done: None

    def note(self, text: str) -> None:
        """Receive a note about a decision that the run made."""

    def dashboard(self, url: str) -> None:
        """Receive the address of Dask's dashboard, if that was asked for."""
        self.note(f"Dask's dashboard is at {url}")

    def warn(self, text: str) -> None:
        """Receive a warning for the user."""
        warnings.warn(text, DistregWarning, stacklevel=4)
