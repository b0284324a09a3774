from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeCV
from sklearn.metrics import recall_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from distreg_dask import Bags, SlicedWasserstein, Study
from distreg_dask.pipeline.fit.search import Search
from tests.commands import attempt, distreg, refusal
from tests.examples import dense_predictions, gaussian_bags, kernel_matrix, long_table

BAGS, Y = gaussian_bags(60, sizes=(20, 40), weighted=True)
SITES = np.array([f"site{index % 7}" for index in range(60)])
FRAME = long_table(BAGS, y=Y, site=SITES)
QUICK = "--embedding sliced --kernel laplace --length-scale 2 --ridge 0.001"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def add(frame=FRAME, flags="--target y --ignore site", study="study"):
    frame.to_csv("bags.csv", index=False)
    distreg(f"add {study} bags.csv --weight w {flags}")


def write_labels(**columns):
    pd.DataFrame({"bag": BAGS.ids, **columns}).to_csv("labels.csv", index=False)


def held_out():
    return pd.read_csv("out.csv", index_col="bag", dtype={"fold": str})


def test_predictions_and_scores_are_those_of_a_direct_solve_in_each_fold():
    add()
    result = distreg(f"evaluate study {QUICK} -o out.csv")
    distreg(f"fit study {QUICK}")
    stored, table = Study("study").embeddings(), held_out()
    vectors, table = stored.compute(), table.loc[stored.ids]
    y, kernel = table.y_actual.to_numpy(), kernel_matrix("laplace", 2, vectors, vectors)
    constant = np.empty(60)
    for fold in "12345":
        test = (table.fold == fold).to_numpy()
        expected = dense_predictions(
            kernel[~test][:, ~test], kernel[test][:, ~test], y[~test], 1e-3
        )
        np.testing.assert_allclose(table.y[test], expected, atol=1e-6)
        constant[test] = y[~test].mean()
    scores = result["scores"]["y"]
    np.testing.assert_allclose(table.y_actual[BAGS.ids], Y)
    assert scores["model"]["rmse"] == pytest.approx(np.sqrt(np.mean((table.y - y) ** 2)))
    assert scores["constant"]["rmse"] == pytest.approx(np.sqrt(np.mean((constant - y) ** 2)))
    assert (
        scores["model"]["coverage"] == table.y_actual.between(table.y_lower, table.y_upper).mean()
    )
    assert all(s["r2_se"] > 0 and s["explained_variance"] < 1 for s in scores.values())


def test_the_bag_mean_baseline_is_ridge_on_weighted_means_with_one_hot_columns():
    rng = np.random.default_rng(0)
    frame = FRAME.assign(kind=np.where(rng.random(len(FRAME)) < FRAME.y / 3, "a", "b"))
    add(frame)
    result = distreg(f"evaluate study {QUICK} -o out.csv")
    table = held_out()
    columns = pd.get_dummies(frame[["x1", "x2", "kind"]]).mul(frame.w, axis=0)
    means = columns.groupby(frame.bag).sum().div(frame.groupby("bag").w.sum(), axis=0)
    means, errors = means.loc[table.index], []
    for _, test in table.groupby("fold"):
        ridge = make_pipeline(StandardScaler(), RidgeCV(48 * np.logspace(-8, 3, 34)))
        ridge.fit(means.drop(test.index), table.y_actual.drop(test.index))
        errors += list(ridge.predict(means.loc[test.index]) - test.y_actual)
    expected = np.sqrt(np.mean(np.square(errors)))
    assert result["scores"]["y"]["bag_mean"]["rmse"] == pytest.approx(expected, rel=1e-6)


def test_held_out_labels_do_not_affect_the_settings_and_no_choice_is_stored():
    add(FRAME.drop(columns="y"), "--ignore site")
    part = np.where(np.arange(60) < 15, "Test", "train")
    results = []
    for y in (Y, np.where(part == "Test", -100 * Y, Y)):
        write_labels(y=y, part=part)
        distreg("add study --targets labels.csv --target y")
        results.append((distreg("evaluate study --split part -o out.csv"), held_out()))
    (first, before), (second, after) = results
    assert list(before.index) == list(BAGS.ids[:15])
    pd.testing.assert_frame_equal(before.drop(columns="y_actual"), after.drop(columns="y_actual"))
    assert first["folds"] == second["folds"]
    assert (first["computed"]["bags_embedded"], second["computed"]["bags_embedded"]) == (60, 0)
    kept = {path.name for path in Path("study").iterdir()}
    assert kept.isdisjoint({"models", "fits", "spaces", "tunings", "tiles", "layouts", "solutions"})


def test_results_follow_the_seed_and_not_the_order_of_rows():
    add()
    add(FRAME.sample(frac=1, random_state=0), study="shuffled")
    first, table = distreg(f"evaluate study {QUICK} -o out.csv"), held_out()
    second = distreg(f"evaluate shuffled {QUICK} -o out.csv")
    assert held_out().fold.to_dict() == table.fold.to_dict()
    for name, scores in first["scores"]["y"].items():
        assert second["scores"]["y"][name] == pytest.approx(scores, abs=1e-5)
    distreg(f"evaluate study {QUICK} --seed 1 -o out.csv")
    assert held_out().fold.to_dict() != table.fold.to_dict()


def test_workers_give_the_same_answer():
    add()
    answers = []
    for workers in (0, 1):
        with Study("study", workers) as study:
            embedding = SlicedWasserstein(n_directions=8)
            answers.append(asdict(study.evaluate(embedding, folds=2, importance=True)))
    assert answers[1]["scores"]["y"]["model"] == pytest.approx(answers[0]["scores"]["y"]["model"])
    for here, there in zip(*(answer["importance"]["y"] for answer in answers), strict=True):
        assert there == pytest.approx(here)


@pytest.mark.parametrize("flag", ["--group", "--split"])
def test_a_column_of_the_points_keeps_its_bags_together(flag):
    add()
    result = distreg(f"evaluate study {QUICK} {flag} site -o out.csv")
    folds = held_out().fold[BAGS.ids].groupby(SITES)
    assert (folds.nunique() == 1).all()
    assert len(result["folds"]) == folds.first().nunique() == (5 if flag == "--group" else 7)


def test_classes_are_stratified_and_scored_as_scikit_learn_scores_them():
    classes = np.array(["low", "middle", "high"])[np.digitize(Y, np.quantile(Y, [1 / 6, 1 / 2]))]
    add(long_table(BAGS, y=classes), "--target y")
    scores = distreg("evaluate study --embedding sliced -o out.csv")["scores"]["y"]["model"]
    table = held_out()
    assert (pd.crosstab(table.fold, table.y_actual) == [6, 2, 4]).all(axis=None)
    probabilities = table[["y_p_high", "y_p_low", "y_p_middle"]]
    assert scores["auc"] == pytest.approx(
        roc_auc_score(table.y_actual, probabilities, multi_class="ovr")
    )
    assert scores["accuracy"] == (table.y == table.y_actual).mean() > 0.6
    recall = recall_score(table.y_actual, table.y, average=None)
    assert list(scores["recall"].values()) == pytest.approx(recall)


def test_the_constant_is_at_chance_even_when_each_fold_holds_one_class():
    add(long_table(BAGS, y=np.arange(60) % 2, site=np.arange(60) % 4), "--target y --ignore site")
    constant = distreg(f"evaluate study {QUICK} --task classify --split site")["scores"]["y"]
    assert (constant["constant"]["auc"], constant["constant"]["accuracy"]) == (0.5, 0.5)


def test_a_class_of_one_bag_and_targets_with_gaps():
    add(FRAME.drop(columns="y"), "--ignore site")
    kind = np.where(np.median(Y) < Y, "a", "b").astype(object)
    kind[:8] = ["rare", *[""] * 7]
    write_labels(y=np.where(np.arange(60) % 3, Y, np.nan), kind=kind)
    distreg("add study --targets labels.csv")
    result = distreg("evaluate study --embedding sliced --importance -o out.csv")
    table = held_out()
    assert result["n_bags"] == len(table) == 58
    assert (table.y_actual.count(), table.kind_actual.count()) == (40, 53)
    rmse = np.sqrt(((table.y - table.y_actual) ** 2).mean())
    assert result["scores"]["y"]["model"]["rmse"] == pytest.approx(rmse)
    assert result["scores"]["kind"]["model"]["recall"]["rare"] == 0
    assert [result["importance"][name][0]["n_bags"] for name in ("y", "kind")] == [40, 53]


def test_the_verdict_tells_spread_from_means_from_covariates_from_noise():
    rng = np.random.default_rng(1)
    frame, age = FRAME.drop(columns=["y", "site"]), rng.normal(size=60)
    add(frame, "")
    means = [np.average(bag.x1, weights=bag.w) for _, bag in frame.groupby("bag", sort=False)]
    write_labels(
        spread=[bag.std(axis=0).mean() for bag in BAGS],
        mean=means + rng.normal(0, 0.2, 60),
        aged=age + rng.normal(0, 0.2, 60),
        noise=rng.permutation(Y),
        age=age,
    )
    distreg("add study --targets labels.csv --covariate age")

    def verdict(target, flags="--ignore age"):
        result = distreg(f"evaluate study --folds 3 --target {target} {flags}")
        assert ("covariates" in result["scores"][target]) == (not flags)
        return result["verdicts"][target]

    assert "clearly beats a linear fit to the bags' means" in verdict("spread")
    assert "no more signal than their means" in verdict("mean")
    assert "no more signal than the covariates" in verdict("aged", "")
    assert "No signal" in verdict("noise")


def test_boosted_trees_find_a_step_in_one_columns_maximum_and_are_said_to_win():
    rng = np.random.default_rng(0)
    points = rng.uniform(size=(200, 5, 6))
    frame = pd.DataFrame(points.reshape(-1, 6)).add_prefix("x").assign(bag=np.arange(1000) // 5)
    y = points[:, :, 2].max(axis=1) > 0.87
    add(frame.assign(w=1, y=1e-6 * y.repeat(5)), "--target y")
    result = distreg(f"evaluate study {QUICK} --folds 2")
    assert result["scores"]["y"]["boosted_trees"]["r2"] > 0.9
    assert result["comparisons"]["y"]["boosted_trees"]["outcome"] == "worse"
    assert "Boosted trees on the bags' aggregates clearly beat the model" in result["verdicts"]["y"]


def test_the_command_prints_a_table_of_scores():
    add()
    status, out, _ = attempt(f"evaluate study {QUICK} --importance")
    assert status == 0
    for words in (
        "60 held-out bags",
        "RMSE",
        "constant",
        "bag means",
        "±",
        "For y",
        "x1",
        "sliced",
    ):
        assert words in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--folds 1", "Ask for 2 to 60 folds"),
        ("--folds 61", "Ask for 2 to 60 folds"),
        ("--folds 8 --group site", "7 groups"),
        ("--group sight", "Did you mean 'site'"),
        ("--group x1", "varies within bag"),
        ("--group site --split site", "not both"),
        ("--split patchy", "is empty for 1 labelled bag ('b0')"),
        ("--split three", "Mark every bag 'train' or 'test'"),
        ("--split lopsided", "leaves 1 bag"),
        ("--seed=-1", "0 or more"),
        ("-o out.txt", ".csv or .parquet"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_embedded(flags, message):
    add()
    write_labels(
        patchy=["", *"ab" * 29, "a"],
        three=["train", "valid", "test"] * 20,
        lopsided=["train", *["test"] * 59],
        y=Y,
    )
    distreg("add study --targets labels.csv")
    assert message in refusal(f"evaluate study {flags}")
    assert not Path("study/embeddings").exists()


def test_principal_components_are_fitted_without_the_held_out_bags(tmp_path, monkeypatch):
    rng, fitted = np.random.default_rng(0), []
    points, fold = rng.normal(size=(40, 30, 70)), np.arange(40) % 2
    points[fold == 0, :, :2] = points[fold == 0, :, :1]
    points[fold == 1, :, 2:4] = points[fold == 1, :, 2:3]
    weigh_views = Search.weigh_views

    def spy(search, encoder):
        first = np.abs(encoder.views["components"].state["components"][0])
        fitted.append((fold[search.labelled][0], sorted(np.argsort(-first)[:2])))
        return weigh_views(search, encoder)

    monkeypatch.setattr(Search, "weigh_views", spy)
    study = Study(tmp_path, workers=0)
    frame = long_table(
        Bags.from_arrays(points), y=rng.normal(size=40), site=np.array([*"ab"])[fold]
    )
    study.add(frame, target="y", covariate="site")
    study.evaluate(folds=2, group="site")
    assert sorted(fitted) == [(0, [0, 1]), (1, [2, 3])]
