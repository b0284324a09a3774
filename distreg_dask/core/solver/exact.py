"""The exact solve: several systems on one operator, all of which share each pass over it."""

from collections.abc import Sequence

import numpy as np

from distreg_dask.core.solver.block_cg import BlockCG, PassCallback
from distreg_dask.core.solver.preconditioner import PivotedCholesky
from distreg_dask.core.solver.systems import Operator, Solution, System, distinct_masks, split_like

# After this many passes the preconditioner is judged too weak, and its rank is multiplied.
_PASSES_PER_RANK = 60
_RANK_GROWTH = 3


def solve(
    operator: Operator,
    preconditioner: PivotedCholesky,
    systems: Sequence[System],
    *,
    rank: int,
    max_rank: int,
    max_iterations: int,
    on_pass: PassCallback | None = None,
) -> list[Solution]:
    """Iterate until each system converges, stagnates, breaks down or runs out of iterations.

    The preconditioner is grown to `rank` only if some system needs a step, and then towards
    `max_rank` while convergence is slow. It can serve a later solve on the same operator. Nothing
    is raised for a system that does not converge: see its `stop_reason`.
    """
    rows = np.flatnonzero(distinct_masks(systems, operator.size)[0].any(axis=0))
    max_rank = min(max_rank, len(rows))
    rank = min(max(rank, preconditioner.rank), max_rank)
    methods = [BlockCG(system) for system in systems]
    for passes in range(1, max_iterations + 2):
        if not (active := [method for method in methods if not method.stop_reason]):
            break
        slow = passes % _PASSES_PER_RANK == 0 and rank < max_rank
        rank = min(max_rank, rank * _RANK_GROWTH) if slow else rank
        for method in active if slow or passes > max_iterations else ():
            method.recompute_residual()
        waiting = {m: m.unpreconditioned for m in active if m.unpreconditioned is not None}
        if waiting:
            preconditioner.grow(rank, rows)
            results = preconditioner.apply(
                [method.system for method in waiting], [*waiting.values()]
            )
            for method, result in zip(waiting, results, strict=True):
                method.receive_preconditioned(result)
        requests = [method.system.scatter(method.request(), operator.size) for method in active]
        products = operator.multiply(np.concatenate(requests))
        for method, product in zip(active, split_like(products, requests), strict=True):
            method.receive(product)
        if on_pass is not None:
            on_pass(methods, lambda: [method.solution for method in methods])
    return [method.result(method.solution, method.fitted) for method in methods]
