"""Embeddings of simulated bags, fitted on a sample that no experiment measures."""

from collections.abc import Iterator

import numpy as np

from distreg_dask.core import simulate
from distreg_dask.core.arrays import Array, batches
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings import (
    Embedding,
    MeanEmbedding,
    Sample,
    Sinkhorn,
    SlicedWasserstein,
)
from distreg_dask.core.encoder import View

# Narrow enough to embed very large bags, which stand in for distributions.
SMALL: dict[str, Embedding] = {
    "mean": MeanEmbedding(kernel="linear"),
    "fourier": MeanEmbedding(n_features=128),
    "sliced": SlicedWasserstein(n_directions=16, n_quantiles=16),
    "sinkhorn": Sinkhorn(n_reference=32),
}

_BATCH_NUMBERS = 1 << 20


def fitted(embedding: Embedding, dim: int, seed: int) -> View:
    """An embedding for the bags of `simulate.modes`, in their own units."""
    unused = -np.arange(1, 257)
    points = simulate.modes(unused, 16, dim, seed=seed)[0].points.astype(np.float64)
    sample = Sample(points, points.mean(axis=0), points.var(axis=0), np.zeros(dim), np.ones(dim))
    return View(embedding, embedding.fit(sample, np.random.default_rng(seed)))


def vectors(view: View, bags: BagArray) -> Array:
    """The (n, D) embeddings."""
    return view.transform(bags).to_arrays()["values"]


def mixtures(
    bags: int, points: int, dim: int, max_modes: int, seed: int
) -> Iterator[tuple[BagArray, Array]]:
    """`simulate.modes`, a few megabytes at a time."""
    for run in batches(np.full(bags, points * dim), _BATCH_NUMBERS):
        yield simulate.modes(np.arange(run.start, run.stop), points, dim, max_modes, seed)


def pieces(bags: BagArray, size: int, count: int) -> BagArray:
    """The first `count` disjoint runs of `size` points of each bag: independent smaller bags."""
    rows = (bags.offsets[:-1, None] + np.arange(size * count)).ravel()
    parents = np.repeat(np.arange(len(bags)), count)
    return bags.regroup(rows, np.full(len(parents), size), parents)
