"""Copying what is live out of mostly dead and of tiny objects. Nothing is recomputed.

Each copy is durable, and for shards committed, before its originals go: so a kill at any moment
leaves only duplicates, which the next collection frees.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.artifacts import embeddings, shards
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.keys import is_link, is_preferred
from distreg_dask.core.arrays import Array, batches
from distreg_dask.core.table import Table, grouped
from distreg_storage import DamagedError, ZarrStore

_PIECE_BYTES = 32 << 20
_MOST_ALIVE = 0.8
_TRIVIAL_BYTES = 256 << 10


@dataclass(frozen=True, eq=False)
class Remnant:
    """The part of a shard or a piece that is still needed.

    Attributes
    ----------
    members : which bags: catalog rows for a shard, or its own rows for a piece
    size : the object's bytes
    share : the fraction of them that is needed
    """

    key: str
    members: Array
    size: int
    share: float

    @property
    def live(self) -> int:
        """The bytes that are needed."""
        return int(self.size * self.share)

    @property
    def mostly_dead(self) -> bool:
        """Whether it is worth copying for the space alone."""
        return self.share <= _MOST_ALIVE


def merges(remnants: Sequence[Remnant], limit: int) -> list[list[Remnant]]:
    """Return groups of objects, each of which is to become one of at most `limit` bytes.

    A small object is copied only along with half its own bytes of others. So few stay small, and
    a bag is copied only a few times on its way to a full one.
    """
    small = sorted((r for r in remnants if r.live < limit // 4), key=lambda r: r.live)
    smaller = np.cumsum([0, *(remnant.live for remnant in small)])[:-1]
    worthy = [r.live for r, rest in zip(small, smaller, strict=True) if r.live <= 2 * rest]
    cutoff = max([_TRIVIAL_BYTES, *worthy])
    chosen = [remnant for remnant in remnants if remnant.mostly_dead or remnant.live <= cutoff]
    cuts = batches(np.array([remnant.live for remnant in chosen], np.int64), limit)
    return [chosen[cut] for cut in cuts if len(chosen[cut]) > 1 or chosen[cut][0].mostly_dead]


def shard_merges(store: ZarrStore, catalog: Catalog) -> list[list[Remnant]]:
    """Return the groups of a catalog's shards that are worth copying. A link never is."""
    remnants = []
    for shard, catalog_rows in grouped(catalog.bags["shard"]):
        if is_link(key := catalog.shards[shard]):
            continue
        with suppress(DamagedError):
            n_points, size = shards.extent(store, key)
            share = catalog.bags["size"][catalog_rows].sum() / n_points
            remnants.append(Remnant(key, catalog_rows, size, share))
    return merges(remnants, shards.SHARD_BYTES)


def merge_shards(store: ZarrStore, catalog: Catalog, group: Sequence[Remnant]) -> Catalog:
    """Write a group's bags as one shard, and return the catalog that finds them there."""
    catalog_rows = np.sort(np.concatenate([remnant.members for remnant in group]))
    key = shards.write(store, shards.read(store, catalog, catalog_rows))
    homes, rows = catalog.bags["shard"].copy(), catalog.bags["row"].copy()
    homes[catalog_rows], rows[catalog_rows] = len(catalog.shards), np.arange(len(catalog_rows))
    bags = Table(catalog.bags, shard=homes, row=rows)
    return replace(catalog, bags=bags, shards=(*catalog.shards, key))


def piece_merges(
    store: ZarrStore, held: Mapping[str, Array], rows: Mapping[str, Array]
) -> list[list[Remnant]]:
    """Return the groups of a view's pieces that are worth copying, each of a single data type."""
    alike: dict[tuple[object, ...], list[Remnant]] = {}
    for key in sorted(rows, key=lambda key: held[key][0]):
        layouts = store.layouts(key)
        size, share = sum(a.nbytes for a in layouts.values()), len(rows[key]) / len(held[key])
        kind = (
            is_preferred(key),
            *(a.data_type for name, a in layouts.items() if name != embeddings.DIGESTS),
        )
        alike.setdefault(kind, []).append(Remnant(key, rows[key], size, share))
    return [group for remnants in alike.values() for group in merges(remnants, _PIECE_BYTES)]


def merge_pieces(store: ZarrStore, group: Sequence[Remnant]) -> str:
    """Write a group's rows as one piece, and return its key."""
    parts = [embeddings.read_piece(store, r.key, r.members) for r in group]
    bag_keys = np.concatenate([embeddings.bag_keys_in(store, r.key)[r.members] for r in group])
    order = np.argsort(bag_keys)
    embedded = type(parts[0]).concatenate(parts)[order]
    folder, preferred = group[0].key.rpartition("/")[0], is_preferred(group[0].key)
    return embeddings.write_piece(
        store, folder, bag_keys[order], embedded, durable=True, preferred=preferred
    )
