import numpy as np
import pytest

from distreg_dask.core.solver import StopReason, System, solve
from distreg_dask.core.solver.preconditioner import DenseFactor, PivotedCholesky
from tests.examples import kernel_matrix


class Dense:
    def __init__(self, matrix):
        self.matrix, self.dtype, self.passes = matrix, matrix.dtype.name, 0
        self.size = len(matrix)

    def multiply(self, vectors):
        self.passes += 1
        return vectors @ self.matrix.astype(float)

    def diagonal(self):
        return self.matrix.diagonal().astype(float)

    def columns(self, indices):
        return self.matrix[indices]


POINTS = np.random.default_rng(0).normal(size=(400, 3))
MATRIX = kernel_matrix("gaussian", 1.5, POINTS, POINTS)
Y = np.sin(POINTS[:, 0]) + np.random.default_rng(1).normal(0, 0.1, 400)
ALL = np.arange(400)


def direct(system, matrix=MATRIX):
    block = matrix[np.ix_(system.rows, system.rows)].astype(float)
    return np.linalg.solve(block + system.shift * np.eye(len(block)), system.targets.T).T


def run(systems, matrix=MATRIX, rank=80, max_rank=80, max_iterations=500):
    operator = Dense(matrix)
    preconditioner = PivotedCholesky(operator, DenseFactor(operator), np.random.default_rng(0))
    return solve(
        operator,
        preconditioner,
        systems,
        rank=rank,
        max_rank=max_rank,
        max_iterations=max_iterations,
    ), operator


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_repeated_zero_and_dependent_columns_each_match_a_direct_solve(dtype):
    system = System(ALL, np.array([Y, Y, 0 * Y, 2 * Y, POINTS[:, 1]]), 1e-5, 1e-10)
    (solution,), _ = run([system], MATRIX.astype(dtype))
    np.testing.assert_allclose(
        solution.coefficients, direct(system, MATRIX.astype(dtype)), atol=1e-6
    )
    assert not solution.coefficients[2].any()


def test_systems_with_their_own_rows_and_ridges_share_passes():
    systems = [
        System(ALL[k::2], Y[None, k::2], ridge, 1e-9) for k, ridge in enumerate([1e-3, 1e-5])
    ]
    solutions, operator = run(systems)
    assert operator.passes == max(solution.iterations for solution in solutions) + 1
    for system, solution in zip(systems, solutions, strict=True):
        np.testing.assert_allclose(solution.coefficients, direct(system), atol=1e-5)
        np.testing.assert_allclose(solution.fitted, direct(system) @ MATRIX[system.rows], atol=1e-6)


def test_more_columns_than_rows():
    system = System(ALL[:3], np.random.default_rng(0).normal(size=(7, 3)), 1e-3, 1e-10)
    np.testing.assert_allclose(run([system])[0][0].coefficients, direct(system), atol=1e-8)


def test_the_preconditioner_saves_most_iterations():
    system = System(ALL, Y[None], 1e-6, 1e-6)
    plain, preconditioned = (run([system], rank=r, max_rank=r)[0][0] for r in (0, 200))
    assert preconditioned.iterations < plain.iterations / 10


def test_a_weak_preconditioner_grows():
    system = System(ALL, Y[None], 1e-9, 1e-6)
    fixed, growing = (
        run([system], rank=40, max_rank=r, max_iterations=200)[0][0] for r in (40, 400)
    )
    assert growing.residual <= 1e-6 < fixed.residual


def test_the_residual_of_an_unfinished_solve_is_the_true_one():
    system = System(ALL, Y[None], 1e-6, 1e-10)
    (solution,), _ = run([system], rank=5, max_rank=5, max_iterations=3)
    gap = Y - solution.coefficients[0] @ (MATRIX + system.shift * np.eye(400))
    assert solution.iterations == 3
    assert solution.residual == pytest.approx(np.linalg.norm(gap) / np.linalg.norm(Y))


@pytest.mark.parametrize(
    ("matrix", "tolerance", "max_iterations", "reason"),
    [
        (MATRIX, 1e-8, 500, StopReason.CONVERGED),
        (MATRIX, 1e-8, 2, StopReason.MAX_ITERATIONS),
        (MATRIX, 1e-17, 500, StopReason.STAGNATED),
        (np.where(MATRIX < 1e-3, np.nan, MATRIX), 1e-8, 500, StopReason.BREAKDOWN),
    ],
)
def test_the_solver_says_why_it_stopped(matrix, tolerance, max_iterations, reason):
    system = System(ALL, Y[None], 1e-3, tolerance)
    (solution,), _ = run([system], matrix, rank=0, max_rank=0, max_iterations=max_iterations)
    assert solution.stop_reason is reason
    assert (solution.residual <= tolerance) == (reason is StopReason.CONVERGED)


def test_a_good_start_needs_one_pass_and_a_useless_one_is_dropped():
    cold = System(ALL, Y[None], 1e-4, 1e-8)
    (first,), _ = run([cold])
    (warm,), operator = run([System(ALL, Y[None], 1e-4, 1e-8, first.coefficients)])
    assert (warm.iterations, operator.passes) == (0, 1)
    (astray,), _ = run([System(ALL, Y[None], 1e-4, 1e-8, np.full((1, 400), 1e9))])
    assert astray.iterations == first.iterations
