"""Workers and threads on simulated machines: cores, memory, and the files of control groups."""

import os
from types import SimpleNamespace

import psutil
import pytest

from distreg_dask.pipeline.gram.plan import GramPlan, GramShape, landmark_count
from distreg_dask.runtime import memory
from distreg_dask.runtime.provider import ExecutorProvider
from distreg_dask.settings import ComputeSettings, RegressionSettings

GB = 10**9
LAPTOP = (20, 16 * GB, "0::/user.slice", {})
POD = (64, 512 * GB, "0::/", {"cpu.max": "150000 100000", "memory.max": 8 * GB})
POD_WITHOUT_QUOTA = (64, 512 * GB, "0::/", {"cpu.max": "max 100000", "memory.max": 4 * GB})
OLDER_POD = (
    64,
    512 * GB,
    "4:memory:/pods/a\n2:cpu,cpuacct:/pods/a\n0::/",
    {
        "cpu/cpu.cfs_quota_us": 300_000,
        "cpu/cpu.cfs_period_us": 100_000,
        "memory/memory.limit_in_bytes": 32 * GB,
    },
)
SLURM_JOB = (
    64,
    512 * GB,
    "0::/slurm/job/step",
    {"slurm/job/memory.max": 40 * GB, "slurm/job/step/memory.max": "max"},
)
SERVER = (8, 64 * GB, "1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000})


@pytest.fixture
def executor_on(tmp_path, monkeypatch):
    """Return a function that gives a large job's executor, with a stand-in for a local cluster."""

    def local_cluster(provider, workers):
        budget = provider._compute.memory or memory.worker_memory(workers)
        return SimpleNamespace(remote=True, slots=workers, processes=workers, memory=budget)

    def choose(machine, bags, **compute):
        cores, total, own_groups, files = machine
        for name, text in {**files, "own": own_groups}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
        monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores))
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=total))
        monkeypatch.setattr(ExecutorProvider, "_connect", local_cluster)
        return ExecutorProvider(ComputeSettings(**compute)).get(large=True, bags=bags)

    return choose


@pytest.mark.parametrize(
    ("machine", "bags", "processes", "slots"),
    [
        (LAPTOP, 40_000, 5, 5),
        (LAPTOP, 200_000, 4, 4),
        (LAPTOP, 1_000_000, 2, 2),
        (POD, 40_000, 2, 2),
        (POD_WITHOUT_QUOTA, 40_000, 1, 4),
        (OLDER_POD, 40_000, 3, 3),
        (SLURM_JOB, 40_000, 14, 14),
        (SERVER, 40_000, 8, 8),
    ],
)
def test_the_default_workers_fit_the_machine_and_the_plan_accepts_them(
    executor_on, machine, bags, processes, slots
):
    executor = executor_on(machine, bags)
    assert (executor.processes, executor.slots) == (processes, slots)
    landmarks = landmark_count(RegressionSettings(), bags)
    shape = GramShape(bags, 4096, 2048, "float32", landmarks)
    plan = GramPlan.of(None, executor, shape, "auto")
    assert max(plan.worker_peak, plan.driver_peak) <= executor.memory


@pytest.mark.parametrize(("budget", "processes"), [("4GB", 3), ("8GB", 1), ("500MB", 20)])
def test_there_are_no_more_workers_than_can_have_the_given_memory(executor_on, budget, processes):
    assert executor_on(LAPTOP, 40_000, memory=budget).processes == processes
