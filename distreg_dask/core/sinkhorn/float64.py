"""Passes over a plan of entropic transport from weighted points to a few sites.

Point i gives site j a share of its weight proportional to bⱼ·exp((xᵢ·yⱼ + hⱼ) / ε). The
*potential* h is right when every site receives its own weight bⱼ.

Exponentials are dear, so they are taken at an *anchor* near h and kept in a *kernel*, whose
columns are then only multiplied by the *scalings* exp((h − anchor) / ε).
"""

from typing import NamedTuple

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled
from distreg_dask.core.simd.exponential import fast_exp
from distreg_dask.core.simd.ragged import mass_of, weight_of

_KEPT = 2**21  # Entries of the plan that are kept between passes. The rest are computed again.
_MINOR = 0.03  # The Hessian omits pairs of shares that are both under this part of a typical one.


class TransportProblem(NamedTuple):
    """Points and sites, each side about its own mean, so the distance between them is free.

    The first K points have their rows kept. Row K serves each later point in turn.
    """

    points: Array  # (N, d), as given
    weights: Array  # (N,) as given, or empty for equal ones
    centre: Array  # (d,), the points' mean
    sites: Array  # (d, m), less their mean
    shares: Array  # (m,), the sites' weights, which sum to 1
    products: Array  # (K, m), xᵢ·yⱼ
    kernel: Array  # (K + 1, m), each row 1 at its point's favourite site
    favourites: Array  # (K + 1,)
    scores: Array  # (K + 1,), of each point at its favourite


@compiled
def make_problem(
    points: Array, weights: Array, centre: Array, sites: Array, site_weights: Array, origin: Array
) -> TransportProblem:
    """Set up transport from points with mean `centre` to (m, d) sites with mean `origin`."""
    count, kept = len(sites), min(len(points), _KEPT // len(sites))
    columns, shares = np.empty((len(origin), count)), np.empty(count)
    mass = mass_of(site_weights, 0, count)
    for j in range(count):
        shares[j] = weight_of(site_weights, j) / mass
        for k in range(len(origin)):
            columns[k, j] = sites[j, k] - origin[k]
    products, kernel = np.empty((kept, count)), np.empty((kept + 1, count))
    for i in range(kept):
        _multiply(points[i], centre, columns, products[i])
    favourites, scores = np.empty(kept + 1, np.int64), np.empty(kept + 1)
    return TransportProblem(
        points, weights, centre, columns, shares, products, kernel, favourites, scores
    )


@compiled
def products_of(problem: TransportProblem, i: int, spare: Array) -> Array:
    """Point i's products with the sites, computed into `spare` unless they are kept."""
    if i < len(problem.products):
        row: Array = problem.products[i]
        return row
    _multiply(problem.points[i], problem.centre, problem.sites, spare)
    return spare


@compiled
def largest_product(problem: TransportProblem) -> float:
    """The largest root mean square of xᵢ·yⱼ over any one point, or for any one site."""
    points, weights, shares = problem.points, problem.weights, problem.shares
    spare, by_site, largest = np.empty(len(shares)), np.zeros(len(shares)), 0.0
    mass = mass_of(weights, 0, len(points))
    for i in range(len(points)):
        row = products_of(problem, i, spare)
        share, by_point = weight_of(weights, i) / mass, 0.0
        for j in range(len(row)):
            by_point += shares[j] * row[j] ** 2
            by_site[j] += share * row[j] ** 2
        largest = max(largest, by_point)
    for square in by_site:
        largest = max(largest, square)
    return float(np.sqrt(largest))


@compiled
def anchor_at(problem: TransportProblem, epsilon: float, offsets: Array) -> None:
    """Compute the kept rows of the kernel for the offsets h + ε·log b."""
    _fill(problem, epsilon, offsets, 0, len(problem.products))


@compiled
def survey(
    problem: TransportProblem,
    epsilon: float,
    offsets: Array,
    scalings: Array,
    held: Array,
    flows: Array,
) -> tuple[float, float]:
    """Find the mass `held` by each site as its points' favourite, and where that mass `flows`.

    Returns the points' term of the dual objective, and the size of its summands.
    """
    weights, kernel, kept = problem.weights, problem.kernel, len(problem.products)
    mass, value, size = mass_of(weights, 0, len(problem.points)), 0.0, 0.0
    held[:] = 0.0
    flows.fill(0.0)
    for i in range(len(problem.points)):
        if i >= kept:
            _fill(problem, epsilon, offsets, i, i + 1)
        slot, weight, total = min(i, kept), weight_of(weights, i), 0.0
        for j in range(len(scalings)):
            total += kernel[slot, j] * scalings[j]
        favourite, factor = problem.favourites[slot], weight / total
        for j in range(len(scalings)):
            flows[favourite, j] += factor * kernel[slot, j]
        held[favourite] += weight
        value -= weight * (problem.scores[slot] + epsilon * np.log(total))
        size += weight * abs(problem.scores[slot])
    for k in range(len(scalings)):
        held[k] /= mass
        for j in range(len(scalings)):
            flows[k, j] *= scalings[j] / mass
    return value / mass, size / mass


@compiled
def couple(
    problem: TransportProblem, epsilon: float, offsets: Array, scalings: Array, couplings: Array
) -> None:
    """Fill in a matrix that with its transpose is Σᵢ aᵢ·pᵢⱼ·pᵢₖ, for shares p, off the diagonal.

    Two minor shares are left uncoupled. Each is coupled far more strongly to the point's major
    ones, so the Hessian changes by a few percent in every direction, however faint.
    """
    weights, kernel, kept = problem.weights, problem.kernel, len(problem.products)
    mass, count = mass_of(weights, 0, len(problem.points)), len(scalings)
    row, majors = np.empty(count), np.empty(count, np.int64)
    couplings.fill(0.0)
    for i in range(len(problem.points)):
        if i >= kept:
            _fill(problem, epsilon, offsets, i, i + 1)
        slot, total, squares = min(i, kept), 0.0, 0.0
        for j in range(count):
            row[j] = kernel[slot, j] * scalings[j]
            total += row[j]
            squares += row[j] ** 2
        threshold, n_major = _MINOR * squares / total, np.uint64(0)
        for j in range(count):
            majors[n_major] = j
            n_major += np.uint64(row[j] > threshold)
        for major in range(n_major):
            row[majors[major]] /= 2  # A pair of majors is met from both ends.
        factor = 2 * weight_of(weights, i) / (mass * total**2)
        for major in range(n_major):
            k = majors[major]
            strength = factor * row[k]
            for j in range(count):
                couplings[k, j] += strength * row[j]


@compiled
def conjugate(problem: TransportProblem, epsilon: float, potential: Array, result: Array) -> None:
    """Fill `result` with the potential on the points' side that answers the sites' one."""
    offsets, kept = np.empty(len(potential)), len(problem.products)
    for j in range(len(offsets)):
        offsets[j] = potential[j] + epsilon * np.log(problem.shares[j])
    anchor_at(problem, epsilon, offsets)
    for i in range(len(result)):
        if i >= kept:
            _fill(problem, epsilon, offsets, i, i + 1)
        slot = min(i, kept)
        result[i] = -problem.scores[slot] - epsilon * np.log(problem.kernel[slot].sum())


@compiled
def _fill(problem: TransportProblem, epsilon: float, offsets: Array, start: int, stop: int) -> None:
    """Compute the kernel's rows for a run of points."""
    points, _, centre, sites, _, products, kernel, favourites, scores = problem
    kept, rate = len(products), 1 / epsilon
    for i in range(start, stop):
        slot = min(i, kept)
        row = kernel[slot]
        if i < kept:
            for j in range(len(row)):
                row[j] = products[i, j] + offsets[j]
        else:
            _multiply(points[i], centre, sites, row)
            for j in range(len(row)):
                row[j] += offsets[j]
        favourite, score = 0, row[0]
        for j in range(len(row)):
            if row[j] > score:
                favourite, score = j, row[j]
        for j in range(len(row)):
            row[j] = fast_exp((row[j] - score) * rate)
        favourites[slot], scores[slot] = favourite, score


@compiled
def _multiply(point: Array, centre: Array, sites: Array, row: Array) -> None:
    row[:] = 0.0
    for k in range(len(point)):
        coordinate = point[k] - centre[k]
        for j in range(len(row)):
            row[j] += coordinate * sites[k, j]
