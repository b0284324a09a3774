"""Any sequence of changes, fits and collections gives the answer of a dense solve from scratch."""

import os
import tempfile
from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.world import World

MEMORY = "/dev/shm"  # Hundreds of commits would otherwise wait on the disk.
PICKS = st.lists(st.integers(0, 1000), min_size=1, max_size=5)


class Life(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory(
            dir=MEMORY if os.access(MEMORY, os.W_OK) else None
        )
        self.fresh = (f"b{number}" for number in count())
        self.removed, self.oracles = [], {}

    def picked(self, picks):
        ids = sorted(self.world.rows)
        return sorted({ids[pick % len(ids)] for pick in picks})

    @initialize(seed=st.integers(0, 1000))
    def start(self, seed):
        self.world = World(self.folder.name, seed)
        self.add(12, labelled=True, revive=False)
        self.fit(1e-2)

    @rule(size=st.integers(1, 7), labelled=st.booleans(), revive=st.booleans())
    def add(self, size, labelled, revive):
        ids = [self.removed.pop() if revive and self.removed else next(self.fresh)]
        ids += [next(self.fresh) for _ in range(size - 1)]
        assert self.world.add(ids, labelled).added == size

    @rule(picks=PICKS, labelled=st.booleans())
    def replace(self, picks, labelled):
        ids = self.picked(picks)
        assert self.world.add(ids, labelled, replace=True).replaced == len(ids)

    @rule(picks=PICKS)
    def append(self, picks):
        ids = self.picked(picks)
        assert self.world.append(ids).replaced == len(ids)

    @precondition(lambda self: len(self.world.labels) >= 8)
    @rule(picks=PICKS)
    def remove(self, picks):
        ids = self.picked(picks)
        assert self.world.remove(ids).removed == len(ids)
        self.removed += ids

    @rule(picks=PICKS)
    def relabel(self, picks):
        ids = self.picked(picks)
        assert self.world.relabel(ids).relabelled == len(ids)

    @rule(ridge=st.sampled_from([1e-2, 1e-3]))
    def fit(self, ridge):
        number = self.world.fit(ridge=ridge, block_size=6).model
        self.oracles[number] = self.world.solved(ridge=ridge)
        self.world.assert_predicts(self.oracles[number])

    @rule(keep=st.integers(1, 2))
    def collect(self, keep):
        kept = self.world.study.gc(keep).kept_models
        assert kept[-1] == max(self.oracles)
        for number in kept:
            self.world.assert_predicts(self.oracles[number], number)

    @invariant()
    def holds_the_bags(self):
        self.world.assert_stored()

    def teardown(self):
        with self.folder:
            if self.oracles:
                self.fit(1e-2)
                assert self.world.study.verify().ok


TestLife = Life.TestCase
TestLife.settings = settings(max_examples=8, stateful_step_count=16)
