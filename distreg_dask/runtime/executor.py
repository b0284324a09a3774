"""The `Executor` protocol, and the executor that uses threads of this process."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache, reduce
from itertools import chain, islice
from typing import Protocol, TypeVar

from threadpoolctl import ThreadpoolController

from distreg_dask.errors import InputError
from distreg_dask.runtime.memory import affordable_threads, machine_memory

Item = TypeVar("Item")
Result = TypeVar("Result")


class StudyNotSeen(InputError):
    """A worker does not find the study where the driver does."""


class Executor(Protocol):
    """Runs tasks in parallel. A task must be picklable, and safe to run more than once."""

    @property
    def slots(self) -> int:
        """The number of tasks that run at once: the threads of all the processes."""

    @property
    def processes(self) -> int:
        """The number of processes that run tasks."""

    @property
    def remote(self) -> bool:
        """Whether tasks run in other processes than this one."""

    @property
    def memory(self) -> int:
        """The bytes that each process may use."""

    def map(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        affinity: Sequence[int] = (),
    ) -> Iterator[Result]:
        """Yield ``function(item)`` in order, taking only a few items in advance.

        With `affinity`, item i goes to slot number ``affinity[i]``. A slot stays with its process
        as long as that is alive, so what a process caches in one call serves the next.
        """

    def reduce(
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        combine: Callable[[Result, Result], Result],
        affinity: Sequence[int] = (),
    ) -> Result:
        """Run ``function(item)`` for all of one or more items at once, and combine the results.

        `combine` must be associative, since processes combine their results on the way here.
        """

    def run_in_each_process(self, function: Callable[[], object]) -> None:
        """Call a function once in each process."""


def partition(items: Sequence[Item], costs: Sequence[float], count: int) -> list[list[Item]]:
    """Split items, in order, into `count` lists of about equal cost. Some may be empty."""
    parts: list[list[Item]] = [[] for _ in range(count)]
    total, spent = float(sum(costs)), 0.0
    for item, cost in zip(items, costs, strict=True):
        parts[min(count - 1, int((spent + cost / 2) / total * count))].append(item)
        spent += cost
    return parts


def holds_everywhere(executor: Executor, condition: Callable[[], bool]) -> bool:
    """Return whether a condition, such as that a file can be read, is true in every process."""
    slots = range(executor.slots)
    return all(executor.map(operator.call, [condition for _ in slots], slots))


class ThreadExecutor:
    """An `Executor` on threads of this process. The inner loops release the GIL.

    A thread cannot be interrupted, so a long task should call `raise_if_cancelled` now and then.
    """

    processes = 1
    remote = False

    def __init__(self, memory: int | None = None, slots: int | None = None) -> None:
        self.memory = memory or machine_memory()
        self.slots = slots or affordable_threads(self.memory)
        self._is_stopping = False

    def raise_if_cancelled(self) -> None:
        """Raise `CancelledError` if a `map` has ended early, and waits only for its tasks to."""
        if self._is_stopping:
            raise CancelledError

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
                self._is_stopping = True
                pool.shutdown(cancel_futures=True)
                self._is_stopping = False

    def reduce(
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        combine: Callable[[Result, Result], Result],
        affinity: Sequence[int] = (),
    ) -> Result:
        return reduce(combine, self.map(function, items))

    def run_in_each_process(self, function: Callable[[], object]) -> None:
        function()


def one_blas_thread() -> AbstractContextManager[object]:
    """Return a context in which BLAS uses one thread.

    The BLAS threads of NumPy and of SciPy spin between calls, and so take the cores from each other
    and from the workers.
    """
    limit: AbstractContextManager[object] = _blas().limit(limits=1, user_api="blas")
    return limit


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  # SciPy brings a BLAS of its own, which must be found too.

    return ThreadpoolController()
