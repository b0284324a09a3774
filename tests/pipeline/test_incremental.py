"""Each change costs exactly the bags and tiles that it touches, and gives the dense answer."""

import numpy as np
import pandas as pd
import pytest

from distreg_dask.artifacts.layouts import Layout
from distreg_dask.errors import DistregWarning
from tests.world import World, files_in, names


def test_a_first_fit_does_everything_and_a_second_nothing(world):
    assert world.refit() == (24, 6)
    again = world.fit()
    assert again.computed == {"bags_embedded": 0, "tiles": 0, "tiles_copied": 0}
    assert (again.model, again.created, again.solver["iterations"]) == (1, False, 0)


def test_new_bags_cost_one_row_of_tiles(fitted):
    assert fitted.add(names(24, 27)).added == 3
    assert fitted.refit() == (3, 4)
    fitted.add(names(27, 29))
    assert fitted.refit() == (2, 4)
    fitted.add(names(29, 40))
    assert fitted.refit() == (11, 9)


def test_replaced_and_grown_bags_are_embedded_again(fitted):
    assert fitted.add(["b001", "b020"], replace=True).replaced == 2
    assert fitted.refit() == (2, 4)
    assert fitted.append(["b009"]).replaced == 1
    assert fitted.refit() == (1, 4)
    fitted.assert_stored()


@pytest.mark.parametrize(("count", "copied"), [(1, 0), (5, 3), (8, 0)])
def test_removal_computes_nothing(fitted, count, copied):
    assert fitted.remove(names(0, count)).removed == count
    assert fitted.fit().computed == {"bags_embedded": 0, "tiles": 0, "tiles_copied": copied}
    fitted.assert_predicts(fitted.solved())


def test_a_removed_bag_can_return(fitted):
    rows, label = {"b003": fitted.rows["b003"]}, {"b003": fitted.labels["b003"]}
    before = fitted.predictions()
    fitted.study.remove("b003")
    fitted.fit()
    assert fitted.study.add(fitted.frame(rows, label)).added == 1
    assert fitted.refit() == (1, 4)
    np.testing.assert_allclose(fitted.predictions(), before, atol=1e-6)


def test_new_labels_and_settings_compute_nothing(fitted):
    assert fitted.relabel(["b002", "b011"]).relabelled == 2
    assert fitted.refit() == (0, 0)
    assert fitted.refit(ridge=1e-4) == (0, 0)
    assert fitted.refit(length_scale=0.7) == (0, 0)
    assert not any(fitted.fit(kernel="laplace").computed.values())


def test_a_new_target_computes_nothing(fitted):
    doubled = [2 * label for label in fitted.labels.values()]
    fitted.study.add(targets=pd.DataFrame({"bag": list(fitted.labels), "z": doubled}), target="z")
    assert not any(fitted.fit().computed.values())
    table = fitted.study.predict()
    np.testing.assert_allclose(table["z"], 2 * table["y"], atol=1e-6)


def test_labels_that_arrive_later_compute_nothing(fitted):
    fitted.add(names(24, 28), labelled=False)
    waiting = fitted.fit()
    assert (waiting.created, waiting.n_bags, waiting.computed["bags_embedded"]) == (False, 24, 4)
    assert list(fitted.study.predict(unlabelled=True)["bag"]) == names(24, 28)
    fitted.relabel(names(24, 28))
    assert fitted.refit() == (0, 0)
    assert fitted.study.status().models[-1]["n_bags"] == 28


def test_a_blank_in_a_table_of_targets_withdraws_a_label(fitted):
    with pytest.warns(DistregWarning, match="missing for 1 bag"):
        fitted.study.add(targets=pd.DataFrame({"bag": ["b000", "b001"], "y": [np.nan, 3.0]}))
    del fitted.labels["b000"]
    fitted.labels["b001"] = 3.0
    assert fitted.refit() == (0, 0)


def test_a_changed_covariate_embeds_its_bag_again(world):
    ages = pd.DataFrame({"bag": names(0, 24), "age": np.arange(24.0)})
    world.study.add(targets=ages, covariate="age")
    world.fit()
    assert world.study.add(targets=ages[3:4].assign(age=40.0), covariate="age").relabelled == 1
    assert world.fit().computed["bags_embedded"] == 1
    fresh = world.frame({"b003": world.rows["b003"]}).assign(age=40.0)
    assert world.predictions()["b003"] == pytest.approx(world.study.predict(fresh)["y"][0])


def test_the_same_file_again_changes_nothing(tmp_path):
    world = World(tmp_path)
    rows = world.draw(names(0, 5))
    path = world.file("a.parquet", rows, world.label(rows))
    world.study.add(path, weight="w", target="y")
    before = files_in(world.path)
    pd.read_parquet(path).sample(frac=1, random_state=0).to_parquet(path)
    for mode in ({}, {"replace": True}, {"append": True}):
        result = world.study.add(path, **mode)
        assert (result.added, result.replaced, result.unchanged, result.version) == (0, 0, 5, 1)
    assert files_in(world.path) == before


def test_choices_are_made_again_once_the_labelled_bags_double(fitted):
    fitted.add(names(24, 47))
    assert fitted.refit()[0] == 23
    fitted.add(["b047"])
    result = fitted.fit()
    assert result.computed["bags_embedded"] == 48
    assert "doubled" in result.notes[0]
    fitted.assert_predicts(fitted.solved())


def test_a_warm_start_needs_fewer_passes_than_a_cold_one(tmp_path):
    world = World(tmp_path)
    settings = {"block_size": 256, "ridge": 1e-3, "preconditioner_rank": 0, "tolerance": 1e-3}
    world.add(names(0, 400))
    world.fit(**settings)
    world.add(["late"])
    warm = world.fit(**settings)
    for folder in ("models", "solutions"):
        world.store.delete(folder)
    cold = world.fit(**settings)
    assert 0 < warm.solver["passes"] < cold.solver["passes"]


def test_many_tiny_additions_leave_few_tiles(tmp_path):
    world = World(tmp_path)
    world.add(names(0, 64))
    world.fit(block_size=64)
    for name in names(64, 76):
        world.add([name])
        assert world.fit(block_size=64).computed["bags_embedded"] == 1
    world.study.gc(keep=1)
    assert len(list(world.path.glob("tiles/*/*/zarr.json"))) <= 6
    world.assert_predicts(world.solved())


def test_a_layout_stays_compact_and_copies_each_bag_a_few_times():
    layout, copied = Layout(256), 0
    for count in range(1, 1500):
        every = np.ones(len(layout.bag_keys), bool)
        grown = layout.updated(np.arange(count), every, every)
        assert sorted(grown.bag_keys) == list(range(count))
        assert len(grown.blocks) <= count // 256 + 6
        fresh = zip(grown.names, grown.blocks, strict=True)
        copied += sum(len(block) for name, block in fresh if name not in layout.names)
        layout = grown
    assert copied < 16 * 1500
