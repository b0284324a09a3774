"""Progress on stderr: bars with an ETA on a terminal, and occasional lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from distreg_dask.runtime.monitor import Monitor

_LINE_SECONDS = 10.0


class ConsoleMonitor(Monitor):
    """A `Monitor` that shows progress, notes and warnings on stderr."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)

    @contextmanager
    def progress(self, title: str, total: float | None) -> Iterator[Callable[[float], None]]:
        if not self._console.is_terminal:
            yield progress_lines(self.note, title, total)
            return
        amount = TextColumn("{task.completed:,.0f} rows") if total is None else TaskProgressColumn()
        columns = [TextColumn(title), BarColumn(), amount, TimeElapsedColumn()]
        columns += [] if total is None else [TextColumn("ETA"), TimeRemainingColumn()]
        with Progress(
            *columns, console=self._console, transient=True, speed_estimate_period=600
        ) as bars:
            task = bars.add_task(title, total=total)
            yield lambda done: bars.update(task, completed=done)

    def note(self, text: str) -> None:
        self._console.print(text)

    def warn(self, text: str) -> None:
        self._console.print(f"Warning: {text}", style="yellow")


def progress_lines(
    say: Callable[[str], None], title: str, total: float | None
) -> Callable[[float], None]:
    """Return a progress callback that passes a line to `say` at most every ten seconds."""
    start = last = time.monotonic()

    def report(done: float) -> None:
        nonlocal last
        now = time.monotonic()
        if now - last >= _LINE_SECONDS and 0 < done != total:
            last = now
            if total is None:
                say(f"{title}: {done:,.0f} rows")
            else:
                say(f"{title}: {done / total:.0%}, ETA {(now - start) * (total / done - 1):,.0f} s")

    return report
