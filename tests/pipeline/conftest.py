import pytest

from distreg_dask.runtime.cluster import connect


@pytest.fixture(scope="session")
def client():
    """A real cluster of two worker processes."""
    with connect(2, None, None) as client:
        yield client
