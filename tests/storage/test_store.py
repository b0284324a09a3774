import io
import json
from importlib import import_module
from urllib.parse import urlsplit

import numpy as np
import pytest
import zarr
from fsspec.implementations.memory import MemoryFileSystem

from distreg_storage import DamagedError, FormatError, MemoryStore, ZarrStore, chunks, fingerprint
from distreg_storage.root import new_archive, open_archive

ARRAYS = {
    "matrix": np.arange(70.0).reshape(10, 7),
    "strided": np.arange(60, dtype=np.float32).reshape(5, 12)[:, ::2].T,
    "big_endian": np.arange(50, dtype=">i4"),
    "cube": np.arange(120, dtype=np.uint64).reshape(5, 4, 6) + 2**63,
    "zeros": np.zeros(40),
    "special": np.array([np.nan, np.inf, -0.0]),
    "flags": np.array([True, False]),
    "scalar": np.array(3),
    "no_rows": np.empty((0, 3)),
    "no_columns": np.empty((3, 0)),
    "text": np.array(["007", "", "grün", "a\0b"], object),
    "no_text": np.empty(0, object),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 150)


@pytest.fixture(params=["memory", "disk", "url"])
def store(request, tmp_path):
    if request.param == "memory":
        return MemoryStore()
    return ZarrStore.at(tmp_path if request.param == "disk" else f"memory://{tmp_path}")


def test_an_object_comes_back_as_it_was_put(store):
    assert store.attributes("a/b") is None
    store.put("a/b", ARRAYS, {"name": "é", "sizes": [1, 2.5]}, durable=True)
    assert store.attributes("a/b") == {"name": "é", "sizes": [1, 2.5]}
    np.testing.assert_equal(store.get("a/b"), ARRAYS)
    assert list(store.get("a/b", ["flags", "absent"])) == ["flags"]
    store.check("a/b")


def test_any_rows_can_be_read(store):
    store.put("a", {"matrix": ARRAYS["matrix"]})
    for rows in (slice(start, stop) for start in range(11) for stop in range(start, 12)):
        np.testing.assert_array_equal(store.get("a", rows=rows)["matrix"], ARRAYS["matrix"][rows])


def test_documents_are_listed_replaced_and_deleted(store):
    assert store.write("f/a.json", {"n": 1}, exclusive=True)
    assert not store.write("f/a.json", {"n": 2}, exclusive=True)
    assert store.read("f/a.json") == {"n": 1}
    store.write("f/a.json", {"n": 3})
    store.put("f/ab", {"zeros": np.zeros(1)})
    assert (store.read("f/a.json"), store.children("f")) == ({"n": 3}, ["f/a.json", "f/ab"])
    for key in ("f/a", "f/ab", "f/ab"):
        store.delete(key)
    assert store.children("f") == ["f/a.json"]
    with pytest.raises(DamagedError, match="missing"):
        store.get("f/ab")
    store.delete("f")
    assert (store.read("f/a.json"), store.children("f")) == (None, [])


def test_plain_zarr_reads_the_same(tmp_path):
    ZarrStore.at(tmp_path).put("a", ARRAYS, {"n": 1})
    group = zarr.open_group(tmp_path / "a", mode="r")
    assert group.attrs["content"] == {"n": 1}
    assert group["matrix"].nchunks == 4
    for name, array in ARRAYS.items():
        assert group[name].shape == array.shape
        np.testing.assert_equal(np.asarray(group[name][...]).tolist(), array.tolist())


def test_a_change_to_any_byte_of_any_file_is_noticed(tmp_path):
    store = ZarrStore.at(tmp_path)
    store.put("a", {"numbers": np.arange(21.0), "text": ARRAYS["text"]}, {"n": 1})
    store.write("b.json", {"n": 1.5})

    def read_all():
        store.check("a")
        store.read("b.json")

    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        data = path.read_bytes()
        flipped = [data[:k] + bytes([data[k] ^ 1]) + data[k + 1 :] for k in range(len(data))]
        for altered in (*flipped, b"", data[:-1], data[:-4], data + b"\0"):
            with path.open("r+b") as file:
                file.truncate(file.write(altered))
            with pytest.raises(DamagedError):
                read_all()
        path.write_bytes(data)


def test_a_missing_chunk_is_not_read_as_zeros(tmp_path):
    store = ZarrStore.at(tmp_path)
    store.put("a", {"zeros": np.zeros(40)})
    (tmp_path / "a/zeros/c/2").unlink()
    assert len(store.get("a", rows=slice(0, 20))["zeros"]) == 20
    with pytest.raises(DamagedError, match="zeros/c/2 is missing"):
        store.get("a")


def test_an_object_that_cannot_be_stored_does_not_appear(tmp_path):
    store = ZarrStore.at(tmp_path)
    with pytest.raises(TypeError, match="complex"):
        store.put("a", {"fine": np.zeros(3), "not": np.zeros(3, complex)})
    assert store.attributes("a") is None


def test_an_archive_holds_objects_and_says_what_it_is():
    file = io.BytesIO()
    with new_archive(file, "model") as archive:
        archive.put("a/b", ARRAYS)
    with open_archive(file, "file", "model") as archive:
        assert archive.children("a") == ["a/b"]
        np.testing.assert_equal(archive.get("a/b"), ARRAYS)
    for wrong, kind in ((file, "study"), (io.BytesIO(file.getvalue()[:-30]), "model")):
        with pytest.raises(FormatError, match="not a distreg"), open_archive(wrong, "file", kind):
            pass


def test_archives_of_equal_content_are_equal():
    files = io.BytesIO(), io.BytesIO()
    for file in files:
        with new_archive(file, "model") as archive:
            archive.put("a/b", ARRAYS)
    assert files[0].getvalue() == files[1].getvalue()


def test_an_azure_container_is_not_taken_for_credentials(monkeypatch):
    class Lake(MemoryFileSystem):
        """Like Azure's file system, it learns the account from the URL."""

        @staticmethod
        def _get_kwargs_from_urls(url):
            return {"host": urlsplit(url).hostname}

        def ls(self, path, detail):
            return [{"name": self.storage_options["host"]}]

    monkeypatch.setitem(import_module("fsspec.registry")._registry, "abfss", Lake)
    files = ZarrStore.at("abfss://data@lake.dfs.invalid/study").files
    assert files.root == "abfss://data@lake.dfs.invalid/study"
    assert files.list("") == ["lake.dfs.invalid"]


@pytest.mark.parametrize(
    "url",
    [
        "memory://user:hunter2@bucket/study",
        "memory://hunter2@bucket/study",
        "memory://user:a/hunter2@bucket/study",
        "abfss://user:hunter2@lake.dfs.invalid/study",
        "abfss://data@lake.dfs.invalid/study?sig=hunter2",
    ],
)
def test_a_url_with_credentials_is_refused_without_repeating_them(url):
    with pytest.raises(FormatError, match="credentials") as refusal:
        ZarrStore.at(url)
    assert "hunter2" not in str(refusal.value)


def test_a_fingerprint_follows_content_type_and_shape():
    matrix = ARRAYS["matrix"]
    assert fingerprint({"a": matrix, "b": 1}) == fingerprint({"b": 1, "a": matrix.copy("F")})
    others = [matrix, matrix.reshape(7, 10), matrix.view(np.int64), matrix + 1, json.dumps(1), 1]
    assert len({fingerprint(other) for other in others}) == len(others)
