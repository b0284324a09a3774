"""Making a model and serving it are two steps."""

import shutil

import pytest

from distreg_dask import InputError, RunError, Study
from distreg_dask.pipeline.fit import driver
from tests.upkeep.corruption import flip_bit, truncate
from tests.upkeep.test_faults import hooked
from tests.world import World, names


@pytest.fixture
def world(tmp_path):
    """A study with model 1 in service, and one bag that has come since."""
    world = World(tmp_path)
    world.add(names(0, 8))
    world.fit()
    world.add(["late"])
    return world


def make_without_serving(world, monkeypatch):
    """Simulate a kill between the two steps of a fit."""

    def kill(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(driver, "serve", kill)
        with pytest.raises(KeyboardInterrupt):
            world.fit()


def test_a_slow_fit_of_old_data_does_not_displace_a_fit_of_newer_data(world):
    pending = [["later"]]

    def overtake():
        while pending:
            slow, world.study = world.study, Study(world.path, 0)
            world.add(pending.pop())
            assert world.fit().model == 2
            world.study = slow

    with hooked(world, "Embedding", overtake):
        slow = world.fit()
    assert (slow.model, slow.n_bags, world.study.status().in_service) == (3, 9, 2)
    assert "model 2 has newer data" in slow.notes[-1]
    assert 2 in world.study.gc(keep=1).kept_models
    world.assert_predicts(world.solved())
    again = world.fit()
    assert (again.model, again.created) == (2, False)


@pytest.mark.parametrize("has_ledger", [True, False])
def test_a_model_that_was_made_and_not_served_is_served_by_the_next_fit(
    world, monkeypatch, has_ledger
):
    if not has_ledger:
        shutil.rmtree(world.path / "service")
    make_without_serving(world, monkeypatch)
    assert world.study.gc(keep=1).kept_models == [1, 2]
    assert set(world.study.predict()["model"]) == {1}
    result = world.fit()
    assert (result.model, result.created, world.study.status().in_service) == (2, False, 2)


def test_a_damaged_model_gives_way_to_the_one_that_served_before_it(world):
    first = set(world.path.glob("fits/*/coefficients/c/0/0"))
    world.fit()
    flip_bit(*set(world.path.glob("fits/*/coefficients/c/0/0")) - first)
    assert world.study.gc().freed_models == [2]
    assert world.study.status().in_service == 1


def test_a_damaged_ledger_is_repaired_from_its_copy_or_by_a_fit(world):
    def damage_kinds():
        return [damage.kind for damage in world.study.verify().damaged]

    world.fit()
    truncate(max(world.path.glob("service/*[0-9].json")))
    assert (damage_kinds(), world.study.status().in_service) == (["record"], 2)
    world.study.gc()
    assert damage_kinds() == []

    for path in world.path.glob("service/0*.json"):
        truncate(path)
    assert damage_kinds() == ["service"]
    with pytest.raises(RunError, match="verify"):
        world.study.predict()
    assert world.study.gc(keep=1).kept_models == [1, 2]
    assert world.fit().model == world.study.status().in_service
    assert damage_kinds() == []


def test_a_first_model_that_was_never_served_does_not_predict(tmp_path, monkeypatch):
    world = World(tmp_path)
    world.add(names(0, 8))
    make_without_serving(world, monkeypatch)
    with pytest.raises(InputError, match="No model is in service"):
        world.study.predict()
