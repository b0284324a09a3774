"""The kernel between a few landmarks and all the bags, which is the first rows of tiles alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import islice

import numpy as np
from scipy.linalg import blas

from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.simd.products import along_columns, along_rows
from distreg_dask.core.solver import Solution, System, solve_on_landmarks
from distreg_dask.core.solver.block_cg import PassCallback
from distreg_dask.pipeline.gram.kernel_tiles import KernelTiles
from distreg_dask.pipeline.gram.operator import KernelOperator
from distreg_dask.pipeline.gram.tiles import BlockedGram
from distreg_dask.pipeline.run import Run

# Bags per landmark in the preconditioner's sample. More cost a larger product, and save passes.
_SAMPLED_PER_LANDMARK = 4
_SYRK_COLUMNS = 512  # Sampled columns are multiplied this many at a time, for BLAS to be efficient.

_TwoArrays = tuple[Array, Array]


class LandmarkOperator(KernelOperator):
    """The solver's `NystromOperator`, whose landmarks are the `live` rows of the landmark blocks.

    The kernel of those blocks with themselves is small, and is held by the driver.
    """

    approximate = True
    default_tolerance = 5e-4  # Here the residual is about the error of the fitted values.

    def __init__(self, run: Run, gram: BlockedGram, kernel: Kernel, live: Array) -> None:
        super().__init__(run, gram, kernel, support_blocks=gram.layout.landmark_blocks)
        self._landmark_rows = gram.layout.landmark_rows
        self.landmarks = np.flatnonzero(live[: self._landmark_rows])

    def support(self, rows: Array) -> Array:
        return self.landmarks

    def solve(
        self,
        systems: Sequence[System],
        max_iterations: int,
        preconditioner_rank: int | None,
        on_pass: PassCallback,
    ) -> list[Solution]:
        return solve_on_landmarks(self, systems, max_iterations=max_iterations, on_pass=on_pass)

    def blas_threads(self) -> AbstractContextManager[object]:
        return nullcontext()  # The landmarks' own matrices are large enough for threads to pay.

    def landmark_kernel(self) -> Array:
        """Return the kernel among the landmarks, with jitter that outweighs the tiles' rounding."""
        matrix = self._landmark_tiles[:, self.landmarks]
        jitter = 10 * np.finfo(self.gram.dtype).eps ** 0.85 * matrix.diagonal().max()
        matrix[np.diag_indices_from(matrix)] += jitter
        return matrix

    def project(self, vectors: Array, rows: Array) -> _TwoArrays:
        """Return ``vectors @ Zᵀ``, and ZZᵀ over `rows` as estimated from a sample of them."""
        first = self._landmark_rows
        others, own = rows[rows >= first], self._landmark_tiles[:, rows[rows < first]]
        sampled = others[:: max(1, len(others) // (_SAMPLED_PER_LANDMARK * len(self.landmarks)))]
        projected, normal_matrix = vectors[:, :first] @ self._landmark_tiles.T, own @ own.T
        live, weight = np.ix_(self.landmarks, self.landmarks), len(others) / max(1, len(sampled))
        for part, upper in self._map_columns(_project, (vectors, sampled)):
            projected += part[:, self.landmarks]
            normal_matrix += (upper + np.triu(upper, 1).T)[live] * weight
        return projected, normal_matrix

    def normal_matvec(self, coefficients: Array, masks: Array) -> _TwoArrays:
        """Return the values ``coefficients @ Z``, and ``(values * masks) @ Zᵀ``, in one pass."""
        scattered = np.zeros((len(coefficients), self._landmark_rows))
        scattered[:, self.landmarks] = coefficients
        values = [coefficients @ self._landmark_tiles]
        product = (values[0] * masks[:, : self._landmark_rows]) @ self._landmark_tiles.T
        for fitted, part in self._map_columns(_normal_matvec, (scattered, masks)):
            values.append(fitted)
            product += part[:, self.landmarks]
        return np.concatenate(values, axis=1), product

    @cached_property
    def _landmark_tiles(self) -> Array:
        """The kernel between the landmarks and all the rows of the landmark blocks."""
        return self.columns(self.landmarks).astype(np.float64)

    def _map_columns(
        self,
        function: Callable[[KernelTiles, _TwoArrays, Sequence[int]], _TwoArrays],
        shared: _TwoArrays,
    ) -> Iterator[_TwoArrays]:
        layout = self.gram.layout
        columns = range(layout.landmark_blocks, len(layout.blocks))
        return self.map_tiles(function, shared, columns, layout.areas(layout.tile_groups()))


def _tile_columns(tiles: KernelTiles, columns: Sequence[int]) -> Iterator[tuple[int, list[Array]]]:
    """Yield each block with its tiles against all the landmark blocks."""
    height = tiles.gram.layout.landmark_blocks
    stream = tiles.stream([(row, column) for column in columns for row in range(height)])
    return ((column, list(islice(stream, height))) for column in columns)


def _project(tiles: KernelTiles, shared: _TwoArrays, columns: Sequence[int]) -> _TwoArrays:
    """Return ``vectors @ Zᵀ`` over some blocks, and ZZᵀ's upper triangle over their sample."""
    (vectors, sampled), layout = shared, tiles.gram.layout
    size = layout.landmark_rows
    projected, upper = np.zeros((len(vectors), size)), np.zeros((size, size), order="F")
    waiting: list[Array] = []
    columns = tiles.in_pass_order(columns)
    for column, stack in _tile_columns(tiles, columns):
        rows = layout.rows(column)
        picked = sampled[(rows.start <= sampled) & (sampled < rows.stop)] - rows.start
        projected += np.hstack([along_rows(tile, vectors[:, rows].copy()) for tile in stack])
        waiting.append(np.vstack([tile[:, picked] for tile in stack]))
        count = sum(batch.shape[1] for batch in waiting)
        if count >= _SYRK_COLUMNS or (count and column == columns[-1]):
            batch = np.hstack(waiting, dtype=float).T
            upper = blas.dsyrk(1.0, batch, 1.0, upper, trans=1, overwrite_c=1)
            waiting.clear()
    return projected, upper


def _normal_matvec(tiles: KernelTiles, shared: _TwoArrays, columns: Sequence[int]) -> _TwoArrays:
    (coefficients, masks), layout = shared, tiles.gram.layout
    by_block = [coefficients[:, layout.rows(row)].copy() for row in range(layout.landmark_blocks)]
    values, product = [], np.zeros_like(coefficients)
    for column, stack in _tile_columns(tiles, tiles.in_pass_order(columns)):
        values.append(np.sum([*map(along_columns, stack, by_block)], axis=0))
        masked = values[-1] * masks[:, layout.rows(column)]
        product += np.hstack([along_rows(tile, masked) for tile in stack])
    return np.concatenate(tiles.in_pass_order(values), axis=1), product
