import numpy as np
import pytest

from distreg_dask.core.solver import StopReason, System, solve
from distreg_dask.core.solver.pivoted_cholesky import DenseFactor
from distreg_dask.core.solver.preconditioners import DirectPreconditioner, LowRankPreconditioner
from distreg_dask.core.solver.vecchia import LargestEntries, Neighbourhoods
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

    def dense(self):
        return self.matrix

    def later_neighbours(self, count):
        later = np.where(np.tri(self.size, dtype=bool), -np.inf, self.matrix)
        order = np.argsort(-later, axis=1, kind="stable")[:, :count]
        return np.where(np.take_along_axis(later, order, 1) > -np.inf, order, -1)

    def entries(self, rows, columns):
        return np.triu(self.matrix)[rows, columns]


POINTS = np.random.default_rng(0).normal(size=(400, 3))
MATRIX = kernel_matrix("gaussian", 1.5, POINTS, POINTS)
Y = np.sin(POINTS[:, 0]) + np.random.default_rng(1).normal(0, 0.1, 400)
ALL = np.arange(400)


def direct(system, matrix=MATRIX):
    block = matrix[np.ix_(system.rows, system.rows)].astype(float)
    shifts = system.shift * np.eye(len(block)) / system.own_weights
    return np.linalg.solve(block + shifts, system.targets.T).T


def run(systems, matrix=MATRIX, rank=80, max_rank=80, max_iterations=500, spare=0):
    """Solve with a low-rank preconditioner, or a direct one if there is no `rank`."""
    operator = Dense(matrix)
    if rank is None:
        preconditioner = DirectPreconditioner(operator)
    else:
        factor = DenseFactor(operator)
        preconditioner = LowRankPreconditioner(operator, factor, rank, max_rank, spare)
    return solve(operator, preconditioner, systems, max_iterations=max_iterations), operator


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


ROUGH = kernel_matrix("matern32", 1.0, POINTS, POINTS)
WEIGHTS = np.random.default_rng(2).uniform(0.2, 5, 400)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("rows", [ALL, ALL[ALL % 4 > 0]])
def test_neighbourhoods_save_half_of_the_iterations_under_a_rough_kernel(dtype, weights, rows):
    system, matrix = System(rows, Y[None, rows], 1e-5, 1e-8, None, weights), ROUGH.astype(dtype)
    plain, helped = (run([system], matrix, 60, 60, spare=spare)[0][0] for spare in (0, 1e9))
    assert helped.iterations < 0.6 * plain.iterations
    np.testing.assert_allclose(helped.coefficients, direct(system, matrix), atol=1e-4)


@pytest.mark.parametrize(("sets", "doubled"), [(2, True), (6, False)])
def test_the_rank_of_many_sets_of_rows_is_not_doubled(sets, doubled):
    operator = Dense(ROUGH)
    factor, rows = DenseFactor(operator), [np.delete(ALL, gap) for gap in range(sets)]
    systems = [System(own, Y[None, own], 1e-6, 1e-2) for own in rows]
    solve(
        operator, LowRankPreconditioner(operator, factor, 32, 400, 1e9), systems, max_iterations=9
    )
    assert factor.rank == (64 if doubled else 32)


def test_neighbourhoods_that_hold_every_later_bag_give_the_exact_inverse():
    rows, features = np.array([0, 2, 3, 7, 8, 12]), 0.01 * POINTS[:13]
    shifts, matrix = np.linspace(0.1, 0.6, 6), ROUGH[:13, :13]
    factor, gram = Neighbourhoods.of(Dense(matrix), features).whiten(rows, shifts)
    inverse = np.linalg.inv((matrix - features @ features.T)[np.ix_(rows, rows)] + np.diag(shifts))
    np.testing.assert_allclose((factor.T @ factor).toarray(), inverse, atol=1e-12)
    np.testing.assert_allclose(gram, features[rows].T @ inverse @ features[rows], atol=1e-14)


def test_the_largest_entries_of_several_tiles_are_those_of_the_whole_rows():
    parts = [LargestEntries.empty(150, 5, float) for _ in range(2)]
    parts[0].add(ROUGH[:150, 300:].copy(), 300, on_diagonal=False)
    parts[0].add(ROUGH[:150, :150].copy(), 0, on_diagonal=True)
    parts[1].add(ROUGH[:150, 150:300].copy(), 150, on_diagonal=False)
    expected = Dense(ROUGH).later_neighbours(5)[:150]
    np.testing.assert_array_equal(LargestEntries.merge(parts), expected)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_a_direct_preconditioner_solves_each_set_of_rows_in_one_iteration(weights):
    systems = [System(rows, Y[None, rows], 1e-6, 1e-8, None, weights) for rows in (ALL, ALL[::3])]
    for system, solution in zip(systems, run(systems, rank=None)[0], strict=True):
        assert solution.iterations == 1
        np.testing.assert_allclose(solution.coefficients, direct(system), atol=1e-6)


def test_a_direct_preconditioner_serves_several_ridges_and_a_singular_matrix():
    twice = np.tile(MATRIX[:200, :200], (2, 2)).astype(np.float32)
    systems = [System(ALL, Y[None], ridge, 1e-8) for ridge in (1e-3, 1e-4, 1e-5)]
    for system, solution in zip(systems, run(systems, twice, rank=None)[0], strict=True):
        np.testing.assert_allclose(solution.coefficients, direct(system, twice), atol=1e-5)
    (hopeless,), _ = run([System(ALL, Y[None], 1e-30, 1e-8)], twice, None, max_iterations=20)
    assert hopeless.stop_reason is not StopReason.CONVERGED
