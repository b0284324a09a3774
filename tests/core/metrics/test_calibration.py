import numpy as np
import pytest
from scipy.special import softmax

from distreg_dask.core.metrics.calibration import Novelty, Probabilities
from distreg_dask.core.metrics.intervals import Intervals
from distreg_dask.errors import InputError


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def by_size(residuals, sizes):
    return Intervals.fit(residuals, sizes, 0 * sizes, 0 * sizes)


def half_width(intervals, sizes, level):
    return intervals.quantile(level) * intervals.scale(sizes, 0 * sizes, 0 * sizes)


def test_intervals_cover_small_and_large_bags(rng):
    sizes = np.exp(rng.uniform(np.log(5), np.log(500), 23_000))
    residuals = rng.normal(size=len(sizes)) * np.sqrt(1 + 100 / sizes)
    intervals = by_size(residuals[:3000], sizes[:3000])
    covered = np.abs(residuals) <= half_width(intervals, sizes, 0.9)
    for third in np.array_split(3000 + np.argsort(sizes[3000:]), 3):
        assert covered[third].mean() == pytest.approx(0.9, abs=0.02)
    assert (np.diff(half_width(intervals, np.array([1.0, 10, 100, 1e4]), 0.9)) < 0).all()


@pytest.mark.parametrize("sizes", [np.full(200, 50.0), np.arange(1.0, 201)])
def test_a_small_bag_never_has_the_narrower_interval(rng, sizes):
    intervals = by_size(rng.normal(size=200) * sizes, sizes)
    assert np.ptp(half_width(intervals, np.array([1.0, 1000]), 0.9)) == 0


def test_intervals_take_the_conformal_rank():
    intervals = by_size(np.append(-np.arange(1.0, 10), np.nan), np.ones(10))
    assert [half_width(intervals, np.ones(1), level)[0] for level in (0.5, 0.81, 0.9)] == [5, 9, 9]
    with pytest.raises(InputError, match=r"needs 19 labelled bags.*at most 0\.9\b"):
        half_width(intervals, np.ones(1), 0.95)
    with pytest.raises(InputError, match="between 0 and 1"):
        half_width(intervals, np.ones(1), 90)


def test_exact_predictions_have_intervals_of_no_width():
    assert not half_width(by_size(np.zeros(20), np.arange(1.0, 21)), np.ones(1), 0.9).any()


def test_probabilities_recover_the_truth(rng):
    scores = rng.normal(size=(6000, 3)) / 3
    truth = softmax(5 * scores + [1, 0, -1], axis=1)
    labels = (truth.cumsum(axis=1) < rng.random((6000, 1))).sum(axis=1)
    np.testing.assert_allclose(Probabilities.fit(scores, labels).predict(scores), truth, atol=0.05)


def test_twenty_separable_bags_do_not_give_a_probability_of_one():
    labels = np.arange(20) % 2
    probabilities = Probabilities.fit(np.eye(2)[labels], labels).predict(np.eye(2))
    assert 0.85 < probabilities[0, 0] < 0.95


def test_the_bias_of_leaving_one_out_does_not_invert_the_scores():
    labels = (np.arange(40) < 10).astype(int)
    targets = np.eye(2)[labels]
    calibration = Probabilities.fit((targets.sum(axis=0) - targets) / 39, labels)
    probabilities = calibration.predict(np.eye(2))[:, 1]
    assert probabilities[0] < probabilities[1]
    np.testing.assert_allclose(probabilities, 0.25, atol=0.05)


def test_a_class_with_no_bags_is_unlikely():
    labels = np.arange(30) % 2
    assert Probabilities.fit(np.eye(3)[labels], labels).predict(np.eye(3)[:2])[:, 2].max() < 0.1


@pytest.mark.parametrize("count", [20, 1000])
@pytest.mark.parametrize("dim", [1, 30])
def test_few_ordinary_bags_are_novel(rng, count, dim):
    fitted = [Novelty.fit(rng.chisquare(dim, count)) for _ in range(50)]
    assert np.mean([novelty.flag(rng.chisquare(dim, 500)) for novelty in fitted]) < 0.012
    assert all(novelty.flag(np.array([100.0 * dim])) for novelty in fitted)
    assert np.median(fitted[0].ratio(rng.chisquare(dim, 500))) == pytest.approx(1, abs=0.4)


@pytest.mark.parametrize("nearest", [[4.0, 4.0], [0.0] * 50 + [4.0], [0.0, 0.0], [np.inf]])
def test_novelty_of_degenerate_studies(nearest):
    novelty, new = Novelty.fit(np.array(nearest)), np.array([0.0, 1e4])
    assert novelty.flag(new).tolist() == [False, True]
    assert np.isfinite(novelty.ratio(new)).all()


def test_calibrations_survive_storage():
    values = np.arange(1.0, 5)
    for fitted in [
        by_size(1 / values, values),
        Probabilities.fit(np.eye(4), np.arange(4)),
        Novelty.fit(values),
    ]:
        np.testing.assert_equal(vars(fitted.from_arrays(fitted.to_arrays())), vars(fitted))
