"""A run keeps to its memory, and does no work twice to get there."""

import json
import subprocess
import sys
import time
import tracemalloc
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest

from distreg_dask import Bags, InputError, MeanEmbedding, Sinkhorn, SlicedWasserstein, Study
from distreg_dask.pipeline.gram import plan
from distreg_dask.runtime.budget import bag_bytes
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_storage import ZarrStore
from tests.examples import files_of

SLICED = SlicedWasserstein(n_directions=6, n_quantiles=6)
FIXED = {"kernel": "gaussian", "length_scale": 1.0, "ridge": 1e-3}


class TestMemoryBudget:
    """8,000 bags, whose Gram matrix takes 512 MB in float64."""

    @pytest.fixture(scope="class")
    @classmethod
    def large(cls, tmp_path_factory):
        study = Study(tmp_path_factory.mktemp("large") / "study")
        study.simulate("modes", 8000, 10)
        return study

    @pytest.mark.parametrize(("memory", "gram"), [("200MB", "auto"), ("700MB", "memory")])
    def test_what_cannot_fit_is_refused_before_any_work(self, large, memory, gram):
        before = files_of(large)
        with pytest.raises(InputError, match=r"estimated \d+.*--memory"):
            Study(large.location, workers=0, memory=memory).fit(
                SLICED, gram=gram, precision="float64"
            )
        assert files_of(large) == before

    def test_a_fit_stays_within_a_budget_that_cannot_hold_its_tiles(self, large):
        flags = "--embedding sliced --kernel gaussian --length-scale 2 --ridge 1e-4"
        flags += " --workers 0 --memory 700MB --json"
        extra = ["--set", "embedding.n_directions=6", "--set", "regression.precision=float64"]
        command = [
            sys.executable,
            "-m",
            "distreg_dask",
            "fit",
            large.location,
            *flags.split(),
            *extra,
        ]
        peak = 0
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, psutil.Process(process.pid).memory_info().rss)
                time.sleep(0.02)
            result = json.load(process.stdout)
        assert (result["settings"]["gram"], result["solver"]["converged"]) == ("disk", True)
        assert 100e6 < peak < 700e6


class TestLongBag:
    """One bag of two million weighted points, some of them weightless, among a few short ones."""

    SIZES, DIM = np.array([2_000_000, *[50] * 9]), 8

    @pytest.fixture(scope="class")
    @classmethod
    def study(cls, tmp_path_factory):
        rng = np.random.default_rng(0)
        points = [rng.normal(size=(size, cls.DIM)) for size in cls.SIZES]
        bags = Bags.from_arrays(points, [rng.integers(0, 30, size) for size in cls.SIZES])
        study = Study(tmp_path_factory.mktemp("long") / "study", workers=0)
        study.add(bags, targets=pd.DataFrame({"bag": bags.ids, "y": np.arange(10.0)}))
        return study

    @pytest.mark.parametrize(
        "embedding", [SLICED, MeanEmbedding(n_features=16), Sinkhorn(n_reference=4)], ids=repr
    )
    def test_it_takes_no_more_than_the_plan_allows(self, study, embedding):
        tracemalloc.start()
        try:
            study.fit(embedding, **FIXED)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        allowed = bag_bytes(ThreadExecutor(slots=1), self.SIZES, 8 * (self.DIM + 1), self.DIM)
        assert allowed / 2 < peak < allowed

    def test_it_is_refused_if_it_cannot_fit(self, study):
        with pytest.raises(InputError, match=r"estimated \d+.*--memory"):
            Study(study.location, workers=0, memory="700MB").fit(SLICED, **FIXED)


@pytest.mark.parametrize(("gram", "rereads"), [("memory", False), ("disk", True)])
def test_a_new_tile_that_fits_in_memory_is_not_read_back(tmp_path, monkeypatch, gram, rereads):
    study, keys, get = Study(tmp_path / "study", workers=0), [], ZarrStore.get

    def noting(store, key, *arguments, **options):
        keys.append(key)
        return get(store, key, *arguments, **options)

    monkeypatch.setattr(ZarrStore, "get", noting)
    study.simulate("modes", 60, 20)
    assert study.fit(SLICED, **FIXED, gram=gram, block_size=16).computed["tiles"] == 10
    assert any(key.startswith("tiles/") for key in keys) == rereads


@pytest.mark.parametrize("count", [8_000, 20_000, 100_000])
@pytest.mark.parametrize("memory", [700_000_000, 4_000_000_000])
def test_the_preconditioners_rank_takes_no_process_past_its_budget(count, memory):
    worker = SimpleNamespace(slots=2, processes=2, remote=True, memory=memory)
    planned = plan.GramPlan.of(None, worker, plan.GramShape(count, 512, 2048, "float32"), "auto")
    assert planned.driver_peak < memory
    assert planned.preconditioner.max_rank * planned.preconditioner.row_bytes < planned.room
    assert 32 < planned.preconditioner.rank <= planned.preconditioner.max_rank
