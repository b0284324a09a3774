import datetime
import os
import subprocess
import sys
from contextlib import contextmanager

import dask
import numpy as np
import psutil
import pytest

from distreg_dask import InputError, RunError, SlicedWasserstein, Study, workspace
from distreg_dask.runtime import memory, provider
from distreg_dask.runtime.monitor import Monitor
from tests.services import FIXED, PATIENCE, OutsideCluster, long_table

SLICED = SlicedWasserstein(n_directions=8, n_quantiles=8)
# Several tiles, and no preconditioner, so that the solve takes many passes.
SETTINGS = {**FIXED, "block_size": 16, "preconditioner_rank": 0, "gram": "memory"}


def fit_and_predict(location, **compute):
    """The predictions of a new study."""
    with Study(location, **compute) as study:
        study.add(long_table(0, 60), target="y")
        study.fit(SLICED, **SETTINGS)
        return study.predict(long_table(100, 10))["y"]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return fit_and_predict(tmp_path_factory.mktemp("in-process") / "study", workers=0)


class FaultInjector(Monitor):
    """Acts once, at the third report of progress from within the solve."""

    def __init__(self, act):
        self.act, self.solving, self.reports = act, False, 0

    def stage(self, name, work):
        self.solving = name == "solve"
        return work()

    @contextmanager
    def progress(self, title, total):
        def report(done):
            self.reports += self.solving
            if self.solving and self.reports == 3:
                self.act()

        yield report


@pytest.mark.parametrize("own", [True, False])
def test_only_a_large_batch_to_predict_starts_a_cluster(tmp_path, monkeypatch, own):
    def workers():
        return set(psutil.Process().children()) - before

    fit_and_predict(tmp_path / "study", workers=0)
    long_table(100, 10).to_parquet(path := tmp_path / "new.parquet")
    limit = (workspace, "_LARGE_BAGS") if own else (provider, "_LARGE_INPUT_BYTES")
    files, size = ([], 60) if own else ([path], path.stat().st_size)
    monkeypatch.setattr(memory, "cores", lambda: 2)
    before = set(psutil.Process().children())
    with Study(tmp_path / "study") as study:
        monkeypatch.setattr(*limit, size)
        expected = study.predict(*files)["y"]
        assert not workers()
        monkeypatch.setattr(*limit, size - 1)
        np.testing.assert_allclose(study.predict(*files)["y"], expected)
        assert len(workers()) >= 2


def test_an_outside_worker_killed_in_the_solve_needs_no_rerun(tmp_path, expected):
    with OutsideCluster(tmp_path) as cluster:
        victim, _ = cluster.add_worker(), cluster.add_worker()
        injector = FaultInjector(victim.kill)
        predicted = fit_and_predict(
            tmp_path / "study", scheduler=cluster.address, progress=injector
        )
    assert injector.reports > 3
    np.testing.assert_allclose(predicted, expected, atol=1e-4)


def test_a_local_cluster_survives_the_death_of_all_its_workers(tmp_path, expected, capfd):
    others, killed = set(psutil.Process().children()), []

    def kill_workers():
        for child in set(psutil.Process().children()) - others:
            if "spawn_main" in " ".join(child.cmdline()):
                killed.append(child)
                child.kill()

    environment = dict(os.environ)
    predicted = fit_and_predict(tmp_path / "study", workers=2, progress=FaultInjector(kill_workers))
    assert len(killed) == 2
    np.testing.assert_allclose(predicted, expected, atol=1e-4)
    assert "Traceback" not in capfd.readouterr().err
    assert dict(os.environ) == environment


def test_a_lost_scheduler_is_a_short_error_and_the_work_is_kept(tmp_path):
    with (
        OutsideCluster(tmp_path) as cluster,
        dask.config.set({"distributed.comm.timeouts.connect": "5s"}),
    ):
        cluster.add_worker()
        injector = FaultInjector(cluster.scheduler.kill)
        with pytest.raises(RunError, match="scheduler went away"):
            fit_and_predict(tmp_path / "study", scheduler=cluster.address, progress=injector)
    result = Study(tmp_path / "study", workers=0).fit(SLICED, **SETTINGS)
    assert (result.computed["bags_embedded"], result.computed["tiles"]) == (0, 0)


def test_a_worker_of_another_version_is_refused_whenever_it_joins(tmp_path):
    metadata = tmp_path / "older/distreg_dask-0.0.1.dist-info/METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Metadata-Version: 2.1\nName: distreg-dask\nVersion: 0.0.1\n")
    refusal = r"worker at tcp://127\.0\.0\.1:\d+ has distreg version 0\.0\.1"
    with OutsideCluster(tmp_path) as cluster:
        cluster.add_worker()
        with Study(tmp_path / "study", scheduler=cluster.address) as study:
            study.add(long_table(0, 20), target="y")
            study.fit(SLICED, **FIXED)
            cluster.add_worker(PYTHONPATH=str(tmp_path / "older"))
            with pytest.raises(InputError, match=refusal):
                study.predict()
        with pytest.raises(InputError, match=refusal):
            study.predict()


def self_signed(path):
    """One PEM file that is key, certificate and authority."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=distreg-test"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    path.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
        + builder.sign(key, hashes.SHA256()).public_bytes(pem)
    )
    return str(path)


def test_tls_comes_from_dasks_own_settings(tmp_path, expected):
    pem = self_signed(tmp_path / "cluster.pem")
    keys = ["ca_file", "scheduler.cert", "worker.cert", "client.cert"]
    variables = {
        f"DASK_DISTRIBUTED__COMM__TLS__{key.upper().replace('.', '__')}": pem for key in keys
    }
    with OutsideCluster(tmp_path, "tls", **variables) as cluster:
        cluster.add_worker()
        with pytest.raises(RunError, match=r"distributed\.comm\.tls"):
            fit_and_predict(tmp_path / "study", scheduler=cluster.address)
        with dask.config.set({f"distributed.comm.tls.{key}": pem for key in keys}):
            predicted = fit_and_predict(tmp_path / "study", scheduler=cluster.address)
    np.testing.assert_allclose(predicted, expected, atol=1e-4)


def test_a_scheduler_that_has_stopped_is_named(tmp_path):
    with OutsideCluster(tmp_path) as cluster:
        address = cluster.address
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "1s"}),
        pytest.raises(RunError, match=f"No Dask scheduler answers at {address}"),
    ):
        fit_and_predict(tmp_path / "study", scheduler=address)


def test_a_script_with_no_main_guard_is_told_so_briefly(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from distreg_dask import Study\n"
        "with Study('study', workers=2) as study:\n"
        "    study.simulate('modes', 10, 10)\n"
    )
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 1
    assert "if __name__ == '__main__':" in done.stderr.splitlines()[-1]
    assert done.stderr.count("Traceback") == 1, done.stderr
