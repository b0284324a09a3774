"""Verification: reading every stored byte, and giving a remedy for each damaged object."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from distreg_dask.artifacts import catalogs, links, models, service
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.keys import (
    ANALYSES,
    DERIVED,
    ENCODERS,
    HISTORY,
    MODELS,
    NOTES,
    PIN,
    SERVICE,
    VERSIONS,
)
from distreg_dask.core.table import grouped
from distreg_dask.errors import counted
from distreg_dask.pipeline.ingest.links.checks import find_broken
from distreg_dask.pipeline.recovery import find_damage
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_dask.upkeep import repair
from distreg_dask.upkeep.contents import PieceListing, entries
from distreg_dask.workspace import Workspace, study_folders, translate_storage_errors
from distreg_storage import DamagedError, Ledger, ZarrStore, lease

# The next fit may never read these, so only garbage collection is sure to remove their damage.
_CACHES = (ENCODERS, ANALYSES, NOTES, HISTORY)
_REMEDIES = {
    "points": "Add these bags' files again, all in one command; or remove the bags.",
    "source": links.REMEDY,
    "displaced": 'They serve only `distreg reject`. Run once with data.keep_removed = "0s".',
    "derived": "Run `distreg fit` to compute it again, or `distreg gc` to delete it.",
    "cache": "Run `distreg gc` to delete it.",
    "record": "Run `distreg gc` to restore or free it.",
    "model": "Run `distreg fit` for a new model, and `distreg gc` to free this one.",
    "pin": "Run `distreg pin STUDY N` with an intact model, or `distreg pin STUDY --clear`.",
    "service": "Run `distreg fit`, which puts a model of the present data in service.",
    "data": "Both copies are lost. Restore the study from a backup, or add its files to a new one.",
}


@dataclass(frozen=True)
class Damage:
    """One damaged object or document.

    Attributes
    ----------
    key : its path in the study
    kind : ``points``, ``source``, ``displaced``, ``derived``, ``cache``, ``record``, ``model``,
        ``pin``, ``service`` or ``data``
    reason : what is wrong with it
    remedy : what the user should do
    bags : for ``points``, the ids of the bags that the shard holds; for ``source``, those of a
        link that its store no longer has as they were
    """

    key: str
    kind: str
    reason: str
    remedy: str
    bags: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Verification:
    """The result of verifying a study.

    Attributes
    ----------
    ok : whether nothing is damaged
    checked : how many objects and documents were read
    damaged : each damaged object or document
    damaged_bags : the ids of all the bags whose points must be added again
    """

    ok: bool
    checked: int
    damaged: list[Damage]
    damaged_bags: list[str]


def verify(workspace: Workspace) -> Verification:
    """Check every checksum in a study, except in shards with no live bag, and every linked bag."""
    store = workspace.store
    with translate_storage_errors():
        root_damage = repair.find_root_damage(workspace)
        with lease.shared_if_writable(store, workspace.monitor.warn):
            run = Run(store, ThreadExecutor(workspace.compute.memory), workspace.monitor)
            verifier = _Verifier(store, run)
            damaged = [_describe(root_damage, "record")] if root_damage else []
            damaged += verifier.find_all()
            repair.save_damage_list(store, [damage.key for damage in damaged])
            # Garbage collection checks the folders' groups itself, so they are not in that list.
            groups = store.folder_groups.find_damage(study_folders(store))
            damaged += [_describe(error, "record") for error in groups]
    bags = [bag for damage in damaged for bag in damage.bags]
    return Verification(not damaged, verifier.checked, damaged, bags)


def _describe(error: DamagedError, kind: str, bags: list[str] | None = None) -> Damage:
    return Damage(error.key, kind, error.reason, _REMEDIES[kind], bags or [])


@dataclass
class _Verifier:
    """Reads a study's contents. `checked` counts the objects and documents, with the root."""

    store: ZarrStore
    run: Run
    checked: int = 1

    def find_all(self) -> Iterator[Damage]:
        yield from self._check_versions()
        try:
            catalog = catalogs.load(self.store)
        except DamagedError as error:
            yield _describe(error, "data")
            catalog = Catalog()
        rows = {catalog.shards[shard]: own for shard, own in grouped(catalog.bags["shard"])}
        for found in self._check_keys("points", list(rows), required=True):
            yield _describe(found, "points", catalog.ids[rows.pop(found.key)].tolist())
        for link in find_broken(self.run, catalog, links.load_all(self.store, rows), read_all=True):
            reason = f"bags changed or vanished in {link.store_name}. {link.fault}".rstrip(". ")
            yield _describe(DamagedError(link.key, reason), "source", link.ids.tolist())
        displaced = sorted(set(catalog.displaced_parts["key"]))
        for found in self._check_keys("displaced points", displaced, required=True):
            yield _describe(found, "displaced")
        unreadable = []
        for folder in (*DERIVED, NOTES, HISTORY):
            for found in self._check_keys(folder, list(entries(self.store, folder))):
                unreadable.append(found.key)
                yield _describe(found, "cache" if folder in _CACHES else "derived")
        piece_listing = PieceListing(self.store, repair.find_unreadable(self.store, unreadable))
        yield from self._check_models(catalog, piece_listing)
        yield from self._check_service()

    def _check_keys(self, what: str, keys: list[str], required: bool = False) -> list[DamagedError]:
        self.checked += len(keys)
        found = self.run.map(
            f"Checking {what}",
            lambda key: find_damage(self.store, key, required),
            keys,
            [1] * len(keys),
        )
        return [error for error in found if error is not None]

    def _check_versions(self) -> Iterator[Damage]:
        ledger, copies = Ledger(self.store, VERSIONS), set[str]()
        for version in ledger.numbers():
            self.checked += 1
            yield from (_describe(error, "record") for error in ledger.find_damage(version))
            with suppress(DamagedError):
                copies.update(*catalogs.segments_of(catalogs.read_manifest(self.store, version)))
        for error in self._check_keys("catalogs", sorted(copies), required=True):
            yield _describe(error, "record")

    def _check_service(self) -> Iterator[Damage]:
        """Check the newest entry, since no other is ever read."""
        ledger = Ledger(self.store, SERVICE)
        for number in ledger.numbers()[-1:]:
            self.checked += 1
            try:
                service.read(self.store)
            except DamagedError as error:
                yield _describe(error, "service")
            else:
                yield from (_describe(error, "record") for error in ledger.find_damage(number))

    def _check_models(self, catalog: Catalog, piece_listing: PieceListing) -> Iterator[Damage]:
        store, ledger = self.store, Ledger(self.store, MODELS)
        numbers, pinned = ledger.numbers(), None
        try:
            pinned = models.pinned(store)
            if pinned is not None and pinned not in numbers:
                raise DamagedError(PIN, f"there is no model {pinned}")
        except DamagedError as error:
            yield _describe(error, "pin")
        for number in numbers:
            self.checked += 1
            try:
                model = models.load(store, number)
                if lost := piece_listing.lost(model, catalog):
                    reason = f"it has lost the embeddings of {counted(lost, 'removed bag')}"
                    raise DamagedError(ledger.key(number), reason)
            except DamagedError as error:
                named = DamagedError(error.key, f"model {number}: {error.reason}")
                yield _describe(named, "pin" if number == pinned else "model")
                continue
            content = find_damage(store, models.summary(store, number)["fit"])
            faults = [*ledger.find_damage(number), *([content] if content else [])]
            yield from (_describe(error, "record") for error in faults)
