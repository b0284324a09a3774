import httpx
import psutil
import pytest

from distreg_dask import InputError, Monitor
from distreg_dask.runtime import memory
from distreg_dask.runtime.cluster import connect
from distreg_dask.runtime.provider import ExecutorProvider
from distreg_dask.settings import ComputeSettings


@pytest.mark.parametrize(
    ("workers", "cores", "large"), [(0, 2, True), (None, 2, False), (None, 1, True)]
)
def test_threads_are_used_unless_a_cluster_is_asked_for_or_pays(monkeypatch, workers, cores, large):
    monkeypatch.setattr(memory, "cores", lambda: cores)
    with ExecutorProvider(ComputeSettings(workers=workers, memory="1GB")) as executors:
        executor = executors.get(large)
    assert (executor.remote, executor.memory) == (False, 10**9)


def test_a_given_client_runs_every_job_and_stays_open():
    with connect(1, None, None) as client:
        with ExecutorProvider(ComputeSettings(), client) as executors:
            executor = executors.get(large=False)
            assert executor.remote
            assert executors.get(large=True) is executor
            assert list(executor.map(abs, [-1, -2])) == [1, 2]
        assert client.status == "running"


def test_workers_and_a_scheduler_are_not_both_accepted():
    with pytest.raises(InputError, match="not both"):
        ExecutorProvider(ComputeSettings(workers=2, scheduler="tcp://127.0.0.1:1"))


def test_a_dashboard_is_served_on_loopback_on_request_and_only_then():
    class Links(Monitor):
        def dashboard(self, url):
            links.append(url)

    links = []
    with ExecutorProvider(ComputeSettings(), monitor=Links()) as executors:
        executors.get(large=False)
    assert links == []
    asked = ComputeSettings(workers=1, dashboard=True)
    with ExecutorProvider(asked, monitor=Links()) as executors:
        executors.get(large=False)
        (link,) = links
        assert link.startswith("http://127.0.0.1:")
        assert "Bokeh.embed" in httpx.get(link, trust_env=False, timeout=120).text
        sockets = psutil.Process().net_connections()
        assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} == {"127.0.0.1"}
    with pytest.raises(InputError, match="no dashboard"):
        ExecutorProvider(ComputeSettings(workers=0, dashboard=True))
