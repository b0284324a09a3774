"""What a study must keep: its newest data, some models, and the work that the next fit reuses."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from distreg_dask.artifacts import catalogs, frozen_encoders, keys, layouts, models, service
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.choices import Space
from distreg_dask.artifacts.evidence import needed_evidence
from distreg_dask.artifacts.keys import (
    ANALYSES,
    MODELS,
    NOTES,
    SPACES,
    is_preferred,
)
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import is_among
from distreg_dask.pipeline.recovery import find_damage
from distreg_dask.upkeep.contents import PieceListing
from distreg_storage import DamagedError, Ledger, ZarrStore


@dataclass
class Needs:
    """Everything that garbage collection must keep.

    Attributes
    ----------
    models, versions : the numbers of the entries
    keys : the objects and documents
    bag_keys : the bags whose embeddings are needed, by the folder of their view
    rows : where those bags are: by folder and by piece, the rows that serve them
    """

    models: set[int] = field(default_factory=set)
    versions: set[int] = field(default_factory=set)
    keys: set[str] = field(default_factory=set)
    bag_keys: dict[str, Array] = field(default_factory=dict)
    rows: dict[str, dict[str, Array]] = field(default_factory=dict)

    def add_embeddings(self, folders: Mapping[str, str], *groups: Array) -> None:
        """Keep the views in some `folders` for some more groups of bags."""
        for folder in folders.values():
            known = self.bag_keys.get(folder, np.empty(0, np.int64))
            for group in groups:
                if len(new := group[~is_among(group, known)]):
                    known = np.sort(np.concatenate([known, new]))
            self.bag_keys[folder] = known


def needs_of(store: ZarrStore, catalog: Catalog, keep: int, piece_listing: PieceListing) -> Needs:
    """Return the needs of the newest data, the `keep` newest sound models and those in use."""
    needs = Needs(
        versions={catalog.version}, keys={*catalog.shards, *catalog.displaced_parts["key"]}
    )
    precisions = _keep_models(store, catalog, keep, piece_listing, needs)
    for recipe in store.children(SPACES):
        _keep_choices(store, catalog, recipe, precisions, needs)
    _keep_frozen_encoders(store, catalog, needs)
    _keep_versions(store, catalog, needs)
    needs.keys.update(key for key in store.children(NOTES) if find_damage(store, key) is None)
    for key in store.children(ANALYSES):
        with suppress(DamagedError):
            if key.endswith(".json") and (store.read(key) or {}).get("version") in needs.versions:
                needs.keys.add(key)
    for folder, bag_keys in needs.bag_keys.items():
        needs.rows[folder] = _serving_rows(piece_listing.of(folder), bag_keys)
    needs.keys = needs.keys.union(*needs.rows.values()) - piece_listing.without
    return needs


def _keep_models(
    store: ZarrStore, catalog: Catalog, keep: int, piece_listing: PieceListing, needs: Needs
) -> dict[str, set[str]]:
    """Add the kept models to `needs`, and return their tiles' precisions by the space's name."""
    numbers = Ledger(store, MODELS).numbers()
    try:
        pinned, state = {models.pinned(store)}, service.read(store)
    except DamagedError:
        pinned, state = set(numbers), service.Service()  # It could be any of them.
    # The checks compare the data with the version that was last accepted, or that may be next.
    needs.versions |= {state.accepted, *(breach.version for breach in state.breaches)}
    precisions: dict[str, set[str]] = {}
    for number in reversed(numbers):
        if number in pinned:
            needs.models.add(number)
        elif keep <= 0 and number not in (state.model, state.held):
            continue
        with suppress(DamagedError):
            entry = models.summary(store, number)
            model = models.load(store, number)
            if number in pinned or not piece_listing.lost(model, catalog):
                keep -= 1
                needs.models.add(number)
                needs.versions.add(entry["version"])
                needs.keys.add(entry["fit"])
                needs.add_embeddings(model.space.folders, model.bag_keys, catalog.bag_keys)
                used = precisions.setdefault(model.space.name, set())
                if model.patches:
                    needs.keys.update(model.patches.checkpoints)
                else:
                    used.add(entry["settings"]["precision"])
    return precisions


def _keep_choices(
    store: ZarrStore,
    catalog: Catalog,
    recipe: str,
    precisions: Mapping[str, set[str]],
    needs: Needs,
) -> None:
    """Keep a recipe's newest space that a kept model has, with its tunings, evidence and tiles.

    Where there is no model, a first fit was interrupted, and its space is kept instead.
    """

    def is_sound(key: str) -> bool:
        return find_damage(store, key, required=True) is None

    for key in reversed(store.children(recipe)):
        used = precisions.get(key.rpartition("-")[2])
        if (used is not None or not precisions) and is_sound(key):
            about = store.attributes(key) or {}
            space = Space.restore(store.get(key), about)
            tunings = list(filter(is_sound, store.children(keys.tunings_folder(space.name))))
            bases = [about["basis"], *((store.read(tuning) or {})["basis"] for tuning in tunings)]
            needs.keys |= {key, *tunings, *needed_evidence(store, space.name, bases, is_sound)}
            needs.add_embeddings(space.folders, catalog.bag_keys)
            for dtype in ("float32", "float64") if used is None else used:
                _keep_tiles(store, space, keys.gram_name(space.name, dtype), needs)
            return


def _keep_frozen_encoders(store: ZarrStore, catalog: Catalog, needs: Needs) -> None:
    """Keep each encoder that ``distreg embed`` has frozen, and its embeddings of the live bags."""
    for key in store.children(keys.FROZEN_ENCODERS):
        with suppress(DamagedError):
            stored = frozen_encoders.object_key(store, key)
            if stored is not None and find_damage(store, stored, required=True) is None:
                # The record is not restored, since that needs the code of a user's own embedding.
                folders = (store.attributes(stored) or {})["embeddings"]
                needs.keys |= {key, stored}
                needs.add_embeddings(folders, catalog.bag_keys)


def _keep_tiles(store: ZarrStore, space: Space, name: str, needs: Needs) -> None:
    with suppress(DamagedError):
        if (found := layouts.newest(store, name)) is not None:
            key, layout = found
            needs.keys |= {key, *(layout.tile_key(name, pair) for pair in layout.pairs())}
            # New bags are tiled against whole blocks, masked members included.
            needs.add_embeddings(space.folders, layout.bag_keys)


def _keep_versions(store: ZarrStore, catalog: Catalog, needs: Needs) -> None:
    """An old version keeps its catalog, which names a model's bags, but not its points."""
    for version in sorted(needs.versions - {0}):
        try:
            chain = (
                catalog.chain if version == catalog.version else catalogs.load(store, version).chain
            )
            needs.keys.update(*chain.copies)
        except DamagedError:
            if version == catalog.version:
                raise
            needs.versions.remove(version)


def _serving_rows(held: Mapping[str, Array], needed: Array) -> dict[str, Array]:
    """Return the rows of each piece that serve the `needed` bags.

    Where several hold a bag, a preferred piece serves it, or else the largest.
    """
    order = sorted(held, key=lambda key: (not is_preferred(key), -len(held[key])))
    wanted, rows = np.ones(len(needed), bool), {}
    for key in order if len(needed) else ():
        found = np.searchsorted(needed, held[key]).clip(max=len(needed) - 1)
        useful = np.flatnonzero((needed[found] == held[key]) & wanted[found])
        wanted[found[useful]] = False
        if len(useful):
            rows[key] = useful
    return rows
