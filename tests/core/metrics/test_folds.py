import numpy as np
import pytest

from distreg_dask.core.metrics.folds import assign_folds
from distreg_dask.errors import InputError


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_folds_balance_sizes_and_strata(rng):
    strata = rng.choice(["a", "b", "c"], size=103, p=[0.7, 0.2, 0.1])
    fold = assign_folds(103, 5, seed=1, strata=strata)
    for members in [fold, *(fold[strata == name] for name in "abc")]:
        assert np.ptp(np.bincount(members, minlength=5)) <= 1
    np.testing.assert_array_equal(fold, assign_folds(103, 5, seed=1, strata=strata))
    assert (fold != assign_folds(103, 5, seed=2, strata=strata)).any()


def test_folds_keep_groups_whole(rng):
    groups = rng.integers(40, size=300)
    fold = assign_folds(300, 4, seed=0, strata=groups % 5 == 0, groups=groups)
    assert all(np.ptp(fold[groups == group]) == 0 for group in np.unique(groups))
    assert np.bincount(fold).min() > 60
    assert set(fold[groups % 5 == 0]) == {0, 1, 2, 3}
    assert set(assign_folds(3, 3, seed=0, strata=np.arange(3), groups=np.arange(3))) == {0, 1, 2}


def test_more_folds_than_groups_are_refused():
    with pytest.raises(InputError, match="3 groups into 5 folds"):
        assign_folds(9, 5, seed=0, groups=np.arange(9) % 3)
