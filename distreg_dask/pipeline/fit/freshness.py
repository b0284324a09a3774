"""Deciding which frozen choices a fit keeps, and recording the evidence for later decisions."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial, reduce
from operator import add

import numpy as np

from distreg_dask.artifacts import catalogs, choices, keys, models
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.choices import FrozenSpace, Space, Tuning, TuningStore
from distreg_dask.artifacts.evidence import ColumnRecord, SeenBags, labelled_rows
from distreg_dask.core.arrays import Array
from distreg_dask.core.column_statistics import BagStatistics
from distreg_dask.core.durations import in_words
from distreg_dask.core.labels import Labels, transforms_of
from distreg_dask.core.table import is_among
from distreg_dask.errors import InputError, listing
from distreg_dask.pipeline.embed import encoders
from distreg_dask.pipeline.fit.labelling.changes import (
    describe_field_change,
    describe_removals,
    describe_turnover,
)
from distreg_dask.pipeline.run import Run
from distreg_dask.settings import Settings
from distreg_storage import DamagedError, Ledger


@dataclass(frozen=True, eq=False)
class KeptChoices:
    """The frozen choices that a fit keeps. It has to make those that are None.

    Attributes
    ----------
    stale : whether a choice is made again because the data has changed
    notes : sentences for the user, on why a choice is made again or on those that are kept
    """

    space: Space | None = None
    tuning: Tuning | None = None
    stale: bool = False
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Freshness:
    """Compares the data with the evidence of what the frozen choices were made from.

    `decide` writes nothing, and reads the points only of bags that no fit has measured yet.
    """

    run: Run
    catalog: Catalog
    labels: Labels
    settings: Settings
    _unsaved: dict[str, SeenBags | ColumnRecord] = field(default_factory=dict)

    @property
    def targets(self) -> tuple[str, ...]:
        """The names of the fit's targets."""
        return tuple(target.name for target in self.labels.targets)

    @property
    def basis(self) -> str:
        """A fingerprint of the bags and labels that choices would now be made from."""
        rows, effort = self.labels.labelled, self.settings.regression.effort
        return keys.search_basis(self.catalog.bag_keys[rows], self.labels[rows], effort)

    @property
    def terms(self) -> dict[str, str]:
        """How the labels are used, where that is not plainly. A choice holds only on its terms."""
        roles, transforms = self.catalog.roles, transforms_of(self.labels.targets)
        terms = {
            "the column of groups": roles.group,
            "the column of the bags' weights": roles.bag_weight,
            "the column of times": roles.time,
            "the classes' weights": self.settings.regression.class_weight,
            **{f"the transform of {name!r}": function for name, function in transforms.items()},
        }
        return {name: json.dumps(value, sort_keys=True) for name, value in terms.items() if value}

    def tunings(self, space: Space) -> TuningStore:
        """Return the store of the tunings of a space for these targets, on these terms."""
        given = self.settings.regression
        return TuningStore(self.run.store, space, self.labels.targets, given, self.terms)

    def decide(self, retune: bool = False) -> KeptChoices:
        """Return the choices that still hold. With `retune`, only those made on this data do."""
        store, count = self.run.store, int(self.labels.labelled.sum())
        recipe = encoders.recipe(self.catalog.roles, self.settings.embedding)
        frozen = choices.frozen_space(store, recipe)
        if frozen is not None and frozen.outgrown(count):
            reason = f"the labelled bags have doubled, from {frozen.n_bags:,} to {count:,}"
            return KeptChoices(stale=True, notes=(_explain("the settings", reason),))
        if frozen is None or (retune and frozen.basis != self.basis):
            return KeptChoices()
        if not retune and (why := self._stale_space(frozen)):
            return KeptChoices(stale=True, notes=(_explain("the settings", why),))

        space, notes = frozen.space, tuple[str, ...]()
        if self.settings.embedding.embedding is None and set(self.targets) - set(frozen.targets):
            if space.geometry.learned:  # Columns that the new targets need may have no weight.
                reason = f"the targets have changed from {listing(frozen.targets)}"
                return KeptChoices(stale=True, notes=(_explain("the settings", reason),))
            notes = (
                f"The views were chosen for {listing(frozen.targets)}. Use --retune to choose "
                f"them for {listing(self.targets)}.",
            )
        tuning = self.tunings(space).find(strictly=retune)
        if tuning is None or (retune and tuning.basis != self.basis):
            return KeptChoices(space, notes=notes)
        if not retune and (why := self._stale_tuning(space, tuning)):
            return KeptChoices(
                space, stale=True, notes=(_explain(self._auto_hyperparameters, why), *notes)
            )
        return KeptChoices(space, tuning, notes=notes)

    def holds(self) -> bool:
        """Return whether a fit would keep the frozen choices. Damaged ones count as not kept."""
        try:
            return not self.decide().stale
        except DamagedError:
            return False

    def save(self) -> None:
        """Store what `decide` has measured, so that no later fit measures it again."""
        for key, record in self._unsaved.items():
            record.write(self.run.store, key)

    def record(self, space: Space, statistics: BagStatistics | None = None) -> None:
        """Store the evidence for a new tuning or, with its bags' `statistics`, a new space."""
        store, prefix = self.run.store, keys.evidence_prefix(space.name, self.basis)
        seen = _seen(self.catalog, space, self.targets, catalogs.now())
        seen.write(store, keys.seen_key(prefix, self.targets))
        if statistics is not None:
            measured = self.catalog.bag_keys[self.labels.labelled]
            ColumnRecord(statistics.summary(), measured, statistics).write(store, prefix)

    @property
    def _auto_hyperparameters(self) -> str:
        """The hyperparameters that the user left at ``auto``, as a phrase for a message."""
        given = self.settings.regression
        parts = {"kernel": given.kernel, "length scale": given.length_scale, "ridge": given.ridge}
        names = [f"the {name}" for name, value in parts.items() if value is None]
        return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))

    def _stale_space(self, frozen: FrozenSpace) -> str | None:
        # A space is judged on its own targets, whichever ones this fit has.
        space, targets, asked = frozen.space, frozen.targets, self.settings.embedding
        if not set(targets) <= set(self.catalog.roles.targets):
            return f"the study no longer has the target {listing(targets)}"
        then, now = self._then_and_now(space, frozen.basis, targets)
        reason = self._describe_age(then, now) or self._column_change(frozen, then, now)
        reason = reason or describe_turnover(then, now)
        reason = reason or describe_field_change(then, now, _covariates(space), "covariate")
        if asked.embedding is None or asked.max_points == "auto" or len(space.encoder.views) > 1:
            reason = reason or describe_field_change(then, now, targets, "target")
            reason = reason or describe_removals(then, now) or self._change_of_terms(frozen)
        return reason

    def _change_of_terms(self, frozen: FrozenSpace) -> str | None:
        changed = sorted({name for name, _ in self.terms.items() ^ frozen.terms.items()})
        return f"there has been a change in {' and in '.join(changed)}" if changed else None

    def _stale_tuning(self, space: Space, tuning: Tuning) -> str | None:
        if not self._auto_hyperparameters:
            return None
        then, now = self._then_and_now(space, tuning.basis, self.targets)
        reason = self._describe_age(then, now) or describe_turnover(then, now)
        reason = reason or describe_removals(then, now)
        return reason or describe_field_change(then, now, self.targets, "target")

    def _describe_age(self, then: SeenBags, now: SeenBags) -> str | None:
        period = self.settings.regression.retune
        age = datetime.fromisoformat(now.created) - datetime.fromisoformat(then.created)
        if period is None or age < period or then.same_as(now):
            return None
        return f"{in_words(age)} went by, and retune is {in_words(period)}"

    def _then_and_now(
        self, space: Space, basis: str, targets: Sequence[str]
    ) -> tuple[SeenBags, SeenBags]:
        now = _seen(self.catalog, space, targets, catalogs.now())
        key = keys.seen_key(keys.evidence_prefix(space.name, basis), targets)
        if (then := SeenBags.read(self.run.store, key)) is None:
            then = self._unsaved[key] = self._last_fitted(space, targets) or now
        return then, now

    def _last_fitted(self, space: Space, targets: Sequence[str]) -> SeenBags | None:
        """Return the bags of the last model in a space, which stand in for missing evidence."""
        store = self.run.store
        for number in reversed(Ledger(store, keys.MODELS).numbers()):
            with suppress(DamagedError, InputError):
                entry = models.summary(store, number)
                same_targets = entry["settings"]["targets"] == list(targets)
                if same_targets and models.load(store, number).space.name == space.name:
                    catalog = catalogs.load(store, entry["version"])
                    return _seen(catalog, space, targets, entry["created"])
        return None

    def _column_change(self, frozen: FrozenSpace, then: SeenBags, now: SeenBags) -> str | None:
        run, catalog, scaling = self.run, self.catalog, frozen.space.encoder.points
        prefix = keys.evidence_prefix(frozen.space.name, frozen.basis)
        record = ColumnRecord.read(run.store, prefix)
        if not len(now) or (record is None and then.same_as(now)):
            return None
        rows = labelled_rows(catalog, frozen.targets)
        bag_keys = catalog.bag_keys[rows]
        measure = partial(encoders.measure_bags, run, catalog, scaling)
        if record is None:
            statistics = run.stage("embed", partial(measure, rows))
            record = self._unsaved[prefix] = self._first_record(frozen, bag_keys, statistics)
        elif not np.array_equal(record.measured, bag_keys):
            parts = [record.statistics[is_among(record.statistics.bag_keys, bag_keys)]]
            if len(arrivals := rows[~is_among(bag_keys, record.measured)]):
                parts.append(run.stage("embed", partial(measure, arrivals)))
            record = replace(record, measured=bag_keys, statistics=reduce(add, parts))
            self._unsaved[prefix] = record
        change = record.statistics.change_since(record.then, scaling.numeric, list(scaling.levels))
        return change and f"the column {change}"

    def _first_record(
        self, frozen: FrozenSpace, bag_keys: Array, statistics: BagStatistics
    ) -> ColumnRecord:
        """Estimate a missing record from the space's scaling and from its remaining bags."""
        scaling = frozen.space.encoder.points
        old = statistics[keys.split_bag_keys(statistics.bag_keys)[0] < frozen.next_ordinal]
        if self.settings.embedding.standardize:
            # A scaling gives a constant column the scale 1, which a column that varies may have.
            constant = (scaling.scale == 1) & (old.summary().deviation == 0)
            then = old.summary(scaling.mean, np.where(constant, 0.0, scaling.scale))
        else:
            then = (old if len(old) else statistics).summary()
        return ColumnRecord(then, bag_keys, statistics)


def _covariates(space: Space) -> list[str]:
    return [*space.encoder.covariates.numeric, *space.encoder.covariates.levels]


def _seen(catalog: Catalog, space: Space, targets: Sequence[str], created: str) -> SeenBags:
    return SeenBags.of(catalog, targets, _covariates(space), created)


def _explain(what: str, reason: str) -> str:
    return f"Choosing {what} again: since the last choice, {reason}."
