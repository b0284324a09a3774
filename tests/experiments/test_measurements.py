from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import explained_variance_score
from sklearn.preprocessing import scale

from distreg_dask import theory
from distreg_dask.core import simulate
from distreg_dask.core.embeddings import Sinkhorn
from distreg_dask.core.sinkhorn.failures import UnconvergedBags
from distreg_dask.experiments import bias, modes, published, rates, run_experiment


def test_the_authors_score_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    features = rng.normal(3, [1, 10, 100], (80, 3))
    labels = features[:, 0] ** 2 + rng.normal(size=80)
    x = scale(features)
    fits = [
        KernelRidge(alpha=10.0**power, kernel="rbf", gamma=1 / 3).fit(x[:40], labels[:40])
        for power in range(-2, 3)
    ]
    best = max(explained_variance_score(labels[40:], fit.predict(x[40:])) for fit in fits)
    assert modes.held_out_score(features, labels) == pytest.approx(best)
    assert modes.held_out_score(features, np.ones(80)) is None


def test_small_cells_land_near_the_published_scores(real_data, tmp_path):
    scores = real_data / "published/mode_counting.csv"
    grid = {"dim": 2, "max_modes": 10, "bags": 512, "points": 16, "repetitions": 2}
    result = run_experiment("modes", tmp_path, published_scores=scores, **grid)
    assert len(published.load(scores)) == 3 * 4 * 8 * 8
    assert [abs(row["gap"]) < 3 for row in result.summary] == [True] * 3


def test_unconverged_bags_are_left_out_and_reported(tmp_path, monkeypatch):
    transform = Sinkhorn.transform

    def failing_on_two(self, bags, state):
        if "3" in bags.ids:
            raise UnconvergedBags(["3", "20"], 0.05, 1000)
        return transform(self, bags, state)

    monkeypatch.setattr(Sinkhorn, "transform", failing_on_two)
    grid = {"embedding": "sinkhorn", "dim": 2, "max_modes": 10, "bags": 32, "points": 4}
    result = run_experiment("modes", tmp_path, repetitions=1, **grid)
    assert result.summary[0]["unsettled_bags"] == 2
    assert "leave out 2 bags" in result.findings[-1]


def test_the_rkhs_distance_is_that_of_the_kernel_s_spectrum():
    rng = np.random.default_rng(0)
    first, second = (
        rates.KernelExpansion.of(rng.normal(size=(9, 1)), rng.normal(size=9)) for _ in "ab"
    )
    frequencies, weights = np.polynomial.hermite.hermgauss(100)
    first_waves, second_waves = (
        fit.coefficients @ np.exp(2j * fit.centres * frequencies) for fit in (first, second)
    )
    expected = weights @ np.abs(first_waves - second_waves) ** 2 / np.sqrt(np.pi)
    assert first.squared_distance(second) == pytest.approx(expected)
    assert first.squared_distance(replace(first)) == pytest.approx(0, abs=1e-12)


def test_the_mean_embedding_s_slopes_are_a_half(tmp_path):
    grid = {"bags": [32, 64, 128], "points": [128, 256, 512], "repetitions": 6}
    row = run_experiment("rates", tmp_path, embedding="mean", **grid).summary[0]
    assert row["slope_in_bags"] == pytest.approx(-0.5, abs=0.15)
    assert row["slope_in_points"] == pytest.approx(-0.5, abs=0.15)
    assert row["bound"] == pytest.approx(theory.sampling_bound(32, 128, 0.05, row["magnitude"]))


def test_the_standard_deviation_of_a_plain_mean_is_sigma_over_root_n():
    rows = pd.DataFrame(bias.measure_cell("mean", [7, 100], repetition=0))
    points = simulate.modes([0], 6400, 2, 10)[0].points
    np.testing.assert_allclose(rows.sd, np.sqrt(points.var(axis=0).sum() / rows.points), rtol=0.15)
    assert (rows.bias < 1e-9).all()


def test_bias_falls_faster_than_noise(tmp_path):
    result = run_experiment("bias", tmp_path, quick=True)
    rows = {row["embedding"]: row for row in result.summary}
    assert [name for name, row in rows.items() if row["biased"]] == ["sliced", "sinkhorn"]
    assert [row["sd_slope"] for row in rows.values()] == pytest.approx([-0.5] * 4, abs=0.1)
    assert max(rows[name]["bias_slope"] for name in ("sliced", "sinkhorn")) < -0.7


def test_entropy_is_learnt_better_from_larger_bags(tmp_path):
    result = run_experiment("entropy", tmp_path, quick=True, embedding="sliced", bags=64)
    small, large = result.summary
    assert large["rmse"] < small["rmse"] / 2
    assert large["explained_variance"] > 0.95
    assert large["formula_rmse"] == pytest.approx((2 * 128) ** -0.5, rel=0.15)
