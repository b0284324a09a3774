"""Keeping one run's entry in the study's history up to date as the run goes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

from distreg_dask.artifacts import catalogs, history, models
from distreg_dask.artifacts.history import RECORDED_SCORES, Entry
from distreg_dask.artifacts.keys import VERSIONS
from distreg_dask.errors import DistregError, without_secrets
from distreg_dask.pipeline.ingest.add_remove import AddResult
from distreg_dask.refresh.checks import Review
from distreg_dask.refresh.deliveries import deliveries_since
from distreg_dask.workspace import Workspace
from distreg_storage import DamagedError, Ledger

_NAMED_FILES = 50


class Recorder:
    """Holds a run's `entry`, and stores it from the moment that the study exists."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self.entry = workspace, Entry()
        self._first_version = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Store the entry before and after the run, with the error if the run fails."""
        if self._workspace.exists():
            self._first_version = Ledger(self._workspace.store, VERSIONS).head()
            self._save()
        try:
            yield
        except Exception as error:
            # Whatever stopped the run may stop this too, and must not be hidden by it.
            with suppress(DistregError, OSError):
                self.note(outcome="failed", error=without_secrets(str(error) or repr(error)))
                self._save()
            raise
        self.note(outcome="breach" if self.entry.breaches else "ok")
        self._save()

    def note(self, **values: Any) -> None:
        """Set some of the entry's attributes."""
        self.entry = replace(self.entry, **values)

    def note_arrivals(self, added: AddResult) -> None:
        """Store what came in at once, since no later run would report it if this one is killed."""
        self.entry = with_changes(self.entry, added, [])
        if added.version > self._first_version:
            with self._workspace.open_in_process() as run:
                came = deliveries_since(catalogs.load(run.store), self._first_version)
            self.entry = with_changes(self.entry, added, [delivery.file for delivery in came])
        if added.version > self._first_version or not self.entry.run:
            self._save()

    def _save(self) -> None:
        if not self._workspace.exists():
            return
        with self._workspace.open_for_ingest() as (run, _):
            with suppress(DamagedError):  # The step that needs the model reports it.
                self.note(model=models.in_service(run.store) or None)
            if self.entry.run:
                history.rewrite(run.store, self.entry)
            else:
                self.entry = history.append(run.store, self.entry)


def with_changes(entry: Entry, added: AddResult, files: Sequence[str]) -> Entry:
    """Return an entry that says how the data changed, and through which files."""
    kinds, names = ("added", "replaced", "relabelled", "removed"), list(dict.fromkeys(files))
    return replace(
        entry,
        version=added.version,
        n_bags=added.n_bags,
        changes={kind: getattr(added, kind) for kind in kinds},
        files=[without_secrets(name) for name in names[:_NAMED_FILES]],
        n_files=len(names),
    )


def figures_of(review: Review) -> dict[str, Any]:
    """Return the main figures of a review, which are enough to follow it over time."""
    scores = {
        target: {name: values[name] for name in RECORDED_SCORES if name in values}
        for target, values in review.scores.items()
    }
    figures = {**asdict(review), "scores": scores}
    del figures["unusual_bags"]
    return figures
