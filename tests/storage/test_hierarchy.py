"""A study and a model file are Zarr hierarchies, which Zarr's own library can browse."""

import json
import pickle
import shutil
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import zarr

from distreg_dask import SlicedWasserstein, Study
from distreg_dask.config import Config
from distreg_storage import ZarrStore
from distreg_storage.files import LocalFiles
from distreg_storage.root import write_root
from tests.compatibility.test_release import unpack
from tests.services import FIXED, deliver, long_table, s3_server, write_config
from tests.upkeep.corruption import CORRUPTIONS
from tests.world import World, files_in, names


def browse(store):
    """Return the paths of all the groups and arrays that Zarr finds. Any warning is an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        root = zarr.open_group(store, mode="r")
        assert "fits" in str(root.tree()) or "shards" in str(root.tree())
        return {path for path, _ in root.members(max_depth=None)}


def nodes_among(paths):
    """Return every folder that the files are in, other than the root and folders of chunks."""
    folders = {folder.as_posix() for path in paths for folder in Path(path).parents}
    return {folder for folder in folders if "c" not in folder.split("/")} - {"."}


def assert_is_hierarchy(folder):
    assert browse(folder) == nodes_among(files_in(folder))


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    world.add(names(0, 24))
    world.fit()
    return world


def test_zarr_finds_every_folder_object_and_array_as_a_study_changes(world):
    assert_is_hierarchy(world.path)
    root = zarr.open_group(world.path, mode="r")
    ((_, shard),) = root["shards"].groups()
    assert sorted(shard["ids"][:]) == names(0, 24)
    world.remove(names(0, 10))
    world.fit(standardize=False)
    world.study.gc(keep=1)
    assert_is_hierarchy(world.path)
    assert world.study.verify().ok


def test_a_scheduled_study_is_a_hierarchy(tmp_path):
    deliver(tmp_path, "inbox/a.csv", long_table(0, 20))
    Study(tmp_path / "study", 0).refresh(Config.load(write_config(tmp_path)))
    assert "notes" in browse(tmp_path / "study")
    assert_is_hierarchy(tmp_path / "study")


def test_a_model_file_is_a_hierarchy(world, tmp_path):
    world.study.export(tmp_path / "model.zip")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        members = archive.namelist()
    assert len(members) == len(set(members))
    with zarr.storage.ZipStore(tmp_path / "model.zip", mode="r") as store:
        assert browse(store) == nodes_among(members)
        ((_, fit),) = zarr.open_group(store, mode="r")["fits"].groups()
        assert fit["coefficients"][:].shape == (24, 1)


def test_a_folder_that_another_process_collected_becomes_a_group_again(world):
    other = Study(world.path, 0)
    other.fit("sliced", standardize=False, **FIXED)
    other.gc(keep=1)
    assert world.fit().computed["bags_embedded"] == 24
    assert_is_hierarchy(world.path)


def test_a_folder_is_a_group_before_it_holds_anything(tmp_path, monkeypatch):
    """So a kill at any moment leaves no object outside the hierarchy."""
    write, checked = LocalFiles.write, []

    def checking_write(files, path, *arguments, **options):
        parts = Path(path).parts[:-1]
        depth = 2 if path.startswith(("tiles", "embeddings", "spaces", "layouts", "tunings")) else 1
        for end in range(1, min(depth, len(parts)) + 1):
            group = Path(*parts[:end], "zarr.json")
            checked.append(Path(path) == group or Path(files.root, group).exists())
        return write(files, path, *arguments, **options)

    monkeypatch.setattr(LocalFiles, "write", checking_write)
    world = World(tmp_path)
    world.add(names(0, 24))
    world.fit()
    assert len(checked) > 50
    assert all(checked)


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
def test_a_damaged_group_harms_nothing_and_gc_repairs_it(world, corrupt):
    patterns = ["versions", "shards", "embeddings/*", "tunings/*", "tiles"]
    paths = [next(world.path.glob(f"{pattern}/zarr.json")) for pattern in patterns]
    keys = sorted(path.relative_to(world.path).as_posix() for path in paths)
    for path in paths:
        corrupt(path)
    damaged = world.study.verify().damaged
    assert sorted(damage.key for damage in damaged) == keys
    assert all("gc" in damage.remedy for damage in damaged)
    world.assert_predicts(world.solved())
    assert world.study.gc().mended == keys
    assert world.study.verify().ok
    assert_is_hierarchy(world.path)
    assert world.refit() == (0, 0)


def test_groups_are_not_among_a_folders_keys_and_hide_no_object(tmp_path):
    store = ZarrStore.at(tmp_path)
    write_root(store, "study")
    store.write("mixed/a.json", {})
    store.put("mixed/b", {"x": np.zeros(1)})
    ZarrStore.at(tmp_path).write("mixed/c.json", {})
    assert store.children("mixed") == ["mixed/a.json", "mixed/b", "mixed/c.json"]
    assert store.attributes("mixed") is None
    assert zarr.open_group(tmp_path, mode="r")["mixed"]["b"]["x"][0] == 0


def test_a_store_without_a_root_gets_no_groups(tmp_path):
    ZarrStore.at(tmp_path).write("cells/a.json", {})
    assert list(files_in(tmp_path)) == ["cells/a.json"]


def test_commands_that_only_read_leave_an_older_study_alone(tmp_path):
    folder, study, expected = unpack("auto", tmp_path)
    before = files_in(folder / "study")
    assert study.verify().ok
    study.status()
    study.predict(folder / "new.csv")
    study.plan(**expected["fit"])
    study.export(tmp_path / "model.zip")
    study.add(folder / "more.csv", dry_run=True)
    study.gc(dry_run=True)
    assert files_in(folder / "study") == before


@pytest.mark.parametrize("command", ["add", "fit", "gc"])
def test_an_older_study_becomes_a_hierarchy_when_it_is_first_written(tmp_path, command):
    folder, study, expected = unpack("auto", tmp_path)
    root = folder / "study/zarr.json"
    before = json.loads(root.read_text())["attributes"]
    if command == "add":
        study.add(folder / "more.csv")
    elif command == "fit":
        assert not study.fit(**expected["fit"]).created
    else:
        assert study.gc().mended == []
    after = json.loads(root.read_text())["attributes"]
    assert (after["id"], after["format"]) == (before["id"], 2)
    assert_is_hierarchy(folder / "study")
    assert study.verify().ok


def test_an_interrupted_upgrade_is_finished_by_the_next_writer(tmp_path, monkeypatch):
    folder, study, _ = unpack("auto", tmp_path)
    write = LocalFiles.write

    def interrupted_write(files, path, *arguments, **options):
        if path == "shards/zarr.json":
            raise KeyboardInterrupt
        return write(files, path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(LocalFiles, "write", interrupted_write)
        with pytest.raises(KeyboardInterrupt):
            study.add(folder / "more.csv")
    assert study.verify().ok
    study.add(folder / "more.csv")
    assert_is_hierarchy(folder / "study")


def test_a_stray_file_does_not_stop_the_upgrade(tmp_path):
    folder, study, _ = unpack("auto", tmp_path)
    shutil.copy(folder / "new.csv", folder / "study/embeddings")
    assert study.add(folder / "more.csv").added == 4
    assert study.verify().ok


def test_a_study_on_s3_is_a_hierarchy_at_no_cost_per_tile():
    embedding, requests = SlicedWasserstein(n_directions=8, n_quantiles=8), []
    with s3_server() as s3, s3.bucket() as bucket:
        study = Study(f"{bucket}/study", 0, memory="700MB")
        study.add(long_table(0, 36), target="y")
        s3.interfere = lambda method, path: requests.append((method, path.partition("/study/")[2]))
        assert study.fit(embedding, block_size=6, **FIXED).computed["tiles"] == 21
        of_groups = Counter(
            method
            for method, path in requests
            if path.startswith("tiles/") and path.endswith("zarr.json") and path.count("/") <= 2
        )
        # There are two folders, and each of two threads may find them missing.
        assert 2 <= of_groups["PUT"] <= 4
        assert of_groups.total() <= 8
        assert (
            sum(path.count("/") == 2 for path in browse(f"{bucket}/study") if "tiles/" in path)
            == 21
        )

        # Each task on a worker gets its own copy of the store. Only the first checks the folder.
        pickled = pickle.dumps(ZarrStore.at(f"{bucket}/study"))
        pickle.loads(pickled).put("tiles/new/0", {"distances": np.zeros((2, 2))})
        requests.clear()
        pickle.loads(pickled).put("tiles/new/1", {"distances": np.zeros((2, 2))})
        assert [method for method, _ in requests] == ["PUT"]
