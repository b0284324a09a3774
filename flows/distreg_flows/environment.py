"""Environment variables that configure Prefect and the flows.

Prefect reads them when it is imported, so this module must not import it.
"""

import os
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from distreg_dask.errors import InputError, without_secrets
from distreg_dask.settings import Duration

DEADLINE = "DISTREG_DEADLINE"

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}

# With no PREFECT_API_URL, Prefect starts a server on loopback for the length of the run. Its first
# start builds a database, which takes longer than the default timeout on a small machine.
EMBEDDED_SERVER = {
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "300",
}

# A run holds its deployment's slot by a lease, which a server keeps in memory by default. A restart
# then crashes a long run, or leaves the slot of a dead one taken for ever.
DURABLE_LEASES = {
    "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": (
        "prefect.server.concurrency.lease_storage.filesystem"
    ),
}


def require_absolute(parameter: str, path: str) -> None:
    """Raise `InputError` unless the path that a flow's `parameter` holds is absolute."""
    if not os.path.isabs(path):
        raise InputError(
            f"The parameter {parameter} is {without_secrets(path)!r}, and a Prefect worker runs in "
            "a temporary folder. Give an absolute path."
        )


def deadline_seconds() -> float:
    """Return how long a flow may run: ``DISTREG_DEADLINE``, or six hours."""
    text = os.environ.get(DEADLINE) or "6h"
    with suppress(ValidationError):
        if seconds := TypeAdapter(Duration).validate_python(text).total_seconds():
            return seconds
    raise InputError(
        f"{DEADLINE} is {text!r}. Give a time above zero with its unit, such as '90m' or '12h'."
    )
