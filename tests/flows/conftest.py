"""One Prefect server, worker and Dask cluster, started as users start them, for all these tests."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest

from distreg_flows.naming import study_slug
from tests.services import ROOT, background, eventually, free_port, s3_server

FINAL = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


@dataclass
class Stack:
    """The deployments of ``deploy/prefect.yaml``, on a copy of the scheduled example."""

    folder: Path
    api: httpx.Client
    process: psutil.Popen

    @property
    def environment(self):
        url = str(self.api.base_url).rstrip("/")
        return {"PREFECT_API_URL": url, "PREFECT_HOME": str(self.folder / ".distreg")}

    def request(self, method, path, body=None):
        """Prefect answers 503 while its SQLite database is busy, and expects to be asked again."""

        def answer():
            response = self.api.request(method, path, json=body)
            return response.status_code != httpx.codes.SERVICE_UNAVAILABLE and response

        response = eventually(answer).raise_for_status()
        return response.json() if response.content else None

    def post(self, path, **body):
        return self.request("POST", path, body)

    def deployment(self, flow, name=None):
        """A deployment of ``refresh`` or ``score``: by default, that of the stack's own study."""
        name = name or study_slug(self.folder / "study")
        return self.request("GET", f"deployments/name/distreg-{flow}/{name}")

    def first_run(self, study):
        """Wait for the run that a study gets as soon as it is deployed."""
        own = {"any_": [self.deployment("refresh", study_slug(study))["id"]]}
        runs = eventually(
            lambda: [r for r in self.runs(deployment_id=own) if not r["auto_scheduled"]]
        )
        return self.outcome(runs[0])

    def switch(self, verb):
        """``pause`` or ``resume`` the schedule."""
        self.post(f"deployments/{self.deployment('refresh')['id']}/{verb}_deployment")

    def runs(self, **conditions):
        return self.post("flow_runs/filter", flow_runs=conditions, sort="EXPECTED_START_TIME_ASC")

    def launch(self, name, **parameters):
        eventually(lambda: not self.runs(state={"type": {"any_": ["PENDING", "RUNNING"]}}))
        eventually(lambda: not self.deployment(name)["global_concurrency_limit"]["active_slots"])
        path = f"deployments/{self.deployment(name)['id']}/create_flow_run"
        return self.post(path, parameters=parameters)

    def outcome(self, run):
        def state():
            (found,) = self.runs(id={"any_": [run["id"]]})
            return found["state"] if found["state_type"] in FINAL else None

        return eventually(state)

    def of_run(self, kind, run):
        """A run's ``artifacts``, ``task_runs`` or ``logs``."""
        return self.post(f"{kind}/filter", **{kind: {"flow_run_id": {"any_": [run["id"]]}}})


@pytest.fixture(scope="session")
def s3():
    with s3_server() as server:
        yield server


@pytest.fixture(scope="session")
def stack(tmp_path_factory, s3):
    folder = tmp_path_factory.mktemp("stack") / "scheduled"
    shutil.copytree(ROOT / "examples/scheduled", folder)
    for name in ("inbox", "to-score"):
        (folder / name).mkdir()
    port, log = free_port(), folder / "up.log"
    flags = ("--every", 15, "--no-ui", "--port", port, "--dask-port", free_port())
    eager = {
        "PREFECT_WORKER_QUERY_SECONDS": "2",
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "3",
        "PREFECT_SERVER_SERVICES_SCHEDULER_MAX_RUNS": "10",
    }
    command = (ROOT / "deploy/up.py", folder / "config.toml", *flags)
    fresh = httpx.Limits(max_keepalive_connections=0)  # The server may drop an idle connection.
    with (
        background(log, *command, **eager, **s3.environment) as up,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api/", timeout=120, limits=fresh) as api,
    ):
        eventually(lambda: "Ready" in log.read_text() or up.poll() is not None)
        assert up.poll() is None, log.read_text()
        started = Stack(folder, api, up)
        started.switch("pause")
        started.first_run(folder / "study")
        yield started
