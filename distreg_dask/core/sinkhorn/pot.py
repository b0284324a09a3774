"""Entropic transport by the log-domain Sinkhorn solver of the POT library."""

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.sinkhorn.float64 import MAX_STORED_ENTRIES, TransportProblem

# POT needs the whole cost matrix, which a `TransportProblem` stores only up to this size. The limit
# also bounds POT's memory, since it holds several matrices of that shape at once.
MAX_COSTS = MAX_STORED_ENTRIES


def solve_with_pot(problem: TransportProblem, epsilon: float, max_iterations: int) -> Array:
    """Return POT's potential on the atoms, for a problem of at most `MAX_COSTS` costs.

    POT stops when the error in the marginal is small, which does not imply that the potential is
    accurate. The caller must check it.
    """
    import ot  # Importing POT takes about a second, and most runs never need it.

    weights = problem.weights if len(problem.weights) else np.ones(len(problem.points))
    weights = weights / weights.sum()
    # POT's scalings include the weights, so starting from the weights is starting from potentials
    # of zero. It also exponentiates the scalings for its log, which may overflow harmlessly.
    start = np.log(weights), np.log(problem.atom_weights)
    with np.errstate(all="ignore"):
        _, log = ot.bregman.sinkhorn_log(
            weights,
            problem.atom_weights,
            -problem.products,
            epsilon,
            numItermax=max_iterations,
            warmstart=start,
            log=True,
            warn=False,
        )
    potential: Array = epsilon * (log["log_v"] - start[1])
    return potential
