"""Times, windows and composite ids, against pandas' own grouping."""

import numpy as np
import pandas as pd
import pytest

from distreg_dask import Bags, DistregWarning, InputError, Study
from distreg_dask.readers import ReadOptions, expand, gather
from distreg_dask.readers.events.ids import join_ids, split_ids
from tests.examples import event_log

DAILY = {"bag": "shop", "time": "at", "window": "1d"}


def read(source, **options):
    """Return the sizes of the bags by id, the schema and the warnings."""
    with gather(expand(source), ReadOptions.of(**options)) as intake:
        sizes = pd.Series(intake.parts.sizes).groupby(intake.parts.ids.astype(object)).sum()
        return sizes.to_dict(), intake.schema, " ".join(intake.notes)


@pytest.mark.parametrize(
    ("window", "period", "written"),
    [
        ("1d", "D", "%F"),
        ("1h", "h", "%FT%R"),
        ("60m", "h", "%FT%R"),
        ("1w", "W", "%F"),
        ("1mo", "M", "%F"),
        ("3mo", "Q", "%F"),
        ("1s", "s", "%FT%T"),
    ],
)
@pytest.mark.parametrize("start", ["2024-02-10", "1969-12-01"])
def test_windows_are_those_of_the_calendar(window, period, written, start):
    events, _ = event_log(70, 2, start=start, per_day=4)
    starts = events["at"].dt.to_period(period).dt.start_time.dt.strftime(written)
    expected = (events.shop + "/" + starts).value_counts().to_dict()
    assert read(events, **DAILY | {"window": window})[0] == expected


@pytest.mark.parametrize(
    ("write", "time_format"),
    [
        (lambda at: at, None),
        (lambda at: at.dt.as_unit("ns"), None),
        (lambda at: at.dt.strftime("%FT%T.000"), None),
        (lambda at: at.dt.strftime("%Y/%m/%d %R"), None),
        (lambda at: at.dt.strftime(" %F %T UTC"), None),
        (lambda at: at.dt.strftime("%Y%m%d").astype(int), None),
        (lambda at: at.dt.date, None),
        (lambda at: at.dt.strftime("%-d %b %Y %T"), None),
        (lambda at: at.dt.strftime("%B %-d, %Y"), None),
        (lambda at: at.dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata"), None),
        (lambda at: at.dt.strftime("%d/%m/%Y %R"), "%d/%m/%Y %H:%M"),
        (lambda at: (at - pd.Timestamp(0)) // pd.Timedelta("1ms"), "ms"),
    ],
)
@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_times_give_the_same_bags_however_they_are_written(write, time_format, form, tmp_path):
    events, _ = event_log(5)
    getattr(events.assign(at=write(events["at"])), f"to_{form}")(path := tmp_path / f"e.{form}")
    assert read(path, **DAILY, time_format=time_format)[0] == read(events, **DAILY)[0]


def test_a_zone_s_clock_cuts_the_days_even_when_it_changes():
    hours = pd.date_range("2024-03-09 05:00", "2024-03-12 03:00", freq="h", tz="UTC")
    frame = pd.DataFrame({"at": hours, "x": 1.0})
    daily = {"time": "at", "window": "1d", "time_zone": "America/New_York"}
    expected = {"2024-03-09": 24, "2024-03-10": 23, "2024-03-11": 24}
    local = hours.tz_convert("America/New_York")
    mixed = np.where(
        np.arange(len(hours)) % 2, hours.astype(str), local.tz_localize(None).astype(str)
    )
    for at in (hours, local, local.astype(str), local.tz_localize(None), mixed):
        sizes, _, notes = read(frame.assign(at=at), **daily)
        assert (sizes, notes) == (expected, "")
    written = frame.assign(at=hours.strftime("%d.%m.%Y %HZ"))
    assert read(written, **daily, time_format="%d.%m.%Y %HZ")[0] == expected
    for at in (local, local.astype(str)):
        assert "windows are cut in UTC" in read(frame.assign(at=at), time="at", window="1d")[2]
    assert read(frame, time="at", window="1d")[2] == ""


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("03/04/2024", r"row 1, column 'at': '03/04/2024' is not a time.*--time-format"),
        ("1709251200", "--time-format"),
        ("2024-02-30", "'2024-02-30' is not a time"),
        ("today", "'today' is not a time"),
        ("", "row 1, column 'at': the time is missing.*is not null"),
    ],
)
def test_a_time_that_is_in_doubt_is_refused_with_its_row(cell, message):
    with pytest.raises(InputError, match=message):
        read({"shop": ["a", "a"], "at": ["2024-03-01", cell], "x": [1, 2]}, **DAILY)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": "1d"}, "--window needs --time"),
        ({"time": "at", "close_after": "1h"}, "--close-after needs --window"),
        (DAILY | {"window": "1"}, "--window is '1'"),
        (DAILY | {"time_zone": "Mars"}, "--time-zone is 'Mars'"),
        (DAILY | {"time_format": "%Q%Y"}, "--time-format is"),
        (DAILY | {"time": "when"}, "no column 'when'"),
        (DAILY | {"bag": ["shop", "at"]}, "another role"),
        ({"bag": ["shop", "till"]}, "no column 'till'"),
        ({"bag": "shop", "min_points": 0}, "--min-points must be"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        read(event_log(2)[0], **{"bag": "shop"} | options)


def test_no_two_keys_make_the_same_id_and_an_id_gives_its_keys_back():
    first, second = ["a/b", "a", "a%2Fb", "%"], ["c", "b/c", "c", "/"]
    codes, ids = join_ids([(np.arange(4), first), (np.arange(4), second)])
    assert len(set(ids)) == 4
    parts = split_ids(np.array(ids, object)[codes], ["first", "second"])
    assert [list(part) for part in parts.values()] == [first, second]


def test_an_empty_part_of_an_id_is_refused():
    with pytest.raises(InputError, match="row 1, column 'b': a part of the bag's id is empty"):
        read({"a": [1, 2], "b": ["u", None], "x": [1, 2]}, bag=["a", "b"])


def test_a_file_for_each_sensor_is_cut_into_windows(tmp_path):
    events, _ = event_log(3)
    for shop, rows in events.groupby("shop"):
        rows.drop(columns="shop").to_csv(tmp_path / f"{shop}.csv", index=False)
    by_file = read(tmp_path, bag_from="file", time="at", window="1d")[0]
    assert by_file == read(events, **DAILY)[0]
    assert read(tmp_path, time="at", window="1d")[0] == dict.fromkeys(
        ["2024-03-01", "2024-03-02", "2024-03-03"], 48
    )


def test_bags_from_a_frame_are_cut_and_filtered_alike():
    events, _ = event_log(4)
    sizes = events.query("x > 0").groupby(["shop", events["at"].dt.date]).size()
    with pytest.warns(DistregWarning, match="fewer than 6 points"):
        bags = Bags.from_frame(events, **DAILY, where="x > 0", min_points=6)
    assert sorted(bags.sizes) == sorted(sizes[sizes >= 6])
    assert bags.columns == ("x",)


@pytest.mark.parametrize(
    "written",
    [
        None,
        "%F",
        "%F %T",
        "%d/%m/%Y",
        "%m/%d/%y %R",
        "%d.%m.%Y",
        "%d-%b-%Y",
        "%Y-%m",
        "%R",
        "%d%b%Y",
        "%d/%b/%Y:%T +0000",
        "%c",
        "%Y%m%dT%H%M%SZ",
        "%F_%H-%M",
        "P0DT%HH%MM%SS",
    ],
)
def test_dates_are_not_categories_unless_they_are_named(written):
    events, _ = event_log(3)
    events = events.assign(at=events["at"].dt.strftime(written)) if written else events
    _, schema, notes = read(events, bag="shop")
    assert schema.features == ("x",)
    assert "hold dates or times, so they are not features: 'at'" in notes
    assert read(events, bag="shop", categorical="at")[1].categorical == ("at",)


@pytest.mark.parametrize("word", ["1.2.3", "10-20", "2-3-1", "1234-56", "May", "A-01-2020"])
def test_codes_that_are_not_dates_stay_categories(word):
    assert read({"bag": [1, 1], "x": [1, 2], "code": [word] * 2})[1].categorical == ("code",)


def test_the_calendar_of_a_lake_is_no_feature(tmp_path):
    events, _ = event_log(3)
    at = events.pop("at").dt
    events = events.assign(year=at.year, day=at.day, date=at.strftime("%F"), site="north")
    events.to_parquet(tmp_path / "lake", partition_cols=["site", "year", "day", "date"])
    assert read(tmp_path / "lake", bag="shop")[1].features == ("x", "site")
    assert len(read(tmp_path / "lake", bag="shop", time="date", window="1d")[0]) == 12


def test_durations_are_seconds_whether_typed_or_written(tmp_path):
    seconds = [90.5, -1800, 2 * 86_400 + 7, np.nan]
    frame = pd.DataFrame({"bag": "a", "wait": pd.to_timedelta(seconds, "s")})
    frame.to_csv(tmp_path / "waits.csv", index=False)
    as_clock = frame.assign(wait=["0:01:30.5", "-0:30:00", "48:00:07", ""])
    for source in (frame, tmp_path / "waits.csv", as_clock):
        with gather(expand(source), ReadOptions(missing="drop")) as intake:
            assert intake.take([0]).points[:, 0].tolist() == seconds[:3]


def test_a_date_in_a_table_of_targets_is_no_target_unasked(tmp_path):
    labels = {"bag": ["a", "b"], "seen": ["2024-01-01", "2024-02-01"], "y": [1, 2]}
    study = Study(tmp_path, workers=0)
    with pytest.warns(DistregWarning, match="'seen' holds dates"):
        added = study.add({"bag": ["a", "b"], "x": [1, 2]}, targets=labels)
    assert "targets: y" in added.roles
    study.add(time="seen")
    assert study.bags().seen.tolist() == [*pd.to_datetime(labels["seen"])]
