"""A version writes only what changed, and reads back as the catalog that was committed."""

import re
import tracemalloc
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

from distreg_dask import Study
from distreg_dask.artifacts import catalogs, chains, segments
from distreg_dask.artifacts.catalogs import Catalog, zero_table
from distreg_dask.config import Config
from distreg_dask.core.table import Table
from distreg_dask.refresh import tidying
from distreg_dask.upkeep import collect
from distreg_storage import MemoryStore, ZarrStore, chunks
from tests.compatibility.test_formats import unpack
from tests.services import deliver, long_table, write_config
from tests.upkeep.corruption import flip_bit
from tests.world import World, files_in, names

TABLES = [name for name, value in vars(Catalog()).items() if isinstance(value, Table)]


@pytest.fixture(autouse=True)
def tiny_limits(monkeypatch):
    """Make a catalog of some dozen bags behave as one of millions does."""
    monkeypatch.setattr(chains, "SMALL_BYTES", 0)
    monkeypatch.setattr(segments, "_INLINE_BYTES", 400)
    for module in (segments, chunks):
        monkeypatch.setattr(module, "TEXT_CHUNK_ROWS", 32)


def random_like(column, count, rng):
    """Draw from few values, so that rows repeat, and columns are sometimes constant or equal."""
    if column.dtype.kind in "OT":
        values = np.array(["", "a", "é\0b", "a name that is longer than fifteen bytes"], object)
    else:
        floats = column.dtype == float
        values = np.array([np.nan, -0.0, 0.0, np.inf] if floats else [0, 1, 2, 3], column.dtype)
    return rng.choice(values[: rng.integers(1, 5)], (count, *column.shape[1:]))


def random_edit(table, rng):
    height, kind = table.height, rng.integers(10)
    if kind < 4:
        count = rng.choice([1, 1, 5, 60])
        return Table.stack(
            [table, Table({n: random_like(c, count, rng) for n, c in table.items()})]
        )
    if kind < 6:
        return table.take(rng.random(height) > rng.choice([0.02, 0.2, 1], p=[0.7, 0.25, 0.05]))
    if kind == 6:
        return table.take(np.roll(np.arange(height), rng.integers(1, 9)))
    name = rng.choice(["field:y", "field:a/b"])
    if kind == 7 and name in table:
        return Table({other: column for other, column in table.items() if other != name})
    blank = np.full(height, "", object) if rng.random() < 0.5 else np.full(height, np.nan)
    column = blank if kind == 8 else table.get(name, blank).copy()
    changed = rng.random(height) < 0.05
    column[changed] = random_like(column, changed.sum(), rng)
    return Table(table | {name: column})


def contents(catalog):
    """Return a catalog as plain Python, with each bag's shard by its key."""
    homes = np.array(catalog.shards, object)[catalog.bags["shard"]]
    tables = {name: getattr(catalog, name) for name in TABLES}
    tables["bags"] = Table(catalog.bags, shard=homes)
    return {
        name: {n: (c.dtype.kind in "OT" or c.dtype, repr(c.tolist())) for n, c in table.items()}
        for name, table in tables.items()
    }


@pytest.mark.parametrize(("seed", "on_disk"), [(0, True), *((seed, False) for seed in range(1, 6))])
def test_every_version_of_a_random_history_loads_as_it_was_committed(seed, on_disk, tmp_path):
    rng, store = np.random.default_rng(seed), ZarrStore.at(tmp_path) if on_disk else MemoryStore()
    catalog, committed, lengths = Catalog(), {}, []
    for version in range(1, 61):
        edited = rng.choice(["bags", "bags", "parts", *rng.choice(TABLES, 1)], 2)
        catalog = replace(catalog, **{n: random_edit(getattr(catalog, n), rng) for n in edited})
        shards = (*catalog.shards, *(f"shards/{n}" for n in rng.integers(50, size=4)))
        catalog = replace(catalog, shards=shards)
        committed[version] = contents(catalog)
        returned, loaded = catalogs.commit(store, catalog, {}), catalogs.load(store)
        assert contents(returned) == contents(loaded) == committed[version]
        assert loaded.fingerprint() == catalog.fingerprint()
        catalog = returned if rng.random() < 0.5 else loaded
        lengths.append(len(catalog.chain.stored))
    assert 3 <= max(lengths) <= 10
    kept = sorted(rng.choice(list(committed), 5, replace=False).tolist())
    for previous, version in zip([0, *kept], kept, strict=False):
        catalogs.store_again(store, version, previous, lambda: None)
    for version, expected in committed.items():
        assert contents(catalogs.load(store, version)) == expected


def test_many_small_changes_leave_a_short_chain_and_copy_each_row_a_few_times():
    store, catalog, written = MemoryStore(), Catalog(), 0
    for number in range(300):
        row = Table(zero_table("statements", 1), bag=np.array([number], np.uint64))
        statements = Table.stack([catalog.statements, row])
        catalog = catalogs.commit(store, replace(catalog, statements=statements), {})
        assert len(catalog.chain.stored) <= 12
        top = segments.Segment(store, catalog.chain.stored[-1].copies)
        written += len(top.column("statements", "bag"))
    assert written < 10 * 300


def test_a_loaded_catalog_cannot_be_changed_in_place(tmp_path):
    world = World(tmp_path)
    world.add(names(0, 4))
    with pytest.raises(ValueError, match="read-only"):
        catalogs.load(world.store).fields["y"][0] = 1.0


def test_a_loaded_catalog_takes_about_a_hundred_bytes_a_bag_as_it_says(tmp_path, monkeypatch):
    monkeypatch.undo()
    count, rng = 20_000, np.random.default_rng(0)
    table = pd.DataFrame({"bag": [f"bag-{n}" for n in range(count)], "y": rng.normal(size=count)})
    table = table.loc[table.index.repeat(rng.integers(1, 4, count))]
    Study(tmp_path, 0).add(table.assign(x=rng.normal(size=len(table))), target="y")
    tracemalloc.start()
    try:
        catalog = catalogs.load(ZarrStore.at(tmp_path))
        assert len(catalog.bag_keys) == count
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 110 * count
    assert catalog.nbytes == pytest.approx(held, rel=0.1)


def own_rows(store):
    """Count the rows of each table in the newest segment."""
    top = segments.Segment(store, catalogs.load(store).chain.stored[-1].copies)
    heights = {name: next(iter(table.values()))["shape"][0] for name, table in top.tables.items()}
    return {name: height for name, height in heights.items() if height and name in TABLES}


@pytest.fixture
def world(tmp_path):
    """A study whose first shard has one bag, and whose catalog is a base and two deltas."""
    world = World(tmp_path)
    world.add(["secret"])
    world.add(names(0, 200))
    world.add(names(200, 230))
    world.relabel(["b007"])
    return world


def test_each_change_by_hand_writes_only_its_own_rows(world):
    assert own_rows(world.store) == {"bags": 1, "statements": 1}
    world.remove(["secret", "b100"])
    assert sum(own_rows(world.store).values()) <= 2  # At most it absorbs the last segment.
    world.add(["late"])
    assert own_rows(world.store)["bags"] <= 2
    world.assert_stored()
    readers = {}
    text = (Path(__file__).parents[2] / "storage/FORMAT.md").read_text()
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], readers)
    bags = readers["read_bags"](world.path)
    assert bags.keys() == world.rows.keys()
    assert all(np.array_equal(bags[name], rows[:, :2]) for name, rows in world.rows.items())


def test_a_scheduled_run_writes_only_the_rows_of_its_new_file(tmp_path):
    for index in range(5):
        deliver(tmp_path, f"inbox/{index}.csv", long_table(8 * index, 8))
    study, config = Study(tmp_path / "study", 0), Config.load(write_config(tmp_path))
    study.refresh(config)
    deliver(tmp_path, "inbox/late.csv", long_table(100, 2))
    study.refresh(config)
    store = ZarrStore.at(tmp_path / "study")
    (version,) = [v["version"] for v in study.status().versions if v["change"].get("added") == 2]
    top = segments.Segment(store, catalogs.load(store, version).chain.stored[-1].copies)
    heights = {n: next(iter(t.values()))["shape"][0] for n, t in top.tables.items() if n in TABLES}
    assert heights == {"bags": 2, "parts": 2, "statements": 2, "sources": 1, "files": 1}


def stored_bags(store):
    """Return every (id, label) that lies in any segment of a study."""
    found = (segments.Segment(store, (key, key)) for key in store.children("catalogs"))
    columns = (
        [s.column("bags", c) for c in ("id", "field:y")] for s in found if "bags" in s.tables
    )
    return {pair for ids, labels in columns for pair in zip(ids, labels, strict=True)}


def test_gc_erases_a_removed_bag_from_every_version_that_it_keeps(world):
    secret = ("secret", world.labels["secret"])
    world.remove(["secret"])
    world.fit(block_size=256)
    fitted = catalogs.load(world.store)
    world.remove(["b000"])
    collect(world.study._workspace, grace=timedelta(days=1))
    assert secret in stored_bags(world.store)

    stale = catalogs.load(world.store)
    world.study.gc()
    assert secret not in stored_bags(world.store)
    assert not any(b"secret" in p.read_bytes() for p in world.path.rglob("*") if p.is_file())
    assert contents(catalogs.load(world.store, fitted.version)) == contents(fitted)
    assert catalogs.commit(world.store, stale, {}) is None
    world.assert_stored()
    before = files_in(world.path)
    world.study.gc()
    assert files_in(world.path) == before
    assert world.study.verify().ok


def test_an_idle_run_erases_a_removed_bag_once_its_time_has_come(world, monkeypatch):
    config = Config.load(write_config(world.path.parent))
    world.study.gc()
    world.remove(["secret"])
    tidying.tidy(world.study._workspace, config)
    before = files_in(world.path)
    tidying.tidy(world.study._workspace, config)
    assert files_in(world.path) == before
    assert "secret" in dict(stored_bags(world.store))

    later = datetime.now(UTC) + config.data.keep_removed
    monkeypatch.setattr(catalogs, "datetime", Mock(wraps=datetime, now=lambda zone: later))
    tidying.tidy(world.study._workspace, config)
    assert "secret" not in dict(stored_bags(world.store))
    monkeypatch.setattr(tidying, "collect", None)
    tidying.tidy(world.study._workspace, config)


def test_a_kill_between_the_two_files_of_a_rewritten_manifest_loses_nothing(world, monkeypatch):
    world.study.gc()
    world.remove(["secret"])
    write = ZarrStore.write

    def killed_at_an_entry(store, key, document, exclusive=False, **others):
        if re.fullmatch(r"versions/\d+\.json", key) and not exclusive:
            raise KeyboardInterrupt
        return write(store, key, document, exclusive, **others)

    with monkeypatch.context() as patch:
        patch.setattr(ZarrStore, "write", killed_at_an_entry)
        with pytest.raises(KeyboardInterrupt):
            world.study.gc()
    world.assert_stored()
    collect(world.study._workspace, grace=timedelta(days=1))  # It frees the new segment.
    flip_bit(world.path / f"versions/{catalogs.load(world.store).version:08d}.json")
    world.assert_stored()


def test_damage_to_both_copies_of_a_base_in_different_columns_is_mended(world):
    base, delta, _ = catalogs.load(world.store).chain.copies
    for path in (f"{base[0]}/bags.id/c/1", f"{base[1]}/bags.row/c/0", f"{delta[0]}/zarr.json"):
        flip_bit(world.path / path)
    world.assert_stored()
    assert {damage.key for damage in world.study.verify().damaged} == {*base, delta[0]}
    assert world.study.gc().mended == sorted([*base, delta[0]])
    assert world.study.verify().ok
    world.assert_stored()


def test_a_catalog_of_format_1_becomes_the_base_as_it_is(tmp_path):
    expected = unpack(1, tmp_path)
    study, store = Study(tmp_path / "study", 0), ZarrStore.at(tmp_path / "study")
    old, new = catalogs.load(store), pd.DataFrame(expected["new"])
    study.add(new[new["bag"] == new["bag"][0]])
    catalog = catalogs.load(store)
    assert catalog.chain.copies[0] == catalogs.read_manifest(store, old.version)["catalogs"]
    assert own_rows(store) == {"bags": 1, "parts": 1, "sources": 1}
    assert contents(catalog.subset(np.arange(len(old))))["bags"] == contents(old)["bags"]
    assert contents(catalog.subset(np.arange(len(old))))["parts"] == contents(old)["parts"]
    study.gc()
    assert study.verify().ok
    assert len(study.predict()) == len(old) + 1
