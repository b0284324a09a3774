"""Solve several systems on one operator, with all of them sharing each pass over it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.solver.block_cg import BlockCG
from distreg_dask.core.solver.preconditioner import PivotedCholesky, Spread
from distreg_dask.core.solver.problem import Operator, System

# Passes after which the preconditioner is judged too weak, and its rank is multiplied.
_PATIENCE = 60
_GROWTH = 3


@dataclass(frozen=True, eq=False)
class Solution:
    """Where one system ended, converged or not.

    Attributes
    ----------
    coefficients : (k, m) array
    fitted : (k, n) array
        The coefficients times K, at all the operator's rows, those outside the system included.
    residual : the largest relative residual, recomputed from the coefficients
    """

    coefficients: Array
    fitted: Array
    residual: float
    iterations: int


def split_like(stacked: Array, pieces: Sequence[Array]) -> list[Array]:
    """Cut an array into as many rows as each of the pieces has."""
    return np.split(stacked, np.cumsum([len(piece) for piece in pieces])[:-1])


def solve(
    operator: Operator,
    systems: Sequence[System],
    *,
    rank: int,
    max_rank: int,
    max_iterations: int,
    on_pass: Callable[[Sequence[BlockCG], Callable[[], list[Array]]], None] | None = None,
    spread: Spread = map,
) -> list[Solution]:
    """Iterate until each system converges, stalls or runs out of iterations.

    The preconditioner starts at `rank`, is built only if some system needs a step, and grows
    towards `max_rank` while convergence is slow. The caller judges each `Solution.residual`.
    `on_pass` is given the methods, and a function that returns their coefficients so far.
    `spread` is a `map` that may share the preconditioner's arithmetic among threads.
    """
    rows = np.unique(np.concatenate([system.rows for system in systems]))
    factor = PivotedCholesky(operator, rows, np.random.default_rng(0), spread)
    size, max_rank = len(operator.diagonal()), min(max_rank, len(rows))
    rank, built = min(rank, max_rank), 0

    def preconditioner(system: System) -> Callable[[Array], Array]:
        nonlocal built
        if built < rank:
            factor.grow(built := rank)
        return factor.preconditioner(system)

    methods = [BlockCG(system, partial(preconditioner, system)) for system in systems]
    passes = 0
    while active := [method for method in methods if not method.settled]:
        passes += 1
        last = passes > max_iterations
        slow = passes % _PATIENCE == 0 and rank < max_rank
        rank = min(max_rank, rank * _GROWTH) if slow else rank
        for method in active if last or slow else ():
            method.recompute()
        requests = [method.system.spread(method.request(), size) for method in active]
        products = operator.multiply(np.concatenate(requests))
        for method, product in zip(active, split_like(products, requests), strict=True):
            method.receive(product)
        if on_pass is not None:
            on_pass(methods, lambda: [method.solution for method in methods])
        if last:
            break
    return [Solution(m.solution, m.fitted, m.residual, m.iterations) for m in methods]
