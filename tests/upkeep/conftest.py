import copy
import shutil

import pytest

from tests.world import World, names


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("template"))
    world.add(names(0, 16))
    world.add(names(16, 24))
    world.fit()
    return world


@pytest.fixture
def fitted(template, tmp_path):
    """A study of 24 bags in two shards and three blocks, with one model."""
    world = World(tmp_path, seed=1)
    shutil.copytree(template.path, world.path)
    world.rows, world.labels = copy.copy(template.rows), copy.copy(template.labels)
    return world
