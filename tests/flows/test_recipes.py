"""What can be checked of the files in ``deploy/`` without Docker, Kubernetes or SLURM."""

import shlex
import subprocess
import sys

import psutil
import pytest
import yaml
from distributed.cli import dask_scheduler, dask_worker

from distreg_dask.cli import app
from distreg_flows.environment import DURABLE_LEASES, NO_TELEMETRY, deadline_seconds
from tests.services import PATIENCE, ROOT

DEPLOY = ROOT / "deploy"


def commands(node):
    """Every ``command`` in a YAML document, as a list of words."""
    if isinstance(node, dict) and (command := node.get("command")):
        yield shlex.split(command) if isinstance(command, str) else command
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    for child in children:
        yield from commands(child)


@pytest.mark.parametrize("name", ["compose.yaml", "kubernetes.yaml"])
def test_dask_and_distreg_accept_the_containers_commands(name):
    parsed = []
    for program, *words in commands(list(yaml.safe_load_all((DEPLOY / name).read_text()))):
        if program == "dask":
            module = {"scheduler": dask_scheduler, "worker": dask_worker}[words[0]]
            parsed.append(module.main.make_context(words[0], words[1:]))
        elif program == "distreg":
            parsed.append(app.parse_args(words, exit_on_error=False))
    assert len(parsed) >= 2


def test_compose_publishes_on_loopback_only():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert ports == ["127.0.0.1:4200:4200"]


def test_composes_server_keeps_its_leases_on_disk():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    assert services["prefect"]["environment"].items() >= DURABLE_LEASES.items()


def test_the_cron_job_has_a_deadline_just_after_that_of_its_flow(monkeypatch):
    documents = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    (job,) = [d["spec"]["jobTemplate"]["spec"] for d in documents if d["kind"] == "CronJob"]
    for variable in job["template"]["spec"]["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    assert 0 < job["activeDeadlineSeconds"] - deadline_seconds() <= 600


def test_the_image_copies_files_that_exist_and_turns_telemetry_off():
    text = (DEPLOY / "Dockerfile").read_text()
    copies = [line.split()[1:-1] for line in text.splitlines() if line.startswith("COPY ")]
    assert copies
    assert all((ROOT / path).exists() for paths in copies for path in paths)
    assert all(f"{name}={value}" in text for name, value in NO_TELEMETRY.items())


def test_the_slurm_example_writes_a_job_script():
    interfaces = psutil.net_if_addrs().items()
    loopback = next(
        name for name, all_ in interfaces if any(a.address == "127.0.0.1" for a in all_)
    )
    flags = ["--dry-run", "--queue", "short", "--interface", loopback]
    done = subprocess.run(
        [sys.executable, DEPLOY / "slurm.py", "config.toml", *flags],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    assert "#SBATCH -p short" in done.stdout
    assert "dask_worker tcp://127.0.0.1:" in done.stdout
