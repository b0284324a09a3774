import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from distreg_dask.core.hilbert import Joint, L1Coordinates, Measures, Vectors, embedded_from_arrays
from distreg_dask.core.hilbert.support import find_support_up_to
from distreg_dask.core.simd.exponential import fast_exp
from tests.core.embeddings.oracles import pairwise

TOLERANCE = {np.float32: 3e-4, np.float64: 1e-12}


def scattered(rng, count, width):
    return rng.normal(size=(count, width))


def duplicated(rng, count, width):
    return rng.normal(size=(3, width))[rng.integers(3, size=count)]


def nested_clusters(rng, count, width):
    return sum(scale * duplicated(rng, count, width) for scale in (1e3, 1, 1e-3, 1e-6))


def along_a_line(rng, count, width):
    return np.outer(rng.normal(size=count), rng.normal(size=width))


def measures(rng, sizes, kernel="gaussian"):
    points, weights = rng.normal(size=(sum(sizes), 2)), rng.random(sum(sizes))
    return Measures.of(points, np.cumsum([0, *sizes]), weights, kernel, 0.8)


@pytest.mark.parametrize("layout", [scattered, duplicated, nested_clusters, along_a_line])
@pytest.mark.parametrize("width", [2, 70])
@pytest.mark.parametrize("stored", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("kind", "metric"), [(Vectors, "sqeuclidean"), (L1Coordinates, "cityblock")]
)
def test_every_distance_has_a_small_relative_error(layout, width, stored, dtype, kind, metric):
    values = layout(np.random.default_rng(0), 531, width).astype(stored)
    vectors, expected = kind(values), cdist(values, values, metric)
    square = vectors.squared_distances(vectors, dtype)
    assert square.dtype == dtype
    assert square.flags.c_contiguous
    np.testing.assert_allclose(square, expected, rtol=TOLERANCE[dtype])
    np.testing.assert_array_equal(square, square.T)
    rectangle = vectors[::2].squared_distances(vectors[100:], dtype)
    np.testing.assert_allclose(rectangle, expected[::2, 100:], rtol=TOLERANCE[dtype])


@pytest.mark.parametrize("kind", [Vectors, L1Coordinates])
def test_coordinates_of_different_widths_are_refused(kind):
    with pytest.raises(ValueError, match="mismatch"):
        kind(np.ones((2, 3))).squared_distances(kind(np.ones((2, 4))), np.float64)


def test_views_of_both_kinds_of_coordinates_add_up_with_their_weights():
    a, b, c = np.random.default_rng(0).normal(size=(3, 9, 5))
    joint = Joint.of([L1Coordinates(a), Vectors(b), L1Coordinates(c)], [0.5, 3, 4])
    l1, euclidean = (np.r_[np.zeros((1, 10)), np.c_[0.5 * a, 4 * c]], np.r_[np.zeros((1, 5)), b])
    expected = cdist(l1, l1, "cityblock") + 3 * pairwise(euclidean, euclidean)
    assert len(joint.parts) == 2
    np.testing.assert_allclose(joint.squared_distances(joint, np.float64), expected[1:, 1:])
    np.testing.assert_allclose(joint.squared_norms(), expected[0, 1:])


@pytest.mark.parametrize("kernel", ["gaussian", "laplace"])
@given(seed=st.integers(0, 2**32), size=st.integers(1, 700))
def test_measures_equal_up_to_row_order_are_at_distance_zero(kernel, seed, size):
    rng = np.random.default_rng(seed)
    points, weights, order = rng.normal(size=(size, 3)), rng.random(size), rng.permutation(size)
    one, other = (
        Measures.of(points[rows], np.array([0, size]), weights[rows], kernel, 1.0)
        for rows in (slice(None), order)
    )
    assert one.squared_distances(other, np.float64) == 0


@pytest.mark.parametrize("kind", [Vectors, L1Coordinates, "gaussian", "laplace"])
def test_slicing_joining_and_storing_keep_the_distances(kind):
    rng = np.random.default_rng(1)
    whole = (
        measures(rng, [3, 1, 8, 2], kind) if isinstance(kind, str) else kind(scattered(rng, 4, 3))
    )
    pieces = [whole[:1], whole[1:1], whole[np.array([False, True, True, False])], whole[3:]]
    copy = type(whole).concatenate([embedded_from_arrays(piece.to_arrays()) for piece in pieces])
    assert (len(copy), copy.nbytes) == (4, whole.nbytes)
    np.testing.assert_array_equal(copy.squared_norms(), whole.squared_norms())
    np.testing.assert_allclose(
        copy.squared_distances(whole, np.float64), whole.squared_distances(whole, np.float64)
    )
    assert whole[:0].squared_distances(whole, np.float32).shape == (0, 4)


@pytest.mark.parametrize("weights", [(2, 0.5, 3), (0, 1, 0), (1, 0, 0), (0, 0, 0)])
def test_a_joint_is_the_weighted_sum_of_its_parts(weights):
    rng = np.random.default_rng(2)
    parts = Vectors(scattered(rng, 3, 4)), measures(rng, [5, 1, 7]), Vectors(scattered(rng, 3, 1))
    joint, terms = Joint.of(parts, weights), list(zip(parts, weights, strict=True))
    expected = sum(weight * part.squared_distances(part, np.float64) for part, weight in terms)
    norms = sum(weight * part.squared_norms() for part, weight in terms)
    np.testing.assert_allclose(joint.squared_distances(joint, np.float64), expected)
    np.testing.assert_allclose(joint.squared_norms(), norms)
    reordered = Joint.concatenate([joint[2:], joint[np.array([0, 1])]])
    assert (len(reordered), reordered.nbytes) == (3, joint.nbytes)
    tile = reordered.squared_distances(joint, np.float32)
    assert tile.dtype == np.float32
    np.testing.assert_allclose(tile, expected[[2, 0, 1]], rtol=1e-4)


def test_the_support_is_the_distinct_rows_unless_they_exceed_the_limit():
    points = np.random.default_rng(3).integers(-3, 4, (5000, 3)).astype(float)
    support, codes = find_support_up_to(points, 343)
    assert len(support) == 343
    np.testing.assert_array_equal(support[codes], points)
    assert find_support_up_to(points, 342) is None


def test_fast_exp_is_the_exponential():
    for exponent in -np.geomspace(1e-9, 689, 500):
        error = abs(fast_exp(exponent) / np.exp(exponent) - 1)
        assert error < (3 - exponent) * 2.0**-52
    assert (fast_exp(0.0), fast_exp(-700.0), fast_exp(-np.inf)) == (1, 0, 0)
    assert np.isnan(fast_exp(np.nan))


def test_measures_under_different_kernels_are_refused():
    rng = np.random.default_rng(4)
    with pytest.raises(ValueError, match="same kernel"):
        measures(rng, [2]).squared_distances(measures(rng, [2], "laplace"), np.float64)
