"""Commands that commit nothing work on a study that cannot be written, or that gc is holding."""

import errno
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

from distreg_dask import Study
from distreg_dask.runtime.monitor import Monitor
from distreg_storage import ZarrStore, lease
from distreg_storage.files import LocalFiles
from distreg_storage.overlay import OverlayFiles
from tests.commands import distreg
from tests.services import ROOT
from tests.upkeep.corruption import flip_bit
from tests.world import files_in


def protect(world, monkeypatch, code=errno.EROFS):
    """Refuse every change to a study. File modes would not stop root."""
    for method in ("write", "delete"):
        original = getattr(LocalFiles, method)

        def guarded(files, *arguments, original=original, **options):
            if files.root == str(world.path):
                raise OSError(code, os.strerror(code))
            return original(files, *arguments, **options)

        monkeypatch.setattr(LocalFiles, method, guarded)


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES])
def test_every_kind_of_prediction(fitted, monkeypatch, code):
    oracle = fitted.solved()
    fitted.add(["late", "later"], labelled=False)
    new = fitted.draw(["new"])
    protect(fitted, monkeypatch, code)
    fitted.assert_predicts(oracle)
    unlabelled = fitted.study.predict(unlabelled=True, interval=0.8)
    np.testing.assert_allclose(unlabelled["y"], oracle(fitted.rows)[["late", "later"]], atol=1e-6)
    np.testing.assert_allclose(fitted.study.predict(fitted.frame(new))["y"], oracle(new), atol=1e-6)
    assert len(fitted.study.embeddings().compute()) == 26


def test_damaged_embeddings_are_computed_again(fitted, monkeypatch):
    flip_bit(min(fitted.path.glob("embeddings/*/*/values/c/0/0")))
    protect(fitted, monkeypatch)
    with pytest.warns(UserWarning, match="computed again"):
        fitted.assert_predicts(fitted.solved())


def test_a_dry_run_of_gc(fitted, monkeypatch):
    fitted.fit(ridge=0.1)
    expected = fitted.study.gc(keep=1, dry_run=True)
    assert expected.freed_models == [1]
    with lease.shared(fitted.store), monkeypatch.context() as patch:
        protect(fitted, patch)
        assert "is using the study" in fitted.study.gc(dry_run=True).busy
    protect(fitted, monkeypatch)
    assert fitted.study.gc(keep=1, dry_run=True) == expected


def test_an_analysis_keeps_away_from_workers_that_may_be_elsewhere(fitted, monkeypatch):
    settings = {"kernel": "gaussian", "length_scale": 2.0, "ridge": 0.1, "folds": 2}
    with monkeypatch.context() as patch:
        protect(fitted, patch)
        # Any use of this client would raise.
        result = Study(fitted.path, client=object()).evaluate("sliced", **settings)
    assert result.scores == fitted.study.evaluate("sliced", **settings).scores


def test_an_overlay_commits_nothing(fitted):
    store = ZarrStore(OverlayFiles(fitted.store.files))
    with pytest.raises(OSError, match="cannot be written"):
        store.write("versions/00000009.json", {}, exclusive=True)


def test_a_report(fitted, monkeypatch, tmp_path):
    """Dask workers make it with the study, the install and the home folder mounted read-only.

    Where a command may not have mounts of its own, the study's refusals are simulated.
    """
    for name in ("home", "scratch"):
        (tmp_path / name).mkdir()
    script = (
        'for folder in "$1" "$2" "$HOME"; do mount --bind -o ro "$folder" "$folder" || exit; done; '
        'shift 2; exec "$@"'
    )
    environment = {
        **{k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "MPLCONFIGDIR"))},
        "HOME": str(tmp_path / "home"),
        "TMPDIR": str(tmp_path / "scratch"),
    }

    def run(*command):
        prefix = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh"]
        arguments = [*prefix, fitted.path, ROOT, *command]
        return subprocess.run(arguments, env=environment, capture_output=True, text=True)

    fitted.add(["late"])
    before, line = files_in(fitted.path), f"report {fitted.path} -o {tmp_path}/report.html"
    if shutil.which("unshare") and run("test", "!", "-w", fitted.path).returncode == 0:
        done = run(sys.executable, "-m", "distreg_dask", *line.split(), "--workers", "1")
        assert done.returncode == 0, done.stderr
    else:
        protect(fitted, monkeypatch)
        distreg(line)
    assert "<img" in (tmp_path / "report.html").read_text()
    assert files_in(fitted.path) == before
    assert list(tmp_path.glob("scratch/distreg-overlay-*")) == []


@pytest.mark.parametrize("writable", [True, False])
def test_a_command_says_whose_lease_it_waits_for(fitted, monkeypatch, writable):
    holder = {"exclusive": True, "machine": "node7 pid:[1]", "process": 42}
    fitted.store.write("leases/other.json", holder | {"renewed": time.time() - 150})
    said = []

    class Listener(Monitor):
        def warn(self, text):
            said.append(text)
            (fitted.path / "leases/other.json").unlink()

    if not writable:
        protect(fitted, monkeypatch)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 180.0)
    assert Study(fitted.path, progress=Listener()).status().n_bags == 24
    assert said == [
        "Waiting for `distreg gc` to finish: process 42 on node7 is using the study. If it has "
        "died, its lease lapses within 1 min."
    ]
