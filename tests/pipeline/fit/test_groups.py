"""Related bags are held out together, so that no score, interval or choice is flattered."""

import warnings

import numpy as np
import pandas as pd
import pytest

from distreg_dask import Bags, DistributionRegressor, InputError, SlicedWasserstein, Study
from distreg_dask.artifacts import models
from distreg_dask.core.labels import Design, Labels, Target
from distreg_dask.pipeline.fit.holdout import validation_rows
from distreg_storage import ZarrStore
from tests.commands import attempt, distreg, refusal
from tests.examples import gaussian_bags, long_table

SLICED = SlicedWasserstein(n_directions=6, n_quantiles=4)


def cohort(seed, patients=40, samples=4, signal=0.0):
    """Return samples that resemble their patient, whose label is noise unless there is `signal`."""
    rng = np.random.default_rng(seed)
    centres, patient = rng.normal(size=(patients, 5)), np.repeat(np.arange(patients), samples)
    y = signal * centres[:, 0] + rng.normal(size=patients)
    points = rng.normal(centres[patient, None], 0.3, (len(patient), 12, 5))
    ids = [f"s{seed}-{index}" for index in range(len(patient))]
    names = [f"p{seed}-{index}" for index in patient]
    return long_table(Bags.from_arrays(points, ids=ids), y=y[patient], patient=names)


def filled(folder, frame, **options):
    study = Study(folder, workers=0)
    study.add(frame, target="y", **options)
    return study


def coverage(study, frame):
    table = study.predict(frame, interval=0.9)
    y = frame.groupby("bag", sort=False).y.first().to_numpy()
    return np.mean((table.y_lower <= y) & (y <= table.y_upper))


def claims_skill(scores):
    return scores["r2"] > 2 * scores["r2_se"]


def test_random_labels_by_patient_show_no_skill_and_intervals_cover_new_patients(tmp_path):
    claims, covered = [], []
    for seed in range(20):
        study = filled(tmp_path / str(seed), cohort(seed), group="patient")
        claims.append(claims_skill(study.fit(SLICED).held_out["y"]))
        covered.append(coverage(study, cohort(100 + seed, 100, 1)))
    assert sum(claims) <= 2
    assert 0.85 < np.mean(covered) < 0.95


def test_the_default_fit_and_every_analysis_agree_that_there_is_no_skill(tmp_path):
    study = filled(tmp_path / "study", cohort(0), group="patient")
    assert study.fit().held_out["y"]["r2"] < 0.2
    assert coverage(study, cohort(1, 200, 1)) > 0.75
    result = study.evaluate(SLICED, output=tmp_path / "folds.parquet")
    assert result.design == "5 stratified folds that keep each patient whole"
    assert result.comparisons["y"]["constant"].outcome != "better"
    assert result.scores["y"]["model"]["coverage"] > 0.75
    folds = pd.read_parquet(tmp_path / "folds.parquet").fold.to_numpy().reshape(40, 4)
    assert (folds == folds[:, :1]).all()
    assert max(cell["score"] for cell in study.advise(SLICED).curve) < 0.2
    assert not study.predict(cohort(2, 100, 1)).unusual.mean() > 0.1


def test_a_real_signal_is_still_found_with_errors_that_count_patients(tmp_path):
    frame = cohort(0, signal=3)
    scores = filled(tmp_path / "a", frame, group="patient").fit(SLICED).held_out["y"]
    study = filled(tmp_path / "b", cohort(0, samples=1, signal=3), ignore="patient")
    alone = study.fit(SLICED).held_out["y"]
    assert scores["r2"] == pytest.approx(alone["r2"], abs=0.08)
    assert scores["rmse_se"] == pytest.approx(alone["rmse_se"], rel=0.35)


def test_labels_that_differ_only_within_patients_are_learned(tmp_path):
    frame = cohort(0, samples=2)
    treated = np.tile(np.repeat([0.0, 2.0], 12), 40)
    frame = frame.assign(y=treated, x1=frame.x1 / 10 + treated)
    assert filled(tmp_path, frame, group="patient").fit().held_out["y"]["r2"] > 0.9


@pytest.mark.parametrize(
    "solver", [{"solver": "exact"}, {"landmarks": 700}, {"solver": "local"}], ids=str
)
def test_large_studies_hold_out_whole_groups_on_every_solver(solver, tmp_path):
    study = filled(tmp_path, cohort(0, 600), group="patient")
    given = {"kernel": "laplace", "length_scale": 1.0, "ridge": 1e-5}
    assert study.fit(SLICED, **given, **solver).held_out["y"]["r2"] < 0.05
    assert coverage(study, cohort(1, 400, 1)) == pytest.approx(0.9, abs=0.06)
    assert study.predict(cohort(1, 400, 1)).unusual.mean() < 0.05


@pytest.mark.parametrize("sizes", [[4] * 100, [300, 50, 50], [200, 200], [395, 5], [1] * 400])
def test_the_held_out_bags_are_whole_groups_and_leave_some_to_fit(sizes):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    labels = Labels((Target("y"),), np.zeros((400, 1)), Design(groups))
    rows, _ = validation_rows(labels, np.random.default_rng(0).permutation(400))
    held = np.isin(np.arange(400), rows)
    assert not set(groups[held]) & set(groups[~held])
    assert 0 < held.sum() <= 200


def test_evaluate_honours_its_own_group_inside_each_fold(tmp_path):
    result = filled(tmp_path, cohort(0), ignore="patient").evaluate(SLICED, group="patient")
    assert result.scores["y"]["model"]["coverage"] > 0.75


def test_bags_that_come_twice_score_as_they_do_once_with_a_warning(tmp_path):
    bags, y = gaussian_bags(150)
    once = long_table(bags, y=y + np.random.default_rng(0).normal(0, 0.4, 150))
    twice = pd.concat([once, once.assign(bag=once.bag + "-copy")])
    expected = filled(tmp_path / "once", once).fit(SLICED).held_out["y"]
    study = filled(tmp_path / "twice", twice)
    with pytest.warns(UserWarning, match="150 labelled bags are those of another"):
        found = study.fit(SLICED).held_out["y"]
    assert found["r2"] == pytest.approx(expected["r2"], abs=0.02)
    assert found["r2_se"] == pytest.approx(expected["r2_se"], rel=0.25)
    bags, y = gaussian_bags(400, seed=1)
    new = long_table(bags, y=y + np.random.default_rng(1).normal(0, 0.4, 400))
    assert coverage(study, new) == pytest.approx(0.9, abs=0.06)


def test_a_few_kinds_of_bag_that_all_bags_repeat_are_not_groups():
    rng = np.random.default_rng(0)
    kind, means = rng.integers(12, size=300), rng.normal(size=12)
    bags = np.eye(12)[kind][:, None]
    model = DistributionRegressor().fit(bags, means[kind] + rng.normal(0, 0.1, 300))
    np.testing.assert_allclose(model.predict(bags), means[kind], atol=0.1)


@pytest.mark.parametrize("kept_as", ["extra", "feature", "field"])
def test_a_kept_column_that_looks_like_a_group_is_named_and_can_become_it(kept_as, tmp_path):
    frame = cohort(0).rename(columns={"patient": "family"})
    table = frame.groupby("bag", as_index=False)[["y", "family"]].first()
    if kept_as == "field":
        study = filled(tmp_path, frame.drop(columns=["y", "family"]), targets=table)
    else:
        study = filled(tmp_path, frame, ignore=["family"] * (kept_as == "extra"))
    with pytest.warns(UserWarning, match="'family' looks like a group.*--group family"):
        assert study.fit(SLICED).held_out["y"]["r2"] > 0.8
    assert "group: family" in distreg(f"add {tmp_path} --group family")["roles"]
    with warnings.catch_warnings(action="error"):
        result = study.fit(SLICED)
    assert result.held_out["y"]["r2"] < 0.2


def test_a_column_that_says_nothing_of_the_labels_is_not_called_a_group(tmp_path):
    frame = cohort(0, 160, 1).drop(columns="patient")
    frame["plate"] = np.repeat([f"plate {index % 20}" for index in range(160)], 12)
    with warnings.catch_warnings(action="error"):
        assert filled(tmp_path, frame, ignore="plate").fit(SLICED).created


def test_groups_come_from_points_or_targets_as_text_and_later_files_bring_theirs(tmp_path):
    frame = cohort(0, 10)
    frame["patient"] = frame.patient.str[3:].map(lambda n: "0" * (int(n) % 2) + str(int(n) // 2))
    frame[:240].to_csv(tmp_path / "first.csv", index=False)
    frame[240:].to_csv(tmp_path / "second.csv", index=False)
    frame.drop(columns=["y", "patient"]).to_csv(tmp_path / "points.csv", index=False)
    frame.groupby("bag")[["patient", "y"]].first().to_csv(tmp_path / "labels.csv")
    distreg(f"add {tmp_path}/a {tmp_path}/first.csv --target y --group patient")
    distreg(f"add {tmp_path}/a {tmp_path}/second.csv")
    distreg(
        f"add {tmp_path}/b {tmp_path}/points.csv --targets {tmp_path}/labels.csv --group patient"
    )
    for name in "ab":
        assert distreg(f"fit {tmp_path}/{name} --embedding sliced")["settings"]["targets"] == ["y"]
    first, second = (Study(tmp_path / name).predict(per_group=True) for name in "ab")
    assert first.patient.tolist() == list(dict.fromkeys(frame.patient))
    pd.testing.assert_frame_equal(first, second)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda f: f, {"group": "donor"}, "keeps no column 'donor'"),
        (lambda f: f, {"group": "y"}, "--group y has another role"),
        (lambda f: f.assign(patient="p"), {"group": "patient"}, "in one group"),
        (lambda f: f.assign(patient=f.index % 5), {"group": "patient"}, "constant within a bag"),
        (
            lambda f: f.assign(patient=f.patient.mask(f.bag == "s0-3")),
            {"group": "patient"},
            r"'patient' is missing for 1 labelled bag \('s0-3'\)",
        ),
    ],
)
def test_groups_that_cannot_be_used_are_refused(change, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        filled(tmp_path, change(cohort(0, 5)), **options).fit(SLICED)


def test_a_split_that_cuts_groups_is_warned_of(tmp_path):
    frame = cohort(0).assign(half=np.tile(np.repeat(["train", "test"], 24), 40))
    study = filled(tmp_path, frame, group="patient", ignore="half")
    with pytest.warns(UserWarning, match="separates related bags 40 times"):
        study.evaluate(SLICED, split="half")


def test_a_prediction_for_each_group_is_the_mean_of_its_bags(tmp_path, client):
    frame, study = cohort(0, signal=3), Study(tmp_path / "study", client=client)
    study.add(frame, target="y", group="patient")
    study.fit(SLICED)
    new = cohort(1, 30, 3).drop(columns="y").sample(frac=1, random_state=0)
    by_bag = study.predict(new.drop(columns="patient")).set_index("bag").y
    expected = by_bag.groupby(new.groupby("bag").patient.first()).mean()
    table = study.predict(new, per_group=True, interval=0.8)
    assert list(table)[:2] == ["patient", "y"]
    assert (table.n_bags == 3).all()
    assert (table.n_points == 36).all()
    np.testing.assert_allclose(table.y, expected[table.patient])

    study.export(tmp_path / "model")
    new.to_parquet(tmp_path / "new.parquet")
    result = distreg(
        f"predict {tmp_path}/model {tmp_path}/new.parquet --per-group -o {tmp_path}/out/"
    )
    assert result["n_predictions"] == 30
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "out").y, table.y)
    with pytest.raises(InputError, match="needs each bag's 'patient'"):
        study.predict(new.drop(columns="patient"), per_group=True)


def test_predictions_for_groups_need_groups(tmp_path):
    filled(tmp_path / "study", cohort(0, 10).drop(columns="patient")).fit(SLICED)
    assert "--group" in refusal(f"predict {tmp_path}/study --per-group -o {tmp_path}/out.csv")


def test_predictions_of_bags_that_the_model_was_fitted_on_are_marked(tmp_path):
    study = filled(tmp_path / "study", cohort(0, 10), group="patient")
    study.fit(SLICED)
    study.add(cohort(1, 2))
    assert study.predict().in_training.tolist() == [True] * 40 + [False] * 8
    assert study.predict(per_group=True).in_training.tolist() == [True] * 10 + [False] * 2
    _, out, err = attempt(f"predict {tmp_path}/study -o {tmp_path}/out.csv")
    assert "fitted on 40 of these bags" in out + err
    assert models.load(ZarrStore.at(study.location)).schema.group == "patient"
