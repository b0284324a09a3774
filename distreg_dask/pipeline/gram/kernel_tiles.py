"""Tiles of the kernel matrix on a worker, taken from its cache, the study or the embeddings."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from distreg_dask.artifacts.layouts import Pair
from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import Kernel
from distreg_dask.pipeline.gram.parts import GramPart
from distreg_dask.runtime.cache import WorkerCache
from distreg_dask.runtime.executor import Item


@dataclass
class KernelTiles:
    """The kernel of a Gram matrix, as one task of a pass sees it.

    Attributes
    ----------
    norms : the squared norms of each block's bags, or nothing if the kernel does not use them
    backwards : whether this pass visits the tiles in reverse. Passes alternate, so that each starts
        among the files that the operating system has cached
    repaired : how many damaged tiles this task has had to compute again
    """

    gram: GramPart
    kernel: Kernel
    norms: Mapping[int, Array]
    backwards: bool = False
    repaired: int = 0

    def in_pass_order(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return the items in the direction of this pass."""
        return items[::-1] if self.backwards else items

    def stream(self, pairs: Sequence[Pair]) -> Iterator[Array]:
        """Yield the tiles in turn. A stored one is read while the one before it is in use."""
        with ThreadPoolExecutor(1) as reader:

            def prefetch(pair: Pair) -> Callable[[], Array]:
                if not self.gram.plan.stored:
                    return partial(self._compute, pair)
                if self._cache.has(pair):
                    return partial(self._load, pair, partial(self.gram.read, pair))
                return partial(self._load, pair, reader.submit(self.gram.read, pair).result)

            loaders = deque(map(prefetch, pairs[:1]))
            for index, pair in enumerate(pairs, 1):
                loaders.extend(map(prefetch, pairs[index : index + 1]))
                yield self._cache.get(pair, loaders.popleft())

    def cache_tile(self, pair: Pair, squared: Array) -> None:
        """Cache a new tile of squared distances, overwriting it, to save reading it back."""
        if self._cache.admits(squared.nbytes):
            self._cache.get(pair, partial(self._apply_kernel, pair, squared))

    @property
    def _cache(self) -> WorkerCache:
        plan = self.gram.plan
        return WorkerCache(self.gram.run_id, f"tiles of {self.kernel}", plan.tile_memory, plan.room)

    def _compute(self, pair: Pair) -> Array:
        return self.kernel.between(*self.gram.sides(pair), self.gram.dtype)

    def _load(self, pair: Pair, read: Callable[[], tuple[Array, bool]]) -> Array:
        squared, was_damaged = read()
        self.repaired += was_damaged
        return self._apply_kernel(pair, squared)

    def _apply_kernel(self, pair: Pair, squared: Array) -> Array:
        rows, columns = (self.norms.get(block, np.empty(0)) for block in pair)
        return self.kernel.apply(squared, rows, columns, out=squared)
