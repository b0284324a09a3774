"""`Sinkhorn(solver="pot")`: POT finds the potentials, and they are checked like our own."""

import pickle
import tracemalloc

import numpy as np
import ot
import pandas as pd
import pytest

from distreg_dask import DistributionRegressor, InputError, Sinkhorn, Study
from distreg_dask.core.sinkhorn.failures import UnconvergedBags
from tests.commands import distreg, refusal
from tests.core.embeddings.oracles import embed, fit, make_bags, newton_potential, pairwise
from tests.examples import gaussian_bags, long_table

BAGS, Y = gaussian_bags(20)


@pytest.fixture
def pot_calls(monkeypatch):
    """The shape of each cost matrix that POT's solver is given."""
    shapes, solve = [], ot.bregman.sinkhorn_log

    def record(a, b, costs, *arguments, **options):
        shapes.append(costs.shape)
        return solve(a, b, costs, *arguments, **options)

    monkeypatch.setattr(ot.bregman, "sinkhorn_log", record)
    return shapes


@pytest.mark.parametrize("dim", [1, 2, 16])
@pytest.mark.parametrize("fraction", [100, 0.05])
@pytest.mark.parametrize("reference", ["fitted", "uniform"])
def test_potentials_match_a_dense_oracle_and_the_default_solver(dim, fraction, reference):
    rng = np.random.default_rng(dim)
    arrays = [rng.normal(0.2, size=(size, dim)) for size in (1, 3, 29, 301)]
    weights = [rng.uniform(0.5, 2, len(array)) for array in arrays]
    bags, embedding = make_bags(arrays, weights), Sinkhorn(fraction * dim, 41, reference)
    state = fit(embedding, bags)
    values = Sinkhorn(solver="pot").transform(bags, state)
    np.testing.assert_allclose(values, embedding.transform(bags, state), atol=1e-5)
    points, b = state["reference"], state["reference_weights"]
    for row, x, a in zip(values, arrays, weights, strict=True):
        expected = newton_potential(x, a, points, b, state["epsilon"])
        assert np.linalg.norm(row - np.sqrt(b) * expected) < 1e-5


def test_pot_solves_every_bag_and_by_default_none(pot_calls):
    embed(Sinkhorn(n_reference=12), BAGS)
    assert pot_calls == []
    embed(Sinkhorn(n_reference=12, solver="pot"), BAGS)
    assert [rows * columns for rows, columns in pot_calls] == (12 * BAGS.sizes).tolist()


def test_the_default_solver_does_not_finish_what_pot_leaves():
    bags = make_bags([np.random.default_rng(0).normal(size=(size, 2)) for size in (80, 1, 20)])
    embed(Sinkhorn(0.02, 30, max_iterations=60), bags)
    message = r"2 bags: 'bag0', 'bag2'.*max_iterations \(now 60\).*solver='newton'"
    with pytest.raises(UnconvergedBags, match=message) as caught:
        embed(Sinkhorn(0.02, 30, max_iterations=60, solver="pot"), bags)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.ids, str(copy)) == (("bag0", "bag2"), str(caught.value))


def test_a_wrong_potential_is_refused_although_pot_converges():
    weights, costs = np.array([0.25, 0.75]), np.array([[0, 2], [4.5, 0.5]])
    _, log = ot.bregman.sinkhorn_log(weights, weights, costs, 0.02, log=True)
    assert log["err"][-1] < 1e-9
    bags, embedding = make_bags([[-1, 2]], [weights]), Sinkhorn(0.02, 2, [-1, 1], weights)
    embed(embedding, bags)
    with pytest.raises(UnconvergedBags):
        embed(embedding.set_params(solver="pot"), bags)


def test_a_huge_epsilon_gives_the_mean_cost():
    bags, _ = gaussian_bags(3, weighted=True)
    reference = np.random.default_rng(2).normal(size=(9, 2))
    values = embed(Sinkhorn(1e8, reference=reference, solver="pot"), bags)
    costs = bags.shares()[:, None] * pairwise(bags.points, reference) / 2
    means = np.add.reduceat(costs, bags.offsets[:-1])
    np.testing.assert_allclose(3 * values, means - means.mean(axis=1, keepdims=True), atol=1e-5)


def test_reference_points_of_no_weight_give_zeros():
    bags, weights = make_bags([[0.0, 1.0, 4.0]]), [1, 0, 2]
    expected = embed(Sinkhorn(1, reference=[0, 9, 3], reference_weights=weights), bags)
    values = embed(Sinkhorn(1, reference=[0, 9, 3], reference_weights=weights, solver="pot"), bags)
    assert values[0, 1] == 0
    np.testing.assert_allclose(values, expected, atol=1e-6)


def test_memory_is_bounded_and_a_larger_bag_is_refused_before_any_is_solved(pot_calls):
    points = np.random.default_rng(1).normal(size=(16_385, 2))
    embedding = Sinkhorn(100, reference=points[:128], solver="pot")
    with pytest.raises(InputError, match=r"at most 16,384 points.*16,385: 'bag1'.*'newton'"):
        embed(embedding, make_bags([points[:5], points]))
    assert pot_calls == []
    embed(embedding, make_bags([points[:5]]))  # This loads the compiled loops.
    largest = make_bags([points[1:], points[:-1]])
    tracemalloc.start()
    embed(embedding, largest)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6


def test_the_estimator_predicts_alike_with_either_solver(pot_calls):
    def fitted(solver):
        embedding = Sinkhorn(n_reference=12, solver=solver)
        return DistributionRegressor(embedding, kernel="laplace", length_scale=2.0, ridge=1e-3).fit(
            BAGS[:15], Y[:15]
        )

    expected = fitted("newton").predict(BAGS[15:])
    model = pickle.loads(pickle.dumps(fitted("pot")))
    pot_calls.clear()
    np.testing.assert_allclose(model.predict(BAGS[15:]), expected, atol=1e-4)
    assert len(pot_calls) == 5


def test_the_command_line_sets_the_solver(tmp_path, monkeypatch, pot_calls):
    monkeypatch.chdir(tmp_path)
    long_table(BAGS, y=Y).to_csv("bags.csv", index=False)
    distreg("add study bags.csv --target y")
    command = (
        "fit study --embedding sinkhorn --set embedding.n_reference=12 "
        "--kernel laplace --length-scale 2 --ridge 0.001"
    )
    predictions = []
    for flag, solved_by_pot in [("", False), ("--set embedding.solver=pot", True)]:
        assert distreg(f"{command} {flag}")["computed"]["bags_embedded"] == len(BAGS)
        assert bool(pot_calls) == solved_by_pot
        distreg("predict study bags.csv -o predictions.csv")
        predictions.append(pd.read_csv("predictions.csv").drop(columns="model"))
    pd.testing.assert_frame_equal(*predictions, atol=1e-4)
    assert "'newton' or 'pot', not 'ott'" in refusal(f"{command} --set embedding.solver=ott")


def test_one_error_names_the_unconverged_bags_of_every_shard(tmp_path):
    study = Study(tmp_path / "study")
    for part in (slice(10), slice(10, None)):
        study.add(long_table(BAGS[part], y=Y[part]), target="y")
    with pytest.raises(UnconvergedBags, match="solver='newton'") as caught:
        study.fit(Sinkhorn(epsilon=0.01, max_iterations=1, solver="pot"))
    assert sorted(caught.value.ids) == sorted(BAGS.ids)
