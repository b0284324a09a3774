"""Refining, on all the bags, a ridge that the search chose on a sample of them."""

from dataclasses import replace

import numpy as np

from distreg_dask.artifacts.choices import Tuning
from distreg_dask.core.arrays import Array
from distreg_dask.core.search.refinement import best_ridge, candidate_ridges
from distreg_dask.pipeline.fit.holdout import Holdout
from distreg_dask.pipeline.fit.precision import Float64Needed, PrecisionCheck
from distreg_dask.pipeline.fit.solve import Solver
from distreg_dask.pipeline.fit.training_set import TrainingSet

_MAX_PASSES = 50


def refine_ridge(
    training: TrainingSet, holdout: Holdout, solver: Solver, check: PrecisionCheck, tuning: Tuning
) -> tuple[Tuning, Array | None]:
    """Try a few ridges on the held-out bags, all in the same passes.

    Returns the tuning with the best of them, and its coefficients if they were solved for. Raises
    `Float64Needed` if that ridge is too small for the tiles' precision.
    """
    ridges = candidate_ridges(tuning.ridge, len(training.rows))
    problems = holdout.problems(ridges)
    solutions = solver.solve("Refining the ridge", problems, _MAX_PASSES) if problems else []
    too_coarse = np.zeros(len(ridges), bool)
    if solutions and check.may_upgrade:
        too_coarse = check.too_coarse(solutions)

    scales = np.where(training.labels.classify, 1.0, training.label_scales)
    actual = training.labels[holdout.rows]
    scales = scales / np.sqrt(actual.design.relative_weights(len(holdout.rows)))[:, None]
    errors = [(each - actual.matrix) / scales for each in holdout.predictions(ridges, solutions)]
    best = best_ridge(ridges, errors, too_coarse)
    refined = replace(tuning, ridge=ridges[best], settled=True)
    if too_coarse[best]:
        raise Float64Needed(refined)
    return refined, solutions[best].coefficients if solutions else None
