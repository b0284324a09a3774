"""The whole kernel matrix, for the exact solve."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import reduce

import numpy as np

from distreg_dask.artifacts.layouts import Pair
from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.simd.products import accumulate
from distreg_dask.core.solver import Solution, System, solve
from distreg_dask.core.solver.block_cg import PassCallback
from distreg_dask.pipeline.gram.kernel_tiles import KernelTiles
from distreg_dask.pipeline.gram.operator import KernelOperator
from distreg_dask.pipeline.gram.tiles import BlockedGram
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.executor import ThreadExecutor, one_blas_thread


class ExactOperator(KernelOperator):
    """The solver's `Operator`, on the tiles of the upper triangle. A pass is one task per slot."""

    approximate = False
    default_tolerance = 1e-5

    def __init__(self, run: Run, gram: BlockedGram, kernel: Kernel) -> None:
        super().__init__(run, gram, kernel, support_blocks=len(gram.blocks))

    def support(self, rows: Array) -> Array:
        return rows

    def solve(
        self,
        systems: Sequence[System],
        max_iterations: int,
        preconditioner_rank: int | None,
        on_pass: PassCallback,
    ) -> list[Solution]:
        planned, given = self.gram.plan.preconditioner, preconditioner_rank
        return solve(
            self,
            systems,
            rank=planned.rank if given is None else given,
            max_rank=planned.max_rank if given is None else given,
            max_iterations=max_iterations,
            on_pass=on_pass,
            spread=ThreadExecutor(slots=planned.threads).map,
        )

    def blas_threads(self) -> AbstractContextManager[object]:
        return one_blas_thread()

    def diagonal(self) -> Array:
        """Return each bag's kernel with itself."""
        norms = self.tiles.norms
        return self.kernel.diagonal(norms if len(norms) else np.zeros(self.size))

    def multiply(self, vectors: Array) -> Array:
        """Return ``vectors @ K``, in one pass."""
        layout = self.gram.layout
        pairs = layout.pairs()
        return reduce(np.add, self.map_tiles(_multiply, vectors, pairs, [*map(layout.area, pairs)]))


def _multiply(tiles: KernelTiles, vectors: Array, pairs: Sequence[Pair]) -> Array:
    rows, product = tiles.gram.layout.rows, np.zeros_like(vectors)
    pairs = tiles.in_pass_order(pairs)
    for pair, tile in zip(pairs, tiles.stream(pairs), strict=True):
        accumulate(tile, rows(pair[0]), rows(pair[1]), vectors, product)
    return product
