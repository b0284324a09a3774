"""Garbage collection: delete what nothing needs, repair what has a copy, and compact the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import islice

from distreg_dask.artifacts import catalogs, service
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.keys import (
    CATALOGS,
    DERIVED,
    EMBEDDINGS,
    FITS,
    HISTORY,
    MODELS,
    NESTED,
    NOTES,
    SERVICE,
    SHARDS,
    VERSIONS,
)
from distreg_dask.artifacts.shards import DamagedPoints
from distreg_dask.errors import InputError, RunError, counted
from distreg_dask.upkeep import compaction, repair
from distreg_dask.upkeep.compaction import Remnant
from distreg_dask.upkeep.contents import PieceListing, entries
from distreg_dask.upkeep.needs import Needs, needs_of
from distreg_dask.workspace import Workspace, translate_storage_errors
from distreg_storage import DamagedError, Ledger, ZarrStore, lease
from distreg_storage.files import DISK_FULL

_COLLECTED_FOLDERS = (FITS, CATALOGS, SHARDS, *DERIVED, NOTES)
_DELETED_TOGETHER = 200


@dataclass(frozen=True)
class Collection:
    """What garbage collection did or, with `dry_run`, would do.

    Attributes
    ----------
    busy : which process was using the study, if that stopped the collection from running
    freed_bytes : the total of `freed`
    freed : the bytes freed in each folder
    kept_models, freed_models : the numbers of the models
    compacted : how many ``shards`` and pieces of ``embeddings`` were copied into fewer
    mended : the damaged keys that were repaired, or deleted so that they are computed again
    refused : the store's reason for each key that it would not delete
    """

    dry_run: bool = False
    busy: str | None = None
    freed_bytes: int = 0
    freed: dict[str, int] = field(default_factory=dict)
    kept_models: list[int] = field(default_factory=list)
    freed_models: list[int] = field(default_factory=list)
    compacted: dict[str, int] = field(default_factory=dict)
    mended: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)


def collect(
    workspace: Workspace,
    keep: int = 3,
    dry_run: bool = False,
    grace: timedelta = timedelta(),
    afterwards: Callable[[ZarrStore], None] = lambda store: None,
) -> Collection:
    """Delete all that is not needed by the `keep` newest models, those in use or the next fit.

    Erasing a removed bag from the catalog rewrites all of it, so it waits for a time of `grace`.
    `afterwards` is called with the store before any other process can change it.
    """
    if keep < 1:
        raise InputError(f"--keep is {keep}, but should be at least 1.")
    with translate_storage_errors():
        root_is_damaged = repair.find_root_damage(workspace) is not None
        try:
            with workspace.hold_alone(dry_run) as (store, confirm):
                collector = _Collector(workspace, store, confirm, dry_run)
                result = collector.run(keep, root_is_damaged, grace)
                afterwards(store)
        except lease.BusyError as error:
            return Collection(dry_run, busy=str(error))
    if result.refused:
        key, reason = next(iter(result.refused.items()))
        workspace.monitor.warn(
            f"{counted(len(result.refused), 'object')} could not be deleted, such as {key} "
            f"({reason}). Allow deletion in the study, and run `distreg gc` again."
        )
    return result


class _Collector:
    """One garbage collection, which runs under an exclusive lease."""

    def __init__(
        self, workspace: Workspace, store: ZarrStore, confirm: Callable[[], None], dry_run: bool
    ) -> None:
        self.workspace, self.store, self.dry_run = workspace, store, dry_run
        self.refused: dict[str, str] = {}
        self._confirm = confirm
        self.freed, self.compacted = Counter[str](), Counter[str]()

    def run(self, keep: int, root_is_damaged: bool, grace: timedelta) -> Collection:
        store = self.store
        catalog, models = catalogs.load(store), Ledger(store, MODELS).numbers()
        damaged_keys = repair.load_damage_list(store)
        unreadable = repair.find_unreadable(store, damaged_keys)
        piece_listing = PieceListing(store, unreadable)
        needs = needs_of(store, catalog, keep, piece_listing)

        # Deletion comes before anything is written, since the disk may be nearly full.
        self._free_unneeded(needs)
        mended: list[str] = []
        with self._until_disk_is_full():
            if not self.dry_run:
                mended = repair.repair_study(store, needs, damaged_keys, root_is_damaged)
            # A copy saves no space if its originals cannot be deleted.
            if not self.refused:
                self._delete(self._compact_pieces(needs, piece_listing))
            if not self.refused and self._compact_shards(catalog):
                needs = self._free_after_writing(keep)
            if not (self.refused or self.dry_run) and self._erase_removed(needs, grace):
                self._free_after_writing(keep)
        kept = needs.models if self.dry_run else set(Ledger(store, MODELS).numbers())
        return Collection(
            dry_run=self.dry_run,
            freed_bytes=sum(self.freed.values()),
            freed={folder: size for folder, size in self.freed.items() if size},
            kept_models=sorted(kept),
            freed_models=[number for number in models if number not in kept],
            compacted={kind: self.compacted[kind] for kind in (SHARDS, EMBEDDINGS)},
            mended=sorted({*mended, *unreadable} - set(self.refused)),
            refused=self.refused,
        )

    def confirm(self) -> None:
        """Raise `RunError` if the lease has lapsed, so that it is not reported as a busy study."""
        try:
            self._confirm()
        except lease.BusyError as error:
            raise RunError(str(error)) from None

    def _free_after_writing(self, keep: int) -> Needs:
        needs = needs_of(self.store, catalogs.load(self.store), keep, PieceListing(self.store))
        self._free_unneeded(needs)
        return needs

    def _free_unneeded(self, needs: Needs) -> None:
        """Delete ledger entries before the objects that they name, so that a kill does no harm."""
        store = self.store
        for ledger, kept in (
            (Ledger(store, MODELS), needs.models),
            (Ledger(store, VERSIONS), needs.versions),
            (Ledger(store, SERVICE), {Ledger(store, SERVICE).head()}),
        ):
            for number in sorted(set(ledger.numbers()) - kept) if not self.dry_run else ():
                with self._deleting(ledger.key(number)):
                    ledger.retire(number)
        if self.refused:  # An entry that stays still needs its objects.
            return
        stored = (key for folder in _COLLECTED_FOLDERS for key in entries(store, folder))
        self._delete(key for key in stored if key not in needs.keys)
        if not self.dry_run:
            needed_folders = {key.rpartition("/")[0] for key in needs.keys}
            self._delete(
                key for top in NESTED for key in store.children(top) if key not in needed_folders
            )
            for folder in (VERSIONS, MODELS, SERVICE, HISTORY, *_COLLECTED_FOLDERS):
                self._delete(store.files.partial_files(folder))

    def _delete(self, keys: Iterable[str]) -> None:
        """Delete some keys: in an object store, many with each request."""
        waiting, files = iter(keys), self.store.files
        while batch := list(islice(waiting, _DELETED_TOGETHER if files.is_remote else 1)):
            sizes = [files.size(key) for key in batch]
            if not (self.dry_run or self._delete_together(batch)):
                for key in batch:
                    with self._deleting(key):
                        self.store.delete(key)
            for key, size in zip(batch, sizes, strict=True):
                left = files.size(key) if key in self.refused else 0
                self.freed[key.partition("/")[0]] += size - left

    def _delete_together(self, keys: Sequence[str]) -> bool:
        """Delete some keys, and return True, unless the store refuses any of them."""
        self.confirm()
        try:
            self.store.delete(*keys)
        except PermissionError:
            return False
        return True

    @contextmanager
    def _deleting(self, key: str) -> Iterator[None]:
        """Confirm the lease before a deletion, and record it if the store refuses."""
        self.confirm()
        try:
            yield
        except PermissionError as error:
            self.refused[key] = error.strerror or str(error)

    @contextmanager
    def _until_disk_is_full(self) -> Iterator[None]:
        """End the block with a warning if a write finds no room. What was freed stays freed."""
        try:
            yield
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            self.workspace.monitor.warn(
                "The disk is too full for repairs and merging. Free more space, and run "
                "`distreg gc` again."
            )

    def _compact_pieces(self, needs: Needs, piece_listing: PieceListing) -> Iterator[str]:
        """Merge pieces of embeddings, and yield each original once it has been copied."""
        for folder, rows in needs.rows.items():
            groups = compaction.piece_merges(self.store, piece_listing.of(folder), rows)
            for group in filter(self._fits_on_disk, groups):
                with suppress(DamagedError):
                    copy = None if self.dry_run else compaction.merge_pieces(self.store, group)
                    self._record_compaction(EMBEDDINGS, group, copy)
                    yield from (remnant.key for remnant in group if copy not in (None, remnant.key))

    def _compact_shards(self, catalog: Catalog) -> bool:
        """Merge shards, and return whether a version was committed that frees the originals."""
        moved = 0
        for group in filter(self._fits_on_disk, compaction.shard_merges(self.store, catalog)):
            if self.dry_run:
                self._record_compaction(SHARDS, group, None)
                continue
            self.workspace.require_exclusive_create()
            with suppress(DamagedPoints):  # Damaged points stay until they are added again.
                catalog = compaction.merge_shards(self.store, catalog, group)
                self._record_compaction(SHARDS, group, catalog.shards[-1])
                moved += sum(len(remnant.members) for remnant in group)
        if not moved:
            return False
        self.confirm()
        with self._writing_catalogs():
            committed = catalogs.commit(self.store, catalog, {"compacted": moved})
        if committed is not None:
            service.carry_over(self.store, catalog.version, committed.version)
        return committed is not None

    def _erase_removed(self, needs: Needs, grace: timedelta) -> bool:
        """Rewrite the kept versions without removed bags, and return whether any was."""
        if not (stale := catalogs.to_erase(self.store, needs.versions - {0}, grace)):
            return False
        with self._writing_catalogs():
            for version, previous in stale:
                catalogs.store_again(self.store, version, previous, self.confirm)
        return True

    @contextmanager
    def _writing_catalogs(self) -> Iterator[None]:
        """Count the space that new segments take against what is freed."""
        before = self.store.files.size(CATALOGS)
        yield
        self.freed[CATALOGS] -= self.store.files.size(CATALOGS) - before

    def _fits_on_disk(self, group: Sequence[Remnant]) -> bool:
        free = self.store.files.free_space()
        return free is None or 2 * sum(remnant.live for remnant in group) < free

    def _record_compaction(self, folder: str, group: Sequence[Remnant], copy: str | None) -> None:
        """Count the space that a group's merged `copy` takes or, in a dry run, would save."""
        self.compacted[folder] += len(group)
        if copy is None:
            self.freed[folder] += sum(remnant.size - remnant.live for remnant in group)
        elif all(remnant.key != copy for remnant in group):
            self.freed[folder] -= self.store.files.size(copy)
