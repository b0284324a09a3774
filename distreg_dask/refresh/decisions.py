"""A person's answer to the breaches that the last run recorded: accept them, or reject them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from distreg_dask.artifacts import catalogs, history, models, service
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.history import Entry
from distreg_dask.artifacts.service import Breach, Service
from distreg_dask.errors import InputError, counted, listing, suggestion
from distreg_dask.pipeline.ingest.add_remove import AddResult
from distreg_dask.pipeline.run import Run
from distreg_dask.refresh.changes import changed, earlier_catalog
from distreg_dask.refresh.deliveries import (
    Delivery,
    accept_held,
    deliveries_since,
    held_files,
    reject_held,
    withdraw,
)
from distreg_dask.refresh.recording import with_changes
from distreg_dask.workspace import Workspace


@dataclass(frozen=True)
class Decision:
    """What `accept` or `reject` did.

    Attributes
    ----------
    changed : False if there was nothing to do
    breaches : the sentence of each breach that was settled
    files : the files that were accepted or withdrawn
    candidate : the held model that entered service, or that never will
    model : the model in service afterwards
    add : what withdrawing did to the data
    notes : what was left as it is, and what happens next
    """

    changed: bool
    breaches: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    candidate: int | None = None
    model: int | None = None
    add: AddResult | None = None
    notes: list[str] = field(default_factory=list)


def accept(workspace: Workspace, append: bool = False) -> Decision:
    """Accept the breaches that the last run found. What has come since is still checked."""
    workspace.require_study()
    with workspace.open_for_ingest() as (run, _):
        catalog, state = catalogs.load(run.store), service.read(run.store)
        files = [delivery.file for delivery in _blamed(catalog, state.breaches)]
        reasons, notes = _recorded_held_files(catalog, state)
        files += accept_held(run, append) if reasons else []

        def let_go(newest: Service) -> Service:
            for breach in state.breaches:
                if breach.candidate:
                    newest = newest.serving(breach.candidate, breach.version)
                newest = replace(newest, accepted=max(newest.accepted, breach.version))
            return _settled(newest, state.breaches, reasons, state.skipped)

        run.confirm()
        served = service.update(run.store, let_go).model
        if state.held not in (None, served):
            notes.append(f"Model {served} has newer data than model {state.held}, and stays.")
        if state.breaches and _has_changed(run, catalog, max(b.version for b in state.breaches)):
            notes.append("The data has changed since the breach, and the next run checks that.")
        if reasons or any(breach.candidate is None for breach in state.breaches):
            notes.append("The next run fits a model to what was accepted.")
        if state.breaches and (pin := models.pinned(run.store)) is not None:
            notes.append(f"Model {pin} is pinned, and stays in service until it is unpinned.")
        sentences = [*_skipping(state), *reasons, *(breach.sentence for breach in state.breaches)]
        decision = Decision(bool(sentences), sentences, files, state.held, notes=notes)
        return _recorded(run, "accept", decision)


def reject(workspace: Workspace, names: Sequence[str] = ()) -> Decision:
    """Withdraw the deliveries in breach, or else the latest delivery under each of some `names`."""
    workspace.require_study()
    with workspace.open_for_ingest() as (run, _):
        catalog, state = catalogs.load(run.store), service.read(run.store)
        if names:
            deliveries, held = _named(catalog, names)
            reasons = list(held.values())
            breaches, notes = _settled_by(catalog, state.breaches, deliveries), list[str]()
        else:
            deliveries, breaches = _blamed(catalog, state.breaches), state.breaches
            held, (reasons, notes) = {}, _recorded_held_files(catalog, state)
        if any(breach.by_hand for breach in breaches):
            notes.append(
                "Changes that came in no delivery cannot be withdrawn, and the next run checks "
                "them again. Undo them with `distreg add` or `distreg remove`, or in the config."
            )
        breaches = [breach for breach in breaches if breach.deliveries or breach.candidate]
        candidate = next((breach.candidate for breach in breaches if breach.candidate), None)
        skipped = [] if names else state.skipped

        # The data goes first: after a kill, the breach still stands and can be rejected again.
        files = reject_held(run, held) if reasons else []
        added = withdraw(run, deliveries) if deliveries else None
        run.confirm()
        service.update(
            run.store,
            lambda newest: replace(
                _settled(newest, breaches, reasons, skipped), rejected=candidate or newest.rejected
            ),
        )
        sentences = [*(_skipping(state) if skipped else []), *reasons]
        sentences += [breach.sentence for breach in breaches]
        files += [delivery.file for delivery in deliveries]
        decision = Decision(
            bool(sentences or files), sentences, files, candidate, add=added, notes=notes
        )
        return _recorded(run, "reject", decision)


def _blamed(catalog: Catalog, breaches: Sequence[Breach]) -> list[Delivery]:
    """Return the deliveries that some breaches blame, and that are still in force."""
    wanted = {(d["number"], d["version"]) for breach in breaches for d in breach.deliveries}
    since = min((version for _, version in wanted), default=catalog.version + 1) - 1
    return [d for d in deliveries_since(catalog, since) if (d.number, d.version) in wanted]


def _has_changed(run: Run, catalog: Catalog, version: int) -> bool:
    earlier = earlier_catalog(run.store, catalog, version)
    return earlier is None or bool(changed(catalog, earlier, catalog.roles.targets).any())


def _settled_by(
    catalog: Catalog, breaches: Sequence[Breach], withdrawn: Sequence[Delivery]
) -> list[Breach]:
    """Return the breaches that lose all their deliveries, or whose candidate rests on any."""
    gone = {(delivery.number, delivery.version) for delivery in withdrawn}

    def is_settled(breach: Breach) -> bool:
        if breach.candidate:
            return any(version <= breach.version for _, version in gone)
        blamed = {(d.number, d.version) for d in _blamed(catalog, [breach])}
        return bool(blamed) and blamed <= gone

    return list(filter(is_settled, breaches))


def _named(catalog: Catalog, names: Sequence[str]) -> tuple[list[Delivery], dict[str, str]]:
    """Return the latest delivery under each name, and by name the reasons of the held files."""
    latest = {delivery.file: delivery for delivery in deliveries_since(catalog, 0)}
    held = {entry["file"]: entry["reason"] for entry in held_files(catalog)}
    files = dict.fromkeys(_find_file(name, [*{**latest, **held}]) for name in names)
    deliveries = [latest[file] for file in files if file not in held]
    return deliveries, {file: held[file] for file in files if file in held}


def _find_file(name: str, known: Sequence[str]) -> str:
    """Find a file by its path or URL, or by the end of that."""
    path = name if "://" in name else os.path.abspath(name)
    matches = [path] if path in known else [f for f in known if f"/{f}".endswith(f"/{name}")]
    if len(matches) > 1:
        raise InputError(f"{name!r} could be any of {listing(matches)}. Give its folder too.")
    if not matches:
        endings = [os.path.basename(file) for file in known]
        advice = suggestion(name, endings) if known else "No scheduled run has taken in a file."
        raise InputError(f"The study holds no delivery called {name!r}. {advice}")
    return matches[0]


def _recorded_held_files(catalog: Catalog, state: Service) -> tuple[list[str], list[str]]:
    """Return the reasons of the held files, unless no run has reported some; and a note if so."""
    reasons = [entry["reason"] for entry in held_files(catalog)]
    if set(reasons) <= set(state.held_files):
        return reasons, []
    return [], ["Some files are held that no run has reported yet. Run again, and then decide."]


def _skipping(state: Service) -> list[str]:
    count = len(state.skipped)
    return [f"The run skips {counted(count, 'file')}, and will do without."] if count else []


def _settled(
    state: Service, breaches: Sequence[Breach], reasons: Sequence[str], skipped: Sequence[str]
) -> Service:
    return replace(
        state,
        breaches=[breach for breach in state.breaches if breach not in breaches],
        held_files=[reason for reason in state.held_files if reason not in reasons],
        skipped=[name for name in state.skipped if name not in skipped],
        excused=sorted({*state.excused, *skipped}),
    )


def _recorded(run: Run, command: Literal["accept", "reject"], decision: Decision) -> Decision:
    """Add the model in service to a decision, and record the decision if it changed anything."""
    files, model = list(dict.fromkeys(decision.files)), models.in_service(run.store) or None
    if decision.changed:
        catalog = catalogs.load(run.store)
        added = decision.add or AddResult(version=catalog.version, n_bags=len(catalog))
        entry = Entry(command=command, outcome="ok", breaches=decision.breaches, model=model)
        history.append(run.store, with_changes(entry, added, files))
    return replace(decision, files=files, model=model)
