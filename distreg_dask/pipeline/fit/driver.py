"""A whole fit: make or recall the choices, train, and commit a model if it is a new one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distreg_dask.artifacts import catalogs, models, records, shards
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.keys import MODELS, TILES
from distreg_dask.artifacts.layouts import default_block_size
from distreg_dask.artifacts.models import Model
from distreg_dask.core.labels import Labels
from distreg_dask.core.metrics.outcomes import grades
from distreg_dask.errors import InputError, counted, listing, suggestion
from distreg_dask.pipeline.embed import encoders
from distreg_dask.pipeline.embed.bags import SMALL_STUDY, has_covariates
from distreg_dask.pipeline.fit.regression import Trained, train
from distreg_dask.pipeline.fit.search import Search
from distreg_dask.pipeline.gram.plan import GramPlan, GramShape, landmark_count
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.budget import bag_bytes, spare_memory
from distreg_dask.settings import Settings
from distreg_storage import DamagedError, Document, Ledger, Store, fingerprint

STAGES = ("survey", "advise", "search", "embed", "gram", "solve")


@dataclass(frozen=True)
class FitResult:
    """What a fit made, and what that took.

    Attributes
    ----------
    model : the model's number
    created : False if the newest model was this one already
    n_bags : the labelled bags that it was fitted on
    settings : as resolved, with nothing left at ``auto``
    held_out : by target, scores on bags left out of the solve. The settings saw some of those
        bags, so this flatters a little; `Study.evaluate` does not
    computed : ``bags_embedded``, ``tiles`` and ``tiles_copied`` by this call
    solver : ``iterations``, ``passes``, ``pass_seconds``, ``residual``, ``converged``,
        ``history``, and whether the answer is ``approximate``, from landmarks
    seconds : by stage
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


def labels_of(catalog: Catalog, settings: Settings) -> Labels:
    """The labels that a fit would use. Raises if they, or the bags' covariates, are lacking."""
    schema, fields = catalog.roles, catalog.fields
    if not len(catalog):
        raise InputError("The study has no bags. Add some with `distreg add`.")
    if not schema.targets:
        raise InputError(
            "The study has no targets. Add labels with --targets FILE. If they are a column of the "
            "points, which was taken for a feature, start a new study with --target COLUMN."
        )
    for name in settings.regression.target:
        if name not in schema.targets:
            raise InputError(f"There is no target {name!r}. {suggestion(name, schema.targets)}")
    names = settings.regression.target or schema.targets
    labels = Labels.of({name: fields[name] for name in names}, settings.regression.task)
    covariates = encoders.used_columns(schema, settings.embedding.ignore)[2]
    lacking = catalog.ids[
        labels.labelled & ~has_covariates(fields, covariates, schema, len(catalog))
    ]
    if len(lacking):
        raise InputError(
            f"A covariate is missing for {counted(len(lacking), 'labelled bag')} "
            f"({listing(lacking)}). Add it with --targets, or leave it out with --ignore."
        )
    return labels


def fit(run: Run, settings: Settings, retune: bool = False) -> FitResult:
    """Fit the newest version of the data, doing only what no earlier run has done."""
    catalog = catalogs.load(run.store)
    labels = labels_of(catalog, settings)
    # What is sure not to fit is refused before any work. The embedding's width is not known yet.
    stored = shards.row_bytes(catalog.roles)
    columns = sum(map(len, encoders.used_columns(catalog.roles, settings.embedding.ignore)[:2]))
    spare_memory(run.executor, bag_bytes(run.executor, catalog.bags["size"], stored, columns))
    matrix = first_matrix(settings, int(labels.labelled.sum()), width=0)
    GramPlan.of(run.store, run.executor, matrix, settings.compute.gram, stored_tiles(run))
    return with_recovery(run, lambda: _fit(run, catalog, labels, settings, retune))


def first_matrix(settings: Settings, count: int, width: int) -> GramShape:
    """The Gram matrix that a first fit of `count` labelled bags would start with."""
    dtype = settings.regression.precision or ("float32" if count > SMALL_STUDY else "float64")
    block_size = settings.compute.block_size or default_block_size(count)
    return GramShape(count, width, block_size, dtype, landmark_count(settings.regression, count))


def stored_tiles(run: Run) -> float:
    """`GramPlan`'s ``present`` before the layout is known: if any tile is stored, assume all."""
    return np.inf if run.store.children(TILES) else 0.0


def settings_of(store: Store, model: Model) -> Settings:
    """The settings that a model was asked for, with ``auto`` where it was left to choose."""
    asked, views = models.summary(store, model.number)["asked"], model.space.encoder.views
    name = views["embedding"].embedding if "embedding" in views else "auto"
    return Settings.from_sections(asked, {"embedding": {"name": name}})


def up_to_date(run: Run, settings: Settings) -> FitResult | None:
    """The result of a fit with nothing to do, if the newest model has these data and settings."""
    catalog = catalogs.load(run.store)
    latest, entry = _latest(run)
    if latest is None or entry["request"] != _request(
        catalog, labels_of(catalog, settings), settings
    ):
        return None
    return _result(
        run, latest.number, False, entry, {**entry["solver"], "iterations": 0, "passes": 0}
    )


def _fit(run: Run, catalog: Catalog, labels: Labels, settings: Settings, retune: bool) -> FitResult:
    search = Search(run, catalog, labels, settings)
    space, tuning = search.frozen(retune)
    latest, last_entry = _latest(run)
    trained = train(run, catalog, labels, settings, space, tuning, latest)
    if trained.tuning != tuning:
        search.tunings(space).save(trained.tuning)

    model = trained.model
    if trained.solver["approximate"]:
        run.note(
            f"The answer is approximate: it rests on {len(model.bag_keys):,} landmarks among "
            f"{len(model.trained):,} bags."
        )
    held_out = Labels(model.targets, model.held_out["actual"])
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
        "request": _request(catalog, labels, settings),
        "settings": _resolved(settings, trained),
        "held_out": grades(held_out, model.outcomes.calibrated(model.held_out["scores"])),
        "solver": trained.solver,
        "seconds": _seconds(run),
    }
    if latest is not None and latest.space.key == space.key and _same_recipe(last_entry, entry):
        return _result(run, latest.number, False, entry, trained.solver)
    run.confirm()
    number = Ledger(run.store, MODELS).append({**entry, "fit": models.put(run.store, model)})
    if (pin := models.pinned(run.store)) is not None:
        run.note(f"Model {pin} is pinned, and stays in service until it is unpinned.")
    return _result(run, number, True, entry, trained.solver)


def _latest(run: Run) -> tuple[Model | None, Document]:
    """The newest model and its entry, if it can be read."""
    number = Ledger(run.store, MODELS).head()
    try:
        return models.load(run.store, number), models.summary(run.store, number)
    except (DamagedError, InputError):
        return None, {}


def _request(catalog: Catalog, labels: Labels, settings: Settings) -> str:
    """A fingerprint of the labelled bags and of every setting that can change the answer."""
    rows = labels.labelled
    return fingerprint(
        catalog.bag_keys[rows],
        labels.matrix[rows],
        [(target.name, target.classes) for target in labels.targets],
        encoders.recipe(catalog.roles, settings.embedding),
        settings.regression.model_dump(
            exclude={"max_iterations", "preconditioner_rank"}, exclude_defaults=True
        ),
    )


def _same_recipe(first: Document, second: Document) -> bool:
    tuned = ("kernel", "length_scale", "ridge")
    return first["request"] == second["request"] and all(
        first["settings"][key] == second["settings"][key] for key in tuned
    )


def _resolved(settings: Settings, trained: Trained) -> Document:
    named, tuning = settings.embedding.embedding, trained.tuning
    return {
        "embedding": "auto" if named is None else named.name,
        "arguments": {} if named is None else records.describe_embedding(named)[1]["arguments"],
        "views": trained.model.space.weights(),
        "max_points": trained.model.space.encoder.max_points,
        "standardize": settings.embedding.standardize,
        "task": "classify"
        if all(target.classes for target in trained.model.targets)
        else "regress",
        "targets": [target.name for target in trained.model.targets],
        "kernel": tuning.kernel,
        "length_scale": tuning.length_scale,
        "ridge": tuning.ridge,
        "fit_intercept": settings.regression.fit_intercept,
        "solver": "landmarks" if trained.solver["approximate"] else "exact",
        "landmarks": len(trained.model.bag_keys) if trained.solver["approximate"] else None,
        "gram": trained.gram,
        "precision": trained.precision,
    }


def _seconds(run: Run) -> dict[str, float]:
    return {stage: run.seconds[stage] for stage in STAGES}


def _result(run: Run, number: int, created: bool, entry: Document, solver: Document) -> FitResult:
    computed = {
        "bags_embedded": len(run.embedded),
        **{k: run.computed[k] for k in ("tiles", "tiles_copied")},
    }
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
