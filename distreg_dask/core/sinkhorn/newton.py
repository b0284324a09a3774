"""Newton's step for entropic transport, solved without cancellation.

The Hessian is the Laplacian of a graph on the atoms, in which two atoms are joined by the points
that send mass to both. At small ε the graph nearly splits into groups. The edges between groups
may weigh 1e-100 of those within them, and equally small exchanges of mass decide the differences
between the groups' potentials. A gradient stored as one number per atom would round those
exchanges away. It is therefore stored as a *flux* along each edge, and the Gaussian elimination is
arranged so that it only ever adds edge weights.
"""

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled
from distreg_dask.core.simd.ragged import add_up

_MIN_DEGREE = 1e-270  # A sum of edge weights below this may have lost terms to underflow.
# While every edge of the spanning tree weighs more than this, one number per atom is accurate
# enough for the gradient, and is faster to eliminate.
_WEAK_EDGE = 1e-8
# Masses that agree to this relative tolerance count as equal, since weights carry rounding too.
_MASS_TOLERANCE = 1e-11


@compiled
def newton_step(
    atom_weights: Array, cell_masses: Array, cell_plan: Array, edge_weights: Array, step: Array
) -> tuple[bool, float]:
    """Fill `step` with a damped Newton step for the potential, in units of ε.

    Parameters
    ----------
    atom_weights : (m,) array
        The marginal that the plan should have.
    cell_masses : (m,) array
        The total weight of the points in each atom's cell.
    cell_plan : (m, m) array
        The mass that the points in cell j send to atom k. It is overwritten.
    edge_weights : (m, m) array
        Added to its transpose, the edge weights of the Hessian's graph. It is overwritten.

    Returns
    -------
    well_posed : bool
        Whether the graph is connected and the step is finite.
    step_size : float
        The step's largest entry minus its smallest, before damping.
    """
    fluxes = cell_plan
    _add_transpose(edge_weights, 1.0)
    _add_transpose(fluxes, -1.0)
    order, parents = _find_maximum_spanning_tree(edge_weights, atom_weights)
    _route_deficits(atom_weights, cell_masses, order, parents, fluxes)
    has_weak_edge = False
    for position in range(1, len(step)):
        has_weak_edge |= edge_weights[order[position], parents[order[position]]] < _WEAK_EDGE
    connected = _solve_laplacian(edge_weights, fluxes, has_weak_edge, step)

    least = greatest = edge_change = 0.0
    for j in range(len(step)):
        least, greatest = min(least, step[j]), max(greatest, step[j])
        edge_change = max(edge_change, abs(step[j] - step[parents[j]]))
    # A flux grows exponentially with the change across its edge, so where that change is large,
    # the linear model overshoots by far.
    if edge_change > 1:
        for j in range(len(step)):
            step[j] *= (1 + np.log(edge_change)) / edge_change
    return connected and np.isfinite(add_up(step)), greatest - least


@compiled
def _add_transpose(matrix: Array, sign: float) -> None:
    """Add ``sign * matrix.T`` in place, in bands that stay in cache."""
    for start in range(0, len(matrix), 8):
        for j in range(start, len(matrix)):
            for k in range(start, min(start + 8, j + 1)):
                total = matrix[j, k] + sign * matrix[k, j]
                matrix[j, k], matrix[k, j] = total, sign * total


@compiled
def _find_maximum_spanning_tree(edge_weights: Array, atom_weights: Array) -> tuple[Array, Array]:
    """Run Prim's algorithm from the heaviest atom.

    Returns the atoms in an order that puts parents before children, and each atom's parent.
    """
    n_atoms, root = len(edge_weights), 0
    for j in range(n_atoms):
        root = j if atom_weights[j] > atom_weights[root] else root
    order, parents = np.full(n_atoms, root), np.full(n_atoms, root)
    best_edges = np.zeros(n_atoms)  # Each atom's heaviest edge to the tree, or −1 once it is in.
    atom = root
    for position in range(1, n_atoms):
        best_edges[atom] = -1.0
        newest, heaviest = atom, -1.0
        for j in range(n_atoms):
            best_edge, edge = best_edges[j], edge_weights[newest, j]
            if (best_edge >= 0) & (best_edge < edge):
                best_edges[j], parents[j] = edge, newest
            if best_edges[j] > heaviest:
                atom, heaviest = j, best_edges[j]
        order[position] = atom
    return order, parents


@compiled
def _route_deficits(
    atom_weights: Array, cell_masses: Array, order: Array, parents: Array, fluxes: Array
) -> None:
    """Add to the antisymmetric `fluxes` so that row j gains ``atom_weights[j] - cell_masses[j]``.

    Each row then sums to its entry of the gradient. Only the tree's edges are used, so that no
    flux is added to the edges into a group of atoms whose total mass is already right.
    """
    required, available = atom_weights.copy(), cell_masses.copy()  # These become subtree sums.
    for position in range(len(order) - 1, 0, -1):
        atom = order[position]
        parent, deficit = parents[atom], required[atom] - available[atom]
        if abs(deficit) > _MASS_TOLERANCE * required[atom]:
            fluxes[atom, parent] += deficit
            fluxes[parent, atom] -= deficit
        required[parent] += required[atom]
        available[parent] += available[atom]


@compiled
def _solve_laplacian(edge_weights: Array, fluxes: Array, by_edge: bool, step: Array) -> bool:
    """Solve Σₖ edge_weights[j, k]·(step[j] − step[k]) = Σₖ fluxes[j, k], with ``step[0] = 0``.

    The atoms are eliminated from the last to the first. With `by_edge`, the right-hand side is
    carried through the elimination as fluxes, and otherwise as their row sums. Both matrices are
    overwritten. Returns whether the graph is connected.
    """
    connected, degrees = True, np.empty(len(step))
    for j in range(len(step)):
        step[j] = add_up(fluxes[j])
    for atom in range(len(step) - 1, 0, -1):
        _add_fill_in(edge_weights, degrees, atom)
        edges, outflows = edge_weights[atom, :atom], fluxes[atom, :atom]
        degree, right_side = add_up(edges), add_up(outflows) if by_edge else step[atom]
        if not degree > _MIN_DEGREE:
            connected, degree = False, _MIN_DEGREE
        degrees[atom], step[atom] = degree, right_side / degree
        for j in range(atom):
            edges[j] /= degree
            step[j] += edges[j] * right_side
        for j in range(1, atom if by_edge else 0):
            edge, outflow = edges[j], outflows[j]
            for k in range(j):
                fluxes[j, k] += edge * outflows[k] - outflow * edges[k]
    step[0] = 0.0
    for atom in range(1, len(step)):
        neighbour_mean = 0.0
        for j in range(atom):
            neighbour_mean += edge_weights[atom, j] * step[j]
        step[atom] += neighbour_mean
    return connected


@compiled
def _add_fill_in(edge_weights: Array, degrees: Array, atom: int) -> None:
    """Add to an atom's edges those that arise from eliminating the atoms after it.

    The rows of those atoms have already been divided by their `degrees`.
    """
    row, last = edge_weights[atom], len(edge_weights) - 1
    for first in range(atom + 1, last + 1, 4):
        # Four atoms are taken at a time, to share each load and store of the row. Any that lie
        # past the end are multiplied by 0.
        second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
        a, b = edge_weights[first], edge_weights[second]
        c, d = edge_weights[third], edge_weights[fourth]
        via_a, via_b = a[atom] * degrees[first], b[atom] * degrees[second] * (second > first)
        via_c = c[atom] * degrees[third] * (third > second)
        via_d = d[atom] * degrees[fourth] * (fourth > third)
        for k in range(atom):
            row[k] += via_a * a[k] + via_b * b[k] + via_c * c[k] + via_d * d[k]
