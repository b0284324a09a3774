"""Garbage collection: mend what has a copy, free what nothing needs, and compact the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from distreg_dask.artifacts import catalogs
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.keys import (
    CATALOGS,
    DERIVED,
    EMBEDDINGS,
    FITS,
    MODELS,
    NOTES,
    SHARDS,
    VERSIONS,
)
from distreg_dask.artifacts.shards import DamagedPoints
from distreg_dask.errors import InputError, RunError
from distreg_dask.upkeep import compaction, mending
from distreg_dask.upkeep.compaction import Remnant
from distreg_dask.upkeep.contents import NESTED, PieceListing, entries
from distreg_dask.upkeep.needs import Needs, needs_of
from distreg_dask.workspace import Workspace, explained
from distreg_storage import DamagedError, Ledger, ZarrStore, lease

_OBJECTS = (FITS, CATALOGS, SHARDS, *DERIVED, NOTES)


@dataclass(frozen=True)
class Collection:
    """What a collection did, or with `dry_run` would do.

    Attributes
    ----------
    busy : who was using the study, if that kept the collection from running
    freed_bytes : the sum of `freed`, which is by folder
    compacted : how many ``shards`` and pieces of ``embeddings`` were copied into fewer
    mended : the damaged objects that were restored, or deleted so as to be computed again
    """

    dry_run: bool = False
    busy: str | None = None
    freed_bytes: int = 0
    freed: dict[str, int] = field(default_factory=dict)
    kept_models: list[int] = field(default_factory=list)
    freed_models: list[int] = field(default_factory=list)
    compacted: dict[str, int] = field(default_factory=dict)
    mended: list[str] = field(default_factory=list)


def collect(workspace: Workspace, keep: int = 3, dry_run: bool = False) -> Collection:
    """Free what neither the `keep` newest models, a pinned one nor the next fit needs."""
    if keep < 1:
        raise InputError(f"--keep is {keep}, but should be at least 1.")
    with explained():
        root_is_damaged = mending.root_fault(workspace) is not None
        try:
            with lease.exclusive(workspace.store) as confirm:
                collector = _Collector(workspace.store, confirm, dry_run)
                return collector.run(keep, root_is_damaged)
        except lease.BusyError as error:
            return Collection(dry_run, busy=str(error))


class _Collector:
    """One collection, under an exclusive lease."""

    def __init__(self, store: ZarrStore, confirm: Callable[[], None], dry_run: bool) -> None:
        self.store, self.dry_run = store, dry_run
        self._confirm = confirm
        self.freed, self.compacted = Counter[str](), Counter[str]()

    def run(self, keep: int, root_is_damaged: bool) -> Collection:
        store = self.store
        catalog, models = catalogs.load(store), Ledger(store, MODELS).numbers()
        suspects = mending.suspects(store)
        broken = mending.beyond_repair(store, suspects)
        piece_listing = PieceListing(store, broken)
        needs = needs_of(store, catalog, keep, piece_listing)

        self._free(needs)  # Before any space is taken, since the disk may be nearly full.
        mended = [] if self.dry_run else mending.mend(store, needs, suspects, root_is_damaged)
        for folder, rows in needs.rows.items():
            self._compact_pieces(compaction.piece_merges(store, piece_listing.of(folder), rows))
        if self._compact_shards(catalog):
            self._free(needs_of(store, catalogs.load(store), keep, PieceListing(store)))
        return Collection(
            dry_run=self.dry_run,
            freed_bytes=sum(self.freed.values()),
            freed={folder: size for folder, size in self.freed.items() if size},
            kept_models=sorted(needs.models),
            freed_models=[number for number in models if number not in needs.models],
            compacted={kind: self.compacted[kind] for kind in (SHARDS, EMBEDDINGS)},
            mended=sorted({*mended, *broken}),
        )

    def confirm(self) -> None:
        """A lease that lapses part of the way through is a failure, not a study in use."""
        try:
            self._confirm()
        except lease.BusyError as error:
            raise RunError(str(error)) from None

    def _free(self, needs: Needs) -> None:
        """Delete entries before what they name, and objects one by one: a kill harms nothing."""
        store = self.store
        for ledger, kept in (
            (Ledger(store, MODELS), needs.models),
            (Ledger(store, VERSIONS), needs.versions),
        ):
            for number in sorted(set(ledger.numbers()) - kept) if not self.dry_run else ():
                self.confirm()
                ledger.retire(number)
        for folder in _OBJECTS:
            self._delete(key for key in entries(store, folder) if key not in needs.keys)
        if not self.dry_run:
            homes = {key.rpartition("/")[0] for key in needs.keys}
            self._delete(key for top in NESTED for key in store.children(top) if key not in homes)
            for folder in (VERSIONS, MODELS, *_OBJECTS):
                self._delete(store.files.partials(folder))

    def _delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.freed[key.partition("/")[0]] += self.store.files.size(key)
            if not self.dry_run:
                self.confirm()
                self.store.delete(key)

    def _compact_pieces(self, groups: Iterable[Sequence[Remnant]]) -> None:
        for group in filter(self._affordable, groups):
            with suppress(DamagedError):
                copy = None if self.dry_run else compaction.merge_pieces(self.store, group)
                self._count(EMBEDDINGS, group, copy)
                if copy is not None:
                    self._delete(remnant.key for remnant in group if remnant.key != copy)

    def _compact_shards(self, catalog: Catalog) -> bool:
        """Returns whether it committed a version, to which the originals are garbage."""
        moved = 0
        for group in filter(self._affordable, compaction.shard_merges(self.store, catalog)):
            if self.dry_run:
                self._count(SHARDS, group, None)
                continue
            with suppress(DamagedPoints):  # They stay where they are, until they are added again.
                catalog = compaction.merge_shards(self.store, catalog, group)
                self._count(SHARDS, group, catalog.shards[-1])
                moved += sum(len(remnant.members) for remnant in group)
        if not moved:
            return False
        self.confirm()
        before = self.store.files.size(CATALOGS)
        committed = catalogs.commit(self.store, catalog, {"compacted": moved})
        self.freed[CATALOGS] -= self.store.files.size(CATALOGS) - before
        return committed is not None

    def _affordable(self, group: Sequence[Remnant]) -> bool:
        free = self.store.files.free_space()
        return free is None or 2 * sum(remnant.live for remnant in group) < free

    def _count(self, folder: str, group: Sequence[Remnant], copy: str | None) -> None:
        """Account for a group's `copy`, or in a dry run for what making one would save."""
        self.compacted[folder] += len(group)
        if copy is None:
            self.freed[folder] += sum(remnant.size - remnant.live for remnant in group)
        elif all(remnant.key != copy for remnant in group):
            self.freed[folder] -= self.store.files.size(copy)
