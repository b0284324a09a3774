"""A checkpoint is used only for the bags and the stage versions that made it."""

import copy
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from distreg_dask import Study
from distreg_dask.artifacts import keys
from distreg_dask.cli import execute
from tests.world import SETTINGS, World, names


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path / "original")
    world.add(names(0, 24))
    world.fit()
    return world


def copy_of(world, folder):
    twin = World(folder, seed=1)
    shutil.copytree(world.path, twin.path)
    twin.rows, twin.labels = copy.deepcopy((world.rows, world.labels))
    return twin


def overwrite(target, source):
    """Do what ``cp -a source/. target`` does, which leaves the target's other files in place."""
    shutil.copytree(source.path, target.path, dirs_exist_ok=True)
    target.rows, target.labels = copy.deepcopy((source.rows, source.labels))


class TestOverwrittenCopy:
    """In the two copies, the same ordinals come to mean different bags."""

    @pytest.mark.parametrize("original_is_fitted", [False, True])
    @pytest.mark.parametrize("added", [5, 8, 11])
    def test_no_bag_gets_the_embedding_or_tiles_of_another(
        self, world, tmp_path, added, original_is_fitted
    ):
        twin = copy_of(world, tmp_path / "copy")
        twin.add(names(24, 32))
        twin.fit()
        world.add(names(24, 24 + added))
        if original_is_fitted:
            world.fit()
        overwrite(twin, world)
        assert twin.refit()[0] == (0 if original_is_fitted else added)
        assert twin.study.verify().ok
        twin.study.gc()
        assert twin.refit() == (0, 0)

    def test_a_model_of_the_lost_bags_still_predicts_from_those(self, world, tmp_path):
        twin = copy_of(world, tmp_path / "copy")
        twin.add(names(24, 32))
        twin.fit()
        oracle = twin.solved()
        world.add(names(24, 32))
        overwrite(twin, world)
        twin.assert_predicts(oracle, model=2)

    def test_the_copy_s_later_versions_keep_their_own_embeddings(self, world, tmp_path):
        twin = copy_of(world, tmp_path / "copy")
        for start in (24, 32):
            twin.add(names(start, start + 8))
            twin.fit()
        world.add(names(24, 32))
        world.fit()
        shutil.copytree(world.path, twin.path, dirs_exist_ok=True)
        twin.assert_stored()
        twin.relabel(["b030"])
        assert twin.refit() == (0, 0)

    def test_new_bags_after_a_restored_backup_are_embedded(self, world, tmp_path):
        backup = copy_of(world, tmp_path / "backup")
        world.add(names(24, 32))
        world.fit()
        for ledger in ("versions", "models"):
            shutil.rmtree(world.path / ledger)
        overwrite(world, backup)
        world.add(names(24, 32))
        assert world.refit()[0] == 8

    def test_bags_that_differ_only_in_a_covariate_are_told_apart(self, tmp_path):
        world, ids = World(tmp_path), names(0, 24)
        world.add(ids)
        world.study.add(targets=pd.DataFrame({"bag": ids, "age": range(24)}), covariate="age")
        world.fit()
        twin = copy_of(world, tmp_path / "copy")
        for each, age in ((twin, 60), (world, -30)):
            each.study.add(targets=pd.DataFrame({"bag": ["b003"], "age": [age]}))
        twin.fit()
        overwrite(twin, world)
        assert twin.fit().computed["bags_embedded"] == 1
        world.fit()
        np.testing.assert_allclose(twin.predictions(), world.predictions(), atol=1e-6)

    def test_copies_of_a_study_from_before_digests_are_told_apart(self, tmp_path):
        with zipfile.ZipFile(Path(__file__).parents[1] / "compatibility/format-1.zip") as archive:
            archive.extractall(tmp_path)
        shutil.copytree(tmp_path / "study", tmp_path / "copy")
        original, twin = Study(tmp_path / "study", 0), Study(tmp_path / "copy", 0)
        row = {"bag": "new", "v": 0.0, "colour": "red", "w": 1.0, "age": 21.0, "y": 0.5}
        for study, u in ((original, -2.0), (twin, 2.0)):
            study.add(pd.DataFrame([{**row, "u": u}]))
        twin.embeddings()
        shutil.copytree(tmp_path / "study", tmp_path / "copy", dirs_exist_ok=True)
        np.testing.assert_array_equal(twin.embeddings().compute(), original.embeddings().compute())


class TestRaisedVersion:
    @pytest.mark.parametrize(
        ("stage", "embedded", "tiles"),
        [("survey", 24, 6), ("embed", 24, 6), ("search", 0, 6), ("gram", 0, 6), ("solve", 0, 0)],
    )
    def test_that_stage_and_those_below_it_are_computed_again(
        self, world, monkeypatch, stage, embedded, tiles
    ):
        monkeypatch.setitem(keys.STAGE_VERSIONS, stage, keys.STAGE_VERSIONS[stage] + 1)
        assert world.refit() == (embedded, tiles)
        assert world.study.status().in_service == 2
        world.study.gc()
        assert world.refit() == (0, 0)
        assert world.study.status().in_service == 2

    def test_old_models_and_model_files_predict_as_before(self, world, tmp_path, monkeypatch):
        oracle, new = world.solved(), world.draw(names(50, 55))
        world.study.export(tmp_path / "before.zip")
        world.remove(["b003"])  # Its embedding can no longer be computed, so it must be found.
        monkeypatch.setitem(keys.STAGE_VERSIONS, "embed", keys.STAGE_VERSIONS["embed"] + 1)
        world.fit()
        assert world.study.gc().kept_models == [1, 2]
        assert world.study.verify().ok
        world.assert_predicts(oracle, model=1)

        world.study.export(tmp_path / "after.zip", model=1)
        points, output = world.file("new.parquet", new), tmp_path / "out.parquet"
        for model in ("before.zip", "after.zip"):
            assert execute(["predict", str(tmp_path / model), str(points), "-o", str(output)]) == 0
            np.testing.assert_allclose(pd.read_parquet(output)["y"], oracle(new), atol=1e-6)

    def test_a_model_of_the_release_predicts_as_before(self, tmp_path, monkeypatch):
        with zipfile.ZipFile(Path(__file__).parents[1] / "compatibility/format-1.zip") as archive:
            archive.extractall(tmp_path)
        study = Study(tmp_path / "study", 0)
        before = study.predict(model=1)
        monkeypatch.setitem(keys.STAGE_VERSIONS, "embed", keys.STAGE_VERSIONS["embed"] + 1)
        result = study.fit("sliced", n_directions=3, n_quantiles=4, **SETTINGS)
        assert result.computed["bags_embedded"] == 19
        assert study.gc().kept_models == [1, 2, 3]
        pd.testing.assert_frame_equal(study.predict(model=1), before)


def test_bag_keys_keep_the_order_of_ordinals_and_split_again():
    ordinals, digests = np.array([0, 1, 7, 2**32]), np.array([2**30 - 1, 1, 0, 5], np.uint32)
    bag_keys = keys.join_bag_keys(ordinals, digests)
    assert (np.diff(bag_keys) > 0).all()
    np.testing.assert_array_equal(keys.split_bag_keys(bag_keys), [ordinals, digests])
