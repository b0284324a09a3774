"""The kernel matrix as the solver sees it, with the arithmetic done where the tiles are."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.hilbert import Joint
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.products import accumulate
from distreg_dask.core.table import grouped
from distreg_dask.pipeline.gram import Gram, Pair
from distreg_dask.pipeline.resident import Resident
from distreg_dask.pipeline.run import Run

Result = TypeVar("Result")


class TiledKernel:
    """An `Operator` over the rows of a layout. A pass is one task per slot."""

    def __init__(self, run: Run, gram: Gram, kernel: Kernel) -> None:
        self.run, self.gram, self.kernel = run, gram, kernel
        self.size = len(gram.layout.ordinals)
        self.passes = 0

    @cached_property
    def norms(self) -> Array:
        """The squared norm of every bag."""
        return np.concatenate(list(self._by_block(_norms, None)))

    def diagonal(self) -> Array:
        return self.kernel.diagonal(self.norms)

    def multiply(self, vectors: Array) -> Array:
        layout = self.gram.layout
        pairs = layout.pairs()
        norms = self.norms if self.kernel.name == "linear" else np.empty(0)
        shared = (self.gram, self.kernel, norms, vectors)
        product = np.zeros_like(vectors)
        for part, repaired in self.run.executor.deal(
            _multiply, shared, pairs, [*map(layout.area, pairs)]
        ):
            product += part
            self.run.computed["tiles"] += repaired
        if not self.passes and not self.gram.plan.stored:
            self.run.computed["tiles"] += len(pairs)
        self.passes += 1
        return product

    def columns(self, indices: Array) -> Array:
        shared = (self.kernel, self.bags(indices))
        return np.concatenate(list(self._by_block(_columns, shared)), axis=1)

    def bags(self, indices: Array, exactly: bool = False) -> Joint:
        """The bags of some rows, in increasing order: in the tiles' precision, or in float64."""
        offsets = self.gram.layout.offsets
        homes = np.searchsorted(offsets, indices, "right") - 1
        rows = {block: indices[members] - offsets[block] for block, members in grouped(homes)}
        parts = self._by_block(_bags, (rows, exactly))
        return Joint.concatenate([part for part in parts if part is not None])

    def probe(self, indices: Array, coefficients: Array, neighbours: Array) -> tuple[Array, Array]:
        """Look at a few rows in float64, from the embeddings, as a prediction would.

        Returns ``K[indices] @ coefficients``, and the squared distance from each of those bags to
        the nearest other one in the mask `neighbours`.
        """
        shared = (self.kernel, self.bags(indices, exactly=True), indices, coefficients, neighbours)
        products, nearest = zip(*self._by_block(_probe, shared), strict=True)
        return np.sum(products, axis=0), np.min(nearest, axis=0)

    def _by_block(
        self, function: Callable[[Gram, Any, int], Result], shared: Any
    ) -> Iterator[Result]:
        blocks = self.gram.blocks
        work = partial(_each_block, function)
        hands = self.run.executor.deal(
            work, (self.gram, shared), range(len(blocks)), [*map(len, blocks)]
        )
        return (result for hand in hands for result in hand)


def _each_block(
    function: Callable[[Gram, Any, int], Result], shared: tuple[Gram, Any], blocks: Sequence[int]
) -> list[Result]:
    return [function(*shared, block) for block in blocks]


def _multiply(
    shared: tuple[Gram, Kernel, Array, Array], pairs: Sequence[Pair]
) -> tuple[Array, int]:
    gram, kernel, norms, vectors = shared
    kept = Resident(gram.stage, "tiles", gram.plan.tile_memory)
    rows, repaired = gram.layout.rows, 0

    def load(pair: Pair) -> Array:
        nonlocal repaired
        tile, recomputed = gram.tile(pair)
        repaired += recomputed
        return kernel.apply(tile, norms[rows(pair[0])], norms[rows(pair[1])], out=tile)

    product = np.zeros_like(vectors)
    for pair in pairs:
        tile = kept.get((kernel, pair), partial(load, pair))
        accumulate(tile, rows(pair[0]), rows(pair[1]), vectors, product)
    return product, repaired


def _norms(gram: Gram, _: None, block: int) -> Array:
    return gram.embedded(block).squared_norms()


def _exactly(gram: Gram, block: int) -> Joint:
    if gram.dtype == "float64":
        return gram.embedded(block)
    return gram.geometry.join(gram.blocks[block].read(gram.store))


def _bags(gram: Gram, shared: tuple[dict[int, Array], bool], block: int) -> Joint | None:
    rows, exactly = shared
    if block not in rows:
        return None
    return (_exactly(gram, block) if exactly else gram.embedded(block))[rows[block]]


def _columns(gram: Gram, shared: tuple[Kernel, Joint], block: int) -> Array:
    kernel, pivots = shared
    bags = gram.embedded(block)
    tile = pivots.squared_distances(bags, gram.dtype)
    return kernel.apply(tile, pivots.squared_norms(), bags.squared_norms(), out=tile)


def _probe(
    gram: Gram, shared: tuple[Kernel, Joint, Array, Array, Array], block: int
) -> tuple[Array, Array]:
    kernel, probes, indices, coefficients, neighbours = shared
    rows, bags = gram.layout.rows(block), _exactly(gram, block)
    tile = probes.squared_distances(bags, np.float64)
    others = neighbours[rows] & (indices[:, None] != np.arange(rows.start, rows.stop))
    nearest = tile.min(axis=1, where=others, initial=np.inf)
    kernel.apply(tile, probes.squared_norms(), bags.squared_norms(), out=tile)
    return tile @ coefficients[rows], nearest
