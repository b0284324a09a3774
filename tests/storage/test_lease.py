import subprocess
import sys
import threading
import time

import pytest

from distreg_storage import ZarrStore, lease

HOLDER = """
import sys
from distreg_storage import ZarrStore, lease

with lease.shared(ZarrStore.at(sys.argv[1])):
    print(flush=True)
    input()
"""


@pytest.fixture
def store(tmp_path):
    return ZarrStore.at(tmp_path)


def is_free(store):
    try:
        with lease.exclusive(store):
            return True
    except lease.BusyError:
        return False


def test_work_shares_the_store_and_keeps_deletion_away(store):
    with lease.shared(store), lease.shared(store) as confirm:
        confirm()
        assert not is_free(store)
    assert is_free(store)
    assert store.children(lease.FOLDER) == []


def test_work_waits_for_deletion(store):
    events = []

    def work():
        with lease.shared(store):
            events.append("worked")

    worker = threading.Thread(target=work)
    with lease.exclusive(store):
        worker.start()
        while len(store.children(lease.FOLDER)) < 2 and worker.is_alive():
            time.sleep(0.01)
        worker.join(0.3)
        events.append("deleted")
    worker.join()
    assert events == ["deleted", "worked"]


def test_the_lease_of_a_killed_process_ends_with_it(store):
    command = [sys.executable, "-c", HOLDER, store.files.root]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert not is_free(store)
        holder.kill()
    assert is_free(store)


@pytest.mark.parametrize(("age", "free"), [(0, False), (lease.EXPIRY_SECONDS + 1, True)])
def test_a_lease_from_another_machine_holds_until_it_expires(store, age, free):
    other = {"exclusive": False, "machine": "elsewhere", "process": 1}
    store.write(f"{lease.FOLDER}/other.json", other | {"renewed": time.time() - age})
    assert is_free(store) == free


def test_a_holder_whose_lease_has_lapsed_may_not_commit(store, monkeypatch):
    with lease.shared(store) as confirm:
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", -1.0)
        with pytest.raises(lease.BusyError, match="again"):
            confirm()
