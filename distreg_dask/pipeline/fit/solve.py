"""The stage that solves for the coefficients, with a checkpoint inside the iteration."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from distreg_dask.artifacts import keys
from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Labels
from distreg_dask.core.solver import Solution, StopReason, System
from distreg_dask.core.solver.block_cg import BlockCG
from distreg_dask.errors import ConvergenceError, counted
from distreg_dask.pipeline.gram.operator import KernelOperator
from distreg_dask.settings import RegressionSettings

_CHECKPOINT_SECONDS = 5.0  # Replacing a file waits for the disk, which new tiles keep busy.
_REMEDIES = {
    StopReason.MAX_ITERATIONS: (
        "Raise --ridge, or raise regression.max_iterations and run again to go on."
    ),
    StopReason.STAGNATED: (
        "Rounding stops it from going further: raise --ridge, or regression.tolerance."
    ),
    StopReason.BREAKDOWN: (
        "Rounding makes the matrix look singular: raise --ridge, or regression.tolerance."
    ),
}


@dataclass(frozen=True, eq=False)
class RidgeProblem:
    """A ridge regression of `labels` over an operator's n rows, from `start` coefficients."""

    labels: Labels
    ridge: float
    tolerance: float
    start: Array | None = None


@dataclass(frozen=True, eq=False)
class RidgeSolution:
    """A problem's solution, converged or not.

    Attributes
    ----------
    coefficients : (operator.support_size, width), zero for a bag outside the support
    intercept : (width,)
    watched, predictions : some increasing rows, labelled or not, and a row of predictions for each
    residual : the largest relative residual, recomputed from the coefficients
    stop_reason : why the iteration on the target with that residual ended
    """

    coefficients: Array
    intercept: Array
    watched: Array
    predictions: Array
    residual: float = 0.0
    iterations: int = 0
    stop_reason: StopReason = StopReason.CONVERGED

    def predictions_at(self, rows: Array) -> Array:
        """Return the predictions for some of the watched rows."""
        return np.asarray(self.predictions[np.searchsorted(self.watched, rows)])

    def convergence_error(self, ridge: float, tolerance: float) -> ConvergenceError:
        """Return the error for a solution that is short of `tolerance`, with its remedy."""
        return ConvergenceError(
            f"The solver did not converge: after {counted(self.iterations, 'iteration')} at "
            f"ridge {ridge:.3g} the residual is {self.residual:.2g}, above {tolerance:.2g}. "
            f"{_REMEDIES[self.stop_reason]}"
        )


@dataclass
class Solver:
    """Solves batches of problems on one operator, and keeps the residual of every pass.

    Solutions have predictions at the increasing rows `watched` only, since a large study has no
    room for all. A `scratch` solver writes no checkpoints.
    """

    operator: KernelOperator
    settings: RegressionSettings
    watched: Array
    scratch: bool = False
    history: list[float] = field(default_factory=list)

    def solve(
        self, title: str, problems: Sequence[RidgeProblem], max_iterations: int
    ) -> list[RidgeSolution]:
        """Solve all the problems in the same passes, going on from a checkpoint if there is one."""
        operator, watched = self.operator, self.watched
        centre = cache(self._centre)  # Problems that share their labels share their targets.
        results, systems, owners = [], [], []
        for index, problem in enumerate(problems):
            intercept, patterns = centre(problem.labels)
            zeros = np.zeros((operator.support_size, len(intercept)))
            results.append(
                RidgeSolution(zeros, intercept, watched, np.tile(intercept, (len(watched), 1)))
            )
            weights = problem.labels.design.weights
            for rows, columns, targets in patterns:
                support = np.ix_(operator.support(rows), columns)
                start = None if problem.start is None else problem.start[support].T.copy()
                aim = problem.ridge, problem.tolerance
                systems.append(System(rows, targets, *aim, start, weights))
                owners.append((index, columns, support))

        solutions = self._iterate(title, systems, max_iterations)
        for (index, columns, support), solution in zip(owners, solutions, strict=True):
            result = results[index]
            result.coefficients[support] = solution.coefficients.T
            result.predictions[:, columns] += solution.fitted.T
            result = replace(result, iterations=max(result.iterations, solution.iterations))
            if solution.residual > result.residual or np.isnan(solution.residual):
                result = replace(
                    result, residual=solution.residual, stop_reason=solution.stop_reason
                )
            results[index] = result
        return results

    def _centre(self, labels: Labels) -> tuple[Array, list[tuple[Array, Array, Array]]]:
        """Return the intercept, and the rows, columns and centred targets of each system.

        Columns that label the same bags share a system, as its right-hand sides.
        """
        intercept, patterns = self.settings.fit_intercept * labels.means(), []
        for rows, columns in labels.patterns():
            if len(rows):
                given = labels.matrix[np.ix_(rows, columns)]
                given -= intercept[columns]
                patterns.append((rows, columns, np.ascontiguousarray(given.T)))
        return intercept, patterns

    def _iterate(self, title: str, systems: list[System], max_iterations: int) -> list[Solution]:
        operator = self.operator
        run, gram = operator.run, operator.gram
        key = keys.solution_key(
            gram.name,
            gram.layout.names,
            operator.kernel,
            operator.support(systems[0].rows)[:, None],
            [(system.rows, system.targets, system.ridge) for system in systems]
            + [weights for weights in [systems[0].weights] if weights is not None],
        )
        if run.store.attributes(key) is not None:
            saved = run.store.get(key)
            systems = [replace(system, start=saved[str(i)]) for i, system in enumerate(systems)]
        last_saved = time.monotonic()

        def save(coefficients: Sequence[Array]) -> None:
            # This is the one object that is overwritten. Any mix of versions is a valid start.
            nonlocal last_saved
            if not self.scratch:
                run.store.put(key, {str(index): array for index, array in enumerate(coefficients)})
            last_saved = time.monotonic()

        def on_pass(methods: Sequence[BlockCG], coefficients: Callable[[], list[Array]]) -> None:
            self.history.append(methods[0].residual)
            report(min(_share_done(method) for method in methods))
            if time.monotonic() - last_saved > _CHECKPOINT_SECONDS:
                save(coefficients())

        with run.monitor.progress(title, 1) as report:
            rank = self.settings.preconditioner_rank
            solutions = operator.solve(systems, self.watched, max_iterations, rank, on_pass)
        if any(solution.iterations for solution in solutions):
            save([solution.coefficients for solution in solutions])
        return solutions


def _share_done(method: BlockCG) -> float:
    """Estimate progress from the residual's logarithm, since the residual falls geometrically."""
    if not method.system.tolerance < method.residual < 1:
        return float(method.residual < 1)
    return math.log(method.residual) / math.log(method.system.tolerance)
