"""Repairs that need no computing: from a second copy, or from what an object still holds.

A collection reads only small things. It learns of damage in large ones from the list that the
last verification left.
"""

from contextlib import suppress

from distreg_dask.artifacts import catalogs
from distreg_dask.artifacts.keys import DERIVED, MODELS, VERSIONS
from distreg_dask.pipeline.recovery import find_damage
from distreg_dask.upkeep.needs import Needs
from distreg_dask.workspace import Workspace
from distreg_storage import DamagedError, Ledger, ZarrStore, root
from distreg_storage.zarr_store import RECORD

DAMAGE = "damage.json"


def root_fault(workspace: Workspace) -> DamagedError | None:
    """What is wrong with a study's root. Raises if there is no study, or one of a newer format."""
    store = workspace.store
    try:
        root.check(store, "study")
    except DamagedError as error:
        ledger, manifest = Ledger(store, VERSIONS), None
        with suppress(DamagedError):
            manifest = ledger.read(ledger.head())
        if manifest is None:  # Only a sound manifest shows that this is a study after all.
            workspace.require()
        else:
            root.require_readable(store, "study", manifest.get("format"))
        return error
    return None


def record_suspects(store: ZarrStore, keys: list[str]) -> None:
    """Leave a list of damaged keys for the next collection, unless the study is read-only."""
    with suppress(OSError):
        if keys:
            store.write(DAMAGE, {"keys": keys})
        else:
            store.delete(DAMAGE)


def suspects(store: ZarrStore) -> list[str]:
    """The keys that the last verification found damaged."""
    try:
        return list((store.read(DAMAGE) or {"keys": []})["keys"])
    except DamagedError:
        return []


def beyond_repair(store: ZarrStore, keys: list[str]) -> frozenset[str]:
    """Those of the keys that are derived, and must be computed again."""
    derived = (key for key in keys if key.partition("/")[0] in DERIVED)
    return frozenset(
        key for key in derived if find_damage(store, key) and not _is_readable(store, key)
    )


def mend(store: ZarrStore, needs: Needs, keys: list[str], root_is_damaged: bool) -> list[str]:
    """Repair the root, ledgers and catalogs, and any of `keys` that can still be read."""
    mended = [RECORD] if root_is_damaged else []
    if root_is_damaged:
        root.establish(store, "study", replace=True)
    for folder in (VERSIONS, MODELS):
        ledger = Ledger(store, folder)
        for number in ledger.numbers():
            with suppress(DamagedError):
                mended += [ledger.key(number)] if ledger.mend(number) else []
    for version in needs.versions - {0}:
        copies = catalogs.read_manifest(store, version)["catalogs"]
        for key in copies if version == max(needs.versions) else set(copies).intersection(keys):
            if find_damage(store, key, required=True):
                _copy(store, next(copy for copy in copies if _is_readable(store, copy)), key)
                mended.append(key)
    for key in needs.keys.intersection(keys):
        # An array's own zarr.json serves other readers alone, and follows from the record.
        if find_damage(store, key) and _is_readable(store, key):
            _copy(store, key, key)
            mended.append(key)
    if keys:
        store.delete(DAMAGE)
    return mended


def _is_readable(store: ZarrStore, key: str) -> bool:
    try:
        store.get(key)
    except DamagedError:
        return False
    return True


def _copy(store: ZarrStore, source: str, target: str) -> None:
    store.put(target, store.get(source), store.attributes(source), durable=True)
