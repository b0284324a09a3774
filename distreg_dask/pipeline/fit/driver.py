"""A whole fit: make or reuse the choices, run the regression, commit a new model, and serve it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from distreg_dask.artifacts import catalogs, models, records, service
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.keys import MODELS
from distreg_dask.artifacts.models import Model
from distreg_dask.core.labels import Labels, transforms_of
from distreg_dask.core.metrics.outcomes import score_targets
from distreg_dask.core.table import positions
from distreg_dask.errors import InputError
from distreg_dask.pipeline.fit.dry_run import refuse_if_too_large
from distreg_dask.pipeline.fit.freshness import Freshness
from distreg_dask.pipeline.fit.inputs import (
    labels_of,
    note_change_of_kind,
    request_of,
)
from distreg_dask.pipeline.fit.labelling import note_missed_classes, warn_of_labels
from distreg_dask.pipeline.fit.regression import Regression
from distreg_dask.pipeline.fit.search import Search
from distreg_dask.pipeline.fit.solvers import fit_regression
from distreg_dask.pipeline.ingest.links.checks import require_unchanged
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_dask.settings import Settings
from distreg_storage import DamagedError, Document, Ledger

STAGES = ("survey", "advise", "search", "embed", "gram", "solve")


@dataclass(frozen=True)
class FitResult:
    """The outcome of a fit, and the work that it took.

    Attributes
    ----------
    model : int
        The model's number.
    created : bool
        False if the study already had this model.
    n_bags : int
        The number of labelled bags that it was fitted on.
    settings : dict
        The settings as resolved, with nothing left at ``auto``.
    held_out : dict
        By target, the scores on bags that were left out of the solve. The search saw some of those
        bags, so these scores are slightly optimistic. Those of `Study.evaluate` are not.
    computed : dict
        The ``bags_embedded``, ``tiles`` and ``tiles_copied`` by this call and, for a local model,
        the ``patches`` that it solved.
    solver : dict
        ``iterations``, ``passes``, ``pass_seconds``, ``residual``, its ``history``, ``converged``,
        the ``stop_reason``, and whether the answer is ``approximate``: from landmarks, or local.
    seconds : dict
        The time of each stage.
    notes : list of str
        The decisions that the fit made and reported.
    """

    model: int
    created: bool
    n_bags: int
    settings: dict[str, Any]
    held_out: dict[str, Any]
    computed: dict[str, int]
    solver: dict[str, Any]
    seconds: dict[str, float]
    notes: list[str] = field(default_factory=list)


def fit(run: Run, settings: Settings, retune: bool = False) -> FitResult:
    """Fit the newest version of the data, and serve the model without checking it."""
    catalog = catalogs.load(run.store)
    result = make_model(run, catalog, settings, retune)
    serve(run, result.model, catalog.version)
    return replace(result, notes=list(run.notes))


def make_model(run: Run, catalog: Catalog, settings: Settings, retune: bool = False) -> FitResult:
    """Fit a version of the data, doing only what no earlier run has done, and serve nothing."""
    labels = labels_of(catalog, settings)
    refuse_if_too_large(run, catalog, labels, settings)
    require_unchanged(run, catalog)
    note_change_of_kind(run, settings)
    warn_of_labels(run, catalog, labels, settings)
    return with_recovery(run, lambda: _fit(run, catalog, labels, settings, retune))


def serve(run: Run, number: int, version: int) -> None:
    """Put in service a model that is up to date to a `version`, unless newer data is served."""
    run.confirm()
    service.open_ledger(run.store)
    before = service.read(run.store).model
    served = service.update(run.store, lambda state: state.serving(number, version)).model
    if served != number:
        run.note(f"Model {number} does not enter service, since model {served} has newer data.")
    elif served != before and (pin := models.pinned(run.store)) not in (None, number):
        run.note(f"Model {pin} is pinned, and stays in service until it is unpinned.")


def up_to_date(run: Run, catalog: Catalog, settings: Settings) -> FitResult | None:
    """Return the result of a fit that has nothing to do, or None if there is something to do."""
    # This comes first, so that the model is restored with the embedding's class in `settings`.
    labels = labels_of(catalog, settings)
    request = request_of(catalog, labels, settings)
    latest, entry = _latest(run, request)
    if latest is None or entry["request"] != request or latest.space.encoder.changed_embeddings():
        return None
    # The models of release 0.1.0 have no record of why their solver stopped.
    solver = {"stop_reason": None, **entry["solver"], "iterations": 0, "passes": 0}
    # A later model that is served for this very version had its choices judged on it, and only the
    # passing of time can change that judgement.
    is_settled = (
        "stop_reason" in entry["solver"]
        and settings.regression.retune is None
        and service.is_served(run.store, latest.number, catalog.version)
    )
    if not (is_settled or Freshness(run, catalog, labels, settings).holds()):
        return None
    require_unchanged(run, catalog)
    return _result(run, latest.number, False, entry, solver)


def _fit(run: Run, catalog: Catalog, labels: Labels, settings: Settings, retune: bool) -> FitResult:
    search = Search(run, catalog, labels, settings)
    space, tuning = search.frozen_choices(retune)
    request = request_of(catalog, labels, settings)
    latest, last_entry = _latest(run, request)
    regression = fit_regression(run, catalog, labels, settings, space, tuning, latest)
    if regression.tuning != tuning:
        search.tunings(space).save(regression.tuning)

    model = regression.model
    if regression.solver["approximate"] and not model.patches:
        run.note(
            f"The answer is approximate: it rests on {len(model.bag_keys):,} landmarks among "
            f"{len(model.trained):,} bags."
        )
    held_out = labels[positions(model.held_out["bag_keys"], catalog.bag_keys)]
    scores = score_targets(held_out, model.outcomes.calibrated(model.held_out["scores"]))
    note_missed_classes(run, scores, settings)
    entry = {
        "created": catalogs.now(),
        "version": catalog.version,
        "next_ordinal": catalog.next_ordinal,
        "n_bags": len(model.trained),
        "asked": {
            "embedding": settings.embedding.model_dump(
                mode="json", exclude={"embedding"}, exclude_defaults=True
            ),
            "regression": settings.regression.model_dump(mode="json", exclude_defaults=True),
        },
        "request": request,
        "settings": _resolved_settings(settings, regression),
        "held_out": scores,
        "solver": regression.solver,
        "seconds": _seconds(run),
    }
    if latest is not None and latest.space.name == space.name and _same_fit(last_entry, entry):
        return _result(run, latest.number, False, entry, regression.solver)
    run.confirm()
    service.open_ledger(run.store)
    number = Ledger(run.store, MODELS).append({**entry, "fit": models.put(run.store, model)})
    return _result(run, number, True, entry, regression.solver)


def _latest(run: Run, request: str) -> tuple[Model | None, Document]:
    """Return the model that a fit may repeat or start from, and its entry, if it can be read.

    That is the newest, if it answers the `request` and awaits service, as after a breach or a kill.
    Otherwise it is the last one that was served.
    """
    with suppress(DamagedError, InputError):
        state, newest = service.read(run.store), Ledger(run.store, MODELS).head()
        if newest and newest not in (state.rejected, *state.served):
            with suppress(DamagedError):
                if (entry := models.summary(run.store, newest))["request"] == request:
                    return models.load(run.store, newest), entry
        return models.load(run.store, state.model), models.summary(run.store, state.model)
    return None, {}


def _same_fit(first: Document, second: Document) -> bool:
    tuned = ("kernel", "length_scale", "ridge", "solver")
    return first["request"] == second["request"] and all(
        first["settings"][key] == second["settings"][key] for key in tuned
    )


def _resolved_settings(settings: Settings, regression: Regression) -> Document:
    named, model = settings.embedding.embedding, regression.model
    solver: Document = {"solver": "exact", "landmarks": None}
    if model.patches:
        solver |= {"solver": "local", "patches": len(model.patches)}
    elif regression.solver["approximate"]:
        solver = {"solver": "landmarks", "landmarks": len(model.bag_keys)}
    return {
        "embedding": "auto" if named is None else named.name,
        "arguments": {} if named is None else records.describe_embedding(named)[1]["arguments"],
        "views": model.space.weights(),
        "columns": dict(learned.columns) if (learned := model.space.geometry.learned) else {},
        "transformed": [*model.space.encoder.points.tamed, *model.space.encoder.covariates.tamed],
        "max_points": model.space.encoder.max_points,
        "standardize": settings.embedding.standardize,
        "task": "classify" if all(target.classes for target in model.targets) else "regress",
        "targets": [target.name for target in model.targets],
        "target_transform": transforms_of(model.targets),
        **regression.hyperparameters,
        "fit_intercept": settings.regression.fit_intercept,
        **solver,
        "gram": regression.gram,
        "precision": regression.precision,
    }


def _seconds(run: Run) -> dict[str, float]:
    return {stage: run.seconds[stage] for stage in STAGES}


def _result(run: Run, number: int, created: bool, entry: Document, solver: Document) -> FitResult:
    computed = {
        "bags_embedded": len(run.embedded),
        **{k: run.computed[k] for k in ("tiles", "tiles_copied")},
    }
    if "patches" in entry["settings"]:
        computed["patches"] = run.computed["patches"]
    return FitResult(
        number,
        created,
        entry["n_bags"],
        entry["settings"],
        entry["held_out"],
        computed,
        solver,
        _seconds(run),
        list(run.notes),
    )
