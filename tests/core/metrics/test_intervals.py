"""Intervals that follow the predicted level and the distance from the training bags."""

import numpy as np
import pytest
from sklearn.linear_model import GammaRegressor

from distreg_dask import DistributionRegressor
from distreg_dask.core.labels import Design
from distreg_dask.core.metrics.intervals import Intervals

NOISES = {
    "level": lambda predicted, novelty: 0.2 + predicted,
    "both ends": lambda predicted, novelty: 0.3 + np.abs(np.log(predicted + 0.1)),
    "distance": lambda predicted, novelty: (1 + novelty) ** 1.5,
}


def draw(noise, count, seed):
    rng = np.random.default_rng(seed)
    predicted, novelty = rng.exponential(size=count), rng.lognormal(0, 0.7, count)
    return noise(predicted, novelty) * rng.standard_t(4, count), np.ones(count), predicted, novelty


@pytest.mark.parametrize("name", NOISES)
def test_every_fifth_of_the_bags_is_covered(name):
    intervals = Intervals.fit(*draw(NOISES[name], 2000, 0))
    residuals, *bags = draw(NOISES[name], 50_000, 1)
    covered = np.abs(residuals) <= intervals.quantile(0.9) * intervals.scale(*bags)
    for key in bags[1:]:
        fifths = covered[np.argsort(key)].reshape(5, -1).mean(axis=1)
        np.testing.assert_allclose(fifths, 0.9, atol=0.04)


def test_noise_that_is_the_same_everywhere_seldom_gets_a_scale():
    fits = [Intervals.fit(*draw(lambda *_: 1, 200, seed)) for seed in range(40)]
    assert sum(len(each.knots) > 1 or each.power > 0 for each in fits) <= 6


@pytest.mark.parametrize("truth", [1, 4])
def test_the_power_of_the_distance_is_that_of_a_gamma_regression_up_to_its_limit(truth):
    rng, ones = np.random.default_rng(0), np.ones(200)
    novelty = rng.uniform(0.5, 2, 200)
    errors = (1 + novelty) ** truth * rng.gamma(8, size=200)
    oracle = GammaRegressor(alpha=0, solver="newton-cholesky", tol=1e-12)
    (power,) = oracle.fit(np.log1p(novelty)[:, None], errors).coef_
    assert Intervals.fit(errors, ones, ones, novelty).power == pytest.approx(min(power, 2))


def test_the_scale_does_not_depend_on_the_order_of_the_bags():
    for seed in range(150):
        rng = np.random.default_rng(seed)
        predicted, novelty = rng.normal(size=48), rng.lognormal(0, 0.3, 48)
        residuals = (1 + novelty) ** 2 * rng.normal(size=48)
        bags = np.array([residuals, np.ones(48), predicted, novelty])
        forward, backward = (Intervals.fit(*each).scores for each in (bags, bags[:, ::-1]))
        np.testing.assert_allclose(forward, backward, rtol=1e-10)


def test_the_quantile_is_that_of_the_weighted_bags():
    residuals, ones = np.arange(1.0, 101), np.ones(100)
    design = Design(bag_weights=np.where(residuals <= 50, 4, 1))
    assert Intervals.fit(residuals, ones, ones, ones, design).quantile(0.6) == pytest.approx(39)


def test_intervals_of_format_1_have_one_scale():
    old = Intervals.from_arrays({"crossover": np.array(3.0), "scores": np.arange(19.0)})
    assert old.quantile(0.9) * old.scale(np.ones(2), np.arange(2), np.arange(2)).tolist()[1] == 34


def test_a_fit_widens_its_intervals_where_the_labels_are_noisy():
    rng = np.random.default_rng(0)
    level = rng.exponential(size=4000)
    bags, y = rng.normal(level[:, None], 0.02, (4000, 5)), level + rng.normal(0, 0.05 + level / 3)
    lower, upper = (
        DistributionRegressor("sliced").fit(bags[:1500], y[:1500]).predict_interval(bags[1500:])
    )
    covered = (lower <= y[1500:]) & (y[1500:] <= upper)
    fifths = covered[np.argsort(level[1500:])].reshape(5, -1).mean(axis=1)
    np.testing.assert_allclose(fifths, 0.9, atol=0.05)
