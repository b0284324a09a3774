import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import httpx
import numpy as np
import pandas as pd
import psutil
import pytest

from distreg_dask import Study
from distreg_dask.config import Config
from distreg_flows.environment import NO_TELEMETRY
from distreg_flows.naming import study_slug
from tests.services import (
    ACCESS_KEY,
    PATIENCE,
    ROOT,
    SECRET_KEY,
    background,
    deliver,
    eventually,
    long_table,
    write_config,
)

pytestmark = pytest.mark.xdist_group("prefect")


def figures(stack, run):
    (table,) = [a for a in stack.of_run("artifacts", run) if a["key"] == "distreg-figures"]
    return json.loads(table["data"])[0]


def intervals(deployment):
    return [entry["schedule"]["interval"] for entry in deployment["schedules"] if entry["active"]]


def small_study(folder, **sections):
    deliver(folder, "inbox/a.csv", long_table(0, 12))
    return write_config(folder, **sections)


@contextmanager
def stalling_at_tiles(s3):
    """Hold up any write of a tile until the block ends. Yield an event that the first one sets."""
    reached, released = threading.Event(), threading.Event()

    def stall(method, path):
        if method == "PUT" and "/tiles/" in path:
            reached.set()
            released.wait(PATIENCE)

    s3.interfere = stall
    try:
        yield reached
    finally:
        released.set()


def test_a_study_runs_as_soon_as_it_is_deployed(stack):
    assert stack.first_run(stack.folder / "study")["type"] == "COMPLETED"


def test_the_schedule_fires_and_each_run_embeds_only_the_new_bags(stack):
    def arrive(folder, day, bags):
        script = stack.folder / "deliver.py"
        subprocess.run(
            [sys.executable, script, stack.folder / folder, str(day), str(bags)], check=True
        )

    def run_that_added(count):
        runs = stack.runs(state={"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}})
        scheduled = [run for run in runs if run["auto_scheduled"]]
        assert all(run["state_type"] == "COMPLETED" for run in scheduled), scheduled
        return next((run for run in scheduled if figures(stack, run)["added"] == count), None)

    arrive("to-score", 99, 5)
    arrive("inbox", 1, 60)
    stack.switch("resume")
    try:
        first = eventually(lambda: run_that_added(60))
        arrive("inbox", 2, 9)
        second = eventually(lambda: run_that_added(9))
    finally:
        stack.switch("pause")

    assert [figures(stack, run)["bags_embedded"] for run in (first, second)] == [60, 9]
    assert pd.read_csv(stack.folder / "predictions.csv")["model"].tolist() == [2] * 5
    assert "Receive client connection" in (stack.folder / ".distreg/dask-scheduler.log").read_text()

    def stages():
        return {task["name"].partition("-")[0] for task in stack.of_run("task_runs", second)}

    assert eventually(
        lambda: stages() >= {"add", "embed", "check", "gram", "solve", "predict", "gc"}
    )
    images = [a["data"] for a in stack.of_run("artifacts", second) if a["type"] == "image"]
    assert images
    assert all(image.startswith("data:image/png;base64,iVBOR") for image in images)


def test_each_deployment_runs_one_at_a_time_and_all_listen_on_loopback(stack):
    for name in ("refresh", "score"):
        for deployment in (stack.deployment(name), stack.deployment(name, name)):
            assert deployment["global_concurrency_limit"]["limit"] == 1
    assert intervals(stack.deployment("refresh")) == [15]
    listening = set()
    for process in stack.process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            listening |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"}


def test_batch_scoring_gives_the_studys_predictions(stack, tmp_path):
    deliver(tmp_path, "inbox/a.csv", long_table(0, 30))
    new = deliver(tmp_path, "new.csv", long_table(100, 4))
    config = write_config(tmp_path)
    study = Study(tmp_path / "study", workers=0)
    study.refresh(Config.load(config))

    run = stack.launch("score", config=str(config), files=["new.csv"], output="out.parquet")
    assert stack.outcome(run)["type"] == "COMPLETED"
    np.testing.assert_allclose(
        pd.read_parquet(tmp_path / "out.parquet")["y"], study.predict(new)["y"]
    )


def test_a_cancelled_run_keeps_its_work_and_the_next_outlasts_an_s3_outage(stack, s3, tmp_path):
    deliver(tmp_path, "inbox/a.csv", long_table(0, 30))
    local = Config.load(write_config(tmp_path, predict={"output": "local.csv"}))
    Study(local.study, workers=0).refresh(local)

    with s3.bucket() as bucket:
        sections = {"data": {"study": f"{bucket}/study"}, "predict": {"output": "remote.csv"}}
        config = str(write_config(tmp_path, **sections))
        with stalling_at_tiles(s3) as reached:
            cancelled = stack.launch("refresh", config=config)
            assert reached.wait(PATIENCE)
            stack.post(f"flow_runs/{cancelled['id']}/set_state", state={"type": "CANCELLING"})
            assert stack.outcome(cancelled)["type"] == "CANCELLED"
        status = Study(f"{bucket}/study").status()
        assert (status.n_bags, status.models) == (30, [])

        def retried():
            return [log for log in stack.of_run("logs", run) if "Retry 1/3" in log["message"]]

        s3.interfere = lambda method, path: method == "PUT" and "/solutions/" in path
        run = stack.launch("refresh", config=config)
        eventually(retried)
        s3.interfere = None
        assert stack.outcome(run)["type"] == "COMPLETED"

    assert figures(stack, run)["bags_embedded"] == 0
    remote, expected = (pd.read_csv(tmp_path / name)["y"] for name in ("remote.csv", "local.csv"))
    np.testing.assert_allclose(remote, expected, atol=1e-6)
    kept = b"".join(f.read_bytes() for f in (stack.folder / ".distreg").rglob("*") if f.is_file())
    assert b"InternalError" in kept
    assert ACCESS_KEY.encode() not in kept
    assert SECRET_KEY.encode() not in kept


def test_a_new_study_leaves_the_others_their_schedules_and_all_of_them_run(stack, tmp_path):
    older, newer = (small_study(tmp_path / name / "lab") for name in ("older", "newer"))
    # The last release scheduled its one study under the shared name.
    shared = f"deployments/{stack.deployment('refresh', 'refresh')['id']}"
    stack.request("PATCH", shared, {"parameters": {"config": str(older), "scheduler": ""}})
    stack.request("POST", f"{shared}/schedules", [{"schedule": {"interval": 7200}}])

    deploy = ["--no-prompt", "deploy", "--all", "--prefect-file", ROOT / "deploy/prefect.yaml"]
    done = subprocess.run(
        [sys.executable, "-m", "prefect", *deploy],
        env=os.environ | NO_TELEMETRY | stack.environment | {"DISTREG_CONFIG": str(newer)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stdout + done.stderr

    for config, interval in [(older, 7200), (newer, 3600)]:
        study = config.with_name("study")
        assert intervals(stack.deployment("refresh", study_slug(study))) == [interval]
        assert stack.first_run(study)["type"] == "COMPLETED"
        assert Study(study).status().in_service == 1
    own = stack.deployment("refresh")
    assert (intervals(own), own["parameters"]["config"]) == (
        [15],
        str(stack.folder / "config.toml"),
    )
    assert intervals(stack.deployment("refresh", "refresh")) == []
    assert stack.deployment("score", "score")["parameters"]["config"] == str(newer)


def test_the_serve_recipe_runs_a_study_at_once_with_no_work_pool(stack, tmp_path):
    log, study = tmp_path / "serve.log", tmp_path / "study"
    command = (ROOT / "deploy/serve.py", small_study(tmp_path), "--every", 5400)
    with background(log, *command, **stack.environment) as serve:
        eventually(lambda: "being served" in log.read_text() or serve.poll() is not None)
        assert serve.poll() is None, log.read_text()
        assert stack.first_run(study)["type"] == "COMPLETED"
        deployment = stack.deployment("refresh", study_slug(study))
    assert (intervals(deployment), deployment["work_pool_name"]) == ([5400], None)
    assert Study(study).status().in_service == 1


def test_a_run_keeps_its_slot_and_its_results_through_restarts_of_the_server(stack, s3, tmp_path):
    def kill_server():
        (server,) = [p for p in stack.process.children() if "server" in p.cmdline()]
        server.kill()

    def answers():
        with suppress(httpx.TransportError):
            return stack.api.get("health").is_success

    with s3.bucket() as bucket:
        config = small_study(tmp_path, data={"study": f"{bucket}/study"})
        with stalling_at_tiles(s3) as reached:
            run = stack.launch("refresh", config=str(config))
            assert reached.wait(PATIENCE)
            (running,) = stack.runs(id={"any_": [run["id"]]})
            kill_server()
            eventually(answers)
            # The run renews its lease only every few minutes, and crashes if this request fails.
            lease = running["state"]["state_details"]["deployment_concurrency_lease_id"]
            stack.post(f"v2/concurrency_limits/leases/{lease}/renew", lease_duration=300)
            kill_server()  # This time the run finishes its work while the server is away.
        eventually(answers)
        assert stack.outcome(run)["type"] == "COMPLETED"
    assert figures(stack, run)["model"] == 1
    assert eventually(
        lambda: not stack.deployment("refresh")["global_concurrency_limit"]["active_slots"]
    )
