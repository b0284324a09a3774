"""The exact solve: several systems on one operator, all of which share each pass over it."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from distreg_dask.core.solver.block_cg import BlockCG, PassCallback, Preconditioner
from distreg_dask.core.solver.preconditioner import PivotedCholesky, ThreadMap
from distreg_dask.core.solver.systems import Operator, Solution, System, split_like

# After this many passes the preconditioner is judged too weak, and its rank is multiplied.
_PASSES_PER_RANK = 60
_RANK_GROWTH = 3


def solve(
    operator: Operator,
    systems: Sequence[System],
    *,
    rank: int,
    max_rank: int,
    max_iterations: int,
    on_pass: PassCallback | None = None,
    spread: ThreadMap = map,
) -> list[Solution]:
    """Iterate until each system converges, stagnates, breaks down or runs out of iterations.

    The preconditioner starts at `rank`, is built only if some system needs a step, and grows
    towards `max_rank` while convergence is slow. `spread` is a `map` that may spread its arithmetic
    over threads. Nothing is raised for a system that does not converge: see its `stop_reason`.
    """
    rows = np.unique(np.concatenate([system.rows for system in systems]))
    factor = PivotedCholesky(operator, rows, np.random.default_rng(0), spread)
    size, max_rank = len(operator.diagonal()), min(max_rank, len(rows))
    rank, built = min(rank, max_rank), 0

    def make_preconditioner(system: System) -> Preconditioner:
        nonlocal built
        if built < rank:
            factor.grow(built := rank)
        return factor.preconditioner(system)

    methods = [BlockCG(system, partial(make_preconditioner, system)) for system in systems]
    for passes in range(1, max_iterations + 2):
        if not (active := [method for method in methods if not method.stop_reason]):
            break
        slow = passes % _PASSES_PER_RANK == 0 and rank < max_rank
        rank = min(max_rank, rank * _RANK_GROWTH) if slow else rank
        for method in active if slow or passes > max_iterations else ():
            method.recompute_residual()
        requests = [method.system.scatter(method.request(), size) for method in active]
        products = operator.multiply(np.concatenate(requests))
        for method, product in zip(active, split_like(products, requests), strict=True):
            method.receive(product)
        if on_pass is not None:
            on_pass(methods, lambda: [method.solution for method in methods])
    return [method.result(method.solution, method.fitted) for method in methods]
