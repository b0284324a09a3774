"""Checkpoints, frozen choices, precision and memory, as a fit meets them."""

from collections import Counter

import numpy as np
import pytest

from distreg_dask import ConvergenceError, SlicedWasserstein, Study
from distreg_dask.core.search import candidates
from distreg_dask.core.search.refinement import best_ridge, in_doubt
from distreg_dask.pipeline.fit import holdout, ridge
from distreg_dask.pipeline.fit import precision as precision_check
from distreg_dask.runtime.monitor import Monitor
from tests.examples import (
    dense_predictions,
    files_of,
    gaussian_bags,
    kernel_matrix,
    long_table,
    relative_error,
)

BAGS, Y = gaussian_bags(200)
SLICED = SlicedWasserstein(n_directions=6, n_quantiles=6)
FIXED = {"kernel": "gaussian", "length_scale": 1.0, "ridge": 1e-5}


class Listener(Monitor):
    def __init__(self):
        super().__init__()
        self.titles = Counter()

    def progress(self, title, total):
        self.titles[title] += 1
        return super().progress(title, total)


@pytest.fixture
def study(tmp_path):
    study = Study(tmp_path / "study")
    study.add(long_table(BAGS[:90], y=Y[:90]), target="y")
    return study


def tuned(result):
    return [result.settings[key] for key in ("views", "kernel", "length_scale", "ridge")]


def test_a_rerun_does_nothing_and_new_data_at_the_same_path_is_recomputed(tmp_path):
    study, path = Study(tmp_path / "study"), tmp_path / "bags.csv"
    for seed in (0, 1):
        bags, labels = gaussian_bags(40, seed)
        long_table(bags, y=labels).to_csv(path, index=False)
        study.add(path, target="y", replace=True)
        first = study.fit(SLICED)
        assert (first.model, first.computed["bags_embedded"]) == (seed + 1, 40)
        assert study.add(path, replace=True).unchanged == 40
        again = study.fit(SLICED)
        assert (again.model, again.created, again.solver["iterations"]) == (seed + 1, False, 0)
        assert not any(again.computed.values())


def test_an_unfinished_solve_names_the_remedy_and_is_resumed(study, tmp_path):
    hard = {**FIXED, "preconditioner_rank": 30}
    with pytest.raises(ConvergenceError, match="max_iterations"):
        study.fit(SLICED, max_iterations=20, **hard)
    assert study.status().models == []
    resumed = study.fit(SLICED, **hard)
    fresh = Study(tmp_path / "fresh")
    fresh.add(long_table(BAGS[:90], y=Y[:90]), target="y")
    assert not any(resumed.computed.values())
    assert resumed.solver["stop_reason"] == "converged"
    assert resumed.solver["history"][0] < fresh.fit(SLICED, **hard).solver["history"][0] / 10


def test_choices_are_frozen_until_asked_or_the_labelled_bags_double(study):
    first = study.fit()
    study.add(long_table(BAGS[90:120], y=Y[90:120]))
    assert tuned(study.fit()) == tuned(first)
    retuned = study.fit(retune=True)
    assert tuned(retuned) != tuned(first)
    assert not study.fit(retune=True).created
    study.add(long_table(BAGS[120:], y=Y[120:]))
    assert tuned(study.fit()) == tuned(retuned)
    more, labels = gaussian_bags(240, seed=5)
    study.add(long_table(more[200:], y=labels[200:]))
    doubled = study.fit()
    assert "doubled" in doubled.notes[0]
    assert tuned(doubled) != tuned(retuned)


@pytest.mark.parametrize("embedding", ["auto", "sliced"])
@pytest.mark.parametrize("given", [{"ridge": 0.02}, {"length_scale": 7.0}, {"kernel": "cauchy"}])
def test_an_explicit_setting_is_kept_and_costs_no_tile(study, embedding, given):
    free = study.fit(embedding)
    result = study.fit(embedding, **given)
    assert given.items() <= result.settings.items()
    assert not any(result.computed.values())
    assert tuned(study.fit(embedding)) == tuned(free)
    assert (
        given.items() <= study.fit(embedding, retune=True, random_state=1, **given).settings.items()
    )


@pytest.mark.parametrize("leave_one_out_bags", [2048, 50])
def test_the_ridge_is_refined_at_full_size_and_then_frozen(
    tmp_path, monkeypatch, leave_one_out_bags
):
    monkeypatch.setattr(candidates, "SAMPLED_BAGS", 30)
    monkeypatch.setattr(holdout, "_LEAVE_ONE_OUT_BAGS", leave_one_out_bags)
    study = Study(tmp_path / "study")
    study.add(long_table(BAGS, y=Y), target="y")
    first = study.fit(SLICED, kernel="gaussian", length_scale=3.0)
    vectors = study.embeddings().compute()
    matrix = kernel_matrix("gaussian", 3, vectors, vectors)
    expected = dense_predictions(matrix, matrix, Y, first.settings["ridge"])
    assert relative_error(study.predict()["y"], expected, Y) < 1e-5
    assert first.held_out["y"]["r2"] > 0.6
    again = study.fit(SLICED, kernel="gaussian", length_scale=3.0)
    assert (again.created, again.solver["passes"]) == (False, 1)


def test_float32_gives_way_to_float64_when_it_would_be_wrong(study, monkeypatch):
    monkeypatch.setattr(precision_check, "SMALL_STUDY", 10)
    smooth = {"kernel": "gaussian", "length_scale": 10.0}
    assert study.fit(SLICED, ridge=1e-3, **smooth).settings["precision"] == "float32"
    assert study.fit(SLICED, ridge=1e-9, **smooth).settings["precision"] == "float64"
    vectors = study.embeddings().compute()
    matrix = kernel_matrix("gaussian", 10, vectors, vectors)
    assert (
        relative_error(study.predict()["y"], dense_predictions(matrix, matrix, Y[:90], 1e-9), Y)
        < 1e-4
    )


@pytest.mark.parametrize(("limit", "precision"), [(1e-3, "float32"), (1e-12, "float64")])
def test_the_ridge_is_refined_once_whatever_the_precision(study, monkeypatch, limit, precision):
    monkeypatch.setattr(candidates, "SAMPLED_BAGS", 30)
    monkeypatch.setattr(precision_check, "SMALL_STUDY", 10)
    monkeypatch.setattr(holdout, "_LEAVE_ONE_OUT_BAGS", 50)
    monkeypatch.setattr(precision_check, "MAX_ROUNDING", limit)
    listener = Listener()
    result = Study(study.location, progress=listener).fit(SLICED, kernel="laplace")
    assert result.settings["precision"] == precision
    assert (listener.titles["Refining the ridge"], listener.titles["Solving"]) == (1, 1)


@pytest.mark.parametrize(
    ("further", "rounds", "is_right"), [((1,), 2, False), ((1, 200), 3, True), ((200, 1), 2, True)]
)
def test_the_refinement_goes_on_only_while_a_ridge_is_in_doubt(
    tmp_path, monkeypatch, further, rounds, is_right
):
    monkeypatch.setattr(candidates, "SAMPLED_BAGS", 30)
    monkeypatch.setattr(holdout, "_LEAVE_ONE_OUT_BAGS", 50)
    table = long_table(BAGS)
    table["y"] = np.sin(2 * table.groupby("bag")["x1"].transform("mean"))

    def refine(name, **solver):
        listener = Listener()
        study = Study(tmp_path / name, progress=listener)
        study.add(table, target="y")
        result = study.fit(SLICED, kernel="gaussian", length_scale=3.0, **solver)
        return result.settings["ridge"], listener.titles["Refining the ridge"]

    factorised, _ = refine("factorised")
    monkeypatch.setattr(ridge, "_FIRST_PASSES", 1)
    monkeypatch.setattr(ridge, "_FURTHER_PASSES", further)
    chosen, count = refine("slow", preconditioner_rank=1)
    assert (count, chosen == factorised) == (rounds, is_right)


@pytest.mark.parametrize(("gain", "best"), [(0.005, 0), (0.05, 1)])
def test_a_ridge_that_needs_float64_must_earn_it(gain, best):
    losses = np.array([1.0, 1 - gain]) ** 2
    assert best_ridge([1e-4, 1e-5], losses, np.array([False, True])) == best
    assert best_ridge([1e-4, 1e-5], losses, np.array([False, False])) == 1


@pytest.mark.parametrize(
    ("losses", "unsolved", "resumed"),
    [
        ([1.2, 1.0, 1.1, 3.0], [0, 0, 0.01, 2.5], []),  # A worse ridge shields the smaller ones.
        ([1.2, 1.0, 1.1, 3.0], [0, 0, 0.2, 2.5], [1, 2, 3]),
        ([1.0, 1.5, 2.0, 3.0], [0.5, 0.1, 0, 0], [0, 1, 2, 3]),
        ([33.8, 24.9, 20.2, 25.2], [0, 0, 0.07, 2.5], [2, 3]),  # Drifting bags: it ends at 18.3.
        ([4.0, 3.0, 2.0, 1.0], [0, 0, 0, 0.5], []),
    ],
)
def test_a_ridge_is_solved_further_only_if_it_might_win(losses, unsolved, resumed):
    ridges = [1e-2, 1e-3, 1e-4, 1e-5]
    assert list(in_doubt(ridges, np.array(losses), np.array(unsolved))) == resumed


def test_max_points_leaves_small_bags_alone_and_cuts_large_ones(study):
    study.fit(SLICED, **FIXED)
    whole = study.embeddings().compute()
    assert study.fit(SLICED, max_points=15, **FIXED).settings["max_points"] == 15
    unchanged = np.isclose(study.embeddings().compute(), whole, atol=1e-6).all(axis=1)
    np.testing.assert_array_equal(unchanged, BAGS.sizes[:90] <= 15)
    np.testing.assert_allclose(study.predict(BAGS[:90])["y"], study.predict()["y"], atol=1e-6)


def test_an_ignored_column_is_not_needed_at_prediction(study):
    study.fit(SLICED, ignore="x2", **FIXED)
    predicted = study.predict(long_table(BAGS[:90]).drop(columns="x2"))
    np.testing.assert_allclose(predicted["y"], study.predict()["y"], atol=1e-6)


def test_a_dry_run_writes_nothing_and_knows_what_is_done(study):
    before = files_of(study)
    plan = study.plan(SLICED, **FIXED)
    assert files_of(study) == before
    assert plan.stages["gram"]["disk"] == 90 * 90 * 8
    assert plan.stages["embed"]["disk"] == 90 * 36 * 8
    assert plan.settings["rank"] == 90
    assert study.plan(SLICED, **FIXED, preconditioner_rank=7).settings["rank"] == 7
    study.fit(SLICED, **FIXED)
    again = study.plan(SLICED, **FIXED).stages
    assert [*again] == ["embed", "gram", "solve"]
    assert again["gram"]["disk"] == again["embed"]["disk"] == 0
