import numpy as np
import pytest

from distreg_dask.core.embeddings import ExactMeanEmbedding, MeanEmbedding, fourier
from tests.core.embeddings.oracles import embed, fit, make_bags, mmd_squared, pairwise


def random_bags(dim, on_grid=False):
    rng = np.random.default_rng(dim)
    sizes = (1, 2, 63, 64, 65, 300, 530)
    arrays = [rng.normal(rng.normal(), size=(size, dim)) for size in sizes]
    arrays = [array.round() for array in arrays] if on_grid else arrays
    return arrays, [rng.random(size) for size in sizes]


@pytest.mark.parametrize("kernel", ["gaussian", "laplace"])
@pytest.mark.parametrize(("dim", "on_grid"), [(1, False), (2, True), (3, True), (8, False)])
def test_exact_is_the_double_sum(kernel, dim, on_grid):
    arrays, weights = random_bags(dim, on_grid)
    measures = embed(ExactMeanEmbedding(kernel, 1.7), make_bags(arrays, weights))
    bags = list(zip(arrays, weights, strict=True))
    expected = np.array(
        [[mmd_squared(*one, *other, kernel, 1.7) for other in bags] for one in bags]
    )
    square = measures.squared_distances(measures, np.float64)
    np.testing.assert_allclose(square, expected, atol=1e-13)
    np.testing.assert_array_equal(square, square.T)
    part = measures[np.array([6, 2])].squared_distances(measures, np.float64)
    np.testing.assert_allclose(part, expected[[6, 2]], atol=1e-13)
    assert part[0, 6] == part[1, 2] == 0


@pytest.mark.parametrize("kernel", ["gaussian", "laplace"])
def test_mean_approaches_exact_as_its_features_grow(kernel):
    bags = make_bags(*random_bags(3))
    measures = embed(ExactMeanEmbedding(kernel), bags)
    truth = measures.squared_distances(measures, np.float64)
    errors = []
    for n_features in (64, 1024, 32_768):
        values = embed(MeanEmbedding(kernel, n_features=n_features), bags)
        errors.append(np.linalg.norm(pairwise(values, values) - truth) / np.linalg.norm(truth))
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < 0.015


def test_an_odd_number_of_features_is_unbiased():
    bags, embedding = make_bags([[0.0], [1.0]]), MeanEmbedding(bandwidth=1, n_features=1)
    draws = [embedding.transform(bags, fit(embedding, bags, seed)) for seed in range(1000)]
    assert np.mean([values.prod() for values in draws]) == pytest.approx(np.exp(-0.5), abs=0.06)


@pytest.mark.parametrize("on_grid", [False, True])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_features_match_float64_fourier_means_even_far_from_the_sample(on_grid, offset):
    arrays, weights = random_bags(2, on_grid)
    embedding = MeanEmbedding(n_features=70)
    state = fit(embedding, make_bags(arrays))
    arrays = [array + offset for array in arrays]
    values = embedding.transform(make_bags(arrays, weights), state) * np.sqrt(35)
    for row, points, bag_weights in zip(values, arrays, weights, strict=True):
        features = (
            bag_weights
            @ np.exp(1j * (points - state["centre"]) @ state["frequencies"].T)
            / bag_weights.sum()
        )
        np.testing.assert_allclose(row[::2] + 1j * row[1::2], features, atol=2e-6)


def test_tables_and_batches_change_nothing(monkeypatch):
    bags, embedding = make_bags(*random_bags(2, on_grid=True)), MeanEmbedding(n_features=70)
    tabulated = embed(embedding, bags)
    monkeypatch.setattr(fourier, "_BATCH", 100)
    np.testing.assert_array_equal(embed(embedding, bags), tabulated)
    monkeypatch.setattr(fourier, "_TABLE", 0)
    np.testing.assert_array_equal(embed(embedding, bags), tabulated)


@pytest.mark.parametrize("kind", [MeanEmbedding, ExactMeanEmbedding])
def test_the_linear_kernel_gives_the_mean(kind):
    arrays, weights = random_bags(3)
    expected = [np.average(x, axis=0, weights=w) for x, w in zip(arrays, weights, strict=True)]
    np.testing.assert_allclose(embed(kind("linear"), make_bags(arrays, weights)), expected)


def test_the_default_bandwidth_scales_with_the_data():
    arrays, _ = random_bags(3)
    small, large = (make_bags([array * scale for array in arrays]) for scale in (1, 1000))
    np.testing.assert_allclose(
        embed(MeanEmbedding(), large), embed(MeanEmbedding(), small), atol=1e-6
    )
