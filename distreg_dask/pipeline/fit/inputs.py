"""What a fit is given: the labels that it will use, and the settings that a model was asked for."""

from distreg_dask.artifacts import keys, models
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.models import Model
from distreg_dask.core.labels import Labels
from distreg_dask.errors import InputError, counted, listing, suggestion
from distreg_dask.pipeline.embed import encoders
from distreg_dask.pipeline.embed.bags import has_covariates
from distreg_dask.pipeline.fit.labelling import transformed, with_design
from distreg_dask.pipeline.run import Run
from distreg_dask.settings import Settings
from distreg_storage import DamagedError, Ledger, Store

# These settings say how a model is reached, and not what it is.
_SAME_KIND = {"max_iterations", "preconditioner_rank", "tolerance", "precision", "retune"}


def labels_of(catalog: Catalog, settings: Settings) -> Labels:
    """Return the labels that a fit would use. Raises if they, or the covariates, are missing."""
    schema, fields, given = catalog.roles, catalog.fields, settings.regression
    if not len(catalog):
        raise InputError("The study has no bags. Add some with `distreg add`.")
    if not schema.targets:
        raise InputError(
            "The study has no targets. Add labels with --targets FILE. If they are a column of the "
            "points, which was taken for a feature, start a new study with --target COLUMN."
        )
    for name in given.target:
        if name not in schema.targets:
            raise InputError(f"There is no target {name!r}. {suggestion(name, schema.targets)}")
    waiting = catalog.waiting
    if waiting.any() and (labelled := catalog.labelled).any() and waiting[labelled].all():
        raise InputError(
            "Every labelled bag waits for its window to close, or has fewer points than "
            "--min-points. Add data when a window is over, or lower that limit with `distreg add`."
        )
    names = given.target or schema.targets
    labels = Labels.of({name: catalog.usable(name) for name in names}, given.task, schema.orders)
    labels = transformed(labels, catalog, given.target_transform)
    labels = with_design(labels, catalog, given.class_weight)
    covariates = encoders.used_columns(schema, settings.embedding.ignore).covariates
    complete = has_covariates(fields, covariates, schema, len(catalog))
    if len(incomplete := catalog.ids[labels.labelled & ~complete]):
        raise InputError(
            f"A covariate is missing for {counted(len(incomplete), 'labelled bag')} "
            f"({listing(incomplete)}). Add it with --targets, or leave it out with --ignore."
        )
    return labels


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
