"""Studies of raw events: their bags, labels, waiting windows, removal and predictions."""

import numpy as np
import pandas as pd
import pytest

from distreg_dask import (
    Bags,
    DistregWarning,
    DistributionRegressor,
    InputError,
    SlicedWasserstein,
    Study,
)
from distreg_dask.readers import limits
from tests.commands import attempt, distreg, refusal
from tests.examples import event_log

DAILY = {"bag": "shop", "time": "at", "window": "1d"}
SLICED = SlicedWasserstein(n_directions=1, n_quantiles=8)


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Study("study", workers=0)


def listed(study):
    bags = study.bags()
    return bags.sort_values(bags.columns[0], ignore_index=True)


def test_windows_span_files_and_take_their_labels_by_their_parts(study):
    events, labels = event_log(6)
    for part in range(3):
        events[part::3].to_csv(f"part{part}.csv", index=False)
    labels.to_csv("labels.csv", index=False)
    distreg("add study --bag shop part0.csv part1.csv --time at --window 1d --targets labels.csv")
    status, _, err = attempt("add study part2.csv")
    assert (status, "The rows join those that the study has in" in err) == (0, True)
    assert distreg("add study part1.csv")["replaced"] == 0

    bags = listed(study)
    assert list(bags) == ["bag", "shop", "at", "n_points", "y", "waiting"]
    assert bags.bag[0] == "s0/2024-03-01"
    assert bags[["shop", "at", "y"]].to_numpy().tolist() == labels.to_numpy().tolist()
    assert set(bags.n_points) == {12}


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda t: t.rename(columns={"day": "AT"}), {}),
        (
            lambda t: t.rename(columns={"shop": "s"}).assign(paid=t.day),
            {"targets_id": ["s", "day"]},
        ),
        (lambda t: t[["y"]].assign(bag=t.shop + "/" + t.day.astype(str)), {}),
        (lambda t: t.set_index(["shop", "day"]).y, {}),
    ],
)
def test_labels_may_name_their_windows_in_several_ways(study, change, options):
    events, labels = event_log(3)
    study.add(events, **DAILY, targets=change(labels), target="y", **options)
    assert listed(study).y.tolist() == labels.y.tolist()


def test_a_label_whose_time_is_not_a_window_s_start_is_refused(study):
    events, labels = event_log(3)
    labels["day"] = labels.day.dt.tz_localize("UTC")
    with pytest.raises(InputError, match="2024-02-29T19:00 in America/New_York is not the start"):
        study.add(events, **DAILY, time_zone="America/New_York", targets=labels)


def test_several_columns_make_an_id_for_points_labels_and_predictions(study):
    events, labels = event_log(8)
    events.assign(day=events.pop("at").dt.floor("D")).to_parquet("events.parquet")
    labels.to_csv("labels.csv", index=False)
    distreg("add study events.parquet --bag shop --bag day --targets labels.csv --covariate shop")
    study.fit(SLICED)
    table = study.predict("events.parquet").sort_values("bag")
    assert list(table)[:4] == ["bag", "shop", "day", "y"]
    assert table.day.tolist() == labels.day.astype(str).tolist()
    assert "its bag column is 'shop/day'" in refusal("add study events.parquet --bag shop")


def test_a_bag_s_time_is_its_latest_whatever_order_its_rows_come_in(study):
    events, _ = event_log(6)
    study.add(events[100:], bag="shop", time="at")
    study.add(events[:100], append=True)
    study.add(targets={"shop": ["s0"], "y": [1], "at": ["2030-01-01"]})
    assert listed(study)["at"].tolist() == events.groupby("shop")["at"].max().tolist()


@pytest.mark.parametrize("window", ["1d", None])
def test_workers_cut_the_same_bags(study, window, client, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "portion_rows", lambda columns: 100)
    events, _ = event_log(20)
    events.to_parquet("events.parquet", row_group_size=50)
    options = DAILY | {"window": window, "where": "x > -1 and at >= '2024-03-08'"}
    study.add("events.parquet", **options)
    other = Study(tmp_path / "other", client=client)
    other.add(tmp_path / "events.parquet", **options)
    pd.testing.assert_frame_equal(listed(other), listed(study))
    assert study.bags().n_points.sum() == len(events.query("x > -1 and at >= '2024-03-08'"))
    events[:50].to_parquet("old.parquet")
    with pytest.warns(DistregWarning, match="None of the 50 rows passes"):
        assert other.add(tmp_path / "old.parquet").added == 0


def test_the_rules_travel_with_the_model(study):
    events, labels = event_log(12)
    study.add(events, **DAILY, where="x > -1", min_points=9, targets=labels, target="y")
    sizes = events.query("x > -1").groupby(["shop", events["at"].dt.date]).size()
    assert 0 < study.bags().waiting.sum() == (sizes < 9).sum()
    assert study.fit(SLICED).n_bags == (sizes >= 9).sum()
    own = study.predict().set_index("bag").y
    study.export("model.zip")
    events.to_csv("events.csv", index=False)
    status, _, err = attempt("predict model.zip events.csv -o out.csv")
    assert (status, "fewer than 9 points" in err) == (0, True)
    from_file = pd.read_csv("out.csv", index_col="bag").y
    np.testing.assert_allclose(from_file, own[from_file.index], atol=1e-6)
    assert len(from_file) == len(own)

    assert "Give the files" in refusal("predict study --where 'x > 0' -o out.csv")
    everything = study.predict(events, where="true", min_points=1)
    assert everything.n_points.tolist() == [12] * 48
    bags = Bags.from_frame(events, **DAILY, where="x > -1")
    with pytest.warns(DistregWarning, match="taken as they are"):
        by_estimator = pd.Series(DistributionRegressor.load("model.zip").predict(bags), bags.ids)
    np.testing.assert_allclose(by_estimator[own.index], own, atol=1e-6)
    assert study.add(min_points=1).waiting == 0


@pytest.mark.parametrize(
    "change", [{"window": "2d"}, {"where": "x > 1"}, {"time_zone": "Asia/Tokyo"}, {"time": "x"}]
)
def test_the_first_add_fixes_how_bags_are_cut(study, change):
    events, _ = event_log(2)
    study.add(events, **DAILY)
    with pytest.raises(InputError, match="contradicts the study"):
        study.add(events, **change)
    assert study.add(events, **DAILY | {"window": "24h"}, time_zone="UTC").unchanged == 8


@pytest.mark.parametrize(
    ("write", "clock"),
    [
        (lambda at: at.dt.tz_localize("UTC"), {"time_zone": "Asia/Tokyo"}),
        (lambda at: at.dt.strftime("%d/%m/%Y %R"), {"time_format": "%d/%m/%Y %H:%M"}),
    ],
)
def test_a_filter_on_times_keeps_its_clock_when_bags_are_not_windows(study, write, clock):
    events, _ = event_log(4)
    events = events.assign(at=write(events["at"]), y=events.shop.str[1].astype(float))
    study.add(events, bag="shop", time="at", where="at >= '2024-03-02'", target="y", **clock)
    study.fit(SLICED)
    assert study.predict(events).sort_values("shop").n_points.tolist() == [*listed(study).n_points]


def test_a_filter_that_leaves_nothing_starts_no_study(study):
    with pytest.raises(InputError, match=r"no bag to start the study with\. None of the 96 rows"):
        study.add(event_log(2)[0], **DAILY, where="x > 99")


def test_a_window_is_used_once_it_has_closed(study, clock):
    events, labels = event_log(10)
    clock.now = pd.Timestamp("2024-03-11 01:00", tz="UTC").timestamp()
    assert study.add(events, **DAILY, close_after="2h", targets=labels).waiting == 4
    assert study.fit(SLICED).n_bags == len(study.predict()) == study.embed(SLICED).n_bags == 36
    with pytest.warns(DistregWarning, match="still open for 4 bags"):
        assert len(study.predict(events)) == 40
    clock.now += 3601
    assert study.add(events).waiting == 0
    assert study.fit(SLICED).n_bags == 40


def test_removing_by_time_takes_whole_windows_and_their_labels_are_no_error(study):
    events, labels = event_log(10)
    study.add(events, **DAILY, targets=labels)
    assert distreg("remove study --before 2024-03-04T12:00")["removed"] == 12
    assert study.bags()["at"].min() == pd.Timestamp("2024-03-04")
    assert study.add(targets=labels.assign(y=labels.y + 1)).relabelled == 28
    assert study.remove(before=pd.Timestamp("2024-03-04").date()).removed == 0
    assert distreg("remove study s0/2024-03-05 nobody --missing-ok")["removed"] == 1
    assert "Give a date" in refusal("remove study --before 04/03/2024")


def test_removing_by_time_needs_times(study):
    study.add(event_log(2)[0], bag="shop", ignore="at")
    assert "--time COLUMN" in refusal("remove study --before 2024-03-04")
    assert "nothing to remove" in refusal("remove study")
