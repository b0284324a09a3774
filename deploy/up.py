"""Start a Prefect server, its worker and a Dask cluster on loopback, and register the deployments.

A service that stops is started again. Everything stops on Ctrl-C, or if one keeps stopping.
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
from distreg_dask.runtime.memory import worker_memory
from distreg_flows.environment import DURABLE_LEASES, NO_TELEMETRY, deadline_seconds
from distreg_flows.processes import stop_with_children, tether

DEPLOYMENTS = Path(__file__).resolve().with_name("prefect.yaml")
POOL = "distreg"
LOOPBACK = ("--host", "127.0.0.1")
NO_DASHBOARD = ("--no-dashboard", "--dashboard-address", "127.0.0.1:0")
DASHBOARD = ("--dashboard", "--dashboard-address", "127.0.0.1:8787")
# A service is given up on when it has stopped this many times within this many seconds.
MOST_STOPS, STOPS_WITHIN_SECONDS = 3, 600


class Services:
    """Processes that log to a folder, and are stopped together."""

    def __init__(self, folder: Path, environment: dict[str, str]) -> None:
        self.folder, self.environment = folder, environment
        self.running: dict[str, psutil.Popen] = {}

    def start(self, name: str, *command: object, **variables: str) -> psutil.Popen:
        """Start ``python -m COMMAND``, in a session of its own so that only `stop` ends it."""
        with (self.folder / f"{name}.log").open("ab") as log:
            self.running[name] = psutil.Popen(
                [sys.executable, "-m", *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.environment | variables,
                start_new_session=True,
            )
        tether(self.running[name].pid)
        return self.running[name]

    def run(self, name: str, *command: object, **variables: str) -> None:
        """Run a command to completion, and exit if it fails."""
        if self.start(name, *command, **variables).wait() == 0:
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

    def keep_running(self) -> None:
        """Start each process again when it stops, and exit if one keeps stopping."""
        stops: list[tuple[str, float]] = []
        while True:
            for name, process in self.running.items():
                if process.poll() is None:
                    continue
                now = time.monotonic()
                stops = [stop for stop in stops if now - stop[1] < STOPS_WITHIN_SECONDS]
                stops.append((name, now))
                if sum(stopped == name for stopped, _ in stops) >= MOST_STOPS:
                    sys.exit(f"Error: {name} keeps stopping. See {self.folder / name}.log.")
                print(f"{name} stopped, and is being started again.", flush=True)
                self.start(name, *process.args[2:])
            time.sleep(0.5)

    def stop(self) -> None:
        """Stop the processes and their children, in the reverse of the order they started in."""
        for process in reversed(self.running.values()):
            stop_with_children(process, grace_seconds=20)


def is_reachable(url: str) -> bool:
    """Return whether a GET request to `url` succeeds, without going through a proxy."""
    try:
        build_opener(ProxyHandler({})).open(url, timeout=10).close()
    except OSError:
        return False
    return True


def write_deployments(seconds: int, folder: Path) -> Path:
    """Write a copy of the deployments file with another interval, and return its path."""
    document = yaml.safe_load(DEPLOYMENTS.read_text())
    (step,) = document["deployments"][0]["push"]
    step["distreg_flows.deployments.register"]["interval"] = seconds
    copy = folder / DEPLOYMENTS.name
    copy.write_text(yaml.safe_dump(document))
    return copy


def serve(services: Services, options: argparse.Namespace) -> None:
    """Start the services, register the deployments, and keep the services running."""
    api, scheduler = (services.environment[key] for key in ("PREFECT_API_URL", "DISTREG_SCHEDULER"))
    if is_reachable(f"{api}/health"):
        sys.exit(f"Error: a server is running at {api} already. Stop it, or choose another --port.")
    server = ("server", "start", *LOOPBACK, "--port", options.port)
    services.start("prefect-server", "prefect", *server, "--ui" if options.ui else "--no-ui")
    dask = (*LOOPBACK, *NO_DASHBOARD)
    watched = (*LOOPBACK, *DASHBOARD) if options.dashboard else dask
    services.start("dask-scheduler", "dask", "scheduler", *watched, "--port", options.dask_port)
    # Dask's own default is a share for every core, however few workers there are.
    memory = options.memory or worker_memory(options.workers)
    size = ("--nworkers", options.workers, "--nthreads", 1, "--memory-limit", memory)
    services.start("dask-workers", "dask", "worker", scheduler, *dask, *size)
    services.wait_until(lambda: is_reachable(f"{api}/health"))

    # The worker creates its pool: `prefect work-pool create` would have the server call GitHub.
    worker = ("worker", "start", "--pool", POOL, "--type", "process", "--install-policy", "never")
    services.start("prefect-worker", "prefect", *worker)
    services.wait_until(lambda: is_reachable(f"{api}/work_pools/{POOL}"))
    file = write_deployments(options.every, services.folder) if options.every else DEPLOYMENTS
    deploy = ("--no-prompt", "deploy", "--all", "--prefect-file", file)
    for config in options.config:
        services.run("prefect-deploy", "prefect", *deploy, DISTREG_CONFIG=str(config.resolve()))

    print(
        f"Ready. Prefect is at {api}, Dask at {scheduler}, logs in {services.folder}.", flush=True
    )
    services.keep_running()


def main() -> None:
    """Parse the command line, and run the services until Ctrl-C."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, nargs="+", help="the TOML config of each study")
    parser.add_argument("--every", type=int, help="seconds between refreshes; by default an hour")
    parser.add_argument("--workers", type=int, default=2, help="Dask workers; by default 2")
    parser.add_argument("--memory", help="memory per Dask worker, such as 4GB")
    parser.add_argument("--port", type=int, default=4200, help="Prefect's port; by default 4200")
    parser.add_argument("--dask-port", type=int, default=8786, help="Dask's port; by default 8786")
    parser.add_argument("--no-ui", dest="ui", action="store_false", help="serve only Prefect's API")
    parser.add_argument(
        "--dashboard", action="store_true", help="serve Dask's dashboard at 127.0.0.1:8787"
    )
    parser.add_argument("--home", type=Path, help="the folder for logs and Prefect's database")
    options = parser.parse_args()
    try:
        studies = [Config.load(config.resolve()).study for config in options.config]
        deadline_seconds()
    except InputError as error:
        parser.exit(2, f"Error: {error}\n")

    home = (options.home or options.config[0].resolve().parent / ".distreg").resolve()
    home.mkdir(parents=True, exist_ok=True)
    environment = {
        **DURABLE_LEASES,
        **os.environ,
        **NO_TELEMETRY,
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "PREFECT_API_URL": f"http://127.0.0.1:{options.port}/api",
        "PREFECT_HOME": str(home),
        "DISTREG_SCHEDULER": f"tcp://127.0.0.1:{options.dask_port}",
    }
    print(f"Starting the services for {', '.join(studies)}.", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    services = Services(home, environment)
    try:
        with suppress(KeyboardInterrupt):
            serve(services, options)
    finally:
        services.stop()


if __name__ == "__main__":
    main()
