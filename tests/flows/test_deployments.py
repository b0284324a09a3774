import json
import subprocess
import sys
import threading
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil
import pytest

from distreg_dask import Study
from distreg_dask.config import Config
from tests.services import (
    ACCESS_KEY,
    PATIENCE,
    SECRET_KEY,
    deliver,
    eventually,
    long_table,
    write_config,
)

pytestmark = pytest.mark.xdist_group("prefect")


def figures(stack, run):
    (table,) = [a for a in stack.of_run("artifacts", run) if a["key"] == "distreg-figures"]
    return json.loads(table["data"])[0]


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
        assert stack.deployment(name)["global_concurrency_limit"]["limit"] == 1
    assert [s["schedule"]["interval"] for s in stack.deployment("refresh")["schedules"]] == [15]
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
    reached, released = threading.Event(), threading.Event()

    def stall(method, path):
        if method == "PUT" and "/tiles/" in path:
            reached.set()
            released.wait(PATIENCE)

    with s3.bucket() as bucket:
        sections = {"data": {"study": f"{bucket}/study"}, "predict": {"output": "remote.csv"}}
        config = str(write_config(tmp_path, **sections))
        s3.interfere = stall
        try:
            cancelled = stack.launch("refresh", config=config)
            assert reached.wait(PATIENCE)
            stack.post(f"flow_runs/{cancelled['id']}/set_state", state={"type": "CANCELLING"})
            assert stack.outcome(cancelled)["type"] == "CANCELLED"
        finally:
            released.set()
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
