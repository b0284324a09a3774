"""A local model: solve every patch, and calibrate on the blend of their held-out predictions."""

import numpy as np

from distreg_dask.artifacts.choices import Tuning
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import offsets_of
from distreg_dask.core.local import Patches
from distreg_dask.core.metrics.outcomes import OutputCalibration
from distreg_dask.core.solver import StopReason
from distreg_dask.core.table import positions
from distreg_dask.errors import ConvergenceError
from distreg_dask.pipeline.fit.calibrate import target_ranges
from distreg_dask.pipeline.fit.holdout import validation_rows
from distreg_dask.pipeline.fit.local.solve import PatchSolver
from distreg_dask.pipeline.fit.regression import Regression
from distreg_dask.readers import Schema
from distreg_dask.settings import RegressionSettings

_TOLERANCE = 1e-4


def fit_locally(
    solver: PatchSolver, schema: Schema, settings: RegressionSettings, tuning: Tuning
) -> Regression:
    """Fit every patch. Where a target has no label in a patch, its mean over all bags stands in."""
    bags, cover = solver.bags, solver.cover
    ranges = target_ranges(settings, bags.labels)
    means = settings.fit_intercept * bags.labels.means()
    offsets = offsets_of(np.array([len(rows) for rows in cover.members]))
    coefficients = np.zeros((offsets[-1], len(means)))
    intercepts, residual = np.tile(means, (len(cover.members), 1)), 0.0
    held, _ = validation_rows(bags.labels, bags.shuffled)
    scores, nearest = np.tile(means, (len(held), 1)), np.full(len(held), np.inf)
    for patch, solution in solver.solve(range(len(cover.members))):
        coefficients[offsets[patch] : offsets[patch + 1]] = solution.coefficients
        intercepts[patch] = np.where(np.isnan(solution.intercept), means, solution.intercept)
        residual = float(np.max([residual, *solution.residual]))
        places = positions(cover.members[patch], held)
        places, own = places[places >= 0], places >= 0
        deviations = np.nan_to_num(solution.held_out[own] - means)
        scores[places] += cover.shares[patch][own, None] * deviations
        nearest[places] = np.minimum(nearest[places], solution.nearest[own])
    if not residual <= (required := settings.tolerance or _TOLERANCE):
        raise ConvergenceError(
            f"A patch could not be solved: at ridge {solver.hyperparameters.ridge:.3g} its "
            f"residual is {residual:.2g}, above {required:.2g}. Raise --ridge, or "
            "regression.tolerance."
        )

    labels = bags.labels[held]
    sizes, optimism = bags.effective_sizes[held], bags.space.geometry.optimism
    layout = cover.pivots, np.concatenate(cover.members), offsets
    model = Model(
        schema,
        bags.space,
        solver.kernel,
        bags.bag_keys,
        coefficients,
        means,
        OutputCalibration.fit(labels, scores, sizes, nearest, ranges, optimism),
        {
            "bag_keys": bags.bag_keys[held],
            "actual": labels.matrix,
            "scores": scores,
            "nearest": nearest,
        },
        bags.bag_keys,
        Patches(
            cover.partition, cover.totals, *layout, intercepts, np.array(solver.checkpoints, object)
        ),
    )
    report = {
        "iterations": 0,
        "passes": 0,
        "pass_seconds": [],
        "residual": residual,
        "converged": True,
        "stop_reason": StopReason.CONVERGED.value,
        "approximate": len(cover.members) > 1,
        "history": [],
    }
    return Regression(model, tuning, "none", "float64", report)
