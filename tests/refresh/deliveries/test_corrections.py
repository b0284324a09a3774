"""What a person does outranks files that have not changed, and what a run displaces is kept."""

import pandas as pd
import pytest

from distreg_dask import InputError
from distreg_dask.refresh import deliveries
from tests.refresh.deliveries.inbox import ids

EVENTS = {
    "touched": lambda inbox, table: inbox.touch("a.csv"),
    "renamed": lambda inbox, table: inbox.path("a.csv").rename(inbox.path("b.csv")),
    "copied": lambda inbox, table: inbox.put("b.csv", table),
    "reordered": lambda inbox, table: inbox.put("a.csv", table[::-1]),
    "split": lambda inbox, table: (inbox.put("a.csv", table[::2]), inbox.put("b.csv", table[1::2])),
}


@pytest.fixture
def table(either):
    either.put("a.csv", table := either.draw(ids(0, 20)))
    either.run()
    return table


def withdraw_since(inbox, version):
    return inbox.decide(deliveries.withdraw, deliveries.deliveries_since(inbox.catalog, version))


def shards_hold(inbox, value):
    store = inbox.store
    return any((store.get(key)["points"] == value).any() for key in store.children("shards"))


@pytest.mark.parametrize("event", EVENTS.values(), ids=EVENTS)
def test_corrections_by_hand_last(either, table, event):
    either.study.remove("b1")
    either.study.add(other := either.draw(["b2"]), replace=True)
    either.study.add(targets=pd.DataFrame({"bag": ["b3"], "y": [-3.0]}))
    event(either, table)
    either.run()
    either.assert_holds(table.query("bag not in ['b1', 'b2']"), other)
    assert either.labels()["b3"] == -3


def test_a_file_that_changes_a_bag_outranks_the_correction_of_that_bag_alone(either, table):
    either.study.remove("b1", "b2")
    either.study.add(targets=pd.DataFrame({"bag": ["b3", "b4"], "y": [-3.0, -4.0]}))
    table.loc[table["bag"] == "b3", "y"] = 33.0
    either.put("a.csv", table, more := either.draw(["b1"]))
    either.run()
    either.assert_holds(table.query("bag != 'b2'"), more)
    assert (either.labels()["b3"], either.labels()["b4"]) == (33, -4)


def test_a_compaction_that_would_bring_back_removed_rows_is_held(either, table):
    either.study.remove("b1")
    either.put("b.csv", more := either.draw(["b1"]))
    either.run()
    either.delete("a.csv", "b.csv")
    either.put("all.csv", table, more)
    either.run()
    either.assert_holds(table.query("bag != 'b1'"), more, held=["all.csv"])
    either.accept()
    either.assert_holds(table, more)


def test_a_file_that_is_cut_off_within_a_removed_bag_is_held(either, table):
    either.study.remove("b0")
    either.put("a.csv", table[:5])
    either.run()
    either.assert_holds(table[12:], held=["a.csv"])


def test_one_held_file_is_rejected_and_another_stays_held(either, table):
    for name, bag in (("b.csv", "b1"), ("c.csv", "b2")):
        either.put(name, table[table["bag"] == bag][:6], either.draw([bag]))
    either.run()
    assert either.study.reject("b.csv").files == [str(either.path("b.csv"))]
    either.run()
    either.assert_holds(table, held=["c.csv"])


def test_withdrawing_a_delivery_restores_what_it_displaced(either, table):
    labels, version = either.labels(), either.catalog.version
    changed = table[24:].assign(y=table["y"] * 60)
    changed.loc[30, "x1"] = 99.0
    either.put("a.csv", changed)
    either.put("b.csv", either.draw(ids(19, 25)).query("bag != 'b19'"))
    assert either.run().removed == 2
    either.study.gc()
    assert either.study.verify().ok

    withdraw_since(either, version)
    either.touch("a.csv")
    either.run()
    either.assert_holds(table)
    assert either.labels() == labels


def test_removed_points_are_freed_when_their_time_is_up(either, table):
    version = either.catalog.version
    either.put("a.csv", table[12:])
    either.run()
    (delivery,) = deliveries.deliveries_since(either.catalog, version)
    either.set("data", keep_removed="0s")
    either.run()
    with pytest.raises(InputError, match="no longer kept"):
        either.decide(deliveries.withdraw, [delivery])
    assert not len(either.catalog.displaced_parts["id"])


@pytest.mark.parametrize("gone_already", [False, True])
def test_remove_and_gc_erase_displaced_points_too(either, table, gone_already):
    secret, other = table.loc[0, "x1"], table.loc[12, "x1"]
    either.put("a.csv", table.drop(index=range(13) if gone_already else [0, 12]))
    either.run()
    either.study.gc()
    assert shards_hold(either, secret)
    either.study.remove("b0")
    either.study.gc()
    assert (shards_hold(either, secret), shards_hold(either, other)) == (False, True)


@pytest.mark.parametrize("remedy", ["expire", "remove"])
def test_damage_to_displaced_points_is_found_and_stops_nothing(either, table, remedy):
    either.put("a.csv", table[24:])
    either.run()
    (key,) = set(either.catalog.displaced_parts["key"])
    for chunk in (either.folder / "study" / key / "points").rglob("*"):
        if chunk.is_file() and chunk.name != "zarr.json":
            chunk.write_bytes(b"junk")
    (damage,) = either.study.verify().damaged
    assert (damage.key, damage.kind) == (key, "displaced")
    if remedy == "remove":
        either.study.remove("b0")
    else:
        either.set("data", keep_removed="0s")
        either.run()
    either.study.gc()
    assert either.study.verify().ok
