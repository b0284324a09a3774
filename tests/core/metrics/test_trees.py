import numpy as np
import pytest

from distreg_dask.core.metrics.trees import boosted_trees


def test_a_class_that_is_absent_or_has_one_bag_gets_its_own_column():
    x = np.random.default_rng(0).normal(size=(140, 3))
    classes = np.where(x[:, 0] > 0, 3, 0)
    classes[9] = 1  # This bag is in the place of one that would be set aside.
    predicted = boosted_trees(x[:100], np.eye(4)[classes[:100]], x[100:], classify=True)
    np.testing.assert_allclose(predicted.sum(axis=1), 1)
    assert not predicted[:, 2].any()
    assert np.mean(predicted.argmax(axis=1) == classes[100:]) > 0.9


def test_one_feature_among_thousands_is_found_and_missing_labels_are_skipped():
    x = np.random.default_rng(0).normal(size=(90, 3000)).round(1)
    y = 100 + 5.0 * (x[:, [2500]] > 0)
    given = np.where(np.arange(60)[:, None] % 7, y[:60], np.nan)
    assert np.median(np.abs(boosted_trees(x[:60], given, x[60:]) - y[60:])) < 0.5


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        (np.eye(4), [1, 2, 3, 6], 3),
        (np.ones((20, 4)), range(20), 9.5),
        (np.eye(20, 4), [7] * 20, 7),
        (np.eye(4), [np.nan] * 4, np.nan),
    ],
)
def test_with_nothing_to_learn_from_the_prediction_is_the_mean(x, y, expected):
    predicted = boosted_trees(x, np.array(y, float)[:, None], np.eye(2, 4))
    np.testing.assert_array_equal(predicted, np.full((2, 1), expected))
