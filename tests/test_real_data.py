"""The commands fit a useful model to each public data set, in the form it was published in."""

import numpy as np
import pandas as pd
import pytest

from distreg_dask import Study
from tests.commands import attempt, distreg


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, real_data):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(real_data.resolve())


def one_fold(labels):
    """Evaluate with every fifth labelled bag held out."""
    parts = ["train" if index % 5 else "test" for index in range(len(labels))]
    labels.sort_index().to_frame().assign(part=parts).to_csv("parts.csv")
    distreg("add study --targets parts.csv")
    return distreg("evaluate study --split part")


def test_musk1():
    distreg("add study data/musk1/clean1.data --no-header --bag c1 --ignore c2 --target c169")
    result = distreg("evaluate study --task classify --folds 3")
    assert result["scores"]["c169"]["model"]["accuracy"] > 0.7
    assert result["comparisons"]["c169"]["constant"]["outcome"] == "better"


def test_freesolv():
    labels = pd.read_csv("data/freesolv/targets.csv")
    distreg("add study data/freesolv/atoms.csv --bag molecule --targets data/freesolv/targets.csv")
    result = one_fold(labels.set_index("molecule").hydration_energy)
    assert result["scores"]["hydration_energy"]["model"]["r2"] > 0.8
    assert result["comparisons"]["hydration_energy"]["bag_mean"]["outcome"] == "better"


@pytest.mark.filterwarnings("ignore:These columns are left out")
def test_chem97():
    features = "--features gender --features age --features gcsescore"
    path = "data/chem97/Chem97.csv"
    distreg(f"add study {path} --bag school {features} --target score --aggregate mean")
    result = one_fold(pd.read_csv(path).groupby("school").score.mean())
    assert result["scores"]["score"]["model"]["r2"] > 0.4
    assert result["comparisons"]["score"]["constant"]["outcome"] == "better"

    distreg(
        "fit study --embedding location"
    )  # The additive model takes only its scaling from a fit.
    pupils = pd.read_csv(path).assign(weight=1)
    bands = [pupils.gcsescore < 6, pupils.gcsescore >= 7]
    pupils["band"] = np.select(bands, ["low", "high"], "middle")
    errors, misses = subgroup_errors(
        Study("study"), pupils, "school", "score", ["gender", "band"], 20
    )
    assert len(errors) == 442
    assert np.sqrt(np.mean(errors**2)) <= 0.40
    assert misses.max() <= 1e-6


def test_us_states():
    labels = "--targets data/us_states/statelevel_predictors.csv --target repvote"
    distreg(f"add study data/us_states/poststrat_df.csv --bag state --weight n {labels}")
    result = distreg("evaluate study")
    assert result["comparisons"]["repvote"]["constant"]["outcome"] == "better"

    distreg("fit study")
    distreg("predict study --by male -o sexes.csv")
    sexes = pd.read_csv("sexes.csv")
    assert len(sexes) == 100
    assert (sexes.repvote.between(0, 1) | sexes.extrapolation).all()


def test_a_cohort_of_fcs_files_is_evaluated_in_two_commands():
    transforms = "--transform log10 --transform 'FS Lin=none'"
    distreg(f"add study data/aml --targets data/aml/fcs_info.csv --target Label {transforms}")
    assert distreg("evaluate study")["scores"]["Label"]["model"]["accuracy"] >= 0.9
    assert distreg("evaluate study --split dataset")["n_bags"] < 20


def test_images_of_one_lung_are_held_out_together():
    labels = "--targets data/lung/images.csv --target days"
    distreg(f"add study data/lung/cells.parquet --bag image {labels}")
    assert "'patient' looks like a group" in attempt("fit study --embedding sliced")[2]
    distreg("add study --group patient")
    fitted, evaluated = (
        distreg(f"{verb} study --embedding sliced") for verb in ("fit", "evaluate")
    )
    for scores in (fitted["held_out"]["days"], evaluated["scores"]["days"]["model"]):
        assert scores["r2"] == pytest.approx(0, abs=0.1)
    assert evaluated["verdicts"]["days"].startswith("No signal")


def subgroup_errors(study, people, bag, target, columns, least):
    """Return the additive subgroups' errors where they have enough people, and in adding up."""
    people = people.assign(**{bag: people[bag].astype(str)}, total=people[target] * people.weight)
    errors, misses, whole = [], [], people.groupby(bag)[["total", "weight"]].sum()
    for column in columns:
        sums = people.groupby([bag, column])[["total", "weight"]].sum()
        cells = study.predict(people, by=column, additive=True).join(sums, on=[bag, column])
        added = (cells[target] * cells.weight).groupby(cells[bag]).sum()
        misses += list((added - whole.total) / whole.weight)
        cells = cells[(cells.n_points >= least) & (cells[column] != "middle")]
        errors += list(cells[target] - cells.total / cells.weight)
    return np.array(errors), np.abs(misses)


@pytest.mark.filterwarnings("ignore:These columns are left out")
def test_the_voters_of_each_state_add_up_and_a_split_by_degree_is_flagged():
    roles = "--bag state --weight weight --target dem --aggregate mean"
    distreg(f"add study data/ces/voters.csv.gz {roles}")
    distreg("fit study --set regression.range=[0,1]")
    study, voters = Study("study"), pd.read_csv("data/ces/voters.csv.gz")
    columns = ["race", "degree", "sex", "urban"]
    errors, misses = subgroup_errors(study, voters, "state", "dem", columns, 50)
    assert len(errors) == 434
    assert np.sqrt(np.mean(errors**2)) <= 0.095
    assert misses.max() <= 1e-6
    assert study.predict(by="degree").extrapolation.all()
