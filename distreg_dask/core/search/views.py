"""The views that ``auto`` tries. They are chosen without labels, so every fold can share them."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import pdist

from distreg_dask.core.arrays import Array
from distreg_dask.core.embeddings import (
    Covariates,
    ExactMeanEmbedding,
    Location,
    MeanEmbedding,
    Shape,
    Size,
    SlicedWasserstein,
    Spread,
)
from distreg_dask.core.embeddings.protocol import Embedding, Sample


@dataclass(frozen=True, eq=False)
class Profile:
    """What is known of a study before any bag is embedded.

    Attributes
    ----------
    n_bags : int
        In the whole study.
    sizes : (m,) int array
        The number of points in each of the bags that the search looks at.
    size_varies : bool
        Whether the bags differ in total weight.
    """

    n_bags: int
    sizes: Array
    sample: Sample
    size_varies: bool
    has_covariates: bool


def sample_size(n_bags: int) -> int:
    """How many of a study's bags the search looks at."""
    return min(n_bags, 1024)


def candidate_views(profile: Profile) -> dict[str, Embedding]:
    """The views worth trying, under labels that are safe as folder names."""
    views: dict[str, Embedding] = {
        "location": Location(),
        "spread": Spread(),
        "shape": Shape(),
        "sliced": SlicedWasserstein(),
    }
    points = profile.sample.points
    gaps = pdist(points[:: -(-len(points) // 512)])
    if gaps.any():
        typical = float(np.median(gaps[gaps > 0]))
        small = profile.n_bags * profile.sizes.mean() <= 2_000
        for label, share in {"fine": 0.125, "coarse": 0.5}.items():
            kind = ExactMeanEmbedding if small else MeanEmbedding
            views[f"{kind.name}-{label}"] = kind(bandwidth=share * typical)
    if profile.size_varies:
        views["size"] = Size()
    if profile.has_covariates:
        views["covariates"] = Covariates()
    return views
