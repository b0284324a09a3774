import pytest

from distreg_dask.runtime.cluster import connect
from tests.world import World, names


@pytest.fixture(scope="session")
def client():
    """A real cluster of two worker processes."""
    with connect(2, None, None) as client:
        yield client


@pytest.fixture
def world(tmp_path):
    """A study of 24 labelled bags, which fill three blocks."""
    world = World(tmp_path)
    world.add(names(0, 24))
    return world


@pytest.fixture
def fitted(world):
    world.fit()
    return world
