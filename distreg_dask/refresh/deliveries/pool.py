"""The stored and the newly read parts of some bags, side by side, for being compared."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.artifacts import shards
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.table import Table, grouped, positions
from distreg_dask.pipeline.ingest.shard_writer import TakeParts
from distreg_dask.readers.grouping.digests import hash_bag_rows
from distreg_dask.refresh.deliveries import chance
from distreg_storage import Store

_MAX_COPIES = 16  # A row is paired with this many of its copies in other files.
# The number of rows that each pair of parts has in common, by their increasing rows in the pool.
Links = dict[tuple[int, int], int]


@dataclass(frozen=True, eq=False)
class PartPool:
    """The stored and the newly read parts of the bags that some files touch.

    `table` has each part's ``bag`` (an index into `ids`), ``size``, ``digest`` and ``owner``. The
    owner of a stored part is its origin, and that of a new one is −1 − the index of its file.
    ``part`` is its row of ``catalog.parts``, or its number for `take`. Stored parts come first.
    """

    store: Store
    catalog: Catalog
    take: TakeParts
    ids: Array
    table: Table

    @classmethod
    def of(
        cls,
        store: Store,
        catalog: Catalog,
        new: Table,
        take: TakeParts,
        without: Array | None = None,
    ) -> PartPool:
        """Pool a table of `new_parts` with the parts that their bags have, less a mask of those."""
        ids = np.array(list(dict.fromkeys(new["id"])), object)
        bags, stored = positions(catalog.part_ids, ids), catalog.parts
        bags = bags if without is None else np.where(without, -1, bags)
        old = Table(stored, bag=bags, owner=stored["origin"], part=np.arange(len(bags)))
        both = (
            old.take(bags >= 0),
            Table(new, bag=positions(new["id"], ids), owner=-1 - new["file"]),
        )
        columns = ("bag", "size", "digest", "owner", "part")
        table = Table({name: np.concatenate([each[name] for each in both]) for name in columns})
        return cls(store, catalog, take, ids, table)

    @property
    def is_new(self) -> Array:
        """The mask of the parts that were just read."""
        return self.table["owner"] < 0

    def read(self, members: Array) -> BagArray:
        """Read some parts in the order asked, each as one bag."""
        parts, is_new = self.table["part"][members], self.is_new[members]
        groups = []
        if not is_new.all():
            groups.append(shards.read_parts(self.store, self.catalog, parts[~is_new]))
        if is_new.any():
            groups.append(replace(self.take(parts[is_new]), covariates={}))
        return shards.joined(groups)[np.argsort(np.argsort(is_new, kind="stable"))]

    def row_hashes(self, bags: BagArray) -> Array:
        """Hash the features and the weight of each row, so that a copy as float32 is equal."""
        bags = replace(bags, points=chance.at_common_precision(bags))
        return np.concatenate([h[:, 0] for _, h in hash_bag_rows(bags, self.catalog.roles)])


def file_sizes(pool: PartPool) -> Counter[int]:
    """Count the rows of each owner, in all the bags and not only those of the pool."""
    sizes, new = Counter[int](), pool.table.take(pool.is_new)
    for owners, counts in (
        (pool.catalog.parts["origin"], pool.catalog.parts["size"]),
        (new["owner"], new["size"]),
    ):
        sizes.update({owner: int(counts[rows].sum()) for owner, rows in grouped(owners)})
    return sizes


def number_copies(keys: Array) -> tuple[Array, Array]:
    """Return how many equal keys come before each key, and how many there are in all."""
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.concatenate([[True], keys[order][1:] != keys[order][:-1]]))
    counts = np.diff(starts, append=len(keys))
    before, total = np.empty((2, len(keys)), np.int64)
    before[order] = np.arange(len(keys)) - np.repeat(starts, counts)
    total[order] = np.repeat(counts, counts)
    return before, total


def equal_pairs(keys: Array, is_new: Array) -> Array:
    """Return the (2, pairs) increasing positions of equal keys, of which at least one is new."""
    order, found = np.argsort(keys, kind="stable"), [np.empty((2, 0), np.int64)]
    for distance in range(1, _MAX_COPIES + 1):
        pairs = np.stack([order[:-distance], order[distance:]])
        pairs = pairs[:, keys[pairs[0]] == keys[pairs[1]]]
        if not pairs.size:
            break
        found.append(pairs[:, is_new[pairs].any(axis=0)])
    return np.concatenate(found, axis=1)
