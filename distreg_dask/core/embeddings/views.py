"""Views: embeddings that each keep one aspect of a bag, to be weighted and combined."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings.base import BaseEmbedding
from distreg_dask.core.embeddings.directions import draw_directions
from distreg_dask.core.embeddings.protocol import Sample, State
from distreg_dask.core.embeddings.quantiles import centred_quantiles
from distreg_dask.core.jit import compiled
from distreg_dask.core.simd.intrinsics import WIDTH, centre_points, in_lanes, project
from distreg_dask.core.simd.ragged import Ragged, bag_means, mass_of, ragged, weight_of
from distreg_dask.errors import InputError

_STRIP = 128
_FLAT = 1e-5  # Under this share of a bag's widest spread, a projection is float32 rounding.


@dataclass(eq=False)
class _Fixed(BaseEmbedding):
    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """There is nothing to choose."""
        return {}


@dataclass(eq=False)
class Location(_Fixed):
    """The bag's weighted mean."""

    name: ClassVar[str] = "location"

    def transform(self, bags: BagArray, state: State) -> Array:
        """The (n, d) means."""
        return bag_means(ragged(bags, bags.dim))


@dataclass(eq=False)
class Spread(BaseEmbedding):
    """The bag's standard deviation along each of L = `n_directions` directions."""

    name: ClassVar[str] = "spread"

    n_directions: int = 64

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Check the settings, and draw the directions."""
        return {"directions": draw_directions(self._count("n_directions"), len(sample.mean), rng)}

    def transform(self, bags: BagArray, state: State) -> Array:
        """The (n, L) standard deviations, scaled by 1/√L."""
        directions = state["directions"]
        checked = ragged(bags, directions.shape[1])
        spreads: Array = _spreads(checked, bag_means(checked), directions) / len(directions) ** 0.5
        return spreads


@dataclass(eq=False)
class Shape(BaseEmbedding):
    """The sliced quantiles after removing each projection's mean and standard deviation.

    There are L = `n_directions` directions of Q = `n_quantiles` cells. A projection that has no
    spread gives zeros.
    """

    name: ClassVar[str] = "shape"

    n_directions: int = 64
    n_quantiles: int = 32

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Check the settings, and draw the directions."""
        return {
            "directions": draw_directions(self._count("n_directions"), len(sample.mean), rng),
            "n_quantiles": np.array(self._count("n_quantiles")),
        }

    def transform(self, bags: BagArray, state: State) -> Array:
        """The (n, L·Q) standardised cell averages, scaled by 1/√(LQ)."""
        directions, n_quantiles = state["directions"], state["n_quantiles"].item()
        checked = ragged(bags, directions.shape[1])
        means = bag_means(checked)
        spreads = _spreads(checked, means, directions)
        spreads[spreads <= _FLAT * spreads.max(axis=1, keepdims=True)] = np.inf
        width = len(directions) * n_quantiles
        quantiles = centred_quantiles(checked, means, directions, n_quantiles, np.empty(0))
        quantiles *= width**-0.5 / spreads[:, :, None]
        return quantiles.reshape(len(bags), width)


@dataclass(eq=False)
class Size(_Fixed):
    """The logarithm of the bag's total weight, at 1 per unweighted point."""

    name: ClassVar[str] = "size"

    def transform(self, bags: BagArray, state: State) -> Array:
        """The (n, 1) logarithms."""
        ragged(bags, bags.dim)
        logarithms: Array = np.log(bags.masses(), dtype=np.float64)
        return logarithms[:, None]


@dataclass(eq=False)
class Covariates(_Fixed):
    """The bag-level columns, once they are encoded as numbers."""

    name: ClassVar[str] = "covariates"

    def transform(self, bags: BagArray, state: State) -> Array:
        """The (n, c) covariates, side by side."""
        if not bags.covariates:
            raise InputError(
                "The covariates view needs a bag-level column, but these bags have none. "
                "Name one with --covariate, or choose another embedding."
            )
        return np.column_stack(list(bags.covariates.values())).astype(np.float64, copy=False)


def _spreads(bags: Ragged, means: Array, directions: Array) -> Array:
    spreads: Array = np.sqrt(_variances(bags, means, in_lanes(directions))[:, : len(directions)])
    return spreads


@compiled
def _variances(bags: Ragged, means: Array, groups: Array) -> Array:
    points, offsets, weights = bags
    variances = np.zeros((len(means), len(groups) * WIDTH))
    centred = np.empty((_STRIP, points.shape[1]), np.float32)
    values = np.empty((_STRIP, WIDTH), np.float32)
    for bag in range(len(means)):
        mass = mass_of(weights, offsets[bag], offsets[bag + 1])
        for start in range(offsets[bag], offsets[bag + 1], _STRIP):
            count = min(_STRIP, offsets[bag + 1] - start)
            centre_points(points[start : start + count], means[bag], centred)
            for group in range(len(groups)):
                project(centred, count, groups[group], values)
                sums = variances[bag, group * WIDTH : (group + 1) * WIDTH]
                for i in range(count):
                    share = weight_of(weights, start + i) / mass
                    for lane in range(len(sums)):
                        sums[lane] += share * np.float64(values[i, lane]) ** 2
    return variances
