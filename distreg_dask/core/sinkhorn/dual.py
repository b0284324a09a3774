"""The default solver, which maximises the semi-dual by ε-scaling, Sinkhorn steps and Newton steps.

A potential has *converged* only when a Newton step from it, in float64, is small. A small error in
the marginal is not enough: at small ε it can hide large errors in the potential.
"""

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled
from distreg_dask.core.sinkhorn import float32, float64
from distreg_dask.core.sinkhorn.float32 import Float32Problem
from distreg_dask.core.sinkhorn.float64 import TransportProblem
from distreg_dask.core.sinkhorn.newton import newton_step

# Each tolerance bounds the size of the last Newton step, in units of ε. The error that remains
# after that step is far smaller.
_TOLERANCE = 1e-3
_FLOAT32_TOLERANCE = 0.1
_STAGE_TOLERANCE = 3.0  # This is for every stage of ε-scaling but the last.

_EPSILON_RATIO = 3.0  # ε falls by this factor from stage to stage.
_MAX_LOG_SCALING = 12.0  # The potential is absorbed again once it has moved by this multiple of ε.

# Sinkhorn steps are cheap, but slow to move mass between distant atoms. They are taken while the
# largest |log(b / marginal)| is above this threshold, and only so many in a row.
_SINKHORN_THRESHOLD = 0.1
_MAX_SINKHORN_STEPS = 10

# These two bound the ratio of the costs' scale to ε.
_EASY_RATIO = 500.0  # Below this, Sinkhorn steps alone may finish a stage that is not the last.
_MAX_FLOAT32_RATIO = 1e5  # Above this, float32 is too coarse to find a start.

_MAX_FLOAT32_ITERATIONS = 200
# If a float32 start needs more float64 iterations than this, starting again is more reliable.
_MAX_REFINEMENT_ITERATIONS = 40


@compiled
def solve_dual(
    problem: TransportProblem, epsilon: float, max_iterations: int, potential: Array
) -> bool:
    """Fill `potential` with the optimal potential on the atoms, and return whether it converged.

    A start is found by ε-scaling in float32, and refined in float64. If that does not converge,
    ε-scaling is run again in float64. All of this shares `max_iterations`.
    """
    scale = float64.measure_cost_scale(problem)
    if scale == 0:  # One side is a single point, so there is only one plan.
        potential[:] = 0.0
        return True
    tolerance = _choose_tolerance(scale, epsilon)
    problem32 = float32.subsample_problem(problem)
    if scale < _MAX_FLOAT32_RATIO * epsilon:
        budget = min(max_iterations, _MAX_FLOAT32_ITERATIONS)
        iterations, _ = epsilon_scaling(
            problem, problem32, True, scale, epsilon, _FLOAT32_TOLERANCE, budget, potential
        )
        budget = min(max_iterations - iterations, _MAX_REFINEMENT_ITERATIONS)
        refinements, converged = _maximise_dual(
            problem, problem32, False, epsilon, 0.0, tolerance, budget, potential
        )
        if converged:
            return True
        max_iterations -= iterations + refinements
    return epsilon_scaling(
        problem, problem32, False, scale, epsilon, tolerance, max_iterations, potential
    )[1]


@compiled
def refine_potential(
    problem: TransportProblem, epsilon: float, max_iterations: int, potential: Array
) -> bool:
    """Improve a given `potential` in place, in float64, and return whether it converged."""
    scale = float64.measure_cost_scale(problem)
    if scale == 0:  # One side is a single point, so there is only one plan.
        potential[:] = 0.0
        return True
    tolerance = _choose_tolerance(scale, epsilon)
    problem32 = float32.subsample_problem(problem)
    return _maximise_dual(
        problem, problem32, False, epsilon, 0.0, tolerance, max_iterations, potential
    )[1]


def check_potential(problem: TransportProblem, epsilon: float, potential: Array) -> bool:
    """Return whether a potential from another solver passes this solver's test of convergence.

    The test is a single iteration, which must be a Newton step below the tolerance. As at the end
    of `solve_dual`, the step is applied to `potential`.
    """
    return refine_potential(problem, epsilon, 1, potential)


@compiled
def epsilon_scaling(
    problem: TransportProblem,
    problem32: Float32Problem,
    use_float32: bool,
    scale: float,
    epsilon: float,
    tolerance: float,
    max_iterations: int,
    potential: Array,
) -> tuple[int, bool]:
    """Solve at a large ε, where the problem is easy, and lower ε in stages with warm starts.

    `scale` is that of the costs, and sets the first ε. Returns the number of iterations, and
    whether the last stage converged.
    """
    stages, iterations, converged = 0, 0, False
    while epsilon * _EPSILON_RATIO ** (stages + 2) < scale:
        stages += 1
    potential[:] = 0.0
    previous = np.empty(len(potential))
    for stage in range(stages, -1, -1):
        stage_epsilon = epsilon * _EPSILON_RATIO**stage
        easy = stage > 0 and scale < _EASY_RATIO * stage_epsilon
        marginal_tolerance = _SINKHORN_THRESHOLD if easy else 0.0
        step_tolerance = _STAGE_TOLERANCE if stage else tolerance
        stage_iterations, converged = _maximise_dual(
            problem,
            problem32,
            use_float32,
            stage_epsilon,
            marginal_tolerance,
            step_tolerance,
            max_iterations - iterations,
            potential,
        )
        iterations += stage_iterations
        # The potential is nearly linear in ε, so the next stage starts from an extrapolation.
        for j in range(len(potential)):
            trend = potential[j] - previous[j] if 0 < stage < stages else 0.0
            previous[j] = potential[j]
            potential[j] += trend / _EPSILON_RATIO
    return iterations, converged


@compiled
def _maximise_dual(
    problem: TransportProblem,
    problem32: Float32Problem,
    use_float32: bool,
    epsilon: float,
    marginal_tolerance: float,
    step_tolerance: float,
    max_iterations: int,
    potential: Array,
) -> tuple[int, bool]:
    """Maximise the semi-dual at one ε from `potential`, on `problem32` if `use_float32`.

    Stops after a Sinkhorn step below `marginal_tolerance`, or a Newton step below
    `step_tolerance`. Returns the number of iterations, and whether it stopped after a well-posed
    Newton step.
    """
    n_atoms, atom_weights = len(potential), problem.atom_weights
    edge_weights, cell_plan = np.empty((n_atoms, n_atoms)), np.empty((n_atoms, n_atoms))
    offsets, scalings, cell_masses = np.empty(n_atoms), np.empty(n_atoms), np.empty(n_atoms)
    step, log_scalings = np.zeros(n_atoms), np.full(n_atoms, np.inf)
    best, sinkhorn_steps, rounding = -np.inf, 0, 1e-6 if use_float32 else 1e-11
    for iteration in range(1, max_iterations + 1):
        if _max_abs(log_scalings) > _MAX_LOG_SCALING:
            for j in range(n_atoms):
                offsets[j], log_scalings[j] = potential[j] + epsilon * np.log(atom_weights[j]), 0.0
            if use_float32:
                float32.absorb_potential(problem32, epsilon, offsets)
            else:
                float64.absorb_potential(problem, epsilon, offsets)
        for j in range(n_atoms):
            scalings[j] = np.exp(log_scalings[j])
        if use_float32:
            # Float32 does not track cells: all that an atom receives counts as its own cell's.
            objective, magnitude = float32.evaluate_plan(problem32, epsilon, scalings, cell_masses)
            marginal = cell_masses
        else:
            objective, magnitude = float64.evaluate_plan(
                problem, epsilon, offsets, scalings, cell_masses, cell_plan
            )
            marginal = _column_sums(cell_plan)
        for j in range(n_atoms):
            objective += atom_weights[j] * potential[j]
            magnitude += atom_weights[j] * (abs(potential[j]) + epsilon)
        if not np.isfinite(objective):
            return iteration, False

        if objective < best - rounding * magnitude:  # The last step overshot, so undo half of it.
            for j in range(n_atoms):
                step[j] /= 2
            _take_step(potential, log_scalings, step, epsilon, -1.0)
            continue
        best = objective

        # Sinkhorn's step would be exact for each atom if the other atoms' potentials stayed fixed.
        for j in range(n_atoms):
            step[j] = np.log(atom_weights[j] / max(marginal[j], 1e-300))
        error = _max_abs(step)
        if error < marginal_tolerance or (
            error > _SINKHORN_THRESHOLD and sinkhorn_steps < _MAX_SINKHORN_STEPS
        ):
            sinkhorn_steps += 1
            _take_step(potential, log_scalings, step, epsilon, 1.0)
            if error < marginal_tolerance:
                return iteration, False
            continue
        sinkhorn_steps = 0
        if use_float32:
            float32.compute_hessian_edges(problem32, scalings, edge_weights)
            cell_plan.fill(0.0)
        else:
            float64.compute_hessian_edges(problem, epsilon, offsets, scalings, edge_weights)
        well_posed, step_size = newton_step(
            atom_weights, cell_masses, cell_plan, edge_weights, step
        )
        _take_step(potential, log_scalings, step, epsilon, 1.0)
        if step_size < step_tolerance:
            return iteration, well_posed
    return max_iterations, False


@compiled
def _choose_tolerance(scale: float, epsilon: float) -> float:
    """Return the largest final Newton step, in units of ε, for costs of the given `scale`."""
    # A very large ε dwarfs the potential, so the error is then measured against the costs.
    return _TOLERANCE * max(min(1.0, scale / epsilon), 1e-8)


@compiled
def _column_sums(matrix: Array) -> Array:
    sums = np.zeros(matrix.shape[1])
    for k in range(len(matrix)):
        for j in range(len(sums)):
            sums[j] += matrix[k, j]
    return sums


@compiled
def _take_step(
    potential: Array, log_scalings: Array, step: Array, epsilon: float, length: float
) -> None:
    """Move the potential and its scalings by `length` times a `step` that is in units of ε."""
    for j in range(len(step)):
        potential[j] += epsilon * length * step[j]
        log_scalings[j] += length * step[j]


@compiled
def _max_abs(values: Array) -> float:
    largest = 0.0
    for value in values:
        largest = max(largest, abs(value))
    return largest
