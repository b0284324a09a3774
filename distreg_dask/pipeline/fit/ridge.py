"""Refining, on all the bags, a ridge that the search chose on a sample of them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from distreg_dask.artifacts.choices import Tuning
from distreg_dask.core.arrays import Array
from distreg_dask.core.search.refinement import best_ridge, candidate_ridges, in_doubt
from distreg_dask.core.solver import StopReason
from distreg_dask.pipeline.fit.holdout import Holdout
from distreg_dask.pipeline.fit.precision import Float64Needed, PrecisionCheck
from distreg_dask.pipeline.fit.solve import Solver
from distreg_dask.pipeline.fit.training_set import TrainingSet

# All the ridges share the first passes. Only those that might yet be the best go on to each
# further round.
_FIRST_PASSES, _FURTHER_PASSES = 12, (12, 38)
_TITLE = "Refining the ridge"


def refine_ridge(
    training: TrainingSet, holdout: Holdout, solver: Solver, check: PrecisionCheck, tuning: Tuning
) -> tuple[Tuning, Array | None]:
    """Try a few ridges on the held-out bags, all in the same passes.

    Returns the tuning with the best of them, and its coefficients if they were solved for. Raises
    `Float64Needed` if that ridge is too small for the tiles' precision.
    """
    ridges = candidate_ridges(tuning.ridge, len(training.rows))
    scales = np.where(training.labels.classify, 1.0, training.label_scales)
    actual = training.labels[holdout.rows]
    scales = scales / np.sqrt(actual.design.relative_weights(len(holdout.rows)))[:, None]

    def losses(predictions: Sequence[Array]) -> Array:
        return np.array([np.nansum(((each - actual.matrix) / scales) ** 2) for each in predictions])

    solutions, too_coarse = [], np.zeros(len(ridges), bool)
    if problems := holdout.problems(ridges):
        solutions = solver.solve(_TITLE, problems, _FIRST_PASSES)
        # A relative residual of 1 is that of predicting the intercept alone.
        unit = losses([solutions[0].intercept]).item()
        for passes in _FURTHER_PASSES:
            unsolved = [
                unit * each.residual**2 if each.stop_reason is StopReason.MAX_ITERATIONS else 0.0
                for each in solutions
            ]
            so_far = losses(holdout.predictions(ridges, solutions))
            if not (doubtful := in_doubt(ridges, so_far, np.array(unsolved))):
                break
            resumed = [replace(problems[i], start=solutions[i].coefficients) for i in doubtful]
            for i, found in zip(doubtful, solver.solve(_TITLE, resumed, passes), strict=True):
                solutions[i] = found
        if check.may_upgrade:
            too_coarse = check.too_coarse(solutions)

    best = best_ridge(ridges, losses(holdout.predictions(ridges, solutions)), too_coarse)
    refined = replace(tuning, ridge=ridges[best], settled=True)
    if too_coarse[best]:
        raise Float64Needed(refined)
    return refined, solutions[best].coefficients if solutions else None
