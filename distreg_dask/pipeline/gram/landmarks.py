"""The kernel between a few landmarks and all the bags: the first rows of tiles, and no others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from scipy.linalg import blas

from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.simd.products import along_columns, along_rows
from distreg_dask.pipeline.gram.operator import KernelTiles, TiledKernel
from distreg_dask.pipeline.gram.tiles import BlockedGram
from distreg_dask.pipeline.run import Run

# Bags per landmark in the preconditioner's sample. More cost a larger product, and save passes.
_SAMPLED_PER_LANDMARK = 4


class LandmarkKernel(TiledKernel):
    """A `NystromOperator` whose landmarks are the live bags of the layout's leading blocks.

    The leading blocks' kernel with themselves is small, and is held by this process.
    """

    def __init__(self, run: Run, gram: BlockedGram, kernel: Kernel, alive: Array) -> None:
        super().__init__(run, gram, kernel)
        self._head = int(gram.layout.offsets[gram.layout.leading])
        self.landmarks = np.flatnonzero(alive[: self._head])
        self.support_blocks = gram.layout.leading

    @cached_property
    def _corner(self) -> Array:
        return self.columns(self.landmarks).astype(np.float64)

    def among_landmarks(self) -> Array:
        matrix = self._corner[:, self.landmarks]
        jitter = 10 * np.finfo(self.gram.dtype).eps ** 0.85 * matrix.diagonal().max()
        matrix[np.diag_indices_from(matrix)] += jitter
        return matrix

    def project(self, vectors: Array, rows: Array) -> tuple[Array, Array]:
        head, others = self._head, rows[rows >= self._head]
        sampled = others[:: max(1, len(others) // (_SAMPLED_PER_LANDMARK * len(self.landmarks)))]
        own = self._corner[:, rows[rows < head]]
        projected, curvature = vectors[:, :head] @ self._corner.T, own @ own.T
        kept = np.ix_(self.landmarks, self.landmarks)
        for part, outer in self._by_column(_project, (vectors, sampled)):
            projected += part[:, self.landmarks]
            curvature += (outer + np.triu(outer, 1).T)[kept] * (len(others) / max(1, len(sampled)))
        return projected, curvature

    def normal_matvec(self, coefficients: Array, masks: Array) -> tuple[Array, Array]:
        spread = np.zeros((len(coefficients), self._head))
        spread[:, self.landmarks] = coefficients
        values = [coefficients @ self._corner]
        back = (values[0] * masks[:, : self._head]) @ self._corner.T
        for fitted, part in self._by_column(_normal_matvec, (spread, masks)):
            values.append(fitted)
            back += part[:, self.landmarks]
        return np.concatenate(values, axis=1), back

    def _by_column(
        self, function: Any, shared: tuple[Array, Array]
    ) -> Iterator[tuple[Array, Array]]:
        layout = self.gram.layout
        columns = range(layout.leading, len(layout.blocks))
        return self.each_pass(function, shared, columns, layout.areas(layout.groups()))


def _strips(tiles: KernelTiles, columns: Sequence[int]) -> Iterator[tuple[int, list[Array]]]:
    """Each block with its tiles against all the landmarks."""
    leading = tiles.gram.layout.leading
    stream = tiles.each([(row, column) for column in columns for row in range(leading)])
    return ((column, list(islice(stream, leading))) for column in columns)


def _project(
    tiles: KernelTiles, shared: tuple[Array, Array], columns: Sequence[int]
) -> tuple[Array, Array]:
    """``vectors @ Zᵀ`` over some blocks, and the upper triangle of ZZᵀ over their sampled bags."""
    (vectors, sampled), layout = shared, tiles.gram.layout
    head = int(layout.offsets[layout.leading])
    projected, outer = np.zeros((len(vectors), head)), np.zeros((head, head), order="F")
    waiting: list[Array] = []
    columns = tiles.ordered(columns)
    for column, strip in _strips(tiles, columns):
        rows = layout.rows(column)
        picked = sampled[(rows.start <= sampled) & (sampled < rows.stop)] - rows.start
        projected += np.hstack([along_rows(tile, vectors[:, rows].copy()) for tile in strip])
        waiting.append(np.vstack([tile[:, picked] for tile in strip]))
        count = sum(batch.shape[1] for batch in waiting)
        if count >= 512 or (count and column == columns[-1]):
            outer = blas.dsyrk(
                1.0, np.hstack(waiting, dtype=float).T, 1.0, outer, trans=1, overwrite_c=1
            )
            waiting.clear()
    return projected, outer


def _normal_matvec(
    tiles: KernelTiles, shared: tuple[Array, Array], columns: Sequence[int]
) -> tuple[Array, Array]:
    (coefficients, masks), layout = shared, tiles.gram.layout
    shares = [coefficients[:, layout.rows(row)].copy() for row in range(layout.leading)]
    values, back = [], np.zeros_like(coefficients)
    for column, strip in _strips(tiles, tiles.ordered(columns)):
        values.append(np.sum([*map(along_columns, strip, shares)], axis=0))
        masked = values[-1] * masks[:, layout.rows(column)]
        back += np.hstack([along_rows(tile, masked) for tile in strip])
    return np.concatenate(tiles.ordered(values), axis=1), back
