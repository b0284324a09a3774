"""The part of a Gram matrix that one task is sent, and the sums that tasks send back."""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from distreg_dask.artifacts import keys
from distreg_dask.artifacts.embeddings import Block
from distreg_dask.artifacts.layouts import Pair
from distreg_dask.core.arrays import Array
from distreg_dask.core.encoder import Geometry
from distreg_dask.core.hilbert import Embedded, Joint
from distreg_dask.pipeline.gram.plan import GramPlan
from distreg_dask.runtime.cache import WorkerCache
from distreg_dask.runtime.executor import Item
from distreg_storage import DamagedError, Store

# What a task has found, by block or by name. The values that tasks give for one key are added.
Sums = dict[Hashable, Any]


class GramBlock(NamedTuple):
    """A block's fingerprint, its number of bags, and where each view of them is stored.

    The last is pickled once, since every task of every pass is sent it and few have to read it.
    """

    name: str
    size: int
    piece_rows: bytes

    @classmethod
    def of(cls, name: str, block: Block) -> GramBlock:
        """Describe the block of this `name`."""
        return cls(name, len(block), pickle.dumps(block.piece_rows))

    def read(self, store: Store) -> dict[str, Embedded]:
        """Read each view of the bags, by view name."""
        return {view: rows.read(store) for view, rows in pickle.loads(self.piece_rows).items()}


@dataclass(frozen=True, eq=False)
class GramPart:
    """Some `blocks` of a matrix of squared distances, by number, and the tiles between them.

    `run_id` names this fit's share of the workers' cache.
    """

    store: Store
    name: str
    geometry: Geometry
    dtype: str
    plan: GramPlan
    run_id: str
    blocks: Mapping[int, GramBlock]

    def part(self, blocks: Iterable[int]) -> GramPart:
        """Return all that a task needs in order to work on some of the blocks."""
        own = {block: self.blocks[block] for block in sorted(set(blocks))}
        return GramPart(
            self.store, self.name, self.geometry, self.dtype, self.plan, self.run_id, own
        )

    def embedded(self, block: int) -> Joint:
        """Return the embeddings of a block's bags, in the tiles' precision."""
        cache = WorkerCache(self.run_id, "blocks", self.plan.block_memory, self.plan.room)
        return cache.get(
            block, lambda: self.geometry.join(self.blocks[block].read(self.store), self.dtype)
        )

    def sides(self, pair: Pair) -> tuple[Joint, Joint]:
        """Return the embeddings of a tile's rows and columns: on the diagonal, the same object."""
        rows = self.embedded(pair[0])
        return rows, rows if pair[0] == pair[1] else self.embedded(pair[1])

    def compute(self, pair: Pair) -> Array:
        """Compute a tile from the embeddings."""
        rows, columns = self.sides(pair)
        return rows.squared_distances(columns, self.dtype)

    def write(self, pair: Pair, tile: Array) -> None:
        """Store a tile."""
        self.store.put(self._tile_key(pair), {"distances": tile})

    def read(self, pair: Pair) -> tuple[Array, bool]:
        """Return a stored tile, which the caller may overwrite, and whether it was damaged.

        A damaged tile is computed and stored again.
        """
        try:
            return self.store.get(self._tile_key(pair))["distances"], False
        except DamagedError:
            self.write(pair, tile := self.compute(pair))
            return tile, True

    def _tile_key(self, pair: Pair) -> str:
        return keys.tile_key(self.name, *(self.blocks[block].name for block in pair))


def add_sums(total: Sums, more: Sums) -> Sums:
    """Add `more` to `total`, in place."""
    for key, value in more.items():
        if key in total:
            total[key] += value
        else:
            total[key] = value
    return total


def by_slot(parts: Iterable[list[Item]]) -> dict[int, list[Item]]:
    """Number the lists of work, which are one for each slot, and leave out the empty ones."""
    return {slot: part for slot, part in enumerate(parts) if part}
