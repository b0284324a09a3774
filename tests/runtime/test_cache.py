"""Runs that share a process share one budget, and each keeps its part of it."""

import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distreg_dask import SlicedWasserstein, Study
from distreg_dask.runtime import cache
from distreg_dask.runtime.cache import WorkerCache, cache_scope
from distreg_dask.runtime.cluster import connect
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_dask.runtime.monitor import Monitor
from distreg_storage import ZarrStore
from tests.services import FIXED, PATIENCE, long_table


class CachingRun:
    """A run that passes over values of 100 bytes, and knows which of them are still in memory."""

    def __init__(self, run_id, section_bytes, process_bytes):
        self.cache = WorkerCache(run_id, "values", section_bytes, process_bytes)
        self.alive = weakref.WeakValueDictionary()

    def loads(self, count, size=100):
        """Get the first `count` values, and return how many of them had to be loaded."""
        loaded = []

        def load():
            loaded.append(np.zeros(size, np.uint8))
            self.alive[id(loaded[-1])] = loaded[-1]
            return loaded[-1]

        for key in range(count):
            self.cache.get(key, load)
        return len(loaded)

    @property
    def held(self):
        return sum(value.nbytes for value in self.alive.values())


@contextmanager
def caching_run(section_bytes=1000, process_bytes=1000):
    with cache_scope(ThreadExecutor()) as run_id:
        yield CachingRun(run_id, section_bytes, process_bytes)


def test_a_pinned_value_displaces_others_and_is_never_displaced():
    with caching_run() as run, caching_run() as other:
        run.loads(10)
        pinned = run.cache.pin("costly", lambda: np.zeros(700, np.uint8))
        assert run.held == 300
        other.loads(10)
        assert run.cache.pin("costly", pytest.fail) is pinned
        run.cache.unpin_all()
        assert run.cache.pin("costly", lambda: np.zeros(1)) is not pinned


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(cache, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_run_alone_fills_its_section_and_keeps_what_came_first():
    with caching_run(section_bytes=600) as run:
        assert [run.loads(10), run.loads(10), run.loads(6)] == [10, 4, 0]
        assert (run.cache.has(5), run.cache.has(6), run.cache.admits(1)) == (True, False, False)
    assert run.held == 0


def test_two_runs_that_want_everything_settle_on_half_each():
    with caching_run() as first, caching_run() as second:
        assert (first.loads(10), first.held) == (10, 1000)
        assert (second.loads(10), first.held, second.held) == (10, 500, 500)
        assert [run.loads(10) for run in (first, second) * 2] == [5] * 4


def test_a_small_run_takes_only_what_it_needs_and_frees_only_its_own():
    with caching_run() as large:
        large.loads(10)
        with caching_run() as small:
            assert (small.loads(2), small.loads(2), large.held) == (2, 0, 800)
        assert (small.held, large.held) == (0, 800)
        assert [large.loads(10), large.loads(10)] == [2, 0]


def test_a_run_within_its_share_loses_nothing():
    with caching_run() as small, caching_run() as large:
        small.loads(3)
        large.loads(10)
        assert (small.held, large.held) == (300, 700)


def test_the_smallest_budget_holds_for_all():
    with caching_run() as generous, caching_run(process_bytes=400) as careful:
        for run in (generous, careful, generous):
            run.loads(10)
        assert (generous.held, careful.held) == (200, 200)


def test_an_abandoned_run_gives_way_once_it_is_idle_and_the_room_is_needed(clock):
    with caching_run(process_bytes=800) as abandoned, caching_run() as live:
        abandoned.loads(4)
        clock.now += cache.IDLE_SECONDS / 2
        live.loads(10)
        assert (abandoned.held, live.held) == (400, 400)
        clock.now += cache.IDLE_SECONDS
        live.loads(6)
        assert (abandoned.held, live.held) == (400, 600)
        live.loads(10)
        assert (abandoned.held, live.held) == (0, 1000)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 12), st.integers(1, 400)), max_size=30))
def test_runs_stay_within_the_budget_and_take_only_from_those_above_their_share(passes):
    with ExitStack() as scopes:
        runs = [scopes.enter_context(caching_run()) for _ in range(4)]
        for index, count, size in passes:
            before = [run.held for run in runs]
            runs[index].loads(count, size)
            assert sum(run.held for run in runs) <= 1000
            assert all(
                run.held >= held for run, held in zip(runs, before, strict=True) if held <= 250
            )


class TakingTurns(Monitor):
    """Makes two fits alternate the iterations of their solves, and counts the turns."""

    def __init__(self, barrier):
        self.barrier, self.turns = barrier, 0

    @contextmanager
    def progress(self, title, total):
        def wait(done):
            if title == "Solving" and self.turns < 10:
                self.turns += 1
                self.barrier.wait(PATIENCE)

        yield wait


def count_tile_reads(log):
    """Return a `ZarrStore.get` that also appends the study's path to `log` for each tile."""
    get = ZarrStore.get

    def counting_get(store, key, *arguments, **options):
        if key.startswith("tiles/"):
            with open(log, "a") as file:
                print(store.files.root, file=file)
        return get(store, key, *arguments, **options)

    return counting_get


@pytest.mark.parametrize("where", ["cluster", "threads"])
def test_fits_that_take_turns_do_not_evict_each_others_tiles(tmp_path, monkeypatch, where):
    log, barrier = tmp_path / "reads.log", threading.Barrier(2)
    log.touch()
    embedding = SlicedWasserstein(n_directions=8, n_quantiles=8)
    settings = {**FIXED, "block_size": 16, "preconditioner_rank": 0}

    def fit(name, first, gram, barrier):
        monitor = TakingTurns(barrier)
        with Study(tmp_path / name, progress=monitor, **compute) as study:
            study.add(long_table(first, 60), target="y")
            study.fit(embedding, gram=gram, **settings)
        assert monitor.turns == 10

    with ExitStack() as stack:
        if where == "cluster":
            client = stack.enter_context(connect(2, None, None))
            client.run(lambda: setattr(ZarrStore, "get", count_tile_reads(log)))
            compute = {"client": client}
        else:
            monkeypatch.setattr(ZarrStore, "get", count_tile_reads(log))
            compute = {"workers": 0}
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(fit, ["a", "b"], [0, 100], ["memory"] * 2, [barrier] * 2))
        fit("uncached", 0, "disk", threading.Barrier(1))

    reads = Counter(line.rpartition("/")[2] for line in log.read_text().splitlines())
    assert (reads["a"], reads["b"]) == (0, 0)
    assert reads["uncached"] >= 100  # Ten tiles in each of ten passes, so reads are being counted.
