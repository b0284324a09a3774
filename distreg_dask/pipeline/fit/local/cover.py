"""The stage that cuts a fit's bags into patches, and finds the members of each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.artifacts.choices import Space
from distreg_dask.artifacts.embeddings import Block, EmbeddingIndex
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.encoder import Geometry
from distreg_dask.core.labels import Labels
from distreg_dask.core.local import Partition
from distreg_dask.core.table import positions, slices
from distreg_dask.pipeline.embed.bags import embed_in_space, embeddable
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.executor import one_blas_thread
from distreg_storage import Store

PATCH_BAGS = 2048
_PIVOTS = 128
# The partition is fitted on all the bags up to the first number, or on one in the second.
_SAMPLED_BAGS, _SAMPLED_ONE_IN = 32_768, 32
_TASK_BAGS, _TASKS_PER_SLOT = 65_536, 2


@dataclass(frozen=True, eq=False)
class Cover:
    """The patches of some `EmbeddedBags`.

    Attributes
    ----------
    totals : those of the bags that the partition was made for
    pivots : the rows of its pivots
    members, shares : for each patch, the increasing rows of its bags, and their shares in it
    """

    partition: Partition
    totals: Array
    pivots: Array
    members: Sequence[Array]
    shares: Sequence[Array]

    def sample(self, count: int) -> list[int]:
        """Return up to `count` patches that have bags, spread evenly through the tree."""
        filled = np.flatnonzero([len(rows) > 1 for rows in self.members])
        parts = np.array_split(filled, max(1, min(count, len(filled))))
        return [int(part[len(part) // 2]) for part in parts if len(part)]


@dataclass(frozen=True, eq=False)
class EmbeddedBags:
    """The n labelled bags of a fit, embedded in a space. A *row* is a place among them.

    Attributes
    ----------
    bag_keys, effective_sizes : (n,) arrays, in order of key
    shuffled : the rows in a random order, so that any prefix is a fair sample
    """

    run: Run
    space: Space
    index: EmbeddingIndex
    bag_keys: Array
    effective_sizes: Array
    labels: Labels
    shuffled: Array

    @classmethod
    def of(
        cls, run: Run, catalog: Catalog, labels: Labels, space: Space, seed: int
    ) -> EmbeddedBags:
        """Embed whichever bags of a catalog are not embedded yet, and take the labelled ones."""
        work = partial(embed_in_space, run, catalog, space, embeddable(catalog, space.encoder))
        index, rows = run.stage("embed", work), np.flatnonzero(labels.labelled)
        shuffled = np.searchsorted(rows, in_random_order(catalog, rows, seed))
        sizes = np.asarray(catalog.bags["effective"][rows])
        return cls(run, space, index, catalog.bag_keys[rows], sizes, labels[rows], shuffled)

    def __len__(self) -> int:
        return len(self.bag_keys)

    @property
    def totals(self) -> Array:
        """The number of the bags that have each column of labels, or the sum of their weights."""
        given, weights = ~np.isnan(self.labels.matrix), self.labels.design.weights
        return np.asarray(given.sum(axis=0, dtype=float) if weights is None else weights @ given)

    def block(self, rows: Array) -> Block:
        """Locate the bags at some rows."""
        return self.index.block(self.bag_keys[rows])

    def tasks(self, rows: Array) -> list[list[Block]]:
        """Cut some increasing rows into tasks, each of which reads its blocks one at a time."""
        size = min(_TASK_BAGS, -(-len(rows) // (_TASKS_PER_SLOT * self.run.executor.slots)))
        return [self.index.blocks(self.bag_keys[rows[cut]]) for cut in slices(len(rows), size)]

    def cover(self, size: int, previous: Model | None = None) -> Cover:
        """Cut the bags into patches of at most about `size`.

        The partition of a `previous` model is kept while its pivots are all here and no target's
        bags have doubled or halved, so that only the patches that have changed need solving again.
        """
        same = self.space.name, self.labels.targets
        if previous and previous.patches and (previous.space.name, previous.targets) == same:
            kept = previous.patches
            pivots = positions(previous.bag_keys[kept.pivots], self.bag_keys)
            doublings = np.abs(np.log2(self.totals / kept.totals)).max()
            if len(kept) > 1 and pivots.min() >= 0 and doublings < 1:
                return self._cover(kept.partition, kept.totals, pivots)
        sample = self.shuffled[: max(_SAMPLED_BAGS, len(self) // _SAMPLED_ONE_IN)]
        pivots, in_order = sample[:_PIVOTS], np.sort(sample)
        work = partial(_distances, self.run.store, self.space.geometry, self.block(pivots))
        tasks = self.tasks(in_order)
        parts = self.run.map("Cutting patches", work, tasks, map(len, tasks))
        distances = np.concatenate(list(parts))[np.searchsorted(in_order, sample)]
        with one_blas_thread():
            partition = Partition.fit(distances, len(self), size)
        return self._cover(partition, self.totals, pivots)

    def _cover(self, partition: Partition, totals: Array, pivots: Array) -> Cover:
        run, tasks, start = self.run, self.tasks(np.arange(len(self))), 0
        work = partial(_route, run.store, self.space.geometry, self.block(pivots), partition)
        members = [[np.empty(0, np.int32)] for _ in range(len(partition))]
        shares = [[np.empty(0)] for _ in range(len(partition))]
        results = run.map("Filling patches", work, tasks, map(len, tasks))
        for blocks, covering in zip(tasks, results, strict=True):
            for patch, rows, parts in covering:
                members[patch].append((start + rows).astype(np.int32))
                shares[patch].append(parts)
            start += sum(map(len, blocks))
        joined = ([np.concatenate(each) for each in lists] for lists in (members, shares))
        return Cover(partition, totals, pivots, *joined)


def _distances(store: Store, geometry: Geometry, pivots: Block, blocks: Sequence[Block]) -> Array:
    return np.concatenate(list(_to_pivots(store, geometry, pivots, blocks)), dtype=np.float32)


def _route(
    store: Store, geometry: Geometry, pivots: Block, partition: Partition, blocks: Sequence[Block]
) -> list[tuple[int, Array, Array]]:
    return list(partition.cover(np.concatenate(list(_to_pivots(store, geometry, pivots, blocks)))))


def _to_pivots(
    store: Store, geometry: Geometry, pivots: Block, blocks: Sequence[Block]
) -> Iterator[Array]:
    columns = geometry.join(pivots.read(store))
    for block in blocks:
        yield geometry.join(block.read(store)).squared_distances(columns, np.float64)
