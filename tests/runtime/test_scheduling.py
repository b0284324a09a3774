"""Which worker process gets which task, when one is slow, joins late or dies."""

import os
import signal
import time
from functools import partial
from itertools import count, islice
from operator import add

import pytest
from distributed import Client

from distreg_dask.runtime import dask_executor
from distreg_dask.runtime.dask_executor import DaskExecutor
from tests.services import OutsideCluster, eventually


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with OutsideCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_worker()
        cluster.add_worker()
        yield cluster


@pytest.fixture
def executor(cluster, monkeypatch):
    monkeypatch.setattr(dask_executor, "_POLL_SECONDS", 0.2)
    with Client(cluster.address, set_as_default=False) as client:
        yield DaskExecutor(client)


def wait_for_the_rest(folder, others):
    """Return a task whose item 0 ends only after `others` more have."""

    def task(item):
        while item == 0 and len(os.listdir(folder)) < others:
            time.sleep(0.05)
        (folder / str(item)).touch()
        return item, os.getpid()

    return task


def test_one_worker_does_all_the_rest_while_another_is_held_up(executor, tmp_path):
    items, pids = zip(*executor.map(wait_for_the_rest(tmp_path, 29), range(30)), strict=True)
    assert items == tuple(range(30))
    assert pids.count(pids[0]) == 1


def test_results_that_are_ahead_of_their_turn_are_bounded(executor, tmp_path, monkeypatch):
    monkeypatch.setattr(dask_executor, "_EARLY_BYTES", 1)
    items = count()
    assert next(executor.map(wait_for_the_rest(tmp_path, 3), items))[0] == 0
    assert next(items) <= 2 * executor.slots + 1


def test_the_error_is_that_of_the_first_item_that_fails(executor, tmp_path):
    def fail(task, item):
        raise ValueError(f"item {task(item)[0]}")

    with pytest.raises(ValueError, match="item 0"):
        list(executor.map(partial(fail, wait_for_the_rest(tmp_path, 1)), range(10)))


def test_results_are_combined_in_order_and_on_the_workers(executor):
    def combine(first, second):
        return [*first, *second, f"combined by {os.getpid()}"]

    total = executor.reduce(lambda item: [item], range(4), combine, affinity=range(4))
    assert [entry for entry in total if isinstance(entry, int)] == [0, 1, 2, 3]
    assert f"combined by {os.getpid()}" not in total
    assert executor.reduce(str, range(21), add) == "".join(map(str, range(21)))


def test_a_worker_that_joins_is_used_and_its_death_loses_nothing(cluster, executor):
    results = executor.map(lambda item: (item, os.getpid()), count())
    seen = list(islice(results, 3))
    newcomer = cluster.add_worker()
    eventually(lambda: seen.extend(islice(results, 10)) or newcomer.pid in dict(seen).values())
    assert [item for item, _ in seen] == list(range(len(seen)))
    results.close()

    def task(item, victim=newcomer.pid):
        if os.getpid() == victim:
            os.kill(victim, signal.SIGKILL)
        return item

    assert executor.slots == 3
    assert executor.reduce(task, [1, 10, 100], add, affinity=range(3)) == 111
    assert newcomer.wait() == -signal.SIGKILL
