"""One kernel ridge regression on all the bags, exact or on landmarks: tile, solve and calibrate."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.artifacts.choices import Space, Tuning
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.labels import Labels
from distreg_dask.core.solver import StopReason
from distreg_dask.core.table import is_among, pick
from distreg_dask.pipeline.embed.bags import SMALL_STUDY, embed_in_space, embeddable
from distreg_dask.pipeline.fit.calibrate import calibrate, target_ranges
from distreg_dask.pipeline.fit.holdout import choose_holdout
from distreg_dask.pipeline.fit.precision import Float64Needed, PrecisionCheck, initial_dtype
from distreg_dask.pipeline.fit.ridge import refine_ridge
from distreg_dask.pipeline.fit.solve import RidgeProblem, RidgeSolution, Solver
from distreg_dask.pipeline.fit.training_set import TrainingSet
from distreg_dask.pipeline.fit.warm_start import WarmStart
from distreg_dask.pipeline.gram.exact import ExactOperator
from distreg_dask.pipeline.gram.landmarks import LandmarkOperator
from distreg_dask.pipeline.gram.operator import KernelOperator
from distreg_dask.pipeline.gram.plan import held_for_bags, landmark_count
from distreg_dask.pipeline.gram.tiles import BlockedGram, GramBags, store_tiles
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import Schema
from distreg_dask.runtime.cache import cache_scope
from distreg_dask.settings import RegressionSettings, Settings
from distreg_storage import Document

_SMALL_STUDY_TOLERANCE = 1e-8  # Where passes are cheap, the solver tries for this residual.


@dataclass(frozen=True, eq=False)
class Regression:
    """A fitted model, and how it was reached.

    Attributes
    ----------
    model : the model, which has no number yet
    tuning : the tuning, with whatever the fit has refined or decided
    gram, precision : where the passes found their tiles (``none`` if none), and the tiles' type
    solver : the solver's report, as `FitResult.solver` has it
    """

    model: Model
    tuning: Tuning
    gram: str
    precision: str
    solver: Document

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """The model's ``kernel``, ``length_scale`` and ``ridge``."""
        used = (self.model.patches and self.tuning.local) or self.tuning
        return {"kernel": used.kernel, "length_scale": used.length_scale, "ridge": used.ridge}


def fit_on_tiles(
    run: Run,
    catalog: Catalog,
    labels: Labels,
    settings: Settings,
    space: Space,
    tuning: Tuning,
    previous: Model | None,
    scratch: bool,
) -> Regression:
    """Do as `solvers.fit_regression` does, by conjugate gradients on tiles of the Gram matrix."""
    ranges = target_ranges(settings.regression, labels)

    def lay_out(dtype: str | None, tuning: Tuning, run_id: str) -> KernelOperator:
        """Embed the bags and plan their matrix. Their index is not held while it is solved."""
        catalog_rows = embeddable(catalog, space.encoder)
        index = run.stage("embed", partial(embed_in_space, run, catalog, space, catalog_rows))
        bags = _gram_bags(catalog, labels, settings, catalog_rows, scratch)
        del catalog_rows
        dtype = dtype or initial_dtype(run.store, space, tuning, len(bags.wanted))
        gram = BlockedGram.of(run, space, index, bags, dtype, settings.compute, run_id, scratch)
        return _operator(run, gram, Kernel(tuning.kernel, tuning.length_scale), bags)

    def solve(operator: KernelOperator, tuning: Tuning) -> Regression:
        training = TrainingSet.of(operator, catalog, labels, settings.embedding.random_state)
        start = WarmStart.from_model(previous, space, training)
        return _solve(
            training, settings.regression, scratch, catalog.roles, space, tuning, start, ranges
        )

    def tile_and_solve(dtype: str | None, tuning: Tuning) -> Regression:
        with cache_scope(run.executor) as run_id:
            operator = lay_out(dtype, tuning, run_id)
            run.stage("gram", lambda: store_tiles(run, operator.gram, operator.kernel_tiles))
            with operator.blas_threads():
                return run.stage("solve", partial(solve, operator, tuning))

    try:
        return tile_and_solve(settings.regression.precision, tuning)
    except Float64Needed as error:
        run.note("Float32 tiles round too much for this ridge: going on in float64.")
        tuning = error.tuning
    return tile_and_solve("float64", tuning)


def _gram_bags(
    catalog: Catalog, labels: Labels, settings: Settings, embedded: Array, scratch: bool
) -> GramBags:
    labelled = np.flatnonzero(labels.labelled)
    # Unlabelled bags are tiled too, unless they are the majority, so a later label costs no tile.
    wanted = labelled if scratch or len(embedded) > 2 * len(labelled) else embedded
    landmarks = labelled[:0]
    if count := landmark_count(settings.regression, len(labelled)):
        shuffled = in_random_order(catalog, labelled, settings.embedding.random_state + 1)
        landmarks = np.sort(shuffled[:count])
    live, held = catalog.bag_keys, held_for_bags(catalog, labels.matrix.shape[1])
    return GramBags(pick(live, wanted), live, live[landmarks], held)


def _operator(run: Run, gram: BlockedGram, kernel: Kernel, bags: GramBags) -> KernelOperator:
    if len(bags.landmarks):
        candidates = gram.layout.bag_keys[: gram.layout.landmark_rows]
        return LandmarkOperator(run, gram, kernel, is_among(candidates, bags.live))
    return ExactOperator(run, gram, kernel)


def _solve(
    training: TrainingSet,
    settings: RegressionSettings,
    scratch: bool,
    schema: Schema,
    space: Space,
    tuning: Tuning,
    start: WarmStart,
    ranges: Mapping[str, tuple[float, float]],
) -> Regression:
    """Refine the ridge if that is still to do, solve, check the result, and calibrate it."""
    operator = training.operator
    holdout = choose_holdout(training, settings.fit_intercept)
    check = PrecisionCheck(training, settings)
    solver = Solver(operator, settings, np.union1d(holdout.rows, check.rows), scratch)
    if not tuning.settled:
        tuning, coefficients = refine_ridge(training, holdout, solver, check, tuning)
        start = start if coefficients is None else WarmStart(coefficients, coefficients)
        solver.history.clear()

    required = settings.tolerance or operator.default_tolerance
    passes_are_cheap = operator.size <= SMALL_STUDY and operator.dtype == "float64"
    aim = settings.tolerance or (_SMALL_STUDY_TOLERANCE if passes_are_cheap else required)
    problems = [
        RidgeProblem(training.labels, tuning.ridge, aim, start.full),
        *holdout.problems([tuning.ridge], start.holdout),
    ]
    solution, *held_out = solver.solve("Solving", problems, settings.max_iterations)
    if not solution.residual <= required:
        if solution.stop_reason is not StopReason.MAX_ITERATIONS and check.may_upgrade:
            raise Float64Needed(tuning)
        raise solution.convergence_error(tuning.ridge, required)
    (rounding,) = check.measure([solution])
    check.require(rounding, tuning)

    model = Model(
        schema,
        space,
        operator.kernel,
        training.bag_keys[training.support],
        solution.coefficients[training.support],
        solution.intercept,
        *calibrate(training, holdout, tuning.ridge, held_out, ranges, space.geometry),
        trained=np.sort(training.bag_keys[training.rows]),
    )
    report = _solver_report(solver, solution)
    return Regression(model, tuning, operator.gram.plan.source, operator.dtype, report)


def _solver_report(solver: Solver, solution: RidgeSolution) -> Document:
    operator = solver.operator
    return {
        "iterations": solution.iterations,
        "passes": len(operator.pass_seconds),
        "pass_seconds": [round(seconds, 4) for seconds in operator.pass_seconds],
        "residual": solution.residual,
        "converged": True,
        "stop_reason": solution.stop_reason.value,
        "approximate": operator.approximate,
        "history": [float(residual) for residual in solver.history if np.isfinite(residual)],
    }
