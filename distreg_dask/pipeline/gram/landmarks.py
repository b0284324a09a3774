"""The kernel between a few landmarks and all the bags, which is the first rows of tiles alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import islice

import numpy as np
from scipy.linalg import blas

from distreg_dask.artifacts.layouts import Pair
from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.simd.products import along_columns, along_rows
from distreg_dask.core.solver import Solution, System, solve_on_landmarks
from distreg_dask.core.solver.block_cg import PassCallback
from distreg_dask.core.solver.systems import split_like, weighted_columns
from distreg_dask.pipeline.gram.kernel_tiles import KernelTiles
from distreg_dask.pipeline.gram.operator import KernelOperator, for_each_block
from distreg_dask.pipeline.gram.parts import Sums
from distreg_dask.pipeline.gram.tiles import BlockedGram
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.executor import one_blas_thread

# Bags per landmark in the preconditioner's sample. More cost a larger product, and save passes.
_SAMPLED_PER_LANDMARK = 4
_SYRK_COLUMNS = 512  # Sampled columns are multiplied this many at a time, for BLAS to be efficient.
# With AVX-512, OpenBLAS 0.3.31 crashes in a threaded symmetric product of 20,000 rows, which a
# Cholesky factorisation takes too. On one thread it does not.
_MOST_THREADED_LANDMARKS = 8192
_ROUND_BYTES = 16 << 20  # The labels go to the workers about this much at a time.

_TwoArrays = tuple[Array, Array]


class LandmarkOperator(KernelOperator):
    """The solver's `NystromOperator`, whose landmarks are the `live` rows of the landmark blocks.

    The kernel of those blocks with themselves is small, and is held by the driver.
    """

    approximate = True
    default_tolerance = 5e-4  # Here the residual is about the error of the fitted values.

    def __init__(self, run: Run, gram: BlockedGram, kernel: Kernel, live: Array) -> None:
        super().__init__(run, gram, kernel, support_blocks=gram.layout.landmark_blocks)
        self.landmarks = np.flatnonzero(live[: self.support_size])

    def support(self, rows: Array) -> Array:
        return self.landmarks

    def solve(
        self,
        systems: Sequence[System],
        watched: Array,
        max_iterations: int,
        preconditioner_rank: int | None,
        on_pass: PassCallback,
    ) -> list[Solution]:
        return solve_on_landmarks(
            self, systems, watched, max_iterations=max_iterations, on_pass=on_pass
        )

    def blas_threads(self) -> AbstractContextManager[object]:
        return _blas_threads(self.support_size)

    def landmark_kernel(self) -> Array:
        """Return the kernel among the landmarks, with jitter that outweighs the tiles' rounding."""
        matrix = self._landmark_tiles[:, self.landmarks]
        jitter = 10 * np.finfo(self.gram.dtype).eps ** 0.85 * matrix.diagonal().max()
        matrix[np.diag_indices_from(matrix)] += jitter
        return matrix

    def project(self, vectors: Array, mask: Array) -> _TwoArrays:
        """Return ``vectors @ Zᵀ``, and ZZᵀ over a mask's bags as estimated from a sample."""
        first, rows, live = self.support_size, self.gram.layout.rows, self.landmarks
        others, own = (
            first + np.flatnonzero(mask[first:]),
            weighted_columns(self._landmark_tiles, mask[:first]),
        )
        sampled = others[:: max(1, len(others) // (_SAMPLED_PER_LANDMARK * len(live)))]
        weight = mask[first:].sum() / mask[sampled].sum() if len(sampled) else 0
        picked = np.zeros_like(mask)
        picked[sampled] = mask[sampled]
        del others, sampled
        projected, normal_matrix = vectors[:, :first] @ self._landmark_tiles.T, own @ own.T
        if sums := self.map_tiles(
            _project,
            first,
            for_each_block(lambda block: (vectors[:, rows(block)], picked[rows(block)])),
            rounds=1 + vectors.nbytes // _ROUND_BYTES,
        ):
            upper = sums.pop("upper")[np.ix_(live, live)]
            upper += np.triu(upper, 1).T
            projected += sums["projected"][:, live]
            normal_matrix += upper * weight
        return projected, normal_matrix

    def normal_matvec(
        self, coefficients: Array, masks: Array, mask_of: Array, watched: Array
    ) -> _TwoArrays:
        """Return ``coefficients @ Z`` at the `watched` rows, and its masked product with Zᵀ.

        This is one pass, for which the driver sends a bit, or else a weight, for each bag and mask.
        """
        first, rows = self.support_size, self.gram.layout.rows
        scattered = np.zeros((len(coefficients), first))
        scattered[:, self.landmarks] = coefficients
        values = coefficients @ self._landmark_tiles
        product = (values * masks[mask_of, :first]) @ self._landmark_tiles.T
        wanted = self.by_block(watched[watched >= first])
        if sums := self.map_tiles(
            _normal_matvec,
            (scattered, mask_of),
            for_each_block(lambda block: (_packed(masks[:, rows(block)]), wanted.get(block))),
        ):
            product += sums["product"][:, self.landmarks]
        return np.hstack([values[:, watched[watched < first]], *(sums[b] for b in wanted)]), product

    @cached_property
    def _landmark_tiles(self) -> Array:
        """The kernel between the landmarks and all the rows of the landmark blocks."""
        return self.columns(self.landmarks).astype(np.float64)


def _blas_threads(landmarks: int) -> AbstractContextManager[object]:
    """Leave BLAS its threads, which pay on the landmarks' matrices, unless they could crash it."""
    return one_blas_thread() if landmarks > _MOST_THREADED_LANDMARKS else nullcontext()


def _packed(masks: Array) -> Array:
    return np.packbits(masks, axis=1) if masks.dtype == bool else masks


def _unpacked(masks: Array, count: int) -> Array:
    return np.unpackbits(masks, axis=1, count=count) if masks.dtype == np.uint8 else masks


def _tile_columns(tiles: KernelTiles, pairs: Sequence[Pair]) -> Iterator[tuple[int, list[Array]]]:
    """Yield each block with its tiles against all the landmark blocks."""
    height = 1 + max(row for row, _ in pairs)
    columns = tiles.in_pass_order([column for _, column in pairs[::height]])
    stream = tiles.stream([(row, column) for column in columns for row in range(height)])
    return ((column, list(islice(stream, height))) for column in columns)


def _project(
    tiles: KernelTiles, pairs: Sequence[Pair], size: int, inputs: Mapping[int, _TwoArrays]
) -> Sums:
    """Return ``vectors @ Zᵀ`` over some blocks, and ZZᵀ's upper triangle over their sample."""
    sums: Sums = {"projected": 0.0, "upper": np.zeros((size, size), order="F")}
    waiting: list[Array] = []

    def multiply_waiting() -> None:
        if waiting:
            batch = np.hstack(waiting).T
            with _blas_threads(size):
                sums["upper"] = blas.dsyrk(1.0, batch, 1.0, sums["upper"], trans=1, overwrite_c=1)
            waiting.clear()

    for column, stack in _tile_columns(tiles, pairs):
        vectors, picked = np.ascontiguousarray(inputs[column][0]), inputs[column][1]
        sums["projected"] += np.hstack([along_rows(tile, vectors) for tile in stack])
        if picked.any():
            waiting.append(np.vstack([weighted_columns(tile, picked) for tile in stack]))
        if sum(batch.shape[1] for batch in waiting) >= _SYRK_COLUMNS:
            multiply_waiting()
    multiply_waiting()
    return sums


def _normal_matvec(
    tiles: KernelTiles,
    pairs: Sequence[Pair],
    shared: _TwoArrays,
    inputs: Mapping[int, tuple[Array, Array | None]],
) -> Sums:
    (coefficients, mask_of), by_block = shared, list[Array]()
    sums: Sums = {"product": np.zeros_like(coefficients)}
    for column, stack in _tile_columns(tiles, pairs):
        by_block = by_block or [each.T.copy() for each in split_like(coefficients.T, stack)]
        values = np.sum([*map(along_columns, stack, by_block)], axis=0)
        masks, watched = inputs[column]
        masked = values * _unpacked(masks, values.shape[1])[mask_of]
        sums["product"] += np.hstack([along_rows(tile, masked) for tile in stack])
        if watched is not None:
            sums[column] = values[:, watched]
    return sums
