import pickle
from dataclasses import replace

import numpy as np
import ot
import pytest

from distreg_dask.core.embeddings import Sinkhorn
from distreg_dask.core.sinkhorn import potentials
from distreg_dask.core.sinkhorn.failures import UnconvergedBags
from distreg_dask.errors import ConvergenceError
from tests.core.embeddings.oracles import (
    decimal_potential,
    embed,
    fit,
    make_bags,
    newton_potential,
    pairwise,
    sample_of,
)


def assert_matches_oracle(embedding, arrays, weights, tolerance=1e-5):
    bags = make_bags(arrays, weights)
    state = fit(embedding, bags)
    reference, reference_weights = state["reference"], state["reference_weights"]
    for row, points, bag_weights in zip(
        embedding.transform(bags, state), arrays, weights, strict=True
    ):
        expected = newton_potential(
            points, bag_weights, reference, reference_weights, state["epsilon"]
        )
        assert np.linalg.norm(row - np.sqrt(reference_weights) * expected) < tolerance


@pytest.mark.parametrize("dim", [1, 2, 16])
@pytest.mark.parametrize("fraction", [100, 0.05, 0.01, 0.002])
@pytest.mark.parametrize("reference", ["fitted", "uniform"])
def test_potentials_match_a_dense_newton_solve(dim, fraction, reference):
    rng = np.random.default_rng(dim)
    arrays = [rng.normal(0.2, size=(size, dim)) for size in (3, 29, 301)]
    weights = [rng.uniform(0.5, 2, len(array)) for array in arrays]
    assert_matches_oracle(Sinkhorn(fraction * dim, 41, reference), arrays, weights)


@pytest.mark.parametrize(("dim", "fraction"), [(1, 0.1), (2, 0.1), (8, 0.1), (2, 1e4)])
def test_a_small_reference_at_a_mild_epsilon_needs_no_safeguards(dim, fraction, monkeypatch):
    monkeypatch.delattr(potentials, "_solve_bags")
    rng = np.random.default_rng(dim)
    arrays = [rng.normal(0.2, size=(size, dim)) for size in (1, 2, 31, 32, 301)]
    arrays.append(np.ones((4, dim)))
    weights = [rng.uniform(0.01, 2, len(array)) for array in arrays]
    assert_matches_oracle(Sinkhorn(fraction * dim, 32), arrays, weights, tolerance=1e-7)


def test_easy_and_hard_bags_share_a_batch():
    rng = np.random.default_rng(0)
    arrays = [rng.normal(0, spread, (47, 2)) for spread in (1, 100, 1)]
    embedding = Sinkhorn(0.2, reference=rng.normal(size=(20, 2)))
    assert_matches_oracle(embedding, arrays, [rng.uniform(0.5, 2, 47) for _ in arrays])


def test_outliers_and_distant_modes():
    rng = np.random.default_rng(0)
    modes = rng.normal(0, 0.2, (211, 2)) + rng.uniform(-9, 9, (4, 2))[rng.integers(4, size=211)]
    arrays = [rng.standard_t(2, size=(307, 2)), modes]
    assert_matches_oracle(Sinkhorn(0.2, 37), arrays, [np.ones(307), np.ones(211)])


def test_a_bag_too_long_for_its_plan_to_be_stored():
    rng = np.random.default_rng(1)
    points, reference = rng.normal(size=(500, 2)), rng.normal(size=(50, 2))
    long = np.repeat(points[np.argsort(points[:, 0])], 90, axis=0)
    values = embed(Sinkhorn(0.1, reference=reference), make_bags([points, long]))
    assert np.linalg.norm(values[0] - values[1]) < 1e-5


def test_potentials_match_pots_log_domain_solver():
    rng = np.random.default_rng(2)
    points, reference = rng.normal(size=(53, 3)), rng.normal(size=(20, 3))
    a, b = rng.dirichlet(np.ones(53)), rng.dirichlet(np.ones(20))
    cost = pairwise(points, reference) / 2
    _, log = ot.bregman.sinkhorn_log(a, b, cost, 0.2, 10**5, 1e-12, log=True)
    potential = 0.2 * (log["log_v"] - np.log(b))
    values = embed(
        Sinkhorn(0.2, reference=reference, reference_weights=b), make_bags([points], [a])
    )
    np.testing.assert_allclose(values[0], np.sqrt(b) * (potential - b @ potential), atol=1e-6)


@pytest.mark.parametrize("epsilon", [100, 1, 1e-3, 1e-9])
def test_one_point(epsilon):
    embedding = Sinkhorn(epsilon, reference=[[0], [3]], reference_weights=[0.25, 0.75])
    values = embed(embedding, make_bags([[1]]))
    np.testing.assert_allclose(values[0] / np.sqrt([0.25, 0.75]), [-1.125, 0.375])


@pytest.mark.parametrize("epsilon", [1, 0.5, 0.2, 0.1, 0.05, 0.02, 0.005])
def test_a_plan_that_splits_in_two(epsilon):
    values = embed(Sinkhorn(epsilon, reference=[[-1], [1]]), make_bags([[-1, 2]]))
    np.testing.assert_allclose(values[0] * np.sqrt(2), [0.5, -0.5], atol=1e-6)


@pytest.mark.parametrize(("size", "n_reference"), [(8, 8), (12, 6), (4, 10), (18, 12)])
@pytest.mark.parametrize("dim", [1, 2, 6])
def test_plans_that_split_beyond_float64_match_exact_arithmetic(size, n_reference, dim):
    rng = np.random.default_rng(size + dim)
    points, reference = rng.normal(size=(size, dim)), rng.normal(size=(n_reference, dim))
    values = embed(Sinkhorn(0.002 * dim, reference=reference), make_bags([points]))
    potential = values[0] * np.sqrt(n_reference)
    expected = decimal_potential(points, reference, 0.002 * dim, potential)
    np.testing.assert_allclose(potential, expected, atol=1e-6)


def test_a_bag_far_from_the_reference():
    rng = np.random.default_rng(3)
    points, reference = rng.random((47, 2)) + 100, rng.random((20, 2))
    assert_matches_oracle(Sinkhorn(1e-3, reference=reference), [points], [np.ones(47)])


@pytest.mark.parametrize("limit", [1, 3])
def test_too_few_iterations_name_every_unconverged_bag(limit):
    rng = np.random.default_rng(4)
    bags = make_bags([rng.normal(size=(size, 2)) for size in (80, 1, 90)])
    with pytest.raises(ConvergenceError, match=r"2 bags: 'bag0', 'bag2'.*max_iterations") as caught:
        embed(Sinkhorn(0.01, 30, max_iterations=limit), bags)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.ids, str(copy)) == (("bag0", "bag2"), str(caught.value))


def test_a_potential_lost_to_underflow_is_reported_although_pot_converges():
    with pytest.raises(UnconvergedBags, match="Raise epsilon"):
        embed(Sinkhorn(1e-4, reference=[[-1], [1]]), make_bags([[-1, 2]]))


def test_pot_rescues_bags_that_the_solver_gives_up(monkeypatch):
    monkeypatch.setattr(potentials, "solve_small_bags", lambda *_: np.zeros(2, bool))
    monkeypatch.setattr(potentials, "_solve_bags", lambda *_: None)
    rng = np.random.default_rng(5)
    arrays = [rng.normal(size=(size, 2)) for size in (5, 40)]
    assert_matches_oracle(Sinkhorn(0.3, 11), arrays, [rng.random(5), rng.random(40)])


def test_a_reference_is_in_the_units_of_the_input():
    sample = replace(
        sample_of(make_bags([np.eye(2)])), shift=np.array([1, 2]), scale=np.array([2, 4])
    )
    state = Sinkhorn(reference=[[3, 2], [1, 10]]).fit(sample, np.random.default_rng(0))
    assert state["reference"].tolist() == [[1, 0], [0, 2]]


def test_reference_points_of_no_weight_give_zeros():
    bags = make_bags([[0.0, 1.0, 4.0]])
    full = embed(Sinkhorn(1, reference=[0, 9, 3], reference_weights=[1, 0, 2]), bags)
    short = embed(Sinkhorn(1, reference=[0, 3], reference_weights=[1, 2]), bags)
    np.testing.assert_array_equal(full, np.insert(short, 1, 0, axis=1))


def test_a_fitted_reference_keeps_the_samples_mean():
    bags = make_bags([np.random.default_rng(6).exponential(size=(1000, 3))])
    state = fit(Sinkhorn(n_reference=20), bags)
    assert state["reference"].shape == (20, 3)
    np.testing.assert_allclose(state["reference_weights"] @ state["reference"], bags.points.mean(0))
