"""Work that would not fit on the disk is refused, or done without the disk, before it starts."""

import errno
import os
import shutil

import pytest

from distreg_dask import InputError, Study
from distreg_dask.runtime.budget import INTERPRETER_BYTES, SHARD_TASK_BYTES
from tests.world import World, files_in, names


@pytest.fixture
def nearly_full(monkeypatch):
    """The disk reports that 500 bytes are free."""
    usage = shutil.disk_usage
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(path)._replace(free=500))


def fill_disk(monkeypatch, code):
    def fail(descriptor):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail)


@pytest.fixture
def unfitted(tmp_path):
    world = World(tmp_path)
    world.add(names(0, 24))
    return world


def test_tiles_on_disk_are_refused_before_any_work(unfitted, nearly_full):
    before = files_in(unfitted.path)
    with pytest.raises(InputError, match=r"the disk has .* free.*--gram recompute"):
        unfitted.fit(gram="disk")
    assert files_in(unfitted.path) == before


def test_more_tiles_on_disk_are_refused_too(fitted, nearly_full):
    fitted.add(names(24, 48))
    before = files_in(fitted.path / "tiles")
    with pytest.raises(InputError, match=r"the disk has .* free"):
        fitted.fit(gram="disk")
    assert files_in(fitted.path / "tiles") == before


@pytest.mark.parametrize(
    ("memory", "source"), [(None, "memory"), (INTERPRETER_BYTES + SHARD_TASK_BYTES, "recompute")]
)
def test_by_default_the_tiles_are_not_stored(unfitted, nearly_full, memory, source):
    unfitted.study = Study(unfitted.path, 0, memory=memory)
    assert unfitted.fit().settings["gram"] == source
    assert unfitted.store.children("tiles") == []
    unfitted.assert_predicts(unfitted.solved())


def test_gc_deletes_but_makes_no_copy(fitted, nearly_full):
    fitted.remove(names(0, 8))
    fitted.fit()
    result = fitted.study.gc(keep=1)
    assert (result.freed_models, result.compacted) == ([1], {"shards": 0, "embeddings": 0})
    fitted.assert_stored()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_without_room_for_a_lease_only_readers_go_on(fitted, monkeypatch, code):
    fitted.fit(ridge=0.1)
    before, oracle = files_in(fitted.path), fitted.solved(ridge=0.1)
    fill_disk(monkeypatch, code)
    assert "too full" in fitted.study.gc(keep=1).busy
    with pytest.raises(OSError, match=os.strerror(code)):
        fitted.study.remove("b000")
    assert fitted.study.verify().ok
    assert fitted.study.status().in_service == 2
    fitted.assert_predicts(oracle)
    assert files_in(fitted.path) == before
