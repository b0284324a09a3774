"""Repairs that need no computation, because a second copy or the object itself has the data.

Garbage collection reads only small objects. It learns of damage to large ones from the list that
the last verification saved.
"""

from contextlib import suppress

from distreg_dask.artifacts import catalogs
from distreg_dask.artifacts.keys import DERIVED, HISTORY, MODELS, SERVICE, VERSIONS
from distreg_dask.artifacts.segments import Segment
from distreg_dask.pipeline.recovery import find_damage
from distreg_dask.upkeep.needs import Needs
from distreg_dask.workspace import Workspace, study_folders
from distreg_storage import DamagedError, Ledger, ZarrStore, root
from distreg_storage.metadata import METADATA_FILE

DAMAGE_LIST = "damage.json"


def find_root_damage(workspace: Workspace) -> DamagedError | None:
    """Return any damage to the root. Raise if there is no study, or if its format is newer."""
    store = workspace.store
    try:
        root.check_root(store, "study")
    except DamagedError as error:
        ledger, manifest = Ledger(store, VERSIONS), None
        with suppress(DamagedError):
            manifest = ledger.read(ledger.head())
        if manifest is None:  # Without a root, only an intact manifest proves it is a study.
            workspace.require_study()
        else:
            root.require_supported_format(store, "study", manifest.get("format"))
        return error
    return None


def save_damage_list(store: ZarrStore, keys: list[str]) -> None:
    """Save the damaged keys for the next garbage collection, unless the study is read-only."""
    with suppress(OSError):
        if keys:
            store.write(DAMAGE_LIST, {"keys": keys})
        else:
            store.delete(DAMAGE_LIST)


def load_damage_list(store: ZarrStore) -> list[str]:
    """Return the keys that the last verification found damaged."""
    try:
        return list((store.read(DAMAGE_LIST) or {"keys": []})["keys"])
    except DamagedError:
        return []


def find_unreadable(store: ZarrStore, keys: list[str]) -> frozenset[str]:
    """Return those `keys` that are derived data and cannot be read, so must be computed again."""
    derived = (key for key in keys if key.partition("/")[0] in DERIVED)
    return frozenset(
        key for key in derived if find_damage(store, key) and not _is_readable(store, key)
    )


def repair_study(
    store: ZarrStore, needs: Needs, keys: list[str], root_is_damaged: bool
) -> list[str]:
    """Repair the hierarchy, the ledgers, the catalogs and any of `keys` that can still be read.

    Returns the keys that were repaired.
    """
    repaired = _repair_hierarchy(store, root_is_damaged)
    for folder in (VERSIONS, MODELS, SERVICE):
        ledger = Ledger(store, folder)
        for number in ledger.numbers():
            with suppress(DamagedError):
                repaired += [ledger.key(number)] if ledger.repair(number) else []
    for version in needs.versions - {0}:
        for copies in catalogs.segments_of(catalogs.read_manifest(store, version)):
            for key in copies if version == max(needs.versions) else set(copies).intersection(keys):
                if find_damage(store, key, required=True):
                    Segment(store, tuple(copies)).restore(key)
                    repaired.append(key)
    for key in needs.keys.intersection(keys):
        # Only other programs read an array's own zarr.json, and the object's record determines it.
        if find_damage(store, key) and _is_readable(store, key):
            store.put(key, store.get(key), store.attributes(key), durable=True)
            repaired.append(key)
    for key in keys:
        if key.startswith(f"{HISTORY}/") and find_damage(store, key):
            store.delete(key)
            repaired.append(key)
    if keys:
        with suppress(PermissionError):  # A list that stays only has its keys checked again.
            store.delete(DAMAGE_LIST)
    return repaired


def _repair_hierarchy(store: ZarrStore, root_is_damaged: bool) -> list[str]:
    """Write the folders' groups and then the root, and return the paths that were damaged."""
    was_hierarchy = store.folder_groups.is_hierarchy()
    written = store.folder_groups.repair(study_folders(store))
    repaired = written if was_hierarchy else []  # An older study lacks them without being damaged.
    if root_is_damaged:
        root.write_root(store, "study", replace=True)
        return [METADATA_FILE, *repaired]
    root.migrate(store, "study", folders=[])
    return repaired


def _is_readable(store: ZarrStore, key: str) -> bool:
    try:
        store.get(key)
    except DamagedError:
        return False
    return True
