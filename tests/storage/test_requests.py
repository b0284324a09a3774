"""A study on S3 takes few requests, and what saves them never gives a stale or a wrong answer."""

import json
import pickle
import re

import numpy as np
import pytest
import zarr
from s3fs import S3FileSystem

from benchmarks.s3_requests import measure
from distreg_dask import Study
from distreg_dask.pipeline.predict import resident
from distreg_storage import DamagedError, Ledger, ZarrStore, chunks
from distreg_storage.cache import ReadCache
from tests.compatibility.test_formats import unpack
from tests.services import FIXED, ROOT, long_table

pytestmark = pytest.mark.xdist_group("requests")
SLICED = {"n_directions": 8, "n_quantiles": 8, **FIXED}
BAG = long_table(100, 1).drop(columns="y")
# These leave room, within 30 and 200, for the larger study and the views of the benchmark.
LIMITS = {
    "an idle run": 25,
    "a run with one new file": 120,
    "a first one-bag predict": 22,
    "a repeated one-bag predict": 3,
}


@pytest.fixture
def requests(s3, bucket):
    made = []
    s3.interfere = lambda method, path: made.append(f"{method} {path}")
    return made


def fitted(url, first=0):
    study = Study(url, 0)
    study.add(long_table(first, 8), target="y")
    study.fit("sliced", **SLICED)
    return study


def flip_bit(url):
    data = bytearray(S3FileSystem().cat(url))
    data[len(data) * 3 // 4] ^= 1
    S3FileSystem().pipe(url, bytes(data))


def test_runs_and_predictions_take_few_requests(tmp_path, bucket, requests):
    counted = dict(measure(tmp_path, bucket, requests, bags=28, nights=2, auto=False))
    assert {work: made for work, made in counted.items() if len(made) > LIMITS[work]} == {}
    heads = [line for made in counted.values() for line in made if line.startswith("HEAD")]
    assert [line for line in heads if "/study/" in line or "/inbox/" in line] == []


def test_a_repeated_prediction_follows_whatever_happens_to_the_study(bucket, monkeypatch):
    url, filesystem = f"{bucket}/study", S3FileSystem(use_listings_cache=False)
    other, serving = fitted(url), Study(url, 0)

    def assert_serves(number, **asked):
        found = serving.predict(BAG, **asked)
        with monkeypatch.context() as patch:
            patch.setattr(resident, "_SMALL_ROWS", 0)
            expected = Study(url, 0).predict(BAG, model=number)
        assert found["model"][0] == number
        assert found["y"][0] == pytest.approx(expected["y"][0], abs=1e-12)
        return found["y"][0]

    first = assert_serves(1)
    # Another study takes its place, with the same numbers in every ledger.
    filesystem.rm(url, recursive=True)
    other = fitted(url, first=50)
    assert abs(assert_serves(1) - first) > 1e-3

    other.fit("sliced", **SLICED | {"ridge": 1.0})
    assert_serves(2)
    other.pin(1)
    assert_serves(1)
    assert_serves(2, model=2)
    other.pin(None)
    other.gc(keep=1)
    monkeypatch.setattr(resident, "RESIDENT_BYTES", 0)
    assert_serves(2)


def test_damage_is_found_though_the_same_study_has_read_the_bytes_before(bucket):
    study = fitted(f"{bucket}/study")
    expected = study.predict()["y"]
    paths = ["embeddings/*/*/zarr.json", "catalogs/*-b/zarr.json", "shards/zarr.json"]
    for pattern in [*paths, "versions/*1.copy.json"]:
        flip_bit(*S3FileSystem(use_listings_cache=False).glob(f"{bucket}/study/{pattern}"))
    assert sorted(damage.kind for damage in study.verify().damaged) == ["derived", *["record"] * 3]
    assert len(study.gc().mended) == 4
    np.testing.assert_allclose(study.predict()["y"], expected)
    assert study.verify().ok


def test_a_command_reads_an_object_once_but_checks_the_stored_bytes(bucket, requests, monkeypatch):
    monkeypatch.setattr(chunks, "INLINE_BYTES", 100)
    arrays, plain = {"small": np.arange(3), "large": np.arange(99.0)}, ZarrStore.at(bucket)
    plain.put("f/a", arrays)
    with plain.cached() as store:
        requests.clear()
        for _ in range(2):
            np.testing.assert_equal(store.get(*store.children("f")), arrays)
        assert len(requests) == 3  # They are for the listing, the record and one chunk.

        flip_bit(f"{bucket}/f/a/large/c/0")
        for read in (store.check, store.get):
            with pytest.raises(DamagedError, match="checksum"):
                read("f/a")
        plain.put("f/a", arrays)
        np.testing.assert_equal(store.get("f/a"), arrays)

        store.put("f/b", {})
        assert store.children("f") == ["f/a", "f/b"]
        store.delete("f/a")
        assert (store.attributes("f/a"), store.children("f")) == (None, ["f/b"])
        plain.put("f/c", {})
        store.forget_listings()
        assert store.children("f") == ["f/b", "f/c"]
    plain.delete("f/b")
    assert (store.attributes("f/b"), store.children("f")) == (None, ["f/c"])


def test_a_commit_on_a_remembered_number_loses_and_then_sees_the_winner(tmp_path):
    other = Ledger(ZarrStore.at(tmp_path), "log")
    with other.store.cached() as store:
        ledger = Ledger(store, "log")
        assert ledger.head() == 0
        other.append({"writer": "other"})
        assert not ledger.commit(ledger.head() + 1, {})
        assert ledger.read(ledger.head()) == {"writer": "other"}


def test_the_cache_is_bounded_and_stays_in_its_process():
    cache = ReadCache(limit=250)
    for name in "abac":
        cache.add(name, bytes(100))
    assert ([name for name in "abc" if cache.get(name)], cache.nbytes) == (["a", "c"], 200)
    assert pickle.loads(pickle.dumps(cache)).contents() == []


def test_plain_zarr_reads_an_object_whose_small_arrays_are_in_its_record(bucket, monkeypatch):
    monkeypatch.setattr(chunks, "INLINE_BYTES", 100)
    arrays = {"small": np.array([[np.nan, -0.0]]), "large": np.arange(99.0)}
    store = ZarrStore.at(bucket)
    arrays |= {"text": np.array(["é", ""], object), "none": np.empty((0, 2))}
    store.put("a", arrays)
    readers, group = {}, zarr.open_group(f"{bucket}/a", mode="r")
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "storage/FORMAT.md").read_text(), re.S)[1],
        readers,
    )
    assert list(group.array_keys()) == ["large"]
    np.testing.assert_equal({name: readers["read_array"](group, name) for name in arrays}, arrays)
    np.testing.assert_equal(store.get("a"), arrays)

    record = json.loads(S3FileSystem().cat(f"{bucket}/a/zarr.json"))
    del record["attributes"]["inline"]["small"]
    S3FileSystem().pipe(f"{bucket}/a/zarr.json", json.dumps(record).encode())
    with pytest.raises(DamagedError, match="checksum"):
        store.get("a")


def test_text_is_inlined_by_its_real_size(bucket, monkeypatch):
    monkeypatch.setattr(chunks, "INLINE_BYTES", 100)
    arrays = {"short": np.array(["a", "b"], object), "long": np.array(["a" * 200], object)}
    ZarrStore.at(bucket).put("a", arrays)
    assert list(zarr.open_group(f"{bucket}/a", mode="r").array_keys()) == ["long"]


def test_a_repair_replaces_the_damaged_files_of_an_object_that_came_from_a_disk(tmp_path, bucket):
    arrays, store = {"x": np.arange(3)}, ZarrStore.at(bucket)
    ZarrStore.at(tmp_path).put("copied", arrays)
    S3FileSystem().put(str(tmp_path / "copied"), f"{bucket}/copied", recursive=True)
    flip_bit(f"{bucket}/copied/x/c/0")
    for key in ("copied", "new"):
        with pytest.raises(DamagedError):
            store.check(key)
        store.put(key, arrays)
    root = zarr.open_group(f"{bucket}/copied", mode="r")
    np.testing.assert_equal(root["x"][:], arrays["x"])
    assert store.files.list("new") == ["zarr.json"]


def test_a_command_that_does_not_migrate_writes_objects_of_format_1(tmp_path, bucket):
    unpack(1, tmp_path)
    S3FileSystem().pipe(f"{bucket}/zarr.json", (tmp_path / "study/zarr.json").read_bytes())
    workspace = Study(bucket, 0)._workspace
    for key, opened, has_files in [
        ("embeddings/view/before", workspace.open_for_reading, True),
        ("embeddings/view/during", workspace.open_for_writing, False),
        ("embeddings/view/after", workspace.open_for_reading, False),
    ]:
        with opened() as run:
            run.store.put(key, {"values": np.arange(3)})
            assert ("values" in run.store.files.list(key)) == has_files


def test_a_stray_file_in_a_ledger_does_not_hide_another_writers_entries(bucket):
    other = Ledger(ZarrStore.at(bucket), "log")
    other.store.files.write("log/Thumbs.db", [b""], durable=False)
    other.append({})
    with other.store.cached() as store:
        assert Ledger(store, "log").head() == 1
        other.append({})
        assert Ledger(store, "log").numbers(fresh=True) == [1, 2]
