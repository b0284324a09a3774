"""Where the rows of parts lie once they have been scanned, and reading them from there."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from distreg_dask.core.arrays import Array, offsets_of, ranges
from distreg_dask.core.bags import BagArray, Categorical
from distreg_dask.core.table import grouped
from distreg_dask.readers.grouping.codes import Vocabulary
from distreg_dask.readers.grouping.external_sort import ExternalSorter, copy_ranges


class RowBlock(Protocol):
    """Some fragments that lie together. A fragment is the rows of one bag that one scan read."""

    @property
    def count(self) -> int:
        """The number of fragments."""

    @property
    def is_shared(self) -> bool:
        """Whether a pickled copy can be read by any worker."""

    def read(self, rows: Array) -> BagArray:
        """Read distinct fragments in the order asked, each as one bag, which need have no id."""


@dataclass(frozen=True)
class LocalBlock:
    """A `RowBlock` that a function of this process reads."""

    read: Callable[[Array], BagArray]
    count: int
    is_shared = False


@dataclass(frozen=True)
class PointLayout:
    """The columns and the precision in which all the parts of an intake are given."""

    numeric: tuple[str, ...]
    categories: tuple[str, ...]
    dtype: np.dtype[np.generic]
    is_weighted: bool


@dataclass(frozen=True, eq=False)
class SortedRows:
    """A `RowBlock` of all that one scan read, in this process's memory or temporary file."""

    sorter: ExternalSorter
    sizes: Array
    levels: Mapping[str, Vocabulary]
    layout: PointLayout
    is_shared = False

    @property
    def count(self) -> int:
        """The number of fragments."""
        return len(self.sizes)

    def read(self, rows: Array) -> BagArray:
        """Read fragments, each as one bag with no id."""
        arrays = _allocate(self.layout, int(self.sizes[rows].sum()))
        self.sorter.take(rows, self.sizes[rows], arrays)
        ids = np.empty(len(rows), object)
        return _as_bags(arrays, offsets_of(self.sizes[rows]), ids, self.layout, self.levels)


@dataclass(frozen=True, eq=False)
class StoredParts:
    """Where the rows of k parts lie. Calling it with indices reads those parts, each as one bag.

    It is thread-safe. If it `is_shared`, a `subset` of it is all that a worker needs.

    Attributes
    ----------
    ids : (k,) the bag of each part
    bounds : (k + 1,) part i is made of the fragments ``bounds[i]:bounds[i + 1]``, in that order
    block, row, size : each fragment's index in `blocks`, its place there, and its number of rows
    layout : what the rows are converted to, or None to leave a single block's rows as they are
    first_row : if rows are numbered, how many the input has before each fragment's scan
    """

    blocks: Sequence[RowBlock]
    ids: Array
    bounds: Array
    block: Array
    row: Array
    size: Array
    layout: PointLayout | None = None
    first_row: Array | None = None

    @classmethod
    def of(cls, read: Callable[[Array], BagArray], ids: Array, sizes: Array) -> StoredParts:
        """Describe parts that a function of this process reads, given their indices."""
        rows = np.arange(len(ids) + 1)
        block = np.zeros(len(ids), np.int32)
        return cls([LocalBlock(read, len(ids))], ids, rows, block, rows[:-1], sizes)

    def __len__(self) -> int:
        return len(self.ids)

    def __call__(self, indices: Sequence[int] | Array) -> BagArray:
        """Read some parts in the order asked."""
        return self.subset(indices).read()

    @property
    def is_shared(self) -> bool:
        """Whether a pickled copy can be read by any worker."""
        return all(block.is_shared for block in self.blocks)

    def locate(self, indices: Array) -> tuple[Array, Array]:
        """Return each part's block and its place there. The block is -1 if it is in fragments."""
        first = self.bounds[indices]
        return np.where(self.bounds[1:][indices] == first + 1, self.block[first], -1), self.row[
            first
        ]

    def subset(self, indices: Sequence[int] | Array) -> StoredParts:
        """Return where some parts lie, with only the blocks that they need."""
        chosen = np.asarray(indices, np.int64)
        counts = self.bounds[1:][chosen] - self.bounds[chosen]
        fragments = ranges(self.bounds[chosen], counts)
        used, block = np.unique(self.block[fragments], return_inverse=True)
        return StoredParts(
            [self.blocks[index] for index in used],
            self.ids[chosen],
            offsets_of(counts),
            block.astype(np.int32),
            self.row[fragments],
            self.size[fragments],
            self.layout,
            None if self.first_row is None else self.first_row[fragments],
        )

    def read(self) -> BagArray:
        """Read all the parts, holding the rows of only one block at a time beside the result."""
        starts, layout = offsets_of(self.size), self.layout
        offsets, ids = starts[self.bounds], self.ids.astype(object)
        if len(self.blocks) == 1:
            bags = replace(self.blocks[0].read(self.row), offsets=offsets, ids=ids)
            if layout is None:
                return bags
            weights = bags.point_weights() if layout.is_weighted else None
            return replace(
                bags, points=bags.points.astype(layout.dtype, copy=False), weights=weights
            )
        assert layout is not None
        arrays = _allocate(layout, int(starts[-1]))
        levels = {name: Vocabulary() for name in layout.categories}
        for index, members in grouped(self.block):
            members = members[np.argsort(self.row[members])]
            bags = self.blocks[index].read(self.row[members])
            for name, rows in _as_arrays(bags, levels).items():
                copy_ranges(
                    rows, bags.offsets[:-1], bags.offsets[1:], arrays[name], starts[members]
                )
        return _as_bags(arrays, offsets, ids, layout, levels)


def _allocate(layout: PointLayout, rows: int) -> dict[str, Array]:
    arrays: dict[str, Array] = {
        "points": np.empty((rows, len(layout.numeric)), layout.dtype),
        "categories": np.empty((rows, len(layout.categories)), np.int32),
    }
    return arrays | ({"weights": np.ones((rows, 1))} if layout.is_weighted else {})


def _as_arrays(bags: BagArray, levels: Mapping[str, Vocabulary]) -> dict[str, Array]:
    """Return the rows as `_allocate` lays them out, with their categories added to `levels`."""

    def recoded(column: Categorical, vocabulary: Vocabulary) -> Array:
        codes: Array = vocabulary.encode(column.levels.tolist())[column.codes]
        return codes

    arrays = {"points": bags.points}
    if bags.weights is not None:
        arrays["weights"] = bags.weights[:, None]
    if levels:
        columns = [recoded(bags.categories[name], levels[name]) for name in levels]
        arrays["categories"] = np.column_stack(columns)
    return {name: np.require(array, None, ["C", "W"]) for name, array in arrays.items()}


def _as_bags(
    arrays: Mapping[str, Array],
    offsets: Array,
    ids: Array,
    layout: PointLayout,
    levels: Mapping[str, Vocabulary],
) -> BagArray:
    weights = arrays["weights"][:, 0] if layout.is_weighted else None
    categories = {
        name: levels[name].decode(arrays["categories"][:, position])
        for position, name in enumerate(layout.categories)
    }
    return BagArray(arrays["points"], offsets, ids, weights, layout.numeric, categories)
