"""A new model, set against the one in service before it may take its place."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distreg_dask.artifacts import models
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.artifacts.models import Model
from distreg_dask.config import Checks
from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Target, as_text, is_given, target_columns
from distreg_dask.core.table import positions
from distreg_dask.pipeline.embed.bags import embeddable
from distreg_dask.pipeline.run import Run
from distreg_dask.refresh.changes import FEW_BAGS, changed, earlier_catalog
from distreg_dask.refresh.checks import ModelPredictions

_SAMPLED_BAGS = 2000
# Errors below these shares of a target's deviation count as equal. Classes that are well apart
# have errors near 0, whose ratio means nothing.
_LEAST_ERROR_OF_NUMBERS, _LEAST_ERROR_OF_CLASSES = 1e-6, 0.1


@dataclass(frozen=True)
class Candidate:
    """How a new model compares with the one in service, for each target that they share.

    Attributes
    ----------
    model, against : the numbers of the new model and of the one in service
    prediction_shift : the root mean square difference between their predictions for the study's
        bags, in standard deviations of the labels that the one in service was fitted on
    degradation : the new model's error over the other's, on bags that both predict without having
        seen their labels. A target with too few such bags is left out.
    held : whether a breach keeps it out of service
    """

    model: int
    against: int
    prediction_shift: dict[str, float]
    degradation: dict[str, float]
    held: bool = False

    def failures(self, checks: Checks) -> Iterator[str]:
        """Yield a sentence for each limit that is passed."""
        for target, value in self.prediction_shift.items():
            if (limit := checks.max_prediction_shift) is not None and value > limit:
                yield (
                    f"Model {self.model} moves the predictions of model {self.against} for "
                    f"{target!r} by {value:.3g} standard deviations, and "
                    f"checks.max_prediction_shift is {limit:g}."
                )
        for target, value in self.degradation.items():
            if (limit := checks.max_degradation) is not None and value > limit:
                yield (
                    f"The error of model {self.model} for {target!r} is {value:.3g} times that of "
                    f"model {self.against}, and checks.max_degradation is {limit:g}."
                )


def compare(run: Run, catalog: Catalog, new: Model, old: Model) -> Candidate:
    """Measure a `new` model against the `old` one, on the bags of a catalog."""
    usable = np.intersect1d(
        embeddable(catalog, new.space.encoder), embeddable(catalog, old.space.encoder)
    )
    kinds = {(target.name, bool(target.classes)) for target in old.targets}
    shared = [target for target in new.targets if (target.name, bool(target.classes)) in kinds]
    if not (shared and len(usable)):
        return Candidate(new.number, old.number, {}, {})

    sample = np.sort(in_random_order(catalog, usable, seed=0)[:_SAMPLED_BAGS])
    held_out = np.intersect1d(positions(new.held_out["bag_keys"], catalog.bag_keys), usable)
    new_trial = ModelPredictions.of(run, catalog, new, sample)
    old_trial = ModelPredictions.of(run, catalog, old, np.union1d(sample, held_out))
    earlier = earlier_catalog(run.store, catalog, models.summary(run.store, old.number)["version"])
    shift, degradation = {}, {}
    for target in shared:
        columns = _Columns.of(target, catalog, new, old)
        before = columns.predicted(old_trial, sample)
        shift[target.name] = _rms(columns.predicted(new_trial, sample) - before) / columns.deviation
        if earlier is not None and (
            ratios := [*_ratios(columns, new, old_trial, earlier, held_out)]
        ):
            degradation[target.name] = max(ratios)
    return Candidate(new.number, old.number, shift, degradation)


@dataclass(frozen=True)
class _Columns:
    """One target's values as columns that two models share: a number, or every class of either.

    `deviation` is the labels' standard deviation, over all the columns together.
    """

    target: Target
    deviation: float

    @classmethod
    def of(cls, target: Target, catalog: Catalog, new: Model, old: Model) -> _Columns:
        if target.classes:
            labels = as_text(catalog.fields[target.name])
            classes = [*_find(old, target.name)[0].classes, *target.classes, *labels[labels != ""]]
            target = Target(target.name, tuple(dict.fromkeys(classes)))
        # Constant labels have no deviation, and then the new model's labels give the scale.
        found = ((model, *_find(model, target.name)) for model in (old, new))
        samples = (own.in_own_units(m.held_out["actual"][:, place]) for m, own, place in found)
        deviations = (
            float(np.nanvar(labels, axis=0).sum() ** 0.5)
            for labels in samples
            if np.nanmax(labels) > np.nanmin(labels)
        )
        return cls(target, next(deviations, 1.0))

    def actual(self, catalog: Catalog, catalog_rows: Array) -> Array:
        """Return the labels of some bags."""
        labels = catalog.fields[self.target.name][catalog_rows]
        if not self.target.classes:
            return labels[:, None]
        one_hot: Array = as_text(labels)[:, None] == np.array(self.target.classes, object)
        return one_hot.astype(float)

    def predicted(self, trial: ModelPredictions, catalog_rows: Array) -> Array:
        """Return a trial's predictions for some of its bags."""
        places = np.searchsorted(trial.catalog_rows, catalog_rows)
        return self._widened(trial.model, trial.predicted[places])

    def held_out(self, model: Model, bag_keys: Array) -> Array:
        """Return the predictions that a model's fit made for some bags without their labels."""
        rows = positions(bag_keys, model.held_out["bag_keys"])
        scores, actual = (model.held_out[name][rows] for name in ("scores", "actual"))
        scores = actual + model.space.geometry.optimism * (scores - actual)
        return self._widened(model, model.outcomes.calibrated(scores))

    def _widened(self, model: Model, calibrated: Array) -> Array:
        own, columns = _find(model, self.target.name)
        values = np.zeros((len(calibrated), self.target.width))
        places = [self.target.classes.index(name) for name in own.classes] or [0]
        values[:, places] = calibrated[:, columns]
        return values


def _ratios(
    columns: _Columns, new: Model, old_trial: ModelPredictions, earlier: Catalog, held_out: Array
) -> Iterator[float]:
    """Yield the ratio of the two models' errors on each kind of bag, if there are enough of it.

    Of the bags that the new fit `held_out`, the old model either never had a label, or may have
    held them out too. The kinds are kept apart because wrong labels among the first give both
    models errors so large that they would hide the harm done to the second.
    """
    catalog, old, name = old_trial.catalog, old_trial.model, columns.target.name
    rows = held_out[is_given(catalog.fields[name][held_out])]
    had_label = earlier.ids[is_given(earlier.fields[name])]
    fresh = rows[positions(catalog.ids[rows], had_label) < 0]
    if catalog.roles.time:  # The old model has seen later bags than the fit that held these out.
        fresh = fresh[:0]
    elif group := catalog.roles.group:  # The new model's errors are on groups that it never saw.
        groups = catalog.fields[group]
        fresh = fresh[positions(groups[fresh], groups[positions(catalog.ids, had_label) >= 0]) < 0]
    rows = rows[~changed(catalog, earlier, [name])[rows]]
    known = rows[np.isin(catalog.bag_keys[rows], old.held_out["bag_keys"])]

    least = _LEAST_ERROR_OF_CLASSES if columns.target.classes else _LEAST_ERROR_OF_NUMBERS

    def ratio(rows: Array, before: Array) -> float:
        after, actual = columns.held_out(new, catalog.bag_keys[rows]), columns.actual(catalog, rows)
        floor = least * columns.deviation
        return max(_rms(after - actual), floor) / max(_rms(before - actual), floor)

    if len(fresh) >= FEW_BAGS:
        yield ratio(fresh, columns.predicted(old_trial, fresh))
    if len(known) >= FEW_BAGS:
        yield ratio(known, columns.held_out(old, catalog.bag_keys[known]))


def _find(model: Model, name: str) -> tuple[Target, slice]:
    return next(pair for pair in target_columns(model.targets) if pair[0].name == name)


def _rms(differences: Array) -> float:
    return float(np.sqrt((differences**2).sum(axis=1).mean()))
