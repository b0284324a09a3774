"""Entropic transport from weighted points to a few sites, by Newton's method in float64.

Point i gives site j a share of its weight proportional to bⱼ·exp((xᵢ·yⱼ + hⱼ) / ε). The
*potential* h is right when every site receives its own weight bⱼ.
"""

from typing import NamedTuple

import numpy as np

from distreg_dask.core.arrays import Array, compiled
from distreg_dask.core.embeddings.laplacian import route, solve, strongest_tree
from distreg_dask.core.embeddings.ragged import mass_of, weight_of
from distreg_dask.core.exponential import decay

_CACHED = 2**21  # Products xᵢ·yⱼ kept between passes. The rest are computed again.
_COOLING = 3.0  # ε falls by this factor from stage to stage.
_TOLERANCE = 1e-4  # The last Newton step, in units of ε. What remains after it is far smaller.
_STAGE_TOLERANCE = 1.0
_SWEEP_ABOVE = 0.7  # While a site's mass is off by this logarithm, a sweep does more than a step.
_MINOR = 0.02  # The Hessian omits pairs of shares that are both under this part of the largest.


class Problem(NamedTuple):
    """Points and sites, each side about its own mean so that distance between them is free."""

    points: Array  # (N, d), as given
    weights: Array  # (N,) as given, or empty for equal ones
    centre: Array  # (d,), the points' mean
    sites: Array  # (d, m), less their mean
    shares: Array  # (m,), the sites' weights, which sum to 1
    products: Array  # (at most N, m), of the first centred points with the sites


@compiled
def pose(
    points: Array, weights: Array, centre: Array, sites: Array, site_weights: Array, origin: Array
) -> Problem:
    """Set up transport from points with mean `centre` to (m, d) sites with mean `origin`."""
    columns, shares = np.empty((len(origin), len(sites))), np.empty(len(sites))
    mass = mass_of(site_weights, 0, len(sites))
    for j in range(len(sites)):
        shares[j] = weight_of(site_weights, j) / mass
        for k in range(len(origin)):
            columns[k, j] = sites[j, k] - origin[k]
    products = np.empty((min(len(points), _CACHED // len(sites)), len(sites)))
    for i in range(len(products)):
        _multiply(points[i], centre, columns, products[i])
    return Problem(points, weights, centre, columns, shares, products)


@compiled
def settle(problem: Problem, epsilon: float, limit: int, potential: Array, cold: bool) -> bool:
    """Improve `potential` in place, in at most `limit` passes. Returns whether it is certain.

    A `cold` start begins at a large ε, where the problem is easy, and follows the solution down.
    """
    scale = _typical_product(problem)
    if scale == 0:  # One side is a single point, which leaves one plan.
        potential[:] = 0.0
        return True
    stage = epsilon
    while cold and stage * _COOLING < scale:
        stage *= _COOLING
    while stage > epsilon * _COOLING**0.5:
        limit, _ = _ascend(problem, stage, _STAGE_TOLERANCE, limit, potential)
        stage /= _COOLING
    tolerance = _TOLERANCE * max(min(1.0, scale / epsilon), 1e-8)
    return _ascend(problem, epsilon, tolerance, limit, potential)[1]


@compiled
def conjugate(problem: Problem, epsilon: float, potential: Array, result: Array) -> None:
    """Fill `result` with the potential on the points' side that answers the sites' one."""
    offsets, row = potential + epsilon * np.log(problem.shares), np.empty(len(potential))
    for i in range(len(result)):
        _, top, total = _spread_point(problem, i, offsets, epsilon, row)
        result[i] = -top - epsilon * np.log(total)


@compiled
def _ascend(
    problem: Problem, epsilon: float, tolerance: float, limit: int, potential: Array
) -> tuple[int, bool]:
    """Climb the dual at one ε. Returns the passes left, and whether the last step was small."""
    count, shares = len(potential), problem.shares
    couplings, flows = np.empty((count, count)), np.empty((count, count))
    held, received, step = np.empty(count), np.empty(count), np.zeros(count)
    best, newton = -np.inf, False
    while limit > 0:
        limit -= 1
        value, noise = _survey(
            problem, epsilon, potential, newton, received, held, flows, couplings
        )
        if not np.isfinite(value):
            break
        if value < best - noise:
            for j in range(count):
                step[j] /= 2
                potential[j] -= epsilon * step[j]
            continue
        best = value
        error = 0.0
        for j in range(count):
            step[j] = np.log(shares[j] / max(received[j], 1e-300))
            error = max(error, abs(step[j]))
        settled = connected = False
        if newton and error < _SWEEP_ABOVE:
            connected, size = _newton_step(shares, held, flows, couplings, step)
            settled = size < tolerance
        newton = error < 2 * _SWEEP_ABOVE
        for j in range(count):
            potential[j] += epsilon * step[j]
        if settled:
            return limit, connected
    return 0, False


@compiled
def _newton_step(
    shares: Array, held: Array, flows: Array, couplings: Array, step: Array
) -> tuple[bool, float]:
    """Fill in a damped step. Returns whether it is determined, and its undamped range."""
    for j in range(len(step)):
        for k in range(j):
            couplings[j, k] = couplings[k, j] = couplings[j, k] + couplings[k, j]
            flows[j, k] -= flows[k, j]
    order, parents = strongest_tree(couplings, np.argmax(shares))
    route(shares, held, order, parents, flows)
    connected = solve(couplings, flows, step)
    size, strain = step.max() - step.min(), 0.0
    for j in range(len(step)):
        strain = max(strain, abs(step[j] - step[parents[j]]))
    # Flows grow exponentially with the step, so a linear model asks for far too much.
    if strain > 1:
        for j in range(len(step)):
            step[j] *= (1 + np.log(strain)) / strain
    return connected, size


@compiled
def _survey(
    problem: Problem,
    epsilon: float,
    potential: Array,
    newton: bool,
    received: Array,
    held: Array,
    flows: Array,
    couplings: Array,
) -> tuple[float, float]:
    """One pass over the points. Returns the dual objective, and a bound on its rounding.

    Fills in the mass that each site has `received`. For a `newton` step it also fills in the
    mass `held` by the points whose favourite each site is, the `flows` from there to the other
    sites, and half of the `couplings` between sites that share points.
    """
    count, weights = len(potential), problem.weights
    offsets, row, halved = np.empty(count), np.empty(count), np.empty(count)
    mass, value, size = mass_of(weights, 0, len(problem.points)), 0.0, epsilon
    for j in range(count):
        offsets[j] = potential[j] + epsilon * np.log(problem.shares[j])
        value += problem.shares[j] * potential[j]
        size += problem.shares[j] * abs(potential[j])
        received[j] = held[j] = 0.0
    if newton:
        flows[:] = 0.0
        couplings[:] = 0.0
    for i in range(len(problem.points)):
        favourite, top, total = _spread_point(problem, i, offsets, epsilon, row)
        share = weight_of(weights, i) / mass
        value -= share * (top + epsilon * np.log(total))
        size += share * abs(top)
        factor = share / total
        for j in range(count):
            received[j] += factor * row[j]
        if not newton:
            continue
        held[favourite] += weight_of(weights, i)
        for j in range(count):
            flows[favourite, j] += factor * row[j]
            halved[j] = row[j] / 2 if row[j] > _MINOR else row[j]
        for k in range(count):
            if row[k] > _MINOR:
                strength = factor * row[k] / total
                for j in range(count):
                    couplings[k, j] += strength * halved[j]
    for j in range(count):
        held[j] /= mass
    return value, 1e-11 * size


@compiled
def _spread_point(
    problem: Problem, i: int, offsets: Array, epsilon: float, row: Array
) -> tuple[int, float, float]:
    """Fill `row` with point i's shares, relative to its favourite site's.

    Returns that site, its score, and the sum of the row.
    """
    if i < len(problem.products):
        for j in range(len(row)):
            row[j] = problem.products[i, j] + offsets[j]
    else:
        _multiply(problem.points[i], problem.centre, problem.sites, row)
        for j in range(len(row)):
            row[j] += offsets[j]
    favourite, top = 0, row[0]
    for j in range(len(row)):
        if row[j] > top:
            favourite, top = j, row[j]
    total, rate = 0.0, 1 / epsilon
    for j in range(len(row)):
        row[j] = decay((row[j] - top) * rate)
        total += row[j]
    return favourite, top, total


@compiled
def _multiply(point: Array, centre: Array, sites: Array, row: Array) -> None:
    row[:] = 0.0
    for k in range(len(point)):
        coordinate = point[k] - centre[k]
        for j in range(len(row)):
            row[j] += coordinate * sites[k, j]


@compiled
def _typical_product(problem: Problem) -> float:
    """The root mean square of xᵢ·yⱼ: the ε at which the plan begins to take shape."""
    row, total = np.empty(len(problem.shares)), 0.0
    for i in range(len(problem.points)):
        _multiply(problem.points[i], problem.centre, problem.sites, row)
        square = 0.0
        for j in range(len(row)):
            square += problem.shares[j] * row[j] ** 2
        total += weight_of(problem.weights, i) * square
    return float(np.sqrt(total / mass_of(problem.weights, 0, len(problem.points))))
