"""The model in service, set against what has come since it was fitted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from distreg_dask.artifacts import models
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.models import Model
from distreg_dask.config import Checks
from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Labels, Target, as_text, is_given, target_columns
from distreg_dask.core.metrics.outcomes import score_targets
from distreg_dask.core.table import Table
from distreg_dask.errors import counted, listing
from distreg_dask.pipeline.embed.bags import embed_in_space, embeddable
from distreg_dask.pipeline.predict.predictor import Predictor
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_dask.refresh.arrivals import Skipped
from distreg_dask.workspace import Workspace

_SCORES = {"max_rmse": "rmse", "min_r2": "r2", "min_accuracy": "accuracy"}
_NAMED_BAGS = 20


@dataclass(frozen=True)
class Review:
    """How a model does on the bags that have arrived, changed or been labelled since its fit.

    Attributes
    ----------
    n_new, n_labelled : how many such bags there are, and how many of them have a label
    scores : by target, on those that have a label
    distance : the median distance to the nearest training bag, as a multiple of the usual one
    unusual : the share that is unlike any training bag
    unusual_bags : the ids of the farthest of those
    """

    model: int
    n_new: int
    n_labelled: int
    scores: dict[str, dict[str, Any]]
    distance: float
    unusual: float
    unusual_bags: list[str]

    def breaches(self, checks: Checks) -> list[str]:
        """A sentence for each limit that is passed."""
        found = []
        for key, subject, value in self._measures():
            limit = getattr(checks, key)
            if None not in (limit, value) and (value > limit if "max" in key else value < limit):
                found.append(f"{subject} is {value:.3g}, and checks.{key} is {limit:g}.")
        return found

    def idle(self, checks: Checks) -> list[str]:
        """The limits on scores that no target has, such as accuracy for numbers."""
        measured = {key for key, _, _ in self._measures()}
        limited = [key for key in _SCORES if getattr(checks, key) is not None]
        return [key for key in limited if self.scores and key not in measured]

    def _measures(self) -> Iterator[tuple[str, str, Any]]:
        labelled, new = (
            counted(self.n_labelled, "newly labelled bag"),
            counted(self.n_new, "new bag"),
        )
        for target, scores in self.scores.items():
            for key, name in _SCORES.items():
                if name in scores:
                    subject = f"The {name} of model {self.model} for {target!r} on {labelled}"
                    yield key, subject, scores[name]
        yield "max_distance", f"The median distance of {new} from the training bags", self.distance
        examples = listing(self.unusual_bags[:3])
        yield "max_unusual", f"The share of {new} that is unusual ({examples})", self.unusual


def skipping_breaches(checks: Checks, skipped: Skipped) -> list[str]:
    """The sentence on skipped files, if there are too many."""
    limit = checks.max_skipped_files
    if limit is None or len(skipped) <= limit:
        return []
    names = listing(entry["file"] for entry in skipped)
    return [
        f"The run skips {counted(len(skipped), 'file')} ({names}), and checks.max_skipped_files "
        f"is {limit}."
    ]


def review(run: Run, workspace: Workspace, catalog: Catalog) -> Review | None:
    """Try the model in service on the bags that are new to it, if there are both."""
    if not models.in_service(run.store):
        return None
    model = with_recovery(run, partial(models.load, run.store))
    catalog_rows = _new_places(
        catalog, model, models.summary(run.store, model.number)["next_ordinal"]
    )
    if not len(catalog_rows):
        return None

    run = replace(run, executor=workspace.executor(large=None))
    rows = with_recovery(run, partial(_scored, run, catalog, model, catalog_rows))
    fields = {target.name: catalog.fields[target.name][catalog_rows] for target in model.targets}
    labels, predicted = _aligned(model.targets, fields, model.outcomes.calibrated(rows["scores"]))
    novelty, nearest = model.outcomes.novelty, rows["nearest"]
    flagged = novelty.flag(nearest)
    farthest = np.argsort(-nearest)[: min(_NAMED_BAGS, int(flagged.sum()))]
    return Review(
        model=model.number,
        n_new=len(catalog_rows),
        n_labelled=int(labels.labelled.sum()),
        scores=score_targets(labels, predicted),
        distance=float(np.median(novelty.ratio(nearest))),
        unusual=float(flagged.mean()),
        unusual_bags=catalog.ids[catalog_rows[farthest]].tolist(),
    )


def _new_places(catalog: Catalog, model: Model, next_ordinal: int) -> Array:
    """A bag that was there at the fit, and still has no label, was accepted by that fit."""
    labelled = np.any([is_given(catalog.fields[target.name]) for target in model.targets], axis=0)
    unseen = labelled & ~np.isin(catalog.bag_keys, model.trained)
    new = np.flatnonzero(unseen | (catalog.ordinals >= next_ordinal))
    return np.intersect1d(new, embeddable(catalog, model.space.encoder))


def _scored(run: Run, catalog: Catalog, model: Model, catalog_rows: Array) -> Table:
    """Scores from stored embeddings, which the fit that follows finds ready."""
    embedding_index = run.stage(
        "embed", partial(embed_in_space, run, catalog, model.space, catalog_rows)
    )
    blocks = embedding_index.blocks(catalog.bag_keys[catalog_rows])

    def score() -> Table:
        with Predictor(run, model, catalog).scorer() as scorer:
            return Table.stack(
                list(run.map("Checking", scorer.score_block, blocks, map(len, blocks)))
            )

    return run.stage("check", score)


def _aligned(
    targets: tuple[Target, ...], fields: Mapping[str, Array], calibrated: Array
) -> tuple[Labels, Array]:
    """Labels and predictions in the same columns. A class that is new to the model has chance 0."""
    widened, actual, predicted = [], [], []
    for target, columns in target_columns(targets):
        column, given = fields[target.name], is_given(fields[target.name])
        values, wide = column[:, None], target
        if target.classes:
            text = as_text(column)
            wide = Target(target.name, tuple(dict.fromkeys([*target.classes, *text[given]])))
            values = np.equal(text[:, None], np.array(wide.classes, object))
        widened.append(wide)
        actual.append(np.where(given[:, None], values, np.nan))
        predicted.append(np.pad(calibrated[:, columns], [(0, 0), (0, wide.width - target.width)]))
    return Labels(tuple(widened), np.hstack(actual)), np.hstack(predicted)
