"""What lies in a study's folders, whether or not anything needs it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from distreg_dask.artifacts import embeddings
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.keys import NESTED
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import is_among
from distreg_storage import DamagedError, ZarrStore


def entries(store: ZarrStore, folder: str) -> Iterator[str]:
    """Yield the key of every object or document in one of a study's folders, complete or not."""
    for child in store.children(folder):
        yield from store.children(child) if folder in NESTED else [child]


@dataclass
class PieceListing:
    """Which bags the stored pieces hold. Unlike an `EmbeddingIndex`, it skips damaged ones."""

    store: ZarrStore
    without: frozenset[str] = frozenset()
    _listed: dict[str, dict[str, Array]] = field(default_factory=dict)

    def of(self, folder: str) -> dict[str, Array]:
        """Return the bag keys in each of a view's pieces, by the key of the piece."""
        if folder not in self._listed:
            keys = [key for key in self.store.children(folder) if key not in self.without]
            self._listed[folder] = {key: self._bag_keys(key) for key in keys}
        return self._listed[folder]

    def lost(self, model: Model, catalog: Catalog) -> int:
        """Count a model's bags that have neither embeddings nor points to compute them from."""
        gone = model.bag_keys[~is_among(model.bag_keys, catalog.bag_keys)]
        lost = np.zeros(len(gone), bool)
        for folder in model.space.folders.values() if len(gone) else ():
            lost |= ~is_among(gone, np.concatenate([gone[:0], *self.of(folder).values()]))
        return int(lost.sum())

    def _bag_keys(self, key: str) -> Array:
        try:
            return embeddings.bag_keys_in(self.store, key)
        except DamagedError:
            return np.empty(0, np.int64)
