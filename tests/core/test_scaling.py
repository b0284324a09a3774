import numpy as np
import pandas as pd

from distreg_dask import Bags
from distreg_dask.core.bags import BagArray
from distreg_dask.core.hashing import order_by_hash
from distreg_dask.core.scaling import Moments, Scaling
from tests.examples import gaussian_bags


def test_moments_weigh_bags_equally_however_they_are_split():
    bags, _ = gaussian_bags(12, weighted=True)
    mean = np.average(bags.points, axis=0, weights=bags.shares())
    variance = np.average((bags.points - mean) ** 2, axis=0, weights=bags.shares())
    moments = Moments.of(bags[:5], []) + Moments.of(bags[5:], [])
    np.testing.assert_allclose([moments.mean, moments.variance], [mean, variance], rtol=1e-12)


def test_numbers_are_z_scored_and_text_is_one_hot():
    columns = {
        "bag": list("aabb"),
        "x": [1.0, 3, 1, 3],
        "same": 0.1,
        "kind": list("uvvw"),
        "w": [1, 1, 1, 1],
    }
    bags = Bags.from_frame(pd.DataFrame(columns), weight="w")
    scaling = Scaling.of(Moments.of(bags, ["kind"]), bags.columns, bags.columns, standardize=True)
    assert scaling.names == ("x", "same", "kind=u", "kind=v", "kind=w")
    expected = [[-1, 0, 1, 0, 0], [1, 0, 0, 1, 0], [-1, 0, 0, 1, 0], [1, 0, 0, 0, 1]]
    np.testing.assert_array_equal(scaling.encode(bags).points, expected)


def test_the_random_order_depends_on_content_and_separates_equal_bags():
    digests = np.repeat(np.arange(10, dtype=np.uint64), 100)
    ids = np.arange(1000).astype(str).astype(object)
    moved = np.random.default_rng(0).permutation(1000)
    order = order_by_hash(digests, ids, seed=0)
    assert ids[order].tolist() == ids[moved][order_by_hash(digests[moved], ids[moved], 0)].tolist()
    assert len(set(digests[order[:100]])) == 10
    assert order.tolist() != order_by_hash(digests, ids, seed=1).tolist()


def test_names_are_compared_a_few_times_each_however_wide_the_points():
    comparisons = []

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return str.__eq__(self, other)

    names = tuple(Name(f"x{column}") for column in range(300))
    points = np.random.default_rng(0).normal(size=(4, 300))
    bags = BagArray(points, np.array([0, 4]), np.array(["a"], object), columns=names)
    scaling = Scaling.of(Moments.of(bags, []), names, names[::-1], standardize=False)
    np.testing.assert_array_equal(scaling.encode(bags).points, points[:, ::-1])
    assert len(comparisons) < 10 * len(names)
