"""Deliveries of data that is not a CSV file of precise measurements."""

import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr

from tests.permissions import permissions_enforced
from tests.refresh.deliveries.inbox import ids


def put_parquet(inbox, name, table):
    inbox.path(name).parent.mkdir(exist_ok=True)
    table.to_parquet(inbox.path(name), index=False)


def stations(inbox):
    """One row a bag, with a precise latitude that never changes and a coarse reading."""
    latitudes = np.random.default_rng(1).normal(size=30).round(6)
    return inbox.draw(ids(0, 30), 1).assign(x1=latitudes, x2=inbox.rng.integers(0, 10, 30))


def logarithms_of_counts(inbox):
    x1, x2 = np.log1p(inbox.rng.integers(0, 30, (2, 240))).round(6)
    return inbox.draw(ids(0, 10), 24).assign(x1=x1, x2=x2)


def one_measurement(inbox):
    return inbox.draw(ids(0, 10), 1000).assign(x2=0.0)


def hourly_counts(inbox):
    hours = np.tile(np.arange(24), 40)
    return inbox.draw(ids(0, 40), 24).assign(x1=hours, x2=inbox.rng.poisson(0.5, len(hours)))


@pytest.mark.parametrize("draw", [stations, logarithms_of_counts, one_measurement, hourly_counts])
def test_rows_that_recur_by_chance_are_all_taken_in_and_a_compaction_once(inbox, draw):
    days = [draw(inbox) for _ in range(3)]
    for number, day in enumerate(days):
        inbox.put(f"{number}.csv", day)
        inbox.run()
    inbox.assert_holds(*days)
    inbox.delete("0.csv", "1.csv")
    inbox.put("both.csv", *days[:2])
    inbox.run()
    inbox.assert_holds(*days)


@pytest.mark.parametrize("together", [False, True])
def test_exports_of_all_the_ratings_so_far_count_once(either, together):
    days = [either.ratings(ids(0, stop)) for stop in (10, 8, 12)]
    for count in (1, 2, 3):
        either.put(f"{count}.csv", *days[:count])
        if count == 3 or not together:
            either.run()
    either.assert_holds(*days)


def test_a_compaction_to_float32_counts_once(inbox):
    inbox.set("data", files="inbox/*")
    days = [inbox.draw(ids(0, 10)) for _ in range(2)]
    inbox.put("1.csv", days[0])
    inbox.put("2.csv", days[1])
    inbox.run()
    inbox.delete("1.csv", "2.csv")
    narrow = pd.concat(days).astype({"x1": "float32", "x2": "float32"})
    put_parquet(inbox, "all.parquet", narrow)
    inbox.run()
    inbox.assert_holds(narrow)


@pytest.mark.parametrize("known_whole", [False, True])
def test_each_partition_of_a_lake_is_a_delivery(either, known_whole):
    either.set("data", files="inbox")
    either.set("checks", max_removed=0.5)
    days = [either.ratings(ids(day, day + 5)) for day in range(4)]
    for day in range(3):
        put_parquet(either, f"lot=d{day}/part.parquet", days[day])
    if known_whole:
        either.study.add(either.path(""), target="y")
    either.run()
    put_parquet(either, "lot=d3/part.parquet", days[3])
    added = either.run()
    assert (added.added, added.replaced, added.unchanged) == (1, 4, 0)
    assert bool(either.catalog.roles.categorical) == known_whole

    shutil.rmtree(either.path("lot=d0"))
    either.run()
    either.assert_holds(*(days[1:] if either.config.data.sync == "mirror" else days))


def test_a_fault_in_one_partition_hides_no_other(mirror):
    mirror.set("data", files="inbox")
    days = [mirror.draw(ids(day, day + 5)) for day in range(3)]
    for day in range(2):
        put_parquet(mirror, f"day=d{day}/part.parquet", days[day])
    mirror.run()
    put_parquet(mirror, "day=d2/part.parquet", days[2])
    mirror.path("day=d1/dangling.parquet").symlink_to("nowhere")
    mirror.path("day=d0").chmod(0)
    with permissions_enforced():
        mirror.run()
    mirror.path("day=d0").chmod(0o755)
    assert mirror.skipped == ["day=d0", "dangling.parquet"]
    mirror.assert_holds(*days)


def test_a_second_store_whose_bags_have_no_ids_is_held(inbox):
    def put_store(name, table, ids=None):
        store = zarr.open_group(inbox.path(name), mode="w")
        store["points"] = table[["x1", "x2"]].to_numpy().reshape(3, 12, 2)
        store["targets/y"] = np.arange(3.0)
        if ids:
            store.create_array("ids", shape=(3,), dtype=str)[:] = ids
        inbox.run()
        return table.assign(bag=np.repeat(ids or ["0", "1", "2"], 12))

    inbox.set("data", files="inbox/*.zarr")
    first = put_store("1.zarr", inbox.draw(ids(0, 3)))
    put_store("2.zarr", second := inbox.draw(ids(3, 6)))
    inbox.assert_holds(first, held=["2.zarr"])
    inbox.assert_holds(first, put_store("2.zarr", second, ids(3, 6)))


def test_anndata_files_that_grow_and_are_renamed_count_once(inbox):
    def put_cells(name, table):
        with h5py.File(inbox.path(name), "w") as root:
            root["X"], root["var/_index"] = table[["x1", "x2"]].to_numpy(), ["x1", "x2"]
            root["obs/_index"] = [f"cell{number}" for number in range(len(table))]
            root["obs/bag"], root["obs/y"] = table["bag"].tolist(), table["y"].to_numpy()
            root["obs"].attrs.update({"_index": "_index", "column-order": ["bag", "y"]})
            root["var"].attrs["_index"], root.attrs["encoding-type"] = "_index", "anndata"
        inbox.run()

    inbox.set("data", files="inbox/*.h5ad", bag="bag")
    days = [inbox.draw(ids(day, day + 4)) for day in range(3)]
    put_cells("1.h5ad", days[0])
    put_cells("2.h5ad", days[1])
    inbox.delete("2.h5ad")
    put_cells("3.h5ad", pd.concat(days[1:]))
    inbox.assert_holds(*days)


def test_renaming_the_file_that_names_a_bag_renames_the_bag(inbox):
    inbox.set("data", bag_from="file")
    tables = [inbox.draw([bag]) for bag in ids(0, 3)]
    for number, table in enumerate(tables):
        inbox.put(f"b{number}.csv", table.drop(columns="bag"))
    inbox.run()
    inbox.path("b0.csv").rename(inbox.path("b9.csv"))
    inbox.run()
    inbox.assert_holds(*tables, held=["b9.csv"])  # A third of the bags would leave.
    inbox.accept()
    inbox.assert_holds(tables[0].assign(bag="b9"), *tables[1:])


def test_a_contradiction_ends_when_the_other_file_is_mended(either):
    first, second = either.draw(ids(0, 3)), either.draw(ids(0, 3))
    either.put("1.csv", first.assign(y=99))
    either.put("2.csv", second)
    either.run()
    assert either.skipped == ["2.csv"]
    either.put("1.csv", first)
    either.run()
    assert not either.skipped
    either.assert_holds(first, second)


def test_files_that_no_run_has_followed_are_found_under_a_moved_root(either):
    either.set("checks", max_removed=0.5)
    days = [either.ratings(ids(0, 10)) for _ in range(3)]
    for number, day in enumerate(days):
        either.put(f"{number}.csv", day)
    either.study.add(either.path("*.csv"), target="y")
    either.move_root()
    either.delete("0.csv")
    days[1].loc[0, "x1"] = 7.0
    either.put("1.csv", days[1])
    either.run()
    either.assert_holds(*(days[1:] if either.config.data.sync == "mirror" else days))


def test_a_label_never_attaches_to_a_file_of_another_folder(inbox):
    labels = inbox.folder / "labels.csv"
    inbox.set("data", bag_from="file", targets="labels.csv", unmatched="skip")
    for bag in ids(0, 2):
        inbox.put(f"{bag}.csv", inbox.draw([bag]).drop(columns=["bag", "y"]))
    for label in (1, 20):  # The second run reads no points.
        labels.write_text(f"bag,y\ninbox/b0.csv,{label}\nother/b1.csv,2\n")
        inbox.run()
        assert inbox.labels() == {"b0": label}
