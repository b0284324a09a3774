"""Damage is noticed, never gives a wrong number, and goes away with the remedy that is named."""

import json
import shutil

import pytest

from distreg_dask.artifacts import catalogs
from distreg_dask.cli import execute
from distreg_dask.errors import InputError, RunError
from tests.upkeep.corruption import CORRUPTIONS, flip_bit, truncate
from tests.world import files_in, names

pytestmark = pytest.mark.filterwarnings("ignore:.*computed again")

CHUNKS = {
    "embeddings": "embeddings/*/*/values/c/0/0",
    "tiles": "tiles/*/*/distances/c/0/0",
    "layouts": "layouts/*/*/ordinals/c/0",
    "spaces": "spaces/*/*/points.mean/c/0",
    "solutions": "solutions/*/0/c/0/0",
}
RECORDS = [
    "embeddings/*/*/zarr.json",
    "tiles/*/*/zarr.json",
    "layouts/*/*/zarr.json",
    "spaces/*/*/zarr.json",
    "solutions/*/zarr.json",
    "tunings/*/*.json",
]


def first_match(world, pattern):
    return min(world.path.glob(pattern))


def damage_kinds(world):
    return [damage.kind for damage in world.study.verify().damaged]


def copies_of(world, version):
    return catalogs.read_manifest(world.store, version)["segments"][-1]


def shard_of(world, bag):
    catalog = catalogs.load(world.store)
    return world.path / catalog.shards[catalog.bags["shard"][list(catalog.ids).index(bag)]]


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
@pytest.mark.parametrize("folder", CHUNKS)
def test_a_fit_computes_a_damaged_chunk_again(fitted, folder, corrupt):
    path, oracle = first_match(fitted, CHUNKS[folder]), fitted.solved()
    corrupt(path)
    (damage,) = fitted.study.verify().damaged
    assert path.is_relative_to(fitted.path / damage.key)
    assert "fit" in damage.remedy
    computed = fitted.fit().computed
    assert (computed["bags_embedded"] > 0) == (folder == "embeddings")
    assert computed["tiles"] == (folder == "tiles")
    fitted.assert_predicts(oracle)
    assert damage_kinds(fitted) == []


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
def test_a_fit_goes_through_with_every_record_damaged(fitted, corrupt):
    oracle = fitted.solved()
    for pattern in RECORDS:
        corrupt(first_match(fitted, pattern))
    fitted.fit()
    fitted.assert_predicts(oracle)
    assert damage_kinds(fitted) == []


def test_prediction_computes_damaged_embeddings_again(fitted):
    flip_bit(first_match(fitted, CHUNKS["embeddings"]))
    fitted.assert_predicts(fitted.solved())
    assert damage_kinds(fitted) == []


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
def test_gc_repairs_whatever_verify_found(fitted, corrupt):
    oracle = fitted.solved()
    patterns = [
        *CHUNKS.values(),
        "encoders/*/points.mean/c/0",
        f"{copies_of(fitted, 2)[0]}/zarr.json",
        f"{copies_of(fitted, 1)[1]}/zarr.json",
        "shards/*/points/zarr.json",
        "fits/*/coefficients/zarr.json",
        "versions/00000002.json",
        "models/00000001.json",
        "zarr.json",
    ]
    for pattern in patterns:
        corrupt(first_match(fitted, pattern))
    assert len(damage_kinds(fitted)) == len(patterns)
    assert fitted.study.gc().kept_models == [1]
    assert damage_kinds(fitted) == []
    fitted.assert_stored()
    fitted.fit()
    fitted.assert_predicts(oracle)


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
def test_a_copy_stands_in_for_the_newest_manifest_and_catalog(fitted, corrupt):
    corrupt(fitted.path / copies_of(fitted, 2)[0] / "zarr.json")
    corrupt(fitted.path / "versions/00000002.json")
    fitted.assert_stored()
    assert fitted.add(["late"]).version == 3
    fitted.assert_stored()


def test_with_both_catalogs_lost_nothing_is_guessed_or_deleted(fitted):
    for key in copies_of(fitted, 2):
        flip_bit(fitted.path / key / "zarr.json")
    assert "data" in damage_kinds(fitted)
    before = files_in(fitted.path)
    for command in (fitted.fit, fitted.study.gc, fitted.study.predict):
        with pytest.raises(RunError, match="damaged"):
            command()
    assert files_in(fitted.path) == before


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
@pytest.mark.parametrize("file", ["points/c/0/0", "zarr.json"])
def test_damaged_points_are_named_and_repaired_by_adding_again(fitted, file, corrupt):
    corrupt(shard_of(fitted, "b016") / file)
    assert fitted.study.verify().damaged_bags == names(16, 24)
    with pytest.raises(RunError, match="b016"):
        fitted.fit(standardize=False)
    fitted.study.gc()

    for left, ids in ((names(20, 24), names(14, 20)), ([], names(20, 24))):
        result = fitted.study.add(fitted.frame({name: fitted.rows[name] for name in ids}))
        assert (result.repaired, result.replaced) == (4, 0)
        assert fitted.study.verify().damaged_bags == left
    fitted.assert_stored()
    assert fitted.refit() == (0, 0)


def test_a_bag_of_several_files_is_repaired_by_adding_them_all(fitted):
    parts = [fitted.draw(["x"]), fitted.draw(["x"])]
    paths = [fitted.file(f"{index}.parquet", rows) for index, rows in enumerate(parts)]
    for path, rows in zip(paths, parts, strict=True):
        fitted.study.add(path, append=True)
        fitted.gain(rows)
    flip_bit(shard_of(fitted, "x") / "weights/c/0")
    assert fitted.study.add(paths[0]).repaired == 0
    assert fitted.study.add(paths).repaired == 1
    assert fitted.study.add(paths, append=True).unchanged == 1
    assert damage_kinds(fitted) == []
    fitted.assert_stored()


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
def test_a_damaged_model_is_refused_and_its_number_is_not_used_again(fitted, corrupt):
    corrupt(first_match(fitted, "fits/*/coefficients/c/0/0"))
    assert damage_kinds(fitted) == ["model"]
    with pytest.raises(RunError, match="distreg fit"):
        fitted.study.predict()
    assert fitted.study.gc().freed_models == [1]
    assert damage_kinds(fitted) == []
    assert fitted.fit().model == 2
    fitted.assert_predicts(fitted.solved())


def test_a_model_that_has_lost_a_removed_bag_is_reported_and_freed(fitted):
    fitted.remove(names(0, 24))
    fitted.add(names(24, 40))
    old = set(fitted.path.glob(CHUNKS["embeddings"]))
    fitted.fit()
    flip_bit(min(old))
    assert damage_kinds(fitted) == ["derived", "model"]
    assert fitted.study.gc().freed_models == [1]
    assert damage_kinds(fitted) == []


def test_a_damaged_pin_keeps_every_model_until_it_is_set_again(fitted):
    fitted.fit(ridge=0.1)
    fitted.study.pin(1)
    truncate(fitted.path / "pin.json")
    assert damage_kinds(fitted) == ["pin"]
    with pytest.raises(RunError, match="verify"):
        fitted.study.predict()
    assert fitted.study.gc(keep=1).kept_models == [1, 2]
    fitted.study.pin(1)
    assert damage_kinds(fitted) == []


def test_the_verify_command_names_the_bags_and_fails(fitted, capsys):
    assert execute(["verify", str(fitted.path)]) == 0
    flip_bit(shard_of(fitted, "b016") / "points/c/0/0")
    assert execute(["verify", str(fitted.path)]) == 1
    assert "'b023'" in capsys.readouterr().out
    assert execute(["verify", str(fitted.path), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["damaged_bags"] == names(16, 24)


def test_a_folder_that_is_not_a_study_is_left_alone(fitted):
    shutil.rmtree(fitted.path / "versions")
    (fitted.path / "zarr.json").unlink()
    before = files_in(fitted.path)
    for command in (fitted.study.gc, fitted.study.verify):
        with pytest.raises(InputError, match="no study"):
            command()
    assert files_in(fitted.path) == before
