"""Scheduled runs on an event log: late rows and labels, closing windows, and a rolling window."""

import os

import pandas as pd
import pytest

from distreg_dask import Study
from distreg_dask.artifacts import catalogs
from distreg_dask.config import Config
from distreg_dask.refresh.deliveries import label_files
from distreg_storage import ZarrStore
from tests.examples import event_log

EVENTS, LABELS = event_log(60, 6)
DAYS = pd.date_range("2024-03-01", periods=60)


class Lake:
    """Daily partitions of events, a folder of labels, and the study that follows them."""

    def __init__(self, folder):
        self.folder, self.study = folder, Study(folder / "study", workers=0)
        self.data = {"bag": "shop", "time": "at", "window": "1d", "target": "y"}
        (folder / "labels").mkdir()

    def events(self, day, rows=slice(None), name="part"):
        (folder := self.folder / "events" / f"date={DAYS[day]:%F}").mkdir(
            parents=True, exist_ok=True
        )
        EVENTS[EVENTS["at"].dt.floor("D") == DAYS[day]][rows].to_parquet(folder / f"{name}.parquet")
        return folder / f"{name}.parquet"

    def labels(self, day, factor=1):
        rows = LABELS[LABELS.day == DAYS[day]]
        rows.assign(y=factor * rows.y).to_csv(self.folder / "labels" / f"{day}.csv", index=False)

    def deliver(self, days):
        for day in days:
            self.events(day)
            self.labels(day)

    def run(self, checks=None, **data):
        paths = {"files": self.folder / "events", "targets": self.folder / "labels"}
        embedding = {"name": "sliced", "n_directions": 1, "n_quantiles": 8}
        sections = {
            "data": paths | self.data | data,
            "embedding": embedding,
            "checks": checks or {},
        }
        return self.study.refresh(Config.load(None, sections))


@pytest.fixture
def lake(tmp_path):
    return Lake(tmp_path)


def test_late_rows_and_labels_reach_their_windows_in_any_order(lake):
    lake.deliver(range(4))
    lake.events(4, slice(40))
    lake.labels(5)
    assert lake.run(unmatched="skip").fit.n_bags == 24
    lake.events(4, slice(40, None), "late")
    lake.events(5)
    assert lake.run().fit.n_bags == 30
    lake.labels(4)
    lake.labels(0, factor=2)
    assert lake.run().add.relabelled == 12
    bags = lake.study.bags().merge(LABELS, left_on=["shop", "at"], right_on=["shop", "day"])
    assert set(bags.n_points) == {12}
    assert (bags.y_x / bags.y_y).round(9).value_counts().to_dict() == {1: 30, 2: 6}


def test_a_window_that_closes_is_checked_and_fitted_with_no_new_file(lake, clock):
    lake.deliver(range(10))
    lake.labels(9, factor=50)
    clock.now = (DAYS[10] + pd.Timedelta("1h")).timestamp()
    first = lake.run({"max_rmse": 5}, close_after="2h")
    assert (first.add.waiting, first.fit.n_bags) == (6, 54)
    clock.now += 1800
    assert lake.run({"max_rmse": 5}).add.version == first.add.version
    clock.now += 1801
    (breach,) = lake.run({"max_rmse": 5}).breaches
    assert "labels/9.csv" in breach
    lake.labels(9)
    assert lake.run({"max_rmse": 5}).fit.n_bags == 60


@pytest.mark.parametrize("sync", ["inbox", "mirror"])
def test_a_rolling_window_stays_the_same_size_and_reads_only_new_labels(lake, sync, monkeypatch):
    read, tables = label_files.read_targets, []
    monkeypatch.setattr(label_files, "read_targets", lambda *a: tables.append(a) or read(*a))
    data, disk = {"keep": "10d", "keep_removed": "0s", "keep_models": 1, "sync": sync}, []
    lake.deliver(range(12))
    assert lake.run(**data).add.added == 60
    for day in range(12, 60, 4):
        tables.clear()
        lake.deliver(range(day, day + 4))
        result = lake.run(**data)
        assert (result.add.added, result.add.removed, result.fit.n_bags) == (24, 24, 60)
        assert (result.breaches, result.skipped_files, len(tables)) == ([], [], 4)
        disk.append(lake.study.status().disk["total"])
    assert sorted(set(lake.study.bags()["at"])) == list(DAYS[50:])
    assert max(disk[6:]) < 1.4 * max(disk[:6])
    catalog = catalogs.load(ZarrStore.at(lake.study.location))
    heights = [getattr(catalog, name).height for name in ("statements", "overruled", "sources")]
    assert heights == [60, 0, 10]
    assert lake.study.verify().ok


def test_old_windows_stay_out_when_their_files_are_touched_or_grow(lake):
    lake.deliver(range(8))
    lake.run()
    lake.study.remove(before="2024-03-04")
    os.utime(lake.events(0), (0, 0))
    lake.events(1, slice(5), "late")
    lake.labels(2, factor=2)
    result = lake.run()
    assert (result.add.added, result.add.n_bags, result.skipped_files) == (0, 30, [])
    assert result.breaches == []


@pytest.mark.parametrize("misdated", ["2204-03-01", "2024-10-03"])
def test_a_time_far_ahead_of_the_rest_removes_nothing(lake, misdated):
    lake.deliver(range(8))
    lake.run(keep="10d")
    EVENTS[:1].assign(at=pd.Timestamp(misdated)).to_parquet(lake.events(8))
    added = lake.run(keep="10d").add
    assert (added.removed, added.n_bags) == (0, 49)
    lake.deliver(range(9, 11))
    assert lake.run(keep="10d").add.removed == 6


def test_a_feed_that_resumes_after_a_long_silence_rolls_on(lake):
    lake.deliver([*range(10), 40])
    assert lake.run(keep="10d").add.n_bags == 66
    lake.deliver([41, 42])
    assert lake.run(keep="10d").add.n_bags == 18


def test_windows_that_were_removed_by_mistake_come_back_by_hand_with_their_labels(lake):
    lake.deliver(range(4))
    lake.run()
    assert lake.study.remove(before="2042-03-02").removed == 24
    lake.deliver([4])
    assert lake.run().add.added == 6
    lake.study.add(sorted((lake.folder / "events").glob("*/*.parquet")))
    lake.deliver([5])
    assert lake.run().fit.n_bags == 36


@pytest.mark.parametrize("by_hand", [True, False])
def test_events_that_differ_only_in_their_times_all_count(lake, by_hand):
    lake.deliver(range(4))
    lake.run()
    for hour in range(3):
        sales = EVENTS[:2].assign(at=DAYS[0] + pd.Timedelta(hours=hour), x=2.491234)
        sales.to_parquet(path := lake.folder / "events" / "date=2024-03-01" / f"{hour}.parquet")
        assert lake.study.add(path).replaced if by_hand else lake.run().breaches == []
    assert lake.study.bags().n_points.sum() == 4 * 72 + 6


def test_bags_that_are_not_windows_roll_too_and_take_on_roles_later(lake):
    def deliver(day):
        path = lake.events(day)
        rows = pd.read_parquet(path)
        rows.assign(id=rows.shop + f"-{day}").to_parquet(path)
        ids = LABELS.shop + "-" + (LABELS.day - DAYS[0]).dt.days.astype(str)
        table = LABELS.assign(id=ids, owner=ids.str[1:])[LABELS.day <= DAYS[day]]
        table[["id", "y", "owner"]].to_csv(lake.folder / "labels" / "all.csv", index=False)

    lake.data = {"bag": "id", "time": "at", "target": "y", "features": "x", "keep": "5d"}
    for day in range(9):
        deliver(day)
        result = lake.run(group="owner" if day == 8 else None) if day >= 6 else None
    assert (result.skipped_files, result.breaches) == ([], [])
    bags = lake.study.bags()
    assert bags["at"].max() - bags["at"].min() <= pd.Timedelta("5d")
    assert 30 <= result.fit.n_bags == len(bags) == bags.owner.nunique() <= 36
