"""Stored embeddings. A *piece* is one view of some bags, and any piece can serve an ordinal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from distreg_dask.artifacts import records
from distreg_dask.artifacts.keys import EMBEDDINGS
from distreg_dask.core.arrays import Array, ranges
from distreg_dask.core.encoder import Encoder
from distreg_dask.core.hilbert import Embedded, embedded_from_arrays
from distreg_dask.core.table import grouped, positions
from distreg_storage import Store, fingerprint


def folders(encoder: Encoder) -> dict[str, str]:
    """Where each view's pieces are kept: under a fingerprint of all that determines them."""
    return {
        label: f"{EMBEDDINGS}/{fingerprint(1, *records.describe_encoder(encoder.keeping([label])))}"
        for label in encoder.views
    }


def write(
    store: Store,
    folder: str,
    ordinals: Array,
    embedded: Embedded,
    durable: bool = False,
    preferred: bool = False,
) -> str:
    """Store a piece. Its ordinals go in its record, as runs, so that listing it reads no chunk.

    Of the pieces that hold an ordinal, the one whose key sorts first serves it: a `preferred` one.
    """
    starts = np.flatnonzero(np.diff(ordinals, prepend=-2) != 1)
    runs = np.column_stack([ordinals[starts], np.diff(starts, append=len(ordinals))])
    arrays = embedded.to_arrays()
    name = fingerprint(ordinals, [array.dtype.name for array in arrays.values()])
    key = f"{folder}/{'0-' * preferred}{name}"
    store.put(key, arrays, {"runs": runs.tolist(), "vectors": list(arrays) == ["values"]}, durable)
    return key


def ordinals_in(store: Store, key: str) -> Array:
    """The ordinal of each row of a piece; none if it is incomplete."""
    runs = np.array((store.attributes(key) or {"runs": []})["runs"], np.int64).reshape(-1, 2)
    return ranges(runs[:, 0], runs[:, 1])


@dataclass(frozen=True, eq=False)
class Extract:
    """One view of some bags, as rows of pieces.

    Attributes
    ----------
    rows : for each piece, by key, the rows to read
    order : how to arrange those rows once they are joined
    """

    rows: Mapping[str, Array]
    order: Array

    def read(self, store: Store) -> Embedded:
        """The bags, uncentred and unweighted."""
        groups = []
        for key, rows in self.rows.items():
            first = int(rows.min()) if (store.attributes(key) or {}).get("vectors") else None
            span = None if first is None else slice(first, int(rows.max()) + 1)
            groups.append(embedded_from_arrays(store.get(key, rows=span))[rows - (first or 0)])
        return type(groups[0]).concatenate(groups)[self.order]


@dataclass(frozen=True, eq=False)
class Block:
    """A bounded set of embedded bags: all that a worker needs in order to read them."""

    ordinals: Array
    extracts: Mapping[str, Extract]

    def __len__(self) -> int:
        return len(self.ordinals)

    def read(self, store: Store) -> dict[str, Embedded]:
        """Each view, by label."""
        return {label: extract.read(store) for label, extract in self.extracts.items()}


@dataclass(frozen=True, eq=False)
class Shelf:
    """The pieces of one view: ``ordinals[i]`` is row ``rows[i]`` of ``keys[pieces[i]]``."""

    keys: list[str]
    ordinals: Array
    pieces: Array
    rows: Array

    @classmethod
    def of(cls, store: Store, folder: str) -> Shelf:
        """List a view's folder."""
        keys = store.children(folder)
        held = [ordinals_in(store, key) for key in keys]
        sizes = np.array([len(ordinals) for ordinals in held], np.int64)
        ordinals, first = np.unique(np.concatenate([sizes[:0], *held]), return_index=True)
        pieces = np.repeat(np.arange(len(keys)), sizes)[first]
        return cls(keys, ordinals, pieces, ranges(0 * sizes, sizes)[first])

    def extract(self, ordinals: Array) -> Extract:
        """Where to read bags that are all on this shelf."""
        places = np.searchsorted(self.ordinals, ordinals)
        groups = grouped(self.pieces[places])
        rows = {self.keys[piece]: _brief(self.rows[places[members]]) for piece, members in groups}
        return Extract(rows, _brief(np.argsort(np.concatenate([members for _, members in groups]))))


def _brief(rows: Array) -> Array:
    """Row numbers in the narrowest type: every pass sends those of every block to the workers."""
    return rows.astype(np.min_scalar_type(int(rows.max())))


@dataclass(frozen=True, eq=False)
class Inventory:
    """What is stored of each of an encoder's views."""

    shelves: Mapping[str, Shelf]

    @classmethod
    def of(cls, store: Store, encoder: Encoder) -> Inventory:
        """List every view's folder."""
        return cls({label: Shelf.of(store, folder) for label, folder in folders(encoder).items()})

    def lacking(self, ordinals: Array) -> dict[str, Array]:
        """For each view, the mask of ordinals that it has not got."""
        return {
            label: positions(ordinals, shelf.ordinals) < 0 for label, shelf in self.shelves.items()
        }

    def holds(self, ordinals: Array) -> Array:
        """The mask of ordinals that every view has."""
        mask: Array = ~np.any(list(self.lacking(ordinals).values()), axis=0)
        return mask

    def block(self, ordinals: Array) -> Block:
        """Bags that every view has."""
        return Block(ordinals, {label: s.extract(ordinals) for label, s in self.shelves.items()})

    def gathering(self, store: Store, encoder: Encoder, groups: Iterable[Array]) -> Inventory:
        """Copy each group of scattered bags into pieces of its own, so that it is quick to read."""
        homes = folders(encoder)
        for ordinals in groups:
            for label, embedded in self.block(ordinals).read(store).items():
                write(store, homes[label], ordinals, embedded, preferred=True)
        return Inventory.of(store, encoder)

    def blocks(self, ordinals: Array, size: int = 2048) -> list[Block]:
        """The same, cut into blocks in order."""
        return [
            self.block(ordinals[start : start + size]) for start in range(0, len(ordinals), size)
        ]
