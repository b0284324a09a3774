"""Additive subgroups, subgroups by several columns, and the flag of extrapolation."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from distreg_dask import DistributionRegressor, InputError, Study
from distreg_dask.config import Config
from tests.commands import distreg, refusal

FIXED = {"n_directions": 4, "n_quantiles": 4, "kernel": "laplace", "length_scale": 2, "ridge": 1e-3}


def census(districts=60, seed=0):
    """Return weighted people whose own chance of a vote, and own income, are known."""
    rng = np.random.default_rng(seed)
    district = np.repeat(np.arange(districts), rng.integers(60, 140, districts))
    count = len(district)
    age = rng.normal(rng.normal(50, 8, districts)[district], 12)
    degree = rng.random(count) < rng.uniform(0.2, 0.6, districts)[district]
    people = pd.DataFrame({"bag": [f"d{seed}-{number}" for number in district], "age": age})
    return people.assign(
        degree=np.where(degree, "yes", "no"),
        coin=rng.choice(["heads", "tails"], count),
        w=rng.integers(0, 4, count),
        vote=100 * expit(2.5 * degree - 2 + (age - 50) / 10),
        income=10 * degree - np.abs(age - 50),
    )


def means(people, keys):
    weighted = people[["vote", "income"]].mul(people.w, axis=0).assign(w=people.w)
    sums = weighted.groupby([people[key] for key in keys]).sum().query("w > 0")
    return sums[["vote", "income"]].div(sums.w, axis=0).assign(mass=sums.w)


def errors_in_adding_up(found, people, expected, by):
    masses = means(people, ["bag", *by]).mass[pd.MultiIndex.from_frame(found[["bag", *by]])]
    totals = means(found.assign(w=masses.to_numpy()), ["bag"])
    return (totals - expected)[["vote", "income"]].abs().to_numpy()


PEOPLE = census()


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    study = Study(tmp_path_factory.mktemp("site") / "study", workers=0)
    study.add(PEOPLE, target=["vote", "income"], aggregate="mean", weight="w", ignore="coin")
    study.fit("sliced", range={"vote": (0, 100)}, **FIXED)
    return study


@pytest.mark.parametrize("by", [["degree"], ["degree", "coin"]])
def test_additive_subgroups_find_the_truth_and_add_up(study, by):
    found = study.predict(by=by, additive=True)
    truth = found[["bag", *by]].join(means(PEOPLE, ["bag", *by]), on=["bag", *by])
    assert len(found) == len(means(PEOPLE, ["bag", *by]))
    assert (found.vote - truth.vote).abs().max() < 0.5
    # A degree is worth 10. The income's kink is not quite at one of the model's.
    assert (found.income - truth.income).abs().mean() < 0.3
    assert found.anchored.all()
    assert errors_in_adding_up(found, PEOPLE, means(PEOPLE, ["bag"]), by).max() < 1e-9


def test_the_subgroups_of_a_bag_with_no_label_add_up_to_its_prediction(study):
    people = census(5, seed=1)
    records = people.drop(columns=["vote", "income"])
    found, whole = study.predict(records, by="degree", additive=True), study.predict(records)
    assert not found.anchored.any()
    assert errors_in_adding_up(found, people, whole.set_index("bag"), ["degree"]).max() < 1e-9


def test_labels_at_the_ends_of_the_range_add_up_and_others_are_refused(study):
    people = census(2, seed=1)
    people["vote"] = np.where(people.bag == "d1-0", 0.0, 100.0)
    found = study.predict(people, by="degree", additive=True)
    assert found.vote.tolist() == pytest.approx([0, 0, 100, 100], abs=1e-9)
    with pytest.raises(InputError, match=r"vote of 'd1-1' lies outside 0 to 100"):
        study.predict(people.assign(vote=1.01 * people.vote), by="degree", additive=True)


def test_a_model_file_learns_from_the_labels_in_its_input(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study.export("model.zip")
    PEOPLE.to_parquet("people.parquet")
    PEOPLE.drop(columns="vote").to_parquet("bare.parquet")
    distreg("predict model.zip people.parquet --by degree --by coin --additive -o out.parquet")
    expected = study.predict(by=["degree", "coin"], additive=True)
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), expected)
    line = "predict model.zip bare.parquet --additive -o out.csv"
    assert "finds 0 bags with a vote" in refusal(f"{line} --by degree")
    assert "Name their column with --by" in refusal(line)


def test_a_scheduled_run_writes_additive_subgroups(tmp_path):
    PEOPLE.drop(columns="income").to_parquet(tmp_path / "people.parquet")
    data = {"files": str(tmp_path / "people.parquet"), "target": "vote", "aggregate": "mean"}
    asked = {"output": str(tmp_path / "out.parquet"), "by": ["degree", "coin"], "additive": True}
    sections = {"data": data | {"weight": "w"}, "embedding": {"name": "location"}, "predict": asked}
    with Study(tmp_path / "study", workers=0) as study:
        study.refresh(Config.load(None, sections))
        expected = study.predict(by=["degree", "coin"], additive=True)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), expected)


def test_a_mix_that_no_bag_has_is_flagged_and_a_random_half_is_not(study):
    assert study.predict(by="degree").extrapolation.all()
    assert study.predict(by="coin").extrapolation.mean() < 0.15


def test_the_flag_of_a_model_file_does_not_depend_on_the_rest_of_the_input(study, tmp_path):
    study.export(tmp_path / "model.zip")
    model, one = DistributionRegressor.load(tmp_path / "model.zip"), PEOPLE[PEOPLE.bag == "d0-3"]
    assert model.predict_table(one, by="degree").extrapolation.all()
    assert not model.predict_table(one, by="coin").extrapolation.any()


@pytest.mark.parametrize(
    ("outcome", "settings"),
    [(PEOPLE.vote / 100, {}), (np.exp(PEOPLE.age / 10), {"target_transform": "log"})],
    ids=["a share", "a positive target"],
)
def test_the_labels_choose_the_link_where_there_is_no_range(tmp_path, outcome, settings):
    people = PEOPLE.assign(vote=outcome, old=np.where(PEOPLE.age > 45, "yes", "no"))
    study = Study(tmp_path, workers=0)
    study.add(people, target="vote", aggregate="mean", weight="w", features=["age", "degree"])
    study.fit("location", **settings)
    found = study.predict(by="old", additive=True).set_index(["bag", "old"]).vote
    assert found.to_dict() == pytest.approx(means(people, ["bag", "old"]).vote.to_dict(), rel=0.02)


def test_classes_cannot_add_up(tmp_path):
    study = Study(tmp_path, workers=0)
    study.add(
        PEOPLE[["bag", "age", "degree"]].assign(y=PEOPLE.bag.str[-1].gt("4").map(str)), target="y"
    )
    study.fit("location")
    with pytest.raises(InputError, match="a class is no mean"):
        study.predict(by="degree", additive=True)
