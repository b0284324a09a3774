import pytest

from tests.incremental.world import World, names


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
