import json

import numpy as np
import pytest

from distreg_dask import Study
from distreg_dask.artifacts import catalogs
from distreg_dask.cli import execute
from distreg_dask.errors import InputError
from distreg_dask.upkeep.compaction import Remnant, merges
from distreg_storage import lease
from tests.world import World, files_in, names


def count(world, pattern):
    return sum(path.name != "zarr.json" for path in world.path.glob(pattern))


def test_kept_and_pinned_models_outlive_their_bags(fitted):
    oracles = {1: fitted.solved()}
    fitted.study.pin(1)
    for night in range(3):
        fitted.remove(names(6 * night, 6 * night + 6))
        fitted.add([f"new{night}"])
        number = fitted.fit(standardize=night != 1).model
        fitted.study.pin(None)
        oracles[number] = fitted.solved()
        fitted.study.pin(1)
    result = fitted.study.gc(keep=2)
    assert (result.kept_models, result.freed_models) == ([1, 3, 4], [2])
    for number in result.kept_models:
        fitted.assert_predicts(oracles[number], number)
    fitted.assert_predicts(oracles[1])
    with pytest.raises(InputError, match="no model 2"):
        fitted.predictions(2)
    fitted.study.pin(None)
    fitted.assert_predicts(oracles[4])


def test_compaction_recomputes_nothing_and_a_second_collection_does_nothing(fitted):
    fitted.remove(names(0, 5))
    fitted.append(names(8, 12))
    fitted.fit()
    before = fitted.study.status().disk["total"]
    result = fitted.study.gc(keep=1)
    assert result.compacted == {"shards": 3, "embeddings": 3}
    assert (count(fitted, "shards/*"), count(fitted, "embeddings/*/*")) == (1, 1)
    assert result.freed_bytes == pytest.approx(before - fitted.study.status().disk["total"], 0.1)
    fitted.assert_stored()
    files = files_in(fitted.path)
    assert fitted.study.gc(keep=1).freed_bytes == 0
    assert files_in(fitted.path) == files
    assert not any(fitted.fit().computed.values())
    fitted.assert_predicts(fitted.solved())


def test_removed_bags_keep_their_blocks_in_use(fitted):
    fitted.remove(["b000", "b008", "b016"])
    fitted.fit()
    fitted.study.gc(keep=1)
    fitted.add(["late"])
    assert fitted.fit().computed == {"bags_embedded": 1, "tiles": 4, "tiles_copied": 0}


def test_what_only_a_freed_model_used_is_freed(fitted):
    fitted.study.fit("exact", kernel="gaussian", length_scale=1.0, ridge=0.01)
    before = fitted.predictions()
    fitted.study.gc(keep=1)
    for folder in ("spaces", "tunings", "embeddings", "layouts", "tiles"):
        assert (count(fitted, f"{folder}/*"), count(fitted, f"{folder}/*/*")) == (1, 1), folder
    assert [count(fitted, f"{f}/*") for f in ("fits", "encoders", "solutions")] == [1, 0, 0]
    np.testing.assert_array_equal(fitted.predictions(), before)


def test_a_model_of_landmarks_recomputes_nothing_after_gc(fitted):
    settings = {"solver": "landmarks", "landmarks": 8}
    fitted.fit(**settings)
    before = fitted.predictions()
    fitted.study.gc(keep=1)
    assert not any(fitted.fit(**settings).computed.values())
    np.testing.assert_allclose(fitted.predictions(), before)


def test_a_study_at_a_url_with_automatic_choices_recomputes_nothing_after_gc(fitted, tmp_path):
    study = Study(f"memory://{tmp_path}", workers=0)
    study.add(fitted.frame(fitted.rows, fitted.labels), weight="w", target="y")
    study.fit(effort=0.1)
    study.remove(names(0, 6))
    study.fit(effort=0.1)
    before = study.predict()
    result = study.gc(keep=1)
    assert (result.freed_models, result.compacted["shards"]) == ([1], 1)
    assert result.freed["embeddings"] > 0
    assert study.verify().ok
    assert not any(study.fit(effort=0.1).computed.values())
    np.testing.assert_array_equal(study.predict()["y"], before["y"])


def test_an_interrupted_first_fit_keeps_its_work(fitted):
    fitted.store.delete("models")
    fitted.study.gc()
    assert fitted.refit() == (0, 0)


def test_orphans_partial_files_and_stale_analyses_are_freed(fitted):
    fitted.add(["late"])
    strays = ["shards/abc/points/c/0/0", "versions/.abc.partial", "tiles/abc/def/zarr.json"]
    for name in [*strays, "README.txt"]:
        fitted.store.files.write(name, [b"{"], durable=False)
    for version in (1, 2):
        fitted.store.write(f"analyses/{version}.json", {"version": version})
    fitted.study.gc()
    assert not any((fitted.path / name).exists() for name in strays)
    assert (fitted.path / "README.txt").exists()
    assert fitted.store.children("analyses") == ["analyses/2.json"]


def test_a_dry_run_changes_nothing_and_predicts_the_collection(fitted):
    fitted.remove(names(0, 10))
    fitted.fit()
    before, predicted = files_in(fitted.path), fitted.study.gc(keep=1, dry_run=True)
    assert files_in(fitted.path) == before
    done = fitted.study.gc(keep=1)
    assert (predicted.freed_models, predicted.compacted) == (done.freed_models, done.compacted)
    for folder in ("fits", "encoders", "layouts", "tiles", "solutions"):
        assert predicted.freed[folder] == done.freed[folder]
    assert 0 < predicted.freed["shards"] <= done.freed["shards"]


def test_a_study_in_use_is_left_alone(fitted, capsys):
    before = files_in(fitted.path)
    with lease.shared(fitted.store):
        assert "is using the study" in fitted.study.gc().busy
        assert execute(["gc", str(fitted.path)]) == 0
    assert "Nothing was freed" in capsys.readouterr().out
    assert files_in(fitted.path) == before


def test_a_slow_writer_cannot_commit_into_a_gap(fitted):
    stale = catalogs.load(fitted.store)
    for name in ("x", "z"):
        fitted.add([name])
    fitted.study.gc()
    assert catalogs.Ledger(fitted.store, "versions").read(stale.version + 1) is None
    assert catalogs.commit(fitted.store, stale, {}) is None


def test_a_study_with_no_bags_left_is_collected_and_goes_on(tmp_path):
    world = World(tmp_path)
    world.add(names(0, 3))
    world.remove(names(0, 3))
    world.study.gc()
    assert count(world, "shards/*") == 0
    assert world.add(names(0, 3)).version == 3
    world.assert_stored()


def test_disk_use_follows_the_live_data(fitted):
    def footprint():
        state = fitted.study.status()
        derived = state.disk["tiles"] + state.disk["embeddings"]
        return np.array([state.disk["shards"] / state.n_points, derived / state.n_bags])

    fitted.study.gc(keep=1)
    first = footprint()
    for night in range(8):
        fitted.append(names(0, 24)[night % 5 :: 5])
        fitted.fit()
        fitted.study.gc(keep=1)
        assert np.all(footprint() <= [1.3, 3] * first)
    assert len(fitted.study.status().versions) <= 2


def test_nightly_merges_leave_few_objects_and_copy_each_byte_a_few_times():
    limit, sizes, copied = 48 << 20, [], 0
    for _ in range(1000):
        remnants = [Remnant("", np.empty(0), size, 1.0) for size in [*sizes, 100_000]]
        groups = merges(remnants, limit)
        merged = [sum(remnant.size for remnant in group) for group in groups]
        sizes = [r.size for r in remnants if not any(r in group for group in groups)] + merged
        copied += sum(merged)
        assert len(sizes) <= 14
        assert max(sizes) <= limit
    assert sum(sizes) == 1000 * 100_000
    assert copied < 10 * sum(sizes)


def test_the_commands(fitted, capsys):
    def run(command, *arguments):
        assert execute([command, str(fitted.path), *arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    for ridge in (0.1, 1.0):
        fitted.fit(ridge=ridge)
    assert run("pin", "1") == {"pinned": 1}
    assert run("gc", "--keep", "1")["kept_models"] == [1, 3]
    assert run("status")["in_service"] == 1
    for flag in ("--clear", "--unpin"):
        run("pin", "1")
        assert run("pin", flag) == {"pinned": None}
        assert run("status")["in_service"] == 3
    assert execute(["status", str(fitted.path)]) == 0
    assert "(in service)" in capsys.readouterr().out
    for wrong in (["pin"], ["pin", "2"], ["pin", "0"], ["pin", "1", "--clear"], ["gc", "--keep=0"]):
        assert execute([wrong[0], str(fitted.path), *wrong[1:]]) == 2
    assert run("status")["pinned"] is None
