"""``distreg run``. Prefect takes seconds to load, so it waits until the config is known good."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from distreg_dask.cli.flags import Compute, Fitting, Json, open_configured
from distreg_dask.cli.show import show
from distreg_dask.errors import RunError
from distreg_flows.environment import EMBEDDED_SERVER, NO_TELEMETRY
from distreg_flows.summary import describe_refresh


def run(
    config: str,
    /,
    *,
    set: tuple[str, ...] = (),
    compute: Compute = Compute(),
    json: Json = False,
) -> None:
    """Run the Prefect flow: take in files, check, fit, predict.

    Parameters
    ----------
    config
        A TOML file that names the study, its files, and what to fit, check and predict. The run
        is reported to the Prefect server at PREFECT_API_URL, or else to one started on loopback.
    set
        Any key of the config, as SECTION.KEY=VALUE.
    """
    loaded = Fitting(config=config, set=set).load(compute)
    open_configured(loaded.study, loaded).close()  # Refuses a bad location or a doubled cluster.

    os.environ.update(NO_TELEMETRY)
    for name, value in EMBEDDED_SERVER.items():
        os.environ.setdefault(name, value)
    # By default SIGTERM would skip the clean-up, and leave the embedded server running.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    from distreg_dask.refresh import Refresh
    from distreg_flows.flows import refresh_now

    results: list[Refresh] = []
    try:
        with _stdout_to_stderr():
            _require_server()
            refresh_now(loaded, results.append)
    finally:
        for result in results:
            show(result, describe_refresh(result), json)


def _require_server() -> None:
    from prefect import get_client

    try:
        with _children_spared_ctrl_c(), get_client(sync_client=True) as client:
            fault = client.api_healthcheck()
    except (RuntimeError, ValueError) as error:
        fault = error
    if fault is not None:
        raise RunError(
            f"Prefect's server does not answer ({fault}). Check PREFECT_API_URL, or unset it to "
            "use an embedded server, which keeps its database under PREFECT_HOME."
        )


@contextmanager
def _children_spared_ctrl_c() -> Iterator[None]:
    """Block SIGINT in the processes that this thread starts, which inherit its mask.

    A terminal sends Ctrl-C to the embedded server too. If that stopped first, Prefect would go on
    for minutes trying to tell it of the interruption.
    """
    if sys.platform == "win32":
        yield
        return
    done = threading.Event()
    threading.Thread(target=done.wait, daemon=True).start()  # It takes the signal for this one.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        done.set()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for the result, whatever a server or worker that is started here prints."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
