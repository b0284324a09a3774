"""Refresh studies now and on a schedule, in this process, with Prefect's `serve`.

It needs a Prefect server at PREFECT_API_URL, but no work pool and no worker.
"""

import argparse
import os

from distreg_dask.errors import InputError
from distreg_flows.environment import NO_TELEMETRY

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="+", help="the TOML config of each study")
    parser.add_argument("--every", type=int, default=3600, help="seconds between refreshes")
    parser.add_argument("--scheduler", help="a Dask scheduler; by default the config decides")
    options = parser.parse_args()

    os.environ.update(NO_TELEMETRY)  # Prefect reads these when it is imported.
    try:
        from distreg_flows.deployments import serve

        serve(options.config, options.scheduler, interval=options.every)
    except InputError as error:
        parser.exit(2, f"Error: {error}\n")
