"""Clusters that have other software, no worker yet, or workers that are paused."""

import os
import threading

import dask
import pytest
from distributed import Client, LocalCluster

from distreg_dask import DistregWarning, InputError, RunError, Study
from distreg_dask.runtime import dask_executor
from distreg_dask.runtime.dask_executor import DaskExecutor
from distreg_dask.runtime.dask_jobs import call_pickled
from distreg_dask.runtime.monitor import Monitor
from distreg_dask.runtime.software import Software
from tests.services import FIXED, PATIENCE, OutsideCluster, eventually, long_table

# A process that reports Python 3.99, and that a function would crash, as foreign bytecode does.
OTHER_PYTHON = """
import os
from distributed import versions
host = {**versions.get_system_info(), "python": "3.99.0.final.0"}
versions.get_system_info = lambda: host

def dask_setup(server):
    def crash(**message):
        os._exit(139)
    server.handlers.update(run=crash, run_function=crash)
    server.stream_handlers.update({"update-graph": crash, "compute-task": crash})
"""
REFUSAL = f"has Python 3.99, and this process has {Software.here().python}"


def threaded_cluster(workers, **options):
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        **options,
    )


@pytest.fixture
def study_on(tmp_path):
    Study(tmp_path / "study").add(long_table(0, 12), target="y")
    return lambda **compute: Study(tmp_path / "study", **compute)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(dask_executor, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(dask_executor, "_POLL_SECONDS", 0.2)


def set_memory_use(cluster, index, share):
    """Make a worker measure this share of its limit in use, and wait for the scheduler to know."""
    worker = cluster.workers[index]
    worker.monitor.get_process_memory = lambda: int(share * worker.memory_manager.memory_limit)
    status = "paused" if share > 0.8 else "running"
    eventually(lambda: cluster.scheduler.workers[worker.address].status.name == status)


def test_a_scheduler_with_another_python_is_refused_and_sent_no_function(tmp_path, study_on):
    with OutsideCluster(tmp_path, preload=OTHER_PYTHON) as cluster:
        with pytest.raises(InputError, match=f"The scheduler {REFUSAL}"):
            study_on(scheduler=cluster.address).fit("sliced", **FIXED)
        with Client(cluster.address, set_as_default=False) as client:
            assert client.scheduler_info()["n_workers"] == 0


def test_a_worker_with_another_python_is_sent_no_function_whenever_it_joins(tmp_path):
    with (
        OutsideCluster(tmp_path) as cluster,
        Client(cluster.address, set_as_default=False) as client,
    ):
        cluster.add_worker()
        executor = DaskExecutor(client)
        assert list(executor.map(abs, [-1])) == [1]
        cluster.add_worker(preload=OTHER_PYTHON)
        with pytest.raises(InputError, match=f"The worker at .* {REFUSAL}"):
            list(executor.map(abs, [-1, -2, -3]))
        executor.run_in_each_process(os.getpid)
        with pytest.raises(InputError, match=f"The worker at .* {REFUSAL}"):
            DaskExecutor(client)
        assert len(client.get_versions()["workers"]) == 2


def test_a_worker_that_gets_a_task_before_its_check_does_not_load_it():
    with pytest.raises(InputError, match=r"A worker has Python .* this process has 3\.99"):
        call_pickled(("3.99", Software.here().distreg), b"foreign bytecode")


@pytest.mark.filterwarnings("ignore:The Dask cluster has no worker")
def test_an_adaptive_cluster_scales_up_from_nothing_and_down_afterwards(study_on):
    with threaded_cluster(0) as cluster, Client(cluster, set_as_default=False) as client:
        # A cluster that distreg has started in this process turns such logs off while it is open.
        with dask.config.set({"distributed.admin.low-level-log-length": 10}):
            adaptive = cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=2)
        with study_on(client=client) as study:
            assert study.fit("sliced", **FIXED).n_bags == 12
            assert [step["status"] for _, step in adaptive.log] == ["up"]
        assert eventually(lambda: not cluster.scheduler.workers)


@pytest.mark.parametrize(("workers", "problem"), [(0, "has no worker"), (2, "is paused")])
def test_a_cluster_that_cannot_work_gives_a_warning_and_then_an_error(
    study_on, impatient, monkeypatch, workers, problem
):
    monkeypatch.setattr(dask_executor, "_WAIT_SECONDS", 1)
    with threaded_cluster(workers) as cluster, Client(cluster, set_as_default=False) as client:
        for index in range(workers):
            set_memory_use(cluster, index, 0.9)
        with pytest.warns(DistregWarning, match=problem), pytest.raises(RunError, match=problem):
            study_on(client=client).fit("sliced", **FIXED)
        assert eventually(lambda: not cluster.scheduler.tasks)


def test_work_goes_on_when_a_paused_worker_resumes(impatient):
    class Resumer(Monitor):
        def warn(self, text):
            warnings.append(text)
            set_memory_use(cluster, 0, 0.1)

    def items():
        set_memory_use(cluster, 0, 0.9)
        yield from [-1, -2]

    warnings = []
    with threaded_cluster(1) as cluster, Client(cluster, set_as_default=False) as client:
        assert list(DaskExecutor(client, monitor=Resumer()).map(abs, items())) == [1, 2]
    assert warnings == ["Every Dask worker is paused for lack of memory. Waiting for up to 120 s."]


def test_the_tasks_of_a_paused_worker_go_to_another(impatient, tmp_path):
    def task(item):
        (tmp_path / f"started-{item}").touch()
        eventually((tmp_path / "paused").exists)
        return item

    def pause_during_the_first_task():
        eventually((tmp_path / "started-0").exists)
        eventually(lambda: len(cluster.workers[0].state.ready) == 1)
        set_memory_use(cluster, 0, 0.9)
        (tmp_path / "paused").touch()

    with threaded_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        cluster.scheduler.extensions["stealing"].balance = lambda: None
        pauser = threading.Thread(target=pause_during_the_first_task)
        pauser.start()
        assert list(DaskExecutor(client).map(task, [0, 1], affinity=[0, 0])) == [0, 1]
        pauser.join(PATIENCE)
        assert cluster.workers[0].status.name == "paused"
