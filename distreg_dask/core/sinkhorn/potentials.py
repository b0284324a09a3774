"""The dual potentials of a batch of bags on a reference measure, by either solver."""

from typing import NamedTuple

import numpy as np

from distreg_dask.core.arrays import Array, row_by_row
from distreg_dask.core.bags import BagArray
from distreg_dask.core.jit import compiled
from distreg_dask.core.simd.ragged import Ragged, as_ragged, bag_means
from distreg_dask.core.sinkhorn.dual import check_potential, refine_potential, solve_dual
from distreg_dask.core.sinkhorn.failures import UnconvergedBags, refuse_bags_too_large_for_pot
from distreg_dask.core.sinkhorn.float64 import c_transform, make_problem
from distreg_dask.core.sinkhorn.pot import MAX_COSTS, solve_with_pot
from distreg_dask.core.sinkhorn.small import solve_small_bags

SOLVERS = ("newton", "pot")


class _Side(NamedTuple):
    """One side of a transport problem, in the order that `make_problem` takes."""

    points: Array
    weights: Array
    mean: Array


def compute_potentials(
    bags: BagArray,
    reference: Array,
    reference_weights: Array,
    epsilon: float,
    max_iterations: int,
    solver: str,
) -> Array:
    """Compute √bⱼ·gⱼ for each bag, where g is its potential on the reference, centred under b.

    Parameters
    ----------
    reference : (m, d) array
    reference_weights : (m,) array
        The weights b, which are positive and sum to 1.
    solver : "newton" or "pot"

    Returns
    -------
    (n, m) float64 array

    Raises
    ------
    UnconvergedBags
        After every bag has been tried, if any potential has not converged.
    InputError
        If the solver is POT's, and a bag is too large for it.
    """
    ragged = as_ragged(bags, reference.shape[1])
    means, sizes = bag_means(ragged), np.diff(ragged.offsets)
    whole_reference = Ragged(reference, np.array([0, len(reference)]), reference_weights)
    reference_side = _Side(reference, reference_weights, bag_means(whole_reference)[0])
    centred, max_pot_points = reference - reference_side.mean, MAX_COSTS // len(reference)

    potentials = np.zeros((len(bags), len(reference)))
    if solver == "pot":
        refuse_bags_too_large_for_pot(bags.ids, sizes, max_pot_points, len(reference))
        converged = np.zeros(len(bags), bool)
        solve_bag = _solve_bag_with_pot
    else:
        task = epsilon, max_iterations, potentials
        converged = solve_small_bags(ragged, means, centred, reference_weights, *task)
        if not converged.all():
            _solve_bags(ragged, means, *reference_side, *task, converged)
        solve_bag = _retry_bag_from_pot
    for bag in np.flatnonzero(~converged & (sizes <= max_pot_points)):
        rows = slice(ragged.offsets[bag], ragged.offsets[bag + 1])
        side = _Side(ragged.points[rows], ragged.weights[rows], means[bag])
        converged[bag] = solve_bag(side, reference_side, epsilon, max_iterations, potentials[bag])
    if not converged.all():
        raise UnconvergedBags(bags.ids[~converged], epsilon, max_iterations, solver)

    # The solvers use the cost −x·y between centred points. What else of ½‖x − y‖² depends on y is
    # ½‖y‖² − mean·y.
    potentials += (centred**2).sum(axis=1) / 2 - row_by_row(means - reference_side.mean, centred)
    potentials -= row_by_row(potentials, reference_weights[None])
    return np.asarray(potentials * np.sqrt(reference_weights))


@compiled
def _solve_bags(
    bags: Ragged,
    means: Array,
    reference: Array,
    reference_weights: Array,
    reference_mean: Array,
    epsilon: float,
    max_iterations: int,
    potentials: Array,
    converged: Array,
) -> None:
    """Fill the `potentials` of the bags that have not `converged`, and mark those that now do."""
    for bag in range(len(means)):
        if converged[bag]:
            continue
        start, stop = bags.offsets[bag], bags.offsets[bag + 1]
        points, weights, mean = bags.points[start:stop], bags.weights[start:stop], means[bag]
        # A Newton step costs the cube of the number of atoms, so the smaller side is the atoms.
        if len(points) >= len(reference):
            problem = make_problem(
                points, weights, mean, reference, reference_weights, reference_mean
            )
            converged[bag] = solve_dual(problem, epsilon, max_iterations, potentials[bag])
        else:
            problem = make_problem(
                reference, reference_weights, reference_mean, points, weights, mean
            )
            bag_potential = np.zeros(len(points))
            converged[bag] = solve_dual(problem, epsilon, max_iterations, bag_potential)
            c_transform(problem, epsilon, bag_potential, potentials[bag])


def _solve_bag_with_pot(
    bag: _Side, reference: _Side, epsilon: float, max_iterations: int, out: Array
) -> bool:
    """Fill `out` with POT's potential, and return whether it passes the test of convergence."""
    # As in `_solve_bags`, the test's Newton step is taken on the smaller side.
    swapped = len(bag.points) < len(reference.points)
    problem = make_problem(*reference, *bag) if swapped else make_problem(*bag, *reference)
    potential = solve_with_pot(problem, epsilon, max_iterations)
    converged = check_potential(problem, epsilon, potential)
    if swapped:
        c_transform(problem, epsilon, potential, out)
    else:
        out[:] = potential
    return converged


def _retry_bag_from_pot(
    bag: _Side, reference: _Side, epsilon: float, max_iterations: int, out: Array
) -> bool:
    """Run the default solver again from POT's potential, and return whether it converges."""
    problem = make_problem(*bag, *reference)
    out[:] = solve_with_pot(problem, epsilon, max_iterations)
    return refine_potential(problem, epsilon, max_iterations, out)
