"""The stage that solves for the coefficients, with a checkpoint inside the iteration."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from distreg_dask.artifacts.keys import SOLUTIONS
from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Labels
from distreg_dask.core.solver import Solution, System, solve, solve_on_landmarks
from distreg_dask.core.solver.block_cg import BlockCG
from distreg_dask.pipeline.gram.landmarks import LandmarkKernel
from distreg_dask.pipeline.gram.operator import TiledKernel
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_dask.settings import RegressionSettings
from distreg_storage import fingerprint

_CHECKPOINT_SECONDS = 5.0  # Replacing a file waits for the disk, which new tiles keep busy.


@dataclass(frozen=True, eq=False)
class RidgeProblem:
    """A ridge regression of `labels` over an operator's n rows, from (n, width) `start`."""

    labels: Labels
    ridge: float
    tolerance: float
    start: Array | None = None


@dataclass(frozen=True, eq=False)
class RidgeSolution:
    """A problem's solution, converged or not.

    Attributes
    ----------
    coefficients : (n, width), zero for a bag without that label
    intercept : (width,)
    predictions : (n, width), for every row, labelled or not
    residual : the largest relative residual, recomputed from the coefficients
    """

    coefficients: Array
    intercept: Array
    predictions: Array
    residual: float
    iterations: int


@dataclass
class Solver:
    """Solves batches of problems on one operator, and keeps the residual of every pass.

    A `scratch` solver writes no checkpoints.
    """

    operator: TiledKernel
    settings: RegressionSettings
    scratch: bool = False
    history: list[float] = field(default_factory=list)

    def solve(
        self, title: str, problems: Sequence[RidgeProblem], max_iterations: int
    ) -> list[RidgeSolution]:
        """Solve all the problems in the same passes, going on from a checkpoint if there is one."""
        intercepts = [self._intercept(problem.labels) for problem in problems]
        systems, owners = [], []
        for index, (problem, intercept) in enumerate(zip(problems, intercepts, strict=True)):
            for rows, columns in problem.labels.groups():
                cells = np.ix_(rows, columns)
                targets = (problem.labels.matrix[cells] - intercept[columns]).T.copy()
                start = (
                    None
                    if problem.start is None
                    else problem.start[self._support(rows, columns)].T.copy()
                )
                systems.append(System(rows, targets, problem.ridge, problem.tolerance, start))
                owners.append((index, columns))
        solved = [system for system in systems if len(system.rows)]
        solutions = iter(self._iterate(title, solved, max_iterations))

        shape = problems[0].labels.matrix.shape
        answers = [
            RidgeSolution(np.zeros(shape), mean, np.zeros(shape) + mean, 0.0, 0)
            for mean in intercepts
        ]
        for system, (index, columns) in zip(systems, owners, strict=True):
            if len(system.rows):
                answer, solution = answers[index], next(solutions)
                answer.coefficients[self._support(system.rows, columns)] = solution.coefficients.T
                answer.predictions[:, columns] += solution.fitted.T
                answers[index] = replace(
                    answer,
                    residual=float(np.max([answer.residual, solution.residual])),
                    iterations=max(answer.iterations, solution.iterations),
                )
        return answers

    def _support(self, rows: Array, columns: Array) -> tuple[Array, ...]:
        """The cells that hold the coefficients of a fit on `rows`."""
        operator = self.operator
        return np.ix_(operator.landmarks if isinstance(operator, LandmarkKernel) else rows, columns)

    def _intercept(self, labels: Labels) -> Array:
        """Each column's mean, taken about one of its values so that a constant's is exact."""
        intercept = np.zeros(labels.matrix.shape[1])
        for rows, columns in labels.groups() if self.settings.fit_intercept else ():
            if len(rows):
                given = labels.matrix[np.ix_(rows, columns)]
                intercept[columns] = given[0] + (given - given[0]).mean(axis=0)
        return intercept

    def _iterate(self, title: str, systems: list[System], max_iterations: int) -> list[Solution]:
        operator = self.operator
        run, gram, kernel = operator.run, operator.gram, operator.kernel
        recipe = [(system.rows, system.targets, system.ridge) for system in systems]
        matrix = (
            gram.name,
            gram.layout.names,
            kernel.name,
            kernel.length_scale,
            self._support(systems[0].rows, np.arange(1))[0],
        )
        key = f"{SOLUTIONS}/{fingerprint(matrix, recipe)}"
        if run.store.attributes(key) is not None:
            saved = run.store.get(key)
            systems = [replace(system, start=saved[str(i)]) for i, system in enumerate(systems)]
        last_saved = time.monotonic()

        def save(solutions: Sequence[Array]) -> None:
            # The one object that is overwritten: any mixture of versions is still a fair guess.
            nonlocal last_saved
            if not self.scratch:
                run.store.put(key, {str(index): array for index, array in enumerate(solutions)})
            last_saved = time.monotonic()

        def on_pass(methods: Sequence[BlockCG], coefficients: Callable[[], list[Array]]) -> None:
            self.history.append(methods[0].residual)
            report(min(_share_done(method) for method in methods))
            if time.monotonic() - last_saved > _CHECKPOINT_SECONDS:
                save(coefficients())

        given = self.settings.preconditioner_rank
        rank, max_rank = (gram.plan.rank, gram.plan.max_rank) if given is None else (given, given)
        spread = ThreadExecutor(slots=gram.plan.threads).map
        method = (
            partial(solve_on_landmarks, operator)
            if isinstance(operator, LandmarkKernel)
            else partial(solve, operator, rank=rank, max_rank=max_rank, spread=spread)
        )
        with run.monitor.progress(title, 1) as report:
            solutions = method(systems, max_iterations=max_iterations, on_pass=on_pass)
        if any(solution.iterations for solution in solutions):
            save([solution.coefficients for solution in solutions])
        return solutions


def _share_done(method: BlockCG) -> float:
    """The residual falls about geometrically, so its logarithm is a fair measure of time."""
    if not method.system.tolerance < method.residual < 1:
        return float(method.residual < 1)
    return math.log(method.residual) / math.log(method.system.tolerance)
