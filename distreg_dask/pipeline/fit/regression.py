"""From a space and a tuning to a model: embed, tile, solve, and calibrate on held-out bags."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from distreg_dask.artifacts import layouts
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.artifacts.choices import Space, Tuning
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.labels import Labels
from distreg_dask.core.metrics.outcomes import Outcomes
from distreg_dask.core.search import leave_one_out
from distreg_dask.core.search.refinement import best_ridge, candidate_ridges
from distreg_dask.core.table import positions
from distreg_dask.errors import ConvergenceError, InputError, counted, suggestion
from distreg_dask.pipeline.embed.bags import SMALL_STUDY, embed, embeddable
from distreg_dask.pipeline.fit.solve import RidgeProblem, RidgeSolution, Solver
from distreg_dask.pipeline.gram.landmarks import LandmarkKernel
from distreg_dask.pipeline.gram.operator import TiledKernel
from distreg_dask.pipeline.gram.plan import landmark_count
from distreg_dask.pipeline.gram.tiles import BlockedGram, GramBags, gram_name, store_tiles
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.cache import cache_scope
from distreg_dask.runtime.executor import one_blas_thread
from distreg_dask.settings import RegressionSettings, Settings
from distreg_storage import Document

_TOLERANCE = 1e-5
_SMALL_STUDY_TOLERANCE = 1e-8  # Aimed at where passes are cheap, but not required.
_LANDMARK_TOLERANCE = 5e-4  # There the residual is about the error of the fitted values.
_HELD_OUT_TOLERANCE = 1e-3
_REFINING_PASSES = 50
_LEAVE_ONE_OUT_BAGS = 2048
_HELD_OUT_BAGS = 2000
_PROBES = 256
_LEAST_FLOAT32_RIDGE = 1e-7
# Of a target's standard deviation, in the product of the tiles with the coefficients. The solve
# smooths that error, so predictions move by less.
_MOST_ROUNDING = 1e-3


class _TooCoarse(Exception):
    """Float32 tiles are not good enough for a fit with this `tuning`."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning


@dataclass(frozen=True, eq=False)
class Trained:
    """A model that has no number yet, its tuning as refined, and how the solver fared."""

    model: Model
    tuning: Tuning
    gram: str
    precision: str
    solver: Document


def train(
    run: Run,
    catalog: Catalog,
    labels: Labels,
    settings: Settings,
    space: Space,
    tuning: Tuning,
    previous: Model | None = None,
    scratch: bool = False,
) -> Trained:
    """Fit the bags that have `labels`, starting from a `previous` model of the same space.

    A `scratch` fit, such as that of one fold, stores embeddings but no tiles or checkpoints.
    """
    ranges = _ranges(settings.regression, labels)
    catalog_rows = embeddable(catalog, space.encoder)
    embedding_index = run.stage("embed", partial(embed, run, catalog, space.encoder, catalog_rows))
    # Bags that await a label are tiled now, so that it costs nothing, unless they are the bulk.
    labelled = np.flatnonzero(labels.labelled)
    tiled = labelled if scratch or len(catalog_rows) > 2 * len(labelled) else catalog_rows
    count, landmarks = landmark_count(settings.regression, len(labelled)), labelled[:0]
    if count:
        landmarks = np.sort(
            in_random_order(catalog, labelled, settings.embedding.random_state + 1)[:count]
        )
    members = GramBags(catalog.bag_keys[tiled], catalog.bag_keys, catalog.bag_keys[landmarks])

    def attempt(dtype: str, tuning: Tuning) -> Trained:
        kernel = Kernel(tuning.kernel, tuning.length_scale)
        with cache_scope(run.executor) as stage:
            gram = BlockedGram.of(
                run, space, embedding_index, members, dtype, settings.compute, stage, scratch
            )
            alive = np.isin(gram.layout.bag_keys, catalog.bag_keys)
            operator = (
                LandmarkKernel(run, gram, kernel, alive)
                if count
                else TiledKernel(run, gram, kernel)
            )
            run.stage("gram", lambda: store_tiles(run, gram, operator.tiles.keep))
            solver = Solver(operator, settings.regression, scratch)
            training = partial(_Training, catalog, labels, settings, space, solver, previous)
            # Only the landmarks' own matrices are large enough for threads to pay.
            with nullcontext() if count else one_blas_thread():
                return run.stage("solve", lambda: training().run(tuning, ranges))

    dtype = settings.regression.precision or _precision(run, space, tuning, len(tiled))
    try:
        return attempt(dtype, tuning)
    except _TooCoarse as error:
        run.note("Float32 tiles round too much for this ridge: going on in float64.")
        tuning = error.tuning
    return attempt("float64", tuning)


def _precision(run: Run, space: Space, tuning: Tuning, count: int) -> str:
    """That of the stored tiles, or a first guess. Every float32 fit is checked in float64."""
    for dtype in ("float64", "float32"):
        if layouts.last(run.store, gram_name(space, dtype)):
            return dtype
    return "float32" if count > SMALL_STUDY and tuning.ridge >= _LEAST_FLOAT32_RIDGE else "float64"


def _ranges(settings: RegressionSettings, labels: Labels) -> dict[str, tuple[float, float]]:
    numeric = [target.name for target in labels.targets if not target.classes]
    given = settings.range or {}
    ranges = given if isinstance(given, dict) else dict.fromkeys(numeric, given)
    for name, (low, high) in ranges.items():
        if name not in numeric:
            raise InputError(
                f"regression.range names {name!r}, which is no numeric target. "
                f"{suggestion(name, numeric)}"
            )
        if not -np.inf < low < high < np.inf:
            raise InputError(
                f"regression.range is {low} to {high}. Give two finite numbers, the lower first."
            )
    return ranges


class _Training:
    """One fit, with everything laid out along the rows of the operator."""

    def __init__(
        self,
        catalog: Catalog,
        labels: Labels,
        settings: Settings,
        space: Space,
        solver: Solver,
        previous: Model | None,
    ) -> None:
        self.catalog, self.space, self.solver = catalog, space, solver
        self.settings = settings.regression
        self.operator = operator = solver.operator
        self.bag_keys = operator.gram.layout.bag_keys
        self.catalog_rows = positions(self.bag_keys, catalog.bag_keys)
        self.labels = labels[self.catalog_rows].hiding(self.catalog_rows < 0)
        labelled, seed = np.flatnonzero(labels.labelled), settings.embedding.random_state
        self.rows = positions(
            catalog.bag_keys[in_random_order(catalog, labelled, seed)], self.bag_keys
        )
        self.approximate = isinstance(operator, LandmarkKernel)
        support = operator.landmarks if isinstance(operator, LandmarkKernel) else self.rows
        self.support = support[np.argsort(self.bag_keys[support])]
        self.small = len(self.rows) <= _LEAVE_ONE_OUT_BAGS and not self.approximate
        self.held = np.sort(self.rows) if self.small else self._to_hold_out()
        same = previous is not None and (previous.space.key, previous.targets) == (
            space.key,
            labels.targets,
        )
        self.previous = previous if same else None

    def run(self, tuning: Tuning, ranges: dict[str, tuple[float, float]]) -> Trained:
        """Refine the ridge if that is still to do, solve, check and calibrate."""
        start, partial_start = self._starts()
        if not tuning.settled:
            tuning, refined = self._refine(tuning)
            start = partial_start = start if refined is None else refined
        self.solver.history.clear()

        tolerance = self.settings.tolerance or (
            _LANDMARK_TOLERANCE if self.approximate else _TOLERANCE
        )
        cheap = len(self.bag_keys) <= SMALL_STUDY and self.operator.dtype == "float64"
        aim = self.settings.tolerance or (_SMALL_STUDY_TOLERANCE if cheap else tolerance)
        problems = [RidgeProblem(self.labels, tuning.ridge, aim, start)]
        if not self.small:
            problems.append(self._holding_out(tuning.ridge, partial_start))
        answer, *others = self.solver.solve("Solving", problems, self.settings.max_iterations)
        self._require_convergence(answer, tuning, tolerance)
        (rounding,), nearest = self._probe([answer])
        self._require_precision(rounding, tuning)

        rows = self.support
        scores = (
            others[0].predictions[self.held] if others else self._leave_one_out([tuning.ridge])[0]
        )
        held, sizes = (
            self.labels[self.held],
            self.catalog.bags["effective"][self.catalog_rows[self.held]],
        )
        held_out = {"ordinals": self.bag_keys[self.held], "actual": held.matrix, "scores": scores}
        if others:
            held_out["coefficients"] = others[0].coefficients[rows]
        model = Model(
            self.catalog.roles,
            self.space,
            self.operator.kernel,
            self.bag_keys[rows],
            answer.coefficients[rows],
            answer.intercept,
            Outcomes.fit(held, scores, sizes, nearest, ranges),
            held_out,
            np.sort(self.bag_keys[self.rows]),
        )
        solver = {
            "iterations": answer.iterations,
            "passes": len(self.operator.pass_seconds),
            "pass_seconds": [round(seconds, 4) for seconds in self.operator.pass_seconds],
            "residual": answer.residual,
            "converged": True,
            "approximate": self.approximate,
            "history": [
                float(residual) for residual in self.solver.history if np.isfinite(residual)
            ],
        }
        return Trained(
            model, tuning, self.operator.gram.plan.source, self.operator.gram.dtype, solver
        )

    def _to_hold_out(self) -> Array:
        """A fifth of the bags that have each target, up to a limit, in their random order."""
        held = np.zeros(len(self.rows), bool)
        for given, _ in sorted(self.labels[self.rows].groups(), key=lambda group: -len(group[0])):
            wanted = min(len(given) // 5 + 1, _HELD_OUT_BAGS) - held[given].sum()
            held[given[~held[given]][: max(0, wanted)]] = True
        return np.sort(self.rows[held])

    def _starts(self) -> tuple[Array | None, Array | None]:
        """The previous coefficients, of the whole fit and of the one that held bags out."""
        if self.previous is None:
            return None, None
        catalog_rows = positions(self.bag_keys, self.previous.bag_keys)
        whole = self.previous.coefficients
        both = (whole, self.previous.held_out.get("coefficients", whole))
        first, second = (
            np.where((catalog_rows >= 0)[:, None], start[catalog_rows], 0.0) for start in both
        )
        return first, second

    def _holding_out(self, ridge: float, start: Array | None) -> RidgeProblem:
        return RidgeProblem(self.labels.hiding(self.held), ridge, _HELD_OUT_TOLERANCE, start)

    def _leave_one_out(self, ridges: list[float]) -> list[Array]:
        matrix = self.operator.columns(self.held)[:, self.held].astype(np.float64)
        targets = self.labels.matrix[self.held]
        return [
            leave_one_out(matrix, targets, ridge, self.settings.fit_intercept) for ridge in ridges
        ]

    def _refine(self, tuning: Tuning) -> tuple[Tuning, Array | None]:
        """The best ridge at full size, and coefficients to start from. All share each pass."""
        ridges = candidate_ridges(tuning.ridge, len(self.rows))
        starts: list[Array | None] = [None] * len(ridges)
        coarse = np.zeros(len(ridges), bool)
        if self.small:
            scores = self._leave_one_out(ridges)
        else:
            problems = [self._holding_out(candidate, None) for candidate in ridges]
            answers = self.solver.solve("Refining the ridge", problems, _REFINING_PASSES)
            scores = [answer.predictions[self.held] for answer in answers]
            starts = [answer.coefficients for answer in answers]
            if self._may_escalate():  # With a margin, since the whole fit must pass too.
                coarse = self._probe(answers)[0] > 0.8 * _MOST_ROUNDING
        spread = np.where(self.labels.classify, 1.0, self._spread())
        actual = self.labels.matrix[self.held]
        best = best_ridge(ridges, [(score - actual) / spread for score in scores], coarse)
        refined = replace(tuning, ridge=ridges[best], settled=True)
        if coarse[best]:
            raise _TooCoarse(refined)
        return refined, starts[best]

    def _spread(self) -> Array:
        spread = np.nanstd(self.labels.matrix, axis=0)
        return np.where(
            spread > 1e-12 * np.nanmax(np.abs(self.labels.matrix), axis=0), spread, np.inf
        )

    def _require_convergence(self, answer: RidgeSolution, tuning: Tuning, tolerance: float) -> None:
        if answer.residual <= tolerance:
            return
        stalled = answer.iterations < 0.8 * self.settings.max_iterations
        if stalled and self._may_escalate():
            raise _TooCoarse(tuning)
        remedy = (
            "Rounding stops it from going further: raise --ridge, or regression.tolerance."
            if stalled
            else "Raise --ridge, or raise regression.max_iterations and run again to go on."
        )
        raise ConvergenceError(
            f"The solver did not converge: after {counted(answer.iterations, 'iteration')} at "
            f"ridge {tuning.ridge:.3g} the residual is {answer.residual:.2g}, above "
            f"{tolerance:.2g}. {remedy}"
        )

    def _probe(self, answers: Sequence[RidgeSolution]) -> tuple[Array, Array]:
        """Each answer's rounding at some bags, checked in float64, and their nearest distances."""
        probes = np.sort(self.rows[:_PROBES])
        neighbours = np.isin(np.arange(len(self.bag_keys)), self.support)
        coefficients = np.hstack([answer.coefficients for answer in answers])
        exact, nearest = self.operator.probe(probes, coefficients, neighbours)
        fitted = np.hstack([answer.predictions[probes] - answer.intercept for answer in answers])
        errors = np.sqrt(np.mean((exact - fitted) ** 2, axis=0)).reshape(len(answers), -1)
        return (errors / self._spread()).max(axis=1), nearest

    def _require_precision(self, rounding: float, tuning: Tuning) -> None:
        if rounding > _MOST_ROUNDING:
            if self._may_escalate():
                raise _TooCoarse(tuning)
            self.operator.run.warn(
                f"Rounding moves the fitted values by about {rounding:.1g} of a target's standard "
                "deviation. Raise --ridge, and leave regression.precision at auto."
            )

    def _may_escalate(self) -> bool:
        return self.operator.gram.dtype == "float32" and self.settings.precision is None
