import numpy as np
import pytest
from scipy import stats

from distreg_dask.core.simulate import entropy, modes
from distreg_dask.errors import InputError


@pytest.mark.parametrize("generate", [modes, entropy])
def test_a_bag_depends_only_on_the_seed_and_its_index(generate):
    bags, labels = generate(range(10), 20, seed=3)
    some, some_labels = generate([7, 2], [20, 5], seed=3)
    assert some.ids.tolist() == ["7", "2"]
    assert (some.columns, some.points.dtype) == (("x1", "x2"), np.float32)
    np.testing.assert_array_equal(some[0], bags[7])
    np.testing.assert_array_equal(some[1], bags[2][:5])
    np.testing.assert_array_equal(some_labels, labels[[7, 2]])
    assert not np.isin(generate(range(10), 20, seed=4)[0].points, bags.points).any()


def test_mixtures_have_the_stated_moments():
    dim = 3
    bags, labels = modes(range(8000), 50, dim, max_modes=4)
    assert stats.chisquare(np.bincount(labels.astype(int))[1:]).pvalue > 1e-3
    variances = bags.points.reshape(-1, 50, dim).var(axis=1, ddof=1).mean(axis=1)
    within, between = 2.5 * dim / 3 + 0.5, 100 / 12
    for count in range(1, 5):
        expected = within + between * (1 - 1 / count)
        assert variances[labels == count].mean() == pytest.approx(expected, rel=0.03)


def test_a_single_mode_is_gaussian():
    bags, _ = modes([0], 20_000, dim=3, max_modes=1)
    assert stats.normaltest(bags[0] @ [1.0, -2.0, 0.5]).pvalue > 1e-3


def test_entropy_labels_match_the_first_marginal():
    bags, labels = entropy(range(20), 20_000)
    measured = [stats.differential_entropy(bag[:, 0]) for bag in bags]
    np.testing.assert_allclose(labels, measured, atol=0.03)
    assert np.ptp(labels) > 1


def test_no_bags():
    bags, labels = modes([], 10)
    assert len(bags) == len(labels) == 0


@pytest.mark.parametrize("bad", [{"points": 0}, {"dim": 0}, {"max_modes": 0}, {"seed": -1}])
def test_impossible_settings_are_refused(bad):
    with pytest.raises(InputError):
        modes(range(3), **{"points": 5, **bad})
