"""The blocked matrix of squared distances, and the stage that stores its tiles."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product, zip_longest
from typing import NamedTuple

import numpy as np

from distreg_dask.artifacts import keys, layouts
from distreg_dask.artifacts.choices import Space
from distreg_dask.artifacts.embeddings import EmbeddingIndex
from distreg_dask.artifacts.layouts import Layout, Pair
from distreg_dask.core.arrays import Array
from distreg_dask.core.solver.systems import split_like
from distreg_dask.core.table import grouped, is_among, positions
from distreg_dask.pipeline.gram.kernel_tiles import KernelTiles
from distreg_dask.pipeline.gram.parts import GramBlock, GramPart, by_slot
from distreg_dask.pipeline.gram.plan import GramPlan, GramShape
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.executor import partition
from distreg_dask.settings import ComputeSettings
from distreg_storage import DamagedError

# The tiles of one task. It reads a block once for many of them, and reports progress at its end.
_FEWEST_TILES, _MOST_TILES = 4, 32


@dataclass(frozen=True, eq=False)
class GramBags:
    """The keys of the bags that a Gram matrix is for.

    Attributes
    ----------
    wanted : the bags that must have a row
    live : all the study's bags. One that is not wanted keeps its row, if it has one
    landmarks : if there are any, only the tiles between these and the rest are needed
    held : the bytes that the driver holds for the bags and their labels
    """

    wanted: Array
    live: Array
    landmarks: Array
    held: int


@dataclass(frozen=True, eq=False)
class BlockedGram(GramPart):
    """The whole of a matrix of squared distances, as the driver knows it. Tasks get a `part`."""

    layout: Layout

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
            return is_among(layout.bag_keys, bags.live), index.holds(layout.bag_keys)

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
            geometry.all_coordinates,
            bags.held,
        )
        present = sum(map(previous.area, previous.pairs())) * shape.itemsize
        store = None if scratch else run.store
        plan = GramPlan.of(store, run.executor, shape, compute.gram, present)
        blocks = {
            number: GramBlock.of(layout.names[number], index.block(block))
            for number, block in enumerate(layout.blocks)
        }
        return cls(run.store, name, geometry, dtype, plan, run_id, blocks, layout)

    def partitions(
        self, slots: int, wanted: Container[Pair] | None = None
    ) -> dict[int, list[Pair]]:
        """Share the tiles, or the `wanted` ones, among slots in about equal areas."""
        groups = self.layout.tile_groups()
        if wanted is not None:
            groups = [own for group in groups if (own := [p for p in group if p in wanted])]
        parts = partition(groups, self.layout.areas(groups), slots)
        return by_slot([pair for group in part for pair in group] for part in parts)


class _Origin(NamedTuple):
    """Some bags of a block, with their rows there and in a block of the previous layout.

    Attributes
    ----------
    number, name : those of the previous block, where the number -1 stands for new bags
    """

    number: int
    name: str
    rows: Array | slice
    previous_rows: Array | slice


class _TilingTask(NamedTuple):
    """Some tiles to store, the origins of their blocks' bags, and those of the tiles to cache."""

    tiles: KernelTiles
    pairs: Sequence[Pair]
    origins: Mapping[int, Sequence[_Origin]]
    to_cache: Container[Pair]


def store_tiles(
    run: Run, gram: BlockedGram, kernel_tiles: Callable[[Sequence[Pair]], KernelTiles]
) -> None:
    """Store every tile that is missing, copying whatever the previous layout's tiles hold of it.

    A first fit makes each tile in the process that will multiply by it, which caches it through
    the `kernel_tiles` of its task.
    """
    if not gram.plan.stored:
        return
    layout, found = gram.layout, layouts.newest(run.store, gram.name)
    previous = found[1] if found else Layout(layout.block_size)
    listed = set(run.store.children(keys.tiles_folder(gram.name)))
    by_key = {layout.tile_key(gram.name, pair): pair for pair in layout.pairs()}
    begun = run.store.prefetching([key for key in by_key if key in listed])
    stored = {key for key in begun if run.store.attributes(key) is not None}
    missing = {pair for key, pair in by_key.items() if key not in stored}
    origins = _origins(layout, previous, {block for pair in missing for block in pair})
    in_a_pass = {slot: set(pairs) for slot, pairs in gram.partitions(run.executor.slots).items()}

    def task(pairs: list[Pair], slot: int) -> _TilingTask:
        tiles, to_cache = kernel_tiles(pairs), set(pairs) & in_a_pass.get(slot, set())
        own = {block: origins[block] for block in tiles.gram.blocks}
        return _TilingTask(tiles, pairs, own, to_cache)

    batches, slots = _batches(gram.partitions(run.executor.slots, missing))
    tasks = map(task, batches, slots)
    results = run.map("Tiling", _store_tiles, tasks, layout.areas(batches), slots)
    for batch, computed in zip(batches, results, strict=True):
        run.computed.update(tiles=computed, tiles_copied=len(batch) - computed)
    if (previous.names, previous.landmark_blocks) != (layout.names, layout.landmark_blocks):
        layouts.save(run.store, gram.name, layout)


def _batches(partitions: Mapping[int, list[Pair]]) -> tuple[list[list[Pair]], list[int]]:
    """Cut each slot's tiles into tasks, and return those with their slots, which take turns."""
    queues = []
    for slot, pairs in partitions.items():
        step = int(np.clip(len(pairs) // 4, _FEWEST_TILES, _MOST_TILES))
        queues.append([(pairs[start : start + step], slot) for start in range(0, len(pairs), step)])
    interleaved = [task for turn in zip_longest(*queues) for task in turn if task]
    return [task for task, _ in interleaved], [slot for _, slot in interleaved]


def _origins(layout: Layout, previous: Layout, blocks: Iterable[int]) -> dict[int, list[_Origin]]:
    """Group the bags of some blocks by their block in the previous layout."""
    numbers, whole = {name: number for number, name in enumerate(previous.names)}, slice(None)
    origins, changed = {}, []
    for block in blocks:
        if (name := layout.names[block]) in numbers or not numbers:
            origins[block] = [_Origin(numbers.get(name, -1), name, whole, whole)]
        else:
            changed.append(block)
    if not changed:
        return origins
    bags = [layout.blocks[block] for block in changed]
    found = split_like(positions(np.concatenate(bags), previous.bag_keys), bags)
    for block, rows in zip(changed, found, strict=True):
        groups = grouped(np.searchsorted(previous.offsets, rows, "right") - 1)
        origins[block] = [
            _Origin(old, previous.names[old], members, rows[members] - previous.offsets[old])
            if old >= 0
            else _Origin(-1, "", members, whole)
            for old, members in groups
        ]
    return origins


def _store_tiles(task: _TilingTask) -> int:
    """Write each tile while computing the next. Returns how many were not merely copied."""
    gram = task.tiles.gram

    def write(pair: Pair, tile: Array) -> None:
        gram.write(pair, tile)
        if pair in task.to_cache:
            task.tiles.cache_tile(pair, tile)

    computed = 0
    with ThreadPoolExecutor(1) as writer:
        writing = writer.submit(lambda: None)
        for pair in task.pairs:
            try:
                tile, is_new = _assemble(gram, task.origins, pair)
            except DamagedError as error:
                if not error.key.startswith(keys.TILES):
                    raise
                tile, is_new = gram.compute(pair), True
            writing.result()
            writing = writer.submit(write, pair, tile)
            computed += is_new
        writing.result()
    return computed


def _assemble(
    gram: GramPart, origins: Mapping[int, Sequence[_Origin]], pair: Pair
) -> tuple[Array, bool]:
    """Build a tile from the previous layout's. Also returns whether any entry was computed."""
    rows, columns = ({origin.number: origin for origin in origins[block]} for block in pair)
    new_rows, new_columns = rows.pop(-1, None), columns.pop(-1, None)
    if not rows or not columns:
        return gram.compute(pair), True
    tile = np.empty([gram.blocks[block].size for block in pair], gram.dtype)
    row_numbers, column_numbers = map(np.arange, tile.shape)
    for row, column in product(rows.values(), columns.values()):
        low, high = (column, row) if row.number > column.number else (row, column)
        old = gram.store.get(keys.tile_key(gram.name, low.name, high.name))["distances"]
        old = old.T if row.number > column.number else old
        place = np.ix_(row_numbers[row.rows], column_numbers[column.rows])
        tile[place] = old[row.previous_rows][:, column.previous_rows]
    if new_columns is not None:
        new = gram.embedded(pair[1])[new_columns.rows]
        tile[:, new_columns.rows] = gram.embedded(pair[0]).squared_distances(new, gram.dtype)
    if new_rows is not None:
        new = gram.embedded(pair[0])[new_rows.rows]
        tile[new_rows.rows] = new.squared_distances(gram.embedded(pair[1]), gram.dtype)
        if pair[0] == pair[1]:  # Rounding must not make the matrix unsymmetric.
            tile = np.minimum(tile, tile.T)
    return tile, new_rows is not None or new_columns is not None
