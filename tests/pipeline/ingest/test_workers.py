"""`add` on a real cluster stores what it stores in one process, and leaves nothing else behind."""

import os
import signal
import threading
from contextlib import contextmanager

import dask
import numpy as np
import pandas as pd
import pytest
import zarr
from distributed import get_task_stream

from distreg_dask import DistregWarning, InputError, RunError, Study
from distreg_dask.artifacts import catalogs, shards
from distreg_dask.core.bags import BagArray
from distreg_dask.pipeline.ingest import add_remove, staging
from distreg_dask.pipeline.ingest.staging import ShardStaging, StagedShard
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import Schema, limits
from distreg_dask.readers.grouping.blocks import PointLayout, StoredParts
from distreg_dask.runtime import cluster, provider
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_dask.runtime.monitor import Monitor
from distreg_storage import MemoryStore, ZarrStore
from tests.services import FIXED, eventually, free_port

BAGS, POINTS = 40, 30


@pytest.fixture(autouse=True)
def tiny_tasks(monkeypatch):
    monkeypatch.setattr(limits, "LEAST_TASK_BYTES", 0)


class Watcher(Monitor):
    """Records the notes and the steps, and calls `on_rows` whenever some rows have been read."""

    def __init__(self, on_rows=lambda: None):
        self.notes, self.steps, self._on_rows = [], [], on_rows

    def note(self, text):
        self.notes.append(text)

    @contextmanager
    def progress(self, title, total):
        self.steps.append(title)
        yield lambda done: self._on_rows() if title == "Reading" else None


def table(seed=0, shuffled=False):
    random, bags = np.random.default_rng(seed), np.repeat(np.arange(BAGS), POINTS)
    columns = {"bag": [f"b{bag}" for bag in bags], "x": random.normal(size=len(bags)), "y": bags}
    columns |= {"kind": random.choice(["u", "v"], len(bags)), "w": random.random(len(bags))}
    frame = pd.DataFrame(columns)
    return frame.sample(frac=1, random_state=seed) if shuffled else frame


def parquet(path, frame):
    frame.to_parquet(path, row_group_size=100, index=False)
    return path


def zarr_store(path):
    group = zarr.open_group(path, mode="w")
    points = np.random.default_rng(0).random((BAGS * POINTS, 20), np.float32)
    group.create_array("points", data=points, chunks=(100, 20))
    group.create_array("offsets", data=np.arange(BAGS + 1) * POINTS)
    return path


def contents(study):
    """Each bag's entries in the catalog and its stored rows."""
    store = ZarrStore.at(study)
    catalog = catalogs.load(store)
    bags = shards.read(store, catalog, np.arange(len(catalog)))
    columns = {
        name: values for name, values in catalog.bags.items() if name not in ("shard", "row")
    }
    columns |= {f"part {name}": values for name, values in catalog.parts.items()}
    columns |= {"points": bags.points, "weights": bags.point_weights()}
    columns |= {name: text.levels[text.codes] for name, text in bags.categories.items()}
    return {name: (values.dtype, values.tolist()) for name, values in columns.items()}


def stray_shards(study):
    store = ZarrStore.at(study)
    return set(store.children("shards")) - set(catalogs.load(store).shards)


def add_both_ways(tmp_path, client, *files, watcher=None, **options):
    """Add files on the cluster and in this process, check that both agree, and return the steps."""
    watcher = watcher or Watcher()
    expected = Study(tmp_path / "alone", workers=0).add(*files, **options)
    assert (
        Study(tmp_path / "study", client=client, progress=watcher).add(*files, **options)
        == expected
    )
    assert contents(tmp_path / "study") == contents(tmp_path / "alone")
    return watcher.steps


def test_workers_write_whole_bags_once_and_adding_them_again_leaves_nothing(tmp_path, client):
    source = zarr_store(tmp_path / "bags.zarr")
    with get_task_stream(client) as stream:
        assert add_both_ways(tmp_path, client, source) == ["Reading"]
    assert len({task["worker"] for task in stream.data}) == 2
    stored = ZarrStore.at(tmp_path / "study").children("shards")
    assert len(stored) > 2
    assert add_both_ways(tmp_path, client, source) == ["Reading", "Checking"]
    assert ZarrStore.at(tmp_path / "study").children("shards") == stored
    assert Study(tmp_path / "study").verify().ok


def test_bags_that_span_portions_files_and_versions_are_put_together(tmp_path, client):
    first = parquet(tmp_path / "a.parquet", table())
    assert "Writing" in add_both_ways(tmp_path, client, first, target="y", weight="w")
    assert not stray_shards(tmp_path / "study")
    table(1)[300:700].to_csv(tmp_path / "b.csv", index=False)
    narrow = parquet(tmp_path / "c.parquet", table(2)[500:].astype({"x": np.float32}))
    add_both_ways(tmp_path, client, tmp_path / "b.csv", narrow, append=True)
    add_both_ways(tmp_path, client, narrow, replace=True)
    predictions = []
    for study in (Study(tmp_path / "study"), Study(tmp_path / "alone")):
        study.fit("sliced", n_directions=8, n_quantiles=8, **FIXED)
        predictions.append(study.predict())
    pd.testing.assert_frame_equal(*predictions)


def test_scattered_rows_are_shuffled_through_the_store(tmp_path, client, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 2000)
    source = parquet(tmp_path / "a.parquet", table(shuffled=True))
    steps = add_both_ways(tmp_path, client, source, target="y", weight="w")
    assert steps == ["Reading", "Shuffling", "Writing"]
    assert not stray_shards(tmp_path / "study")


def test_a_shuffle_reads_each_row_only_a_few_times(monkeypatch):
    monkeypatch.setattr(staging, "_FAN_OUT", 4)
    count, schema, rows_read = 48, Schema(numeric=("x",)), []
    monkeypatch.setattr(shards, "SHARD_BYTES", count * (shards.row_bytes(schema) + 64))
    run, read = Run(MemoryStore(), ThreadExecutor()), StagedShard.read
    monkeypatch.setattr(StagedShard, "read", lambda s, r: rows_read.append(s.points) or read(s, r))
    # Each of the shards has one row of each of the parts, and each part has a reader of its own.
    values, ids = np.arange(count**2.0).reshape(count, count), np.full(count, "", object)
    writer, one_each = ShardStaging(run.store, 2**30), np.arange(count + 1)
    blocks = [writer.write(BagArray(x[:, None], one_each, ids, None, ("x",))) for x in values.T]
    row, block = np.divmod(np.arange(count**2), count)
    layout = PointLayout(("x",), (), values.dtype, False)
    parts = StoredParts(blocks, ids, one_each * count, block, row, np.ones_like(row), layout)
    with staging.shuffled(run, run.store, schema, parts, np.arange(count)) as ready:
        found = [ready([part]).points[:, 0] for part in range(count)]
    np.testing.assert_array_equal(found, values)
    assert sum(rows_read) <= 6 * values.size  # It would be 48 times, with no shuffle.
    assert len(run.store.children("shards")) == count


def test_a_cluster_that_is_not_there_or_writes_elsewhere_adds_nothing(
    tmp_path, client, monkeypatch
):
    source = zarr_store(tmp_path / "bags.zarr")
    with dask.config.set({"distributed.comm.timeouts.connect": "0.1s"}), pytest.raises(RunError):
        Study(tmp_path / "study", scheduler=f"tcp://127.0.0.1:{free_port()}").add(source)
    assert not (tmp_path / "study").exists()
    elsewhere = ShardStaging(ZarrStore.at(tmp_path / "elsewhere"), 2**30)
    monkeypatch.setattr(add_remove, "ShardStaging", lambda store, memory: elsewhere)
    with pytest.raises(RunError, match="it is not in the study"):
        Study(tmp_path / "study", client=client).add(source)
    assert catalogs.load(ZarrStore.at(tmp_path / "study")).version == 0


def test_an_interruption_stops_the_threads_within_a_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "THREADED_BYTES", 0)
    monkeypatch.setattr(limits, "batch_rows", lambda columns, text_bytes=0: 1)
    monkeypatch.setattr(add_remove, "reading_threads", lambda executor: 2)
    for name in "ab":
        table().to_parquet(tmp_path / f"{name}.parquet")
    batches = []

    def interrupt():
        batches.append(1)
        if len(batches) == 10:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with pytest.raises(KeyboardInterrupt):
        Study(tmp_path / "study", progress=Watcher(interrupt)).add(tmp_path / "*.parquet")
    assert len(batches) < BAGS * POINTS


def test_bad_input_and_a_dry_run_leave_nothing_behind(tmp_path, client):
    good, frame = parquet(tmp_path / "good.parquet", table()), table(1)
    frame.loc[1100, "x"] = np.inf
    bad = parquet(tmp_path / "bad.parquet", frame)
    study = Study(tmp_path / "study", client=client)
    assert study.add(good, dry_run=True).added == BAGS
    with pytest.raises(InputError, match=r"bad.parquet, row 1101, column 'x' \(bag 'b36'\)"):
        study.add(good, bad)
    assert not (tmp_path / "study").exists()

    study.add(good)
    before = sorted((tmp_path / "study").rglob("*"))
    with pytest.raises(InputError, match="row 1101"):
        study.add(bad, append=True)
    with pytest.raises(InputError, match="other points for 40 bags"):
        study.add(parquet(tmp_path / "other.parquet", table(1)))
    assert sorted((tmp_path / "study").rglob("*")) == before


def test_a_dry_run_reads_a_revised_file_again_to_compare_its_rows(tmp_path, client):
    ratings = table().assign(x=lambda rows: rows.x.round()).drop(columns="w")
    study = Study(tmp_path / "study", client=client, progress=(watcher := Watcher()))
    study.add(path := parquet(tmp_path / "ratings.parquet", ratings))
    parquet(path, pd.concat([ratings, ratings[:POINTS]]))
    result = study.add(path, append=True, dry_run=True)
    assert (result.replaced, result.unchanged) == (1, BAGS - 1)
    assert "has grown or been corrected" in watcher.notes[-1]


def test_the_driver_reads_what_the_workers_cannot_see_and_says_so(tmp_path, client):
    private, frame = f"memory://{tmp_path.name}/a.csv", table()
    frame[:500].to_csv(private, index=False)
    shared, watcher = parquet(tmp_path / "b.parquet", frame[500:1000]), Watcher()
    with pytest.warns(DistregWarning, match=r"read 1 source itself \('memory://.*a.csv'\)"):
        add_both_ways(tmp_path, client, private, shared, frame[1000:], watcher=watcher)
    assert "cannot see data in memory" in watcher.notes[0]
    with pytest.warns(DistregWarning, match="reads the input itself.*cannot see the study"):
        assert Study(f"memory://{tmp_path.name}/study", client=client).add(shared).added == 18


def test_garbage_collection_waits_for_the_workers_and_a_killed_one_loses_nothing(tmp_path, client):
    processes, collections = list(client.run(os.getpid).values()), []

    def disturb():
        if not collections:
            os.kill(processes[0], signal.SIGKILL)
        collections.append(Study(tmp_path / "study").gc())

    frame = table()
    files = [parquet(tmp_path / f"{n:04}.parquet", frame[n : n + 50]) for n in range(0, 1200, 50)]
    add_both_ways(tmp_path, client, *files, watcher=Watcher(disturb), target="y")
    assert all(collection.busy for collection in collections)
    assert Study(tmp_path / "study").verify().ok
    eventually(lambda: len(client.nthreads()) == 2)
    assert processes[0] not in client.run(os.getpid).values()


def test_only_a_large_input_asks_for_a_local_cluster(tmp_path, client, monkeypatch):
    @contextmanager
    def connect(workers, *options):
        started.append(workers)
        yield client

    started, source = [], zarr_store(tmp_path / "bags.zarr")
    monkeypatch.setattr(cluster, "connect", connect)
    monkeypatch.setattr(provider, "affordable_workers", lambda memory, bags: 2)
    Study(tmp_path / "small").add(source)
    monkeypatch.setattr("distreg_dask.runtime.provider._LARGE_INPUT_BYTES", 1000)
    Study(tmp_path / "told", workers=0).add(source)
    assert started == []
    with Study(tmp_path / "large") as study:
        study.add(source)
    assert started == [2]
