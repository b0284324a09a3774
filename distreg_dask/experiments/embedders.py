"""Simulating and embedding the bags that the experiments measure."""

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

# These have few enough features to embed the very large bags that stand in for distributions.
SMALL_EMBEDDINGS: dict[str, Embedding] = {
    "mean": MeanEmbedding(kernel="linear"),
    "fourier": MeanEmbedding(n_features=128),
    "sliced": SlicedWasserstein(n_directions=16, n_quantiles=16),
    "sinkhorn": Sinkhorn(n_reference=32),
}

_BATCH_NUMBERS = 1 << 20


def fit_view(embedding: Embedding, dim: int, seed: int) -> View:
    """Fit an embedding for the unstandardised bags of `simulate.modes`.

    It is fitted on bags with negative indices, which no experiment measures.
    """
    unused = -np.arange(1, 257)
    points = simulate.modes(unused, 16, dim, seed=seed)[0].points.astype(np.float64)
    sample = Sample(points, points.mean(axis=0), points.var(axis=0), np.zeros(dim), np.ones(dim))
    return View(embedding, embedding.fit(sample, np.random.default_rng(seed)))


def embed_vectors(view: View, bags: BagArray) -> Array:
    """Return the (n, D) embeddings of the bags."""
    return view.transform(bags).to_arrays()["values"]


def mixture_batches(
    bags: int, points: int, dim: int, max_modes: int, seed: int
) -> Iterator[tuple[BagArray, Array]]:
    """Yield the bags and labels of `simulate.modes`, a few megabytes at a time."""
    for run in batches(np.full(bags, points * dim), _BATCH_NUMBERS):
        yield simulate.modes(np.arange(run.start, run.stop), points, dim, max_modes, seed)


def cut_bags(bags: BagArray, size: int, count: int) -> BagArray:
    """Cut `count` disjoint bags of `size` points from each bag. They are independent samples."""
    rows = (bags.offsets[:-1, None] + np.arange(size * count)).ravel()
    parents = np.repeat(np.arange(len(bags)), count)
    return bags.regroup(rows, np.full(len(parents), size), parents)
