"""Columns whose names collide, and data that outgrows what was frozen."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from distreg_dask import Bags, DistregWarning, DistributionRegressor, InputError, Study
from distreg_dask.cli import execute
from distreg_dask.pipeline.fit import holdout
from tests.examples import gaussian_bags, long_table

BAGS, Y = gaussian_bags(60)
FRAME = long_table(BAGS, y=Y)


@pytest.fixture
def study(tmp_path):
    study = Study(tmp_path / "study")
    study.add(FRAME, target="y")
    return study


def test_features_and_covariates_may_share_the_name_of_the_labels():
    noise = np.random.default_rng(0).normal(size=60)

    def predictions(name):
        named = Bags.from_frame(long_table(BAGS).rename(columns={"x2": name}))
        described = Bags.from_arrays(list(BAGS), covariates={name: noise})
        return [DistributionRegressor("sliced").fit(b, Y).predict(b) for b in (named, described)]

    np.testing.assert_allclose(predictions("y"), predictions("other"))


def test_labels_left_among_the_features_are_pointed_out():
    with pytest.warns(DistregWarning, match="'y' equals the labels"):
        DistributionRegressor("sliced").fit(Bags.from_frame(FRAME), Y)


def test_output_columns_never_overwrite_one_another(study):
    model = DistributionRegressor("sliced").fit(BAGS, pd.DataFrame({"p": Y, "p_lower": Y + 100}))
    with pytest.raises(InputError, match="p_lower"):
        model.predict_interval(BAGS)
    study.fit("sliced")
    with pytest.raises(InputError, match="--by y"):
        study.predict(FRAME, by="y")


def test_a_text_covariate_must_be_given_and_new_values_are_counted(study):
    table = pd.DataFrame({"bag": BAGS.ids, "age": Y, "region": ["north", "south"] * 30})
    study.add(targets=table, covariate=["age", "region"])
    study.fit("sliced")
    with pytest.raises(InputError, match="region"):
        study.predict(FRAME, targets=table.drop(columns="region"))
    with pytest.warns(DistregWarning, match=r"region=east.* 60 times"):
        study.predict(FRAME, targets=table.assign(region="east"))


def test_a_rare_new_category_is_warned_of_and_a_common_one_is_learnt(tmp_path):
    study = Study(tmp_path / "study")
    study.add(FRAME.assign(kind="old"), target="y")
    study.fit("sliced")
    study.add(FRAME[FRAME["bag"] == "b0"].assign(kind="new"), replace=True)
    with pytest.warns(DistregWarning, match=r"kind=new.*--retune"):
        assert study.fit("sliced").computed["bags_embedded"] == 1
    study.add(FRAME[FRAME["bag"].isin(BAGS.ids[:10])].assign(kind="new"), replace=True)
    assert "'kind' has new categories, which make up 17%" in study.fit("sliced").notes[0]


def test_retuning_under_a_new_setting_is_as_fitting_afresh(study):
    study.fit("sliced")
    retuned = study.fit("sliced", ridge=0.1, retune=True).settings["length_scale"]
    assert retuned == pytest.approx(
        DistributionRegressor("sliced", ridge=0.1).fit(BAGS, Y).length_scale_, rel=1e-4
    )


@pytest.mark.parametrize("embedding", ["auto", "exact"])
def test_views_without_vectors_come_out_as_coordinates(study, embedding):
    assert any(view.startswith("exact") for view in study.fit(embedding).settings["views"])
    vectors = study.embeddings().compute()
    np.testing.assert_allclose(cdist(vectors, vectors) ** 2, study.gram(distances=True), atol=1e-9)


def test_files_to_predict_may_name_their_bags_and_weights_otherwise(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = long_table(gaussian_bags(60, weighted=True)[0]).rename(columns={"bag": "id"})
    bags = Bags.from_frame(frame, bag="id", weight="w")
    model = DistributionRegressor("sliced", random_state=3).fit(bags, Y)
    model.save("model.zip")
    frame.to_csv("new.csv", index=False)
    command = ["predict", "model.zip", "new.csv", "--bag", "id", "--weight", "w", "-o"]
    assert [execute([*command, output]) for output in ("new.csv", "out.csv")] == [2, 0]
    np.testing.assert_allclose(pd.read_csv("out.csv", index_col="id")["y"], model.predict(bags))
    assert DistributionRegressor.load("model.zip").random_state == 3


def test_an_embedding_given_by_name_takes_parameters():
    assert (
        DistributionRegressor("sliced").set_params(embedding__n_directions=4).embedding.n_directions
        == 4
    )
    with pytest.raises(InputError, match="no arguments"):
        DistributionRegressor().set_params(embedding__n_directions=4)


def test_auto_does_without_a_view_that_overflows():
    huge = [bag * 1e9 for bag in BAGS]
    assert (
        DistributionRegressor(standardize=False).fit(huge[:45], Y[:45]).score(huge[45:], Y[45:])
        > 0.4
    )


def test_every_target_has_bags_to_calibrate_on(study, monkeypatch):
    monkeypatch.setattr(holdout, "_LEAVE_ONE_OUT_BAGS", 10)
    monkeypatch.setattr(holdout, "_HELD_OUT_BAGS", 4)
    with pytest.warns(DistregWarning, match="45 bags"):
        study.add(
            targets=pd.DataFrame({"bag": BAGS.ids, "rare": np.where(np.arange(60) < 15, Y, np.nan)})
        )
    study.fit("sliced")
    assert np.isfinite(study.predict(interval=0.8)["rare_upper"]).all()


def test_anchoring_to_the_label_of_other_points_is_pointed_out(study):
    study.fit("sliced")
    with pytest.warns(DistregWarning, match="'b0' are anchored"):
        study.predict(FRAME[1:].assign(side=lambda f: f["x1"] > 0), by="side")
