"""Newton's system for entropic transport, solved without cancellation.

The Hessian is the Laplacian of a graph on the sites. At small ε the graph nearly splits into
groups, joined by couplings that may be 1e-100 of those within them, and the groups' offsets are
decided by flows as faint. A gradient held as one number per site rounds those flows away. So it
is held as a flow per edge, and elimination adds couplings but never subtracts them.
"""

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled

_FAINTEST = 1e-270  # A coupling below this may have lost terms to underflow.
_FAINT = 1e-8  # While all that hold the graph together are above this, a sum per site will do.
_BALANCED = 1e-11  # Masses that agree to this share are equal: weights carry rounding too.


@compiled
def newton_step(
    wanted: Array, held: Array, flows: Array, couplings: Array, step: Array
) -> tuple[bool, float]:
    """Fill in a damped step of the potential, in units of ε. Both matrices are overwritten.

    Parameters
    ----------
    wanted, held : (m,) arrays
        Each site's weight, and that of the points whose favourite it is.
    flows : (m, m) array
        The mass that the points held by site j give to site k.
    couplings : (m, m) array
        With its transpose, how strongly each two sites share points.

    Returns
    -------
    Whether the step is determined, and its range before damping.
    """
    _add_transpose(couplings, 1.0)
    _add_transpose(flows, -1.0)
    order, parents = _strongest_tree(couplings, wanted)
    _route(wanted, held, order, parents, flows)
    faint = False
    for position in range(1, len(step)):
        faint |= couplings[order[position], parents[order[position]]] < _FAINT
    connected = _eliminate(couplings, flows, faint, step)

    least = greatest = strain = 0.0
    for j in range(len(step)):
        least, greatest = min(least, step[j]), max(greatest, step[j])
        strain = max(strain, abs(step[j] - step[parents[j]]))
    # Flows grow exponentially with the step, so a linear model asks for far too much.
    if strain > 1:
        for j in range(len(step)):
            step[j] *= (1 + np.log(strain)) / strain
    return connected and np.isfinite(step.sum()), greatest - least


@compiled
def _add_transpose(matrix: Array, sign: float) -> None:
    """Add ``sign * matrix.T`` in place, in bands that stay in cache."""
    for start in range(0, len(matrix), 8):
        for j in range(start, len(matrix)):
            for k in range(start, min(start + 8, j + 1)):
                total = matrix[j, k] + sign * matrix[k, j]
                matrix[j, k], matrix[k, j] = total, sign * total


@compiled
def _strongest_tree(couplings: Array, weights: Array) -> tuple[Array, Array]:
    """A maximum spanning tree: the sites with parents before children, and each one's parent."""
    count, root = len(couplings), 0
    for j in range(count):
        root = j if weights[j] > weights[root] else root
    order, parents = np.full(count, root), np.full(count, root)
    strengths = np.zeros(count)  # Of each site's best edge to the tree, or −1 once it is in.
    site = root
    for position in range(1, count):
        strengths[site] = -1.0
        newest, best = site, -1.0
        for j in range(count):
            strength, coupling = strengths[j], couplings[newest, j]
            if (strength >= 0) & (strength < coupling):
                strengths[j], parents[j] = coupling, newest
            if strengths[j] > best:
                site, best = j, strengths[j]
        order[position] = site
    return order, parents


@compiled
def _route(wanted: Array, held: Array, order: Array, parents: Array, flows: Array) -> None:
    """Add to the antisymmetric `flows` so that row j gains ``wanted[j] - held[j]``.

    Only tree edges are used, so nothing crosses into a group whose mass is already right.
    """
    wanted, held = wanted.copy(), held.copy()
    for position in range(len(order) - 1, 0, -1):
        site = order[position]
        parent, lack = parents[site], wanted[site] - held[site]
        if abs(lack) > _BALANCED * wanted[site]:
            flows[site, parent] += lack
            flows[parent, site] -= lack
        wanted[parent] += wanted[site]
        held[parent] += held[site]


@compiled
def _eliminate(couplings: Array, flows: Array, by_edge: bool, step: Array) -> bool:
    """Solve Σₖ couplings[j, k]·(step[j] − step[k]) = Σₖ flows[j, k], with ``step[0] = 0``.

    Both matrices are overwritten. Returns whether the graph is connected.
    """
    connected, degrees = True, np.empty(len(step))
    for j in range(len(step)):
        step[j] = flows[j].sum()
    for site in range(len(step) - 1, 0, -1):
        _catch_up(couplings, degrees, site)
        shares, outflows = couplings[site, :site], flows[site, :site]
        degree, surplus = shares.sum(), outflows.sum() if by_edge else step[site]
        if not degree > _FAINTEST:
            connected, degree = False, _FAINTEST
        degrees[site], step[site] = degree, surplus / degree
        for j in range(site):
            shares[j] /= degree
            step[j] += shares[j] * surplus
        for j in range(1, site if by_edge else 0):
            share, outflow = shares[j], outflows[j]
            for k in range(j):
                flows[j, k] += share * outflows[k] - outflow * shares[k]
    step[0] = 0.0
    for site in range(1, len(step)):
        pull = 0.0
        for j in range(site):
            pull += couplings[site, j] * step[j]
        step[site] += pull
    return connected


@compiled
def _catch_up(couplings: Array, degrees: Array, site: int) -> None:
    """Add to a site's couplings those through the later sites, whose rows now hold their shares."""
    row, last = couplings[site], len(couplings) - 1
    for first in range(site + 1, last + 1, 4):
        # Four at a time, to share each load and store of the row. Any past the end count for 0.
        second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
        a, b, c, d = couplings[first], couplings[second], couplings[third], couplings[fourth]
        via_a, via_b = a[site] * degrees[first], b[site] * degrees[second] * (second > first)
        via_c = c[site] * degrees[third] * (third > second)
        via_d = d[site] * degrees[fourth] * (fourth > third)
        for k in range(site):
            row[k] += via_a * a[k] + via_b * b[k] + via_c * c[k] + via_d * d[k]
