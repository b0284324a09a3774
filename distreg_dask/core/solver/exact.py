"""The exact solve: several systems on one operator, all of which share each pass over it."""

from collections.abc import Sequence

import numpy as np

from distreg_dask.core.solver.block_cg import BlockCG, PassCallback
from distreg_dask.core.solver.preconditioners import Preconditioner
from distreg_dask.core.solver.systems import Operator, Solution, System, split_like

_PATIENCE = 60  # After this many passes, the preconditioner is judged too weak.


def solve(
    operator: Operator,
    preconditioner: Preconditioner,
    systems: Sequence[System],
    *,
    max_iterations: int,
    on_pass: PassCallback | None = None,
) -> list[Solution]:
    """Iterate until each system converges, stagnates, breaks down or runs out of iterations.

    The preconditioner can serve a later solve on the same operator. Nothing is raised for a system
    that does not converge: see its `stop_reason`.
    """
    methods = [BlockCG(system) for system in systems]
    for passes in range(1, max_iterations + 2):
        if not (active := [method for method in methods if not method.stop_reason]):
            break
        slow = passes % _PATIENCE == 0 and preconditioner.strengthen()
        for method in active if slow or passes > max_iterations else ():
            method.recompute_residual()
        waiting = {m: m.unpreconditioned for m in active if m.unpreconditioned is not None}
        if waiting:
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
