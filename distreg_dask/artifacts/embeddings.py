"""Stored embeddings. A *piece* is one view of some bags, and any piece that has a bag serves it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from distreg_dask.artifacts import keys
from distreg_dask.core.arrays import Array, ranges, runs_of
from distreg_dask.core.hilbert import COORDINATE_ARRAYS, Coordinates, Embedded, embedded_from_arrays
from distreg_dask.core.table import grouped, is_among, pick
from distreg_storage import Store

DIGESTS = "digests"
_FEW_ROWS = 256


def write_piece(
    store: Store,
    folder: str,
    bag_keys: Array,
    embedded: Embedded,
    durable: bool = False,
    preferred: bool = False,
) -> str:
    """Store one view of some bags in that view's `folder`, and return the piece's key.

    Of the pieces that hold a bag, a `preferred` one serves it.
    """
    ordinals, digests = keys.split_bag_keys(bag_keys)
    arrays = embedded.to_arrays()
    key = keys.piece_key(folder, bag_keys, arrays, preferred)
    attributes = {"runs": runs_of(ordinals).tolist(), "vectors": isinstance(embedded, Coordinates)}
    store.put(key, {**arrays, DIGESTS: digests}, attributes, durable)
    return key


def bag_keys_in(store: Store, key: str) -> Array:
    """Return the bag key of each row of a piece. An unfinished piece has none."""
    attributes = store.attributes(key)
    if attributes is None:
        return np.empty(0, np.int64)
    runs = np.array(attributes["runs"], np.int64).reshape(-1, 2)
    digests = store.get(key, [DIGESTS]).get(DIGESTS)
    return keys.join_bag_keys(_expanded(runs), digests)


def read_piece(store: Store, key: str, rows: Array) -> Embedded:
    """Read some rows of a piece. Of coordinates, only the chunks that span them are read."""
    if (store.attributes(key) or {}).get("vectors"):
        first, last = int(rows.min()), int(rows.max())
        arrays = store.get(key, COORDINATE_ARRAYS, slice(first, last + 1))
        # A few rows are copied, since a view of them would keep their whole chunk in memory.
        embedded = embedded_from_arrays(arrays)
        return embedded[rows - first] if len(rows) < _FEW_ROWS else _take(embedded, rows - first)
    return embedded_from_arrays(store.get(key))[rows]


@dataclass(frozen=True, eq=False)
class PieceRows:
    """Where one view of some bags is stored.

    Attributes
    ----------
    rows : for each piece, by key, the rows to read
    order : the permutation that puts those rows, once they are joined, in the bags' order

    Both are kept as runs of consecutive numbers, since every pass sends them to the workers.
    """

    rows: Mapping[str, Array]
    order: Array

    def read(self, store: Store) -> Embedded:
        """Read the view, which is neither centred nor weighted."""
        groups = [read_piece(store, key, _expanded(runs)) for key, runs in self.rows.items()]
        joined = type(groups[0]).concatenate(groups) if len(groups) > 1 else groups[0]
        return _take(joined, _expanded(self.order))


@dataclass(frozen=True, eq=False)
class Block:
    """A bounded set of embedded bags, with all that a worker needs in order to read them."""

    bag_keys: Array
    piece_rows: Mapping[str, PieceRows]

    def __len__(self) -> int:
        return len(self.bag_keys)

    def read(self, store: Store) -> dict[str, Embedded]:
        """Read each view of the bags, by view name."""
        return {view_name: rows.read(store) for view_name, rows in self.piece_rows.items()}


@dataclass(frozen=True, eq=False)
class ViewIndex:
    """The bags that one view holds: ``bag_keys[i]`` is row ``rows[i]`` of piece ``pieces[i]``."""

    folder: str
    piece_keys: list[str]
    bag_keys: Array
    pieces: Array
    rows: Array

    @classmethod
    def of(cls, store: Store, folder: str) -> ViewIndex:
        """List a view's folder. Where pieces overlap, the one whose key sorts first is used."""
        nothing = np.empty(0, np.int32)
        held = {key: bag_keys_in(store, key) for key in store.prefetching(store.children(folder))}
        return cls(folder, [], np.empty(0, np.int64), nothing, nothing).with_pieces(held)

    def with_pieces(self, held: Mapping[str, Array]) -> ViewIndex:
        """Return the index with more pieces, given the bag keys that each holds, by its key."""
        piece_keys = sorted({*self.piece_keys, *held})
        rank = {key: position for position, key in enumerate(piece_keys)}
        known, added = (
            np.array([rank[key] for key in group], np.int32) for group in (self.piece_keys, held)
        )
        sizes = [len(bag_keys) for bag_keys in held.values()]
        bag_keys = np.concatenate([self.bag_keys, *held.values()])
        pieces = np.concatenate([known[self.pieces], np.repeat(added, sizes)])
        rows = np.concatenate([self.rows, *(np.arange(size, dtype=np.int32) for size in sizes)])
        order = np.lexsort((pieces, bag_keys))
        bag_keys.sort()
        is_first = np.r_[True, bag_keys[1:] != bag_keys[:-1]][: len(order)]
        order, bag_keys = pick(order, is_first), pick(bag_keys, is_first)
        return ViewIndex(self.folder, piece_keys, bag_keys, pieces[order], rows[order])

    def locate(self, bag_keys: Array) -> PieceRows:
        """Return where to read some bags, all of which this view must hold."""
        entries = np.searchsorted(self.bag_keys, bag_keys)
        groups = grouped(self.pieces[entries])
        rows = {
            self.piece_keys[piece]: _runs(self.rows[entries[members]]) for piece, members in groups
        }
        order = np.argsort(np.concatenate([members for _, members in groups]))
        return PieceRows(rows, _runs(order))


def _runs(numbers: Array) -> Array:
    """Do as `runs_of` does, in the smallest type that holds the result."""
    runs = runs_of(numbers)
    return runs.astype(np.min_scalar_type(int(runs.max(initial=0))))


def _expanded(runs: Array) -> Array:
    return ranges(*runs.T.astype(np.int64))


def _take(embedded: Embedded, rows: Array) -> Embedded:
    """Return some rows, with no copy if they are all the rows in order."""
    return embedded if np.array_equal(rows, np.arange(len(embedded))) else embedded[rows]


@dataclass(frozen=True, eq=False)
class EmbeddingIndex:
    """Which bags are stored for each of some views, and where."""

    views: Mapping[str, ViewIndex]

    @classmethod
    def of(cls, store: Store, folders: Mapping[str, str]) -> EmbeddingIndex:
        """List the folder of each view."""
        return cls({name: ViewIndex.of(store, folder) for name, folder in folders.items()})

    def with_pieces(self, held: Mapping[str, Array]) -> EmbeddingIndex:
        """Return the index with pieces that were just written, given their bag keys by piece key.

        Listing the folders again would not do: on a network disk, a listing may not yet show what
        another machine has written.
        """
        return EmbeddingIndex(
            {
                name: view.with_pieces(
                    {key: held[key] for key in held if key.startswith(f"{view.folder}/")}
                )
                for name, view in self.views.items()
            }
        )

    def missing(self, bag_keys: Array) -> dict[str, Array]:
        """Return, for each view, the mask of the bags that it does not hold."""
        return {name: ~is_among(bag_keys, view.bag_keys) for name, view in self.views.items()}

    def holds(self, bag_keys: Array) -> Array:
        """Return the mask of the bags that every view holds."""
        mask: Array = ~np.any(list(self.missing(bag_keys).values()), axis=0)
        return mask

    def block(self, bag_keys: Array) -> Block:
        """Locate some bags, which every view must hold."""
        return Block(bag_keys, {name: view.locate(bag_keys) for name, view in self.views.items()})

    def blocks(self, bag_keys: Array, size: int = 2048) -> list[Block]:
        """Locate some bags, in order, in blocks of at most `size`."""
        return [
            self.block(bag_keys[start : start + size]) for start in range(0, len(bag_keys), size)
        ]

    def consolidate(self, store: Store, groups: Iterable[Array]) -> EmbeddingIndex:
        """Copy each group of scattered bags into pieces of its own, and return the new index."""
        written = {}
        for bag_keys in groups:
            for view_name, embedded in self.block(bag_keys).read(store).items():
                folder = self.views[view_name].folder
                written[write_piece(store, folder, bag_keys, embedded, preferred=True)] = bag_keys
        return self.with_pieces(written)
