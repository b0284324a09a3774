"""The passes of `plan` again, several times quicker: in float32, on a bounded sample of points.

They only find a place to start. No potential is accepted on their word.
"""

from typing import NamedTuple

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled, inlined
from distreg_dask.core.simd.intrinsics import (
    WIDTH,
    Lanes,
    greatest,
    in_order,
    load,
    splat,
    store,
    total,
)
from distreg_dask.core.simd.ragged import weight_of
from distreg_dask.core.sinkhorn.float64 import TransportProblem, products_of

_STRIP = 48  # Points whose shares fit the first-level cache.
_DEEPEST = -40.0  # Exponents stop here, which keeps the sites connected and subnormals away.
_LEAST_SHARE = 1e-17  # Its square is still a normal float32.


class Float32Problem(NamedTuple):
    """K points of a `TransportProblem`. A point's m values fill G consecutive rows of lanes."""

    shares: Array  # (K,), the points' weights, which sum to 1
    products: Array  # (K·G, WIDTH)
    kernel: Array  # (K·G, WIDTH)
    scores: Array  # (K,)
    norms: Array  # (K,), the sum of each scaled row at the last survey


@compiled
def sketch_of(problem: TransportProblem) -> Float32Problem:
    """Take as many points as the problem keeps rows for, evenly spaced."""
    count, n_sites = max(1, len(problem.products)), len(problem.shares)
    groups = -(-n_sites // WIDTH)
    products = np.zeros((count, groups * WIDTH), np.float32)
    shares, spare, mass = np.empty(count), np.empty(n_sites), 0.0
    for i in range(count):
        point = i * len(problem.points) // count
        shares[i] = weight_of(problem.weights, point)
        mass += shares[i]
        row, copy = products_of(problem, point, spare), products[i]
        for j in range(n_sites):
            copy[j] = row[j]
    for i in range(count):
        shares[i] /= mass
    shape = count * groups, WIDTH
    kernel, norms = np.empty(shape, np.float32), np.empty(count, np.float32)
    return Float32Problem(shares, products.reshape(shape), kernel, np.empty(count), norms)


@compiled
def anchor_at(sketch: Float32Problem, epsilon: float, offsets: Array) -> None:
    """Compute the kernel for the offsets h + ε·log b."""
    _, products, kernel, scores, _ = sketch
    lanes, rate = _padded(offsets, -1e30), splat(1 / epsilon)
    groups = len(lanes)
    for i in range(len(scores)):
        best = splat(-3e38)
        for group in range(groups):
            best = in_order(best, load(products, i * groups + group) + load(lanes, group))[1]
        scores[i] = score = greatest(best)
        for group in range(groups):
            lag = load(products, i * groups + group) + load(lanes, group) - splat(score)
            store(kernel, i * groups + group, _fast_exp(lag * rate))


@compiled
def survey(
    sketch: Float32Problem, epsilon: float, scalings: Array, received: Array
) -> tuple[float, float]:
    """As `plan.survey`, but finding only the mass that each site has `received`."""
    shares, _, kernel, scores, norms = sketch
    lanes = _padded(scalings, 0.0)
    groups, sums, factors = (
        len(lanes),
        np.zeros(lanes.shape, np.float32),
        np.empty(_STRIP, np.float32),
    )
    for start in range(0, len(shares), _STRIP):
        count = min(_STRIP, len(shares) - start)
        for i in range(count):
            norms[start + i] = _row_sum(kernel, start + i, lanes)
        for i in range(count):
            factors[i] = shares[start + i] / norms[start + i]
        for group in range(groups):
            gifts = load(sums, group)
            for i in range(count):
                gifts = gifts + splat(factors[i]) * load(kernel, (start + i) * groups + group)
            store(sums, group, gifts)
    for j in range(len(received)):
        received[j] = sums[j // WIDTH, j % WIDTH] * scalings[j]
    value = size = 0.0
    for i in range(len(shares)):
        value -= shares[i] * (scores[i] + epsilon * np.log(norms[i]))
        size += shares[i] * abs(scores[i])
    return value, size


@compiled
def couple(sketch: Float32Problem, scalings: Array, couplings: Array) -> None:
    """Fill the lower triangle with Σᵢ aᵢ·pᵢⱼ·pᵢₖ as last surveyed, and the rest with zeros."""
    shares, _, kernel, _, norms = sketch
    lanes = _padded(scalings, 0.0)
    groups = len(lanes)
    strip = np.empty((_STRIP * groups, WIDTH), np.float32)
    sums = np.zeros((groups * WIDTH * groups, WIDTH), np.float32)
    for start in range(0, len(shares), _STRIP):
        count = min(_STRIP, len(shares) - start)
        for i in range(count):
            factor = splat(np.sqrt(shares[start + i]) / norms[start + i])
            for group in range(groups):
                part = load(kernel, (start + i) * groups + group) * load(lanes, group) * factor
                store(strip, i * groups + group, in_order(part, splat(_LEAST_SHARE))[1])
        _add_outer_products(strip, count, groups, sums)
    couplings.fill(0.0)
    square = sums.reshape(groups * WIDTH, groups * WIDTH)
    for j in range(len(couplings)):
        for k in range(j):
            couplings[j, k] = square[j, k]


@compiled
def _add_outer_products(strip: Array, count: int, groups: int, sums: Array) -> None:
    rows = strip.reshape(_STRIP, groups * WIDTH)
    for j in range(0, groups * WIDTH, 4):
        for group in range(j // WIDTH + 1):
            at = j * groups + group
            sum0, sum1 = load(sums, at), load(sums, at + groups)
            sum2, sum3 = load(sums, at + 2 * groups), load(sums, at + 3 * groups)
            for i in range(count):
                parts = load(strip, i * groups + group)
                sum0 = sum0 + splat(rows[i, j]) * parts
                sum1 = sum1 + splat(rows[i, j + 1]) * parts
                sum2 = sum2 + splat(rows[i, j + 2]) * parts
                sum3 = sum3 + splat(rows[i, j + 3]) * parts
            store(sums, at, sum0)
            store(sums, at + groups, sum1)
            store(sums, at + 2 * groups, sum2)
            store(sums, at + 3 * groups, sum3)


@inlined
def _row_sum(kernel: Array, i: int, lanes: Array) -> float:
    sums = splat(0.0)
    for group in range(len(lanes)):
        sums = sums + load(kernel, i * len(lanes) + group) * load(lanes, group)
    result: float = total(sums)
    return result


@compiled
def _padded(values: Array, padding: float) -> Array:
    lanes = np.empty((-(-len(values) // WIDTH), WIDTH), np.float32)
    for j in range(lanes.size):
        lanes[j // WIDTH, j % WIDTH] = values[j] if j < len(values) else padding
    return lanes


@compiled
def _fast_exp(exponent: Lanes) -> Lanes:
    """exp(x) for x ≤ 0 to about five digits, as the 64th power of a short series."""
    small = in_order(exponent, splat(_DEEPEST))[1] * splat(1 / 64)
    result = splat(1 / 120)
    for coefficient in (1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        result = result * small + splat(coefficient)
    for _ in range(6):
        result = result * result
    return result
