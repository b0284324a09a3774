"""The derivative of a bag's Sinkhorn potential, by the implicit function theorem.

Let π(x) be the distribution on the reference to which the plan sends a point x. The potential g is
fixed by E π = b, under the bag. Moving weight towards x therefore changes g by −ε·H⁺(π(x) − b),
where H = diag(b) − E ππᵀ.
"""

import numpy as np
from scipy.special import softmax

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.table import grouped, slices

_SCRATCH = 2**20  # The entries of plans, or of Hessians, that are held at a time.
_RIDGE = 1e-12  # It keeps H invertible where the plan falls apart into separate groups.


def potential_derivative(
    bags: BagArray,
    embedded: Array,
    reference: Array,
    weights: Array,
    epsilon: float,
    gradient: Array,
    at: BagArray,
) -> Array:
    """Return the (P, K) derivatives at some points, for an (n, K, m) `gradient` in the embedding.

    `embedded` is the result of `compute_potentials`, for a `reference` with positive `weights`.
    """
    roots, origin = np.sqrt(weights), weights @ reference
    reference, count = reference - origin, len(weights)
    logits = np.log(weights) + (embedded / roots - (reference**2).sum(axis=1) / 2) / epsilon
    in_potential = gradient * roots
    in_potential -= in_potential.sum(axis=2, keepdims=True) * weights

    def plans(points: Array, members: Array) -> Array:
        """Return π for (b, N, d) points of b bags."""
        plan: Array = softmax((points - origin) @ reference.T / epsilon + logits[members, None], 2)
        return plan

    shares, result = bags.shares(), np.empty((len(at.points), gradient.shape[1]))
    # Bags of one size are stacked, so that many small ones take few calls.
    for _, alike in grouped(bags.sizes * (at.sizes.max() + 1) + at.sizes):
        size, at_size = bags.sizes[alike[0]], at.sizes[alike[0]]
        for cut in slices(len(alike), max(1, _SCRATCH // count // max(size, at_size, count))):
            members, products = alike[cut], np.zeros((len(alike[cut]), count, count))
            for strip in slices(size, _SCRATCH // count + 1):
                rows = bags.offsets[members, None] + np.arange(strip.start, strip.stop)
                plan = plans(bags.points[rows], members)
                products += (plan * shares[rows, None]).mT @ plan
            diagonal = np.eye(count) * (products.sum(axis=2) + _RIDGE * weights)[:, None]
            # A constant added to g changes nothing, and the last term picks the centred solution.
            hessians = diagonal - products + np.outer(weights, weights)
            adjoint = -epsilon * np.linalg.solve(hessians, in_potential[members].mT)
            for strip in slices(at_size, _SCRATCH // count + 1):
                rows = at.offsets[members, None] + np.arange(strip.start, strip.stop)
                result[rows] = plans(at.points[rows], members) @ adjoint
    return result
