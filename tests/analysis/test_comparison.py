import numpy as np
import pytest
from scipy.stats import ttest_rel

from distreg_dask.analysis.comparison import Comparison, describe_comparisons


@pytest.mark.parametrize("count", [4, 40])
def test_the_outcome_is_that_of_a_paired_t_test(count):
    rng, outcomes = np.random.default_rng(0), set()
    for scale in np.geomspace(0.03, 30, 300):
        model, baseline = rng.gamma(3, size=(2, count)) * [[scale], [1]]
        test = ttest_rel(model, baseline)
        expected = "unclear" if test.pvalue > 0.05 else "better" if test.statistic < 0 else "worse"
        assert Comparison.of(model, baseline, np.arange(count)).outcome == expected
        outcomes.add(expected)
    assert len(outcomes) == 3


def test_the_standard_error_is_the_spread_of_the_gain():
    rng = np.random.default_rng(0)
    baselines = rng.exponential(size=(500, 200))
    models = 0.5 * baselines + 0.2 * rng.exponential(size=(500, 200))
    results = [Comparison.of(*pair, np.arange(200)) for pair in zip(models, baselines, strict=True)]
    gains = [result.gain for result in results]
    assert np.mean(gains) == pytest.approx(0.3, abs=0.01)
    assert np.mean([result.gain_se for result in results]) == pytest.approx(np.std(gains), rel=0.1)


def test_bags_of_one_group_count_as_one_observation():
    model, baseline = np.repeat([[1.0, 2, 1, 3], [2, 1.5, 2, 3]], 50, axis=1)
    assert Comparison.of(model, baseline, np.arange(200)).outcome == "better"
    assert Comparison.of(model, baseline, np.arange(200) // 50).outcome == "unclear"


def test_the_outcome_is_unclear_with_one_bag_or_with_no_error():
    assert Comparison.of(np.ones(1), np.full(1, 2), np.zeros(1)) == Comparison(0.5, None, "unclear")
    assert Comparison.of(np.zeros(3), np.zeros(3), np.arange(3)).outcome == "unclear"


@pytest.mark.parametrize(
    ("model", "bag_mean", "words"),
    [
        (1.2, 1.0, "No signal"),
        (1.0, 0.5, "not clearly better than a constant, although a linear fit"),
        (0.7, 0.5, "beats a constant, but is worse than a linear fit"),
        (0.5, 0.5, "no more signal than their means"),
        (0.2, 0.5, "60.0% ± 0.0% lower"),
    ],
)
def test_the_sentence_matches_the_comparisons(model, bag_mean, words):
    constant = np.random.default_rng(0).exponential(size=100)
    errors = {"model": model * constant, "constant": constant, "bag_mean": bag_mean * constant}
    verdict = describe_comparisons("y", errors | {"boosted_trees": 1.2 * constant}, np.arange(100))
    assert words in verdict
    assert "trees" not in verdict


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (0.4, "their squared error is 75.0% ± 0.0% lower"),
        (1.0, "although a fit of boosted trees is"),
    ],
)
def test_the_verdict_says_when_boosted_trees_win(model, words):
    constant = np.random.default_rng(0).exponential(size=100)
    shares = {"model": model, "constant": 1, "bag_mean": 1, "boosted_trees": 0.1}
    errors = {name: share * constant for name, share in shares.items()}
    assert words in describe_comparisons("y", errors, np.arange(100))
