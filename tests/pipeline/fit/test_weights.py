"""Weights of bags and of classes, in every solver, in the scores and in the calibration."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, balanced_accuracy_score, r2_score

from distreg_dask import (
    Bags,
    DistributionClassifier,
    DistributionRegressor,
    InputError,
    SlicedWasserstein,
    Study,
)
from distreg_dask.artifacts import catalogs, models
from distreg_storage import ZarrStore
from tests.commands import distreg
from tests.examples import gaussian_bags, kernel_matrix, long_table, relative_error

BAGS, Y = gaussian_bags(400)
W = np.random.default_rng(0).lognormal(2, 1.5, 400)
SLICED = SlicedWasserstein(n_directions=6, n_quantiles=4)
FIXED = {"kernel": "laplace", "length_scale": 2.0, "ridge": 1e-3}


def filled(folder, client=None, **columns):
    study = Study(folder, **({"client": client} if client else {"workers": 0}))
    columns = {"y": Y, "count": W} | columns
    study.add(
        long_table(BAGS, **columns), target=sorted({*columns} - {"count"}), bag_weight="count"
    )
    return study


def dense(study, labels):
    """Minimise the weighted mean squared error plus λ‖f‖², over the span of the model's support."""
    store, vectors = ZarrStore.at(study.location), study.embeddings().compute()
    support = np.isin(catalogs.load(store).bag_keys, models.load(store).bag_keys)
    cross, given = kernel_matrix("laplace", 2, vectors, vectors[support]), ~np.isnan(labels)
    shares, y, rows = W[given] / W[given].sum(), labels[given], cross[given]
    normal = rows.T * shares @ rows + 1e-3 * cross[support]
    return shares @ y + cross @ np.linalg.solve(normal, rows.T * shares @ (y - shares @ y))


@pytest.mark.parametrize(
    "settings",
    [
        {"block_size": 64},
        {"block_size": 64, "precision": "float32", "preconditioner_rank": 50},
        {"block_size": 64, "landmarks": 60},
        {"solver": "local"},
    ],
    ids=str,
)
def test_every_solver_matches_a_dense_weighted_solve(settings, tmp_path, client):
    z = np.where(np.arange(400) % 3, np.nan, Y**2)
    study = filled(tmp_path, client, z=z)
    study.fit(SLICED, **FIXED, **settings)
    table = study.predict()
    assert relative_error(table.y, dense(study, Y), Y) < 1e-3
    assert relative_error(table.z, dense(study, z), Y) < 3e-3


def test_the_workers_preconditioner_knows_the_weights(tmp_path, client, monkeypatch):
    monkeypatch.setattr("distreg_dask.pipeline.gram.plan._FEW_BAGS", 100)
    study = filled(tmp_path, client)
    result = study.fit(SLICED, **FIXED, block_size=64, preconditioner_rank=400)
    assert result.solver["iterations"] <= 3
    assert relative_error(study.predict().y, dense(study, Y), Y) < 1e-6


def test_a_weight_of_two_is_a_repeated_bag_and_one_of_zero_an_absent_one():
    counts = np.random.default_rng(0).integers(3, size=300)
    model = DistributionRegressor(SLICED, standardize=False, **FIXED)
    weighted = model.fit(BAGS[:300], Y[:300], sample_weight=counts).predict(BAGS[300:])
    rows = np.repeat(np.arange(300), counts)
    with pytest.warns(UserWarning, match="are those of another"):
        model.fit(BAGS[rows], Y[rows])
    np.testing.assert_allclose(weighted, model.predict(BAGS[300:]), atol=1e-6)


def test_the_search_and_the_intervals_follow_the_bags_that_count(tmp_path):
    rng, counts = np.random.default_rng(0), np.arange(400) % 2 == 0
    noisy = Y + np.where(counts, 0, rng.normal(0, 3, 400))
    bags, y = gaussian_bags(300, seed=1)
    errors, widths = [], []
    for weights in (np.where(counts, 1e4, 1), None):
        model = DistributionRegressor(SLICED).fit(BAGS, noisy, sample_weight=weights)
        errors.append(relative_error(model.predict(bags), y, y))
        widths.append(np.mean(np.subtract(*model.predict_interval(bags)[::-1])))
    alone = DistributionRegressor(SLICED).fit(BAGS[np.flatnonzero(counts)], Y[counts])
    assert errors[0] < 1.1 * relative_error(alone.predict(bags), y, y) < errors[1]
    assert widths[0] < widths[1] / 3


def test_scores_are_weighted_and_a_change_of_weights_is_fitted(tmp_path):
    study = filled(tmp_path / "study")
    scores = study.evaluate(SLICED, **FIXED, output=tmp_path / "folds.parquet").scores["y"]
    predicted = pd.read_parquet(tmp_path / "folds.parquet").y
    assert scores["model"]["r2"] == pytest.approx(r2_score(Y, predicted, sample_weight=W))
    study.fit(SLICED, **FIXED)
    study.add(targets=pd.DataFrame({"bag": ["b0"], "count": 1e6}))
    result = study.fit(SLICED, **FIXED)
    assert (result.created, result.computed["bags_embedded"], result.computed["tiles"]) == (1, 0, 0)
    assert study.predict().y[0] == pytest.approx(Y[0], abs=0.01)


@pytest.mark.parametrize("bad", [-1, np.nan])
def test_a_bad_weight_is_named(bad, tmp_path):
    study = filled(tmp_path, count=np.where(np.arange(400) == 9, bad, W))
    with pytest.raises(InputError, match=r"'count' is missing or negative.*'b9'"):
        study.fit(SLICED)


def rare_class(count, seed):
    rng = np.random.default_rng(seed)
    ill = rng.random(count) < 0.09
    return Bags.from_arrays(rng.normal(0.25 * ill[:, None, None], 1, (count, 20, 1))), ill


def test_a_rare_class_is_offered_weights_and_is_predicted_with_them(tmp_path):
    bags, ill = rare_class(600, 0)
    study = Study(tmp_path / "study", workers=0)
    study.add(long_table(bags, y=np.where(ill, "ill", "well")), target="y")
    plain = study.fit(SLICED)
    assert plain.held_out["y"]["recall"]["ill"] < 0.2
    assert "--class-weight balanced" in plain.notes[-1]
    balanced = distreg(f"fit {study.location} --like 1 --class-weight balanced")
    assert min(balanced["held_out"]["y"]["recall"].values()) > 0.6
    assert not any("--class-weight" in note for note in balanced["notes"])

    result = study.evaluate(SLICED, class_weight="balanced", output=tmp_path / "folds.parquet")
    folds, scores = pd.read_parquet(tmp_path / "folds.parquet"), result.scores["y"]["model"]
    assert scores["accuracy"] == pytest.approx((folds.y == folds.y_actual).mean())
    assert scores["balanced_accuracy"] == pytest.approx(
        balanced_accuracy_score(folds.y_actual, folds.y)
    )
    assert scores["average_precision"] == pytest.approx(average_precision_score(ill, folds.y_p_ill))
    assert result.comparisons["y"]["constant"].outcome == "better"


def test_weights_of_classes_are_those_weights_on_their_bags(tmp_path):
    (bags, ill), (new, _) = rare_class(200, 0), rare_class(50, 1)
    by_bag = DistributionClassifier(SLICED).fit(
        bags, ill, np.where(ill, (~ill).sum() / ill.sum(), 1)
    )
    for weights in ("balanced", {True: (~ill).sum() / ill.sum()}):
        model = DistributionClassifier(SLICED, class_weight=weights).fit(bags, ill)
        np.testing.assert_allclose(model.predict_proba(new), by_bag.predict_proba(new), atol=1e-5)
    model.save(tmp_path / "model")
    assert list(DistributionClassifier.load(tmp_path / "model").class_weight) == ["True"]
    with pytest.raises(InputError, match="names 'ill', which is not a class"):
        model.set_params(class_weight={"ill": 2}).fit(bags, ill)


def test_zeros_and_ones_that_are_fitted_as_numbers_get_a_note(tmp_path):
    study = filled(tmp_path, y=(Y > 1) * 1.0)
    assert "--task classify" in study.fit(SLICED, **FIXED).notes[0]
    with pytest.raises(InputError, match="--task classify"):
        study.fit(SLICED, class_weight="balanced")
    assert not study.fit(SLICED, **FIXED, task="regress").notes


@pytest.mark.parametrize("source", ["frame", "parquet", "targets"])
def test_an_ordered_target_keeps_its_order(source, tmp_path):
    levels, study = ["low", "medium", "high"], Study(tmp_path / "study", workers=0)
    frame = long_table(BAGS, y=Y)
    frame["y"] = pd.cut(frame.y, [-9, 0.8, 1.6, 9], labels=levels)
    frame.to_parquet(tmp_path / "points.parquet")
    if source == "targets":
        study.add(frame.drop(columns="y"), targets=frame[["bag", "y"]].drop_duplicates())
    else:
        study.add(frame if source == "frame" else tmp_path / "points.parquet", target="y")
    assert list(study.fit(SLICED, **FIXED).held_out["y"]["recall"]) == levels
    table = study.predict()
    assert list(table)[2:5] == [f"y_p_{level}" for level in levels]
    assert (table.y == frame.groupby("bag", sort=False).y.first().to_numpy()).mean() > 0.7
