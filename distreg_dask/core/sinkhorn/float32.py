"""The passes of `float64` again, several times faster: in float32, on a subsample of the points.

They only find a starting potential. Convergence is always decided in float64, on all the points.
"""

from typing import NamedTuple

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled, inlined
from distreg_dask.core.simd.intrinsics import (
    WIDTH,
    Lanes,
    load,
    min_max,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from distreg_dask.core.simd.ragged import weight_of
from distreg_dask.core.sinkhorn.float64 import TransportProblem, get_products

_STRIP = 48  # Points handled at a time, so that their rows of the plan fit the first-level cache.
# Exponents are clipped here, which keeps the Hessian's graph connected and avoids subnormals.
_MIN_EXPONENT = -40.0
_MIN_ENTRY = 1e-17  # The plan's entries are clipped here, so that their squares are not subnormal.


class Float32Problem(NamedTuple):
    """K points of a `TransportProblem`, laid out for SIMD.

    A point's m values are padded to fill G = ⌈m / WIDTH⌉ consecutive rows of WIDTH lanes.
    """

    weights: Array  # (K,), which sum to 1
    products: Array  # (K·G, WIDTH)
    kernel: Array  # (K·G, WIDTH)
    row_maxima: Array  # (K,)
    row_sums: Array  # (K,), of the scaled kernel, as of the last call of `evaluate_plan`


@compiled
def subsample_problem(problem: TransportProblem) -> Float32Problem:
    """Copy to float32 as many evenly spaced points as `problem` stores rows for: usually all."""
    n_points, n_atoms = max(1, len(problem.products)), len(problem.atom_weights)
    groups = -(-n_atoms // WIDTH)
    products = np.zeros((n_points, groups * WIDTH), np.float32)
    weights, buffer, mass = np.empty(n_points), np.empty(n_atoms), 0.0
    for i in range(n_points):
        point = i * len(problem.points) // n_points
        weights[i] = weight_of(problem.weights, point)
        mass += weights[i]
        row, copy = get_products(problem, point, buffer), products[i]
        for j in range(n_atoms):
            copy[j] = row[j]
    for i in range(n_points):
        weights[i] /= mass
    shape = n_points * groups, WIDTH
    kernel, row_sums = np.empty(shape, np.float32), np.empty(n_points, np.float32)
    return Float32Problem(weights, products.reshape(shape), kernel, np.empty(n_points), row_sums)


@compiled
def absorb_potential(problem: Float32Problem, epsilon: float, offsets: Array) -> None:
    """Recompute the kernel for a potential h, given as h + ε·log b."""
    _, products, kernel, row_maxima, _ = problem
    lanes, inverse_epsilon = _pad_to_lanes(offsets, -1e30), splat(1 / epsilon)
    groups = len(lanes)
    for i in range(len(row_maxima)):
        maxima = splat(-3e38)
        for group in range(groups):
            maxima = min_max(maxima, load(products, i * groups + group) + load(lanes, group))[1]
        row_maxima[i] = maximum = reduce_max(maxima)
        for group in range(groups):
            shifted = load(products, i * groups + group) + load(lanes, group) - splat(maximum)
            store(kernel, i * groups + group, _exp_lanes(shifted * inverse_epsilon))


@compiled
def evaluate_plan(
    problem: Float32Problem, epsilon: float, scalings: Array, marginal: Array
) -> tuple[float, float]:
    """Fill `marginal` with the mass that each atom receives, and evaluate the dual objective.

    Returns the same two numbers as `float64.evaluate_plan`.
    """
    weights, _, kernel, row_maxima, row_sums = problem
    lanes = _pad_to_lanes(scalings, 0.0)
    groups = len(lanes)
    sums, factors = np.zeros(lanes.shape, np.float32), np.empty(_STRIP, np.float32)
    for start in range(0, len(weights), _STRIP):
        count = min(_STRIP, len(weights) - start)
        for i in range(count):
            row_sums[start + i] = _row_sum(kernel, start + i, lanes)
        for i in range(count):
            factors[i] = weights[start + i] / row_sums[start + i]
        for group in range(groups):
            total = load(sums, group)
            for i in range(count):
                total = total + splat(factors[i]) * load(kernel, (start + i) * groups + group)
            store(sums, group, total)
    for j in range(len(marginal)):
        marginal[j] = sums[j // WIDTH, j % WIDTH] * scalings[j]
    objective = magnitude = 0.0
    for i in range(len(weights)):
        objective -= weights[i] * (row_maxima[i] + epsilon * np.log(row_sums[i]))
        magnitude += weights[i] * abs(row_maxima[i])
    return objective, magnitude


@compiled
def compute_hessian_edges(problem: Float32Problem, scalings: Array, edge_weights: Array) -> None:
    """Fill the lower triangle of `edge_weights` with Σᵢ aᵢ·pᵢⱼ·pᵢₖ, and the rest with zeros.

    `evaluate_plan` must have been called last with the same `scalings`.
    """
    weights, _, kernel, _, row_sums = problem
    lanes = _pad_to_lanes(scalings, 0.0)
    groups = len(lanes)
    strip = np.empty((_STRIP * groups, WIDTH), np.float32)
    sums = np.zeros((groups * WIDTH * groups, WIDTH), np.float32)
    for start in range(0, len(weights), _STRIP):
        count = min(_STRIP, len(weights) - start)
        for i in range(count):
            factor = splat(np.sqrt(weights[start + i]) / row_sums[start + i])
            for group in range(groups):
                entries = load(kernel, (start + i) * groups + group) * load(lanes, group) * factor
                store(strip, i * groups + group, min_max(entries, splat(_MIN_ENTRY))[1])
        _add_outer_products(strip, count, groups, sums)
    edge_weights.fill(0.0)
    square = sums.reshape(groups * WIDTH, groups * WIDTH)
    for j in range(len(edge_weights)):
        for k in range(j):
            edge_weights[j, k] = square[j, k]


@compiled
def _add_outer_products(strip: Array, count: int, groups: int, sums: Array) -> None:
    """Add the outer products of the first `count` points' rows to the lower triangle of `sums`."""
    rows = strip.reshape(_STRIP, groups * WIDTH)
    for j in range(0, groups * WIDTH, 4):
        for group in range(j // WIDTH + 1):
            at = j * groups + group
            sum0, sum1 = load(sums, at), load(sums, at + groups)
            sum2, sum3 = load(sums, at + 2 * groups), load(sums, at + 3 * groups)
            for i in range(count):
                entries = load(strip, i * groups + group)
                sum0 = sum0 + splat(rows[i, j]) * entries
                sum1 = sum1 + splat(rows[i, j + 1]) * entries
                sum2 = sum2 + splat(rows[i, j + 2]) * entries
                sum3 = sum3 + splat(rows[i, j + 3]) * entries
            store(sums, at, sum0)
            store(sums, at + groups, sum1)
            store(sums, at + 2 * groups, sum2)
            store(sums, at + 3 * groups, sum3)


@inlined
def _row_sum(kernel: Array, i: int, scalings: Array) -> float:
    """Return the dot product of point i's row of the kernel with the padded `scalings`."""
    sums = splat(0.0)
    for group in range(len(scalings)):
        sums = sums + load(kernel, i * len(scalings) + group) * load(scalings, group)
    result: float = reduce_sum(sums)
    return result


@compiled
def _pad_to_lanes(values: Array, padding: float) -> Array:
    """Copy (m,) values into a float32 (⌈m / WIDTH⌉, WIDTH) array, filled up with `padding`."""
    lanes = np.empty((-(-len(values) // WIDTH), WIDTH), np.float32)
    for j in range(lanes.size):
        lanes[j // WIDTH, j % WIDTH] = values[j] if j < len(values) else padding
    return lanes


@compiled
def _exp_lanes(exponent: Lanes) -> Lanes:
    """Compute exp(x) for x ≤ 0 to about five digits, as the 64th power of a short series."""
    small = min_max(exponent, splat(_MIN_EXPONENT))[1] * splat(1 / 64)
    result = splat(1 / 120)
    for coefficient in (1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        result = result * small + splat(coefficient)
    for _ in range(6):
        result = result * result
    return result
