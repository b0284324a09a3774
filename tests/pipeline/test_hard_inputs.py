"""Small inputs that break similar software, through the whole pipeline."""

import numpy as np
import pandas as pd
import pytest

from distreg_dask import (
    Bags,
    BagTransformer,
    ConvergenceError,
    DistregWarning,
    DistributionRegressor,
    InputError,
    Sinkhorn,
    SlicedWasserstein,
    Study,
)
from distreg_dask.artifacts import shards
from tests.examples import (
    dense_predictions,
    gaussian_bags,
    kernel_matrix,
    long_table,
    relative_error,
)

BAGS, Y = gaussian_bags(60)
NAMES = ["sliced", "sinkhorn", "mean", "exact"]
SLICED = SlicedWasserstein(n_directions=8, n_quantiles=8)


def fixed(embedding=SLICED, **changes):
    return DistributionRegressor(
        embedding, **{"kernel": "laplace", "length_scale": 2.0, "ridge": 1e-3, **changes}
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_point_of_zero_weight_is_not_there(name):
    bags, labels = gaussian_bags(20, dim=1)
    model = fixed(name, standardize=False).fit(bags, labels)
    pair = Bags.from_arrays([[[0], [5], [1]], [[0], [1]]], [[0.5, 0, 0.5], None])
    np.testing.assert_allclose(*model.predict(pair), atol=1e-6)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([0.0] * 101, "'odd'.*zero"),
        ([-1.0] + [1.0] * 100, "'odd'.*-1"),
        ([1.0] * 100, "'odd'.*101.*100"),
    ],
)
def test_bad_weights_are_refused_by_bag(weights, message):
    with pytest.raises(InputError, match=message):
        Bags.from_arrays([np.zeros((101, 1))], [weights], ["odd"])


@pytest.mark.parametrize("name", NAMES)
def test_a_weight_of_two_is_a_repeated_row_and_any_weights_are_normalised(name):
    points, model = BAGS[0][:5], fixed(name).fit(BAGS, Y)
    arrays = [points[[0, 0, 1, 2, 3, 4]], points[::-1], points, points]
    weights = [None, np.array([1, 1, 1, 1, 2]), np.full(5, 0.2, np.float32), None]
    first, second, third, fourth = model.predict(Bags.from_arrays(arrays, weights))
    np.testing.assert_allclose([first, third], [second, fourth], atol=1e-5)


def test_unconverged_bags_of_every_shard_are_counted_and_no_model_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 5000)
    study = Study(tmp_path / "study")
    study.add(long_table(BAGS, y=Y), target="y")
    with pytest.raises(ConvergenceError, match=r"60 bags: 'b0'.*max_iterations"):
        study.fit(Sinkhorn(epsilon=0.01, max_iterations=1))
    assert study.status().models == []


def test_sinkhorn_reference_is_in_the_units_of_the_input():
    embedding = Sinkhorn(epsilon=0.3, reference=[[0], [3]], reference_weights=[0.25, 0.75])
    vector = BagTransformer(embedding, standardize=False).fit_transform([[[1.0]]])[0]
    np.testing.assert_allclose(vector / np.sqrt([0.25, 0.75]), [-1.125, 0.375], atol=1e-9)


def test_a_bag_spread_over_a_large_file_is_embedded_whole(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"bag": rng.integers(3, size=1_200_000), "x": rng.normal(size=1_200_000)})
    frame.assign(y=frame["bag"] * 1.0).to_parquet(tmp_path / "long.parquet", row_group_size=100_000)
    study = Study(tmp_path / "study")
    study.add(tmp_path / "long.parquet", target="y")
    study.fit(SLICED, standardize=False)
    stored = study.embeddings()
    arrays = [frame["x"][frame["bag"] == int(bag)].to_numpy() for bag in stored.ids]
    np.testing.assert_allclose(
        stored, BagTransformer(SLICED, False).fit_transform(arrays), atol=1e-6
    )


@pytest.mark.parametrize("name", [*NAMES, "auto"])
def test_a_bag_is_predicted_the_same_alone_and_among_others(name):
    model = DistributionRegressor(name).fit(BAGS[:40], Y[:40])
    alone = [model.predict(BAGS[[index]])[0] for index in (3, 45, 59)]
    np.testing.assert_allclose(alone, model.predict(BAGS)[[3, 45, 59]], atol=1e-7)


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_float32_points_far_from_the_origin(name, standardize):
    rng = np.random.default_rng(0)
    powers = rng.uniform(0.5, 2, 513)
    far = (500 + rng.random((513, 8, 2)) ** powers[:, None, None]).astype(np.float32)
    model = fixed(name, standardize=standardize, length_scale=0.5)
    first, second = (model.fit(bags, powers).predict(bags) for bags in (far, far - np.float32(500)))
    assert relative_error(first, second, powers) < 1e-4


def test_shifting_the_labels_shifts_the_predictions():
    first, second = (DistributionRegressor().fit(BAGS, y).predict(BAGS) for y in (Y, Y + 1000))
    np.testing.assert_allclose(second - 1000, first, atol=1e-5)


def test_repeated_zero_and_doubled_targets():
    targets = np.column_stack([Y, Y, 0 * Y, 2 * Y])
    vectors = BagTransformer(SLICED).fit_transform(BAGS)
    matrix = kernel_matrix("laplace", 2, vectors, vectors)
    expected = dense_predictions(matrix, matrix, targets, 1e-3)
    np.testing.assert_allclose(fixed().fit(BAGS, targets).predict(BAGS), expected, atol=1e-6)


def test_duplicate_bags_with_a_tiny_ridge_give_the_mean_of_their_labels():
    twice = [*BAGS, *BAGS]
    model = fixed(ridge=1e-12).fit(twice, np.r_[Y, Y + 0.2])
    assert model.solver_["residual"] < 1e-5
    np.testing.assert_allclose(model.predict(BAGS), Y + 0.1, atol=1e-4)
    with pytest.raises(ConvergenceError, match="raise --ridge"):
        fixed(ridge=1e-17).fit(twice, np.r_[Y, Y + 0.2])


@pytest.mark.parametrize("name", [*NAMES, "auto"])
class TestDegenerateData:
    def test_identical_bags_predict_the_mean(self, name):
        model = DistributionRegressor(name).fit([BAGS[0]] * 9, np.arange(9.0))
        np.testing.assert_allclose(model.predict([BAGS[0], BAGS[1]]), 4, atol=1e-4)

    def test_a_constant_target_is_predicted(self, name):
        model = DistributionRegressor(name).fit(BAGS, np.full(60, 0.1))
        np.testing.assert_array_equal(model.predict(BAGS[:3]), 0.1)

    def test_a_constant_column_does_no_harm(self, name):
        padded = [np.column_stack([bag, np.full(len(bag), 7.7)]) for bag in BAGS]
        assert DistributionRegressor(name).fit(padded[:45], Y[:45]).score(padded[45:], Y[45:]) > 0.4

    def test_one_point_bags(self, name):
        x = np.random.default_rng(0).uniform(-2, 2, (60, 1, 1))
        y = np.sin(x.ravel())
        assert DistributionRegressor(name).fit(x[:45], y[:45]).score(x[45:], y[45:]) > 0.95

    def test_two_bags(self, name):
        low, high = DistributionRegressor(name).fit(BAGS[:2], [0, 1]).predict(BAGS[:2])
        assert 0 <= low <= high <= 1

    def test_one_bag_is_too_few(self, name):
        with pytest.raises(InputError, match="at least 2"):
            DistributionRegressor(name).fit(BAGS[:1], Y[:1])


def test_a_category_that_training_never_saw_is_counted(tmp_path):
    frame = long_table(BAGS, y=Y).assign(kind=lambda f: np.where(f["x1"] > 0, "high", "low"))
    study = Study(tmp_path / "study")
    study.add(frame, target="y")
    study.fit(SLICED)
    with pytest.warns(DistregWarning, match=r"kind=new.* 3 times"):
        predicted = study.predict(frame[:5].assign(kind=["new"] * 3 + ["low"] * 2))
    assert np.isfinite(predicted["y"]).all()


def test_a_default_fit_survives_a_wild_bag():
    bags = [*BAGS, BAGS[0] * 1e6]
    assert np.isfinite(DistributionRegressor().fit(bags, np.r_[Y, 0]).predict(bags)).all()
