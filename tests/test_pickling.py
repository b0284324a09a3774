"""A pickled estimator holds plain data, so it still loads after internal modules have moved."""

import copy
import pickle
import pickletools
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from distreg_dask import (
    Bags,
    BagTransformer,
    DistributionClassifier,
    DistributionRegressor,
    MeanEmbedding,
    Sinkhorn,
    SlicedWasserstein,
)
from tests.examples import gaussian_bags

BAGS, Y = gaussian_bags(30, weighted=True)
SLICED = SlicedWasserstein(directions=np.array([[1.0, 0.0], [0.6, 0.8]]), levels=(0.25, 0.75))
KINDS = [DistributionRegressor, DistributionClassifier, BagTransformer]
STABLE_MODULES = {"distreg_dask", "distreg_dask.estimator", "distreg_dask.transformer", "builtins"}


def modules_named_by(thing):
    """List the modules that loading a pickle imports. Protocol 3 spells out each in one opcode."""
    operations = pickletools.genops(pickle.dumps(thing, protocol=3))
    return {argument.split()[0] for opcode, argument, _ in operations if opcode.name == "GLOBAL"}


def assert_names_only_stable_modules(estimator):
    modules = modules_named_by(estimator)
    assert type(estimator).__module__ in modules
    assert {name for name in modules if name.partition(".")[0] != "numpy"} <= STABLE_MODULES


def round_trip(thing):
    return pickle.loads(pickle.dumps(thing))


def apply(estimator, bags=BAGS):
    method = next(m for m in ("transform", "predict_proba", "predict") if hasattr(estimator, m))
    return getattr(estimator, method)(bags)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "embedding", ["sliced", SLICED, MeanEmbedding(n_features=8), Sinkhorn(n_reference=4)]
)
def test_a_fitted_estimator_names_no_internal_module_and_gives_the_same_results(kind, embedding):
    estimator = kind(embedding, random_state=np.random.RandomState(0)).fit(BAGS, Y > 1)
    attributes = set(vars(estimator))
    assert_names_only_stable_modules(estimator)
    for duplicate in (round_trip(round_trip(estimator)), copy.deepcopy(estimator)):
        np.testing.assert_array_equal(apply(duplicate), apply(estimator))
        assert repr(duplicate.embedding) == repr(embedding)
        assert set(vars(duplicate)) == set(vars(estimator)) == attributes


@pytest.mark.parametrize("embedding", ["auto", "exact"])
def test_chosen_views_covariates_intervals_and_the_labels_shape_survive(embedding, tmp_path):
    bags = Bags.from_arrays(list(BAGS), covariates={"age": Y, "site": ["a", "b"] * 15})
    model = DistributionRegressor(embedding).fit(bags, Y[:, None])
    assert_names_only_stable_modules(model)
    loaded = round_trip(model)
    np.testing.assert_array_equal(loaded.predict_interval(bags), model.predict_interval(bags))
    assert (loaded.views_, loaded.solver_) == (model.views_, model.solver_)
    loaded.save(tmp_path / "model.zip")
    assert DistributionRegressor.load(tmp_path / "model.zip").predict(bags).shape == (30, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_an_unfitted_estimator_stays_unfitted_with_its_parameters_unchecked(kind):
    estimator = kind(SlicedWasserstein(n_directions={"not", "valid"}), standardize=False)
    assert_names_only_stable_modules(estimator)
    loaded = round_trip(estimator)
    assert (loaded.embedding.n_directions, loaded.standardize) == ({"not", "valid"}, False)
    with pytest.raises(NotFittedError):
        apply(loaded)


@pytest.mark.parametrize("kind", KINDS)
def test_attributes_and_parameters_that_were_set_after_fitting_survive(kind):
    estimator = kind(SLICED).fit(BAGS, Y > 1)
    expected = apply(estimator)
    estimator.set_params(embedding="mean").note = {"owner": "lab"}
    loaded = round_trip(estimator)
    assert (loaded.embedding, loaded.note) == ("mean", {"owner": "lab"})
    np.testing.assert_array_equal(apply(loaded), expected)
    with pytest.raises(NotFittedError):
        apply(clone(loaded))


@pytest.mark.parametrize(
    "classes", [np.array(["1", "2"]), np.array([1, 2], np.uint8), np.array([1.0, 2.0], np.float32)]
)
def test_classes_keep_a_type_that_their_text_does_not_show(classes):
    model = DistributionClassifier(SLICED).fit(BAGS, classes[(Y > 1).astype(int)])
    np.testing.assert_array_equal(round_trip(model).classes_, classes, strict=True)
    np.testing.assert_array_equal(round_trip(model).predict(BAGS), model.predict(BAGS), strict=True)


@dataclass(eq=False)
class Doubled(SlicedWasserstein):
    name = "scaled"

    def transform(self, bags, state):
        return 2 * super().transform(bags, state)


@dataclass(eq=False)
class Tripled(SlicedWasserstein):
    name = "scaled"

    def transform(self, bags, state):
        return 3 * super().transform(bags, state)


def test_a_pickle_keeps_its_own_class_when_another_has_taken_the_name():
    transformers = [BagTransformer(kind(4, 4)).fit(BAGS) for kind in (Doubled, Tripled)]
    pickles = [pickle.dumps(transformer) for transformer in transformers]
    for transformer, data in zip(transformers, pickles, strict=True):
        np.testing.assert_array_equal(apply(pickle.loads(data)), apply(transformer))


OWN_EMBEDDING = """
from dataclasses import dataclass
import numpy as np
from distreg_dask.core.embeddings import Settings

@dataclass(eq=False)
class Power(Settings):
    name = "power"
    power: int = 1

    def fit(self, sample, rng):
        return {"centre": sample.mean}

    def transform(self, bags, state):
        terms = bags.shares()[:, None] * (bags.points - state["centre"]) ** self.power
        return np.add.reduceat(terms, bags.offsets[:-1])
"""
IN_WORKERS = """
from joblib import Parallel, delayed
from distreg_dask import BagTransformer, DistributionRegressor

bags = np.random.default_rng(0).normal(size=(20, 10, 2))
labels = bags.var(axis=(1, 2))
regressor = DistributionRegressor(Power(2)).fit(bags, labels)
transformer = BagTransformer(Power(2)).fit(bags)
uses = [regressor.predict, transformer.transform]
with Parallel(n_jobs=2) as parallel:
    for use, result in zip(uses, parallel(delayed(use)(bags) for use in uses)):
        np.testing.assert_allclose(result, use(bags))
    (returned,) = parallel([delayed(DistributionRegressor(Power(2)).fit)(bags, labels)])
np.testing.assert_allclose(returned.predict(bags), regressor.predict(bags))
"""


@pytest.mark.parametrize(
    "definition", ["from own import Power, np", OWN_EMBEDDING], ids=["module", "script"]
)
def test_a_users_unregistered_embedding_goes_to_joblibs_workers_and_back(definition, tmp_path):
    (tmp_path / "own.py").write_text(OWN_EMBEDDING)
    (tmp_path / "script.py").write_text(definition + IN_WORKERS)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
