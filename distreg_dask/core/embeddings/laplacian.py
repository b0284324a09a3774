"""Newton's system for entropic transport, solved without cancellation.

The Hessian is the Laplacian of a graph on the sites. At small ε the graph nearly splits into
groups, joined by couplings that may be 1e-100 of those within them, and the groups' offsets are
decided by flows as faint. A gradient held as one number per site rounds those flows away. So it
is held as a flow per edge, and elimination adds couplings but never subtracts them.
"""

import numpy as np

from distreg_dask.core.arrays import Array, compiled

FAINTEST = 1e-280  # A coupling below this may have lost terms to underflow.

_BALANCED = 1e-13  # Masses that agree to this share are equal: weights carry rounding too.


@compiled
def strongest_tree(couplings: Array, root: int) -> tuple[Array, Array]:
    """A maximum spanning tree: the sites with parents before children, and each one's parent."""
    count = len(couplings)
    order, parents = np.full(count, root), np.full(count, root)
    strengths = np.zeros(count)  # Of each site's best edge to the tree, or −1 once it is in.
    site = root
    for position in range(1, count):
        strengths[site] = -1.0
        newest, best = site, -1.0
        for j in range(count):
            if 0 <= strengths[j] < couplings[newest, j]:
                strengths[j], parents[j] = couplings[newest, j], newest
            if strengths[j] > best:
                site, best = j, strengths[j]
        order[position] = site
    return order, parents


@compiled
def route(wanted: Array, held: Array, order: Array, parents: Array, flows: Array) -> None:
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
def solve(couplings: Array, flows: Array, step: Array) -> bool:
    """Solve Σₖ couplings[j, k]·(step[j] − step[k]) = Σₖ flows[j, k], with ``step[0] = 0``.

    Both lower triangles are overwritten. Returns whether the graph is connected.
    """
    connected = True
    for site in range(len(step) - 1, 0, -1):
        shares, outflows = couplings[site, :site], flows[site, :site]
        degree = shares.sum()
        if not degree > FAINTEST:
            connected, degree = False, FAINTEST
        step[site] = outflows.sum() / degree
        for j in range(site):
            shares[j] /= degree
        for j in range(1, site):
            share, coupling, outflow = shares[j], shares[j] * degree, outflows[j]
            for k in range(j):
                couplings[j, k] += coupling * shares[k]
            for k in range(j):
                flows[j, k] += share * outflows[k] - outflow * shares[k]
    step[0] = 0.0
    for site in range(1, len(step)):
        for j in range(site):
            step[site] += couplings[site, j] * step[j]
    return connected
