from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from distreg_dask.core.arrays import offsets_of
from distreg_dask.core.bags import BagArray, Categorical
from distreg_dask.core.embeddings import Size
from distreg_dask.core.subsample import subsample
from distreg_dask.errors import InputError


def one_bag(values, weights=None):
    points = np.asarray(values, float).reshape(len(values), -1)
    return BagArray(points, np.array([0, len(points)]), np.array(["a"], object), weights)


@pytest.fixture
def mixed():
    """Ragged, weighted bags with repeats, gaps, zero weights and a text column."""
    rng, sizes = np.random.default_rng(0), np.array([300, 1, 20, 21, 999])
    points = rng.integers(0, 9, (sizes.sum(), 2)).astype(float)
    points[rng.random(points.shape) < 0.1] = np.nan
    weights = rng.exponential(size=sizes.sum())
    weights[:50] = 0
    levels = np.array(["", "blue", "red"], object)
    colour = Categorical(rng.integers(0, 3, sizes.sum()).astype(np.int32), levels)
    ids = np.array(list("abcde"), object)
    return BagArray(points, offsets_of(sizes), ids, weights, ("x", "y"), {"colour": colour})


def rows_of(bags, index):
    bag = bags[index : index + 1]
    colour = bag.categories["colour"]
    return sorted(zip(map(str, bag.points + 0.0), colour.levels[colour.codes], strict=True))


def test_large_bags_are_cut_and_every_bag_keeps_its_weight(mixed):
    drawn = subsample(mixed, 20, seed=0)
    assert drawn.sizes.tolist() == [20, 1, 20, 20, 20]
    np.testing.assert_allclose(Size().transform(drawn, {}), Size().transform(mixed, {}))
    np.testing.assert_array_equal(drawn[1:3].weights, mixed[1:3].weights)
    np.testing.assert_array_equal(drawn[1:3].points, mixed[1:3].points)
    assert np.ptp(drawn[4:].weights) == 0
    assert subsample(mixed, 999, seed=0) is mixed
    assert subsample(mixed, np.array([5, 5, 6, 7, 8]), seed=0).sizes.tolist() == [5, 1, 6, 7, 8]


def test_the_draw_depends_only_on_the_rows_and_the_seed(mixed):
    expected = rows_of(subsample(mixed, 50, seed=1), 4)
    alone = mixed[4:]
    alone = alone.regroup(np.random.default_rng(1).permutation(999), alone.sizes, slice(None))
    colour = alone.categories["colour"]
    respelled = replace(
        alone,
        points=np.where(alone.points > 0, alone.points, -alone.points).astype(np.float32),
        ids=np.array(["other"], object),
        weights=alone.weights * 1e6,
        categories={"colour": Categorical(2 - colour.codes, colour.levels[::-1])},
    )
    assert rows_of(subsample(respelled, 50, seed=1), 0) == expected
    assert rows_of(subsample(mixed, 50, seed=2), 4) != expected


def test_columns_that_are_not_named_do_not_affect_the_draw(mixed):
    bare = replace(mixed, points=mixed.points[:, 1:], columns=("y",), categories={})
    drawn = subsample(mixed, 30, seed=0, columns=["y"])
    np.testing.assert_array_equal(drawn.points[:, 1:], subsample(bare, 30, seed=0).points)


def test_equal_weights_give_nested_draws_without_replacement():
    bag = one_bag(np.arange(1000))
    small, large = (subsample(bag, size, seed=3) for size in (100, 999))
    assert len(np.unique(large.points)) == 999
    assert np.isin(small.points, subsample(bag, 200, seed=3).points).all()
    assert small.masses() == pytest.approx(1000)
    weighted = replace(bag, weights=np.full(1000, 0.1))
    np.testing.assert_array_equal(subsample(weighted, 100, seed=3).points, small.points)


def test_the_number_of_copies_drawn_is_hypergeometric():
    bag = one_bag([1] * 60 + [0] * 140)
    ones = np.array([subsample(bag, 50, seed).points.sum() for seed in range(2000)])
    urn = stats.hypergeom(200, 60, 50)
    assert ones.mean() == pytest.approx(urn.mean(), abs=0.25)
    assert ones.std() == pytest.approx(urn.std(), rel=0.06)


def test_rows_are_drawn_in_proportion_to_their_weights():
    weights = np.array([0, 1, 1, 2, 3, 5, 8, 40, 0, 20.0])
    bag = one_bag(np.arange(10), weights)
    drawn = np.concatenate([subsample(bag, 4, seed).points[:, 0] for seed in range(3000)])
    counts = np.bincount(drawn.astype(int), minlength=10)
    expected = weights / weights.sum() * len(drawn)
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


def test_a_bag_with_few_rows_of_positive_weight_loses_only_the_others():
    drawn = subsample(one_bag(np.arange(6), np.array([0, 2, 0, 0, 7, 0.0])), 3, seed=0)
    assert drawn.points[:, 0].tolist() == [1, 4]
    assert drawn.weights.tolist() == [2, 7]


def test_bags_with_only_text_columns_can_be_subsampled(mixed):
    drawn = subsample(replace(mixed, points=mixed.points[:, :0], columns=()), 100, seed=0)
    assert set(drawn[4:].categories["colour"].codes) == {0, 1, 2}


def test_a_limit_of_zero_points_is_refused(mixed):
    with pytest.raises(InputError, match="max_points is 0"):
        subsample(mixed, 0, seed=0)
