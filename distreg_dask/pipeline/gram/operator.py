"""The kernel matrix as a fit sees it. The arithmetic is done on the workers that hold the tiles."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, TypeVar

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.hilbert import Joint
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.solver import Solution, System
from distreg_dask.core.solver.block_cg import PassCallback
from distreg_dask.core.table import grouped
from distreg_dask.pipeline.gram.kernel_tiles import KernelTiles
from distreg_dask.pipeline.gram.tiles import BlockedGram
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.executor import Item, ThreadExecutor

Result = TypeVar("Result")


class KernelOperator(ABC):
    """A kernel matrix over the rows of a layout, with the solver that suits it.

    The exact solve and the one on landmarks differ only in what their subclasses define. The
    *support* is the bags that have coefficients, and lies in the first `support_blocks` blocks.
    """

    approximate: ClassVar[bool]
    default_tolerance: ClassVar[float]  # The relative residual that a fit must reach.

    def __init__(self, run: Run, gram: BlockedGram, kernel: Kernel, support_blocks: int) -> None:
        self.run, self.gram, self.kernel = run, gram, kernel
        self.size, self.dtype = len(gram.layout.bag_keys), gram.dtype
        self.support_blocks = support_blocks
        self.pass_seconds: list[float] = []
        driver = ThreadExecutor(slots=gram.plan.preconditioner.threads)
        self._block_executor = driver if gram.plan.driver_has_blocks else run.executor

    @abstractmethod
    def support(self, rows: Array) -> Array:
        """Return the rows that have coefficients in a fit to the labels of `rows`."""

    @abstractmethod
    def solve(
        self,
        systems: Sequence[System],
        max_iterations: int,
        preconditioner_rank: int | None,
        on_pass: PassCallback,
    ) -> list[Solution]:
        """Solve the systems, whose starts and coefficients are over their `support`."""

    @abstractmethod
    def blas_threads(self) -> AbstractContextManager[object]:
        """Set the number of BLAS threads that suits the driver's share of the solve."""

    @cached_property
    def tiles(self) -> KernelTiles:
        """What each task of a pass is sent. Only the linear kernel needs the bags' norms."""
        blocks = range(len(self.gram.blocks)) if self.kernel.name == "linear" else ()
        norms = np.concatenate([np.empty(0), *self._map_blocks(_norms, None, blocks)])
        return KernelTiles(self.gram, self.kernel, norms)

    def map_tiles(
        self,
        function: Callable[[KernelTiles, Any, Sequence[Item]], Result],
        shared: Any,
        items: Sequence[Item],
        costs: Sequence[float],
    ) -> Iterator[Result]:
        """Make one pass, in which each slot runs ``function(tiles, shared, its_items)``."""
        if not self.pass_seconds and not self.gram.plan.stored:
            self.run.computed["tiles"] += len(self.gram.layout.pairs())
        start = time.perf_counter()
        work = partial(_run_pass_task, function)
        common = (replace(self.tiles, backwards=len(self.pass_seconds) % 2 == 0), shared)
        for result, repaired in self.run.executor.map_partitions(work, common, items, costs):
            self.run.computed["tiles"] += repaired
            yield result
        self.pass_seconds.append(time.perf_counter() - start)

    def columns(self, indices: Array) -> Array:
        """Return the kernel between the bags of some increasing rows and the support's blocks."""
        shared = (self.kernel, self._embeddings(indices))
        parts = self._map_blocks(_columns, shared, range(self.support_blocks))
        return np.concatenate(list(parts), axis=1)

    def predict_in_float64(
        self, indices: Array, coefficients: Array, neighbours: Array
    ) -> tuple[Array, Array]:
        """Compute a few rows from the embeddings in float64, as a prediction would.

        Returns ``K[indices] @ coefficients``, and the squared distance from each of those bags to
        the nearest other one in the mask `neighbours`.
        """
        shared = (self.kernel, self._embeddings(indices), indices, coefficients, neighbours)
        parts = self._map_blocks(_predict_in_float64, shared, range(self.support_blocks))
        products, nearest = zip(*parts, strict=True)
        return np.sum(products, axis=0), np.min(nearest, axis=0)

    def _embeddings(self, indices: Array) -> Joint:
        offsets = self.gram.layout.offsets
        blocks = np.searchsorted(offsets, indices, "right") - 1
        rows = {block: indices[members] - offsets[block] for block, members in grouped(blocks)}
        return Joint.concatenate(list(self._map_blocks(_take_rows, rows, list(rows))))

    def _map_blocks(
        self,
        function: Callable[[BlockedGram, Any, int], Result],
        shared: Any,
        blocks: Sequence[int],
    ) -> Iterator[Result]:
        """Yield ``function(gram, shared, block)`` for each block, from where blocks are cached."""
        sizes = [len(self.gram.blocks[block]) for block in blocks]
        work = partial(_run_block_task, function)
        parts = self._block_executor.map_partitions(work, (self.gram, shared), blocks, sizes)
        return (result for part in parts for result in part)


def _run_block_task(
    function: Callable[[BlockedGram, Any, int], Result],
    shared: tuple[BlockedGram, Any],
    blocks: Sequence[int],
) -> list[Result]:
    return [function(*shared, block) for block in blocks]


def _run_pass_task(
    function: Callable[[KernelTiles, Any, Sequence[Item]], Result],
    common: tuple[KernelTiles, Any],
    items: Sequence[Item],
) -> tuple[Result, int]:
    tiles = replace(common[0])  # Threads must not share the count of repaired tiles.
    return function(tiles, common[1], items), tiles.repaired


def _norms(gram: BlockedGram, _: None, block: int) -> Array:
    return gram.embedded(block).squared_norms()


def _take_rows(gram: BlockedGram, rows: dict[int, Array], block: int) -> Joint:
    return gram.embedded(block)[rows[block]]


def _columns(gram: BlockedGram, shared: tuple[Kernel, Joint], block: int) -> Array:
    kernel, pivots = shared
    return kernel.between(pivots, gram.embedded(block), gram.dtype)


def _predict_in_float64(
    gram: BlockedGram, shared: tuple[Kernel, Joint, Array, Array, Array], block: int
) -> tuple[Array, Array]:
    kernel, queries, indices, coefficients, neighbours = shared
    rows, bags = gram.layout.rows(block), gram.embedded(block)
    tile = queries.squared_distances(bags, np.float64)
    others = neighbours[rows] & (indices[:, None] != np.arange(rows.start, rows.stop))
    nearest = tile.min(axis=1, where=others, initial=np.inf)
    kernel.apply(tile, queries.squared_norms(), bags.squared_norms(), out=tile)
    return tile @ coefficients[rows], nearest
