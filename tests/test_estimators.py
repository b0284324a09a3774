"""scikit-learn's contract, which its own checks skip for input that is not two-dimensional."""

import pickle
import zipfile
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline

from distreg_dask import (
    Bags,
    BagTransformer,
    DistributionClassifier,
    DistributionRegressor,
    InputError,
    SlicedWasserstein,
)
from distreg_dask.core.embeddings import Settings
from distreg_storage.root import new_archive, open_archive
from tests.examples import gaussian_bags

BAGS, Y = gaussian_bags(80, weighted=True)
SLICED = SlicedWasserstein(n_directions=8, n_quantiles=8)


@pytest.mark.parametrize("kind", [DistributionRegressor, DistributionClassifier, BagTransformer])
def test_parameters_survive_cloning_fitting_and_pickling(kind):
    estimator = clone(kind(SLICED)).set_params(embedding__n_directions=3)
    use = "transform" if kind is BagTransformer else "predict"
    with pytest.raises(NotFittedError):
        getattr(estimator, use)(BAGS)
    before = repr(estimator.get_params())
    assert estimator.fit(BAGS, Y > 1) is estimator
    assert (repr(estimator.get_params()), SLICED.n_directions) == (before, 8)
    copy = pickle.loads(pickle.dumps(estimator))
    np.testing.assert_array_equal(getattr(copy, use)(BAGS), getattr(estimator, use)(BAGS))
    assert is_regressor(estimator) == (kind is DistributionRegressor)
    assert is_classifier(estimator) == (kind is DistributionClassifier)


def test_cross_validation_keeps_the_weights():
    model = DistributionRegressor(SLICED)
    expected = [clone(model).fit(BAGS[a], Y[a]).score(BAGS[b], Y[b]) for a, b in KFold(3).split(Y)]
    np.testing.assert_allclose(cross_val_score(model, BAGS, Y, cv=3), expected)
    assert not np.allclose(cross_val_score(model, list(BAGS), Y, cv=3), expected)


def test_grid_search_and_pipelines():
    grid = {"embedding__n_directions": [1, 16], "ridge": np.array([1e-3, 10.0])}
    search = GridSearchCV(DistributionRegressor(SLICED), grid, cv=3).fit(BAGS, Y)
    assert search.best_params_ == {"embedding__n_directions": 16, "ridge": 1e-3}
    assert cross_val_score(make_pipeline(BagTransformer(SLICED), Ridge(0.1)), BAGS, Y).mean() > 0.5


def test_the_default_is_a_good_fit():
    bags, labels = gaussian_bags(300, sizes=(40, 80))
    assert (
        DistributionRegressor().fit(bags[:200], labels[:200]).score(bags[200:], labels[200:]) > 0.9
    )


def test_predictions_have_the_shape_of_the_labels(tmp_path):
    for labels in (Y, Y[:, None], pd.DataFrame({"a": Y, "b": -Y})):
        model = DistributionRegressor(SLICED).fit(BAGS, labels)
        lower, upper = model.predict_interval(BAGS, 0.8)
        assert model.predict(BAGS).shape == lower.shape == labels.shape
        assert ((lower < model.predict(BAGS)) & (model.predict(BAGS) < upper)).all()
        for _ in range(2):
            model.save(tmp_path / "model.zip")
            model = DistributionRegressor.load(tmp_path / "model.zip")
            assert model.predict(BAGS).shape == labels.shape


def test_resampled_bags_may_repeat():
    rows = np.array([0, 0, 1, 2, 3, 3])
    predicted = DistributionRegressor(SLICED).fit(BAGS[rows], Y[rows]).predict(BAGS[rows])
    assert (len(predicted), predicted[0]) == (6, predicted[1])


@pytest.mark.parametrize(
    "classes", [[2, 10, 33], ["x", "b", "a"], [0.5, 1.0, -1.0], [True, False, False]]
)
def test_classes_keep_their_type_and_their_columns(classes, tmp_path):
    labels = np.array(classes)[np.digitize(Y, np.quantile(Y, [1 / 3, 2 / 3]))]
    model = DistributionClassifier(SLICED).fit(BAGS, labels)
    model.save(tmp_path / "model.zip")
    loaded = DistributionClassifier.load(tmp_path / "model.zip")
    assert model.classes_.tolist() == loaded.classes_.tolist() == sorted(set(classes))
    assert np.mean(model.predict(BAGS) == labels) > 0.75
    np.testing.assert_allclose(loaded.predict_proba(BAGS), model.predict_proba(BAGS))
    np.testing.assert_allclose(model.predict_proba(BAGS).sum(axis=1), 1)
    with pytest.raises(InputError, match=r"DistributionClassifier\.load"):
        DistributionRegressor.load(tmp_path / "model.zip")


@pytest.mark.parametrize("embedding", ["auto", SLICED])
def test_covariates_are_one_more_view(embedding):
    age = np.random.default_rng(0).normal(50, 10, 80)
    bags = Bags.from_arrays(list(BAGS), covariates={"age": age, "site": ["a", "b"] * 40})
    labels = Y + age / 5
    model = DistributionRegressor(embedding).fit(bags[:60], labels[:60])
    assert model.score(bags[60:], labels[60:]) > 0.9
    with pytest.raises(InputError, match="age"):
        model.predict(list(BAGS))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (Y[:5], "80 bags but 5 labels"),
        (np.r_[Y[:-1], np.inf], "bag 'b79'"),
        (["a"] * 80, "Classifier"),
        (Y * 1e-170, "other units"),
    ],
)
def test_bad_labels(labels, message):
    with pytest.raises(InputError, match=message):
        DistributionRegressor(SLICED).fit(BAGS, labels)


def test_a_wrong_dimension_at_prediction():
    for estimator, use in (
        (DistributionRegressor(SLICED), "predict"),
        (BagTransformer(), "transform"),
    ):
        with pytest.raises(InputError, match=r"3.*2|2.*3"):
            getattr(estimator.fit(BAGS, Y), use)([np.zeros((4, 3))])


@dataclass(eq=False)
class Moment(Settings):
    name: ClassVar[str] = "moment"
    power: int = 1

    def fit(self, sample, rng):
        return {"centre": sample.mean}

    def transform(self, bags, state):
        terms = bags.shares()[:, None] * (bags.points - state["centre"]) ** self.power
        return np.add.reduceat(terms, bags.offsets[:-1])


def test_an_embedding_of_ones_own_is_saved_by_name_with_its_arguments(tmp_path):
    model = DistributionRegressor(Moment(power=2)).fit(BAGS, Y)
    model.save(tmp_path / "model.zip")
    loaded = DistributionRegressor.load(tmp_path / "model.zip")
    assert loaded.embedding.power == 2
    np.testing.assert_allclose(loaded.predict(BAGS), model.predict(BAGS))
    assert b"test_estimators" not in (tmp_path / "model.zip").read_bytes()


class TestModelFiles:
    @pytest.fixture(scope="class")
    @classmethod
    def saved(cls, tmp_path_factory):
        path = tmp_path_factory.mktemp("model") / "model.zip"
        model = DistributionRegressor(SlicedWasserstein(2, 2)).fit(BAGS[:10], Y[:10])
        model.save(path)
        return path, model.predict(BAGS)

    @settings(max_examples=150)
    @given(st.floats(0, 1, exclude_max=True), st.integers(0, 8))
    def test_a_cut_or_flipped_file_is_refused_or_right(self, saved, place, bit):
        path, expected = saved
        data = bytearray(path.read_bytes())
        at = int(place * len(data))
        data[at] ^= (1 << bit) % 256
        path.with_name("mangled.zip").write_bytes(data[:at] if bit == 8 else data)
        try:
            predicted = DistributionRegressor.load(path.with_name("mangled.zip")).predict(BAGS)
        except InputError as error:
            predicted = expected if "mangled.zip" in str(error) else None
        np.testing.assert_array_equal(predicted, expected)

    def test_members_are_never_extracted(self, saved, tmp_path):
        path = tmp_path / "inner" / "model.zip"
        path.parent.mkdir()
        path.write_bytes(saved[0].read_bytes())
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("../escaped.txt", "text")
        np.testing.assert_array_equal(DistributionRegressor.load(path).predict(BAGS), saved[1])
        assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]

    @pytest.mark.parametrize("embedding", ["sliced", "mean", "sinkhorn", "exact"])
    def test_arrays_that_do_not_fit_are_refused_even_with_good_checksums(self, embedding, tmp_path):
        DistributionRegressor(embedding).fit(BAGS[:10], Y[:10]).save(tmp_path / "good.zip")
        with open(tmp_path / "good.zip", "rb") as file, open_archive(file, "good", "model") as good:
            entry = good.read("models/00000001.json")
            keys = [entry["fit"], *good.children(good.children("embeddings")[0])]
            objects = {key: (good.get(key), good.attributes(key)) for key in keys}
        harmless = ("held_out", "calibration", "trained")
        arrays_to_cut = [
            (key, name)
            for key, (arrays, _) in objects.items()
            for name, array in arrays.items()
            if array.size > 1 and not name.startswith(harmless)
        ]
        assert len(arrays_to_cut) >= 7
        for cut_key, name in arrays_to_cut:
            with open(tmp_path / "bad.zip", "wb") as file, new_archive(file, "model") as bad:
                bad.write("models/00000001.json", entry)
                for key, (arrays, about) in objects.items():
                    bad.put(
                        key, arrays | ({name: arrays[name][:-1]} if key == cut_key else {}), about
                    )
            with pytest.raises(InputError, match="not a sound model"):
                DistributionRegressor.load(tmp_path / "bad.zip")

    def test_a_pickle_is_not_a_model(self, tmp_path):
        (tmp_path / "model.pkl").write_bytes(pickle.dumps({"a": 1}))
        with pytest.raises(InputError, match="not a distreg model"):
            DistributionRegressor.load(tmp_path / "model.pkl")


@pytest.mark.parametrize("seed", range(3))
def test_labels_that_vary_quickly_are_not_taken_for_noise(seed):
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=300)
    bags, labels = rng.normal(centres[:, None, None], 0.01, (300, 20, 1)), np.sin(40 * centres)
    model = DistributionRegressor().fit(bags[:200], labels[:200])
    assert model.score(bags[200:], labels[200:]) > 0.7
