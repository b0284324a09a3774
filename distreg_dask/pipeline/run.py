"""What every stage is given: a store, an executor and a monitor."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from distreg_dask.artifacts.keys import split_bag_keys
from distreg_dask.core.arrays import Array
from distreg_dask.readers.sources import Source
from distreg_dask.runtime.executor import Executor, Item
from distreg_dask.runtime.memory import release_free_memory
from distreg_dask.runtime.monitor import Monitor
from distreg_storage import Store, ZarrStore
from distreg_storage.overlay import OverlayFiles

Result = TypeVar("Result")
# A briefer stage on threads leaves little memory to give back, and would be slowed by doing so.
_BRIEF_SECONDS = 1.0


class BagTally:
    """Counts distinct bags, in a byte for each ordinal."""

    def __init__(self) -> None:
        self._seen = np.zeros(0, bool)

    def update(self, bag_keys: Array) -> None:
        """Count those of some bags that have not been counted."""
        ordinals = split_bag_keys(np.asarray(bag_keys, np.int64))[0]
        if (lacking := ordinals.max(initial=-1) + 1 - len(self._seen)) > 0:
            self._seen = np.pad(self._seen, (0, lacking + len(self._seen) // 4))
        self._seen[ordinals] = True

    def __len__(self) -> int:
        return int(self._seen.sum())


@dataclass
class Run:
    """One command's resources, and its record of the work that it did.

    `confirm` raises if the run's lease on the store has lapsed; it is called before each commit.
    `executor_for_input` returns a cluster that is to read some sources, if there is to be one.
    `prepare_for_tasks` creates the study, if need be, for tasks that write as they read the input.
    """

    store: Store
    executor: Executor
    monitor: Monitor = field(default_factory=Monitor)
    confirm: Callable[[], None] = lambda: None
    executor_for_input: Callable[[Sequence[Source]], Executor | None] = lambda sources: None
    prepare_for_tasks: Callable[[], None] = lambda: None
    checked_links: set[str] = field(default_factory=set)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    computed: Counter[str] = field(default_factory=Counter)
    embedded: BagTally = field(default_factory=BagTally)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def is_read_only(self) -> bool:
        """Whether the study cannot be written, so that checkpoints go to a temporary folder."""
        return isinstance(self.store, ZarrStore) and isinstance(self.store.files, OverlayFiles)

    def stage(self, name: str, work: Callable[[], Result]) -> Result:
        """Run a stage under the monitor, and time it."""

        def timed() -> Result:
            start = time.perf_counter()
            try:
                return work()
            finally:
                self.seconds[name] += (seconds := time.perf_counter() - start)
                if self.executor.remote or seconds > _BRIEF_SECONDS:
                    release_free_memory()

        return self.monitor.stage(name, timed)

    def map(
        self,
        title: str,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        costs: Iterable[float],
        affinity: Sequence[int] = (),
    ) -> Iterator[Result]:
        """Call `Executor.map`, and report its progress as a share of the items' `costs`."""
        amounts, done = [float(cost) for cost in costs], 0.0
        if not amounts:
            return
        with self.monitor.progress(title, sum(amounts)) as report:
            results = self.executor.map(function, items, affinity)
            for result, amount in zip(results, amounts, strict=True):
                report(done := done + amount)
                if self.executor.remote:
                    self.store.forget_listings()
                yield result

    def call(self, title: str, function: Callable[[Item], Result], item: Item) -> Result:
        """Run one task on the executor."""
        (result,) = self.map(title, function, [item], [1])
        return result

    def note(self, text: str) -> None:
        """Record a decision."""
        self.notes.append(text)
        self.monitor.note(text)

    def warn(self, text: str) -> None:
        """Record a warning, once."""
        if text not in self.warnings:
            self.warnings.append(text)
            self.monitor.warn(text)
