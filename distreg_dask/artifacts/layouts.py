"""Which bags share a block of the Gram matrix, and how that changes as bags come and go.

Blocks are left alone as far as possible, since their tiles are then reused as they stand. A block
keeps removed bags, masked, until they are a quarter of it. New bags start a block of their own,
which absorbs any partly filled block of up to twice its size. So only a few blocks are partly
filled, and a bag is copied only a few times on its way to a full one.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations_with_replacement, pairwise

import numpy as np

from distreg_dask.artifacts import keys
from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.table import is_among
from distreg_storage import Store

Pair = tuple[int, int]  # The row block and the column block of a tile.
_LEAST_LIVE_SHARE = 0.75
# A block that is smaller than the full size divided by this is always merged.
_TINY_BLOCK_DIVISOR = 16


@dataclass(frozen=True, eq=False)
class Layout:
    """The bag keys of each block. The rows of the matrix are the blocks end to end.

    The first `landmark_blocks` blocks hold the landmarks. If there are any, only their tiles with
    the other blocks exist.
    """

    block_size: int
    blocks: tuple[Array, ...] = ()
    landmark_blocks: int = 0
    bag_keys: Array = field(init=False)  # The bag key of each row.

    def __post_init__(self) -> None:
        # The blocks become views of one array, so that each key is held once.
        bag_keys = np.concatenate([np.empty(0, np.int64), *self.blocks])
        views = tuple(bag_keys[start:stop] for start, stop in pairwise(self.offsets))
        object.__setattr__(self, "bag_keys", bag_keys)
        object.__setattr__(self, "blocks", views)

    @cached_property
    def offsets(self) -> Array:
        """The row at which each block starts, followed by the number of rows."""
        return offsets_of(np.array([len(block) for block in self.blocks], np.int64))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """A fingerprint of each block."""
        return tuple(map(keys.block_name, self.blocks))

    @property
    def landmark_rows(self) -> int:
        """The number of rows in the landmark blocks, removed bags included."""
        return int(self.offsets[self.landmark_blocks])

    def rows(self, block: int) -> slice:
        """Return a block's rows of the matrix."""
        return slice(int(self.offsets[block]), int(self.offsets[block + 1]))

    def tile_groups(self) -> list[list[Pair]]:
        """Group the tiles that one task must have together: with landmarks, those of a column.

        Otherwise they are in Z-order, in which a stretch of tiles touches few blocks.
        """
        count, first = len(self.blocks), self.landmark_blocks
        if first:
            return [[(row, column) for row in range(first)] for column in range(first, count)]
        spread = [int(f"{block:b}", 4) for block in range(count)]  # A 0 goes before each bit.
        pairs = combinations_with_replacement(range(count), 2)
        return [[pair] for pair in sorted(pairs, key=lambda p: 2 * spread[p[0]] + spread[p[1]])]

    def pairs(self) -> list[Pair]:
        """List the tiles of the upper triangle or, with landmarks, of its first rows."""
        return [pair for group in self.tile_groups() for pair in group]

    def area(self, pair: Pair) -> int:
        """Return the number of entries in a tile."""
        return len(self.blocks[pair[0]]) * len(self.blocks[pair[1]])

    def areas(self, groups: Iterable[Iterable[Pair]]) -> list[int]:
        """Return the number of entries in each group of tiles."""
        return [sum(map(self.area, group)) for group in groups]

    def tile_key(self, gram_name: str, pair: Pair) -> str:
        """Return the key of a tile of the named Gram matrix."""
        return keys.tile_key(gram_name, self.names[pair[0]], self.names[pair[1]])

    def updated(self, wanted: Array, live: Array, embedded: Array) -> Layout:
        """Return the layout that holds the `wanted` bags, and keeps the most blocks of this one.

        `live` and `embedded` are masks over this layout's rows. A block with a bag that is no
        longer embedded must go, since new tiles could not be computed against it.
        """
        kept, loose = [], []
        for index, block in enumerate(self.blocks):
            if self._is_reusable(index, live, embedded):
                kept.append(block)
            else:
                loose.append(block[live[self.rows(index)] & embedded[self.rows(index)]])
        loose.append(
            np.sort(wanted[~is_among(wanted, np.concatenate([wanted[:0], *kept, *loose]))])
        )
        pending, first = sum(map(len, loose)), self.landmark_blocks
        while pending and len(kept) > first:
            smallest = min(range(first, len(kept)), key=lambda index: len(kept[index]))
            size, tiny = len(kept[smallest]), self.block_size // _TINY_BLOCK_DIVISOR
            if size >= self.block_size or size > max(2 * pending, tiny):
                break
            loose.insert(0, kept.pop(smallest))
            pending += size
        return Layout(self.block_size, (*kept, *self._cut(np.concatenate(loose))), first)

    def with_landmarks(self, landmarks: Array, live: Array, embedded: Array) -> Layout:
        """Return this layout if it has as many usable landmarks, or else a new one of these."""
        usable = all(self._is_reusable(b, live, embedded) for b in range(self.landmark_blocks))
        if usable and self.landmark_rows == len(landmarks):
            return self
        blocks = self._cut(landmarks)
        return Layout(self.block_size, blocks, len(blocks))

    def _is_reusable(self, block: int, live: Array, embedded: Array) -> bool:
        rows = self.rows(block)
        return bool(live[rows].mean() >= _LEAST_LIVE_SHARE and embedded[rows].all())

    def _cut(self, bag_keys: Array) -> tuple[Array, ...]:
        starts = range(0, len(bag_keys), self.block_size)
        return tuple(bag_keys[start : start + self.block_size] for start in starts)


def default_block_size(n_bags: int) -> int:
    """Return a size that gives a small study a few blocks to share among workers, up to 2,048."""
    return int(np.clip(1 << (n_bags // 6).bit_length(), 256, 2048))


def newest(store: Store, gram_name: str) -> tuple[str, Layout] | None:
    """Return the key and the content of the newest layout whose tiles were all stored."""
    for key in reversed(store.children(keys.layouts_folder(gram_name))):
        if (about := store.attributes(key)) is not None:
            arrays = store.get(key)
            bag_keys = keys.join_bag_keys(arrays["ordinals"], arrays.get("digests"))
            blocks = np.split(bag_keys, arrays["offsets"][1:-1])
            return key, Layout(about["block_size"], tuple(blocks), about["leading"])
    return None


def save(store: Store, gram_name: str, layout: Layout) -> None:
    """Record that every tile of a layout is stored."""
    ordinals, digests = keys.split_bag_keys(layout.bag_keys)
    store.put(
        keys.next_layout_key(store, gram_name, layout.names),
        {"ordinals": ordinals, "digests": digests, "offsets": layout.offsets},
        {"block_size": layout.block_size, "leading": layout.landmark_blocks},
    )
