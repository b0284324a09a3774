"""Passes in float64 over the plan of an entropic transport problem.

The problem moves N *points* xᵢ with weights aᵢ onto m *atoms* yⱼ with weights bⱼ. Either side may
be the bag, and the other is the reference measure. The solver works on the semi-dual, whose only
unknown is the *potential* h on the atoms. Given h, point i sends to atom j the fraction

    pᵢⱼ ∝ bⱼ·exp((xᵢ·yⱼ + hⱼ) / ε)

of its mass, so the plan is aᵢ·pᵢⱼ. The potential is optimal when the plan's *marginal* on the
atoms, Σᵢ aᵢ·pᵢⱼ, equals b. An atom's (Laguerre) *cell* is the set of points that send more to it
than to any other atom.

Exponentials are expensive, so as in stabilised Sinkhorn a recent potential h₀ is *absorbed* into
the Gibbs *kernel*. Later passes only multiply the kernel's columns by the *scalings*
exp((h − h₀) / ε). The functions take h₀ as the *offsets* h₀ + ε·log b.
"""

from typing import NamedTuple

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled
from distreg_dask.core.simd.exponential import fast_exp
from distreg_dask.core.simd.ragged import add_up, mass_of, weight_of

# The most entries of an N × m matrix that are stored. Further rows are recomputed in every pass.
MAX_STORED_ENTRIES = 2**21
# A fraction pᵢⱼ counts as minor if it is below this multiple of its point's typical one, Σⱼ pᵢⱼ².
_MINOR_FRACTION = 0.03


class TransportProblem(NamedTuple):
    """A transport problem from N points to m atoms, with the solver's working arrays.

    Each side is measured from its own mean, so that a large distance between the two sides costs
    no accuracy. The rows of the first K points are stored. Row K is a buffer that each later point
    uses in turn.
    """

    points: Array  # (N, d), not centred
    weights: Array  # (N,), not normalised, or empty for equal weights
    mean: Array  # (d,), the points' weighted mean
    atoms: Array  # (d, m), centred
    atom_weights: Array  # (m,), which sum to 1
    products: Array  # (K, m), the centred xᵢ·yⱼ
    kernel: Array  # (K + 1, m), with each row scaled so that its largest entry is 1
    cells: Array  # (K + 1,), the column of that entry, which is the cell that holds the point
    row_maxima: Array  # (K + 1,), the largest of xᵢ·yⱼ + offsets[j] in each row


@compiled
def make_problem(
    points: Array, weights: Array, mean: Array, atoms: Array, atom_weights: Array, atom_mean: Array
) -> TransportProblem:
    """Set up the transport from (N, d) points to (m, d) atoms, given each side's weighted mean.

    Weights need not sum to 1, and an empty array stands for equal weights.
    """
    n_atoms, n_stored = len(atoms), min(len(points), MAX_STORED_ENTRIES // len(atoms))
    centred, normalised = np.empty((len(atom_mean), n_atoms)), np.empty(n_atoms)
    mass = mass_of(atom_weights, 0, n_atoms)
    for j in range(n_atoms):
        normalised[j] = weight_of(atom_weights, j) / mass
        for k in range(len(atom_mean)):
            centred[k, j] = atoms[j, k] - atom_mean[k]
    products, kernel = np.empty((n_stored, n_atoms)), np.empty((n_stored + 1, n_atoms))
    for i in range(n_stored):
        _compute_products(points[i], mean, centred, products[i])
    cells, row_maxima = np.empty(n_stored + 1, np.int64), np.empty(n_stored + 1)
    return TransportProblem(
        points, weights, mean, centred, normalised, products, kernel, cells, row_maxima
    )


@compiled
def get_products(problem: TransportProblem, i: int, buffer: Array) -> Array:
    """Return point i's products with the atoms, computed into `buffer` unless they are stored."""
    if i < len(problem.products):
        row: Array = problem.products[i]
        return row
    _compute_products(problem.points[i], problem.mean, problem.atoms, buffer)
    return buffer


@compiled
def measure_cost_scale(problem: TransportProblem) -> float:
    """Return the largest weighted root mean square of xᵢ·yⱼ along any one row or column.

    The ratio of this scale to ε says how hard the problem is.
    """
    points, weights, atom_weights = problem.points, problem.weights, problem.atom_weights
    buffer, by_atom, largest = np.empty(len(atom_weights)), np.zeros(len(atom_weights)), 0.0
    mass = mass_of(weights, 0, len(points))
    for i in range(len(points)):
        row = get_products(problem, i, buffer)
        weight, by_point = weight_of(weights, i) / mass, 0.0
        for j in range(len(row)):
            by_point += atom_weights[j] * row[j] ** 2
            by_atom[j] += weight * row[j] ** 2
        largest = max(largest, by_point)
    for square in by_atom:
        largest = max(largest, square)
    return float(np.sqrt(largest))


@compiled
def absorb_potential(problem: TransportProblem, epsilon: float, offsets: Array) -> None:
    """Recompute the stored rows of the kernel for a potential h, given as h + ε·log b."""
    _compute_kernel_rows(problem, epsilon, offsets, 0, len(problem.products))


@compiled
def evaluate_plan(
    problem: TransportProblem,
    epsilon: float,
    offsets: Array,
    scalings: Array,
    cell_masses: Array,
    cell_plan: Array,
) -> tuple[float, float]:
    """Sum the current plan over the points of each cell, and evaluate the dual objective.

    Parameters
    ----------
    cell_masses : (m,) array
        Receives the total weight of the points in each cell.
    cell_plan : (m, m) array
        Receives the mass that the points in cell j send to atom k. Its column sums are the
        plan's marginal.

    Returns
    -------
    objective : float
        The points' term of the dual objective.
    magnitude : float
        The absolute size of that term's summands, by which its rounding error is judged.
    """
    weights, kernel, n_stored = problem.weights, problem.kernel, len(problem.products)
    mass, objective, magnitude = mass_of(weights, 0, len(problem.points)), 0.0, 0.0
    cell_masses[:] = 0.0
    cell_plan.fill(0.0)
    for i in range(len(problem.points)):
        if i >= n_stored:
            _compute_kernel_rows(problem, epsilon, offsets, i, i + 1)
        slot, weight, row_sum = min(i, n_stored), weight_of(weights, i), 0.0
        for j in range(len(scalings)):
            row_sum += kernel[slot, j] * scalings[j]
        cell, factor = problem.cells[slot], weight / row_sum
        for j in range(len(scalings)):
            cell_plan[cell, j] += factor * kernel[slot, j]
        cell_masses[cell] += weight
        objective -= weight * (problem.row_maxima[slot] + epsilon * np.log(row_sum))
        magnitude += weight * abs(problem.row_maxima[slot])
    for k in range(len(scalings)):
        cell_masses[k] /= mass
        for j in range(len(scalings)):
            cell_plan[k, j] *= scalings[j] / mass
    return objective / mass, magnitude / mass


@compiled
def compute_hessian_edges(
    problem: TransportProblem, epsilon: float, offsets: Array, scalings: Array, edge_weights: Array
) -> None:
    """Fill an (m, m) matrix that, added to its transpose, is Σᵢ aᵢ·pᵢⱼ·pᵢₖ off the diagonal.

    These are the edge weights of the graph whose Laplacian is the Hessian. Terms in which both
    fractions are minor are left out. Each of those two atoms is joined far more strongly to the
    point's major atoms, so the Hessian changes by only a few percent in any direction, however
    small its curvature there.
    """
    weights, kernel, n_stored = problem.weights, problem.kernel, len(problem.products)
    mass, n_atoms = mass_of(weights, 0, len(problem.points)), len(scalings)
    row, majors = np.empty(n_atoms), np.empty(n_atoms, np.int64)
    edge_weights.fill(0.0)
    for i in range(len(problem.points)):
        if i >= n_stored:
            _compute_kernel_rows(problem, epsilon, offsets, i, i + 1)
        slot, row_sum, squares = min(i, n_stored), 0.0, 0.0
        for j in range(n_atoms):
            row[j] = kernel[slot, j] * scalings[j]
            row_sum += row[j]
            squares += row[j] ** 2
        threshold, n_major = _MINOR_FRACTION * squares / row_sum, np.uint64(0)
        for j in range(n_atoms):
            majors[n_major] = j
            n_major += np.uint64(row[j] > threshold)
        for major in range(n_major):
            row[majors[major]] /= 2  # An edge between two major atoms is added from both ends.
        factor = 2 * weight_of(weights, i) / (mass * row_sum**2)
        for major in range(n_major):
            k = majors[major]
            multiplier = factor * row[k]
            for j in range(n_atoms):
                edge_weights[k, j] += multiplier * row[j]


@compiled
def c_transform(problem: TransportProblem, epsilon: float, potential: Array, out: Array) -> None:
    """Fill `out` with the potential on the points that is optimal for `potential` on the atoms.

    This is the soft c-transform, −ε·log Σⱼ bⱼ·exp((xᵢ·yⱼ + hⱼ) / ε).
    """
    offsets, n_stored = np.empty(len(potential)), len(problem.products)
    for j in range(len(offsets)):
        offsets[j] = potential[j] + epsilon * np.log(problem.atom_weights[j])
    absorb_potential(problem, epsilon, offsets)
    for i in range(len(out)):
        if i >= n_stored:
            _compute_kernel_rows(problem, epsilon, offsets, i, i + 1)
        slot = min(i, n_stored)
        out[i] = -problem.row_maxima[slot] - epsilon * np.log(add_up(problem.kernel[slot]))


@compiled
def _compute_kernel_rows(
    problem: TransportProblem, epsilon: float, offsets: Array, start: int, stop: int
) -> None:
    """Compute the kernel's row, the cell and the row maximum of the points `start` to `stop`."""
    points, _, mean, atoms, _, products, kernel, cells, row_maxima = problem
    n_stored, inverse_epsilon = len(products), 1 / epsilon
    for i in range(start, stop):
        slot = min(i, n_stored)
        row = kernel[slot]
        if i < n_stored:
            for j in range(len(row)):
                row[j] = products[i, j] + offsets[j]
        else:
            _compute_products(points[i], mean, atoms, row)
            for j in range(len(row)):
                row[j] += offsets[j]
        cell, maximum = 0, row[0]
        for j in range(len(row)):
            if row[j] > maximum:
                cell, maximum = j, row[j]
        for j in range(len(row)):
            row[j] = fast_exp((row[j] - maximum) * inverse_epsilon)
        cells[slot], row_maxima[slot] = cell, maximum


@compiled
def _compute_products(point: Array, mean: Array, atoms: Array, row: Array) -> None:
    """Fill `row` with ``(point - mean) @ atoms``."""
    row[:] = 0.0
    for k in range(len(point)):
        coordinate = point[k] - mean[k]
        for j in range(len(row)):
            row[j] += coordinate * atoms[k, j]
