"""The encoders that ``distreg embed`` has frozen, so that vectors of all its runs are comparable.

There is one for each recipe. A document under `FROZEN_ENCODERS` names its object. The document is
created exclusively, so two first runs that race agree on one encoder.
"""

from __future__ import annotations

from dataclasses import dataclass

from distreg_dask.artifacts import keys, records
from distreg_dask.artifacts.choices import Space
from distreg_dask.core.column_statistics import ColumnSummary
from distreg_dask.core.encoder import Encoder
from distreg_storage import Store


@dataclass(frozen=True, eq=False)
class FrozenEncoder:
    """An encoder that was fitted without labels, and the data that it was fitted on.

    Attributes
    ----------
    space : the encoder, with a weight for each view that is part of the vectors
    candidates : the names of the views that a fit of those bags would have chosen among
    n_bags, columns : the number of those bags, and what their columns were like
    """

    space: Space
    candidates: tuple[str, ...]
    n_bags: int
    columns: ColumnSummary

    def for_fit(self, n_bags: int) -> Encoder:
        """Return the views that a fit chooses among, once the study has `n_bags`.

        Some candidates suit only a small study, so they are left out when it has doubled.
        """
        encoder = self.space.encoder
        if n_bags < 2 * self.n_bags:
            return encoder.subset(self.candidates)
        return encoder.subset([*self.space.geometry.weights, *encoder.marginal_views])

    def to_embed(self, n_bags: int) -> Encoder:
        """Return the views that the vectors or a fit need, once the study has `n_bags`."""
        return self.space.encoder.subset(
            {**self.space.geometry.weights, **self.for_fit(n_bags).views}
        )


def object_key(store: Store, key: str) -> str | None:
    """Return the key of the object that a document under `FROZEN_ENCODERS` names."""
    return (store.read(key) or {}).get("encoder")


def read(store: Store, key: str) -> FrozenEncoder | None:
    """Return the encoder that a document names, unless its embeddings now behave otherwise."""
    stored = object_key(store, key)
    if stored is None or (about := store.attributes(stored)) is None:
        return None
    arrays = store.get(stored)
    space = Space.restore(arrays, about)
    if space.encoder.changed_embeddings():
        return None
    columns = ColumnSummary(**records.under("columns", arrays))
    return FrozenEncoder(space, tuple(about["candidates"]), about["n_bags"], columns)


def write(store: Store, key: str, frozen: FrozenEncoder, replace: bool) -> bool:
    """Freeze an encoder. Unless `replace`, return False if another run has been first."""
    arrays, about = frozen.space.record()
    arrays |= records.nested("columns", vars(frozen.columns))
    about |= {"candidates": list(frozen.candidates), "n_bags": frozen.n_bags}
    stored = keys.content_key(keys.ENCODERS, arrays, about)
    store.put(stored, arrays, about, durable=True)
    return store.write(key, {"encoder": stored}, exclusive=not replace)
