"""The views that ``auto`` tries. They are chosen without labels, so all folds can share them."""

import math
from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.embeddings import (
    ColumnSummaries,
    Covariates,
    ExactMeanEmbedding,
    Location,
    MeanEmbedding,
    Shape,
    Sinkhorn,
    Size,
    SlicedWasserstein,
    Spread,
)
from distreg_dask.core.embeddings.protocol import Embedding, Sample
from distreg_dask.core.hilbert.support import find_support

SIZE, COVARIATES = "size", "covariates"
RAW = "raw-"
SAMPLED_BAGS = 1024

_EXACT_WORK = 2e9  # The most multiply-adds for the distances of one exact view: about a second.
_FEW_POINTS = 50_000  # A study with no more points than this can afford the costlier views.
_SINKHORN_COLUMNS = 8  # A small reference covers only a few dimensions.
# Points wider than the first get principal components, and wider than the second only those.
_NARROW, _WIDE = 64, 512
_COMPONENTS = 30


@dataclass(frozen=True, eq=False)
class Profile:
    """What is known of a study before any bag is embedded.

    Attributes
    ----------
    n_bags : int
        The number of bags in the whole study.
    sizes : (m,) int array
        The number of points in each of the bags that the search looks at.
    sample : Sample
        A sample of the encoded points, with their mean and variance.
    size_varies : bool
        Whether the bags differ in total weight.
    """

    n_bags: int
    sizes: Array
    sample: Sample
    size_varies: bool
    has_covariates: bool

    @property
    def n_points(self) -> float:
        """An estimate of the number of points in the whole study."""
        return self.n_bags * float(np.mean(self.sizes))


def sample_size(n_bags: int) -> int:
    """Return how many of a study's bags the search looks at."""
    return min(n_bags, SAMPLED_BAGS)


def candidate_views(profile: Profile) -> dict[str, Embedding]:
    """Return the views that are worth trying, under names that are safe as folder names.

    Each has fewer features than its embedding's default, since the model may keep several.
    """
    dim, variance = len(profile.sample.mean), float(profile.sample.variance.sum())
    n_directions, n_quantiles = _slicing(profile)
    views: dict[str, Embedding] = {
        "location": Location(),
        "spread": Spread(n_directions=n_directions),
        "shape": Shape(n_directions=n_directions, n_quantiles=n_quantiles),
        "sliced": SlicedWasserstein(n_directions=n_directions, n_quantiles=n_quantiles),
    }
    if variance > 0:
        exact = _exact_work(profile) <= _EXACT_WORK
        for scale_name, bandwidth in _bandwidths(profile.sample).items():
            if exact:
                views[f"exact-{scale_name}"] = ExactMeanEmbedding(bandwidth=bandwidth)
            else:
                views[f"mean-{scale_name}"] = MeanEmbedding(bandwidth=bandwidth, n_features=256)
        if profile.n_points <= _FEW_POINTS and dim <= _SINKHORN_COLUMNS:
            views["sinkhorn"] = Sinkhorn(epsilon=0.1 * variance, n_reference=32)
    if profile.size_varies:
        views[SIZE] = Size()
    if profile.has_covariates:
        views[COVARIATES] = Covariates()
    return views | _marginal_views(dim)


def _marginal_views(dim: int) -> dict[str, Embedding]:
    """Return the views whose coordinates get learned weights. One of them has the covariates."""
    if dim <= _NARROW:
        return {"columns": ColumnSummaries(covariates=True)}
    views: dict[str, Embedding] = {
        "components": ColumnSummaries(n_components=_COMPONENTS, covariates=dim > _WIDE)
    }
    if dim <= _WIDE:
        views["columns"] = ColumnSummaries(n_quantiles=0, covariates=True)
    return views


def raw_views(n_columns: int, n_covariates: int) -> dict[str, Embedding]:
    """Return the views of so many heavy-tailed columns and covariates, without their transform.

    Only the labels can tell whether far values are faults or are what matters, as in a total.
    """
    views: dict[str, Embedding] = {f"{RAW}location": Location()} if n_columns else {}
    if 0 < n_columns <= _NARROW:
        views[f"{RAW}columns"] = ColumnSummaries(n_quantiles=0)
    return views | ({f"{RAW}{COVARIATES}": Covariates()} if n_covariates else {})


def _slicing(profile: Profile) -> tuple[int, int]:
    """Return the numbers of directions and of quantiles for the sliced views."""
    dim = len(profile.sample.mean)
    if dim == 1:
        return 1, 64
    # Fewer directions than columns blur the distances, which a small study can afford to avoid.
    small = profile.n_bags <= SAMPLED_BAGS and profile.n_points <= _FEW_POINTS
    n_directions = int(np.clip(2 * dim, 32, 512)) if small else 32
    return n_directions, 16 if n_directions <= 64 else 4


def _bandwidths(sample: Sample) -> dict[str, float]:
    """Return three bandwidths, from half the distance between near points up to their spread.

    The finest follows the data, because in many dimensions no two points are near, and at a fixed
    small bandwidth the kernel between any two would be 0.
    """
    from scipy.spatial.distance import pdist  # It is slow to import, and only a fit needs it.

    coarse = float(np.sqrt(sample.variance.sum()))
    gaps = pdist(sample.points[:: math.ceil(len(sample.points) / 400)])
    near = np.quantile(gaps[gaps > 0], 0.03) if gaps.any() else 0.0
    # The ratio is rounded to half octaves, so that a slightly different sample gives the same one.
    octaves = round(2 * math.log2(np.clip(near / 2 / coarse, 1 / 8, 1 / 3))) / 2
    fine = coarse * 2**octaves
    return {"fine": fine, "medium": math.sqrt(fine * coarse), "coarse": coarse}


def _exact_work(profile: Profile) -> float:
    """Estimate the multiply-adds of an exact view, which has a term per pair of distinct points."""
    points = profile.sample.points
    dim, repeats = points.shape[1], np.bincount(find_support(points)[1])
    # The share of draws that were seen once is the chance that a further point is new, unless the
    # bags are so small that their points had to be drawn repeatedly.
    new = max(np.sum(repeats == 1) / len(points), len(repeats) / profile.sizes.sum())
    support = min(profile.n_points, len(repeats) + float(new) * profile.n_points)
    return float(support**2 * (dim + 20) / 2 + profile.n_points * (support + profile.n_bags))
