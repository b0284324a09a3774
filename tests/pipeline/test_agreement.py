"""Every way of computing a fit gives what a dense float64 solve gives."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from distreg_dask import (
    BagTransformer,
    DistregWarning,
    DistributionRegressor,
    ExactMeanEmbedding,
    InputError,
    MarginalWasserstein,
    MeanEmbedding,
    Sinkhorn,
    SlicedWasserstein,
    Study,
)
from distreg_dask.cli import execute
from tests.core.embeddings.oracles import cell_averages
from tests.examples import (
    KERNELS,
    dense_predictions,
    gaussian_bags,
    kernel_matrix,
    long_table,
    relative_error,
)

BAGS, Y = gaussian_bags(170, weighted=True)
TRAIN, TEST, LABELS = BAGS[:150], BAGS[150:], Y[:150]
EMBEDDINGS = {
    "sliced": SlicedWasserstein(n_directions=12, n_quantiles=8),
    "marginal": MarginalWasserstein(n_quantiles=20),
    "sinkhorn": Sinkhorn(n_reference=16),
    "mean": MeanEmbedding(n_features=64),
    "exact": ExactMeanEmbedding(bandwidth=1.0),
}
FIXED = {"kernel": "laplace", "length_scale": 2.0, "ridge": 1e-4}


def distances(name):
    """Between all the bags and the training ones, without the pipeline's tiles."""
    if name not in ("exact", "marginal"):
        vectors = BagTransformer(EMBEDDINGS[name]).fit(TRAIN).transform(BAGS)
        return cdist(vectors, vectors[:150])
    mean = np.average(TRAIN.points, axis=0, weights=TRAIN.shares())
    points = (BAGS.points - mean) / np.sqrt(
        np.average((TRAIN.points - mean) ** 2, 0, TRAIN.shares())
    )
    if name == "marginal":
        bags = zip(*(np.split(a, BAGS.offsets[1:-1]) for a in (points, BAGS.weights)), strict=True)
        cells = np.array([np.ravel([cell_averages(x, w, 20) for x in bag.T]) for bag, w in bags])
        return np.sqrt(cdist(cells, cells[:150], "cityblock") / cells.shape[1])
    shares = BAGS.shares() * (np.repeat(np.arange(170), BAGS.sizes) == np.arange(170)[:, None])
    inner = shares @ np.exp(-cdist(points, points, "sqeuclidean") / 2) @ shares.T
    return np.sqrt(np.maximum(inner.diagonal()[:, None] + inner.diagonal() - 2 * inner, 0))[:, :150]


@pytest.fixture(scope="module", params=EMBEDDINGS)
def case(request):
    matrix = np.exp(-distances(request.param) / 2)
    return EMBEDDINGS[request.param], dense_predictions(matrix[:150], matrix[150:], LABELS, 1e-4)


def filled(folder, **compute):
    study = Study(folder / "study", **compute)
    study.add(long_table(TRAIN, y=LABELS), weight="w", target="y")
    return study


@pytest.mark.parametrize("where", ["process", "cluster"])
@pytest.mark.parametrize("gram", ["memory", "disk", "recompute"])
def test_every_embedding_and_tile_source(case, gram, where, tmp_path, request):
    embedding, expected = case
    compute = (
        {"client": request.getfixturevalue("client")} if where == "cluster" else {"workers": 0}
    )
    study = filled(tmp_path, **compute)
    result = study.fit(embedding, gram=gram, block_size=40, preconditioner_rank=30, **FIXED)
    assert (result.settings["gram"], result.computed["tiles"]) == (gram, 10)
    assert (tmp_path / "study" / "tiles").exists() == (gram != "recompute")
    assert relative_error(study.predict(long_table(TEST))["y"], expected, Y) < 1e-5


def test_float32_tiles(case, tmp_path):
    study = filled(tmp_path)
    assert (
        study.fit(case[0], precision="float32", block_size=40, **FIXED).settings["precision"]
        == "float32"
    )
    assert relative_error(study.predict(long_table(TEST))["y"], case[1], Y) < 1e-4


def test_l1_distances_come_out_as_a_gram_matrix_and_as_nystrom_features(tmp_path):
    study = filled(tmp_path)
    study.fit(EMBEDDINGS["marginal"], **FIXED)
    expected, features = distances("marginal")[:150] ** 2, np.asarray(study.embeddings())
    np.testing.assert_allclose(study.gram(distances=True), expected, atol=1e-6)
    np.testing.assert_allclose(cdist(features, features, "sqeuclidean"), expected, atol=1e-6)
    with pytest.raises(InputError, match="no Euclidean vectors"):
        BagTransformer("marginal").fit_transform(TRAIN)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("kernel", [*KERNELS, "linear"])
def test_every_outer_kernel(kernel, intercept):
    vectors = BagTransformer(EMBEDDINGS["sliced"]).fit(TRAIN).transform(BAGS)
    centred = (vectors - vectors[:150].mean(axis=0)) / 1.5
    matrix = (
        centred @ centred[:150].T
        if kernel == "linear"
        else kernel_matrix(kernel, 1.5, vectors, vectors[:150])
    )
    model = DistributionRegressor(EMBEDDINGS["sliced"], kernel, 1.5, 1e-3, fit_intercept=intercept)
    expected = dense_predictions(matrix[:150], matrix[150:], LABELS, 1e-3, intercept)
    assert relative_error(model.fit(TRAIN, LABELS).predict(TEST), expected, Y) < 1e-6


@pytest.mark.parametrize("embedding", ["auto", "sinkhorn", "sliced-w1", "marginal"])
def test_the_estimator_the_commands_and_the_model_file_agree(embedding, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    long_table(TRAIN, y=LABELS).sample(frac=1, random_state=0).to_csv("train.csv", index=False)
    long_table(TEST).to_parquet("new.parquet")
    for line in [
        "add study train.csv --weight w --target y",
        f"fit study --embedding {embedding}",
        "predict study new.parquet -o first.csv",
        "export study -o model.zip",
        "predict model.zip new.parquet -o second.parquet",
    ]:
        assert execute(line.split()) == 0
    expected = DistributionRegressor(embedding).fit(TRAIN, LABELS).predict(TEST)
    loaded = DistributionRegressor.load("model.zip").predict(TEST)
    for predicted in (
        pd.read_csv("first.csv")["y"],
        pd.read_parquet("second.parquet")["y"],
        loaded,
    ):
        assert relative_error(predicted, expected, Y) < 1e-4


def test_targets_that_label_different_bags_are_each_solved_on_their_own(tmp_path):
    other = np.where(np.arange(150) % 3, np.nan, -LABELS)
    study = Study(tmp_path / "study")
    with pytest.warns(DistregWarning, match="100 bags"):
        study.add(long_table(TRAIN, y=LABELS, other=other), weight="w", target=["y", "other"])
    study.fit(EMBEDDINGS["sliced"], block_size=40, **FIXED)
    matrix, predicted = np.exp(-distances("sliced") / 2), study.predict(long_table(TEST))
    expected = dense_predictions(matrix[:150:3, ::3], matrix[150:, ::3], other[::3], 1e-4)
    assert relative_error(predicted["other"], expected, Y) < 1e-6


def test_embeddings_and_gram_come_out_with_their_ids(tmp_path):
    study = filled(tmp_path)
    study.fit(EMBEDDINGS["sliced"], **FIXED)
    study.remove("b0")
    vectors = BagTransformer(EMBEDDINGS["sliced"]).fit_transform(TRAIN)[1:]
    embeddings, gram = study.embeddings(), study.gram()
    assert embeddings.ids.tolist() == gram.ids.tolist() == TRAIN.ids[1:].tolist()
    np.testing.assert_allclose(embeddings, vectors, atol=1e-6)
    np.testing.assert_allclose(gram, kernel_matrix("laplace", 2, vectors, vectors), atol=1e-6)
    np.testing.assert_allclose(study.gram(distances=True), cdist(vectors, vectors) ** 2, atol=1e-5)
    study.export(tmp_path / "vectors.csv", embeddings=True)
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "vectors.csv", index_col="bag"), vectors, atol=1e-6
    )
