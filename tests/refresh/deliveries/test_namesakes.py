"""Files that are a bag each and have the same name, and runs that come before their inputs."""

import warnings

import pandas as pd
import pytest

from distreg_dask import DistregWarning
from distreg_dask.refresh.arrivals import take_in
from tests.refresh.deliveries.inbox import ids


def put(inbox, name, table=None, bag="A01"):
    table = inbox.draw(["b1"], 30) if table is None else table
    inbox.path(name).parent.mkdir(parents=True, exist_ok=True)
    inbox.put(name, table[["x1", "x2"]])
    return table.assign(bag=bag)


def label(inbox, labels):
    pd.DataFrame(labels.items(), columns=["bag", "y"]).to_csv(inbox.folder / "t.csv", index=False)


@pytest.fixture
def wells(either):
    either.set("data", files="inbox", targets="t.csv", unmatched="skip")
    either.set("checks", max_removed=1.0)
    return either


@pytest.mark.parametrize("together", [False, True])
def test_a_namesake_is_skipped_in_every_run_and_its_label_too(wells, together):
    first = put(wells, "plate1/A01.csv")
    label(wells, {"plate1/A01.csv": 1.0})
    if not together:
        wells.run()
    second = put(wells, "plate2/A01.csv", bag="plate2/A01")
    wells.run()
    label(wells, {str(wells.path("plate2/A01.csv")): 2.0, "plate1/A01.csv": 1.0})
    for _ in range(2):
        (entry,) = take_in(wells.study._workspace, wells.config)[1]
        assert entry["file"].endswith("plate2/A01.csv")
        assert "would both be bag 'A01'. Give --bag-from path" in entry["error"]
        wells.assert_holds(first)
        assert wells.labels() == {"A01": 1}
    wells.set("data", bag_from="path")
    wells.run()
    wells.assert_holds(first, second)
    assert wells.labels() == {"A01": 1, "plate2/A01": 2}


def test_a_file_is_moved_and_corrected_beside_its_namesake(wells):
    first = put(wells, "b/A01.csv")
    wells.run()
    put(wells, "a/A01.csv")
    for old, new in [("b", "b"), ("b", "c"), ("c", "d")]:
        wells.delete(f"{old}/A01.csv")
        first.loc[0, "x1"] += new != "c"
        put(wells, f"{new}/A01.csv", first)
        wells.run()
        wells.assert_holds(first)
        assert wells.skipped == ["A01.csv"]


def test_a_bag_passes_to_a_namesake_only_once_its_rows_have_left(wells):
    first = put(wells, "plate1/A01.csv")
    label(wells, {"plate1/A01.csv": 1.0, "plate2/A01.csv": 2.0})
    wells.run()
    wells.delete("plate1/A01.csv")
    second = put(wells, "plate2/A01.csv")
    wells.run()
    is_mirror = wells.config.data.sync == "mirror"
    wells.assert_holds(second if is_mirror else first)
    assert wells.labels() == {"A01": 2 if is_mirror else 1}


def test_an_inbox_may_use_a_name_again(inbox):
    inbox.set("data", files="inbox", targets="t.csv")
    first = put(inbox, "plate1/A01.csv")
    inbox.run()
    inbox.delete("plate1/A01.csv")
    inbox.run()
    second = put(inbox, "plate1/A01.csv")
    inbox.run()
    inbox.assert_holds(first, second)


def test_a_bag_that_is_made_of_several_files_stays_so(wells):
    tables = []
    for day in (1, 2):
        tables.append(put(wells, f"day{day}/A01.csv"))
        wells.study.add(wells.path(f"day{day}/A01.csv"), bag_from="file", append=True)
    wells.run()
    for day, table in enumerate(tables, 1):
        table.loc[0, "x1"] += 1
        put(wells, f"day{day}/A01.csv", table)
    tables.append(put(wells, "day3/A01.csv"))
    with pytest.warns(DistregWarning, match="day3/A01.csv joins"):
        wells.run()
    wells.assert_holds(*tables)


def test_paths_leave_room_for_a_folder_that_is_empty_at_first(inbox):
    inbox.set("data", files=["inbox/siteA", "inbox/siteB"], bag_from="path", targets="t.csv")
    tables = []
    for site in ("siteA", "siteB"):
        tables.append(put(inbox, f"{site}/plate1/A01.csv", bag=f"{site}/plate1/A01"))
        inbox.run()
    inbox.assert_holds(*tables)


def test_a_run_waits_for_the_table_whose_column_is_ignored(inbox):
    inbox.set("data", targets="t.csv", ignore="patient")
    first = put(inbox, "A01.csv")
    with pytest.warns(DistregWarning, match="no file is read.*'patient'"):
        assert inbox.run().n_bags == 0
    (inbox.folder / "t.csv").write_text("bag,y,patient\nA01,1.5,p\n")
    inbox.run()
    assert inbox.labels() == {"A01": 1.5}
    (inbox.folder / "t.csv").unlink()
    second = put(inbox, "A02.csv", bag="A02")
    inbox.run()
    inbox.assert_holds(first, second)


def test_an_empty_part_is_named_once_and_may_be_filled(either):
    either.set("data", files="inbox")
    first, second = either.draw(ids(0, 3)), either.draw(ids(3, 5))
    first.to_parquet(either.path("a.parquet"))
    first[:0].to_parquet(either.path("b.parquet"))
    with pytest.warns(DistregWarning, match="no rows"):
        version = either.run().version
    with warnings.catch_warnings(action="error", category=DistregWarning):
        assert either.run().version == version
    either.touch("b.parquet")
    either.run()
    assert not either.skipped
    second.to_parquet(either.path("b.parquet"))
    either.run()
    either.assert_holds(first, second)


@pytest.mark.parametrize("is_frame", [False, True])
def test_a_namesake_of_a_bag_that_was_added_by_hand_is_skipped(wells, is_frame):
    wells.set("data", files="inbox/watched")
    other = put(wells, "watched/A02.csv", bag="A02")
    wells.run()
    first = put(wells, "by_hand/A01.csv")
    if is_frame:
        wells.study.add(first[["bag", "x1", "x2"]], bag="bag")
    else:
        wells.study.add(wells.path("by_hand/A01.csv"))
    second = put(wells, "watched/A01.csv")
    holder = "the rows that were added by hand" if is_frame else "by_hand/A01.csv (added by hand)"
    for _ in range(2):
        (entry,) = take_in(wells.study._workspace, wells.config)[1]
        assert f"{holder} and {wells.path('watched/A01.csv')} would both be" in entry["error"]
        wells.assert_holds(other, first)
    wells.study.remove(["A01"])
    wells.run()
    wells.assert_holds(other, second)


def test_a_copy_of_a_file_that_was_added_by_hand_has_the_first_claim(wells):
    wells.set("data", files="inbox/watched")
    first = put(wells, "by_hand/A01.csv")
    wells.study.add(wells.path("by_hand"))
    put(wells, "watched/a/A01.csv")
    put(wells, "watched/b/A01.csv", first)
    (entry,) = take_in(wells.study._workspace, wells.config)[1]
    assert entry["file"].endswith("watched/a/A01.csv")
    wells.assert_holds(first)


def test_a_run_follows_the_folder_that_was_added_by_hand(wells):
    tables = [put(wells, f"plate1/{bag}.csv", bag=bag) for bag in ("A01", "A02")]
    wells.study.add(wells.path("plate1"))
    tables[0].loc[0, "x1"] += 1
    put(wells, "plate1/A01.csv", tables[0])
    wells.touch("plate1/A02.csv")
    tables.append(put(wells, "plate1/A03.csv", bag="A03"))
    wells.run()
    assert not wells.skipped
    wells.assert_holds(*tables)


def test_the_rows_of_a_table_join_a_bag_that_was_added_by_hand(either):
    first, second = either.draw(ids(0, 2)), either.draw(ids(1, 2))
    first.to_csv(either.folder / "first.csv", index=False)
    either.study.add(either.folder / "first.csv", target="y")
    either.put("later.csv", second)
    either.run()
    assert not either.skipped
    either.assert_holds(first, second)


def test_a_bag_that_was_made_of_several_files_by_hand_stays_so(wells):
    wells.set("data", files="inbox/watched")
    tables = [put(wells, f"{folder}/A01.csv") for folder in ("day1", "day2", "watched/day3")]
    for day in ("day1", "day2"):
        wells.study.add(wells.path(day), append=True)
    with pytest.warns(DistregWarning, match="day3/A01.csv joins"):
        wells.run()
    wells.assert_holds(*tables)
