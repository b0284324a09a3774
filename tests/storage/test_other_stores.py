"""Imitations of stores and disks that lack something, or that answer in another way than Moto."""

import errno
import os

import numpy as np
import pytest
from s3fs import S3FileSystem

from distreg_dask import DistregWarning, InputError, Study
from distreg_storage import Ledger, ZarrStore
from tests.commands import attempt
from tests.services import long_table, s3_error
from tests.world import World, files_in, names

CONDITION = "HTTP_IF_NONE_MATCH"


def ignore_condition(request):
    request.pop(CONDITION, None)


def refuse_condition(request):
    return s3_error(501, "NotImplemented") if CONDITION in request else None


def add(url, first):
    return Study(url, 0).add(long_table(first, 2), target="y")


@pytest.mark.parametrize(
    "refusal", [s3_error(412, "PreconditionFailed"), s3_error(409, "ConditionalRequestConflict")]
)
def test_the_loser_of_a_race_takes_the_next_number(s3, bucket, monkeypatch, refusal):
    ledger, refusals = Ledger(ZarrStore.at(bucket), "log"), [refusal]
    ledger.append({"writer": "winner"})
    monkeypatch.setattr(Ledger, "_highest_used", lambda self: 0)  # The loser looked too early.
    s3.imitate = lambda request: CONDITION in request and refusals and refusals.pop()
    assert (ledger.append({"writer": "loser"}), refusals) == (2, [])
    assert [ledger.read(number)["writer"] for number in (1, 2)] == ["winner", "loser"]


def test_a_conflict_with_a_write_that_then_fails_leaves_no_gap(s3, bucket):
    refusals = [s3_error(409, "ConditionalRequestConflict")] * 2
    s3.imitate = lambda request: CONDITION in request and refusals and refusals.pop()
    assert (Ledger(ZarrStore.at(bucket), "log").append({}), refusals) == (1, [])


@pytest.mark.parametrize("imitate", [ignore_condition, refuse_condition])
def test_a_store_without_conditional_writes_is_refused(s3, bucket, imitate):
    s3.imitate = imitate
    with pytest.raises(InputError, match=r"conditional writes \(If-None-Match\)"):
        add(f"{bucket}/study", 0)
    assert s3.contents(bucket) == []


def test_a_store_is_probed_once_and_a_copy_elsewhere_again(s3, bucket):
    add(f"{bucket}/study", 0)
    conditional = []
    s3.imitate = lambda request: CONDITION in request and conditional.append(request["PATH_INFO"])
    add(f"{bucket}/study", 2)
    assert conditional
    assert all("/versions/" in path for path in conditional)

    S3FileSystem().copy(f"{bucket}/study", f"{bucket}/copy", recursive=True)
    s3.imitate, before = ignore_condition, s3.contents(bucket)
    with pytest.raises(InputError, match="ignores conditional writes"):
        add(f"{bucket}/copy", 4)
    assert Study(f"{bucket}/copy").status().n_bags == 4
    assert s3.contents(bucket) == before


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOTSUP])
def test_a_disk_without_hard_links_is_refused_but_can_be_read(tmp_path, monkeypatch, code):
    def link(source, target):
        raise OSError(code, os.strerror(code))

    add(tmp_path / "old", 0)
    before = files_in(tmp_path)
    monkeypatch.setattr(os, "link", link)
    for name in ("old", "new"):
        with pytest.raises(InputError, match="the disk cannot make hard links"):
            add(tmp_path / name, 2)
    assert Study(tmp_path / "old").status().n_bags == 2
    assert files_in(tmp_path) == before


def test_a_link_whose_reply_was_lost_is_a_commit(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), link(*paths)))
    store = ZarrStore.at(tmp_path)
    assert [store.write("a.json", {}, exclusive=True) for _ in range(2)] == [True, False]


def refuse_deletion(request):
    """Answer as S3 does: a bulk deletion succeeds as a whole, and lists its errors."""
    if request["REQUEST_METHOD"] == "POST" and "delete" in request["QUERY_STRING"]:
        return 200, f"<DeleteResult>{s3_error(403, 'AccessDenied')[1]}</DeleteResult>"
    return s3_error(403, "AccessDenied") if request["REQUEST_METHOD"] == "DELETE" else None


def test_gc_says_what_s3_would_not_delete(s3, bucket):
    url = f"{bucket}/study"
    add(url, 0)
    ZarrStore.at(url).put("shards/orphan", {"points": np.zeros(1000)})
    s3.imitate = refuse_deletion
    assert Study(url).status().n_bags == 2  # Its lease cannot be deleted, and must not hinder gc.
    status, out, err = attempt(f"gc {url}")
    assert status == 1
    assert "Freed 0.0 kB" in out
    assert "1 object could not be deleted, such as shards/orphan (AccessDenied)" in err
    s3.imitate = None
    result = Study(url).gc()
    assert result.freed_bytes > 8000
    assert (result.refused, ZarrStore.at(url).children("leases")) == ({}, [])


def test_a_model_whose_entry_cannot_be_deleted_stays_whole(tmp_path, monkeypatch):
    world, unlink = World(tmp_path), os.unlink

    def guarded(path, **options):
        if "models/0" in str(path):
            raise PermissionError(errno.EACCES, "Permission denied")
        unlink(path, **options)

    world.add(names(0, 12))
    world.fit()
    oracle = world.solved()
    world.fit(ridge=0.1)
    monkeypatch.setattr(os, "unlink", guarded)
    with pytest.warns(DistregWarning, match=r"models/00000001.json \(Permission denied\)"):
        result = world.study.gc(keep=1)
    assert (result.kept_models, result.freed_models, result.freed_bytes) == ([1, 2], [], 0)
    world.assert_predicts(oracle, 1)


def test_a_folder_that_cannot_be_emptied_is_not_taken_for_deleted(tmp_path, monkeypatch):
    def refuse(path, **options):
        raise PermissionError(errno.EACCES, "Permission denied")

    store = ZarrStore.at(tmp_path)
    store.write("a/b.json", {})
    monkeypatch.setattr(os, "unlink", refuse)
    with pytest.raises(PermissionError):
        store.files.delete("a")


def test_a_fit_runs_though_a_folder_that_was_missing_goes_on_looking_so(tmp_path, monkeypatch):
    world, listdir, missing = World(tmp_path), os.listdir, set()

    def stale_listdir(path):
        if "/embeddings/" in str(path) and (path in missing or not os.path.exists(path)):
            missing.add(path)
            raise FileNotFoundError(path)
        return listdir(path)

    world.add(names(0, 12))
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", stale_listdir)
        world.fit()
    assert missing
    world.assert_predicts(world.solved())


def test_a_folder_that_nfs_remembers_as_missing_is_looked_up_again(tmp_path, monkeypatch):
    """A client sees what another machine has put in a folder once it opens that folder again."""
    study, elsewhere, scandir = tmp_path / "study", tmp_path / "elsewhere", os.scandir

    def revalidating_scandir(folder):
        if folder == study / "tiles" and elsewhere.exists():
            elsewhere.rename(folder / "new")
        return scandir(folder)

    (study / "tiles").mkdir(parents=True)
    monkeypatch.setattr(os, "scandir", revalidating_scandir)
    ZarrStore.at(elsewhere).write("a.json", {"n": 1})
    assert ZarrStore.at(study).read("tiles/new/a.json") == {"n": 1}
    (study / "tiles/new").rename(elsewhere)
    assert ZarrStore.at(study).children("tiles/new") == ["tiles/new/a.json"]
