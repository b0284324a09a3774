"""Starting the refresh flow in this process, for ``distreg run``.

Prefect reads its settings when it is imported, so it is imported only after they are set.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from distreg_dask.config import Config
from distreg_dask.errors import RunError
from distreg_dask.refresh import Refresh
from distreg_flows.environment import EMBEDDED_SERVER, NO_TELEMETRY


def launch_refresh(config: Config, on_result: Callable[[Refresh], None]) -> None:
    """Run the refresh flow against the server at ``PREFECT_API_URL``, or an embedded one.

    `on_result` is called with the result even if a check is breached and the flow then fails.
    """
    os.environ.update(NO_TELEMETRY)
    for name, value in EMBEDDED_SERVER.items():
        os.environ.setdefault(name, value)

    from distreg_flows.flows import run_refresh_flow

    with _stdout_to_stderr():
        _require_server()
        run_refresh_flow(config, on_result)


def _require_server() -> None:
    """Raise unless Prefect's server answers. Asking starts the embedded server, if one is used."""
    from prefect import get_client
    from prefect.settings import get_current_settings

    if not get_current_settings().api.url:
        from distreg_flows.embedded_server import EmbeddedServer

        EmbeddedServer()

    try:
        with _block_sigint_in_children(), get_client(sync_client=True) as client:
            failure = client.api_healthcheck()
    except (RuntimeError, ValueError) as error:
        failure = error
    if failure is not None:
        raise RunError(
            f"Prefect's server does not answer ({failure}). Check PREFECT_API_URL, or unset it to "
            "use an embedded server, which keeps its database under PREFECT_HOME."
        )


@contextmanager
def _block_sigint_in_children() -> Iterator[None]:
    """Block SIGINT in the processes that this thread starts, which inherit its mask.

    A terminal sends Ctrl-C to the embedded server too. If that stopped first, Prefect would go on
    for minutes trying to tell it of the interruption.
    """
    if sys.platform == "win32":
        yield
        return
    done = threading.Event()
    # While this thread blocks SIGINT, another must be there to receive it.
    threading.Thread(target=done.wait, daemon=True).start()
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        done.set()
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Send all output to stderr, including that of child processes, to keep stdout for results."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
