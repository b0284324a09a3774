"""The Prefect server that ``distreg run`` starts when it is given none."""

from __future__ import annotations

import subprocess
from typing import Any

from prefect.server.api.server import SubprocessASGIServer

from distreg_flows.processes import tether


class EmbeddedServer(SubprocessASGIServer):
    """Prefect's temporary server, which does not outlive this process even after SIGKILL.

    Prefect keeps one instance, so its clients use this one if it is made before any of them.
    """

    def _run_uvicorn_command(self) -> subprocess.Popen[Any]:
        # This is the only hook that comes before the wait for the server, which can take a minute.
        process = super()._run_uvicorn_command()
        tether(process.pid)
        return process
