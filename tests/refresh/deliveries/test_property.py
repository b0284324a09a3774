"""Random histories of a folder, against a plain model of the rows that the study should hold."""

import os
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from tests.permissions import permissions_enforced
from tests.refresh.deliveries.inbox import Inbox

SEEDS = range(int(os.environ.get("DISTREG_TEST_HISTORIES", "1")))
STEPS = 22


def rows_of(*tables):
    """Count each (bag, x1, x2, serial). Only the model knows the rows' serial numbers."""
    return Counter(
        row for t in tables for row in t[["bag", "x1", "x2", "serial"]].itertuples(False)
    )


def without_serials(rows):
    return Counter(row[:3] for row in rows)


def is_in_second_half(rows):
    return np.arange(len(rows)) >= len(rows) // 2


class Folder:
    """Does things to an inbox's files, and keeps the rows that a person would then expect.

    The events take the name of a file. Rows are measurements, each of which is unique, or else
    ratings, which have only nine values.
    """

    def __init__(self, inbox, mirror, ratings):
        self.ratings = ratings
        self.inbox, self.mirror, self.rng = inbox, mirror, inbox.rng
        self.files, self.left, self.removed, self.relabelled = {}, Counter(), Counter(), {}
        self.n_names = self.n_bags = self.n_rows = 0
        self.start_step()

    def start_step(self):
        self.reused, self.denied, self.busy, self.repeats = set(), set(), set(), {}

    def expected(self):
        return self.left + rows_of(*self.files.values()) - self.removed

    def new_name(self):
        self.n_names += 1
        self.busy.add(name := f"{self.rng.integers(100):02d}-{self.n_names}.csv")
        return name

    def new_rows(self):
        """Draw rows for new bags, and for some old ones that no one has corrected."""
        old = [f"b{n}" for n in self.rng.permutation(self.n_bags)[: self.rng.integers(3)]]
        new = [f"b{self.n_bags + n}" for n in range(self.rng.integers(2, 5))]
        self.n_bags += len(new)
        return self.draw([bag for bag in old if bag not in self.corrected()] + new)

    def draw(self, bags, points=None):
        if self.ratings:
            table = self.inbox.ratings(bags, points or self.rng.integers(15, 40))
        else:
            table = self.inbox.draw(bags, points or self.rng.integers(2, 16))
        self.n_rows += len(table)
        return table.assign(serial=self.n_rows + np.arange(-len(table), 0))

    def corrected(self):
        return {row[0] for row in self.removed} | set(self.relabelled)

    def write(self, name, *tables):
        self.files[name] = pd.concat(tables, ignore_index=True)
        self.inbox.put(name, self.files[name].drop(columns="serial"))

    def revise(self, name, table):
        """Write a revision. A bag whose rows it changes is no longer overruled in that file."""
        before, after = rows_of(self.files[name]), rows_of(table)
        changed = {row[0] for row in (before - after) + (after - before)}
        self.removed -= Counter(row for row in before if row[0] in changed)
        self.write(name, table)

    def take_away(self, name):
        self.inbox.delete(name)
        return self.files.pop(name)

    def deliver(self, name):
        self.write(self.new_name(), self.new_rows())

    def grow(self, name):
        self.revise(name, pd.concat([self.files[name], self.new_rows()]))

    def truncate(self, name):
        table = self.files[name]
        self.revise(name, table[: self.rng.integers(1, len(table) + 1)])

    def rewrite(self, name):
        table = self.files[name].copy()
        table.loc[self.rng.integers(len(table)), "x2"] = round(
            self.rng.normal(), 0 if self.ratings else 6
        )
        self.revise(name, table)
        if self.rng.random() < 0.5:
            self.rename(name)

    def rename(self, name):
        self.inbox.path(name).rename(self.inbox.path(new := self.new_name()))
        self.files[new] = self.files.pop(name)

    def compact(self, name):
        others = [other for other in self.files if other not in self.busy][:2]
        table = pd.concat([self.take_away(each) for each in (name, *others)])
        # Rows that were removed by hand return with a bag's other rows, as in a revision.
        live = {row[0] for row in rows_of(table) - self.removed}
        self.removed -= Counter(row for row in rows_of(table) if row[0] in live)
        self.write(self.new_name(), table.sample(frac=1, random_state=0))

    def overlap(self, name):
        """Deliver a window that begins with the second half of each of a file's bags."""
        table = self.files[name]
        self.repeat(name, table[table.groupby("bag")["x1"].transform(is_in_second_half)])

    def export_again(self, name):
        """Deliver all of a file's rows again with a few more, in another order."""
        self.repeat(name, self.files[name], shuffle=True)

    def repeat(self, name, again, shuffle=False):
        bags = again["bag"].unique()
        # No one could tell that a handful of ratings are repeats.
        if self.corrected() & set(bags) or (self.ratings and len(again) < 50):
            return
        both = pd.concat([again, more := self.draw(bags, 3)])
        self.write(new := self.new_name(), both.sample(frac=1, random_state=0) if shuffle else both)
        self.repeats[new], self.files[new] = (name, self.files[new]), more

    def mend(self, held):
        """Leave the repeated rows out of held files, and delete the originals of the others."""
        for name, (original, table) in self.repeats.items():
            if name in held:
                self.write(name, self.files[name])
            else:
                self.take_away(original)
                self.files[name] = table

    def split(self, name):
        if len(self.files[name]) > 1:
            table = self.take_away(name)
            cut = self.rng.integers(1, len(table))
            self.write(self.new_name(), table[:cut])
            self.write(self.new_name(), table[cut:])

    def delete(self, name):
        rows = rows_of(self.take_away(name))
        self.left += Counter() if self.mirror else rows

    def reuse_name(self, name):
        self.delete(name)
        self.write(name, self.new_rows())
        self.reused.add(name)

    def move_root(self, name):
        self.inbox.move_root()

    def touch(self, name):
        self.inbox.touch(name)

    def deny_access(self, name):
        self.inbox.touch(name)
        self.inbox.path(name).chmod(0)
        self.denied.add(name)

    def remove_by_hand(self):
        bag = self.rng.choice(self.inbox.catalog.ids)
        self.removed += Counter(row for row in self.expected() if row[0] == bag)
        self.relabelled.pop(bag, None)
        self.inbox.study.remove(bag)

    def relabel_by_hand(self):
        bag = self.rng.choice(self.inbox.catalog.ids)
        self.relabelled[bag] = self.rng.normal()
        self.inbox.study.add(targets=pd.DataFrame({"bag": [bag], "y": [self.relabelled[bag]]}))


EVENTS = [
    *(Folder.deliver, Folder.deliver, Folder.grow, Folder.truncate, Folder.rewrite, Folder.rename),
    *(Folder.compact, Folder.split, Folder.delete, Folder.reuse_name, Folder.move_root),
    *(Folder.touch, Folder.deny_access, Folder.overlap, Folder.export_again),
]


def refresh(inbox):
    with permissions_enforced(), inbox.study as study:
        return study.refresh(inbox.config)


@pytest.mark.parametrize("sync", ["inbox", "mirror"])
@pytest.mark.parametrize("seed", SEEDS)
def test_no_row_is_lost_or_doubled_without_a_breach(tmp_path, sync, seed):
    inbox = Inbox(tmp_path / "root", seed, data={"sync": sync})
    ratings = (seed + (sync == "mirror")) % 2 == 0
    folder, log, n_breaches = Folder(inbox, sync == "mirror", ratings), [], 0
    for _ in range(5):
        folder.deliver(None)
    refresh(inbox)
    for _ in range(STEPS):
        if inbox.rng.random() < 0.25:
            log.append(by_hand := inbox.rng.choice([folder.remove_by_hand, folder.relabel_by_hand]))
            by_hand()
        before = folder.expected()
        folder.start_step()
        for event in inbox.rng.choice(EVENTS, inbox.rng.integers(1, 3)):
            idle = [name for name in folder.files if name not in folder.busy]
            event, name = (event, inbox.rng.choice(idle)) if idle[1:] else (Folder.deliver, None)
            folder.busy.add(name)
            event(folder, name)
            log.append((event.__name__, str(name)))
        result, expected = refresh(inbox), folder.expected()
        assert {os.path.basename(entry["file"]) for entry in result.skipped_files} == folder.denied
        for name in folder.denied:
            inbox.path(name).chmod(0o644)

        folder.mend(held := inbox.held())
        if held:
            n_breaches += 1
            assert result.breaches
            stored = inbox.rows()
            assert not without_serials(before & expected) - stored, log
            assert not stored - without_serials(before | expected), log
            log.append(held)
            for name in () if folder.mirror else folder.reused & set(held):
                folder.rename(name)
            if refresh(inbox).breaches:
                inbox.study.accept()
                assert not refresh(inbox).breaches, log[-4:]
        else:
            assert not result.breaches, log[-4:]
        stored, expected = inbox.rows(), without_serials(expected)
        assert (stored - expected, expected - stored) == ({}, {}), log[-4:]

        bags = {row[0] for row in stored}
        folder.relabelled = {bag: y for bag, y in folder.relabelled.items() if bag in bags}
        assert inbox.labels() == {bag: float(bag[1:]) for bag in bags} | folder.relabelled, log[-4:]
    assert n_breaches <= STEPS / 2, "A run that always holds its files proves nothing."
    assert inbox.study.verify().ok
