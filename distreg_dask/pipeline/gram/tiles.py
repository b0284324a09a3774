"""The blocked matrix of squared distances, and the stage that stores its tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import numpy as np

from distreg_dask.artifacts import keys, layouts
from distreg_dask.artifacts.choices import Space
from distreg_dask.artifacts.embeddings import Block, EmbeddingIndex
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


@dataclass(frozen=True, eq=False)
class GramBags:
    """The keys of the bags that a Gram matrix is for.

    Attributes
    ----------
    wanted : the bags that must have a row
    live : all the study's bags. One that is not wanted keeps its row, if it has one
    landmarks : if there are any, only the tiles between these and the rest are needed
    """

    wanted: Array
    live: Array
    landmarks: Array


@dataclass(frozen=True, eq=False)
class BlockedGram:
    """A matrix of squared distances, with all that a worker needs in order to get any tile.

    `run_id` names this fit's share of the workers' cache.
    """

    store: Store
    name: str
    geometry: Geometry
    dtype: str
    layout: Layout
    blocks: tuple[Block, ...]
    plan: GramPlan
    run_id: str

    @classmethod
    def of(
        cls,
        run: Run,
        space: Space,
        index: EmbeddingIndex,
        bags: GramBags,
        dtype: str,
        compute: ComputeSettings,
        run_id: str,
        scratch: bool,
    ) -> BlockedGram:
        """Lay out and plan a matrix. A `scratch` one neither uses nor leaves any stored tile."""
        name, geometry = keys.gram_name(space.name, dtype), space.geometry
        found = None if scratch else layouts.newest(run.store, name)
        block_size = compute.block_size or layouts.default_block_size(len(bags.wanted))
        layout = previous = found[1] if found else Layout(block_size)

        def live_and_embedded() -> tuple[Array, Array]:
            return np.isin(layout.bag_keys, bags.live), index.holds(layout.bag_keys)

        layout = layout.with_landmarks(bags.landmarks, *live_and_embedded())
        if layout.landmark_blocks and layout is not previous:
            index = index.consolidate(run.store, layout.blocks)  # Every task reads the landmarks.
        layout = layout.updated(bags.wanted, *live_and_embedded())
        shape = GramShape(
            len(layout.bag_keys),
            geometry.width,
            layout.block_size,
            dtype,
            layout.landmark_rows,
            geometry.all_vectors,
        )
        present = sum(map(previous.area, previous.pairs())) * shape.itemsize
        store = None if scratch else run.store
        plan = GramPlan.of(store, run.executor, shape, compute.gram, present)
        blocks = tuple(map(index.block, layout.blocks))
        return cls(run.store, name, geometry, dtype, layout, blocks, plan, run_id)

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
        self.store.put(self.layout.tile_key(self.name, pair), {"distances": tile})

    def read(self, pair: Pair) -> tuple[Array, bool]:
        """Return a stored tile, which the caller may overwrite, and whether it was damaged.

        A damaged tile is computed and stored again.
        """
        try:
            return self.store.get(self.layout.tile_key(self.name, pair))["distances"], False
        except DamagedError:
            self.write(pair, tile := self.compute(pair))
            return tile, True


def store_tiles(run: Run, gram: BlockedGram, cache_tile: Callable[[Pair, Array], None]) -> None:
    """Store every tile that is missing, copying whatever the previous layout's tiles hold of it.

    Each tile is made by the process that will multiply by it, and is given to `cache_tile` there.
    """
    if not gram.plan.stored:
        return
    layout, found = gram.layout, layouts.newest(run.store, gram.name)
    previous = found[1] if found else Layout(layout.block_size)
    listed = set(run.store.children(keys.tiles_folder(gram.name)))
    missing = {
        pair
        for pair in layout.pairs()
        if (key := layout.tile_key(gram.name, pair)) not in listed
        or run.store.attributes(key) is None
    }
    tasks, affinity = _tasks(layout, missing, run.executor.slots)
    work = partial(_store_tiles, gram, previous, cache_tile)
    results = run.map("Tiling", work, tasks, layout.areas(tasks), affinity)
    for task, computed in zip(tasks, results, strict=True):
        run.computed.update(tiles=computed, tiles_copied=len(task) - computed)
    if (previous.names, previous.landmark_blocks) != (layout.names, layout.landmark_blocks):
        layouts.save(run.store, gram.name, layout)


def _tasks(layout: Layout, wanted: set[Pair], slots: int) -> tuple[list[list[Pair]], list[int]]:
    """Cut the `wanted` tiles into tasks, and return those with the slot that each should run on.

    That is the slot to which a pass of the solver gives those tiles. The slots take turns.
    """
    # Few tasks per slot, since each carries the whole layout and reads a block once for many tiles.
    step = max(1, min(32, len(wanted) // (4 * slots)))
    groups, queues = layout.tile_groups(), []
    for slot, part in enumerate(partition(groups, layout.areas(groups), slots)):
        pairs = [pair for group in part for pair in group if pair in wanted]
        queues.append([(pairs[start : start + step], slot) for start in range(0, len(pairs), step)])
    interleaved = [task for turn in zip_longest(*queues) for task in turn if task]
    return [task for task, _ in interleaved], [slot for _, slot in interleaved]


def _store_tiles(
    gram: BlockedGram,
    previous: Layout,
    cache_tile: Callable[[Pair, Array], None],
    pairs: Sequence[Pair],
) -> int:
    """Write each tile while computing the next. Returns how many were not merely copied."""

    def write(pair: Pair, tile: Array) -> None:
        gram.write(pair, tile)
        cache_tile(pair, tile)

    computed = 0
    with ThreadPoolExecutor(1) as writer:
        writing = writer.submit(lambda: None)
        for pair in pairs:
            try:
                tile, is_new = _assemble(gram, previous, pair)
            except DamagedError as error:
                if not error.key.startswith(keys.TILES):
                    raise
                tile, is_new = gram.compute(pair), True
            writing.result()
            writing = writer.submit(write, pair, tile)
            computed += is_new
        writing.result()
    return computed


def _assemble(gram: BlockedGram, previous: Layout, pair: Pair) -> tuple[Array, bool]:
    """Build a tile from the previous layout's. Also returns whether any entry was computed."""
    rows, columns = (_previous_blocks(previous, gram.layout.blocks[block]) for block in pair)
    new_rows, new_columns = rows.pop(-1, None), columns.pop(-1, None)
    if not rows or not columns:
        return gram.compute(pair), True
    tile = np.empty([len(gram.blocks[block]) for block in pair], gram.dtype)
    for row_block, (to_rows, from_rows) in rows.items():
        for column_block, (to_columns, from_columns) in columns.items():
            low, high = sorted((row_block, column_block))
            old = gram.store.get(previous.tile_key(gram.name, (low, high)))["distances"]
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


def _previous_blocks(previous: Layout, block: Array) -> dict[int, tuple[Array, Array]]:
    """Group a block's bags by their block in the previous layout, or -1 if they are new.

    Each group has its bags' rows in `block`, and their rows in the previous one.
    """
    rows = positions(block, previous.bag_keys)
    origins = np.searchsorted(previous.offsets, rows, "right") - 1
    return {old: (to, rows[to] - previous.offsets[old]) for old, to in grouped(origins)}
