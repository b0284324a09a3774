"""Which bags share a block of the Gram matrix, and how that changes as bags come and go.

Blocks are left alone as far as possible, since their tiles are then reused as they stand. A block
keeps removed bags, masked, until a quarter of it is dead. New bags start a block of their own,
which swallows any open block up to twice its size: so there are only a few open blocks, and a bag
is copied only a few times on its way to a full one.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distreg_dask.artifacts.choices import successor
from distreg_dask.artifacts.keys import LAYOUTS
from distreg_dask.core.arrays import Array, offsets_of
from distreg_storage import Store, fingerprint

Pair = tuple[int, int]
_LEAST_ALIVE = 0.75
_TINY_SHARE = 16


@dataclass(frozen=True, eq=False)
class Layout:
    """The ordinals of each block. The matrix's rows are the blocks end to end.

    The first `leading` blocks, if any, are landmarks: then only their tiles with the rest exist.
    """

    block_size: int
    blocks: tuple[Array, ...] = ()
    leading: int = 0

    @cached_property
    def bag_keys(self) -> Array:
        """The ordinal of each row."""
        return np.concatenate([np.empty(0, np.int64), *self.blocks])

    @cached_property
    def offsets(self) -> Array:
        """The row at which each block starts, and the number of rows."""
        return offsets_of(np.array([len(block) for block in self.blocks], np.int64))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """A fingerprint of each block."""
        return tuple(fingerprint(block)[:20] for block in self.blocks)

    def rows(self, block: int) -> slice:
        """A block's rows of the matrix."""
        return slice(int(self.offsets[block]), int(self.offsets[block + 1]))

    def groups(self) -> list[list[Pair]]:
        """The tiles that a pass needs together: each alone or, with landmarks, each column's."""
        count, leading = len(self.blocks), self.leading
        if leading:
            return [[(row, column) for row in range(leading)] for column in range(leading, count)]
        return [[(row, column)] for row in range(count) for column in range(row, count)]

    def pairs(self) -> list[Pair]:
        """The tiles of the upper triangle, row by row; with landmarks, column by column."""
        return [pair for group in self.groups() for pair in group]

    def area(self, pair: Pair) -> int:
        """The number of entries in a tile."""
        return len(self.blocks[pair[0]]) * len(self.blocks[pair[1]])

    def areas(self, groups: Iterable[Iterable[Pair]]) -> list[int]:
        """The number of entries in each group of tiles."""
        return [sum(map(self.area, group)) for group in groups]

    def tile_name(self, pair: Pair) -> str:
        """What a tile is stored as."""
        return f"{self.names[pair[0]]}-{self.names[pair[1]]}"

    def evolved(self, wanted: Array, alive: Array, embedded: Array) -> Layout:
        """The layout that holds the `wanted` ordinals, and shares most with this one.

        `alive` and `embedded` are masks over this layout's rows. A block with a bag that is no
        longer embedded must go, since new tiles could not be computed against it.
        """
        kept, loose = [], []
        for index, block in enumerate(self.blocks):
            rows = self.rows(index)
            if alive[rows].mean() >= _LEAST_ALIVE and embedded[rows].all():
                kept.append(block)
            else:
                loose.append(block[alive[rows] & embedded[rows]])
        loose.append(np.setdiff1d(wanted, np.concatenate([wanted[:0], *kept, *loose])))
        pending = sum(map(len, loose))
        while pending and len(kept) > self.leading:
            smallest = min(range(self.leading, len(kept)), key=lambda index: len(kept[index]))
            size = len(kept[smallest])
            if size >= self.block_size or size > max(2 * pending, self.block_size // _TINY_SHARE):
                break
            loose.insert(0, kept.pop(smallest))
            pending += size
        return Layout(self.block_size, (*kept, *self.cut(np.concatenate(loose))), self.leading)

    def cut(self, bag_keys: Array) -> tuple[Array, ...]:
        """Ordinals as full blocks, and at most one open one."""
        starts = range(0, len(bag_keys), self.block_size)
        return tuple(bag_keys[start : start + self.block_size] for start in starts)

    def led_by(self, landmarks: Array, alive: Array, embedded: Array) -> Layout:
        """This layout if its own landmarks can serve instead of these; else a new one."""
        head = int(self.offsets[self.leading])
        rows = [self.rows(block) for block in range(self.leading)]
        sound = all(alive[r].mean() >= _LEAST_ALIVE and embedded[r].all() for r in rows)
        if sound and head == len(landmarks):
            return self
        blocks = self.cut(landmarks)
        return Layout(self.block_size, blocks, len(blocks))


def default_block_size(count: int) -> int:
    """A few blocks for a small study, so that they spread over workers; 2,048 for a large one."""
    return int(np.clip(1 << (count // 6).bit_length(), 256, 2048))


def last(store: Store, name: str) -> tuple[str, Layout] | None:
    """The key and content of the newest layout whose tiles were all stored under `name`."""
    for key in reversed(store.children(f"{LAYOUTS}/{name}")):
        if (about := store.attributes(key)) is not None:
            arrays = store.get(key)
            blocks = np.split(arrays["ordinals"], arrays["offsets"][1:-1])
            return key, Layout(about["block_size"], tuple(blocks), about["leading"])
    return None


def save(store: Store, name: str, layout: Layout) -> None:
    """Record that every tile of a layout is stored."""
    key = successor(store, f"{LAYOUTS}/{name}", fingerprint(layout.names))
    arrays = {"ordinals": layout.bag_keys, "offsets": layout.offsets}
    store.put(key, arrays, {"block_size": layout.block_size, "leading": layout.leading})
