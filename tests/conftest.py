import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from distreg_dask.readers.events import times

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which are not part of the project."""
    folder = os.environ.get("DISTREG_DATA")
    if not folder:
        pytest.skip("set DISTREG_DATA to the folder of public data sets")
    return Path(folder)


@pytest.fixture
def clock(monkeypatch):
    """The clock by which windows close. Set `now` to the seconds since 1970."""
    clock = SimpleNamespace(time=lambda: clock.now)
    monkeypatch.setattr(times, "time", clock)
    return clock
