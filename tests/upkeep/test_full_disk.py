"""Work that would not fit on the disk is refused, or done without the disk, before it starts."""

import errno
import os
import shutil
import subprocess
import warnings
from contextlib import ExitStack

import pytest

from distreg_dask import DistregWarning, InputError, Study
from distreg_dask.runtime.budget import INTERPRETER_BYTES, SHARD_TASK_BYTES
from distreg_storage import lease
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
def test_without_room_for_a_lease_readers_and_gc_go_on(fitted, monkeypatch, code):
    fitted.fit(ridge=0.1)
    before, oracle = files_in(fitted.path), fitted.solved(ridge=0.1)
    fill_disk(monkeypatch, code)
    with pytest.raises(OSError, match=os.strerror(code)):
        fitted.study.remove("b000")
    assert fitted.study.verify().ok
    assert fitted.study.status().in_service == 2
    fitted.assert_predicts(oracle)
    assert files_in(fitted.path) == before

    with pytest.warns(DistregWarning, match="too full for repairs and merging"):
        result = fitted.study.gc(keep=1)
    assert (result.busy, result.freed_models) == (None, [1])
    assert files_in(fitted.path).keys() < before.keys()
    assert fitted.study.verify().ok
    fitted.assert_predicts(oracle)


def test_the_lease_of_gc_on_a_full_disk_keeps_others_away(fitted, monkeypatch):
    with monkeypatch.context() as patch, ExitStack() as gc:
        fill_disk(patch, errno.ENOSPC)
        gc.enter_context(lease.exclusive(fitted.store))
        assert f"process {os.getpid()} " in fitted.study.gc().busy
        patch.undo()
        writer = lease.Lease(fitted.store, exclusive=False)
        assert [other["process"] for other in writer.conflicts()] == [os.getpid()]
        writer.release()
    assert fitted.store.children("leases") == []


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user may not mount a small disk")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_gc_frees_space_on_a_disk_that_is_really_full(fitted, small_disk):
    fitted.fit(ridge=0.1)
    oracle = fitted.solved(ridge=0.1)
    shutil.copytree(fitted.path, small_disk / "study")
    with pytest.raises(OSError, match="No space left"):
        (small_disk / "filler").write_bytes(bytes(2 << 20))
    assert shutil.disk_usage(small_disk).free == 0
    fitted.study = Study(small_disk / "study", 0)
    with warnings.catch_warnings(action="ignore", category=DistregWarning):
        assert fitted.study.gc(keep=1).freed_models == [1]
    assert shutil.disk_usage(small_disk).free > 0
    assert fitted.study.verify().ok
    fitted.assert_predicts(oracle)
