"""The default fit copes with irrelevant columns, heavy tails and wide points."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from distreg_dask import Bags, DistributionClassifier, DistributionRegressor, Study
from distreg_dask.artifacts import models
from tests.commands import attempt, distreg

RNG = np.random.default_rng(0)
MEANS, DEVIATIONS = RNG.normal(size=(400, 12)), RNG.uniform(0.5, 2, (400, 12))
POINTS = RNG.normal(MEANS[:, None], DEVIATIONS[:, None], (400, 60, 12))
POINTS[:, :, 11] = np.exp(2 * POINTS[:, :, 11])
AGE = RNG.normal(size=(400, 4))
Y = 2 * np.log(DEVIATIONS[:, 0]) + np.sin(2 * MEANS[:, 1]) + AGE[:, 2]


def table(rows):
    frame = pd.DataFrame(POINTS[rows].reshape(-1, 12)).add_prefix("x")
    by_bag = {"bag": np.arange(400), "y": Y, "z": MEANS[:, 5]}
    by_bag |= {f"c{j}": column for j, column in enumerate(AGE.T)}
    return frame.assign(**{name: np.repeat(values[rows], 60) for name, values in by_bag.items()})


def rmse(predicted, actual):
    return np.sqrt(np.mean((np.asarray(predicted) - actual) ** 2))


def fitted(folder):
    study = Study(folder, workers=0)
    study.add(table(slice(200)), target=["y", "z"], covariate=["c0", "c1", "c2", "c3"])
    return study, study.fit(target="y")


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    return fitted(tmp_path_factory.mktemp("learned"))


def test_the_fit_names_the_columns_that_matter_and_predicts_from_them(learned):
    study, result = learned
    assert set(list(result.settings["columns"])[:3]) == {"x0", "x1", "c2"}
    assert result.settings["transformed"] == ["x11"]
    predicted = study.predict(table(slice(200, None)), interval=0.9)
    assert rmse(predicted["y"], Y[200:]) < 0.45  # The labels' deviation is 1.4.
    covered = (predicted["y_lower"] < Y[200:]) & (predicted["y_upper"] > Y[200:])
    assert covered.mean() == pytest.approx(0.9, abs=0.06)  # Its standard error is 0.03.
    printed = attempt(f"fit {study.location} --target y")[1]
    assert "heavy tails" in printed
    assert f"{next(iter(result.settings['columns']))} " in printed


def test_intervals_are_as_wide_as_the_errors_on_labels_that_the_weights_never_saw(learned):
    study, result = learned
    model = models.load(study._workspace.store, result.model)
    optimism = model.space.geometry.learned.optimism
    errors = np.sort(np.abs(model.held_out["scores"] - model.held_out["actual"])[:, 0])
    row = study.predict(table(slice(200, 201)), interval=0.9).iloc[0]
    assert optimism > 1.02
    assert row["y_upper"] - row["y"] == pytest.approx(optimism * errors[180])  # ⌈0.9 · 201⌉ − 1


def test_the_model_is_kernel_ridge_regression_on_a_weighted_l1_distance(learned):
    study, result = learned
    space = models.load(study._workspace.store, result.model).space
    frame = table(slice(200))
    covariates = {f"c{j}": AGE[:200, j] for j in range(4)}
    bags = Bags.from_arrays(POINTS[:200], covariates=covariates)
    bags = replace(bags, columns=tuple(frame)[:12])
    squared = 0
    for name, view in space.encoder.embed(bags).items():
        scales = space.geometry.learned.scales.get(name)
        values = view.values if scales is None else view.values * scales
        metric = "sqeuclidean" if scales is None else "cityblock"
        squared = squared + space.geometry.weights[name] * cdist(values, values, metric)
    r = np.sqrt(3 * squared) / result.settings["length_scale"]
    kernel, centred = (1 + r) * np.exp(-r), Y[:200] - Y[:200].mean()
    coefficients = np.linalg.solve(kernel + 200 * result.settings["ridge"] * np.eye(200), centred)
    np.testing.assert_allclose(
        study.predict(frame)["y"], kernel @ coefficients + Y[:200].mean(), atol=1e-5
    )
    vectors = study.embeddings().compute()
    np.testing.assert_allclose(cdist(vectors, vectors, "sqeuclidean"), squared, atol=1e-6)


def test_a_model_file_carries_the_weights_and_the_transform(learned, tmp_path):
    study, new = learned[0], table(slice(200, 220))
    study.export(tmp_path / "model.distreg")
    new.to_parquet(tmp_path / "new.parquet")
    distreg(f"predict {tmp_path}/model.distreg {tmp_path}/new.parquet -o {tmp_path}/out.parquet")
    np.testing.assert_allclose(
        pd.read_parquet(tmp_path / "out.parquet")["y"], study.predict(new)["y"]
    )


def test_the_weights_are_frozen_for_new_bags_and_learned_again_for_another_target(tmp_path):
    study, first = fitted(tmp_path)
    study.add(table(slice(200, 210)))
    second = study.fit(target="y")
    assert second.computed["bags_embedded"] == 10
    assert second.settings["columns"] == first.settings["columns"]
    other = study.fit(target="z")
    assert "the targets have changed" in other.notes[0]
    assert rmse(study.predict(table(slice(300, None)))["z"], MEANS[300:, 5]) < 0.25


def test_three_sentinels_cost_next_to_nothing():
    rng = np.random.default_rng(0)
    y, points = rng.uniform(0.5, 2, 600), rng.normal(size=(600, 100, 2))
    points[:, :, 0] *= y[:, None]
    spoilt = points[:200].copy()
    spoilt[[3, 50, 120], 5, 0] = 999999
    clean, dirty = (
        rmse(DistributionRegressor().fit(bags, y[:200]).predict(points[200:]), y[200:])
        for bags in (points[:200], spoilt)
    )
    assert dirty < 1.05 * clean < 0.11


def test_a_rare_cell_type_among_many_sparse_genes_is_found():
    rng, ill = np.random.default_rng(0), np.arange(100) % 2
    rates = rng.lognormal(-2.5, 1, 600) * rng.lognormal(0, 0.3, (100, 1, 600)) * np.ones((100, 1))
    rates[ill == 1, :4, :30] += 1.5
    cells = np.log1p(rng.poisson(rates))
    model = DistributionClassifier().fit(cells[:50], ill[:50])
    assert roc_auc_score(ill[50:], model.predict_proba(cells[50:])[:, 1]) > 0.95


@pytest.mark.parametrize("width", [100, 600])
def test_a_signal_along_one_direction_of_wide_points_is_found_in_its_component(width):
    rng = np.random.default_rng(0)
    y, direction = rng.uniform(0, 4, 120), rng.choice([-1, 1], width) / width**0.5
    points = rng.normal(size=(120, 100, width)) * rng.uniform(0.8, 1.2, (120, 1, width))
    points += y[:, None, None] * rng.normal(size=(120, 100, 1)) * direction
    model = DistributionRegressor().fit(points[:80], y[:80])
    assert "components" in model.views_
    assert rmse(model.predict(points[80:]), y[80:]) < 0.4  # The labels' deviation is 1.15.


def test_the_linear_kernel_is_not_misled_by_views_with_more_coordinates_than_bags():
    rng = np.random.default_rng(0)
    means = rng.normal(size=(130, 10))
    points, y = rng.normal(means[:, None], 0.5, (130, 20, 10)), 2 * means[:, 0]
    y += np.sin(2 * means[:, 1])
    model = DistributionRegressor(kernel="linear").fit(points[:90], y[:90])
    assert rmse(model.predict(points[90:]), y[90:]) < 0.9  # The labels' deviation is 2.1.


@pytest.mark.parametrize("label", ["rare events", "a total", "a covariate"])
def test_far_values_that_the_labels_depend_on_are_not_lost(label, tmp_path):
    rng, covariates = np.random.default_rng(0), None
    points = rng.normal(size=(300, 1000, 2))
    if label == "rare events":
        y = rng.integers(3, size=300).astype(float)
        points[np.arange(1000) < y[:, None], 0] += 100
    elif label == "a total":
        points[:, :, 0] = np.exp(2 * points[:, :, 0])
        y = points[:, :, 0].sum(axis=1)
    else:
        y = np.exp(3 * rng.normal(size=300))
        covariates = {"people": y}
    bags = Bags.from_arrays(points, covariates=covariates)
    DistributionRegressor().fit(bags[:200], y[:200]).save(tmp_path / "model")
    model = DistributionRegressor.load(tmp_path / "model")
    assert any(name.startswith("raw-") for name in model.views_)
    assert rmse(model.predict(bags[200:]), y[200:]) < 0.1 * y[200:].std()
