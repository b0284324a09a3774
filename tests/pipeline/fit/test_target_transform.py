"""Fitting a function of the labels, and labels that are wild."""

import numpy as np
import pandas as pd
import pytest

from distreg_dask import DistributionRegressor, InputError, SlicedWasserstein, Study
from distreg_dask.core.tails import clip_wild_labels
from tests.commands import attempt, distreg
from tests.examples import gaussian_bags, long_table

BAGS, SCORES = gaussian_bags(260)
SCORES = 2 * (SCORES + 1)
SLICED = SlicedWasserstein(n_directions=4, n_quantiles=4)
NEW = long_table(BAGS[200:])
INVERSES = {"log": np.exp, "log1p": np.expm1, "sqrt": np.square, "arcsinh": np.sinh}


def filled(folder, **labels):
    study = Study(folder, workers=0)
    study.add(long_table(BAGS[:200], **{k: v[:200] for k, v in labels.items()}), target=[*labels])
    return study


@pytest.mark.parametrize("solver", ["exact", "local"])
@pytest.mark.parametrize("name", INVERSES)
def test_predictions_and_intervals_are_the_inverse_of_a_fit_to_transformed_labels(
    name, solver, tmp_path
):
    inverse = INVERSES[name]
    plain, study = filled(tmp_path / "a", y=SCORES), filled(tmp_path / "b", y=inverse(SCORES))
    plain.fit(SLICED, solver=solver)
    result = study.fit(SLICED, solver=solver, target_transform=name)
    assert result.settings["target_transform"] == {"y": name}
    expected, found = (each.predict(NEW, interval=0.8) for each in (plain, study))
    for column in ("y", "y_lower", "y_upper"):
        scores = expected[column].clip(lower=0 if name == "sqrt" else None)
        np.testing.assert_allclose(found[column], inverse(scores), rtol=1e-5)
    study.export(tmp_path / "model")
    loaded = DistributionRegressor.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict(BAGS[200:]), found["y"])


def test_scores_are_in_the_targets_own_units(tmp_path):
    y = np.exp(SCORES)
    study = filled(tmp_path / "study", y=y)
    result = study.evaluate(SLICED, target_transform="log", output=tmp_path / "folds.parquet")
    folds, scores = pd.read_parquet(tmp_path / "folds.parquet"), result.scores["y"]
    assert folds["y_actual"].tolist() == y[:200].tolist()
    assert scores["model"]["rmse"] == pytest.approx(((folds.y - y[:200]) ** 2).mean() ** 0.5)
    assert scores["model"]["coverage"] == pytest.approx(0.9, abs=0.07)
    assert scores["constant"]["rmse"] == pytest.approx(y[:200].std(), rel=0.02)
    assert min(scores[name]["r2"] for name in ("model", "bag_mean", "boosted_trees")) > 0
    held_out = study.fit(SLICED, target_transform="log").held_out["y"]
    assert held_out["rmse"] == pytest.approx(scores["model"]["rmse"], rel=0.25)


def test_a_change_of_transform_makes_the_choices_again(tmp_path):
    study = filled(tmp_path / "a", y=np.exp(SCORES))
    study.fit()
    printed = attempt(f"fit {study.location} --target-transform log")[1]
    assert "log of y" in printed
    fresh = filled(tmp_path / "b", y=np.exp(SCORES))
    fresh.fit(target_transform="log")
    np.testing.assert_allclose(study.predict(NEW)["y"], fresh.predict(NEW)["y"], rtol=1e-6)
    assert not distreg(f"fit {study.location} --like 2")["created"]


def test_each_target_may_have_its_own_and_the_range_is_in_its_units(tmp_path):
    study = filled(tmp_path, y=np.exp(SCORES), z=-SCORES)
    study.fit(SLICED, target_transform={"y": "log"}, range={"y": (0, 200)})
    table = study.predict(NEW)
    assert table["y"].max() == 200
    np.testing.assert_allclose(np.log(table["y"]), (-table["z"]).clip(upper=np.log(200)))


def test_subgroups_are_anchored_on_the_transformed_scale(tmp_path):
    frame = long_table(BAGS[:200], y=np.exp(SCORES[:200]))
    study = Study(tmp_path, workers=0)
    study.add(frame, target="y")
    study.fit(SLICED, target_transform="log", range=(0, 1e9))
    table = study.predict(frame.assign(all="one"), by="all")
    np.testing.assert_allclose(table["y"], np.exp(SCORES[:200]))
    assert not table["extrapolation"].any()


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ("log", r"'y' has no log in 1 bag \('b7'\).*down to 0.*log1p"),
        ({"w": "log"}, "names 'w', which is not a numeric target"),
        ("cube", "regression.target_transform is 'cube'"),
    ],
)
def test_a_transform_that_cannot_be_applied_is_refused(transform, message, tmp_path):
    study = filled(tmp_path, y=np.where(np.arange(260) == 7, 0, np.exp(SCORES)))
    with pytest.raises(InputError, match=message):
        study.fit(SLICED, target_transform=transform)


def test_wild_labels_are_named_and_do_not_set_the_search(tmp_path):
    chosen = []
    for codes in ([999, 998], [1e12, 999999]):
        spoilt = SCORES.copy()
        spoilt[[5, 90]] = codes
        with pytest.warns(UserWarning, match=r"outside its usual range.*2 bags \('b5', 'b90'\)"):
            settings = filled(tmp_path / str(codes[0]), y=spoilt).fit(SLICED).settings
        chosen.append([settings["length_scale"], settings["ridge"]])
    assert chosen[0] == pytest.approx(chosen[1])


@pytest.mark.filterwarnings("ignore:The target 'y' lies far")
def test_rare_large_labels_that_a_column_explains_are_still_learned():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(900, 10))
    centres[:, 0] = 10 * (np.arange(900) % 100 == 0)
    points, y = rng.normal(centres[:, None], 0.05, (900, 10, 10)), 10 * centres[:, 0]
    y += np.sin(2 * centres[:, 1])
    model = DistributionRegressor().fit(points[:600], y[:600])
    assert np.sqrt(np.mean((model.predict(points[600:]) - y[600:]) ** 2)) < 0.05 * y.std()


@pytest.mark.parametrize(
    "labels",
    [
        np.exp(1.5 * np.random.default_rng(0).normal(size=1000)),
        np.r_[np.zeros(990), np.geomspace(1, 1e3, 10)],
        np.r_[np.linspace(0, 1, 900), np.full(100, 1000.0)],
        np.r_[np.zeros(999), 1],
        np.full(5, np.nan),
    ],
    ids=["skewed", "mostly zero", "two clusters", "a rare class", "none"],
)
def test_labels_that_are_only_uneven_are_not_wild(labels):
    np.testing.assert_array_equal(clip_wild_labels(labels), labels)
