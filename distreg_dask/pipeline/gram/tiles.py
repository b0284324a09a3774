"""The blocked matrix of squared distances, and the stage that stores its upper triangle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import numpy as np

from distreg_dask.artifacts import layouts
from distreg_dask.artifacts.choices import Space
from distreg_dask.artifacts.embeddings import Block, EmbeddingIndex
from distreg_dask.artifacts.keys import TILES
from distreg_dask.artifacts.layouts import Layout, Pair
from distreg_dask.core.arrays import Array
from distreg_dask.core.encoder import Geometry
from distreg_dask.core.hilbert import Joint
from distreg_dask.core.table import grouped, positions
from distreg_dask.pipeline.gram.plan import GramPlan, GramShape
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.cache import WorkerCache
from distreg_dask.runtime.executor import partition
from distreg_dask.settings import ComputeSettings
from distreg_storage import DamagedError, Store


def gram_name(space: Space, dtype: str) -> str:
    """What the tiles and layouts of a space are filed under."""
    return f"{space.key}-{dtype}"


@dataclass(frozen=True, eq=False)
class GramBags:
    """The ordinals that a matrix is `wanted` for. Others that are `alive` keep any place they have.

    With `landmarks`, only the tiles between those and the rest are needed.
    """

    wanted: Array
    alive: Array
    landmarks: Array


@dataclass(frozen=True, eq=False)
class BlockedGram:
    """All that a worker needs in order to get any tile. `stage` names its kept data."""

    store: Store
    name: str
    geometry: Geometry
    dtype: str
    layout: Layout
    blocks: tuple[Block, ...]
    plan: GramPlan
    stage: str

    @classmethod
    def of(
        cls,
        run: Run,
        space: Space,
        embedding_index: EmbeddingIndex,
        members: GramBags,
        dtype: str,
        compute: ComputeSettings,
        stage: str,
        scratch: bool,
    ) -> BlockedGram:
        """Lay the members out. A `scratch` matrix neither uses nor leaves any stored tile."""
        name = gram_name(space, dtype)
        found = None if scratch else layouts.last(run.store, name)
        size = compute.block_size or layouts.default_block_size(len(members.wanted))
        layout = before = found[1] if found else Layout(size)

        def masks() -> tuple[Array, Array]:
            return np.isin(layout.bag_keys, members.alive), embedding_index.holds(layout.bag_keys)

        layout = layout.led_by(members.landmarks, *masks())
        if layout.leading and layout is not before:
            embedding_index = embedding_index.gathering(run.store, space.encoder, layout.blocks)
        layout = layout.evolved(members.wanted, *masks())
        landmarks = int(layout.offsets[layout.leading])
        matrix = GramShape(
            len(layout.bag_keys), space.geometry.width, layout.block_size, dtype, landmarks
        )
        present = sum(map(before.area, before.pairs())) * matrix.itemsize
        plan = GramPlan.of(
            None if scratch else run.store, run.executor, matrix, compute.gram, present
        )
        blocks = tuple(map(embedding_index.block, layout.blocks))
        return cls(run.store, name, space.geometry, dtype, layout, blocks, plan, stage)

    def key(self, layout: Layout, pair: Pair) -> str:
        """Where a tile of this or an earlier layout is stored."""
        return f"{TILES}/{self.name}/{layout.tile_name(pair)}"

    def embedded(self, block: int) -> Joint:
        """A block's bags, in the tiles' precision."""
        return WorkerCache(self.stage, "blocks", self.plan.block_memory, self.plan.room).get(
            block, lambda: self.geometry.join(self.blocks[block].read(self.store), self.dtype)
        )

    def sides(self, pair: Pair) -> tuple[Joint, Joint]:
        """The bags of a tile's rows and columns, which on the diagonal are one object."""
        rows = self.embedded(pair[0])
        return rows, rows if pair[0] == pair[1] else self.embedded(pair[1])

    def compute(self, pair: Pair) -> Array:
        """A tile, from the embeddings."""
        rows, columns = self.sides(pair)
        return rows.squared_distances(columns, self.dtype)

    def read(self, pair: Pair) -> tuple[Array, bool]:
        """A stored tile that the caller may overwrite, and whether it had to be recomputed."""
        key = self.key(self.layout, pair)
        try:
            return self.store.get(key)["distances"], False
        except DamagedError:
            tile = self.compute(pair)
            self.store.put(key, {"distances": tile})
            return tile, True


def store_tiles(run: Run, gram: BlockedGram, keep: Callable[[Pair, Array], None]) -> None:
    """Store every tile that is missing, copying what the last layout's tiles hold of it.

    Each is made by the process that will multiply by it, and is then given to `keep` there.
    """
    if not gram.plan.stored:
        return
    found = layouts.last(run.store, gram.name)
    before = found[1] if found else Layout(gram.layout.block_size)
    listed = set(run.store.children(f"{TILES}/{gram.name}"))
    missing = {
        pair
        for pair in gram.layout.pairs()
        if (key := gram.key(gram.layout, pair)) not in listed or run.store.attributes(key) is None
    }
    tasks, affinity = _tasks(gram.layout, missing, run.executor.slots)
    costs = gram.layout.areas(tasks)
    results = run.map("Tiling", partial(_store, gram, before, keep), tasks, costs, affinity)
    for task, computed in zip(tasks, results, strict=True):
        run.computed.update(tiles=computed, tiles_copied=len(task) - computed)
    if (before.names, before.leading) != (gram.layout.names, gram.layout.leading):
        layouts.save(run.store, gram.name, gram.layout)


def _tasks(layout: Layout, wanted: set[Pair], slots: int) -> tuple[list[list[Pair]], list[int]]:
    """Runs of tiles, for each slot in turn, and the slot that a pass would give each to."""
    # A few tasks per slot: each carries the whole layout, and reads a block once for many tiles.
    step = max(1, min(32, len(wanted) // (4 * slots)))
    groups, queues = layout.groups(), []
    for seat, hand in enumerate(partition(groups, layout.areas(groups), slots)):
        pairs = [pair for group in hand for pair in group if pair in wanted]
        queues.append([(pairs[start : start + step], seat) for start in range(0, len(pairs), step)])
    seated = [task for turn in zip_longest(*queues) for task in turn if task]
    return [task for task, _ in seated], [seat for _, seat in seated]


def _store(
    gram: BlockedGram, before: Layout, keep: Callable[[Pair, Array], None], pairs: Sequence[Pair]
) -> int:
    """Each tile is written while the next is computed. Returns how many were not merely copied."""

    def write(pair: Pair, tile: Array) -> None:
        gram.store.put(gram.key(gram.layout, pair), {"distances": tile})
        keep(pair, tile)

    computed = 0
    with ThreadPoolExecutor(1) as writer:
        writing = writer.submit(lambda: None)
        for pair in pairs:
            try:
                tile, fresh = _assemble(gram, before, pair)
            except DamagedError as error:
                if not error.key.startswith(TILES):
                    raise
                tile, fresh = gram.compute(pair), True
            writing.result()
            writing = writer.submit(write, pair, tile)
            computed += fresh
        writing.result()
    return computed


def _assemble(gram: BlockedGram, before: Layout, pair: Pair) -> tuple[Array, bool]:
    """A tile, and whether any of it was computed rather than copied."""
    rows, columns = (_origins(before, gram.layout.blocks[block]) for block in pair)
    new_rows, new_columns = rows.pop(-1, None), columns.pop(-1, None)
    if not rows or not columns:
        return gram.compute(pair), True
    tile = np.empty([len(gram.blocks[block]) for block in pair], gram.dtype)
    for row_block, (to_rows, from_rows) in rows.items():
        for column_block, (to_columns, from_columns) in columns.items():
            low, high = sorted((row_block, column_block))
            old = gram.store.get(gram.key(before, (low, high)))["distances"]
            old = old.T if row_block > column_block else old
            tile[np.ix_(to_rows, to_columns)] = old[from_rows][:, from_columns]
    if new_columns is not None:
        new = gram.embedded(pair[1])[new_columns[0]]
        tile[:, new_columns[0]] = gram.embedded(pair[0]).squared_distances(new, gram.dtype)
    if new_rows is not None:
        new = gram.embedded(pair[0])[new_rows[0]]
        tile[new_rows[0]] = new.squared_distances(gram.embedded(pair[1]), gram.dtype)
        if pair[0] == pair[1]:  # Rounding must not make the matrix unsymmetric.
            tile = np.minimum(tile, tile.T)
    return tile, new_rows is not None or new_columns is not None


def _origins(before: Layout, block: Array) -> dict[int, tuple[Array, Array]]:
    """By earlier block, or -1 for none: its bags' rows in `block`, and their rows in it."""
    rows = positions(block, before.bag_keys)
    homes = np.searchsorted(before.offsets, rows, "right") - 1
    return {home: (to, rows[to] - before.offsets[home]) for home, to in grouped(homes)}
