"""The model in service, set against what has come since it was fitted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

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
from distreg_dask.refresh.changes import Batch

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
        """Return a sentence for each limit that these figures pass."""
        found = []
        for key, subject, value in self._measures():
            limit = getattr(checks, key)
            if None not in (limit, value) and (value > limit if "max" in key else value < limit):
                found.append(f"{subject} is {value:.3g}, and checks.{key} is {limit:g}.")
        return found

    def idle(self, checks: Checks) -> list[str]:
        """Return the limits on scores that no target has, such as accuracy for numbers."""
        measured = {name for scores in self.scores.values() for name in scores}
        limited = [key for key in _SCORES if getattr(checks, key) is not None]
        return [key for key in limited if self.scores and _SCORES[key] not in measured]

    def _measures(self) -> Iterator[tuple[str, str, Any]]:
        labelled = counted(self.n_labelled, "newly labelled bag")
        for target, scores in self.scores.items():
            for key, name in _SCORES.items():
                subject = f"The {name} of model {self.model} for {target!r} on {labelled}"
                yield key, subject, scores.get(name)
        new, examples = counted(self.n_new, "new bag"), listing(self.unusual_bags[:3])
        yield "max_distance", f"The median distance of {new} from the training bags", self.distance
        yield "max_unusual", f"The share of {new} that is unusual ({examples})", self.unusual


@dataclass(frozen=True, eq=False)
class ModelPredictions:
    """A model's predictions for the bags at some increasing `catalog_rows`.

    Attributes
    ----------
    predicted : (n, width) numbers and class probabilities
    nearest : each bag's squared distance to the nearest training bag
    """

    catalog: Catalog
    model: Model
    catalog_rows: Array
    predicted: Array
    nearest: Array

    @classmethod
    def of(cls, run: Run, catalog: Catalog, model: Model, catalog_rows: Array) -> ModelPredictions:
        """Predict from stored embeddings, which the fit that follows finds ready."""
        rows = with_recovery(run, partial(_scored, run, catalog, model, catalog_rows))
        predicted = model.outcomes.calibrated(rows["scores"])
        return cls(catalog, model, catalog_rows, predicted, rows["nearest"])

    def review(self, batch: Batch | None = None) -> Review:
        """Return the figures on one batch, or on all the bags together."""
        batch = batch or Batch([], self.catalog_rows, self.catalog_rows)
        n_labelled, scores = self._scores(batch.label_rows)
        novelty = self._novelty(batch.point_rows) if len(batch.point_rows) else (0.0, 0.0, [])
        return Review(self.model.number, len(batch.point_rows), n_labelled, scores, *novelty)

    def failures(self, batches: Sequence[Batch], checks: Checks) -> Iterator[tuple[Batch, str]]:
        """Yield a batch and a sentence for each limit that it passes.

        A batch that is too small to be judged alone is measured together with those of its version
        that have passed, and takes the blame alone.
        """
        if all(getattr(checks, key) is None for key in (*_SCORES, "max_distance", "max_unusual")):
            return
        passed: list[Batch] = []
        for batch in batches:
            others = [other for other in passed if other.version == batch.version]
            measured = Batch.pooled([batch, *others]) if batch.is_small else batch
            sentences = self.review(measured).breaches(checks)
            for sentence in sentences:
                yield batch, f"In {batch.name}: {sentence[0].lower()}{sentence[1:]}"
            passed += [] if sentences else [batch]

    def _scores(self, catalog_rows: Array) -> tuple[int, dict[str, dict[str, Any]]]:
        """Return how many of some bags have a label, and the scores on those."""
        targets, predicted = self.model.targets, self.predicted[self._places(catalog_rows)]
        fields = {target.name: self.catalog.fields[target.name][catalog_rows] for target in targets}
        labels, predicted = _aligned(targets, fields, predicted)
        return int(labels.labelled.sum()), score_targets(labels, predicted)

    def _novelty(self, catalog_rows: Array) -> tuple[float, float, list[str]]:
        """Return a `Review`'s ``distance``, ``unusual`` and ``unusual_bags`` for some bags."""
        novelty, nearest = self.model.outcomes.novelty, self.nearest[self._places(catalog_rows)]
        flagged = novelty.flag(nearest)
        farthest = np.argsort(-nearest)[: min(_NAMED_BAGS, int(flagged.sum()))]
        ids = self.catalog.ids[catalog_rows[farthest]].tolist()
        return float(np.median(novelty.ratio(nearest))), float(flagged.mean()), ids

    def _places(self, catalog_rows: Array) -> Array:
        places: Array = np.searchsorted(self.catalog_rows, catalog_rows)
        return places


def new_rows(catalog: Catalog, model: Model, next_ordinal: int, relabelled: Array) -> Array:
    """Return the rows of the bags that a model can predict, and has not seen as they are now.

    A bag that was there at the fit, and still has no label, was accepted by that fit.
    """
    labelled = np.any([is_given(catalog.fields[target.name]) for target in model.targets], axis=0)
    unseen = labelled & (relabelled | ~np.isin(catalog.bag_keys, model.trained))
    new = np.flatnonzero(unseen | (catalog.ordinals >= next_ordinal))
    return np.intersect1d(new, embeddable(catalog, model.space.encoder))


def _scored(run: Run, catalog: Catalog, model: Model, catalog_rows: Array) -> Table:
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
    """Return labels and predictions in the same columns. A class new to the model has chance 0."""
    widened, actual, predicted = [], [], []
    for target, columns in target_columns(targets):
        column, given = fields[target.name], is_given(fields[target.name])
        values, wide = column[:, None], Target(target.name)
        if target.classes:
            text = as_text(column)
            wide = Target(target.name, tuple(dict.fromkeys([*target.classes, *text[given]])))
            values = np.equal(text[:, None], np.array(wide.classes, object))
        widened.append(wide)
        actual.append(np.where(given[:, None], values, np.nan))
        predicted.append(np.pad(calibrated[:, columns], [(0, 0), (0, wide.width - target.width)]))
    return Labels(tuple(widened), np.hstack(actual)), np.hstack(predicted)
