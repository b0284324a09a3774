"""What lies in a study's folders, whether or not anything needs it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from distreg_dask.artifacts import embeddings
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.keys import EMBEDDINGS, LAYOUTS, SPACES, TILES, TUNINGS
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_storage import DamagedError, ZarrStore

# These hold a folder for each recipe, space or view. The others hold their entries directly.
NESTED = (SPACES, TUNINGS, EMBEDDINGS, LAYOUTS, TILES)


def entries(store: ZarrStore, folder: str) -> Iterator[str]:
    """The key of every object or document in one of a study's folders, complete or not."""
    for child in store.children(folder):
        yield from store.children(child) if folder in NESTED else [child]


def is_preferred(key: str) -> bool:
    """Whether a piece was gathered so that some bags, such as landmarks, are read together."""
    return key.rpartition("/")[2].startswith("0-")


@dataclass
class PieceListing:
    """Which bags the stored pieces hold. Unlike an `EmbeddingIndex`, it skips damaged ones."""

    store: ZarrStore
    without: frozenset[str] = frozenset()
    _listed: dict[str, dict[str, Array]] = field(default_factory=dict)

    def of(self, folder: str) -> dict[str, Array]:
        """The ordinals in each of a view's pieces, by key."""
        if folder not in self._listed:
            keys = [key for key in self.store.children(folder) if key not in self.without]
            self._listed[folder] = {key: self._ordinals(key) for key in keys}
        return self._listed[folder]

    def lost(self, model: Model, catalog: Catalog) -> int:
        """How many of a model's bags have neither embeddings nor points to compute them from."""
        gone = np.setdiff1d(model.bag_keys, catalog.bag_keys)
        lost = np.zeros(len(gone), bool)
        for folder in embeddings.folders(model.space.encoder).values() if len(gone) else ():
            lost |= ~np.isin(gone, np.concatenate([gone[:0], *self.of(folder).values()]))
        return int(lost.sum())

    def _ordinals(self, key: str) -> Array:
        try:
            return embeddings.ordinals_in(self.store, key)
        except DamagedError:
            return np.empty(0, np.int64)
