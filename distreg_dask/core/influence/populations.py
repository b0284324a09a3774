"""Finding the populations of points that move a prediction, by clustering a sample of points.

The centres are fitted to draws of which half are in proportion to the squared influence. So a rare
population gets clusters of its own, and yet every point has a cluster, whatever its own influence.
The influential clusters that lie in the same direction from the mean are one population.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.embeddings.k_means import fit_k_means, nearest_centres

_CLUSTERS, _DRAWS = 48, 6000
_COLUMNS = 32  # Clusters are sought in this many of the columns, which say most of the influence.
_LEAST_SCALE = 0.25
_FAR = 10.0  # Standard scores are clipped to this, so that one wild value makes no cluster.
_INFLUENTIAL = 0.5  # A population's least mean influence, over the clusters' root mean square.
_ALIKE = 0.7  # The least cosine between the centres of two clusters of one population.


@dataclass(frozen=True, eq=False)
class InfluenceSample:
    """Some points of each of n bags, with their influences.

    Attributes
    ----------
    ids, sizes : (n,) arrays of the bags' ids, and of their numbers of sampled points
    predicted : (n, width) array
    points : (P, d) float32 array of standardised columns and indicators of categories
    shares : (P,) weights, which sum to 1 within each bag
    influences : (P, width) array
    """

    ids: Array
    sizes: Array
    predicted: Array
    points: Array
    shares: Array
    influences: Array

    @property
    def weights(self) -> Array:
        """The (P,) weights of the pooled points, which sum to 1. Every bag weighs the same."""
        return self.shares / len(self.ids)

    def shares_of(self, members: Array) -> Array:
        """Return the share of each bag that a mask of the points makes up."""
        owners = np.repeat(np.arange(len(self.ids)), self.sizes)
        return np.bincount(owners, self.shares * members, len(self.ids))

    def mean_influence(self, members: Array, output: int) -> float:
        """Return the mean influence of some points, or 0 if there are none."""
        weights = self.weights[members]
        return float(weights @ self.influences[members, output] / (weights.sum() or 1))


@dataclass(frozen=True, eq=False)
class Clustering:
    """A division of the space of points into populations and a remainder.

    Attributes
    ----------
    columns : the indices of the columns that it looks at, with the most telling first
    mean, deviation : what standardises those columns
    scales : what they are then multiplied by, so that the telling ones count most
    centres : (k, len(columns)) array
    populations : (k,) the population of each centre, or -1
    """

    columns: Array
    mean: Array
    deviation: Array
    scales: Array
    centres: Array
    populations: Array

    @classmethod
    def fit(cls, sample: InfluenceSample, output: int) -> Clustering:
        """Cluster a sample in which some point has an influence on an `output`."""
        weights, values = sample.weights, sample.influences[:, output]
        values = values / np.abs(values).max()
        # Points are drawn in order of influence, which does not depend on the order of the input.
        order = np.argsort(values, kind="stable")
        chances = (weights * (1 + values**2 / (weights @ values**2)))[order]
        marks = (np.arange(_DRAWS) + 0.5) / _DRAWS * chances.sum()
        drawn = order[picks := np.searchsorted(np.cumsum(chances), marks)]
        mean = weights.astype(np.float32) @ sample.points
        deviation = np.sqrt(weights.astype(np.float32) @ (sample.points - mean) ** 2)
        deviation[deviation <= 1e-5 * np.abs(mean)] = np.inf
        scores = ((sample.points[drawn] - mean) / deviation).clip(-_FAR, _FAR).astype(np.float64)
        # The influence may follow a column's sign, or only its size.
        sizes = np.abs(scores) - np.average(np.abs(scores), 0, weights[drawn] / chances[picks])
        relevance = np.abs(values[drawn] @ scores) + np.abs(values[drawn] @ sizes)
        columns = np.argsort(-relevance, kind="stable")[:_COLUMNS]
        scales = np.sqrt(relevance[columns] / (relevance.max() or 1)).clip(min=_LEAST_SCALE)
        centres = fit_k_means(scores[:, columns] * scales, _CLUSTERS, np.random.default_rng(0))[0]
        standardising = mean[columns], deviation[columns], scales
        found = cls(columns, *standardising, centres, np.arange(len(centres)))

        means, threshold = found._means_and_threshold(sample, output)
        directions = centres / (np.linalg.norm(centres, axis=1, keepdims=True) + 1e-12)
        free, populations = np.abs(means) > threshold, np.full(len(centres), -1)
        for leader in np.argsort(-np.abs(means), kind="stable"):
            if free[leader]:
                alike = (directions @ directions[leader] > _ALIKE) & (means * means[leader] > 0)
                alike[leader] = True
                populations[free & alike] = populations.max() + 1
                free &= ~alike
        return replace(found, populations=populations)

    def __len__(self) -> int:
        return int(self.populations.max()) + 1

    def assign(self, points: Array) -> Array:
        """Return the population of each of some (P, d) points, or -1."""
        return np.asarray(self.populations[self._clusters(points)])

    def threshold(self, sample: InfluenceSample, output: int) -> float:
        """Return the mean influence beyond which some points of a sample count as influential."""
        return self._means_and_threshold(sample, output)[1]

    def _clusters(self, points: Array) -> Array:
        scores = ((points[:, self.columns] - self.mean) / self.deviation).clip(-_FAR, _FAR)
        return nearest_centres(scores * self.scales, self.centres)

    def _means_and_threshold(self, sample: InfluenceSample, output: int) -> tuple[Array, float]:
        """Return each cluster's mean influence in a sample, and the `threshold`."""
        clusters, weights, count = self._clusters(sample.points), sample.weights, len(self.centres)
        masses = np.bincount(clusters, weights, count)
        sums = np.bincount(clusters, weights * sample.influences[:, output], count)
        means = sums / np.where(masses > 0, masses, np.inf)
        return means, _INFLUENTIAL * float(np.sqrt(masses @ means**2))
