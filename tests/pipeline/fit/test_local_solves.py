"""The local solver: its answer, its increments, its model file, and when ``auto`` chooses it."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from distreg_dask import (
    Bags,
    ConvergenceError,
    DistributionRegressor,
    InputError,
    SlicedWasserstein,
    Study,
)
from distreg_dask.artifacts import keys, models
from distreg_dask.artifacts.choices import Tuning
from distreg_dask.core.local import solve_patch
from distreg_dask.pipeline.predict.validation import validate_model
from distreg_dask.summaries import describe_fit
from distreg_storage import ZarrStore
from tests.examples import dense_predictions, files_of, gaussian_bags, kernel_matrix, long_table

BAGS, Y = gaussian_bags(1500)
SLICED = SlicedWasserstein(n_directions=4, n_quantiles=4)
FIXED = {"kernel": "laplace", "length_scale": 2.0, "ridge": 1e-4, "solver": "local"}


@pytest.fixture(autouse=True)
def small_patches(monkeypatch):
    monkeypatch.setattr("distreg_dask.pipeline.fit.solvers.PATCH_BAGS", 200)
    monkeypatch.setattr("distreg_dask.pipeline.predict.scorer._LOCAL_BAGS", 300)
    monkeypatch.setattr("distreg_dask.pipeline.predict.scorer.TILE_SIDE", 64)


def filled(folder, count=1000, **compute):
    study = Study(folder / "study", **(compute or {"workers": 0}))
    study.add(long_table(BAGS[:count], y=Y[:count]), target="y")
    return study


def blend(study, labels, queries=None, without=None):
    """Blend a dense solve on each patch of the model, whose nλ is that of the first 1,000 bags."""
    patches = models.load(ZarrStore.at(study.location)).patches
    vectors = study.embeddings().compute()
    queries = vectors if queries is None else vectors[queries]

    def cover(x):
        return patches.partition.cover(cdist(x, vectors[patches.pivots], "sqeuclidean"))

    members, total = {patch: rows for patch, rows, _ in cover(vectors)}, np.zeros(len(queries))
    for patch, rows, shares in cover(queries):
        own = members[patch][(members[patch] != without) & ~np.isnan(labels[members[patch]])]
        train, cross = (
            kernel_matrix("laplace", 2, x, vectors[own]) for x in (vectors[own], queries[rows])
        )
        fitted = np.nanmean(labels)
        if len(own):
            fitted = dense_predictions(
                train, cross, labels[own], 1e-4 * np.isfinite(labels[:1000]).sum() / len(own)
            )
        total[rows] += shares * fitted
    return total


def test_the_model_blends_dense_solves_and_holds_out_exactly(tmp_path, client):
    study = filled(tmp_path, client=client)
    result = study.fit(SLICED, **FIXED)
    assert result.settings["solver"] == "local"
    assert result.computed["patches"] == result.settings["patches"] >= 8
    assert (result.computed["tiles"], result.solver["approximate"]) == (0, True)
    assert "local, exact on each patch" in "".join(describe_fit(result))
    np.testing.assert_allclose(study.predict()["y"], blend(study, Y[:1000]), atol=1e-6)
    held_out = models.load(ZarrStore.at(study.location)).held_out
    for label, score in zip(held_out["actual"][:5, 0], held_out["scores"][:, 0], strict=False):
        (row,) = np.flatnonzero(label == Y)
        assert score == pytest.approx(blend(study, Y[:1000], [row], without=row)[0], abs=1e-6)


def test_one_patch_is_the_exact_solve(tmp_path):
    study, new = filled(tmp_path, 100), long_table(BAGS[1000:1050])
    study.fit(SLICED, **FIXED)
    study.add(long_table(BAGS[100:150], y=Y[100:150]))
    assert not study.fit(SLICED, **FIXED).solver["approximate"]
    local = study.predict(new)["y"]
    study.fit(SLICED, **FIXED | {"solver": "exact"})
    np.testing.assert_allclose(local, study.predict(new)["y"], atol=1e-6)


def test_intervals_cover_new_bags_and_far_bags_are_flagged(tmp_path):
    study = filled(tmp_path)
    study.fit(SLICED, solver="local")
    new = long_table(BAGS[1000:])
    table = study.predict(new, interval=0.9)
    covered = (table["y_lower"] < Y[1000:]) & (table["y_upper"] > Y[1000:])
    assert covered.mean() == pytest.approx(0.9, abs=0.06)
    assert table["unusual"].mean() < 0.03
    assert study.predict(new.assign(x1=new.x1 + 30))["unusual"].all()


def test_predictions_do_not_jump_at_the_edges_of_patches(tmp_path):
    study = filled(tmp_path)
    noise = study.fit(SLICED, **FIXED).held_out["y"]["rmse"]
    moves = np.linspace([-2.5, -2], [2.5, 2], 4000)
    path = Bags.from_arrays(BAGS.points[:20] + moves[:, None] - BAGS.points[:20].mean(axis=0))
    assert np.abs(np.diff(study.predict(long_table(path))["y"])).max() < noise / 50


def test_a_target_that_labels_only_one_side_falls_back_to_its_mean_on_the_other(tmp_path):
    centres = np.add.reduceat(BAGS.points[:, 0], BAGS.offsets[:-1]) / BAGS.sizes
    z = np.where(centres > 1, 100 + Y, np.nan)[:1000]
    study = Study(tmp_path, workers=0)
    kind = np.where(Y[:1000] > 1.3, "high", "low")
    study.add(long_table(BAGS[:1000], y=Y[:1000], z=z, kind=kind), target=["y", "z", "kind"])
    assert study.fit(SLICED, **FIXED).held_out["kind"]["accuracy"] > 0.8
    table = study.predict()
    np.testing.assert_allclose(table["z"], blend(study, z), atol=1e-6)
    assert np.isclose(table["z"], np.nanmean(z), rtol=0, atol=1e-9).any()


def test_an_increment_solves_only_its_own_patches_even_after_gc(tmp_path):
    study = filled(tmp_path)
    first = study.fit(SLICED, **FIXED)
    assert study.fit(SLICED, **FIXED).computed == dict.fromkeys(first.computed, 0)
    study.gc()
    assert study.verify().ok
    study.add(long_table(BAGS[1000:1001], y=Y[1000:1001]))
    second = study.fit(SLICED, **FIXED)
    assert second.computed["bags_embedded"] == 1
    assert 1 <= second.computed["patches"] <= 4
    np.testing.assert_allclose(study.predict()["y"], blend(study, Y[:1001]), atol=1e-6)
    study.gc(keep=1)
    assert len(ZarrStore.at(study.location).children(keys.SOLUTIONS)) == second.settings["patches"]


def test_removed_bags_leave_the_model_whether_or_not_they_were_pivots(tmp_path):
    study = filled(tmp_path)
    study.fit(SLICED, **FIXED)
    pivots = models.load(ZarrStore.at(study.location)).patches.pivots
    for row, keeps_partition in [(np.setdiff1d(range(1000), pivots)[0], True), (pivots[0], False)]:
        study.remove([f"b{row}"])
        result = study.fit(SLICED, **FIXED)
        model = models.load(ZarrStore.at(study.location))
        assert row not in keys.split_bag_keys(model.bag_keys)[0]
        assert (result.computed["patches"] < result.settings["patches"]) == keeps_partition


def test_an_interrupted_fit_goes_on_from_its_patches_and_damage_is_repaired(tmp_path, monkeypatch):
    study, solved = filled(tmp_path), []

    def failing(*arguments):
        if len(solved) >= 5:
            raise KeyboardInterrupt
        solved.append(1)
        return solve_patch(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr("distreg_dask.pipeline.fit.local.solve.solve_patch", failing)
        with pytest.raises(KeyboardInterrupt):
            study.fit(SLICED, **FIXED)
    chunks = (p for p in files_of(study) if "solutions" in p.parts and "coefficients" in p.parts)
    next(path for path in chunks if path.name != "zarr.json").write_bytes(b"torn")
    with pytest.warns(UserWarning, match="being computed again"):
        result = study.fit(SLICED, **FIXED)
    assert result.computed["patches"] == result.settings["patches"] - len(solved) + 1
    np.testing.assert_allclose(study.predict()["y"], blend(study, Y[:1000]), atol=1e-6)


def test_a_model_file_predicts_as_the_study_does(tmp_path):
    study = filled(tmp_path)
    study.fit(SLICED, **FIXED)
    study.export(tmp_path / "model.distreg")
    new = long_table(BAGS[1000:1100])
    loaded = DistributionRegressor.load(tmp_path / "model.distreg")
    predicted = loaded.predict(Bags.from_frame(new, "bag"))
    np.testing.assert_allclose(predicted, study.predict(new)["y"], atol=1e-9)
    study.report(tmp_path / "report.html")
    assert "each solved exactly" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("children", lambda a: np.where(a == a.max(), 0, a)),
        ("bands", lambda a: a[:, ::-1]),
        ("directions", lambda a: a[:, 1:]),
        ("members", lambda a: a + 1),
        ("members", lambda a: a[::-1]),
        ("offsets", lambda a: a[:-1]),
        ("pivots", lambda a: -a),
        ("intercepts", lambda a: a * np.nan),
    ],
)
def test_patches_that_cannot_be_right_are_refused(name, spoil, tmp_path):
    study = filled(tmp_path, 500)
    study.fit(SLICED, **FIXED)
    store = ZarrStore.at(study.location)
    arrays, about = models.load(store).record()
    arrays[f"patches.{name}"] = spoil(arrays[f"patches.{name}"])
    with pytest.raises(ValueError, match="cannot be right"):
        validate_model(store, models.Model.restore(arrays, about))


def test_a_ridge_that_rounding_swamps_is_an_error(tmp_path):
    study = filled(tmp_path)
    with pytest.raises(ConvergenceError, match="Raise --ridge"):
        study.fit(SLICED, **FIXED | {"kernel": "gaussian", "length_scale": 500.0, "ridge": 1e-20})
    with pytest.raises(InputError, match="no model"):
        study.predict()


def test_the_plan_of_a_local_fit_has_no_tiles(tmp_path):
    plan = filled(tmp_path).plan(SLICED, **FIXED)
    assert (plan.settings["solver"], "gram" in plan.stages) == ("local", False)
    assert plan.stages["solve"]["seconds"] > 0


def points_study(folder, function, noise, count=6000):
    """A study of one-point bags in the unit square."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((count + 500, 2)), columns=["u", "v"]).reset_index(names="bag")
    truth = function(frame.u, frame.v).to_numpy()
    study = Study(folder, workers=0)
    study.add(frame.assign(y=truth + rng.normal(0, noise, len(truth)))[:count], target="y")

    def error():
        return np.sqrt(np.mean((study.predict(frame[count:])["y"] - truth[count:]) ** 2))

    return study, error


def rough(u, v):
    return np.sin(40 * u) * np.sin(40 * v)


@pytest.fixture
def small_exact_reach(monkeypatch):
    """Studies of over 2,000 bags are beyond the exact solver, and get 100 landmarks."""
    for module in ("solvers", "regression", "dry_run"):
        monkeypatch.setattr(
            f"distreg_dask.pipeline.fit.{module}.landmark_count",
            lambda given, count: 100 * (count > 2000 and given.solver in ("auto", "landmarks")),
        )


@pytest.mark.usefixtures("small_exact_reach")
def test_auto_turns_local_when_landmarks_underfit_and_keeps_that_choice(tmp_path):
    study, error = points_study(tmp_path, rough, 0.1)
    assert "also try local solves" in study.plan("marginal").notes[-1]
    first = study.fit(SLICED)
    assert first.settings["solver"] == "local"
    assert "so the model is local" in first.notes[0]
    local = error()
    study.add(pd.DataFrame({"bag": ["new"], "u": 0.5, "v": 0.5, "y": 0.8}))
    second = study.fit(SLICED)
    assert (second.settings["solver"], second.notes, second.computed["tiles"]) == ("local", [], 0)
    assert second.computed["patches"] < second.settings["patches"] / 4
    assert study.fit(SLICED, solver="landmarks").settings["landmarks"] == 100
    assert local < 0.1 < 0.3 < error()


@pytest.mark.usefixtures("small_exact_reach")
def test_auto_stays_on_landmarks_when_they_are_enough(tmp_path):
    study, error = points_study(tmp_path, lambda u, v: u + v**2, 0.3)
    result = study.fit(SLICED)
    assert result.settings["solver"] == "landmarks"
    assert "stays on landmarks" in result.notes[0]
    assert error() < 0.03


def test_a_released_tuning_stays_on_landmarks():
    stored = {"kernel": "laplace", "length_scale": 1, "ridge": 1e-6, "settled": True, "basis": ""}
    assert Tuning.from_json(stored).solver == "landmarks"


def test_detail_that_the_sample_cannot_show_changes_the_length_scale(tmp_path, monkeypatch):
    def detailed(u, v):
        return 4 * u + 0.5 * np.sin(130 * u) * np.sin(130 * v)

    errors = []
    for folder in ("checked", "unchecked"):
        study, error = points_study(tmp_path / folder, detailed, 0.02, count=9000)
        study.fit(SLICED)
        errors.append(error())
        monkeypatch.setattr("distreg_dask.pipeline.fit.solvers._can_check", lambda *_: False)
    assert errors[0] < 0.6 * errors[1]
