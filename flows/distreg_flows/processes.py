"""Stopping child processes, even if this process is killed first."""

import atexit
import subprocess
import sys
from contextlib import suppress

import psutil


def stop_with_children(process: psutil.Process, grace_seconds: float) -> None:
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


def tether(pid: int) -> None:
    """Have a child process stopped when this process ends, even by SIGKILL.

    A small watcher reads a pipe from this process, which the system closes however this one ends.
    """
    watcher = subprocess.Popen(
        [sys.executable, "-m", __name__, str(pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    atexit.register(watcher.communicate)


if __name__ == "__main__":
    tethered = psutil.Process(int(sys.argv[1]))  # psutil notices if the number is used again.
    sys.stdin.read()
    stop_with_children(tethered, grace_seconds=10)
