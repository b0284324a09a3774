"""Which rows count when files are added again, or have grown."""

import shutil

import numpy as np
import pandas as pd
import pytest

from distreg_dask.artifacts import catalogs
from distreg_dask.errors import InputError
from tests.world import World, files_in, names


def grown(rows, more):
    return rows | {n: np.concatenate([rows.get(n, b[:0]), b]) for n, b in more.items()}


def test_append_counts_a_file_and_its_copies_once(world, tmp_path):
    rows = world.draw(["b000", "b001", "new"])
    path = world.file("a.parquet", rows)
    copy = shutil.copy(path, tmp_path / "copy.parquet")
    first = world.study.add(path, copy, append=True)
    assert (first.added, first.replaced) == (1, 2)
    shuffled = world.frame(rows).sample(frac=1, random_state=0)
    for again in (path, copy, shuffled):
        assert world.study.add(again, append=True).unchanged == 3
    world.gain(rows)
    world.assert_stored()


def test_append_takes_only_the_new_rows_of_a_grown_file(world):
    rows, more = world.draw(["b000", "b001"]), world.draw(["b001", "b002"])
    world.study.add(world.file("log.parquet", rows), append=True)
    result = world.study.add(world.file("log.parquet", grown(rows, more)), append=True)
    assert (result.unchanged, result.replaced) == (1, 2)
    world.gain(grown(rows, more))
    world.assert_stored()


def test_append_knows_a_copy_that_grows_later(world):
    rows, more = world.draw(["b000"]), world.draw(["b000"])
    world.study.add(world.file("a.parquet", rows), append=True)
    world.study.add(world.file("copy.parquet", rows), append=True)
    world.study.add(world.file("copy.parquet", grown(rows, more)), append=True)
    world.gain(grown(rows, more))
    world.assert_stored()


def test_append_knows_a_file_that_add_found_unchanged(world):
    path = world.file("some.parquet", {"b000": world.rows["b000"]})
    assert world.study.add(path).unchanged == 1
    assert world.study.add(path, append=True).unchanged == 1
    world.assert_stored()


def test_append_keeps_the_rows_of_each_file_that_had_one_name(world):
    days = [world.draw(["b000", "b001"]) for _ in range(3)]
    for rows in days:
        assert world.study.add(world.file("today.parquet", rows), append=True).replaced == 2
        world.gain(rows)
    assert world.study.add(world.file("today.parquet", days[0]), append=True).unchanged == 2
    world.assert_stored()


@pytest.mark.parametrize(
    ("second", "n_points"), [([1, 2, 2, 2, 2, 2, 3], 13), ([3, 1, 1, 2, 1, 3, 2], 7)]
)
def test_append_tells_a_new_file_from_a_grown_one_where_rows_repeat(tmp_path, second, n_points):
    world, path = World(tmp_path), tmp_path / "today.csv"
    for ratings in ([3, 1, 1, 2, 1, 3], second):
        pd.DataFrame({"bag": "shop", "rating": ratings}).to_csv(path, index=False)
        world.study.add(path, append=True)
    assert world.study.status().n_points == n_points


def test_an_aggregated_target_follows_the_rows(tmp_path):
    world = World(tmp_path)
    first = pd.DataFrame({"bag": "a", "u": [0.0, 1.0], "w": [1.0, 3.0], "y": [0.0, 4.0]})
    world.study.add(first, weight="w", target="y", aggregate="mean")
    world.study.add(pd.DataFrame({"bag": "a", "u": [2.0], "w": 4.0, "y": 7.0}), append=True)
    assert catalogs.load(world.store).fields["y"].tolist() == [5.0]


BAD = {
    "a changed bag": (lambda good: good.assign(bag="b001"), "'b001'.*--replace"),
    "no weight": (lambda good: good.assign(w=0.0), "'new'"),
    "an infinite point": (lambda good: good.assign(u=np.inf), "'u'"),
    "a lacking column": (lambda good: good.drop(columns="v"), "'v'"),
    "a varying target": (lambda good: good.assign(y=good["u"]), "'y'"),
    "a text target": (lambda good: good.assign(y="high"), "'y'"),
}


@pytest.mark.parametrize(("spoil", "message"), BAD.values(), ids=BAD)
def test_bad_input_leaves_the_study_as_it_was(world, spoil, message):
    before = files_in(world.path)
    with pytest.raises(InputError, match=message):
        world.study.add(world.frame(world.draw(["fine"])), spoil(world.frame(world.draw(["new"]))))
    assert files_in(world.path) == before


def test_bad_labels_and_ids_leave_the_study_as_it_was(world):
    before, fine = files_in(world.path), world.frame(world.draw(["fine"]))
    with pytest.raises(InputError, match="nobody"):
        world.study.add(fine, targets=pd.DataFrame({"bag": ["nobody"], "y": [1.0]}))
    with pytest.raises(InputError, match="high"):
        world.study.add(fine, targets=pd.DataFrame({"bag": ["fine"], "y": ["high"]}))
    with pytest.raises(InputError, match="nobody"):
        world.study.remove("b000", "nobody")
    assert world.study.add(fine, dry_run=True).added == 1
    assert files_in(world.path) == before


def test_bad_first_input_makes_no_study(tmp_path):
    world = World(tmp_path)
    with pytest.raises(InputError, match="negative"):
        world.study.add(world.frame(world.draw(names(0, 2))).assign(w=-1.0), weight="w")
    assert not world.path.exists()
