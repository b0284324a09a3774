"""The kernel matrix as a fit sees it. The arithmetic is done on the workers that hold the tiles."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property, partial, reduce
from itertools import chain
from typing import Any, ClassVar

import numpy as np

from distreg_dask.artifacts.layouts import Pair
from distreg_dask.core.arrays import Array
from distreg_dask.core.hilbert import Joint
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.solver import Solution, System
from distreg_dask.core.solver.block_cg import PassCallback
from distreg_dask.core.table import grouped
from distreg_dask.pipeline.gram.kernel_tiles import KernelTiles
from distreg_dask.pipeline.gram.parts import GramPart, Sums, add_sums, by_slot
from distreg_dask.pipeline.gram.tiles import BlockedGram
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.executor import ThreadExecutor

# A task of a pass, given its tiles, their pairs, what all tasks share, and its own input.
TileWork = Callable[[KernelTiles, Sequence[Pair], Any, Any], Sums]
TaskInput = Callable[[Sequence[Pair]], Any]  # Makes the own input of the task of some tiles.
# The work on one block, given a part that holds it, its number, what is shared, and its own input.
BlockWork = Callable[[GramPart, int, Any, Any], Sums]
_REPAIRED = "repaired"


class KernelOperator(ABC):
    """A kernel matrix over the rows of a layout, with the solver that suits it.

    The exact solve and the one on landmarks differ only in what their subclasses define. The
    *support* is the bags that have coefficients, and lies in the first `support_blocks` blocks,
    which have `support_size` rows.
    """

    approximate: ClassVar[bool]
    default_tolerance: ClassVar[float]  # The relative residual that a fit must reach.

    def __init__(self, run: Run, gram: BlockedGram, kernel: Kernel, support_blocks: int) -> None:
        self.run, self.gram, self.kernel = run, gram, kernel
        self.size, self.dtype = int(gram.layout.offsets[-1]), gram.dtype
        self.support_blocks = support_blocks
        self.support_size = int(gram.layout.offsets[support_blocks])
        self.pass_seconds: list[float] = []
        self._partitions = cache(gram.partitions)
        driver = ThreadExecutor(run.executor.memory)
        self._block_executor = driver if gram.plan.driver_has_blocks else run.executor

    @abstractmethod
    def support(self, rows: Array) -> Array:
        """Return the rows that have coefficients in a fit to the labels of `rows`."""

    @abstractmethod
    def solve(
        self,
        systems: Sequence[System],
        watched: Array,
        max_iterations: int,
        preconditioner_rank: int | None,
        on_pass: PassCallback,
    ) -> list[Solution]:
        """Solve the systems, whose starts and coefficients are over their `support`.

        The solutions have fitted values at the increasing rows `watched`.
        """

    @abstractmethod
    def blas_threads(self) -> AbstractContextManager[object]:
        """Set the number of BLAS threads that suits the driver's share of the solve."""

    @cached_property
    def norms(self) -> dict[int, Array]:
        """The squared norms of each block's bags. Only the linear kernel needs any."""
        blocks = list(self.gram.blocks) if self.kernel.name == "linear" else []
        found = self.map_blocks(_norms, None, dict.fromkeys(blocks)) if blocks else {}
        return {block: found[block] for block in blocks}

    def kernel_tiles(self, pairs: Sequence[Pair]) -> KernelTiles:
        """Return what a task needs in order to get some tiles, which is their blocks alone."""
        part = self.gram.part(block for pair in pairs for block in pair)
        norms = {block: self.norms[block] for block in part.blocks if self.norms}
        return KernelTiles(part, self.kernel, norms, backwards=len(self.pass_seconds) % 2 == 0)

    def map_tiles(self, work: TileWork, shared: Any, own_input: TaskInput, rounds: int = 1) -> Sums:
        """Make one pass, in which each slot does the `work` on its tiles, and add up the results.

        A task is sent `shared`, and the `own_input` of its tiles. Dask holds several copies of
        those in the driver, so large ones are sent in several `rounds`.
        """
        executor, start = self.run.executor, time.perf_counter()
        if not self.pass_seconds and not self.gram.plan.stored:
            self.run.computed["tiles"] += len(self.gram.layout.pairs())
        task, sums = partial(_run_pass_task, work, shared), Sums()
        column = max(1, self.gram.layout.landmark_blocks)  # These tiles must stay together.
        for turn in range(rounds):
            tasks = {}
            for slot, all_pairs in self._partitions(executor.slots).items():
                step = column * math.ceil(len(all_pairs) / column / rounds)
                if pairs := all_pairs[turn * step : (turn + 1) * step]:
                    tasks[slot] = self.kernel_tiles(pairs), pairs, own_input(pairs)
            if tasks:
                sums = add_sums(sums, executor.reduce(task, [*tasks.values()], add_sums, [*tasks]))
        self.run.computed["tiles"] += sums.pop(_REPAIRED, 0)
        self.pass_seconds.append(time.perf_counter() - start)
        return sums

    def map_blocks(self, work: BlockWork, shared: Any, inputs: Mapping[int, Any]) -> Sums:
        """Do the `work` on each block that has an entry in `inputs`, and add up the results.

        A block always goes to the same slot, whose process caches its embeddings.
        """
        executor = self._block_executor
        slots: list[list[int]] = [[] for _ in range(executor.slots)]
        for block in inputs:
            slots[block % len(slots)].append(block)
        partitions = by_slot(slots)
        tasks = [(self.gram.part(own), {b: inputs[b] for b in own}) for own in partitions.values()]
        task = partial(_run_block_task, work, shared)
        return executor.reduce(task, tasks, add_sums, list(partitions))

    def by_block(self, rows: Array) -> dict[int, Array]:
        """Group increasing rows of the matrix by block, as rows within that block."""
        offsets = self.gram.layout.offsets
        blocks = np.searchsorted(offsets, rows, "right") - 1
        return {block: rows[members] - offsets[block] for block, members in grouped(blocks)}

    def columns(self, indices: Array) -> Array:
        """Return the kernel between the bags of some increasing rows and the support's blocks."""
        shared, blocks = (self.kernel, self._embeddings(indices)), range(self.support_blocks)
        return side_by_side(self.map_blocks(_columns, shared, dict.fromkeys(blocks)), blocks)

    def predict_in_float64(self, indices: Array, coefficients: Array) -> Array:
        """Return ``K[indices] @ coefficients``, from the embeddings in float64 as a prediction is.

        `coefficients` has `support_size` rows.
        """
        shared, rows = (self.kernel, self._embeddings(indices)), self.gram.layout.rows
        inputs = {block: coefficients[rows(block)] for block in range(self.support_blocks)}
        return np.asarray(self.map_blocks(_predict_in_float64, shared, inputs)["product"])

    def nearest(self, indices: Array, groups: Array, others: Array) -> Array:
        """Return the squared distance from some bags to the nearest one of another group.

        `groups` are theirs, and `others` those of the first `support_size` rows, or −1 to skip one.
        """
        shared, rows = (self._embeddings(indices), groups), self.gram.layout.rows
        inputs = {block: others[rows(block)] for block in range(self.support_blocks)}
        return np.asarray(np.min([*self.map_blocks(_nearest, shared, inputs).values()], axis=0))

    def _embeddings(self, indices: Array) -> Joint:
        found = self.map_blocks(_take_rows, None, rows := self.by_block(indices))
        return Joint.concatenate([found[block] for block in rows])


def for_each_block(own_input: Callable[[int], Any]) -> TaskInput:
    """Send a task an input for each block that its tiles touch, by the block's number."""
    return lambda pairs: {block: own_input(block) for block in sorted({*chain(*pairs)})}


def side_by_side(sums: Sums, blocks: Iterable[int]) -> Array:
    """Join the arrays that tasks have found for some blocks, along their last axis."""
    return np.concatenate([sums[block] for block in blocks], axis=-1)


def _run_pass_task(
    work: TileWork, shared: Any, task: tuple[KernelTiles, Sequence[Pair], Any]
) -> Sums:
    tiles, pairs, inputs = task
    return work(tiles, pairs, shared, inputs) | {_REPAIRED: tiles.repaired}


def _run_block_task(work: BlockWork, shared: Any, task: tuple[GramPart, Mapping[int, Any]]) -> Sums:
    part, inputs = task
    return reduce(add_sums, (work(part, block, shared, own) for block, own in inputs.items()))


def _norms(part: GramPart, block: int, *_: None) -> Sums:
    return {block: part.embedded(block).squared_norms()}


def _take_rows(part: GramPart, block: int, _: None, rows: Array) -> Sums:
    return {block: part.embedded(block)[rows]}


def _columns(part: GramPart, block: int, shared: tuple[Kernel, Joint], _: None) -> Sums:
    kernel, pivots = shared
    return {block: kernel.between(pivots, part.embedded(block), part.dtype)}


def _predict_in_float64(
    part: GramPart, block: int, shared: tuple[Kernel, Joint], coefficients: Array
) -> Sums:
    kernel, queries = shared
    return {"product": kernel.between(queries, part.embedded(block), np.float64) @ coefficients}


def _nearest(part: GramPart, block: int, shared: tuple[Joint, Array], others: Array) -> Sums:
    queries, groups = shared
    tile = queries.squared_distances(part.embedded(block), part.dtype)
    tile[:, others < 0] = np.inf
    np.putmask(tile, others == groups[:, None], np.inf)
    return {block: tile.min(axis=1).astype(np.float64)}
