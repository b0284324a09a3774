"""The part of prediction that runs on the workers: a model's raw scores for a batch of bags."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from distreg_dask.artifacts.embeddings import Block, EmbeddingIndex
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.bags import BagArray
from distreg_dask.core.hilbert import Embedded, Joint
from distreg_dask.core.local import Patches
from distreg_dask.core.sinkhorn.failures import catch_unconverged, raise_unconverged
from distreg_dask.core.table import Table, slices
from distreg_dask.runtime.cache import WorkerCache
from distreg_storage import Store

TILE_SIDE = 2048  # The distances that are held at a time are at most this number squared.
# A patch has few of the bags of any one block, so a local model works on larger blocks.
_LOCAL_BAGS, _LOCAL_NUMBERS = 16_384, 1 << 24

Cover = tuple[int, Array, Array]  # A patch, the rows of the bags that it covers, and their shares.


def bags_at_once(model: Model) -> int:
    """Return how many bags a model scores at a time, which is also a block of its support."""
    affordable = _LOCAL_NUMBERS // max(1, model.space.geometry.width)
    return int(np.clip(affordable, TILE_SIDE, _LOCAL_BAGS)) if model.patches else TILE_SIDE


@dataclass(frozen=True, eq=False)
class ScoredBatch:
    """A row per bag or subgroup, and the count of points with each category that was never seen.

    The rows have ``id``, ``scores``, ``nearest`` (the squared distance to a training bag),
    ``n_points`` and ``effective``.
    """

    rows: Table
    unseen: Counter[tuple[str, str]] = field(default_factory=Counter)


@dataclass(frozen=True, eq=False)
class Scorer:
    """A model and the blocks of its support, of which each process caches what fits.

    `pivots` are those of a local model's partition.
    """

    store: Store
    model: Model
    support: list[Block]
    pivots: Block
    cache: WorkerCache

    @classmethod
    def of(cls, store: Store, model: Model, index: EmbeddingIndex, cache: WorkerCache) -> Scorer:
        """Locate a model's bags, and leave out of it what no task needs."""
        light = replace(model, held_out={}, trained=model.trained[:0])
        pivots = Block(model.bag_keys[:0], {})
        if model.patches:
            pivots = index.block(model.bag_keys[model.patches.pivots])
        return cls(store, light, index.blocks(model.bag_keys, bags_at_once(model)), pivots, cache)

    def score_views(self, views: Mapping[str, Embedded]) -> Table:
        """Return the ``scores`` of embedded bags, and the squared distance to the ``nearest``.

        This is always done in float64, so that a result does not depend on the rest of its batch.
        """
        queries, patches = self.model.space.geometry.join(views), self.model.patches
        return self._score_locally(queries, patches) if patches else self._score_globally(queries)

    def _score_globally(self, queries: Joint) -> Table:
        model = self.model
        scores, nearest = np.tile(model.intercept, (len(queries), 1)), np.full(len(queries), np.inf)
        norms = queries.squared_norms()
        buffer = np.empty(len(queries) * max(map(len, self.support), default=0))
        for bags, coefficients in self.blocks():
            tile = buffer[: len(queries) * len(bags)].reshape(len(queries), len(bags))
            for strip in queries.fill(bags, tile):
                squared = tile[strip]
                nearest[strip] = np.minimum(nearest[strip], squared.min(axis=1))
                model.kernel.apply(squared, norms[strip], bags.squared_norms(), out=squared)
                scores[strip] += squared @ coefficients
        return Table(scores=scores, nearest=nearest)

    def _score_locally(self, queries: Joint, patches: Patches) -> Table:
        """Blend the patches that cover each bag. Its nearest bag is sought only in those."""
        model, norms = self.model, queries.squared_norms()
        distances = queries.squared_distances(self.pivot_bags(), np.float64)
        covering = list(patches.partition.cover(distances))
        scores, nearest = np.tile(model.intercept, (len(queries), 1)), np.full(len(queries), np.inf)
        for patch, rows, shares in covering:
            scores[rows] += np.outer(shares, patches.intercepts[patch] - model.intercept)
        for (_, rows, shares), bags, coefficients in self.patch_blocks(covering, TILE_SIDE**2):
            squared = queries[rows].squared_distances(bags, np.float64)
            nearest[rows] = np.minimum(nearest[rows], squared.min(axis=1))
            model.kernel.apply(squared, norms[rows], bags.squared_norms(), out=squared)
            scores[rows] += shares[:, None] * (squared @ coefficients)
        return Table(scores=scores, nearest=nearest)

    def blocks(self) -> Iterator[tuple[Joint, Array]]:
        """Yield each block of the support of a model that has no patches, with its coefficients."""
        for index, (start, stop) in enumerate(self._bounds()):
            yield self._cached(index, self.support[index]), self.model.coefficients[start:stop]

    def patch_blocks(
        self, covering: Sequence[Cover], entries: int
    ) -> Iterator[tuple[Cover, Joint, Array]]:
        """Yield the bags and coefficients of the `covering` patches, in tiles of some `entries`."""
        patches = self.model.patches
        assert patches is not None
        for index, (start, stop) in enumerate(self._bounds()):
            block = self._cached(index, self.support[index])
            for cover in covering:
                own = patches.members_between(cover[0], start, stop)
                members, coefficients = patches.members[own], self.model.coefficients[own]
                for cut in slices(len(members), max(1, entries // len(cover[1]))):
                    yield cover, block[members[cut] - start], coefficients[cut]

    def first_block(self) -> Joint:
        """Return some of the support, to stand for all of it."""
        return self._cached(0, self.support[0])

    def pivot_bags(self) -> Joint:
        """Return the embedded pivots."""
        return self._cached("pivots", self.pivots)

    def score_block(self, block: Block) -> Table:
        """Score bags whose embeddings are stored."""
        return self.score_views(block.read(self.store))

    def score_bags(self, bags: BagArray) -> ScoredBatch:
        """Embed and score bags."""
        embed = self.model.space.encoder.embed_in_groups

        def score(rows: slice) -> Table:
            return Table.stack([self.score_views(views) for _, views in embed(bags[rows])])

        cuts = slices(len(bags), bags_at_once(self.model))
        results = (catch_unconverged(score, rows) for rows in cuts)
        scored = Table.stack(list(raise_unconverged(results)))
        rows = Table(scored, id=bags.ids, n_points=bags.sizes, effective=bags.effective_sizes())
        return ScoredBatch(rows, self.model.space.encoder.unseen(bags))

    def _bounds(self) -> Iterator[tuple[int, int]]:
        return pairwise(offsets_of(np.array([len(block) for block in self.support])).tolist())

    def _cached(self, key: Hashable, block: Block) -> Joint:
        return self.cache.get(key, lambda: self.model.space.geometry.join(block.read(self.store)))
