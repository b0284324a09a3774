"""Start a Prefect server, its worker and a Dask cluster on loopback, and register the deployments.

Everything stops on Ctrl-C, or when any one of the services stops.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
import yaml

from distreg_dask.config import Config
from distreg_dask.errors import InputError
from distreg_flows.environment import NO_TELEMETRY

DEPLOYMENTS = Path(__file__).resolve().with_name("prefect.yaml")
POOL = "distreg"
LOOPBACK = ("--host", "127.0.0.1")
NO_DASHBOARD = ("--no-dashboard", "--dashboard-address", "127.0.0.1:0")


class Services:
    """Processes that log to a folder, and are stopped together."""

    def __init__(self, folder: Path, environment: dict[str, str]) -> None:
        self.folder, self.environment = folder, environment
        self.running: dict[str, psutil.Popen] = {}

    def start(self, name: str, *command: object) -> psutil.Popen:
        """Start ``python -m COMMAND``, in a session of its own so that only `stop` ends it."""
        with (self.folder / f"{name}.log").open("ab") as log:
            self.running[name] = psutil.Popen(
                [sys.executable, "-m", *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.environment,
                start_new_session=True,
            )
        return self.running[name]

    def run(self, name: str, *command: object) -> None:
        """Run a command to completion, and exit if it fails."""
        if self.start(name, *command).wait() == 0:
            del self.running[name]
        self.check()

    def check(self) -> None:
        """Exit with an error if any of the processes has stopped."""
        for name, process in self.running.items():
            if process.poll() is not None:
                sys.exit(f"Error: {name} stopped. See {self.folder / name}.log.")

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """Wait until `ready` returns True, and exit if a process stops in the meantime."""
        while not ready():
            self.check()
            time.sleep(0.5)

    def stop(self) -> None:
        """Stop the processes and their children, in the reverse of the order they started in."""
        for process in reversed(self.running.values()):
            stop_with_children(process, grace_seconds=20)


def stop_with_children(process: psutil.Popen, grace_seconds: float) -> None:
    """Ask a process to stop, wait for it, and then kill what is left of it and its descendants."""
    with suppress(psutil.NoSuchProcess):
        # The descendants must be listed first, since they cannot be found once the parent is gone.
        family = [process, *process.children(recursive=True)]
        process.terminate()
        with suppress(psutil.TimeoutExpired):
            process.wait(grace_seconds)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def is_reachable(url: str) -> bool:
    """Return whether a GET request to `url` succeeds, without going through a proxy."""
    try:
        build_opener(ProxyHandler({})).open(url, timeout=10).close()
    except OSError:
        return False
    return True


def write_deployments(seconds: int, folder: Path) -> Path:
    """Write a copy of the deployments file with another interval, and return its path.

    Prefect's own ``--interval`` flag would add a second schedule instead of replacing the first.
    """
    document = yaml.safe_load(DEPLOYMENTS.read_text())
    for deployment in document["deployments"]:
        if "schedules" in deployment:
            deployment["schedules"] = [{"interval": seconds}]
    copy = folder / DEPLOYMENTS.name
    copy.write_text(yaml.safe_dump(document))
    return copy


def serve(services: Services, options: argparse.Namespace) -> None:
    """Start the services, register the deployments, and wait until a service stops."""
    api, scheduler = (services.environment[key] for key in ("PREFECT_API_URL", "DISTREG_SCHEDULER"))
    if is_reachable(f"{api}/health"):
        sys.exit(f"Error: a server is running at {api} already. Stop it, or choose another --port.")
    server = ("server", "start", *LOOPBACK, "--port", options.port)
    services.start("prefect-server", "prefect", *server, "--ui" if options.ui else "--no-ui")
    dask = (*LOOPBACK, *NO_DASHBOARD)
    services.start("dask-scheduler", "dask", "scheduler", *dask, "--port", options.dask_port)
    size = ("--nworkers", options.workers, "--nthreads", 1, "--memory-limit", options.memory)
    services.start("dask-workers", "dask", "worker", scheduler, *dask, *size)
    services.wait_until(lambda: is_reachable(f"{api}/health"))

    # The worker creates its pool: `prefect work-pool create` would have the server call GitHub.
    worker = ("worker", "start", "--pool", POOL, "--type", "process", "--install-policy", "never")
    services.start("prefect-worker", "prefect", *worker)
    services.wait_until(lambda: is_reachable(f"{api}/work_pools/{POOL}"))
    file = write_deployments(options.every, services.folder) if options.every else DEPLOYMENTS
    deploy = ("--no-prompt", "deploy", "--all", "--prefect-file", file)
    services.run("prefect-deploy", "prefect", *deploy)

    print(
        f"Ready. Prefect is at {api}, Dask at {scheduler}, logs in {services.folder}.", flush=True
    )
    services.wait_until(lambda: False)


def main() -> None:
    """Parse the command line, and run the services until Ctrl-C."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the study's TOML config")
    parser.add_argument("--every", type=int, help="seconds between refreshes; by default an hour")
    parser.add_argument("--workers", type=int, default=2, help="Dask workers; by default 2")
    parser.add_argument("--memory", default="auto", help="memory per Dask worker, such as 4GB")
    parser.add_argument("--port", type=int, default=4200, help="Prefect's port; by default 4200")
    parser.add_argument("--dask-port", type=int, default=8786, help="Dask's port; by default 8786")
    parser.add_argument("--no-ui", dest="ui", action="store_false", help="serve only Prefect's API")
    parser.add_argument("--home", type=Path, help="the folder for logs and Prefect's database")
    options = parser.parse_args()
    config = options.config.resolve()
    try:
        study = Config.load(config).study
    except InputError as error:
        parser.exit(2, f"Error: {error}\n")

    home = (options.home or config.parent / ".distreg").resolve()
    home.mkdir(parents=True, exist_ok=True)
    environment = {
        **os.environ,
        **NO_TELEMETRY,
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "PREFECT_API_URL": f"http://127.0.0.1:{options.port}/api",
        "PREFECT_HOME": str(home),
        "DISTREG_CONFIG": str(config),
        "DISTREG_SCHEDULER": f"tcp://127.0.0.1:{options.dask_port}",
    }
    print(f"Starting the services for {study}.", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    services = Services(home, environment)
    try:
        with suppress(KeyboardInterrupt):
            serve(services, options)
    finally:
        services.stop()


if __name__ == "__main__":
    main()
