"""What a command has acknowledged survives a simulated power cut, as does all that it names."""

import copy
import os
import shutil
import stat
from pathlib import Path

import pytest

from tests.upkeep.corruption import flip_bit
from tests.world import World, names

pytestmark = pytest.mark.filterwarnings("ignore:.*computed again")


class Disk:
    """Watches ``fsync``, and copies a study as a power cut would leave it at worst.

    A file keeps its content only if it was synced since it was last written. A name is kept only if
    its folder was synced since the name appeared.
    """

    def __init__(self, folder, monkeypatch):
        self.world, self._folder = World(folder / "live"), folder
        self._contents, self._names, self.at_commits = set(), set(), []
        (folder / "live").mkdir()
        fsync, link = os.fsync, os.link

        def recording_fsync(descriptor):
            fsync(descriptor)
            status = os.fstat(descriptor)
            if stat.S_ISDIR(status.st_mode):
                entries = os.scandir(descriptor)
                self._names |= {(status.st_ino, entry.name, entry.inode()) for entry in entries}
            else:
                self._contents.add(_content(status))

        def cutting_link(source, target):
            """Only a ledger's entry, the root and a probe are made by a link."""
            link(source, target)
            if Path(target).parent.name in ("versions", "models", "service"):
                self.at_commits.append(self.cut(lucky=Path(target)))

        monkeypatch.setattr(os, "fsync", recording_fsync)
        monkeypatch.setattr(os, "link", cutting_link)

    def sync_all(self):
        """Let the system write everything out, as it does within a minute."""
        for path in self.world.path.parent.rglob("*"):
            self._names.add(_name(path))
            self._contents.add(_content(path.stat()))

    def cut(self, lucky=None):
        """Return the world after a cut. The name `lucky` reached the disk without being synced."""
        after = World(self._folder / f"cut-{len(os.listdir(self._folder))}")
        after.path.parent.mkdir()
        self._copy(self.world.path, after.path, lucky)
        return after

    def _copy(self, source, target, lucky):
        if source != lucky and _name(source) not in self._names:
            return
        if source.is_dir():
            target.mkdir()
            for child in source.iterdir():
                if child.parent.name != "leases" or child.name == "zarr.json":
                    self._copy(child, target / child.name, lucky)
        elif _content(source.stat()) in self._contents:
            shutil.copy(source, target)
        else:
            target.touch()

    def survivors(self):
        """Yield the world after a cut at each commit since the last call, and after a cut now."""
        cuts, self.at_commits = [*self.at_commits, self.cut()], []
        for after in cuts:
            after.rows, after.labels = copy.copy(self.world.rows), copy.copy(self.world.labels)
            damaged = {damage.key.partition("/")[0] for damage in after.study.verify().damaged}
            assert damaged <= {"encoders", "embeddings", "layouts", "tiles", "solutions"}
            yield after


def _name(path):
    return path.parent.stat().st_ino, path.name, path.stat().st_ino


def _content(status):
    return status.st_ino, status.st_size, status.st_mtime_ns


@pytest.fixture
def disk(tmp_path, monkeypatch):
    disk = Disk(tmp_path, monkeypatch)
    disk.world.add(names(0, 16))
    return disk


def test_added_bags_survive(disk):
    at_commit, at_end = disk.survivors()
    at_commit.assert_stored()
    at_end.assert_stored()


def test_a_model_survives_with_its_frozen_choices(disk):
    disk.at_commits.clear()
    disk.world.fit()
    oracle = disk.world.solved()
    at_opening_of_service, at_commit, at_entry_into_service, at_end = disk.survivors()
    assert at_opening_of_service.study.status().models == []
    at_commit.assert_predicts(oracle, 1)
    at_entry_into_service.assert_predicts(oracle)
    at_end.assert_predicts(oracle)
    # Choices that were made again, from more bags, would scale the points differently.
    disk.world.add(names(16, 20))
    disk.world.fit()
    at_end.study.add(disk.world.frame(disk.world.rows, disk.world.labels))
    at_end.rows = disk.world.rows
    at_end.fit()
    at_end.assert_predicts(disk.world.solved())


def test_a_pin_survives(disk):
    disk.world.fit()
    disk.world.study.pin(1)
    assert disk.cut().study.status().pinned == 1


def test_what_gc_compacts_survives_the_deletion_of_the_originals(disk):
    world = disk.world
    world.fit()
    world.add(names(16, 20))
    world.fit()
    oracle = world.solved()
    world.remove(names(0, 8))  # The model now needs embeddings that cannot be computed again.
    disk.sync_all()
    disk.at_commits.clear()
    assert all(world.study.gc(keep=1).compacted.values())
    for after in disk.survivors():
        after.assert_stored()
        after.assert_predicts(oracle)


def test_what_gc_repairs_survives(disk):
    flip_bit(min(disk.world.path.glob("catalogs/*/zarr.json")))
    disk.sync_all()
    assert disk.world.study.gc().mended
    assert disk.cut().study.verify().ok
