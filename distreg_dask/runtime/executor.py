"""Where work is done, and the way of doing it in this process."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from itertools import chain, islice
from typing import Protocol, TypeVar

from threadpoolctl import ThreadpoolController

from distreg_dask.runtime.memory import cores, machine_memory

Item = TypeVar("Item")
Shared = TypeVar("Shared")
Result = TypeVar("Result")


class Executor(Protocol):
    """Runs functions that may be pickled, and may run more than once."""

    @property
    def slots(self) -> int:
        """How many tasks run at once."""

    @property
    def processes(self) -> int:
        """How many processes the slots belong to."""

    @property
    def remote(self) -> bool:
        """Whether those are other processes than this one."""

    @property
    def memory(self) -> int:
        """The bytes that each of those processes may use."""

    def map(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        affinity: Sequence[int] = (),
    ) -> Iterator[Result]:
        """Yield ``function(item)`` in order, drawing only a few items ahead.

        With `affinity`, item i goes to the process that gets partition ``affinity[i]``.
        """

    def map_partitions(
        self,
        function: Callable[[Shared, Sequence[Item]], Result],
        shared: Shared,
        items: Sequence[Item],
        costs: Sequence[float],
    ) -> Iterator[Result]:
        """Split items into one hand per slot, and yield ``function(shared, hand)`` for each.

        The same items go to the same processes each time, as long as those live, so what a
        process keeps from one call serves the next.
        """

    def everywhere(self, function: Callable[[], object]) -> None:
        """Call a function once in each process."""


def partition(items: Sequence[Item], costs: Sequence[float], count: int) -> list[list[Item]]:
    """Split items, in order, into `count` runs of about equal cost. Some may be empty."""
    dealt: list[list[Item]] = [[] for _ in range(count)]
    total, spent = float(sum(costs)), 0.0
    for item, cost in zip(items, costs, strict=True):
        dealt[min(count - 1, int((spent + cost / 2) / total * count))].append(item)
        spent += cost
    return dealt


class ThreadExecutor:
    """Threads of this process. The inner loops release the GIL."""

    processes = 1
    remote = False

    def __init__(self, memory: int | None = None, slots: int | None = None) -> None:
        self.memory = memory or machine_memory()
        self.slots = slots or max(1, min(cores(), self.memory >> 28))

    def map(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        affinity: Sequence[int] = (),
    ) -> Iterator[Result]:
        waiting = iter(items)
        first = list(islice(waiting, 2))
        if len(first) < 2 or self.slots == 1:
            for item in chain(first, waiting):
                with one_blas_thread():
                    result = function(item)
                yield result
            return
        running: deque[Future[Result]] = deque()
        with one_blas_thread(), ThreadPoolExecutor(self.slots) as pool:
            try:
                for item in chain(first, waiting):
                    running.append(pool.submit(function, item))
                    if len(running) > self.slots:
                        yield running.popleft().result()
                while running:
                    yield running.popleft().result()
            finally:
                pool.shutdown(cancel_futures=True)

    def map_partitions(
        self,
        function: Callable[[Shared, Sequence[Item]], Result],
        shared: Shared,
        items: Sequence[Item],
        costs: Sequence[float],
    ) -> Iterator[Result]:
        dealt = [hand for hand in partition(items, costs, self.slots) if hand]
        return self.map(lambda hand: function(shared, hand), dealt)

    def everywhere(self, function: Callable[[], object]) -> None:
        function()


def one_blas_thread() -> AbstractContextManager[object]:
    """NumPy's and SciPy's BLAS threads spin between calls, and so starve each other and workers."""
    limit: AbstractContextManager[object] = _blas().limit(limits=1, user_api="blas")
    return limit


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  # SciPy brings a BLAS of its own, which must be found too.

    return ThreadpoolController()
