"""The preconditioner's factor F of a large matrix, made and kept by the workers, block by block.

The driver keeps the *steps* that made it: for each batch of pivots, their embeddings and two small
matrices. A worker that lacks a block's columns of F says so, and is then sent the steps from which
to make them, so a dead worker loses nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.hilbert import Joint
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.simd.products import along_columns, along_rows
from distreg_dask.core.solver.pivoted_cholesky import Whiten, squared_column_norms
from distreg_dask.core.solver.systems import split_like, weighted_columns
from distreg_dask.core.table import slices
from distreg_dask.pipeline.gram.operator import KernelOperator, side_by_side
from distreg_dask.pipeline.gram.parts import GramPart, Sums
from distreg_dask.runtime.cache import WorkerCache

_LACKING = "lacking"
_BLOCKS_AT_ONCE = 4  # Dask holds several copies of what it brings to the driver.
# The work on a block, given a part that holds it, its number, its columns of F as one array for
# each step, what is shared, and its own input.
_FactorWork = Callable[[GramPart, int, list[Array], Any, Any], Sums]


class _Step(NamedTuple):
    """The rows ``whitener @ (K[pivots] − knownᵀ F)``, where `known` is F at the pivots."""

    kernel: Kernel
    pivots: Joint
    known: Array
    whitener: Array


class _StepNeeded(Exception):
    """This process has neither a block's rows from some step, nor that step."""


class BlockedFactor:
    """The solver's `Factor`, of which each slot holds the columns of its own blocks."""

    def __init__(self, operator: KernelOperator) -> None:
        self._operator, self._slots = operator, operator.run.executor.slots
        self._blocks = dict.fromkeys(operator.gram.blocks)
        self._steps: list[_Step] = []
        self.rank = self.revision = 0

    def extend(self, pivots: Array, whiten: Whiten) -> Array:
        operator = self._operator
        found = self._map(_at_rows, None, rows := operator.by_block(pivots))
        embedded = Joint.concatenate([found[block][0] for block in rows])
        known = np.hstack([found[block][1] for block in rows])
        (among,) = operator.run.executor.map(_kernel_among, [(operator.kernel, embedded)], [0])
        if not len(whitener := whiten(among.astype(operator.dtype) - known.T @ known)):
            return np.zeros(operator.size)
        self._steps.append(_Step(operator.kernel, embedded, known, whitener))
        self.rank, self.revision = self.rank + len(whitener), self.revision + 1
        return side_by_side(self._map(_explained, None, self._blocks, new=1), self._blocks)

    def gram(self, mask: Array) -> Array:
        masks = {block: own for block, own in self._cut(mask).items() if own.any()}
        return np.asarray(self._map(_gram, None, masks)["sum"])

    def along_rows(self, vectors: Array) -> Array:
        return np.asarray(self._map(_along_rows, None, self._cut(vectors))["sum"])

    def along_columns(self, vectors: Array) -> Array:
        return side_by_side(self._map(_along_columns, vectors, self._blocks), self._blocks)

    def transposed(self) -> Array:
        operator = self._operator
        whole = np.empty((operator.size, self.rank), operator.dtype)
        for turn in slices(len(self._blocks), _BLOCKS_AT_ONCE):
            blocks = dict.fromkeys(range(turn.start, turn.stop))
            found = self._map(_transposed, None, blocks)
            for block in blocks:
                whole[operator.gram.layout.rows(block)] = found[block]
        return whole

    def _cut(self, array: Array) -> dict[int, Array]:
        return {block: array[..., self._operator.gram.layout.rows(block)] for block in self._blocks}

    def _map(self, work: _FactorWork, shared: Any, inputs: Mapping[int, Any], new: int = 0) -> Sums:
        """Do the work on some blocks, sending only the `new` last steps unless more are needed."""
        operator, task = self._operator, partial(_run_on_columns, work)
        executor = operator.run.executor
        if executor.slots != self._slots:  # The blocks go to other slots now.
            executor.run_in_each_process(_cache(operator.gram).unpin_all)
            self._slots = executor.slots
        held = len(self._steps) - new
        sums = operator.map_blocks(task, ([None] * held + [*self._steps[held:]], shared), inputs)
        if _LACKING in sums:
            self.revision += 1  # Another processor may round otherwise.
            sums = operator.map_blocks(task, (self._steps, shared), inputs)
        return sums


def _cache(part: GramPart) -> WorkerCache:
    return WorkerCache(part.run_id, "factor", part.plan.room, part.plan.room)


def _run_on_columns(
    work: _FactorWork,
    part: GramPart,
    block: int,
    shared: tuple[Sequence[_Step | None], Any],
    own: Any,
) -> Sums:
    strips: list[Array] = []
    try:
        for index, step in enumerate(shared[0]):
            strips.append(
                _cache(part).pin((block, index), partial(_make, part, block, strips, step))
            )
    except _StepNeeded:
        return {_LACKING: 1}
    return work(part, block, strips, shared[1], own)


def _make(part: GramPart, block: int, strips: list[Array], step: _Step | None) -> Array:
    if step is None:
        raise _StepNeeded
    remainder = step.kernel.between(step.pivots, part.embedded(block), part.dtype)
    for known, strip in zip(split_like(step.known, strips), strips, strict=False):
        remainder -= known.T @ strip
    return np.asarray(step.whitener @ remainder)


def _kernel_among(task: tuple[Kernel, Joint]) -> Array:
    kernel, pivots = task
    return kernel.between(pivots, pivots, np.float64)


def _at_rows(part: GramPart, block: int, strips: list[Array], _: None, rows: Array) -> Sums:
    known = np.vstack([np.empty((0, len(rows)), part.dtype), *(s[:, rows] for s in strips)])
    return {block: (part.embedded(block)[rows], known)}


def _explained(part: GramPart, block: int, strips: list[Array], *_: None) -> Sums:
    return {block: squared_column_norms(strips[-1])}


def _transposed(part: GramPart, block: int, strips: list[Array], *_: None) -> Sums:
    return {block: np.vstack(strips).T.copy()}


def _gram(part: GramPart, block: int, strips: list[Array], _: None, mask: Array) -> Sums:
    columns = np.vstack([weighted_columns(strip, mask) for strip in strips])
    return {"sum": columns @ columns.T}


def _along_rows(part: GramPart, block: int, strips: list[Array], _: None, vectors: Array) -> Sums:
    vectors = np.ascontiguousarray(vectors)
    return {"sum": np.hstack([along_rows(strip, vectors) for strip in strips])}


def _along_columns(
    part: GramPart, block: int, strips: list[Array], vectors: Array, _: None
) -> Sums:
    by_step = [each.T.copy() for each in split_like(vectors.T, strips)]
    return {block: np.sum([*map(along_columns, strips, by_step)], axis=0)}
