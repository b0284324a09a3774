"""The whole kernel matrix, for the exact solve."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, starmap
from weakref import proxy

import numpy as np

from distreg_dask.artifacts.layouts import Pair
from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.simd.products import accumulate
from distreg_dask.core.solver import Solution, System, solve
from distreg_dask.core.solver.block_cg import PassCallback
from distreg_dask.core.solver.preconditioner import DenseFactor, PivotedCholesky
from distreg_dask.pipeline.gram.factor import BlockedFactor
from distreg_dask.pipeline.gram.kernel_tiles import KernelTiles
from distreg_dask.pipeline.gram.operator import KernelOperator, side_by_side
from distreg_dask.pipeline.gram.parts import Sums
from distreg_dask.pipeline.gram.tiles import BlockedGram
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.executor import one_blas_thread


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
        watched: Array,
        max_iterations: int,
        preconditioner_rank: int | None,
        on_pass: PassCallback,
    ) -> list[Solution]:
        planned, given = self.gram.plan.preconditioner, preconditioner_rank
        solutions = solve(
            self,
            self._preconditioner,
            systems,
            rank=planned.rank if given is None else given,
            max_rank=planned.max_rank if given is None else given,
            max_iterations=max_iterations,
            on_pass=on_pass,
        )
        return [replace(each, fitted=each.fitted[:, watched]) for each in solutions]

    def blas_threads(self) -> AbstractContextManager[object]:
        return one_blas_thread()

    def diagonal(self) -> Array:
        """Return each bag's kernel with itself."""
        norms = np.concatenate([*self.norms.values()]) if self.norms else np.zeros(self.size)
        return self.kernel.diagonal(norms)

    def multiply(self, vectors: Array) -> Array:
        """Return ``vectors @ K``, in one pass."""
        rows = self.gram.layout.rows
        sums = self.map_tiles(_multiply, None, lambda block: vectors[:, rows(block)])
        return side_by_side(sums, self.gram.blocks)

    @cached_property
    def _preconditioner(self) -> PivotedCholesky:
        # The operator would be freed late if its own attribute referred to it.
        factor = BlockedFactor if self.gram.plan.preconditioner.blocked else DenseFactor
        return PivotedCholesky(self, factor(proxy(self)), np.random.default_rng(0))


def _multiply(
    tiles: KernelTiles, pairs: Sequence[Pair], _: None, by_block: Mapping[int, Array]
) -> Sums:
    vectors = np.hstack(list(by_block.values()))
    offsets = offsets_of(np.array([each.shape[1] for each in by_block.values()])).tolist()
    rows = dict(zip(by_block, starmap(slice, pairwise(offsets)), strict=True))
    product, pairs = np.zeros_like(vectors), tiles.in_pass_order(pairs)
    for pair, tile in zip(pairs, tiles.stream(pairs), strict=True):
        accumulate(tile, rows[pair[0]], rows[pair[1]], vectors, product)
    return {block: product[:, own] for block, own in rows.items()}
