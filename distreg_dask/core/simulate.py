"""Synthetic studies whose labels are known exactly.

Bag i depends only on the seed and i, so any worker can generate any range of bags, and a larger
bag starts with the points of a smaller one. Each bag has its own SplitMix64 stream, because
starting a NumPy generator costs more than drawing a small bag.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.bags import BagArray
from distreg_dask.core.hashing import GAMMA, scramble
from distreg_dask.core.jit import compiled
from distreg_dask.errors import InputError

_LONG_AXIS, _SHORT_AXIS = 1.0, 0.25  # Standard deviations of the Gaussian that `entropy` rotates.


def modes(
    indices: ArrayLike, points: ArrayLike, dim: int = 2, max_modes: int = 2, seed: int = 0
) -> tuple[BagArray, Array]:
    """Simulate bags from Gaussian mixtures, labelled by their number of components.

    The label is uniform on 1..`max_modes`. Components weigh the same. Each has a mean uniform on
    [−5, 5]^d and the covariance a·AAᵀ + diag(B), with a uniform on [1, 4], the entries of A on
    [−1, 1] and those of B on [0, 1].

    Parameters
    ----------
    indices : (n,) ints
        The numbers of the bags to generate, which become their ids.
    points : int or (n,) ints
        The size of each bag.

    Returns
    -------
    bags : `BagArray` of float32 points, with columns ``x1`` to ``xd``
    labels : (n,) float64 array
    """
    if dim < 1 or max_modes < 1:
        raise InputError(f"dim and max_modes must be at least 1, not {dim} and {max_modes}.")
    bags, streams = _allocate(indices, points, dim, seed)
    return bags, _fill_mixtures(bags.points, bags.offsets, streams, max_modes)


def entropy(indices: ArrayLike, points: ArrayLike, seed: int = 0) -> tuple[BagArray, Array]:
    """Simulate rotations of one planar Gaussian, labelled by the entropy ½·log(2πe·Σ₁₁) of x1.

    The arguments and results are those of `modes`. Every seed rotates the same Gaussian.
    """
    bags, streams = _allocate(indices, points, 2, seed)
    variances = _fill_rotations(bags.points, bags.offsets, streams)
    return bags, 0.5 * np.log(2 * np.pi * np.e * variances)


def _allocate(indices: ArrayLike, points: ArrayLike, dim: int, seed: int) -> tuple[BagArray, Array]:
    """Return bags whose points are not drawn yet, and the (n, 1) states of their random streams."""
    numbers = np.asarray(indices, dtype=np.int64)
    sizes = np.broadcast_to(np.asarray(points, dtype=np.int64), numbers.shape)
    if (sizes < 1).any():
        raise InputError(f"A bag needs at least 1 point, not {sizes.min()}.")
    if seed < 0:
        raise InputError(f"The seed must be 0 or more, not {seed}.")
    bags = BagArray(
        np.empty((sizes.sum(), dim), dtype=np.float32),
        offsets_of(sizes),
        np.array([str(number) for number in numbers.tolist()], dtype=object),
        columns=tuple(f"x{column + 1}" for column in range(dim)),
    )
    key = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    return bags, scramble(scramble(numbers.astype(np.uint64)) ^ key)[:, None]


@compiled
def _uniform(stream: Array, low: float, high: float) -> float:
    stream[0] += GAMMA
    return low + (high - low) * float(scramble(stream[0]) >> np.uint64(11)) * 2.0**-53


@compiled
def _normal_pair(stream: Array) -> tuple[float, float]:
    """Draw two independent standard normals, by Marsaglia's polar method."""
    while True:
        first, second = _uniform(stream, -1.0, 1.0), _uniform(stream, -1.0, 1.0)
        square = first * first + second * second
        if 0 < square < 1:
            stretch = math.sqrt(-2 * math.log(square) / square)
            return first * stretch, second * stretch


@compiled
def _draw_component(stream: Array, mean: Array, factor: Array) -> None:
    """Fill the `mean` of a Gaussian, and the Cholesky `factor` of its covariance."""
    dim = len(mean)
    mixing = np.empty((dim, dim))
    for row in range(dim):
        mean[row] = _uniform(stream, -5.0, 5.0)
    for row in range(dim):
        for column in range(dim):
            mixing[row, column] = _uniform(stream, -1.0, 1.0)
    covariance, stretch = mixing @ mixing.T, _uniform(stream, 1.0, 4.0)
    for row in range(dim):
        for column in range(dim):
            covariance[row, column] *= stretch
        covariance[row, row] += _uniform(stream, 0.0, 1.0)
    lower = np.linalg.cholesky(covariance)
    for row in range(dim):
        for column in range(dim):
            factor[row, column] = lower[row, column]


@compiled
def _fill_mixtures(points: Array, offsets: Array, streams: Array, max_modes: int) -> Array:
    """Draw each bag's `points` in place, and return the (n,) numbers of components."""
    dim = points.shape[1]
    counts = np.empty(len(streams))
    means = np.empty((max_modes, dim))
    factors = np.empty((max_modes, dim, dim))
    noise = np.empty(dim + 1)
    for bag, stream in enumerate(streams):
        count = 1 + int(_uniform(stream, 0.0, max_modes))
        counts[bag] = count
        for mode in range(count):
            _draw_component(stream, means[mode], factors[mode])
        for row in range(offsets[bag], offsets[bag + 1]):
            mode = int(_uniform(stream, 0.0, count))
            for column in range(0, dim, 2):
                noise[column], noise[column + 1] = _normal_pair(stream)
            for column in range(dim):
                value = means[mode, column]
                for inner in range(column + 1):
                    value += factors[mode, column, inner] * noise[inner]
                points[row, column] = value
    return counts


@compiled
def _fill_rotations(points: Array, offsets: Array, streams: Array) -> Array:
    """Draw each bag's `points` in place, and return the (n,) variances of the first coordinate."""
    variances = np.empty(len(streams))
    for bag, stream in enumerate(streams):
        angle = _uniform(stream, 0.0, math.pi)
        cosine, sine = math.cos(angle), math.sin(angle)
        variances[bag] = (_LONG_AXIS * cosine) ** 2 + (_SHORT_AXIS * sine) ** 2
        for row in range(offsets[bag], offsets[bag + 1]):
            along, across = _normal_pair(stream)
            points[row, 0] = _LONG_AXIS * along * cosine - _SHORT_AXIS * across * sine
            points[row, 1] = _LONG_AXIS * along * sine + _SHORT_AXIS * across * cosine
    return variances
