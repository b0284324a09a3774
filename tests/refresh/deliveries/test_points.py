"""Which rows a study holds after each thing that happens to a folder of files."""

import numpy as np
import pandas as pd
import pytest

from distreg_dask.refresh import deliveries
from tests.permissions import permissions_enforced
from tests.refresh.deliveries.inbox import ids
from tests.world import files_in

KINDS = pytest.mark.parametrize("kind", ["draw", "ratings"])


def delivered(inbox, *tables):
    for number, table in enumerate(tables):
        inbox.put(f"{number}.csv", table)
    inbox.run()
    return tables


@pytest.mark.parametrize("seen_empty", [False, True])
def test_a_name_that_is_used_again_adds_to_the_earlier_bags(inbox, seen_empty):
    (first,), second = delivered(inbox, inbox.draw(ids(0, 200), 3)), inbox.draw(ids(200, 210), 3)
    inbox.delete("0.csv")
    if seen_empty:
        inbox.run()
    inbox.put("0.csv", second)
    result = inbox.run()
    assert (result.added, result.removed, result.n_bags) == (10, 0, 210)
    inbox.study.gc()
    inbox.assert_holds(first, second)


@KINDS
def test_a_name_that_was_seen_free_adds_rows_to_the_same_bags(inbox, kind):
    first, second = (getattr(inbox, kind)(ids(0, 5)) for _ in range(2))
    delivered(inbox, first)
    inbox.delete("0.csv")
    inbox.run()
    inbox.put("0.csv", second)
    inbox.run()
    inbox.assert_holds(first, second)


@KINDS
@pytest.mark.parametrize("meant", ["addition", "replacement"])
def test_other_rows_for_the_same_bags_under_the_same_name_are_held(inbox, kind, meant):
    first, second = (getattr(inbox, kind)(ids(0, 5)) for _ in range(2))
    delivered(inbox, first)
    inbox.put("0.csv", second)
    for _ in range(2):
        inbox.run()
        inbox.assert_holds(first, held=["0.csv"])
    assert 'data.sync = "mirror"' in inbox.held()["0.csv"]
    if meant == "addition":
        inbox.path("0.csv").rename(inbox.path("more.csv"))
        inbox.run()
        inbox.assert_holds(first, second)
    else:
        inbox.accept()
        inbox.assert_holds(second)


@KINDS
def test_files_add_their_rows_to_bags_that_others_have(either, kind):
    tables = [getattr(either, kind)(ids(0, 5), points) for points in (12, 1, 40, 12)]
    for number, table in enumerate(tables):
        either.put(f"{number}.csv", table)
        either.run()
    either.assert_holds(*tables)


def test_an_idle_run_writes_nothing(either):
    delivered(either, either.draw(ids(0, 5)))
    before = files_in(either.folder / "study")
    assert either.run().unchanged == 0
    assert files_in(either.folder / "study") == before


@KINDS
def test_a_file_that_is_touched_renamed_copied_or_shuffled_counts_once(either, kind):
    (table,) = delivered(either, getattr(either, kind)(ids(0, 5)))
    for change in (
        lambda: either.touch("0.csv"),
        lambda: either.path("0.csv").rename(either.path("renamed.csv")),
        lambda: either.put("copy.csv", table.sample(frac=1, random_state=0)),
        lambda: either.delete("renamed.csv"),
    ):
        change()
        result = either.run()
        assert (result.added, result.replaced, result.removed) == (0, 0, 0)
        either.assert_holds(table)


@KINDS
def test_a_file_that_grows_after_the_root_has_moved_gives_only_its_new_rows(either, kind):
    table, more = getattr(either, kind)(ids(0, 40), 50), getattr(either, kind)(["b39"], 50)
    delivered(either, table)
    either.move_root()
    either.put("0.csv", table, more)
    either.run()
    assert either.study.status().n_points == 2050
    either.assert_holds(table, more)


def test_a_file_caught_half_written_is_held_until_it_is_whole(either):
    (table,) = delivered(either, either.draw(ids(0, 40)))
    either.put("0.csv", table[:36])
    either.run()
    either.study.gc()
    either.assert_holds(table, held=["0.csv"])
    assert "37 bags" in either.held()["0.csv"]
    either.put("0.csv", table)
    either.run()
    either.assert_holds(table)


@KINDS
@pytest.mark.parametrize("originals_stay", [False, True])
def test_compacted_files_count_once(either, kind, originals_stay):
    tables = delivered(either, *(getattr(either, kind)(ids(n, n + 6)) for n in range(3)))
    either.put("all.csv", *tables)
    if originals_stay:
        either.run()
        either.assert_holds(*tables)
    either.delete("0.csv", "1.csv", "2.csv")
    assert either.run().replaced == 0
    either.assert_holds(*tables)


@KINDS
def test_a_split_file_counts_once(either, kind):
    (table,) = delivered(either, getattr(either, kind)(ids(0, 6)))
    either.put("even.csv", table[::2])
    either.put("odd.csv", table[1::2])
    either.delete("0.csv")
    assert either.run().replaced == 0
    either.assert_holds(table)


def test_a_compaction_that_also_has_new_rows_adds_those_alone(either):
    tables = delivered(either, either.draw(ids(0, 6)), either.draw(ids(3, 9)))
    more = either.draw(ids(5, 12))
    either.put("all.csv", *tables, more)
    either.delete("0.csv", "1.csv")
    either.run()
    either.assert_holds(*tables, more)


@KINDS
@pytest.mark.parametrize("name", ["0.csv", "corrected.csv"])
def test_a_corrected_cell_replaces_its_row(either, kind, name):
    (table,) = delivered(either, getattr(either, kind)(ids(0, 20)))
    table.loc[7, "x2"] = 9.5
    either.delete("0.csv")
    either.put(name, table)
    assert either.run().replaced == 1
    either.assert_holds(table)


@pytest.mark.parametrize("name", ["0.csv", "corrected.csv"])
def test_a_column_in_other_units_replaces_every_row(either, name):
    (table,) = delivered(either, either.draw(ids(0, 20)))
    table["x2"] = (table["x2"] * 100).round(4)
    either.delete("0.csv")
    either.put(name, table)
    either.run()
    either.assert_holds(table)


def test_windows_that_overlap_are_held(either):
    table = either.draw(["b0"], 60)
    delivered(either, table[:40])
    either.put("later.csv", table[20:])
    either.run()
    either.assert_holds(table[:40], held=["later.csv"])
    assert "repeats 20 rows of bag 'b0'" in either.held()["later.csv"]
    either.put("later.csv", table[40:])
    either.run()
    either.assert_holds(table)


def test_an_inbox_keeps_the_rows_of_a_deleted_file(inbox):
    tables = delivered(inbox, inbox.draw(ids(0, 20)), inbox.draw(ids(19, 22)))
    inbox.delete("0.csv", "1.csv")
    inbox.run()
    inbox.assert_holds(*tables)


def test_a_mirror_drops_the_rows_of_a_deleted_file(mirror):
    first, _ = delivered(mirror, mirror.draw(ids(0, 20)), mirror.draw(ids(19, 22)))
    mirror.delete("1.csv")
    result = mirror.run()
    assert (result.removed, result.replaced) == (2, 1)
    mirror.assert_holds(first)


@pytest.mark.parametrize("decision", [deliveries.accept_held, deliveries.reject_held])
def test_a_large_deletion_from_a_mirror_awaits_a_decision(mirror, decision):
    tables = delivered(mirror, mirror.draw(ids(0, 20)), mirror.draw(ids(20, 30)))
    mirror.delete("1.csv")
    mirror.run()
    mirror.assert_holds(*tables, held=["1.csv"])
    mirror.decide(decision)
    mirror.run()
    mirror.assert_holds(*(tables[:1] if decision is deliveries.accept_held else tables))


def test_the_breach_names_the_settings_for_a_rolling_snapshot(inbox):
    table = inbox.draw(ids(0, 30))
    delivered(inbox, table[:240])
    inbox.put("0.csv", table[120:])
    inbox.run()
    assert 'set data.sync = "mirror" and raise checks.max_removed' in inbox.held()["0.csv"]
    inbox.set("data", sync="mirror")
    inbox.set("checks", max_removed=0.6)
    inbox.run()
    inbox.assert_holds(table[120:])


def test_a_rejected_file_is_ignored_until_it_changes(either):
    (table,) = delivered(either, either.draw(ids(0, 10)))
    either.put("0.csv", table[:12])
    either.run()
    either.decide(deliveries.reject_held)
    either.touch("0.csv")
    either.run()
    either.assert_holds(table)
    either.put("0.csv", table, more := either.draw(["b10"]))
    either.run()
    either.assert_holds(table, more)


def test_a_dangling_link_hides_no_other_file(either):
    either.path("a.csv").symlink_to("nowhere")
    tables = delivered(either, either.draw(ids(0, 5)))
    assert either.skipped == ["a.csv"]
    either.assert_holds(*tables)


def test_a_file_that_cannot_be_read_once_is_read_by_the_next_run(either):
    (first,), second = delivered(either, either.draw(ids(0, 5))), either.draw(ids(5, 9))
    either.put("1.csv", second)
    either.path("1.csv").chmod(0)
    with permissions_enforced():
        either.run()
    assert either.skipped == ["1.csv"]
    either.path("1.csv").chmod(0o644)
    either.run()
    assert either.skipped == []
    either.assert_holds(first, second)


def test_a_file_that_turns_bad_keeps_its_rows(either):
    (table,) = delivered(either, either.draw(ids(0, 5)))
    either.path("0.csv").write_bytes(b"bag,x1,x2,y\nb0,0.3")
    either.run()
    assert either.skipped == ["0.csv"]
    either.assert_holds(table)


def test_a_mirror_keeps_the_rows_of_a_folder_that_cannot_be_listed(mirror):
    mirror.set("data", files="inbox/**/*.csv")
    mirror.put("old/a.csv", hidden := mirror.draw(["b99"]))
    (table,) = delivered(mirror, mirror.draw(ids(0, 20)))
    mirror.path("old").chmod(0)
    with permissions_enforced():
        mirror.run()
    mirror.path("old").chmod(0o755)
    assert mirror.skipped == ["old"]
    mirror.assert_holds(hidden, table)


def test_a_file_that_contradicts_another_is_skipped(either):
    first, second = either.draw(["b1"]), either.draw(["b1", "b2"]).assign(y=7.0)
    delivered(either, first, second)
    for _ in range(2):
        assert either.skipped == ["1.csv"]
        either.assert_holds(first)
        either.run()


def test_a_file_that_was_added_by_hand_is_not_counted_again(either):
    either.put("0.csv", table := either.draw(ids(0, 5)))
    either.study.add(either.path("0.csv"), target="y")
    either.study.add(frame := either.draw(ids(5, 9)))
    either.put("1.csv", frame)
    either.put("0.csv", table, more := either.draw(["b4"]))
    either.run()
    either.assert_holds(table, frame, more)


def test_an_aggregated_target_follows_the_rows(either):
    either.set("data", aggregate="mean")
    tables = [either.draw(ids(0, 9)).assign(y=lambda t: t["x1"] ** 2) for _ in range(2)]
    delivered(either, *tables)
    tables[1]["y"] *= 2
    either.put("1.csv", tables[1])
    either.run()
    means = pd.concat(tables).groupby("bag")["y"].mean()
    np.testing.assert_allclose(pd.Series(either.labels())[means.index], means)


def test_a_breach_tells_an_earlier_file_from_the_one_that_has_its_name(inbox):
    delivered(inbox, inbox.draw(ids(0, 10)))
    inbox.put("0.csv", inbox.draw(ids(10, 20)))
    inbox.run()
    inbox.set("data", sync="mirror")
    inbox.run()
    assert inbox.held()["0.csv"].startswith("An earlier file called ")
