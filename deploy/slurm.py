"""Do one `distreg run` on Dask workers that SLURM starts. It needs dask-jobqueue.

The study and this Python environment must be on a file system that the nodes share.
"""

import argparse
import subprocess
import sys

from dask_jobqueue import SLURMCluster

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="the study's TOML config")
    parser.add_argument("--jobs", type=int, default=4, help="jobs of 8 workers each; by default 4")
    parser.add_argument("--queue", help="the SLURM partition")
    parser.add_argument("--interface", help="the network that the nodes share, such as ib0")
    parser.add_argument("--dry-run", action="store_true", help="only print the job script")
    options = parser.parse_args()

    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    if options.dry_run:  # No node has to reach the scheduler, so it stays on loopback.
        scheduler["host"] = "127.0.0.1"
    with SLURMCluster(
        queue=options.queue,
        interface=options.interface,
        cores=8,
        processes=8,
        memory="32GB",
        walltime="02:00:00",
        scheduler_options=scheduler,
    ) as cluster:
        if options.dry_run:
            print(cluster.job_script())
            sys.exit()
        cluster.scale(jobs=options.jobs)
        cluster.wait_for_workers(8 * options.jobs)  # The memory plan counts the workers present.
        command = ["run", options.config, "--scheduler", cluster.scheduler_address]
        sys.exit(subprocess.call([sys.executable, "-m", "distreg_dask", *command]))
