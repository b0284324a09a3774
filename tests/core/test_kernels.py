import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.gaussian_process.kernels import Matern

from distreg_dask.core.hilbert import Joint, Vectors
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.simd.products import accumulate, along_columns, along_rows
from tests.examples import KERNELS


@pytest.mark.parametrize(("dtype", "error"), [("float32", 4e-7), ("float64", 2e-15)])
@pytest.mark.parametrize("name", KERNELS)
def test_kernels_match_their_formulas_from_zero_to_far_away(name, dtype, error):
    squared = np.r_[0, np.geomspace(1e-20, 1e30, 2999)].astype(dtype).reshape(30, 100)
    result = Kernel(name, 1.7).apply(squared, np.ones(30), np.ones(100))
    assert result.dtype == dtype
    assert result[0, 0] == 1
    expected = KERNELS[name](np.sqrt(squared.astype(float)) / 1.7)
    np.testing.assert_allclose(result, expected, rtol=0, atol=error)


@pytest.mark.parametrize(("name", "nu"), [("laplace", 0.5), ("matern32", 1.5), ("matern52", 2.5)])
def test_matern_kernels_match_scikit_learn(name, nu):
    points = np.random.default_rng(0).normal(size=(20, 3))
    squared = ((points[:, None] - points) ** 2).sum(axis=2)
    result = Kernel(name, 2.0).apply(squared, np.ones(20), np.ones(20))
    np.testing.assert_allclose(result, Matern(2.0, nu=nu)(points), atol=1e-14)


def test_linear_kernel_is_the_scaled_inner_product():
    points = np.random.default_rng(0).normal(size=(20, 3))
    squared, norms = ((points[:, None] - points) ** 2).sum(axis=2), (points**2).sum(axis=1)
    kernel = Kernel("linear", 2.0)
    np.testing.assert_allclose(
        kernel.apply(squared, norms, norms), points @ points.T / 4, atol=1e-14
    )
    np.testing.assert_allclose(kernel.diagonal(norms), norms / 4)


@pytest.mark.parametrize("height", [1, 3, 4, 9])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_products_are_summed_in_float64(height, dtype):
    rng = np.random.default_rng(height)
    tile, vectors = rng.normal(size=(height, 37)).astype(dtype), rng.normal(size=(3, height + 37))
    first, second = vectors[:, :height].copy(), vectors[:, height:].copy()
    expected = np.hstack([second @ tile.T.astype(float), first @ tile.astype(float)])
    out = np.zeros_like(vectors)
    accumulate(tile, slice(0, height), slice(height, height + 37), vectors, out)
    np.testing.assert_allclose(out, expected, atol=1e-13)
    apart = np.hstack([along_rows(tile, second), along_columns(tile, first)])
    np.testing.assert_allclose(apart, expected, atol=1e-13)


@pytest.mark.parametrize("name", [*KERNELS, "linear"])
@pytest.mark.parametrize("dim", [3, 40])
def test_a_tile_made_in_strips_is_right_among_clusters_and_duplicates(name, dim):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(7, dim))[rng.integers(0, 7, 601)] + rng.normal(0, 1e-4, (601, dim))
    points = np.vstack([points, points[:300]]).astype(np.float32)
    bags, exact = Joint.of([Vectors(points)], [1]), points.astype(float)
    kernel = Kernel(name, scale := 3 * dim**0.5)
    if name == "linear":
        expected = exact @ exact.T / scale**2
    else:
        expected = KERNELS[name](cdist(exact, exact) / scale)
    for rows in (bags, bags[:555]):
        tile = kernel.between(rows, bags, "float32")
        np.testing.assert_allclose(tile, expected[: len(rows)], atol=1e-6)
