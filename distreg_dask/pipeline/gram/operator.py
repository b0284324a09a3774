"""The kernel matrix as the solver sees it, with the arithmetic done where the tiles are."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, TypeVar

import numpy as np

from distreg_dask.artifacts.layouts import Pair
from distreg_dask.core.arrays import Array
from distreg_dask.core.hilbert import Joint
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.simd.products import accumulate
from distreg_dask.core.table import grouped
from distreg_dask.pipeline.gram.tiles import BlockedGram
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.cache import WorkerCache
from distreg_dask.runtime.executor import Item, ThreadExecutor

Result = TypeVar("Result")


@dataclass
class KernelTiles:
    """Tiles of the kernel matrix on a worker: kept ones, or else read or computed, and kept."""

    gram: BlockedGram
    kernel: Kernel
    norms: Array
    backwards: bool = False
    repaired: int = 0

    def ordered(self, items: Sequence[Item]) -> Sequence[Item]:
        """Passes go to and fro, so that each starts among the tiles that the system has cached."""
        return items[::-1] if self.backwards else items

    def each(self, pairs: Sequence[Pair]) -> Iterator[Array]:
        """The tiles in turn. A stored one is read while the one before it is in use."""
        with ThreadPoolExecutor(1) as reader:

            def fetch(pair: Pair) -> Callable[[], Array]:
                if not self.gram.plan.stored:
                    return partial(self._compute, pair)
                if self._kept.has(pair):
                    return partial(self._load, pair, partial(self.gram.read, pair))
                return partial(self._load, pair, reader.submit(self.gram.read, pair).result)

            coming = deque(map(fetch, pairs[:1]))
            for index, pair in enumerate(pairs, 1):
                coming.extend(map(fetch, pairs[index : index + 1]))
                yield self._kept.get(pair, coming.popleft())

    def keep(self, pair: Pair, squared: Array) -> None:
        """Take over a new tile of squared distances, if there is room, to save reading it back."""
        if self._kept.admits(squared.nbytes):
            self._kept.get(pair, partial(self._apply, pair, squared))

    @property
    def _kept(self) -> WorkerCache:
        plan = self.gram.plan
        return WorkerCache(self.gram.stage, f"tiles of {self.kernel}", plan.tile_memory, plan.room)

    def _compute(self, pair: Pair) -> Array:
        return self.kernel.between(*self.gram.sides(pair), self.gram.dtype)

    def _load(self, pair: Pair, read: Callable[[], tuple[Array, bool]]) -> Array:
        squared, recomputed = read()
        self.repaired += recomputed
        return self._apply(pair, squared)

    def _apply(self, pair: Pair, squared: Array) -> Array:
        rows, columns = (self.norms[self.gram.layout.rows(block)] for block in pair)
        return self.kernel.apply(squared, rows, columns, out=squared)


class TiledKernel:
    """An `Operator` over the rows of a layout. A pass is one task per slot.

    `columns` and `probe` reach over the first `support_blocks` blocks: those with coefficients.
    """

    def __init__(self, run: Run, gram: BlockedGram, kernel: Kernel) -> None:
        self.run, self.gram, self.kernel = run, gram, kernel
        self.size, self.dtype = len(gram.layout.bag_keys), gram.dtype
        self.support_blocks = len(gram.blocks)
        self.pass_seconds: list[float] = []
        cheap = gram.geometry.centres.keys() >= gram.geometry.weights.keys()  # All are vectors.
        near = gram.plan.near and cheap
        self._at_blocks = ThreadExecutor(slots=gram.plan.threads) if near else run.executor

    @cached_property
    def tiles(self) -> KernelTiles:
        """What a worker is sent. Only the linear kernel needs the bags' squared norms."""
        blocks = range(len(self.gram.blocks)) if self.kernel.name == "linear" else ()
        norms = np.concatenate([np.empty(0), *self._by_block(_norms, None, blocks)])
        return KernelTiles(self.gram, self.kernel, norms)

    def diagonal(self) -> Array:
        norms = self.tiles.norms
        return self.kernel.diagonal(norms) if len(norms) else np.ones(self.size)

    def multiply(self, vectors: Array) -> Array:
        layout = self.gram.layout
        pairs = layout.pairs()
        return reduce(np.add, self.each_pass(_multiply, vectors, pairs, [*map(layout.area, pairs)]))

    def each_pass(
        self,
        function: Callable[[KernelTiles, Any, Sequence[Item]], Result],
        shared: Any,
        items: Sequence[Item],
        costs: Sequence[float],
    ) -> Iterator[Result]:
        """One pass over the tiles: ``function(tiles, shared, hand)`` for each slot's items."""
        if not self.pass_seconds and not self.gram.plan.stored:
            self.run.computed["tiles"] += len(self.gram.layout.pairs())
        start = time.perf_counter()
        work = partial(_counting, function)
        common = (replace(self.tiles, backwards=len(self.pass_seconds) % 2 == 0), shared)
        for result, repaired in self.run.executor.map_partitions(work, common, items, costs):
            self.run.computed["tiles"] += repaired
            yield result
        self.pass_seconds.append(time.perf_counter() - start)

    def columns(self, indices: Array) -> Array:
        shared = (self.kernel, self.bags(indices))
        return np.concatenate(
            list(self._by_block(_columns, shared, range(self.support_blocks))), axis=1
        )

    def bags(self, indices: Array) -> Joint:
        """The bags of some rows, in increasing order."""
        offsets = self.gram.layout.offsets
        homes = np.searchsorted(offsets, indices, "right") - 1
        rows = {block: indices[members] - offsets[block] for block, members in grouped(homes)}
        return Joint.concatenate(list(self._by_block(_bags, rows, list(rows))))

    def probe(self, indices: Array, coefficients: Array, neighbours: Array) -> tuple[Array, Array]:
        """Look at a few rows in float64, from the embeddings, as a prediction would.

        Returns ``K[indices] @ coefficients``, and the squared distance from each of those bags to
        the nearest other one in the mask `neighbours`.
        """
        shared = (self.kernel, self.bags(indices), indices, coefficients, neighbours)
        products, nearest = zip(
            *self._by_block(_probe, shared, range(self.support_blocks)), strict=True
        )
        return np.sum(products, axis=0), np.min(nearest, axis=0)

    def _by_block(
        self,
        function: Callable[[BlockedGram, Any, int], Result],
        shared: Any,
        blocks: Sequence[int],
    ) -> Iterator[Result]:
        sizes = [len(self.gram.blocks[block]) for block in blocks]
        work = partial(_each_block, function)
        partition = self._at_blocks.map_partitions(work, (self.gram, shared), blocks, sizes)
        return (result for hand in partition for result in hand)


def _each_block(
    function: Callable[[BlockedGram, Any, int], Result],
    shared: tuple[BlockedGram, Any],
    blocks: Sequence[int],
) -> list[Result]:
    return [function(*shared, block) for block in blocks]


def _counting(
    function: Callable[[KernelTiles, Any, Sequence[Item]], Result],
    common: tuple[KernelTiles, Any],
    hand: Sequence[Item],
) -> tuple[Result, int]:
    tiles = replace(common[0])
    return function(tiles, common[1], hand), tiles.repaired


def _multiply(tiles: KernelTiles, vectors: Array, pairs: Sequence[Pair]) -> Array:
    rows, product = tiles.gram.layout.rows, np.zeros_like(vectors)
    pairs = tiles.ordered(pairs)
    for pair, tile in zip(pairs, tiles.each(pairs), strict=True):
        accumulate(tile, rows(pair[0]), rows(pair[1]), vectors, product)
    return product


def _norms(gram: BlockedGram, _: None, block: int) -> Array:
    return gram.embedded(block).squared_norms()


def _bags(gram: BlockedGram, rows: dict[int, Array], block: int) -> Joint:
    return gram.embedded(block)[rows[block]]


def _columns(gram: BlockedGram, shared: tuple[Kernel, Joint], block: int) -> Array:
    kernel, pivots = shared
    return kernel.between(pivots, gram.embedded(block), gram.dtype)


def _probe(
    gram: BlockedGram, shared: tuple[Kernel, Joint, Array, Array, Array], block: int
) -> tuple[Array, Array]:
    kernel, probes, indices, coefficients, neighbours = shared
    rows, bags = gram.layout.rows(block), gram.embedded(block)
    tile = probes.squared_distances(bags, np.float64)
    others = neighbours[rows] & (indices[:, None] != np.arange(rows.start, rows.stop))
    nearest = tile.min(axis=1, where=others, initial=np.inf)
    kernel.apply(tile, probes.squared_norms(), bags.squared_norms(), out=tile)
    return tile @ coefficients[rows], nearest
