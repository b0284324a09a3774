"""A process that was suspended until its lease lapsed commits nothing, and deletes nothing."""

import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from distreg_dask import RunError, Study
from distreg_dask.config import Config
from distreg_storage import lease
from distreg_storage.files import LocalFiles
from tests.services import deliver, long_table, write_config
from tests.world import files_in, names

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")


@contextmanager
def refused_if_suspended_at(method, prefix):
    """Let an hour pass when a lease's holder first opens or writes a file under `prefix`."""
    original, asleep = getattr(LocalFiles, method), []

    def suspending(files, path, *arguments, **options):
        if path.startswith(prefix) and set(files.list("leases")) - {"zarr.json"}:
            asleep[:] = [3600]
        return original(files, path, *arguments, **options)

    clock = SimpleNamespace(time=lambda: time.time() + sum(asleep), sleep=time.sleep)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalFiles, method, suspending)
        patch.setattr(lease, "time", clock)
        with pytest.raises(RunError, match=r"did not renew its lease.*Run the command again"):
            yield


def test_add(fitted):
    with refused_if_suspended_at("write", "shards/"):
        fitted.add(["late"])
    fitted.assert_stored()
    assert fitted.add(["late"]).version == 3


def test_remove(fitted):
    with refused_if_suspended_at("open", "catalogs/"):
        fitted.study.remove("b000")
    fitted.assert_stored()


def test_simulate(tmp_path):
    study = Study(tmp_path / "study", 0)
    with refused_if_suspended_at("write", "shards/"):
        study.simulate("modes", 10, 10)
    assert study.status().version == 0


def test_fit(fitted):
    fitted.add(["late"])
    with refused_if_suspended_at("write", "tiles/"):
        fitted.fit()
    assert fitted.study.status().in_service == 1
    assert fitted.refit() == (0, 0)


def test_fit_putting_its_model_in_service(fitted):
    fitted.add(["late"])
    with refused_if_suspended_at("write", "fits/"):
        fitted.fit()
    assert fitted.study.status().in_service == 1


def test_embed_freezing_its_encoder(tmp_path):
    study = Study(tmp_path / "study", 0)
    study.simulate("modes", 10, 10)
    with refused_if_suspended_at("write", "embeddings/"):
        study.embed("sliced")
    assert any("Froze the encoder" in note for note in study.embed("sliced").notes)


def test_pin(fitted):
    with refused_if_suspended_at("open", "fits/"):
        fitted.study.pin(1)
    assert fitted.study.status().pinned is None


@pytest.mark.parametrize(("prefix", "version"), [("shards/", 0), ("tiles/", 1)])
def test_the_add_and_the_fit_of_a_scheduled_run(tmp_path, prefix, version):
    deliver(tmp_path, "inbox/a.csv", long_table(0, 20))
    study = Study(tmp_path / "study", 0)
    with refused_if_suspended_at("write", prefix):
        study.refresh(Config.load(write_config(tmp_path)))
    assert (study.status().version, study.status().models) == (version, [])


def test_a_scheduled_run_that_only_records_a_renamed_file(tmp_path):
    deliver(tmp_path, "inbox/a.csv", long_table(0, 20))
    study = Study(tmp_path / "study", 0)
    study.refresh(Config.load(write_config(tmp_path)))
    (tmp_path / "inbox/a.csv").rename(tmp_path / "inbox/b.csv")
    version = study.status().version
    with refused_if_suspended_at("open", "catalogs/"):
        study.refresh(Config.load(write_config(tmp_path)))
    assert study.status().version == version


@pytest.mark.parametrize("command", ["accept", "reject", "refresh"])
def test_changing_a_breach(tmp_path, command):
    deliver(tmp_path, "inbox/a.csv", long_table(0, 40))
    study = Study(tmp_path / "study", 0)
    config = Config.load(write_config(tmp_path, checks={"max_prediction_shift": 1e-9}))
    study.refresh(config)
    deliver(tmp_path, "inbox/b.csv", long_table(40, 5))
    assert study.refresh(config).breaches
    before = files_in(tmp_path / "study/service")
    arguments = [config] if command == "refresh" else []
    # A rejection first commits the withdrawal, which has its own check.
    moment = ("write", "versions/") if command == "reject" else ("open", "service/")
    with refused_if_suspended_at(*moment):
        getattr(study, command)(*arguments)
    assert files_in(tmp_path / "study/service") == before


def test_gc_deleting_models(fitted):
    fitted.fit(ridge=0.1)
    before = files_in(fitted.path)
    with refused_if_suspended_at("open", "catalogs/"):
        fitted.study.gc(keep=1)
    assert files_in(fitted.path) == before


def test_gc_deleting_objects(fitted):
    fitted.study.gc()
    fitted.store.put("shards/orphan", {})
    before = files_in(fitted.path)
    with refused_if_suspended_at("open", "catalogs/"):
        fitted.study.gc()
    assert files_in(fitted.path) == before


def test_gc_committing_compacted_shards(fitted):
    fitted.remove(names(0, 8))
    with refused_if_suspended_at("write", "shards/"):
        fitted.study.gc()
    assert fitted.study.status().version == 3
    fitted.assert_stored()
