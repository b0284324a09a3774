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
        name: f"{EMBEDDINGS}/{fingerprint(1, *records.describe_encoder(encoder.subset([name])))}"
        for name in encoder.views
    }


def write(
    store: Store,
    folder: str,
    bag_keys: Array,
    embedded: Embedded,
    durable: bool = False,
    preferred: bool = False,
) -> str:
    """Store a piece. Its ordinals go in its record, as runs, so that listing it reads no chunk.

    Of the pieces that hold an ordinal, the one whose key sorts first serves it: a `preferred` one.
    """
    starts = np.flatnonzero(np.diff(bag_keys, prepend=-2) != 1)
    runs = np.column_stack([bag_keys[starts], np.diff(starts, append=len(bag_keys))])
    arrays = embedded.to_arrays()
    name = fingerprint(bag_keys, [array.dtype.name for array in arrays.values()])
    key = f"{folder}/{'0-' * preferred}{name}"
    store.put(key, arrays, {"runs": runs.tolist(), "vectors": list(arrays) == ["values"]}, durable)
    return key


def ordinals_in(store: Store, key: str) -> Array:
    """The ordinal of each row of a piece; none if it is incomplete."""
    runs = np.array((store.attributes(key) or {"runs": []})["runs"], np.int64).reshape(-1, 2)
    return ranges(runs[:, 0], runs[:, 1])


@dataclass(frozen=True, eq=False)
class PieceRows:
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

    bag_keys: Array
    piece_rows: Mapping[str, PieceRows]

    def __len__(self) -> int:
        return len(self.bag_keys)

    def read(self, store: Store) -> dict[str, Embedded]:
        """Each view, by label."""
        return {view_name: locate.read(store) for view_name, locate in self.piece_rows.items()}


@dataclass(frozen=True, eq=False)
class ViewIndex:
    """The pieces of one view: ``ordinals[i]`` is row ``rows[i]`` of ``keys[pieces[i]]``."""

    keys: list[str]
    bag_keys: Array
    pieces: Array
    rows: Array

    @classmethod
    def of(cls, store: Store, folder: str) -> ViewIndex:
        """List a view's folder."""
        keys = store.children(folder)
        held = [ordinals_in(store, key) for key in keys]
        sizes = np.array([len(bag_keys) for bag_keys in held], np.int64)
        bag_keys, first = np.unique(np.concatenate([sizes[:0], *held]), return_index=True)
        pieces = np.repeat(np.arange(len(keys)), sizes)[first]
        return cls(keys, bag_keys, pieces, ranges(0 * sizes, sizes)[first])

    def locate(self, bag_keys: Array) -> PieceRows:
        """Where to read bags that are all on this shelf."""
        places = np.searchsorted(self.bag_keys, bag_keys)
        groups = grouped(self.pieces[places])
        rows = {self.keys[piece]: _brief(self.rows[places[members]]) for piece, members in groups}
        return PieceRows(
            rows, _brief(np.argsort(np.concatenate([members for _, members in groups])))
        )


def _brief(rows: Array) -> Array:
    """Row numbers in the narrowest type: every pass sends those of every block to the workers."""
    return rows.astype(np.min_scalar_type(int(rows.max())))


@dataclass(frozen=True, eq=False)
class EmbeddingIndex:
    """What is stored of each of an encoder's views."""

    views: Mapping[str, ViewIndex]

    @classmethod
    def of(cls, store: Store, encoder: Encoder) -> EmbeddingIndex:
        """List every view's folder."""
        return cls(
            {
                view_name: ViewIndex.of(store, folder)
                for view_name, folder in folders(encoder).items()
            }
        )

    def lacking(self, bag_keys: Array) -> dict[str, Array]:
        """For each view, the mask of ordinals that it has not got."""
        return {
            view_name: positions(bag_keys, view.bag_keys) < 0
            for view_name, view in self.views.items()
        }

    def holds(self, bag_keys: Array) -> Array:
        """The mask of ordinals that every view has."""
        mask: Array = ~np.any(list(self.lacking(bag_keys).values()), axis=0)
        return mask

    def block(self, bag_keys: Array) -> Block:
        """Bags that every view has."""
        return Block(
            bag_keys, {view_name: s.locate(bag_keys) for view_name, s in self.views.items()}
        )

    def gathering(self, store: Store, encoder: Encoder, groups: Iterable[Array]) -> EmbeddingIndex:
        """Copy each group of scattered bags into pieces of its own, so that it is quick to read."""
        homes = folders(encoder)
        for bag_keys in groups:
            for view_name, embedded in self.block(bag_keys).read(store).items():
                write(store, homes[view_name], bag_keys, embedded, preferred=True)
        return EmbeddingIndex.of(store, encoder)

    def blocks(self, bag_keys: Array, size: int = 2048) -> list[Block]:
        """The same, cut into blocks in order."""
        return [
            self.block(bag_keys[start : start + size]) for start in range(0, len(bag_keys), size)
        ]
