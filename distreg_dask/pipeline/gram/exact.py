"""The whole kernel matrix, for the exact solve."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import pairwise, starmap
from weakref import proxy

import numpy as np

from distreg_dask.artifacts.layouts import Pair
from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.simd.products import accumulate
from distreg_dask.core.solver import Solution, System, solve
from distreg_dask.core.solver.block_cg import PassCallback
from distreg_dask.core.solver.pivoted_cholesky import DenseFactor
from distreg_dask.core.solver.preconditioners import (
    DirectPreconditioner,
    LowRankPreconditioner,
    Preconditioner,
)
from distreg_dask.core.solver.systems import by_rows
from distreg_dask.core.solver.vecchia import LargestEntries
from distreg_dask.core.table import grouped
from distreg_dask.pipeline.gram.factor import BlockedFactor
from distreg_dask.pipeline.gram.kernel_tiles import KernelTiles
from distreg_dask.pipeline.gram.operator import KernelOperator, for_each_block, side_by_side
from distreg_dask.pipeline.gram.parts import Sums
from distreg_dask.pipeline.gram.tiles import BlockedGram
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.executor import one_blas_thread

# Up to this many bags, a whole factorisation costs about as much as an easy solve.
QUICK_TO_FACTORISE = 2048


class ExactOperator(KernelOperator):
    """The solver's `Operator`, on the tiles of the upper triangle. A pass is one task per slot."""

    approximate = False
    default_tolerance = 1e-5

    def __init__(self, run: Run, gram: BlockedGram, kernel: Kernel) -> None:
        super().__init__(run, gram, kernel, support_blocks=len(gram.blocks))
        self._preconditioner: Preconditioner | None = None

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
        self._preconditioner = self._preconditioner or self._choose(systems, preconditioner_rank)
        solutions = solve(
            self, self._preconditioner, systems, max_iterations=max_iterations, on_pass=on_pass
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
        sums = self.map_tiles(
            _multiply, None, for_each_block(lambda block: vectors[:, rows(block)])
        )
        return side_by_side(sums, self.gram.blocks)

    def dense(self) -> Array:
        """Return all of K, in one pass."""
        layout, matrix = self.gram.layout, np.empty((self.size, self.size), self.dtype)
        tiles = self.map_tiles(_whole_tiles, None, lambda pairs: None)
        for pair in layout.pairs():
            rows, columns = map(layout.rows, pair)
            matrix[rows, columns], matrix[columns, rows] = tiles[pair], tiles[pair].T
        return matrix

    def later_neighbours(self, count: int) -> Array:
        """Return the columns of each row's largest entries right of the diagonal, in one pass."""
        offsets = for_each_block(self.gram.layout.offsets.__getitem__)
        found = self.map_tiles(_largest_entries, count, offsets)
        return np.vstack([LargestEntries.merge(found[block]) for block in self.gram.blocks])

    def entries(self, rows: Array, columns: Array) -> Array:
        """Return ``K[rows, columns]``, where no row is after its column, in one pass."""
        offsets, count = self.gram.layout.offsets, len(self.gram.blocks)
        block_of = np.repeat(np.arange(count, dtype=np.min_scalar_type(count**2)), np.diff(offsets))
        within = (np.arange(self.size) - offsets[block_of]).astype(np.int32)
        by_tile = {
            divmod(tile, count): members
            for tile, members in grouped(block_of[rows] * count + block_of[columns])
        }

        def places(pairs: Sequence[Pair]) -> dict[Pair, tuple[Array, Array]]:
            wanted = {pair: by_tile[pair] for pair in pairs if pair in by_tile}
            return {pair: (within[rows[own]], within[columns[own]]) for pair, own in wanted.items()}

        found, values = self.map_tiles(_entries, None, places), np.empty(len(rows), self.dtype)
        for pair, members in by_tile.items():
            values[members] = found[pair]
        return values

    def _choose(self, systems: Sequence[System], rank: int | None) -> Preconditioner:
        """Return the preconditioner that suits the size of the matrix, or one of a given `rank`."""
        # The operator would be freed late if its own attribute referred to it.
        plan, operator = self.gram.plan.preconditioner, proxy(self)
        factor = (BlockedFactor if plan.blocked else DenseFactor)(operator)
        if rank is not None:
            return LowRankPreconditioner(operator, factor, rank, rank)
        low_rank = LowRankPreconditioner(operator, factor, plan.rank, plan.max_rank, plan.spare)
        row_counts = [len(own[0].rows) for own in by_rows(systems).values()]
        if DirectPreconditioner.is_affordable(row_counts, self.size, plan.spare) and (
            self.size <= QUICK_TO_FACTORISE or low_rank.finds_hard(systems)
        ):
            return DirectPreconditioner(operator)
        return low_rank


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


def _whole_tiles(tiles: KernelTiles, pairs: Sequence[Pair], *_: object) -> Sums:
    return dict(zip(pairs, tiles.stream(pairs), strict=True))


def _largest_entries(
    tiles: KernelTiles, pairs: Sequence[Pair], count: int, offsets: Mapping[int, int]
) -> Sums:
    """Return a list for each block of rows, so that the tasks' sums are joined."""
    found: dict[int, LargestEntries] = {}
    pairs = tiles.in_pass_order(pairs)
    for (row, column), tile in zip(pairs, tiles.stream(pairs), strict=True):
        if row not in found:
            found[row] = LargestEntries.empty(len(tile), count, tile.dtype)
        found[row].add(tile, offsets[column], row == column)
    return {block: [largest] for block, largest in found.items()}


def _entries(
    tiles: KernelTiles, pairs: Sequence[Pair], _: None, places: Mapping[Pair, tuple[Array, Array]]
) -> Sums:
    pairs = tiles.in_pass_order(list(places))
    return {pair: tile[places[pair]] for pair, tile in zip(pairs, tiles.stream(pairs), strict=True)}
