"""Bad data and bad models stay out of service until a person has mended or settled them."""

import re

import numpy as np
import pandas as pd
import pytest

from distreg_dask import DistregWarning
from tests.commands import attempt, distreg, refusal
from tests.refresh.scheduled_site import Site, base_names
from tests.services import deliver, long_table

pytestmark = pytest.mark.filterwarnings("ignore::distreg_dask.errors.DistregWarning")
ON_DELIVERIES = {"max_rmse": 1.5, "min_r2": -5.0, "max_distance": 4.0, "max_unusual": 0.9}
SHIFT = {"max_prediction_shift": 1.0}


def labels_of(table):
    return table.groupby("bag")["y"].first()


@pytest.mark.parametrize("checks", [ON_DELIVERIES, SHIFT])
def test_all_past_labels_in_another_unit_are_a_breach_that_reject_undoes(site, checks):
    before = site.study.predict().set_index("bag")["y"]
    site.deliver("past.csv", 0, 40, factor=60)
    for _ in range(2):
        result = site.run(checks)
        assert result.model == 1
        assert "past.csv" in result.breaches[0]
        assert "distreg reject" in result.breaches[0]
        assert site.mean_prediction() == pytest.approx(before.mean())

    decision = distreg(f"reject {site.path}")
    assert (base_names(decision["files"]), decision["add"]["relabelled"]) == (["past.csv"], 40)
    result = site.run(checks)
    assert (result.breaches, result.model, result.fit.created) == ([], 1, False)
    assert site.study.status().held is None


def test_a_change_of_unit_that_is_accepted_is_served_by_the_next_run(site):
    checks = ON_DELIVERIES | SHIFT
    site.deliver("past.csv", 0, 40, factor=60)
    assert site.run(checks).fit is None
    assert base_names(distreg(f"accept {site.path}")["files"]) == ["past.csv"]
    result = site.run(checks)
    assert (result.breaches, result.model) == ([], 2)
    mean_label = 60 * labels_of(long_table(0, 40)).mean()
    assert site.mean_prediction() == pytest.approx(mean_label, rel=0.01)


def test_a_bad_day_stands_through_good_days_until_it_is_mended(site):
    site.deliver("monday.csv", 40, 10, factor=10)
    limit = {"max_rmse": 9.0}
    (first,) = site.run(limit).breaches
    for day, name in enumerate(["tuesday.csv", "wednesday.csv"]):
        site.deliver(name, 100 + 50 * day, 50)
        result = site.run(limit)
        assert (result.breaches, result.fit) == ([first], None)
    assert result.review.scores["y"]["rmse"] < 9  # Taken together, the days would pass.
    assert "monday.csv" in first

    site.deliver("monday.csv", 40, 10)
    result = site.run(limit)
    assert (result.breaches, result.model, result.fit.n_bags) == ([], 2, 150)


def test_reject_withdraws_only_the_bad_file_of_a_run(site):
    site.deliver("bad.csv", 40, 10, factor=10)
    site.deliver("good.csv", 50, 10)
    site.deliver("small.csv", 60, 2)
    site.run({"max_rmse": 1.5})
    decision = site.study.reject()
    assert (base_names(decision.files), decision.add.removed) == (["bad.csv"], 10)
    result = site.run({"max_rmse": 1.5})
    assert (result.breaches, result.fit.n_bags) == ([], 52)


def test_files_of_one_bag_are_judged_with_the_others_of_their_run(site):
    for index in range(40, 52):
        site.deliver(f"{index}.csv", index, 1, shift=20.0 * (index == 40))
    assert site.run({"max_unusual": 0.5}).breaches == []
    for index in range(52, 55):
        site.deliver(f"{index}.csv", index, 1, shift=-20.0)
    site.run({"max_unusual": 0.5})
    site.deliver("later.csv", 60, 20)
    (breach,) = site.run({"max_unusual": 0.5}).breaches
    assert re.findall(r"\w+\.csv", breach) == ["52.csv", "53.csv", "54.csv"]
    assert "the share of 3 new bags" in breach


def test_a_table_of_labels_answers_for_its_scores_and_the_points_stay(tmp_path):
    site, data = Site(tmp_path), {"targets": "labels/*.csv"}
    for name, first, count, factor in (("a", 0, 30, 1), ("b", 30, 10, 10)):
        site.deliver(f"{name}.csv", first, count, labelled=False)
        labels = (labels_of(long_table(first, count)) * factor).reset_index()
        deliver(tmp_path, f"labels/of-{name}.csv", labels)
        result = site.run({"max_rmse": 1.5}, data=data)
    (breach,) = result.breaches
    assert re.findall(r"[\w-]+\.csv", breach) == ["of-b.csv"]
    site.study.reject()
    status = site.study.status()
    assert (status.n_bags, status.n_labelled) == (40, 30)


def test_a_table_that_changes_a_covariate_answers_for_the_distances(tmp_path):
    site, data = Site(tmp_path), {"targets": "labels.csv", "covariate": "age"}
    site.deliver("a.csv", 0, 20, labelled=False)
    labels = labels_of(long_table(0, 20)).reset_index()
    for unit in (1, 365):
        deliver(tmp_path, "labels.csv", labels.assign(age=unit * np.arange(30.0, 50.0)))
        result = site.run({"max_distance": 4.0}, data=data)
    (breach,) = result.breaches
    assert "labels.csv': the median distance of 20 new bags" in breach
    site.study.reject()
    assert site.run({"max_distance": 4.0}, data=data).breaches == []


def test_changes_by_hand_are_judged_apart_and_cannot_be_rejected(site):
    site.study.add(targets=(labels_of(long_table(0, 3)) * 10).reset_index())
    site.deliver("good.csv", 40, 10)
    (breach,) = site.run({"max_rmse": 1.5}).breaches
    assert breach.startswith("In the changes made by hand: the rmse of model 1 for 'y' on 3 ")
    status, out, _ = attempt(f"reject {site.path}")
    assert (status, site.study.status().n_bags) == (0, 50)
    assert "nothing to withdraw" in out
    assert "cannot be withdrawn" in out
    assert site.study.accept().changed
    assert site.run({"max_rmse": 1.5}).model == 2


def test_the_figures_of_a_candidate_are_those_of_its_predictions(site):
    site.deliver("day.csv", 40, 12, factor=1.5)
    result = site.run({"max_prediction_shift": 100.0})
    old, new = (site.study.predict(model=number)["y"] for number in (1, 2))
    shift = np.sqrt(((new - old) ** 2).mean()) / labels_of(long_table(0, 40)).std(ddof=0)
    assert result.candidate.prediction_shift["y"] == pytest.approx(shift, rel=1e-6)

    # Each held-out prediction is worked out again by a dense solve without that bag.
    y = labels_of(pd.concat(pd.read_csv(path) for path in site.folder.glob("inbox/*.csv")))
    gram = site.study.gram(2)
    kernel, y = np.asarray(gram), y[gram.ids].to_numpy()
    was_there = np.isin(gram.ids, labels_of(long_table(0, 40)).index)

    def left_out(row, among):
        others = np.setdiff1d(among, [row])
        system = kernel[np.ix_(others, others)] + len(among) * 1e-3 * np.eye(len(others))
        mean = y[others].mean()
        return mean + kernel[row, others] @ np.linalg.solve(system, y[others] - mean)

    def error(rows, among):
        return np.sqrt(np.mean([(left_out(row, among) - y[row]) ** 2 for row in rows]))

    past, everything = np.flatnonzero(was_there), np.arange(len(y))
    kinds = (past, np.flatnonzero(~was_there))
    ratio = max(error(rows, everything) / error(rows, past) for rows in kinds)
    assert result.candidate.degradation["y"] == pytest.approx(ratio, rel=0.02)


@pytest.mark.parametrize("remedy", ["accept", "fit", "limit"])
def test_a_held_candidate_is_kept_and_not_refitted_until_a_remedy_serves_it(site, remedy):
    checks, data = {"max_degradation": 2.0}, {"keep_models": 1}
    site.deliver("bad.csv", 40, 10, factor=10)
    result = site.run(checks, data=data)
    assert (result.fit.model, result.candidate.held, result.model) == (2, True, 1)
    assert "checks.max_degradation is 2" in result.breaches[0]
    assert site.run(checks, data=data).breaches == result.breaches
    status = site.study.status()
    assert (status.in_service, status.held, len(status.models)) == (1, 2, 2)
    assert "(held by a breach)" in attempt(f"status {site.path}")[1]

    if remedy == "accept":
        assert site.study.accept().model == 2
    elif remedy == "fit":
        assert not site.study.fit(site.config.settings).created
    result = site.run({"max_degradation": 1000.0} if remedy == "limit" else checks)
    assert (result.breaches, result.model, result.fit.created) == ([], 2, False)


def test_good_days_do_not_dilute_a_held_candidate_and_outlive_its_rejection(site):
    site.deliver("bad.csv", 40, 10, factor=10)
    site.run(SHIFT)
    site.deliver("good.csv", 50, 20)
    result = site.run(SHIFT)
    assert (result.fit, result.candidate.model, len(result.breaches)) == (None, 2, 1)
    decision = site.study.reject()
    assert (base_names(decision.files), decision.candidate, decision.model) == (["bad.csv"], 2, 1)
    result = site.run(SHIFT)
    assert (result.breaches, result.model, result.fit.n_bags) == ([], 3, 60)


def test_mending_the_data_of_a_held_candidate_makes_a_new_one(site):
    site.deliver("day.csv", 40, 10, factor=10)
    site.run(SHIFT)
    site.deliver("day.csv", 40, 10)
    result = site.run(SHIFT | {"max_degradation": 2.0})
    assert (result.breaches, result.model, site.study.status().held) == ([], 3, None)


def test_worse_settings_are_held_with_no_new_bag_and_a_rejected_model_never_serves(site):
    checks, worse = {"max_degradation": 1.2}, {"ridge": 100.0}
    assert site.run(checks, regression=worse).candidate.held
    decision = site.study.reject()
    assert (decision.candidate, base_names(decision.files)) == (2, [])
    assert site.run({}, regression=worse).model == 3


def test_a_degradation_that_cannot_be_measured_is_said_to_limit_nothing(site):
    site.deliver("past.csv", 0, 40, factor=2)
    with pytest.warns(DistregWarning, match="max_degradation limits nothing for 'y'"):
        assert site.run({"max_degradation": 1.1}).candidate.degradation == {}


def test_a_candidate_with_a_new_class_is_compared_by_its_probabilities(tmp_path):
    site, table = Site(tmp_path), long_table(0, 30)
    table["y"] = np.where(table["y"] > 2, "wide", "narrow")
    deliver(tmp_path, "inbox/a.csv", table)
    site.run({})
    deliver(tmp_path, "inbox/b.csv", long_table(30, 12, shift=5.0).assign(y="apart"))
    candidate = site.run({"max_prediction_shift": 0.2}).candidate
    old, new = (site.study.predict(model=number).filter(like="y_p_") for number in (1, 2))
    moved = np.sqrt((new.sub(old, fill_value=0) ** 2).sum(axis=1).mean())
    deviation = np.sqrt(pd.get_dummies(labels_of(table)).var(ddof=0).sum())
    assert candidate.prediction_shift["y"] == pytest.approx(moved / deviation, rel=1e-6)
    assert candidate.held


def test_accept_covers_unlabelled_bags_under_a_pin_but_nothing_that_no_run_has_seen(site):
    site.study.pin(1)
    site.deliver("far.csv", 40, 10, shift=20.0, labelled=False)
    site.run(ON_DELIVERIES)
    site.study.add(long_table(50, 10).assign(y=100.0))
    assert "next run checks" in site.study.accept().notes[0]
    breaches = site.run(ON_DELIVERIES).breaches
    assert breaches
    assert all("by hand" in breach for breach in breaches)
    site.study.remove([f"b{index}" for index in range(50, 60)])
    assert site.run(ON_DELIVERIES).breaches == []


def test_accepting_one_delivery_does_not_excuse_a_model_of_the_next(site):
    checks = {"max_distance": 4.0} | SHIFT
    site.deliver("far.csv", 40, 10, shift=20.0)
    site.run(checks)
    site.study.accept()
    site.deliver("bad.csv", 50, 10, factor=10)
    result = site.run(checks)
    assert (result.candidate.held, result.model) == (True, 1)
    assert base_names(site.study.reject().files) == ["bad.csv"]


@pytest.mark.parametrize(("command", "n_bags"), [("accept", 3), ("reject", 40)])
def test_a_held_file_is_a_breach_until_it_is_settled(site, command, n_bags):
    site.deliver("past.csv", 0, 3)
    result = site.run({})
    assert (len(result.breaches), result.fit) == (1, None)
    assert base_names(distreg(f"{command} {site.path}")["files"]) == ["past.csv"]
    result = site.run({})
    assert (result.breaches, result.add.n_bags) == ([], n_bags)


def test_accepted_bad_files_no_longer_count_but_new_ones_do(site):
    checks = {"max_skipped_files": 0}
    (site.folder / "inbox/empty.csv").touch()
    assert site.run(checks).breaches
    assert site.study.accept().changed
    assert site.run(checks).breaches == []
    (site.folder / "inbox/another.csv").touch()
    assert "skips 1 file" in site.run(checks).breaches[0]


def test_a_named_file_is_withdrawn_without_a_breach(site):
    path = site.deliver("past.csv", 0, 36)
    assert site.run({}).add.removed == 4
    for command in ("accept", "reject"):
        assert "There is nothing to" in attempt(f"{command} {site.path}")[1]
    assert "Did you mean 'past.csv'" in refusal(f"reject {site.path} pats.csv")
    assert distreg(f"reject {site.path} {path}")["add"]["added"] == 4
    assert site.run({}).fit.n_bags == 40
