"""Newton's method in its textbook form, for small and well-conditioned problems.

These are the problems of the view that ``auto`` tries in a small study. They need none of the
safeguards of `dual`, which take several times as long to compile. A bag that turns out to need them
is left to that solver. The notation is that of `float64`, and potentials are in units of ε.
"""

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled
from distreg_dask.core.simd.exponential import fast_exp
from distreg_dask.core.simd.ragged import Ragged, mass_of, weight_of
from distreg_dask.core.sinkhorn.float64 import MAX_STORED_ENTRIES

_MAX_REFERENCE = 32  # Each point costs its square in every Newton step.
_MAX_PRODUCT = 340.0  # Up to this |xᵢ·yⱼ| / ε, no entry of the kernel underflows.
_MIN_PIVOT = 1e-8  # With less curvature, the gradient's rounding would show in the potential.
_MAX_ITERATIONS = 100
_TOLERANCE = 1e-4  # This bounds the last Newton step. The error after it is about its square.
# As in `dual`, Sinkhorn steps are taken while they are this large, and only so many in a row.
_SINKHORN_THRESHOLD, _MAX_SINKHORN_STEPS = 0.1, 10


def solve_small_bags(
    bags: Ragged,
    means: Array,
    reference: Array,
    reference_weights: Array,
    epsilon: float,
    max_iterations: int,
    potentials: Array,
) -> Array:
    """Fill the bags' `potentials` on a small and centred `reference`, and return which converged.

    Whether a bag is tried, and its result, depend on no other bag.
    """
    converged = np.zeros(len(means), bool)
    chosen = np.flatnonzero(np.diff(bags.offsets) <= MAX_STORED_ENTRIES // _MAX_REFERENCE)
    if len(reference) <= _MAX_REFERENCE and len(chosen):
        side, budget = (
            (reference / epsilon, reference_weights),
            min(max_iterations, _MAX_ITERATIONS),
        )
        _solve_bags(bags, chosen, means, *side, budget, potentials, converged)
        potentials *= epsilon
    return converged


@compiled
def _solve_bags(
    bags: Ragged,
    chosen: Array,
    means: Array,
    reference: Array,
    reference_weights: Array,
    max_iterations: int,
    potentials: Array,
    converged: Array,
) -> None:
    """Solve the `chosen` bags, given a centred `reference` that is divided by ε."""
    points, offsets, weights = bags
    for bag in chosen:
        start, size = offsets[bag], offsets[bag + 1] - offsets[bag]
        shares, mass = np.empty(size), mass_of(weights, start, start + size)
        # A Newton step costs the cube of the number of atoms, so the smaller side is the atoms.
        swapped, scale = size < len(reference), 0.0
        kernel = np.empty((max(size, len(reference)), min(size, len(reference))))
        for i in range(size):
            shares[i] = weight_of(weights, start + i) / mass
            for j in range(len(reference)):
                product = 0.0
                for k in range(points.shape[1]):
                    product += (points[start + i, k] - means[bag, k]) * reference[j, k]
                kernel[j if swapped else i, i if swapped else j] = product
                scale = max(scale, abs(product))
        if not scale < _MAX_PRODUCT:
            continue
        row_maxima = np.empty(len(kernel))
        for i in range(len(kernel)):
            maximum = -scale
            for j in range(kernel.shape[1]):
                maximum = max(maximum, kernel[i, j])
            for j in range(kernel.shape[1]):
                kernel[i, j] = fast_exp(kernel[i, j] - maximum)
            row_maxima[i] = maximum
        a, b = (reference_weights, shares) if swapped else (shares, reference_weights)
        # A very large ε dwarfs the potential, so the error is then measured against the costs.
        tolerance = _TOLERANCE * max(min(1.0, scale), 1e-6)
        potential, row_sums = np.empty(len(b)), np.empty(len(a))
        converged[bag] = _maximise(kernel, a, b, tolerance, max_iterations, potential, row_sums)
        for j in range(len(reference)):
            potentials[bag, j] = -np.log(row_sums[j]) - row_maxima[j] if swapped else potential[j]


@compiled
def _maximise(
    kernel: Array,
    a: Array,
    b: Array,
    tolerance: float,
    max_iterations: int,
    potential: Array,
    row_sums: Array,
) -> bool:
    """Find the `potential` h and the `row_sums` of kernel·diag(b·eʰ). Return if they converged."""
    n_atoms = len(b)
    scalings, marginal, step = np.empty(n_atoms), np.empty(n_atoms), np.empty(n_atoms)
    edges, row = np.empty((n_atoms, n_atoms)), np.empty(n_atoms)
    for j in range(n_atoms):
        potential[j] = step[j] = 0.0
    best, sinkhorn_steps, is_done = -np.inf, 0, False
    for _ in range(max_iterations):
        objective = 0.0
        for j in range(n_atoms):
            potential[j] += step[j]
            scalings[j], marginal[j] = b[j] * np.exp(potential[j]), 0.0
            objective += b[j] * potential[j]
        for i in range(len(a)):
            total = 0.0
            for j in range(n_atoms):
                total += kernel[i, j] * scalings[j]
            row_sums[i], factor = total, a[i] / total
            objective -= a[i] * np.log(total)
            for j in range(n_atoms):
                marginal[j] += factor * kernel[i, j]
        if is_done or not np.isfinite(objective):
            return bool(np.isfinite(objective))
        if objective < best - 1e-11:  # The last step overshot, so the next is half of it.
            for j in range(n_atoms):
                potential[j] -= step[j]
                step[j] /= 2
            continue
        best, error = objective, 0.0
        for j in range(n_atoms):
            marginal[j] *= scalings[j]
            step[j] = np.log(b[j] / marginal[j])
            error = max(error, abs(step[j]))
        if error > _SINKHORN_THRESHOLD and sinkhorn_steps < _MAX_SINKHORN_STEPS:
            sinkhorn_steps += 1
            continue
        sinkhorn_steps = 0

        for j in range(n_atoms):
            step[j] = b[j] - marginal[j]
            for k in range(n_atoms):
                edges[j, k] = 0.0
        for i in range(len(a)):
            factor = np.sqrt(a[i]) / row_sums[i]
            for j in range(n_atoms):
                row[j] = factor * (kernel[i, j] * scalings[j])
            for j in range(n_atoms):
                fraction = row[j]
                for k in range(n_atoms):
                    edges[j, k] += fraction * row[k]
        pivot, size = _solve_laplacian(edges, step), 0.0
        for j in range(n_atoms):
            size = max(size, abs(step[j]))
        if size < tolerance and pivot < _MIN_PIVOT:
            return False
        is_done = size < tolerance
        for j in range(n_atoms if size > 1 else 0):  # The linear model overshoots a long step.
            step[j] *= (1 + np.log(size)) / size
    return False


@compiled
def _solve_laplacian(edges: Array, step: Array) -> float:
    """Replace the gradient in `step` with the Newton step, and return the least pivot."""
    least = 1.0
    for atom in range(len(step) - 1, 0, -1):
        pivot = 1e-100
        for j in range(atom):
            pivot += edges[atom, j]
        least, right_side = min(least, pivot), step[atom]
        for j in range(atom):
            share = edges[atom, j] / pivot
            step[j] += share * right_side
            for k in range(j):
                edges[j, k] += share * edges[atom, k]
        edges[atom, atom] = pivot
    step[0] = 0.0
    for atom in range(1, len(step)):
        total = step[atom]
        for j in range(atom):
            total += edges[atom, j] * step[j]
        step[atom] = total / edges[atom, atom]
    return least
