"""Points that are mostly zero are stored without their zeros, and read back as they were."""

import numpy as np
import pandas as pd
import pytest

from distreg_dask import Study
from distreg_dask.artifacts import catalogs, keys, shards
from distreg_storage import ZarrStore
from tests.examples import files_of


def counts(first, n_bags, rate=0.05, dtype=np.float32):
    rng = np.random.default_rng(first)
    values = np.log1p(rng.poisson(rate, (50 * n_bags, 300))).astype(dtype)
    values[60:110] = 0
    frame = pd.DataFrame(values).add_prefix("gene")
    return frame.assign(bag=np.repeat([f"b{first + i}" for i in range(n_bags)], 50))


def assert_holds(study, frame):
    store = ZarrStore.at(study.location)
    catalog = catalogs.load(store)
    for row in range(len(catalog)):
        expected = frame[frame.bag == catalog.ids[row]].drop(columns="bag").to_numpy()
        found = shards.read(store, catalog, np.array([row])).points
        assert sorted(found.tolist()) == sorted(expected.tolist())
    assert sorted(catalog.ids) == sorted(set(frame.bag))


@pytest.mark.parametrize(
    ("rate", "dtype", "limits"),
    [(0.05, np.float32, (0, 0.1)), (0, np.float64, (0, 0.02)), (1, np.float32, (1, 1.1))],
)
def test_the_disk_holds_only_the_values_that_are_not_zero(rate, dtype, limits, tmp_path):
    frame, study = counts(0, 20, rate, dtype), Study(tmp_path, workers=0)
    study.add(frame, bag="bag")
    stored = sum(len(data) for path, data in files_of(study).items() if keys.SHARDS in path.parts)
    assert limits[0] < stored / (1000 * 300 * np.dtype(dtype).itemsize) < limits[1]
    assert_holds(study, frame)


def test_sparse_and_dense_shards_are_compacted_together(tmp_path):
    frames, study = [counts(0, 6), counts(6, 2, rate=1), counts(8, 4)], Study(tmp_path, workers=0)
    for frame in frames:
        study.add(frame, bag="bag")
    study.remove(["b0", "b1", "b2", "b4"])
    study.gc()
    assert len(catalogs.load(ZarrStore.at(study.location)).shards) == 1
    assert study.verify().ok
    whole = pd.concat(frames)
    assert_holds(study, whole[~whole.bag.isin(["b0", "b1", "b2", "b4"])])


def test_compaction_sizes_a_sparse_shard_by_the_memory_that_it_needs(tmp_path):
    Study(tmp_path, workers=0).add(counts(0, 20), bag="bag")
    store = ZarrStore.at(tmp_path)
    n_points, nbytes = shards.extent(store, catalogs.load(store).shards[0])
    assert (n_points, nbytes) == (1000, pytest.approx(1000 * 300 * 4, rel=0.01))
