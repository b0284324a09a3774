"""Many columns or categories stay within the memory budget, or are refused before it is taken."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from sklearn.metrics import euclidean_distances

from distreg_dask import Bags, InputError, SlicedWasserstein, Study
from distreg_dask.core import encoder
from distreg_dask.core.embeddings import Location
from distreg_dask.readers import limits
from tests.examples import dense_predictions

pytestmark = pytest.mark.filterwarnings("ignore:These columns are used as features")

FIXED = {"kernel": "gaussian", "length_scale": 1.0, "ridge": 1e-3}

# The peak that getrusage gives a child includes its parent's.
ADD_EACH = """
import pathlib, sys
from distreg_dask.cli import execute
assert all(execute(["add", f"{n}.study", n, "--memory", "700MB"]) == 0 for n in sys.argv[1:])
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def categorical(sizes, categories):
    owners = np.repeat(np.arange(len(sizes)), sizes)
    kinds = np.char.add("k", (np.arange(len(owners)) % categories).astype(str))
    return pd.DataFrame({"bag": owners, "kind": kinds, "y": np.sin(owners)})


def refusal_peak(work, message):
    def refused():
        with pytest.raises(InputError, match=message):
            work()

    return peak_of(refused)


@pytest.mark.parametrize("method", ["fit", "plan", "evaluate", "advise"])
def test_a_long_bag_of_many_categories_is_refused_before_it_is_encoded(tmp_path, method):
    study = Study(tmp_path, workers=0, memory="1GB")
    study.add(categorical([30_000, *[10] * 29], 5000), target="y")
    message = r"estimated \d.*--memory.*'kind' with --ignore.*5,000 categories.*30,000 points"
    assert refusal_peak(lambda: getattr(study, method)("sliced"), message) < 200e6


def test_short_bags_of_many_categories_are_refused_before_they_are_sampled(tmp_path):
    study = Study(tmp_path, workers=0, memory="800MB")
    study.add(categorical([100] * 100, 10_000), target="y")
    assert refusal_peak(lambda: study.fit("sliced"), "to sample points of 10,000 columns") < 100e6


def test_wide_embeddings_are_made_and_scored_a_group_at_a_time(tmp_path, monkeypatch):
    study, table = Study(tmp_path, workers=0), categorical([150] * 20, 3000)
    study.add(table, target="y")
    study.fit(Location(), **FIXED)
    new = categorical([1] * 2000, 3000).drop(columns="y").assign(bag=lambda f: f["bag"] + 20)
    whole, results = study.predict(new), []
    monkeypatch.setattr(encoder, "_GROUP_BYTES", 1 << 20)
    assert peak_of(lambda: results.append(study.predict(new))) < 2000 * 3000 * 8
    pd.testing.assert_frame_equal(results[0], whole)

    labelled = categorical([1] * 800, 3000).assign(bag=new["bag"])
    study.add(labelled)
    study.fit(Location(), **FIXED)
    every = pd.concat([table, labelled])
    shares = pd.crosstab(every["bag"], every["kind"], normalize="index").to_numpy()
    matrix, y = (
        np.exp(-euclidean_distances(shares, squared=True)),
        every.groupby("bag")["y"].first(),
    )
    expected = dense_predictions(matrix, matrix, y.to_numpy(), FIXED["ridge"])
    np.testing.assert_allclose(study.predict()["y"], expected, atol=1e-6)


def test_a_search_that_could_not_hold_its_embeddings_is_refused(tmp_path):
    study = Study(tmp_path, workers=0, memory="700MB")
    study.simulate("modes", 64, 10)
    embedding = SlicedWasserstein(n_directions=256, n_quantiles=1024)
    assert refusal_peak(lambda: study.fit(embedding), "to compare the embeddings of 64") < 350e6


def test_a_bag_that_cannot_be_held_is_refused_before_it_is_stored(tmp_path):
    bags = Bags.from_arrays([np.zeros((70_000, 100), np.float32), np.ones((5, 100), np.float32)])
    with pytest.raises(InputError, match=r"estimated \d.*70,000 points of bag '0'.*--memory"):
        Study(tmp_path, memory="400MB").add(bags)
    assert not list(tmp_path.glob("shards/*"))


def write_both(table, folder, **options):
    pyarrow.parquet.write_table(table, folder / "t.parquet", **options)
    with pa.ipc.new_file(folder / "t.arrow", table.schema) as writer:
        writer.write_table(table, options.get("row_group_size"))
    return ["t.parquet", "t.arrow"]


def test_columns_that_are_read_in_strips_give_the_same_bags(tmp_path, monkeypatch):
    frame = categorical([7] * 20, 5).assign(**{f"x{j}": np.arange(140.0) * j for j in range(9)})
    frame["kind"] = frame["kind"].astype("category")
    study = Study(tmp_path / "study")
    study.add(frame, target="y")
    monkeypatch.setattr(limits, "batch_rows", lambda *_: 16)
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 0)
    monkeypatch.setattr(limits, "STRIP_BYTES", 1000)
    for name in write_both(pa.table(frame), tmp_path, row_group_size=60):
        assert study.add(tmp_path / name).unchanged == 20


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_adding_a_wide_file_stays_within_the_budget(tmp_path):
    rng, rows = np.random.default_rng(0), 16_000
    columns = {f"x{j}": rng.random(rows) for j in range(1500)}
    table = pa.table({"bag": np.arange(rows) // 100, **columns})
    names = write_both(table, tmp_path, use_dictionary=False, compression=None)
    command = [sys.executable, "-c", ADD_EACH, *names]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 1024 * int(done.stdout.split()[-1]) < 700e6
