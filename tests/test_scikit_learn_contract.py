"""The conventions of scikit-learn that pipelines and searches rely on."""

import numpy as np
import pytest
import sklearn
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline

from distreg_dask import (
    BagTransformer,
    DistributionClassifier,
    DistributionRegressor,
    InputError,
    SlicedWasserstein,
)
from tests.examples import gaussian_bags

BAGS, Y = gaussian_bags(60)
SLICED = SlicedWasserstein(n_directions=3, n_quantiles=2)


def test_bags_may_be_called_x():
    model = DistributionRegressor(SLICED).fit(X=BAGS, y=Y)
    np.testing.assert_array_equal(model.predict(X=BAGS), model.predict(bags=BAGS))
    assert model.predict_interval(X=BAGS, level=0.5)[0].shape == (60,)
    assert model.score(X=BAGS, y=Y) > 0.5
    assert DistributionClassifier(SLICED).fit(X=BAGS, y=Y > 1).predict_proba(X=BAGS).shape == (
        60,
        2,
    )
    assert BagTransformer(SLICED).fit(X=BAGS).transform(X=BAGS).shape == (60, 6)
    with pytest.raises(TypeError, match="twice"):
        model.fit(BAGS, X=BAGS)


def test_weights_and_groups_are_routed_to_each_fold():
    weights, groups = np.arange(1, 61), np.arange(60) // 3
    with sklearn.config_context(enable_metadata_routing=True):
        model = DistributionRegressor(SLICED).set_fit_request(sample_weight=True, groups=True)
        assert model.get_metadata_routing().fit.requests == {"sample_weight": True, "groups": True}
        assert not model.get_metadata_routing().predict.requests
        given = {"sample_weight": weights, "groups": groups}
        predicted = cross_val_predict(make_pipeline(model), BAGS, Y, cv=GroupKFold(2), params=given)
    train, test = next(GroupKFold(2).split(Y, groups=groups))
    model.fit(BAGS[train], Y[train], weights[train], groups[train])
    np.testing.assert_allclose(predicted[test], model.predict(BAGS[test]))
    assert model.ridge_ != DistributionRegressor(SLICED).fit(BAGS[train], Y[train]).ridge_


def test_the_transformer_names_its_output_and_can_give_frames():
    pipeline = make_pipeline(BagTransformer(SLICED), Ridge()).set_output(transform="pandas")
    names = [f"sliced{index}" for index in range(6)]
    assert pipeline.fit(BAGS, Y)[-1].feature_names_in_.tolist() == names
    assert pipeline[:-1].get_feature_names_out().tolist() == names
    frame = pipeline[0].transform(BAGS)
    np.testing.assert_array_equal(frame, BagTransformer(SLICED).fit_transform(BAGS))


def test_the_classifier_refuses_continuous_labels_but_not_whole_numbers():
    with pytest.raises(InputError, match="Unknown label type: y is continuous"):
        DistributionClassifier(SLICED).fit(BAGS, Y)
    assert DistributionClassifier(SLICED).fit(BAGS, (Y > 1) * 1.0).classes_.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sample_weight": [1, 2]}, r"sample_weight has shape \(2,\)"),
        ({"sample_weight": [1] * 59 + [-2]}, "sample_weight is -2 for bag 'b59'"),
        ({"sample_weight": [0] * 60}, "Fewer than 2 bags"),
        ({"groups": [None] + ["a"] * 59}, "groups is missing for bag 'b0'"),
    ],
)
def test_bad_weights_and_groups_are_named(given, message):
    with pytest.raises(InputError, match=message):
        DistributionRegressor(SLICED).fit(BAGS, Y, **given)
