"""Environment variables that configure Prefect.

Prefect reads them when it is imported, so this module must not import it.
"""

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
