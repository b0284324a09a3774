"""What a fit is given: the labels that it will use, and the settings that a model was asked for."""

from collections.abc import Mapping

import numpy as np

from distreg_dask.artifacts import keys, models
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.models import Model
from distreg_dask.core.labels import Labels, target_columns
from distreg_dask.core.tails import clip_wild_labels
from distreg_dask.errors import InputError, counted, listing, suggestion
from distreg_dask.pipeline.embed import encoders
from distreg_dask.pipeline.embed.bags import has_covariates
from distreg_dask.pipeline.run import Run
from distreg_dask.settings import Settings
from distreg_storage import DamagedError, Ledger, Store

# These settings say how a model is reached, and not what it is.
_SAME_KIND = {"max_iterations", "preconditioner_rank", "tolerance", "precision", "retune"}


def labels_of(catalog: Catalog, settings: Settings) -> Labels:
    """Return the labels that a fit would use. Raises if they, or the covariates, are missing."""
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
    labels = _transformed(labels, catalog, settings.regression.target_transform)
    covariates = encoders.used_columns(schema, settings.embedding.ignore).covariates
    complete = has_covariates(fields, covariates, schema, len(catalog))
    if len(incomplete := catalog.ids[labels.labelled & ~complete]):
        raise InputError(
            f"A covariate is missing for {counted(len(incomplete), 'labelled bag')} "
            f"({listing(incomplete)}). Add it with --targets, or leave it out with --ignore."
        )
    return labels


def _transformed(labels: Labels, catalog: Catalog, asked: str | Mapping[str, str] | None) -> Labels:
    if asked in (None, "none"):
        return labels
    numeric = [target.name for target in labels.targets if not target.classes]
    transforms = dict.fromkeys(numeric, asked) if isinstance(asked, str) else asked or {}
    if not numeric:
        raise InputError("Classes cannot be transformed. Leave out --target-transform.")
    unfitted = set(catalog.roles.targets) - {target.name for target in labels.targets}
    for name in transforms.keys() - {*numeric, *unfitted}:
        raise InputError(
            f"regression.target_transform names {name!r}, which is not a numeric target. "
            f"{suggestion(name, numeric)}"
        )
    result = labels.transformed({name: f for name, f in transforms.items() if f != "none"})
    for target, columns in target_columns(result.targets):
        before, after = (each.matrix[:, columns.start] for each in (labels, result))
        if (lost := np.isnan(after) & ~np.isnan(before)).any():
            raise InputError(
                f"The target {target.name!r} has no {target.transform} in "
                f"{counted(int(lost.sum()), 'bag')} ({listing(catalog.ids[lost])}), where it goes "
                f"down to {before[lost].min():g}. Correct those labels, or give --target-transform "
                f"{'log1p' if before[lost].min() == 0 else 'arcsinh'}."
            )
    return result


def warn_of_wild_labels(run: Run, catalog: Catalog, labels: Labels) -> None:
    """Name the bags whose labels lie so far from the rest that they may be mistakes."""
    for target, columns in target_columns(labels.targets):
        column = labels.matrix[:, columns.start]
        if (wild := np.abs(column - clip_wild_labels(column)) > 0).any():
            values = target.in_own_units(column)
            rest = values[~wild & ~np.isnan(column)]
            run.warn(
                f"The target {target.name!r} lies far outside its usual range, of {rest.min():.4g} "
                f"to {rest.max():.4g}, in {counted(int(wild.sum()), 'bag')} "
                f"({listing(catalog.ids[wild])}). The search clips those labels, but the "
                "model is fitted to them. Correct them, or if they are right try "
                "--target-transform."
            )


def request_of(catalog: Catalog, labels: Labels, settings: Settings) -> str:
    """Return the fingerprint of a fit's inputs, which a model's entry keeps as ``request``."""
    rows, recipe = labels.labelled, encoders.recipe(catalog.roles, settings.embedding)
    return keys.fit_request(recipe, catalog.bag_keys[rows], labels[rows], settings.regression)


def note_change_of_kind(run: Run, settings: Settings) -> None:
    """Offer ``--like`` if a fit is given no settings, and the newest model was given some."""
    given, number = settings.given(), Ledger(run.store, keys.MODELS).head()
    if given["embedding"] or given["regression"].keys() - _SAME_KIND or not number:
        return
    try:
        entry = models.summary(run.store, number)
    except (DamagedError, InputError):
        return
    named = entry["settings"]["embedding"]
    asked = {} if named == "auto" else {"embedding": named}
    asked |= entry["asked"]["embedding"] | entry["asked"]["regression"]
    if terms := [f"{key} = {value}" for key, value in asked.items() if key not in _SAME_KIND]:
        run.note(
            f"Model {number} was fitted with {', '.join(terms)}. This fit was given no settings, "
            f"so the model changes kind. To keep those settings, fit with --like {number}."
        )


def settings_of(store: Store, model: Model) -> Settings:
    """Return the settings that a model was asked for, with ``auto`` where it was left to choose."""
    asked, views = models.summary(store, model.number)["asked"], model.space.encoder.views
    name = views["embedding"].embedding if "embedding" in views else "auto"
    return Settings.from_sections(asked, {"embedding": {"name": name}})
