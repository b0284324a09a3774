"""Files of common values that repeat one another are held, and independent ones are not."""

import itertools

import numpy as np
import pandas as pd
import pytest

from distreg_dask.core.table import Table
from distreg_dask.refresh.deliveries import lookalikes
from tests.refresh.deliveries.inbox import ids


def shuffled(*tables):
    return pd.concat(tables).sample(frac=1, random_state=0)


def deliver_in_turn(inbox, *tables):
    for number, table in enumerate(tables):
        inbox.put(f"{number}.csv", table)
        inbox.run()


@pytest.mark.parametrize(("bags", "points"), [(1, 60), (40, 2), (8, 10)])
def test_windows_of_ratings_that_overlap_are_held(either, bags, points):
    days = [either.ratings(ids(0, bags), points) for _ in range(3)]
    deliver_in_turn(either, pd.concat(days[:2]), pd.concat(days[1:]))
    either.assert_holds(*days[:2], held=["1.csv"])
    assert "seems to repeat rows of" in either.held()["1.csv"]
    either.put("1.csv", days[2])
    either.run()
    either.assert_holds(*days)


@pytest.mark.parametrize("points", [12, 1000])
def test_a_sorted_export_of_all_the_ratings_so_far_can_take_the_place_of_the_last(either, points):
    days = [either.ratings(ids(0, 12), points) for _ in range(2)]
    deliver_in_turn(either, days[0], pd.concat(days).sort_values(["x1", "x2"]))
    either.assert_holds(days[0], held=["1.csv"])
    either.accept()
    either.assert_holds(*days)
    for names in (["0.csv"], ["0.csv", "1.csv"]):
        for name in names:
            either.touch(name)
        either.run()
        either.assert_holds(*days)


def test_a_mirror_has_a_file_again_when_the_one_that_took_its_place_goes(mirror):
    mirror.set("checks", max_removed=1)
    days = [mirror.ratings(ids(0, 12)) for _ in range(2)]
    deliver_in_turn(mirror, days[0], shuffled(*days))
    mirror.accept()
    mirror.delete("1.csv")
    mirror.run()
    mirror.assert_holds(days[0])


def test_an_export_of_many_days_and_one_more_is_held(inbox):
    days = [inbox.ratings(ids(0, 4), 200) for _ in range(7)]
    for number, day in enumerate(days[:6]):
        inbox.put(f"{number}.csv", day)
    inbox.run()
    inbox.put("all.csv", shuffled(*days))
    inbox.run()
    inbox.assert_holds(*days[:6], held=["all.csv"])
    inbox.accept()
    inbox.assert_holds(*days)


@pytest.mark.parametrize(("count", "held"), [(3, []), (14, ["both.csv"])])
def test_a_compaction_of_two_distant_files_beside_them_counts_once(inbox, count, held):
    days = [inbox.ratings(ids(0, 10), 200) for _ in range(count)]
    for number, day in enumerate(days):
        inbox.put(f"{number:02d}.csv", day)
    inbox.run()
    inbox.put("both.csv", shuffled(days[0], days[-1]))
    inbox.run()
    inbox.assert_holds(*days, held=held)
    if held:
        inbox.accept()
        inbox.assert_holds(*days)


@pytest.mark.parametrize("cleared", [False, True])
def test_equal_files_of_a_constant_are_neither_dropped_nor_added_unasked(inbox, cleared):
    dry = inbox.draw(ids(0, 30), 24).assign(x1=np.tile(np.arange(24), 30), x2=0)
    deliver_in_turn(inbox, dry)
    if cleared:
        inbox.delete("0.csv")
        inbox.run()
    inbox.put("1.csv", dry)
    inbox.run()
    inbox.assert_holds(dry, held=["1.csv"])
    inbox.accept(append=True)
    inbox.touch("1.csv")
    inbox.run()
    inbox.assert_holds(dry, dry)
    inbox.set("data", lookalikes="add")
    inbox.put("2.csv", dry)
    inbox.run()
    inbox.assert_holds(dry, dry, dry)


def test_a_corrected_copy_of_ratings_beside_the_original_is_held(inbox):
    table = inbox.ratings(ids(0, 20))
    corrected = table.copy()
    corrected.loc[7, "x2"] = 9
    deliver_in_turn(inbox, table, corrected)
    inbox.assert_holds(table, held=["1.csv"])
    inbox.accept()
    inbox.assert_holds(corrected)


def test_measurements_that_overlap_can_be_appended_for_good(inbox):
    table = inbox.draw(["b0"], 60)
    deliver_in_turn(inbox, table[:40], table[20:])
    inbox.accept(append=True)
    for names in ([], ["0.csv"], ["0.csv", "1.csv"]):
        for name in names:
            inbox.touch(name)
        inbox.run()
        inbox.assert_holds(table[:40], table[20:])


def independent(rng, size):
    return rng.integers(0, 5, size)


def mostly_zero(rng, size):
    return rng.random(size) < 0.1


def in_order(rng, size):
    return np.sort(independent(rng, size))


def by_hour(rng, size):
    return np.arange(size) % 24 + 24 * rng.poisson(0.3, size)


def wandering(rng, size):
    return np.cumsum(rng.integers(-1, 2, size)) % 3


@pytest.mark.parametrize("draw", [independent, mostly_zero, in_order, by_hour, wandering])
def test_independent_files_are_seldom_lookalikes(draw):
    rng, alarms = np.random.default_rng(0), 0
    for bags, scale, _ in itertools.product((1, 5, 60), (1, 6, 48), range(12)):
        sizes = np.tile(scale * rng.integers(1, 5, 4), bags)
        parts = Table(
            bag=np.repeat(np.arange(bags), 4), owner=np.tile([1, 2, 3, -1], bags), size=sizes
        )
        comparison = lookalikes.FileComparison(parts)
        comparison.add(parts, np.concatenate([draw(rng, n) for n in sizes]).astype(np.uint64))
        alarms += bool(comparison.lookalikes())
    assert alarms <= 1


def test_the_chance_of_lying_in_another_part_is_never_understated():
    rng = np.random.default_rng(0)
    for size, more in itertools.product((1, 3, 6), (0, 1, 4)):
        rows = rng.integers(0, 3, size + more).astype(np.uint64)
        both = np.concatenate([np.sort(rows[:size]), np.sort(rows)])
        draws = np.array(list(itertools.combinations(both, size)))
        counts = np.stack([(draws == value).sum(axis=1) for value in range(3)], axis=1)
        exact = (2 * counts <= np.bincount(both.astype(int), minlength=3)).all(axis=1).mean()
        lookalikes._weigh(both[:size], both[size:], 0, 0, evidence := np.zeros(8))
        assert exact - 1e-9 <= np.exp(evidence[lookalikes._LOG_CHANCE]) <= 1.5 * exact


def test_the_search_agrees_with_comparing_every_shift():
    def changes(rows):
        return int(np.count_nonzero(np.diff(rows)))

    rng = np.random.default_rng(0)
    for _ in range(500):
        rows, other = (rng.integers(0, 2, rng.integers(1, 9)).astype(np.uint64) for _ in range(2))
        text, pattern = rows.tolist(), other.tolist()
        common = max(n for n in range(len(text) + 1) if text[len(text) - n :] == pattern[:n])
        found = any(text[start : start + len(pattern)] == pattern for start in range(len(text)))
        assert lookalikes._align(rows, other) == (changes(other[:common]), found * changes(other))


def test_appending_is_no_leave_to_remove_rows(mirror):
    first, second = mirror.draw(ids(0, 5)), mirror.draw(ids(5, 10))
    deliver_in_turn(mirror, first, second)
    mirror.put("0.csv", first[:6])
    mirror.delete("1.csv")
    mirror.run()
    mirror.accept(append=True)
    mirror.assert_holds(first, second, held=["0.csv", "1.csv"])
