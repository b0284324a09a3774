"""What is left of a command that was ended by a signal."""

import signal

import pytest

from distreg_dask import Study
from distreg_storage import ZarrStore
from tests.services import background, deliver, eventually, have_ended, long_table

# The command, patched to stall at the moment when the test sends its signal.
STALLING = """
import time
from distreg_dask.cli import main

def stall(*arguments):
    print("stalled", flush=True)
    time.sleep(600)

{}
main()
"""
AFTER_A_SPILL = """
from distreg_dask.readers.grouping.external_sort import ExternalSorter
def add(sorter, codes, columns, add=ExternalSorter.add):
    sorter._run_bytes = 0
    add(sorter, codes, columns)
    stall()
ExternalSorter.add = add
"""
WITH_WORKERS = """
from distreg_dask.runtime.dask_executor import DaskExecutor
DaskExecutor.check = stall
"""


@pytest.fixture
def study(tmp_path):
    Study(tmp_path / "study").add(long_table(0, 5), target="y")
    return tmp_path / "study"


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_add_leaves_no_rows_in_the_temporary_folder(tmp_path, study, number, status):
    log, spool = tmp_path / "log", tmp_path / "spool"
    spool.mkdir()
    file = deliver(tmp_path, "more.csv", long_table(5, 5).sample(frac=1, random_state=0))
    command = ("-c", STALLING.format(AFTER_A_SPILL), "add", study, file)
    with background(log, *command, TMPDIR=str(spool)) as add:
        eventually(lambda: log.read_text())
        assert log.read_text() == "stalled\n"
        add.send_signal(number)
        assert add.wait() == status
    assert list(spool.iterdir()) == []
    if number == signal.SIGTERM:
        assert "Traceback" not in log.read_text()
        assert ZarrStore.at(study).children("leases") == []


def test_local_workers_do_not_outlive_a_killed_fit(tmp_path, study):
    log = tmp_path / "log"
    with background(log, "-c", STALLING.format(WITH_WORKERS), "fit", study, "--workers", 1) as fit:
        eventually(lambda: "stalled" in log.read_text() or fit.poll() is not None)
        children = fit.children(recursive=True)
        assert any("spawn_main" in " ".join(child.cmdline()) for child in children)
        fit.kill()
        assert eventually(lambda: have_ended(children))
