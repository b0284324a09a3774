"""Entropic transport by ε-scaling, Sinkhorn's sweeps and Newton's method."""

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled
from distreg_dask.core.sinkhorn import float32, float64
from distreg_dask.core.sinkhorn.float32 import Float32Problem
from distreg_dask.core.sinkhorn.float64 import TransportProblem
from distreg_dask.core.sinkhorn.newton import newton_step

_COOLING = 3.0  # ε falls by this factor from stage to stage.
_TOLERANCE = 1e-3  # The last Newton step, in units of ε. What remains after it is far smaller.
_STAGE_TOLERANCE = 3.0
_DRIFT = 12.0  # How far, in units of ε, the potential may move before it is anchored again.
_SWEEPS = 10  # The most in a row. A sweep is cheap, but slow to move mass across the graph.
_SWEEP_ABOVE = 0.1  # The logarithm of the worst site's error in mass.
_EASY = 500.0  # Sweeps alone serve a stage whose products are at most this many times its ε.
_SKETCHABLE = 1e5  # Float32 cannot follow products more than this many times ε.
_SKETCH_TOLERANCE = 0.1
_SKETCH_LIMIT = 200
_POLISH_LIMIT = 40  # If a start needs more iterations than this, ε-scaling is the surer way.


@compiled
def solve_dual(
    problem: TransportProblem, epsilon: float, limit: int, potential: Array, cold: bool
) -> bool:
    """Solve for `potential` in place, in at most `limit` iterations. Returns if it is certain.

    A `cold` solve finds a start in float32, and if that does not serve, starts again in float64.
    Otherwise the given potential is the start. Either way, only a small float64 Newton step makes
    the answer certain.
    """
    scale = float64.largest_product(problem)
    if scale == 0:  # One side is a single point, which leaves one plan.
        potential[:] = 0.0
        return True
    # A very large ε dwarfs the potential, so it is no unit for the error.
    tolerance = _TOLERANCE * max(min(1.0, scale / epsilon), 1e-8)
    rough = float32.sketch_of(problem)
    # Each is typed as a variable: a constant argument would compile its own copy of the solver.
    single, double, never = np.bool_(True), np.bool_(False), np.float64(0.0)
    if not cold:
        return _ascend(problem, rough, double, epsilon, never, tolerance, limit, potential)[1]
    if scale < _SKETCHABLE * epsilon:
        budget = min(limit, _SKETCH_LIMIT)
        spent, _ = epsilon_scaling(
            problem, rough, single, scale, epsilon, _SKETCH_TOLERANCE, budget, potential
        )
        budget = min(limit - spent, _POLISH_LIMIT)
        more, certain = _ascend(
            problem, rough, double, epsilon, never, tolerance, budget, potential
        )
        if certain:
            return True
        limit -= spent + more
    return epsilon_scaling(problem, rough, double, scale, epsilon, tolerance, limit, potential)[1]


@compiled
def epsilon_scaling(
    problem: TransportProblem,
    rough: Float32Problem,
    single: np.bool_,
    scale: float,
    epsilon: float,
    tolerance: float,
    limit: int,
    potential: Array,
) -> tuple[int, bool]:
    """Begin at a large ε, where the problem is easy, and follow its solution down."""
    stages, spent, settled = 0, 0, False
    while epsilon * _COOLING ** (stages + 2) < scale:
        stages += 1
    potential[:] = 0.0
    previous = np.empty(len(potential))
    for stage in range(stages, -1, -1):
        current = epsilon * _COOLING**stage
        balance = _SWEEP_ABOVE if stage and scale < _EASY * current else 0.0
        goal = _STAGE_TOLERANCE if stage else tolerance
        more, settled = _ascend(
            problem, rough, single, current, balance, goal, limit - spent, potential
        )
        spent += more
        # The potential is nearly linear in ε.
        for j in range(len(potential)):
            trend = potential[j] - previous[j] if 0 < stage < stages else 0.0
            previous[j] = potential[j]
            potential[j] += trend / _COOLING
    return spent, settled


@compiled
def _ascend(
    problem: TransportProblem,
    rough: Float32Problem,
    single: np.bool_,
    epsilon: float,
    balance: float,
    tolerance: float,
    limit: int,
    potential: Array,
) -> tuple[int, bool]:
    """Climb the dual at one ε, on the `rough` sketch if `single`.

    Stops at a sweep below `balance` or a Newton step below `tolerance`. Returns the iterations
    spent, and whether it was such a Newton step.
    """
    count, shares = len(potential), problem.shares
    couplings, flows = np.empty((count, count)), np.empty((count, count))
    offsets, scalings, held = np.empty(count), np.empty(count), np.empty(count)
    step, drift = np.zeros(count), np.full(count, np.inf)
    best, sweeps, rounding = -np.inf, 0, 1e-6 if single else 1e-11
    for spent in range(1, limit + 1):
        if _largest(drift) > _DRIFT:
            for j in range(count):
                offsets[j], drift[j] = potential[j] + epsilon * np.log(shares[j]), 0.0
            if single:
                float32.anchor_at(rough, epsilon, offsets)
            else:
                float64.anchor_at(problem, epsilon, offsets)
        for j in range(count):
            scalings[j] = np.exp(drift[j])
        if single:
            value, size = float32.survey(rough, epsilon, scalings, held)
            received = held
        else:
            value, size = float64.survey(problem, epsilon, offsets, scalings, held, flows)
            received = _column_sums(flows)
        for j in range(count):
            value += shares[j] * potential[j]
            size += shares[j] * (abs(potential[j]) + epsilon)
        if not np.isfinite(value):
            return spent, False

        if value < best - rounding * size:  # The last step overshot: take half of it back.
            for j in range(count):
                step[j] /= 2
            _advance(potential, drift, step, epsilon, -1.0)
            continue
        best = value

        for j in range(count):  # Sinkhorn's step: exact for each site if the others stood still.
            step[j] = np.log(shares[j] / max(received[j], 1e-300))
        error = _largest(step)
        if error < balance or (error > _SWEEP_ABOVE and sweeps < _SWEEPS):
            sweeps += 1
            _advance(potential, drift, step, epsilon, 1.0)
            if error < balance:
                return spent, False
            continue
        sweeps = 0
        if single:
            float32.couple(rough, scalings, couplings)
            flows.fill(0.0)  # A sketch counts all that a site receives as held there.
        else:
            float64.couple(problem, epsilon, offsets, scalings, couplings)
        determined, extent = newton_step(shares, held, flows, couplings, step)
        _advance(potential, drift, step, epsilon, 1.0)
        if extent < tolerance:
            return spent, determined
    return limit, False


@compiled
def _column_sums(matrix: Array) -> Array:
    sums = np.zeros(matrix.shape[1])
    for k in range(len(matrix)):
        for j in range(len(sums)):
            sums[j] += matrix[k, j]
    return sums


@compiled
def _advance(potential: Array, drift: Array, step: Array, epsilon: float, length: float) -> None:
    for j in range(len(step)):
        potential[j] += epsilon * length * step[j]
        drift[j] += length * step[j]


@compiled
def _largest(values: Array) -> float:
    largest = 0.0
    for value in values:
        largest = max(largest, abs(value))
    return largest
