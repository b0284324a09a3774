"""What every embedding and view promises."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import GridSearchCV

from distreg_dask.core.embeddings import (
    Aggregates,
    Embedding,
    ExactMeanEmbedding,
    Location,
    MarginalWasserstein,
    MeanEmbedding,
    Shape,
    Sinkhorn,
    SlicedW1,
    SlicedWasserstein,
    Spread,
    embedding_class,
)
from distreg_dask.core.hilbert import L1Coordinates, Measures
from distreg_dask.errors import InputError
from tests.core.embeddings.oracles import embed, fit, make_bags, pairwise

EMBEDDINGS = [
    SlicedWasserstein(n_directions=19, n_quantiles=7),
    SlicedWasserstein(n_directions=3, levels=[0, 0.2, 0.5, 1]),
    SlicedW1(n_directions=19, n_quantiles=7),
    MarginalWasserstein(n_quantiles=5),
    Sinkhorn(n_reference=12),
    Sinkhorn(n_reference=5, reference="uniform"),
    Sinkhorn(epsilon=0.5, n_reference=12, solver="pot"),
    MeanEmbedding(n_features=50),
    MeanEmbedding(kernel="laplace", n_features=33),
    MeanEmbedding(kernel="linear"),
    ExactMeanEmbedding(),
    ExactMeanEmbedding(kernel="laplace"),
    Location(),
    Aggregates(),
    Spread(n_directions=5),
    Shape(n_directions=5, n_quantiles=6),
]
every_embedding = pytest.mark.parametrize("embedding", EMBEDDINGS, ids=lambda each: each.name)


def distances(embedded):
    if isinstance(embedded, L1Coordinates):
        return embedded.squared_distances(embedded, np.float64)  # It is in the points' units.
    if isinstance(embedded, Measures):
        return np.sqrt(embedded.squared_distances(embedded, np.float64))
    return np.sqrt(pairwise(embedded, embedded))


def assert_all_alike(embedding, arrays, weights):
    assert distances(embed(embedding, make_bags(arrays, weights))).max() < 1e-5


@every_embedding
def test_a_point_of_zero_weight_is_ignored(embedding):
    assert_all_alike(embedding, [[0, 5, 1], [0, 1]], [[0.5, 0, 0.5], [1, 1]])


@every_embedding
@pytest.mark.parametrize("weights", [[0, 0], [2, -1]])
def test_unusable_weights_are_refused_by_name(embedding, weights):
    with pytest.raises(InputError, match="'bag1'"):
        embed(embedding, make_bags([[0, 1], [2, 3]], [[1, 1], weights]))


@every_embedding
@given(seed=st.integers(0, 2**32), size=st.integers(1, 150), dim=st.integers(1, 5))
def test_order_repeats_and_the_scale_of_weights_do_not_matter(embedding, seed, size, dim):
    rng = np.random.default_rng(seed)
    points, counts = rng.normal(size=(size, dim)), rng.integers(1, 4, size)
    order, repeated = rng.permutation(size), np.repeat(points, counts, axis=0)
    assert_all_alike(
        embedding,
        [points, points[order], points, repeated],
        [counts, counts[order], counts * 1e-7, np.ones(len(repeated))],
    )


@every_embedding
@pytest.mark.parametrize("weights", [np.full(5, 0.2, np.float32), np.full(5, 3)])
def test_equal_weights_of_any_type_are_no_weights(embedding, weights):
    bags = make_bags([np.random.default_rng(0).normal(size=(5, 2))])
    plain, weighted = embed(embedding, bags), embed(embedding, replace(bags, weights=weights))
    if not isinstance(plain, np.ndarray):
        assert plain.squared_distances(weighted, np.float64) == 0
    else:
        np.testing.assert_allclose(weighted, plain, atol=1e-12)


@every_embedding
def test_a_bag_does_not_depend_on_its_neighbours(embedding):
    rng = np.random.default_rng(1)
    bags = make_bags([rng.normal(size=(size, 3)) for size in (70, 1, 9, 200, 2)])
    state = fit(embedding, bags)
    together = embedding.transform(bags, state)
    for index in range(len(bags)):
        alone = embedding.transform(bags[index : index + 1], state)
        if not isinstance(alone, np.ndarray):
            assert alone.squared_distances(together, np.float64)[0, index] == 0
        else:
            assert together.dtype == np.float64
            np.testing.assert_array_equal(alone[0], together[index])


@every_embedding
@pytest.mark.parametrize("offset", [500, 1e7])
def test_bags_far_from_the_origin_lose_nothing(embedding, offset):
    stack = np.random.default_rng(2).random((6, 40, 2))
    near, far = (distances(embed(embedding, make_bags(stack + shift))) for shift in (0, offset))
    np.testing.assert_allclose(far, near, rtol=1e-5)


@every_embedding
def test_identical_points_give_finite_identical_embeddings(embedding):
    bags = make_bags([np.full((size, 2), 0.1) for size in (4, 4, 4)])
    assert distances(embed(embedding, bags)).max() == 0


@every_embedding
def test_no_bags_give_no_rows(embedding):
    bags = make_bags([np.eye(3)])
    assert len(embedding.transform(bags[:0], fit(embedding, bags))) == 0


@every_embedding
def test_settings_and_state_survive_storage(embedding):
    bags = make_bags(np.random.default_rng(3).normal(size=(3, 20, 2)))
    state = fit(embedding, bags)
    assert all(array.dtype.kind in "fi" for array in state.values())
    restored = embedding_class(embedding.name)(**json.loads(json.dumps(embedding.get_params())))
    for copy in (restored, clone(embedding), pickle.loads(pickle.dumps(embedding))):
        assert isinstance(copy, Embedding)
        np.testing.assert_array_equal(
            distances(copy.transform(bags, state)), distances(embedding.transform(bags, state))
        )


@pytest.mark.parametrize(
    "name", ["sliced", "sinkhorn", "mean", "exact", "spread", "shape", "marginal"]
)
def test_the_wrong_number_of_columns_is_refused(name):
    embedding = embedding_class(name)()
    with pytest.raises(InputError, match="2 columns, but these have 3"):
        embedding.transform(make_bags([np.eye(3)]), fit(embedding, make_bags([np.eye(2)])))


@pytest.mark.parametrize(
    ("embedding", "message"),
    [
        (SlicedWasserstein(n_directions=0), "n_directions must be a whole number.*not 0"),
        (SlicedWasserstein(n_quantiles=2.5), "n_quantiles.*not 2.5"),
        (SlicedWasserstein(n_quantiles=True), "n_quantiles.*not True"),
        (SlicedWasserstein(directions=[[1, 0, 0]]), r"shape \(any, 2\), not \(1, 3\)"),
        (SlicedWasserstein(directions=[[1, 0], [1]]), "directions must be an array"),
        (SlicedWasserstein(directions=[[np.nan, 0]]), "finite"),
        (SlicedWasserstein(levels=[0.5, 1.5]), "levels must be increasing numbers from 0 to 1"),
        (SlicedWasserstein(levels=[0.5, 0.1]), "levels"),
        (MeanEmbedding(kernel="gausian"), "Did you mean 'gaussian'"),
        (MeanEmbedding(bandwidth=-1), "bandwidth must be a positive"),
        (ExactMeanEmbedding(bandwidth="wide"), "not 'wide'.*'auto'"),
        (Sinkhorn(epsilon=np.inf), "epsilon"),
        (Sinkhorn(max_iterations=0), "max_iterations"),
        (Sinkhorn(solver="ott"), "solver must be 'newton' or 'pot', not 'ott'"),
        (Sinkhorn(solver=None), "solver must be 'newton' or 'pot', not None"),
        (Sinkhorn(reference="unifrom"), "Did you mean 'uniform'"),
        (Sinkhorn(reference_weights=[1, 2]), "reference points too"),
        (Sinkhorn(reference=np.eye(2), reference_weights=[1]), "2 numbers"),
        (Sinkhorn(reference=np.eye(2), reference_weights=[2, -1]), "none negative"),
    ],
)
def test_bad_settings_name_the_rule_and_the_value(embedding, message):
    with pytest.raises(InputError, match=message):
        fit(embedding, make_bags([np.eye(2)]))


def test_an_unknown_setting_suggests_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'n_directions'"):
        SlicedWasserstein().set_params(n_direction=3)


def test_a_grid_search_reaches_the_settings():
    class Holder(BaseEstimator):
        def __init__(self, embedding):
            self.embedding = embedding

        def fit(self, x):
            return self

        def score(self, x):
            return -abs(self.embedding.n_directions - 3)

    holder = Holder(SlicedWasserstein(directions=np.eye(2)))
    search = GridSearchCV(holder, {"embedding__n_directions": [2, 3, 4]}, cv=2).fit(np.eye(4))
    assert search.best_estimator_.embedding.n_directions == 3
    assert holder.embedding.n_directions == 64


def test_importing_loads_neither_scikit_learn_nor_pot():
    code = "import sys, distreg_dask.core.embeddings; print({'ot', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_an_installed_package_adds_embeddings(tmp_path, monkeypatch):
    (tmp_path / "own_embedding.py").write_text(
        "from distreg_dask.core.embeddings import Location\n"
        "class Own(Location):\n    name = 'own'\n"
        "class Marginal(Location):\n    name = 'marginal'\n"
    )
    record = tmp_path / "own_embedding-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: own-embedding\nVersion: 1\n")
    (record / "entry_points.txt").write_text(
        "[distreg.embeddings]\nown = own_embedding:Own\nmarginal = own_embedding:Marginal\n"
        "misnamed = own_embedding:Own\nbroken = own_embedding:Missing\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert embedding_class("own").__name__ == "Own"
    assert embedding_class("marginal").__name__ == "Marginal"
    for name, message in [
        ("misnamed", "is not an embedding"),
        ("broken", "cannot be loaded"),
        ("slised", "Did you mean 'sliced'"),
    ]:
        with pytest.raises(InputError, match=message):
            embedding_class(name)
