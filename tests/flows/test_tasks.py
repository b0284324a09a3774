"""The tasks, in a flow of someone else's, and the `embed` flow, on a real Prefect server."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray

from distreg_dask import Study
from distreg_flows.environment import NO_TELEMETRY
from distreg_flows.naming import study_slug
from tests.services import FIXED, PATIENCE, ROOT, deliver, eventually, long_table, write_config

pytestmark = pytest.mark.xdist_group("prefect")

CHECKS = """
    import doctest, os, sys, tempfile
    from distreg_dask import InputError, Study
    from distreg_flows import tasks

    @flow
    def checks():
        bad = add("study", "absent.csv", return_state=True).result(raise_on_failure=False)
        assert isinstance(bad, InputError)
        Study("study").export("model.zip")
        where = {"scheduler": sys.argv[1], "dashboard": True}
        future = predict.submit("model.zip", "new.parquet", output="b/", **where)
        assert future.result().n_predictions == 4

    @flow
    def examples():
        runner = doctest.DocTestRunner(verbose=False)
        for task in (tasks.add, tasks.embed, tasks.fit, tasks.predict):
            os.chdir(tempfile.mkdtemp(dir="."))
            parsed = doctest.DocTestParser().get_doctest(task.fn.__doc__, {}, task.name, None, 0)
            assert not runner.run(parsed).failed

    checks()
    examples()
"""


def python(stack, folder, *arguments):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | NO_TELEMETRY | stack.environment,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def only_run(stack, flow):
    (run,) = stack.post("flow_runs/filter", flows={"name": {"any_": [flow]}})
    return run


def test_the_recipe_in_the_docs_and_the_examples_run(stack, tmp_path):
    (recipe,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tasks.md").read_text(), re.S)
    (tmp_path / "recipe.py").write_text(recipe + CHECKS)
    (tmp_path / "inbox").mkdir()
    long_table(0, 20).to_parquet(tmp_path / "inbox/a.parquet")
    long_table(50, 4).to_parquet(tmp_path / "new.parquet")
    python(stack, tmp_path, "recipe.py", stack.deployment("refresh")["parameters"]["scheduler"])

    expected = Study(tmp_path / "study", workers=0).predict(tmp_path / "new.parquet")["y"]
    for output in ("predictions", "b"):
        np.testing.assert_allclose(pd.read_parquet(tmp_path / output)["y"], expected)
    assert xarray.open_zarr(tmp_path / "vectors.zarr").sizes["bag"] == 20

    def finished(flow, count):
        tasks = stack.of_run("task_runs", only_run(stack, flow))
        done = [task for task in tasks if task["state_type"] in ("COMPLETED", "FAILED")]
        states = {
            task["name"].split("-")[1]: (task["state_type"], task["run_count"]) for task in done
        }
        return len(done) == count and states

    assert eventually(lambda: finished("nightly", 4)) == dict.fromkeys(
        ("add", "embed", "fit", "predict"), ("COMPLETED", 1)
    )
    assert eventually(lambda: finished("checks", 2))["add"] == ("FAILED", 1)
    assert stack.of_run("artifacts", only_run(stack, "nightly")) == []
    (link,) = stack.of_run("artifacts", only_run(stack, "checks"))
    assert link["key"] == "distreg-dashboard"
    assert re.search(r"\(http://127\.0\.0\.1:\d+/status\)", link["data"])


def test_a_config_with_no_target_gets_the_embed_flow_on_its_schedule(stack, tmp_path):
    deliver(tmp_path, "inbox/a.csv", long_table(0, 12).drop(columns="y"))
    unlabelled = {"data": {"target": None}, "regression": dict.fromkeys(FIXED)}
    config = write_config(tmp_path, embed={"output": "vectors.zarr"}, **unlabelled)
    register = f"register({str(config)!r}, 'distreg', interval=4321)"
    python(stack, tmp_path, "-c", f"from distreg_flows.deployments import register; {register}")

    name = study_slug(tmp_path / "study")
    embed, refresh = (stack.deployment(flow, name) for flow in ("embed", "refresh"))
    assert [entry["schedule"]["interval"] for entry in embed["schedules"]] == [4321]
    assert refresh["schedules"] == []
    assert embed["global_concurrency_limit"]["limit"] == 1
    (run,) = [
        r for r in stack.runs(deployment_id={"any_": [embed["id"]]}) if not r["auto_scheduled"]
    ]
    assert stack.outcome(run)["type"] == "COMPLETED"
    (figures,) = [a for a in stack.of_run("artifacts", run) if a["key"] == "distreg-figures"]
    assert json.loads(figures["data"])[0]["bags_embedded"] == 12
    assert xarray.open_zarr(tmp_path / "vectors.zarr").sizes["bag"] == 12
