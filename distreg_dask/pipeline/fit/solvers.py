"""Kernel ridge regression in a given space and tuning, by whichever solver suits the study."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.choices import Space, Tuning
from distreg_dask.artifacts.models import Model
from distreg_dask.core.labels import Labels
from distreg_dask.core.search import sample_size
from distreg_dask.core.search.local_check import Hyperparameters
from distreg_dask.core.search.prior import FLOAT32_RIDGE
from distreg_dask.pipeline.embed.bags import SMALL_STUDY
from distreg_dask.pipeline.fit.local.check import check_hyperparameters
from distreg_dask.pipeline.fit.local.cover import PATCH_BAGS, EmbeddedBags
from distreg_dask.pipeline.fit.local.regression import fit_locally
from distreg_dask.pipeline.fit.local.solve import PatchSolver
from distreg_dask.pipeline.fit.local.trial import try_local_solves
from distreg_dask.pipeline.fit.regression import Regression, fit_on_tiles
from distreg_dask.pipeline.gram.plan import landmark_count
from distreg_dask.pipeline.run import Run
from distreg_dask.settings import RegressionSettings, Settings

_LEAST_LOCAL_SHIFT = 1e-6  # Below this nλ, rounding in the embeddings shows in a patch's fit.


def planned_solver(
    settings: RegressionSettings, n_labelled: int, tuning: Tuning | None
) -> str | None:
    """Return the solver that a fit will use, or None if it must try landmarks and local solves."""
    if settings.solver != "auto":
        return settings.solver
    if not landmark_count(settings, n_labelled):
        return "exact"
    if settings.landmarks is not None or settings.kernel == "linear":
        return "landmarks"
    return tuning.solver if tuning else None


def fit_regression(
    run: Run,
    catalog: Catalog,
    labels: Labels,
    settings: Settings,
    space: Space,
    tuning: Tuning,
    previous: Model | None = None,
    scratch: bool = False,
) -> Regression:
    """Fit the bags that have `labels`, building on a `previous` model if it has the same space.

    A `scratch` fit, such as that of one fold, stores embeddings but no tiles or checkpoints.
    """
    given, count = settings.regression, int(labels.labelled.sum())
    name = planned_solver(given, count, tuning)
    embed = partial(EmbeddedBags.of, run, catalog, labels, space, settings.embedding.random_state)
    on_tiles = partial(fit_on_tiles, run, catalog, labels, settings, space)
    if name == "exact" and not tuning.settled and _can_check(tuning, count):
        checked = _checked(embed(), given, tuning, FLOAT32_RIDGE)
        # The ridge is still to be refined, from the one that has the same nλ on the sample.
        ridge = checked.ridge * count / sample_size(count)
        tuning = replace(tuning, **vars(replace(checked, ridge=ridge)))
    if name in ("exact", "landmarks"):
        return on_tiles(tuning, previous, scratch)

    landmarks = None if name else on_tiles(tuning, previous, scratch)
    bags = embed()
    local = _local_hyperparameters(bags, given, tuning)
    tuning = replace(landmarks.tuning if landmarks else tuning, local=local)
    cover = run.stage("solve", partial(bags.cover, PATCH_BAGS, previous))
    solver = PatchSolver(bags, cover, local, given.fit_intercept, scratch)
    if landmarks:
        verdict = run.stage("solve", partial(try_local_solves, solver, landmarks.model))
        tuning = replace(tuning, solver="local" if verdict.local_wins else "landmarks")
        run.note(
            f"Local solves have {verdict.ratio:.2f} times the held-out error of landmarks, so the "
            f"model {'is local' if verdict.local_wins else 'stays on landmarks'}."
        )
        if not verdict.local_wins:
            return replace(landmarks, tuning=tuning)
    return run.stage("solve", partial(fit_locally, solver, catalog.roles, given, tuning))


def _local_hyperparameters(
    bags: EmbeddedBags, given: RegressionSettings, tuning: Tuning
) -> Hyperparameters:
    """Return those that are frozen, or else choose them. The values that the user gave prevail."""
    if tuning.local and given.kernel in (None, tuning.local.kernel):
        fixed = given.model_dump(include=set(vars(tuning.local)), exclude_none=True)
        return replace(tuning.local, **fixed)
    if given.ridge is None and _can_check(tuning, len(bags)):
        return _checked(bags, given, tuning, _LEAST_LOCAL_SHIFT / len(bags))
    return _for_study(tuning, len(bags))


def _can_check(tuning: Tuning, count: int) -> bool:
    return count > SMALL_STUDY and tuning.kernel != "linear"


def _checked(
    bags: EmbeddedBags, given: RegressionSettings, tuning: Tuning, least_ridge: float
) -> Hyperparameters:
    work = partial(check_hyperparameters, bags, given, _for_study(tuning, len(bags)), least_ridge)
    return bags.run.stage("search", work)


def _for_study(tuning: Tuning, count: int) -> Hyperparameters:
    """Return a tuning's values for `count` bags. A ridge that is the sample's keeps its nλ."""
    ridge = tuning.ridge if tuning.settled else tuning.ridge * sample_size(count) / count
    return Hyperparameters(tuning.kernel, tuning.length_scale, ridge)
