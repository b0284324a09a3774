"""The stage that solves patches on the workers, with a checkpoint for each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from distreg_dask.artifacts import keys
from distreg_dask.artifacts.embeddings import Block
from distreg_dask.core.arrays import Array, batches
from distreg_dask.core.encoder import Geometry
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.labels import Labels
from distreg_dask.core.local import PatchSolution, solve_patch
from distreg_dask.core.local.solve import LARGEST_SOLVE
from distreg_dask.core.search.local_check import Hyperparameters
from distreg_dask.pipeline.fit.local.cover import Cover, EmbeddedBags
from distreg_dask.runtime.budget import spare_memory
from distreg_storage import Store

_TASKS_PER_SLOT = 4
_WEIGHED_BAGS = 16  # The size of the embeddings is estimated from this many.
MOST_TASK_BYTES = 2_000_000_000


def solve_bytes(n_bags: int) -> int:
    """Return the memory for the matrices of a patch: its kernel, the factor and the inverse."""
    return 3 * 8 * min(n_bags, LARGEST_SOLVE) ** 2


@dataclass(frozen=True, eq=False)
class _PatchTask:
    """A patch to solve: the places of its bags in their block, their labels, and its checkpoint."""

    places: Array
    labels: Labels
    key: str | None


@dataclass(frozen=True, eq=False)
class PatchSolver:
    """Solves the patches of a `cover`. A `scratch` solver writes no checkpoints."""

    bags: EmbeddedBags
    cover: Cover
    hyperparameters: Hyperparameters
    fit_intercept: bool
    scratch: bool

    @property
    def kernel(self) -> Kernel:
        """The outer kernel."""
        return Kernel(self.hyperparameters.kernel, self.hyperparameters.length_scale)

    @property
    def shifts(self) -> Array:
        """Each target's nλ. If that grew with the study, every new bag would change every patch."""
        return self.hyperparameters.ridge * self.cover.totals

    @cached_property
    def checkpoints(self) -> list[str]:
        """The key of each patch's solution."""
        bags, problem = self.bags, (self.kernel, self.shifts, self.fit_intercept)
        return [
            keys.patch_key(bags.space.name, bags.bag_keys[rows], bags.labels[rows], *problem)
            for rows in self.cover.members
        ]

    def solve(self, patches: Sequence[int]) -> Iterator[tuple[int, PatchSolution]]:
        """Yield the solution of each of some increasing patches, stored ones first."""
        run, missing = self.bags.run, []
        stored = run.store.prefetching([self.checkpoints[patch] for patch in patches])
        for patch, key in zip(patches, stored, strict=True):
            if run.store.attributes(key) is not None:
                yield patch, PatchSolution(**run.store.get(key))
            elif len(self.cover.members[patch]):
                missing.append(patch)
        tasks = self._batches(missing) if missing else []
        problem = (self.kernel, self.shifts, self.fit_intercept)
        work = partial(_solve_batch, run.store, self.bags.space.geometry, *problem)
        results = run.map("Solving patches", work, map(self._task, tasks), map(len, tasks))
        for batch, solutions in zip(tasks, results, strict=True):
            run.computed["patches"] += len(batch)
            yield from zip(batch, solutions, strict=True)

    def _batches(self, patches: list[int]) -> list[list[int]]:
        """Gather neighbouring patches into tasks that are as large as the memory allows.

        A patch has bags in nearly every stored piece, so each task reads most of the embeddings.
        """
        executor, sizes = self.bags.run.executor, [len(self.cover.members[p]) for p in patches]
        few = self.bags.block(np.sort(self.bags.shuffled[:_WEIGHED_BAGS]))
        per_bag = sum(view.nbytes for view in few.read(self.bags.run.store).values()) / len(few)
        # A patch is held as stored, then centred in float64, then joined.
        spare = spare_memory(executor, solve_bytes(max(sizes)) + int(5 * per_bag * max(sizes)))
        room = min(MOST_TASK_BYTES, 0.5 * spare * executor.processes / executor.slots)
        # A task's bags are held as they were read, and once joined.
        limit = min(room / (2 * per_bag), sum(sizes) / (_TASKS_PER_SLOT * executor.slots) + 1)
        return [patches[cut] for cut in batches(np.array(sizes), limit)]

    def _task(self, patches: list[int]) -> tuple[Block, list[_PatchTask]]:
        members = [self.cover.members[patch] for patch in patches]
        union, labels = np.unique(np.concatenate(members)), self.bags.labels
        return self.bags.block(union), [
            _PatchTask(
                np.searchsorted(union, rows),
                labels[rows],
                None if self.scratch else self.checkpoints[patch],
            )
            for patch, rows in zip(patches, members, strict=True)
        ]


def _solve_batch(
    store: Store,
    geometry: Geometry,
    kernel: Kernel,
    shifts: Array,
    fit_intercept: bool,
    task: tuple[Block, list[_PatchTask]],
) -> list[PatchSolution]:
    block, patches = task
    views, solutions = block.read(store), []
    for patch in patches:
        bags = geometry.join({name: view[patch.places] for name, view in views.items()})
        solutions.append(
            solve_patch(
                bags, patch.labels.matrix, kernel, shifts, fit_intercept, patch.labels.design
            )
        )
        if patch.key:
            store.put(patch.key, vars(solutions[-1]))
    return solutions
