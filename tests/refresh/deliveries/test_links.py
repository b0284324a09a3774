"""Scheduled runs on linked stores, whose earlier rows cannot be read once they have changed."""

import shutil

import pytest

from distreg_dask import InputError, RunError
from distreg_dask.readers import limits
from distreg_dask.refresh import deliveries
from tests.zarr_layouts import LAYOUTS, assert_holds, chunks_read, make_bags

write_store = LAYOUTS["offsets"]


@pytest.fixture
def linked(inbox, monkeypatch):
    monkeypatch.setattr(limits, "portion_rows", lambda columns: 50)
    inbox.set("data", files="inbox", link=True)
    write_store(inbox.path("a.zarr"), make_bags(10))
    assert inbox.run().added == 10
    return inbox


def withdraw_latest(inbox):
    catalog = inbox.catalog
    inbox.decide(deliveries.withdraw, deliveries.deliveries_since(catalog, catalog.version - 1))


def test_a_grown_store_costs_its_new_chunks_and_can_be_withdrawn(linked):
    linked.study.remove("b01")
    linked.study.add(targets={"bag": ["b02"], "y": [50.0]})
    bags = make_bags(12)
    write_store(linked.path("a.zarr"), bags)
    with chunks_read() as read:
        result = linked.run()
    assert (result.added, result.replaced, result.relabelled) == (2, 0, 0)
    last_old_bag = sum(map(len, make_bags(9).values()))
    assert min(int(k.split("/")[2]) for k in read if k.startswith("points")) >= last_old_bag // 4
    assert linked.labels()["b02"] == 50
    assert not list(linked.folder.glob("study/shards/*/points"))
    del bags["b01"]
    assert_holds(linked.folder / "study", bags)

    withdraw_latest(linked)
    assert_holds(linked.folder / "study", {bag: bags[bag] for bag in bags if bag < "b10"})


def test_a_changed_store_is_a_revision_that_cannot_be_withdrawn(linked):
    bags = {bag: points + (bag > "b01") for bag, points in make_bags(10).items()}
    write_store(linked.path("a.zarr"), bags)
    assert linked.run().replaced == 8
    assert_holds(linked.folder / "study", bags)
    with pytest.raises(InputError, match="no longer kept"):
        withdraw_latest(linked)


def test_a_store_that_lost_many_bags_is_held(linked):
    write_store(linked.path("a.zarr"), make_bags(4))
    linked.run()
    assert "would remove 6 bags" in linked.held()["a.zarr"]
    assert linked.accept().removed == 6
    assert_holds(linked.folder / "study", make_bags(4))


def test_a_store_can_be_renamed_as_it_grows_or_move_with_the_study(linked):
    linked.path("a.zarr").rename(linked.path("b.zarr"))
    write_store(linked.path("b.zarr"), make_bags(11))
    result = linked.run()
    assert (result.added, result.unchanged) == (1, 10)
    linked.move_root()
    write_store(linked.path("b.zarr"), make_bags(12))
    with chunks_read() as read:
        assert linked.run().added == 1
    assert "points/c/0/0" not in read
    assert_holds(linked.folder / "study", make_bags(12))


def test_a_run_fails_if_the_store_has_gone_and_skips_what_it_cannot_link(linked):
    linked.put("c.csv", linked.draw(["b50"]))
    write_store(linked.path("d.zarr"), {"b00": make_bags(12)["b11"]})
    result = linked.study.refresh(linked.config)
    assert result.model == 1
    assert ["leave out --link" in each["error"].lower() for each in result.skipped_files] == [
        True
    ] * 2

    shutil.rmtree(linked.path("d.zarr"))
    shutil.rmtree(linked.path("a.zarr"))
    with pytest.raises(RunError, match=r"10 bags \('b00'.*vanished"):
        linked.study.refresh(linked.config)


def test_a_copy_of_a_store_takes_over_when_the_first_is_deleted(linked):
    shutil.copytree(linked.path("a.zarr"), linked.path("b.zarr"))
    linked.run()
    shutil.rmtree(linked.path("a.zarr"))
    assert linked.run().unchanged == 10
    assert_holds(linked.folder / "study", make_bags(10))
