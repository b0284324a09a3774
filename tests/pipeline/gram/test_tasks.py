"""What the tasks of a solve are sent, and the preconditioner that the workers hold."""

import pickle
from functools import reduce

import numpy as np
import pytest

from distreg_dask import SlicedWasserstein, Study
from distreg_dask.core.solver import preconditioners
from distreg_dask.pipeline.gram import exact, factor, plan
from distreg_dask.runtime import cache, provider
from distreg_dask.runtime.executor import ThreadExecutor
from tests.examples import gaussian_bags, kernel_matrix, long_table, relative_error

BAGS, Y = gaussian_bags(400)
SLICED = SlicedWasserstein(n_directions=6, n_quantiles=6)
FIXED = {"kernel": "gaussian", "length_scale": 2.0, "ridge": 1e-6, "block_size": 50}
LOW_RANK = {"preconditioner_rank": 128}


@pytest.fixture
def blocked(monkeypatch):
    """Have even a small study's preconditioner of low rank, and held by the workers."""
    monkeypatch.setattr(preconditioners, "_MOST_DIRECT_BAGS", 0)
    monkeypatch.setattr(plan, "_FEW_BAGS", 0)


def fitted(folder, compute=None, **settings):
    study = Study(folder, **compute or {"workers": 0})
    study.add(long_table(BAGS, y=Y), target="y")
    return study, study.fit(SLICED, **FIXED | settings)


def error_against_a_dense_solve(study, kernel="gaussian"):
    vectors, labels = study.embeddings().compute(), study.predict()
    matrix = kernel_matrix(kernel, 2, vectors, vectors)
    centred = Y[[list(BAGS.ids).index(bag) for bag in labels["bag"]]] - Y.mean()
    expected = Y.mean() + matrix @ np.linalg.solve(matrix + 400e-6 * np.eye(400), centred)
    return relative_error(labels["y"], expected, Y)


@pytest.fixture(scope="module")
def iterations(tmp_path_factory):
    """Those of a solve whose preconditioner is one array in the driver."""
    return fitted(tmp_path_factory.mktemp("dense"), **LOW_RANK)[1].solver["iterations"]


def test_the_workers_preconditioner_is_as_good_as_the_drivers(
    tmp_path, client, iterations, blocked
):
    study, result = fitted(tmp_path, {"client": client}, **LOW_RANK)
    assert abs(result.solver["iterations"] - iterations) <= 2
    assert error_against_a_dense_solve(study) < 1e-5


@pytest.mark.parametrize("lost_at", [4, 9, 13])
def test_workers_that_have_lost_the_preconditioner_make_it_again(
    tmp_path, client, iterations, blocked, monkeypatch, lost_at
):
    def forgetful(self, *arguments, **options):
        calls.append(self.revision)
        if len(calls) == lost_at:
            client.run(lambda: cache._runs.clear())
        return original(self, *arguments, **options)

    calls, original = [], factor.BlockedFactor._map
    monkeypatch.setattr(factor.BlockedFactor, "_map", forgetful)
    study, result = fitted(tmp_path, {"client": client}, **LOW_RANK)
    assert calls[-1] == 4 + 1  # The four batches of pivots, and one loss.
    assert abs(result.solver["iterations"] - iterations) <= 2
    assert error_against_a_dense_solve(study) < 1e-5


@pytest.mark.parametrize("gram", ["memory", "disk", "recompute"])
def test_neighbourhoods_found_by_the_workers_save_passes(tmp_path, client, blocked, gram):
    rough = {"kernel": "matern32", "gram": gram}
    plain = fitted(tmp_path / "plain", **rough, preconditioner_rank=256)[1].solver
    study, result = fitted(tmp_path / "helped", {"client": client}, **rough)
    assert result.solver["passes"] == result.solver["iterations"] + 3  # Two find the neighbours.
    assert result.solver["iterations"] < 0.8 * plain["iterations"]
    assert error_against_a_dense_solve(study, "matern32") < 1e-5


def test_a_small_study_is_solved_by_one_factorisation(tmp_path, client):
    study, result = fitted(tmp_path, {"client": client})
    assert (result.solver["iterations"], result.solver["passes"]) == (1, 3)
    assert error_against_a_dense_solve(study) < 1e-5


@pytest.mark.parametrize(("kernel", "is_factorised"), [("linear", False), ("matern32", True)])
def test_a_larger_study_is_factorised_only_if_it_is_hard(
    tmp_path, monkeypatch, kernel, is_factorised
):
    monkeypatch.setattr(exact, "QUICK_TO_FACTORISE", 100)
    solver = fitted(tmp_path, kernel=kernel)[1].solver
    gathered_the_matrix = solver["passes"] == solver["iterations"] + 2
    assert gathered_the_matrix == is_factorised


class Recording(ThreadExecutor):
    """Sixteen slots, whose tasks and results are pickled and kept."""

    def __init__(self):
        super().__init__(memory=10**10, slots=16)
        self.passes = []

    def reduce(self, function, items, combine, affinity=()):
        results = [pickle.dumps(function(item)) for item in items]
        if function.func.__name__ == "_run_pass_task":
            self.passes.append((items, results))
        return reduce(combine, map(pickle.loads, results))


@pytest.fixture
def recording(monkeypatch):
    executor = Recording()
    monkeypatch.setattr(provider.ExecutorProvider, "get", lambda *_, **__: executor)
    return executor


def test_a_task_of_a_pass_carries_only_the_blocks_of_its_tiles(tmp_path, recording):
    fitted(tmp_path, block_size=25, ridge=1e-2)
    tasks, _ = recording.passes[-1]
    for tiles, pairs, vectors in tasks:
        assert set(tiles.gram.blocks) == set(vectors) == {b for pair in pairs for b in pair}
        assert not hasattr(tiles.gram, "layout")
    assert len(tasks) == 16
    assert np.mean([len(vectors) for _, _, vectors in tasks]) < 16 / 2


def test_a_pass_on_landmarks_moves_a_bit_for_each_bag(tmp_path, recording):
    fitted(tmp_path, landmarks=16, block_size=48, ridge=1e-2)
    tasks, _ = recording.passes[-1]
    sent = {block: own[0] for _, _, inputs in tasks for block, own in inputs.items()}
    assert sum(bits.shape[1] for bits in sent.values()) == 400 / 8
