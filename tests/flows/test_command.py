import errno
import json
import os
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil
import pytest

from distreg_dask import DistributionRegressor, InputError, SlicedWasserstein, Study
from distreg_flows.environment import NO_TELEMETRY, deadline_seconds
from distreg_flows.naming import study_slug
from tests.services import (
    FIXED,
    PATIENCE,
    OutsideCluster,
    background,
    deliver,
    distreg,
    eventually,
    have_ended,
    long_table,
    write_config,
)

shares_the_server = pytest.mark.xdist_group("prefect")


def python(code, *arguments, **environment):
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


def points(table):
    return [bag[["x1", "x2"]].to_numpy() for _, bag in table.groupby("bag", sort=False)]


@shares_the_server
def test_the_flow_agrees_with_the_commands_and_the_estimator_until_a_breach(stack, tmp_path):
    train, new = long_table(0, 40), long_table(100, 6)
    files = deliver(tmp_path, "inbox/a.csv", train), deliver(tmp_path, "new.csv", new)
    config = write_config(tmp_path, predict={"files": "new.csv", "output": "flow.csv"})
    done = distreg("run", config, "--json", **stack.environment)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["add"]["added"], result["fit"]["model"], result["skipped_files"]) == (40, 1, [])

    other = tmp_path / "other"
    distreg("add", other, files[0], "--target", "y").check_returncode()
    distreg("fit", other, "--config", config).check_returncode()
    distreg("predict", other, files[1], "-o", tmp_path / "commands.csv").check_returncode()
    regressor = DistributionRegressor(SlicedWasserstein(n_directions=8, n_quantiles=8), **FIXED)
    regressor.fit(points(train), train.groupby("bag", sort=False)["y"].first())
    by_flow = pd.read_csv(tmp_path / "flow.csv")["y"]
    np.testing.assert_allclose(by_flow, pd.read_csv(tmp_path / "commands.csv")["y"], atol=1e-6)
    np.testing.assert_allclose(by_flow, regressor.predict(points(new)), atol=1e-4)

    deliver(tmp_path, "inbox/far.csv", long_table(40, 5, shift=30))
    done = distreg("run", config, "--json", "--set", "checks.max_distance=3", **stack.environment)
    result = json.loads(done.stdout)
    assert (done.returncode, result["fit"], result["model"]) == (1, None, 1)
    assert "checks.max_distance is 3" in done.stderr
    assert "Traceback" not in done.stderr
    assert (
        "checks.max_distance"
        in stack.runs(state={"type": {"any_": ["FAILED"]}})[-1]["state"]["message"]
    )

    failed = stack.runs(state={"type": {"any_": ["FAILED"]}})[-1]
    artifacts = {artifact["key"]: artifact for artifact in stack.of_run("artifacts", failed)}
    slug = study_slug(tmp_path / "study")
    assert {"distreg-summary", "distreg-figures", f"distreg-summary-{slug}"} <= artifacts.keys()
    (figures,) = json.loads(artifacts[f"distreg-figures-{slug}"]["data"])
    entry = Study(tmp_path / "study").history().runs[-1]
    assert (figures["run"], figures["rmse:y"]) == (2, entry.review["scores"]["y"]["rmse"])


@shares_the_server
def test_bad_input_within_a_task_is_a_short_error_that_is_not_retried(stack, tmp_path):
    deliver(tmp_path, "inbox/a.csv", long_table(0, 5))
    done = distreg("run", write_config(tmp_path, data={"target": "z"}), **stack.environment)
    assert (done.returncode, done.stdout) == (2, "")
    assert "Error: No file has the column 'z'" in done.stderr
    assert "Traceback" not in done.stderr
    assert "Retry 1/3" not in done.stderr


@shares_the_server
def test_the_experiment_flow_publishes_its_figures_and_refuses_a_relative_path(stack, tmp_path):
    code = (
        "import sys; from distreg_flows.flows import count_modes\n"
        "count_modes(sys.argv[1], quick=True); count_modes('results')"
    )
    done = python(code, tmp_path, **stack.environment, **NO_TELEMETRY)
    assert "Give an absolute path" in done.stderr
    (run,) = [run for run in stack.runs() if run["parameters"].get("output") == str(tmp_path)]
    assert run["state_type"] == "COMPLETED"
    kinds = [artifact["type"] for artifact in stack.of_run("artifacts", run)]
    assert kinds.count("image") == len(list(tmp_path.glob("*.png"))) > 0
    assert {"markdown", "table"} <= set(kinds)


@shares_the_server
def test_the_examples_in_the_flows_docstrings_run(stack, tmp_path):
    code = """
import doctest, os, sys, tempfile
from distreg_flows import flows
runner = doctest.DocTestRunner(verbose=False)
for flow in (flows.refresh, flows.embed, flows.score, flows.count_modes):
    os.chdir(tempfile.mkdtemp(dir=sys.argv[1]))
    examples = doctest.DocTestParser().get_doctest(flow.fn.__doc__, {}, flow.name, None, 0)
    print(runner.run(examples).failed)
"""
    done = python(code, tmp_path, **stack.environment, **NO_TELEMETRY)
    assert done.stdout.split() == ["0"] * 4, done.stdout + done.stderr


@shares_the_server
def test_a_run_that_hangs_fails_at_its_deadline(stack, tmp_path):
    deliver(tmp_path, "inbox/a.csv", long_table(0, 12))
    with OutsideCluster(tmp_path) as without_workers:
        config = write_config(tmp_path, compute={"scheduler": without_workers.address})
        done = distreg("run", config, **stack.environment, DISTREG_DEADLINE="3s")
    assert done.returncode == 1
    assert "Error: The run passed its deadline of 3 s" in done.stderr
    assert "Traceback" not in done.stderr
    assert stack.runs(state={"name": {"any_": ["TimedOut"]}})


def test_every_flow_has_a_deadline():
    from distreg_flows.flows import count_modes, refresh, score

    assert [flow.timeout_seconds for flow in (refresh, score, count_modes)] == [6 * 3600] * 3


@pytest.mark.parametrize("text", ["600", "0h", "soon"])
def test_a_deadline_must_be_a_positive_time_with_its_unit(monkeypatch, text):
    monkeypatch.setenv("DISTREG_DEADLINE", text)
    with pytest.raises(InputError, match=f"DISTREG_DEADLINE is '{text}'"):
        deadline_seconds()


def test_the_embedded_server_does_not_outlive_a_killed_run(tmp_path, monkeypatch):
    def started():
        with suppress(psutil.Error):
            words = {word for child in run.children() for word in child.cmdline()}
            return words >= {"uvicorn", "distreg_flows.processes"}

    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    command = ("-m", "distreg_dask", "run", write_config(tmp_path))
    with background(tmp_path / "log", *command, PREFECT_HOME=str(tmp_path / "prefect")) as run:
        eventually(started)
        children = run.children(recursive=True)
        run.kill()
        assert eventually(lambda: have_ended(children))


def test_a_bad_config_is_refused_before_prefect_or_dask_loads(tmp_path):
    code = (
        "import sys; from distreg_dask.cli import execute\n"
        "print(execute(['run', sys.argv[1]]), {'prefect', 'dask'} & sys.modules.keys())"
    )
    done = python(code, write_config(tmp_path, checks={"max_rsme": 1}))
    assert done.stdout == "2 set()\n"
    assert "Did you mean 'max_rmse'?" in done.stderr


def test_ctrl_c_interrupts_the_start_of_the_embedded_server_but_does_not_reach_it():
    code = """
import os, signal, subprocess, time
from distreg_flows.launch import _block_sigint_in_children
os.setsid()  # A group of its own, as a shell gives a command.
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with _block_sigint_in_children():
        server = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        os.killpg(0, signal.SIGINT)
        while True:
            time.sleep(0.01)
except KeyboardInterrupt:
    server.communicate()
    print(server.returncode, signal.pthread_sigmask(signal.SIG_BLOCK, []))
"""
    assert python(code).stdout == "0 set()\n"


def test_only_transient_errors_are_retried_and_none_repeats_a_secret():
    from distreg_flows.monitor import is_transient, redact_errors

    assert all(map(is_transient, [ConnectionError(), TimeoutError(), OSError(errno.EIO, "I/O")]))
    permanent = [InputError(), KeyError(), PermissionError(), OSError(errno.ENOSPC, "full")]
    assert not any(map(is_transient, permanent))
    with pytest.raises(OSError, match=r"^lost s3://bucket/a\.csv$"), redact_errors():
        raise ConnectionError("lost s3://key:secret@bucket/a.csv")
