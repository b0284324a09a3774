"""The gate before service: check each delivery, fit, check the new model, and only then serve it.

What has changed is always counted from the last version of the data that was accepted. A breach is
therefore found again by every run, until its cause has gone or a person has settled it.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from distreg_dask.artifacts import catalogs, models, service
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.models import Model
from distreg_dask.artifacts.service import Breach, Service
from distreg_dask.config import Config
from distreg_dask.core.labels import is_given
from distreg_dask.core.table import positions
from distreg_dask.errors import InputError, listing
from distreg_dask.pipeline.fit.driver import FitResult, make_model, serve, up_to_date
from distreg_dask.pipeline.fit.inputs import labels_of, request_of
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_dask.refresh.candidates import Candidate, compare
from distreg_dask.refresh.changes import batches, changed, earlier_catalog
from distreg_dask.refresh.checks import ModelPredictions, Review, new_rows
from distreg_dask.refresh.deliveries import Delivery, deliveries_since, held_files
from distreg_dask.settings import RegressionSettings
from distreg_dask.workspace import Workspace


@dataclass(frozen=True)
class Verdict:
    """What the gate found and did. `Refresh` describes the attributes."""

    fit: FitResult | None = None
    review: Review | None = None
    candidate: Candidate | None = None
    breaches: list[str] = field(default_factory=list)
    model: int | None = None


def check_and_serve(workspace: Workspace, config: Config, may_fit: bool) -> Verdict:
    """Take the newest version of the data as far towards service as the checks allow."""
    with workspace.open_for_ingest() as (run, _):
        catalog, state = catalogs.load(run.store), service.read(run.store)
        gate = _Gate(workspace, run, config, catalog, state)
        reasons = [entry["reason"] for entry in held_files(catalog)]
        review, breaches = gate.check_deliveries()
        candidate, standing = gate.check_held_candidate()
        breaches += standing

        fitted = None
        if may_fit and gate.can_fit() and not (reasons or breaches):
            fitted = gate.fit()
            candidate, breaches = gate.check_candidate(fitted.model, catalog.version)
            if not breaches:
                serve(run, fitted.model, catalog.version)

        def record(newest: Service) -> Service:
            # What another process has served or accepted meanwhile outranks these findings.
            overtaken = (newest.model, newest.accepted) != (state.model, state.accepted)
            found = newest.breaches if overtaken else breaches
            return replace(newest, breaches=found, held_files=reasons)

        run.confirm()
        service.update(run.store, record)
        sentences = [*reasons, *(f"{b.sentence} {_remedies(b)}" for b in breaches)]
        return Verdict(fitted, review, candidate, sentences, models.in_service(run.store) or None)


@dataclass(frozen=True, eq=False)
class _Gate:
    """The steps of one run. They count their work together, since the checks embed bags."""

    workspace: Workspace
    run: Run
    config: Config
    catalog: Catalog
    state: Service

    def check_deliveries(self) -> tuple[Review | None, list[Breach]]:
        """Try the model in service on the bags that are new to it, if there are both."""
        if (model := self._load_model_in_service()) is None:
            return None, []
        catalog, checks = self.catalog, self.config.checks
        entry, names = models.summary(self.run.store, model.number), [t.name for t in model.targets]
        is_current = (model.number, catalog.version) == (self.state.model, self.state.version)
        fitted_on = None if is_current else self._earlier(entry["version"])
        relabelled = np.zeros(len(catalog), bool)
        if fitted_on is not None:
            relabelled = changed(catalog, fitted_on, names)
        rows = new_rows(catalog, model, entry["next_ordinal"], relabelled)
        if not len(rows):
            return None, []

        trial = ModelPredictions.of(self._working(), catalog, model, rows)
        review = trial.review()
        for key in review.idle(checks):
            self.run.warn(f"checks.{key} limits nothing, since no target has that score.")
        if (accepted := self._earlier(self.state.accepted)) is not None:
            rows = rows[changed(catalog, accepted, names)[rows]]
        judged = batches(catalog, deliveries_since(catalog, self.state.accepted), rows)
        return review, [
            Breach(sentence, catalog.version, _blamed(batch.deliveries), not batch.deliveries)
            for batch, sentence in trial.failures(judged, checks)
        ]

    def check_held_candidate(self) -> tuple[Candidate | None, list[Breach]]:
        """Check the held candidate again, so that later deliveries cannot dilute its breach."""
        held = next((breach for breach in self.state.breaches if breach.candidate), None)
        if held is None or held.candidate is None or self._is_outdated(held.candidate):
            return None, []
        return self.check_candidate(held.candidate, held.version)

    def can_fit(self) -> bool:
        """Return whether there are enough labels for a fit, and say so if there are not."""
        catalog = self.catalog
        if len(catalog) and not catalog.roles.targets and self.config.reading.targets is None:
            self.run.warn(
                "The study has no target, so no model is fitted. Set data.targets to a table of "
                "labels. If they are a column of the points, set data.target and start a new study."
            )
            return False
        if not (enough := _has_labels(catalog, self.config.settings.regression)):
            self.run.note("There are too few labelled bags to fit a model as yet.")
        return enough

    def fit(self) -> FitResult:
        """Make a model of the very version that was checked, unless the study has one."""
        settings = self.config.settings
        return up_to_date(self.run, self.catalog, settings) or make_model(
            self._working(), self.catalog, settings
        )

    def check_candidate(self, number: int, version: int) -> tuple[Candidate | None, list[Breach]]:
        """Compare the model of some `version` of the data with the one in service."""
        catalog, state, checks = self.catalog, self.state, self.config.checks
        limited = (checks.max_prediction_shift, checks.max_degradation) != (None, None)
        if not limited or number == state.model or self._was_accepted(number):
            return None, []
        if (old := self._load_model_in_service()) is None:
            return None, []
        new = with_recovery(self.run, partial(models.load, self.run.store, number))
        candidate = compare(self._working(), catalog, new, old)
        for target in new.targets:
            if target.name not in candidate.prediction_shift:
                self.run.warn(f"Model {old.number} has no {target.name!r} to compare with.")
            elif checks.max_degradation is not None and target.name not in candidate.degradation:
                self.run.warn(
                    f"checks.max_degradation limits nothing for {target.name!r} this time, since "
                    f"models {old.number} and {number} have too few held-out bags in common."
                )
        if not (sentences := list(candidate.failures(checks))):
            return candidate, []

        came = [d for d in deliveries_since(catalog, state.accepted) if d.version <= version]
        origin = f" It is the first to rest on {listing(d.file for d in came)}." if came else ""
        return replace(candidate, held=True), [
            Breach(sentence + origin, version, _blamed(came), not came, number)
            for sentence in sentences
        ]

    def _is_outdated(self, number: int) -> bool:
        """Return whether a candidate's settings, or any change that it brought, has been undone."""
        entry = models.summary(self.run.store, number)
        own, accepted = self._earlier(entry["version"]), self._earlier(self.state.accepted)
        if own is None or accepted is None or self._request_of(own) != entry["request"]:
            return True
        names, catalog = entry["settings"]["targets"], self.catalog
        brought = changed(own, accepted, names)
        took_away = accepted.ids[positions(accepted.ids, own.ids) < 0]
        restored = positions(took_away, catalog.ids) >= 0
        return bool((brought & changed(own, catalog, names)).any() or restored.any())

    def _was_accepted(self, number: int) -> bool:
        """Return whether this is the first model of data that a person accepted, and of no more."""
        if self.state.accepted <= self.state.version:
            return False
        accepted, entry = self._earlier(self.state.accepted), models.summary(self.run.store, number)
        return accepted is not None and self._request_of(accepted) == entry["request"]

    def _request_of(self, catalog: Catalog) -> str | None:
        settings = self.config.settings
        try:
            return request_of(catalog, labels_of(catalog, settings), settings)
        except InputError:  # These settings cannot be fitted to that version.
            return None

    def _earlier(self, version: int) -> Catalog | None:
        return earlier_catalog(self.run.store, self.catalog, version)

    def _load_model_in_service(self) -> Model | None:
        number = models.pinned(self.run.store) or self.state.model
        if not number:
            return None
        return with_recovery(self.run, partial(models.load, self.run.store, number))

    def _working(self) -> Run:
        """Return the run with an executor for the whole study, which may start a cluster."""
        return replace(self.run, executor=self.workspace.executor_for(*self.workspace.size()))


def _blamed(deliveries: list[Delivery]) -> list[dict[str, int]]:
    return [{"number": int(d.number), "version": int(d.version)} for d in deliveries]


def _remedies(breach: Breach) -> str:
    accept = f"serve model {breach.candidate}" if breach.candidate else "keep the data"
    reject = ", or `distreg reject` to withdraw what came" if breach.deliveries else ""
    return f"Mend the data or change the limit. Or run `distreg accept` to {accept}{reject}."


def _has_labels(catalog: Catalog, settings: RegressionSettings) -> bool:
    """Return whether each target has two numbers or classes. A misspelt name is left to the fit."""

    def enough(name: str) -> bool:
        column = catalog.usable(name)
        given = column[is_given(column)]
        classes = column.dtype == object or settings.task == "classify"
        return len(np.unique(given) if classes else given) >= 2

    known = catalog.roles.targets
    return bool(known) and all(enough(name) for name in settings.target or known if name in known)
