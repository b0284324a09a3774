"""Views: embeddings that each keep one aspect of a bag, to be weighted and combined."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings.base import BaseEmbedding
from distreg_dask.core.embeddings.directions import draw_directions
from distreg_dask.core.embeddings.projections import (
    Projections,
    mean_derivative,
    through_deviations,
)
from distreg_dask.core.embeddings.protocol import Sample, State
from distreg_dask.core.embeddings.quantiles import centred_quantiles
from distreg_dask.core.jit import compiled
from distreg_dask.core.simd.intrinsics import WIDTH, centre_points, pack_lanes, project
from distreg_dask.core.simd.ragged import Ragged, as_ragged, bag_means, mass_of, weight_of
from distreg_dask.errors import InputError

_STRIP = 128  # Points that are projected at a time.
# A spread below this fraction of the bag's widest is only float32 rounding, and counts as 0.
_FLAT = 1e-5


@dataclass(eq=False)
class _Stateless(BaseEmbedding):
    """A base class for views that draw and learn nothing."""

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Return an empty state."""
        return {}


@dataclass(eq=False)
class Location(_Stateless):
    """A view that keeps the bag's weighted mean.

    Examples
    --------
    >>> from distreg_dask import BagTransformer
    >>> from distreg_dask.core.embeddings import Location
    >>> transformer = BagTransformer(Location(), standardize=False)
    >>> transformer.fit_transform([[0, 4], [1, 2, 6]]).round(3).tolist()
    [[2.0], [3.0]]
    """

    name: ClassVar[str] = "location"

    def transform(self, bags: BagArray, state: State) -> Array:
        """Return the (n, d) means."""
        return bag_means(as_ragged(bags, bags.dim))

    def derivative(self, bags: BagArray, state: State, gradient: Array, at: BagArray) -> Array:
        """Return the (P, K) derivatives, which are linear in the points."""
        return mean_derivative(gradient, at)


@dataclass(eq=False)
class Spread(BaseEmbedding):
    """A view that keeps the bag's standard deviation along each of L random directions.

    Parameters
    ----------
    n_directions : int, default 64
        The number L of directions to draw.

    Examples
    --------
    >>> from distreg_dask import BagTransformer
    >>> from distreg_dask.core.embeddings import Spread
    >>> transformer = BagTransformer(Spread(n_directions=1), standardize=False)
    >>> transformer.fit_transform([[0, 4], [5, 5]]).round(3).tolist()
    [[2.0], [0.0]]
    """

    name: ClassVar[str] = "spread"

    n_directions: int = 64

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Check the settings, and draw the directions."""
        return {
            "directions": draw_directions(self._check_count("n_directions"), len(sample.mean), rng)
        }

    def transform(self, bags: BagArray, state: State) -> Array:
        """Return the (n, L) standard deviations, scaled by 1/√L."""
        directions = state["directions"]
        checked = as_ragged(bags, directions.shape[1])
        spreads: Array = (
            _compute_spreads(checked, bag_means(checked), directions) / len(directions) ** 0.5
        )
        return spreads

    def derivative(self, bags: BagArray, state: State, gradient: Array, at: BagArray) -> Array:
        """Return the (P, K) derivatives, which are quadratic in the points."""
        directions = state["directions"]
        along = Projections.of(bags, at, directions)
        spreads = _compute_spreads(along.bags, along.means, directions)
        of_variances = through_deviations(gradient / len(directions) ** 0.5, _unless_flat(spreads))
        return along.of_cells(np.zeros((*gradient.shape, 1)), of_variances)


@dataclass(eq=False)
class Shape(BaseEmbedding):
    """A view that keeps the sliced quantiles of a bag, without its location and spread.

    Each projection is standardised by its own mean and standard deviation. A projection that has
    no spread gives zeros.

    Parameters
    ----------
    n_directions : int, default 64
        The number L of directions to draw.
    n_quantiles : int, default 32
        The number Q of equal cells over which each quantile function is averaged.

    Examples
    --------
    >>> from distreg_dask import BagTransformer
    >>> from distreg_dask.core.embeddings import Shape
    >>> transformer = BagTransformer(Shape(1, 2), standardize=False)
    >>> transformer.fit_transform([[0, 4], [10, 90]]).round(3).tolist()
    [[-0.707, 0.707], [-0.707, 0.707]]
    """

    name: ClassVar[str] = "shape"

    n_directions: int = 64
    n_quantiles: int = 32

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Check the settings, and draw the directions."""
        return {
            "directions": draw_directions(self._check_count("n_directions"), len(sample.mean), rng),
            "n_quantiles": np.array(self._check_count("n_quantiles")),
        }

    def transform(self, bags: BagArray, state: State) -> Array:
        """Return the (n, L·Q) standardised cell averages, scaled by 1/√(LQ)."""
        directions, n_quantiles = state["directions"], state["n_quantiles"].item()
        checked = as_ragged(bags, directions.shape[1])
        means = bag_means(checked)
        spreads = _unless_flat(_compute_spreads(checked, means, directions))
        width = len(directions) * n_quantiles
        quantiles = centred_quantiles(checked, means, directions, n_quantiles, np.empty(0))
        quantiles *= width**-0.5 / spreads[:, :, None]
        return quantiles.reshape(len(bags), width)

    def derivative(self, bags: BagArray, state: State, gradient: Array, at: BagArray) -> Array:
        """Return the (P, K) derivatives, through the cells, the means and the spreads."""
        directions = state["directions"]
        along = Projections.of(bags, at, directions)
        spreads = _unless_flat(_compute_spreads(along.bags, along.means, directions))
        shapes = self.transform(bags, state).reshape(len(bags), 1, len(directions), -1)
        cells = gradient.reshape(*gradient.shape[:2], *shapes.shape[2:]) / spreads[:, None, :, None]
        of_variances = through_deviations(-(cells * shapes).sum(axis=3), spreads)
        cells -= cells.mean(axis=3, keepdims=True)
        return along.of_cells(cells / gradient.shape[2] ** 0.5, of_variances)


@dataclass(eq=False)
class Size(_Stateless):
    """A view that keeps the logarithm of the bag's total weight, at 1 per unweighted point.

    Examples
    --------
    >>> from distreg_dask import BagTransformer
    >>> from distreg_dask.core.embeddings import Size
    >>> transformer = BagTransformer(Size(), standardize=False)
    >>> transformer.fit_transform([[7], [7, 8]]).round(3).tolist()
    [[0.0], [0.693]]
    """

    name: ClassVar[str] = "size"

    def transform(self, bags: BagArray, state: State) -> Array:
        """Return the (n, 1) logarithms of the total weights."""
        as_ragged(bags, bags.dim)
        logarithms: Array = np.log(bags.masses(), dtype=np.float64)
        return logarithms[:, None]

    def derivative(self, bags: BagArray, state: State, gradient: Array, at: BagArray) -> Array:
        """Return zeros, since a bag's size is held as its weights move."""
        return np.zeros((len(at.points), gradient.shape[1]))


@dataclass(eq=False)
class Covariates(_Stateless):
    """A view that keeps the bag-level columns, once they are encoded as numbers.

    Examples
    --------
    >>> from distreg_dask import Bags
    >>> from distreg_dask.core.embeddings import Covariates
    >>> bags = Bags.from_arrays([[0, 4], [1]], covariates={"age": [30.0, 40.0]})
    >>> Covariates().transform(bags, {}).tolist()
    [[30.0], [40.0]]
    """

    name: ClassVar[str] = "covariates"

    def transform(self, bags: BagArray, state: State) -> Array:
        """Return the (n, c) covariates, side by side."""
        if not bags.covariates:
            raise InputError(
                "The covariates view needs a bag-level column, but these bags have none. "
                "Name one with --covariate, or choose another embedding."
            )
        return np.column_stack(list(bags.covariates.values())).astype(np.float64, copy=False)

    def derivative(self, bags: BagArray, state: State, gradient: Array, at: BagArray) -> Array:
        """Return zeros, since no point changes a covariate."""
        return np.zeros((len(at.points), gradient.shape[1]))


def _unless_flat(spreads: Array) -> Array:
    """Make the spreads that are only rounding infinite, so that dividing by them gives 0."""
    return np.where(spreads <= _FLAT * spreads.max(axis=1, keepdims=True), np.inf, spreads)


def _compute_spreads(bags: Ragged, means: Array, directions: Array) -> Array:
    """Compute the (n, L) standard deviations of the bags along (L, d) directions."""
    spreads: Array = np.sqrt(
        _compute_variances(bags, means, pack_lanes(directions))[:, : len(directions)]
    )
    return spreads


@compiled
def _compute_variances(bags: Ragged, means: Array, groups: Array) -> Array:
    """Compute each bag's variance along every lane of the directions packed in `groups`."""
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
                    fraction = weight_of(weights, start + i) / mass
                    for lane in range(len(sums)):
                        sums[lane] += fraction * np.float64(values[i, lane]) ** 2
    return variances
