"""Workers read the input and write the output, and give what one process gives."""

import os
from contextlib import contextmanager

import duckdb
import numpy as np
import pandas as pd
import pyarrow.dataset
import pytest
from distributed.comm import tcp

from distreg_dask import InputError, Monitor, Study
from distreg_dask.config import Config
from distreg_dask.pipeline.predict import batches
from distreg_dask.pipeline.predict.driver import predict_with_file
from distreg_dask.readers import Schema
from tests.commands import distreg, refusal
from tests.services import FIXED, long_table
from tests.world import files_in

BAGS, POINTS = 24, 8000
SLICED = {"n_directions": 2, "n_quantiles": 4, **FIXED}
# The driver and a worker each find their own working folder at this path.
ONLY_HERE = "/proc/self/cwd"


class Notes(Monitor):
    def __init__(self):
        self.notes, self.titles = [], []

    def note(self, text):
        self.notes.append(text)

    def progress(self, title, total):
        self.titles.append(title)
        return super().progress(title, total)


@contextmanager
def counting_bytes_sent():
    """Count all that this process, which holds the client and the scheduler, sends to anyone."""
    sizes, to_frames = [], tcp.to_frames

    async def counted(*arguments, **options):
        frames = await to_frames(*arguments, **options)
        sizes.append(sum(memoryview(frame).nbytes for frame in frames))
        return frames

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tcp, "to_frames", counted)
        yield sizes


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A fitted study, its model file, and its bags in files of several kinds."""
    folder = tmp_path_factory.mktemp("site")
    table = long_table(0, BAGS, points=POINTS)
    table["half"] = np.where(table["x1"] > 0, "upper", "lower")
    table.to_parquet(folder / "together.parquet", row_group_size=int(2.5 * POINTS))
    (folder / "days").mkdir()
    for day in range(8):
        table[day::8].to_parquet(folder / f"days/{day}.parquet")
    study = Study(folder / "study", workers=0)
    study.add(table, target="y", ignore="half")
    study.add(table[table["bag"] == "b3"][::2], replace=True)  # So the shards are out of order.
    study.fit("sliced", **SLICED)
    study.export(folder / "model.zip")
    return folder


@pytest.fixture(autouse=True)
def small_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_POINTS", 1)
    monkeypatch.chdir(tmp_path)


def assert_same(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=1e-9)


@pytest.mark.filterwarnings("ignore:The subgroups of 'b3'")
@pytest.mark.parametrize(
    ("model", "files", "by"),
    [
        ("study", None, None),
        ("study", None, "half"),
        ("study", "together.parquet", None),
        ("study", "days/*.parquet", "half"),
        ("model.zip", "together.parquet", "half"),
        ("model.zip", "days/*.parquet", None),
    ],
)
def test_no_points_travel_and_the_parts_are_one_table_in_order(site, client, model, files, by):
    sources, monitor = [site / files] if files else [], Notes()
    expected = Study(site / "study", workers=0).predict(sources, by=by)
    before = files_in(site)
    with counting_bytes_sent() as sent:
        if model == "study":
            with Study(site / model, client=client, progress=monitor) as study:
                result = study.write_predictions(sources, output="out/", by=by)
        else:
            where, asked = {"scheduler": client.scheduler.address}, {"output": "out/", "by": by}
            result = predict_with_file(site / model, sources, monitor, where, **asked).result
    assert 10_000 < sum(sent) < BAGS * POINTS * 16 / 5
    assert [note for note in monitor.notes if "in_training" not in note] == []
    assert ("Shuffling" in monitor.titles) == (files == "days/*.parquet")
    assert files_in(site) == before
    assert result.n_predictions == len(expected) == BAGS * (2 if by else 1)
    assert len([name for name in os.listdir("out") if name.startswith("part-")]) > 1 or not by
    assert_same(pd.read_parquet("out"), expected)
    assert_same(pyarrow.dataset.dataset("out").to_table().to_pandas(), expected)
    assert_same(duckdb.sql("from 'out/*.parquet'").df(), expected)


def test_bags_come_in_the_order_of_the_input_or_of_the_study(site):
    study, names = Study(site / "study", workers=0), [f"b{number}" for number in range(BAGS)]
    assert study.predict(site / "days")["bag"].tolist() == names
    own = study.predict(by="half")["bag"].tolist()
    assert own[::2] == own[1::2] == [*names[:3], *names[4:], "b3"]


def test_the_frame_and_single_files_come_from_the_workers_too(site, client):
    expected = Study(site / "study", workers=0).predict(site / "together.parquet", interval=0.8)
    with Study(site / "study", client=client) as study:
        assert_same(study.predict(site / "together.parquet", interval=0.8, output="a/"), expected)
        study.write_predictions(site / "together.parquet", interval=0.8, output="b.csv")
    assert_same(pd.read_parquet("a"), expected)
    assert_same(pd.read_csv("b.csv"), expected)


@pytest.mark.skipif(not os.path.isdir(ONLY_HERE), reason="needs Linux's /proc")
@pytest.mark.parametrize("hidden", ["model.zip", "together.parquet", "out"])
def test_the_driver_does_what_the_workers_cannot_see_and_says_so(site, client, hidden):
    expected = Study(site / "study", workers=0).predict(site / "together.parquet")
    for name in ("model.zip", "together.parquet"):
        os.link(site / name, name)
    model, file, out = (
        f"{ONLY_HERE if name == hidden else os.getcwd()}/{name}"
        for name in ("model.zip", "together.parquet", "out")
    )
    monitor, where = Notes(), {"scheduler": client.scheduler.address}
    monitor.warn = monitor.note
    with counting_bytes_sent() as sent:
        predict_with_file(model, [file], monitor, where, output=out)
    assert sum(sent) < BAGS * POINTS * 16 / 5
    assert "this process" in " ".join(monitor.notes)
    assert_same(pd.read_parquet("out"), expected)


def test_a_failed_prediction_leaves_the_earlier_parts_and_a_new_one_replaces_them_all(site):
    line = f"predict {site}/study"
    assert distreg(f"{line} {site}/together.parquet -o out/")["n_predictions"] == BAGS
    before = files_in("out")
    pd.DataFrame({"bag": ["a"], "x1": [1.0]}).to_csv("bad.csv", index=False)
    assert "x2" in refusal(f"{line} bad.csv -o out/")
    assert "one of the files to predict" in refusal(f"{line} out/part-00000000.parquet -o out/")
    assert "one of the files" in refusal(f"{line} bad.csv -o file://{os.getcwd()}/bad.csv")
    assert "one of the files" in refusal(f"{line} {site}/days --targets bad.csv -o bad.csv")
    assert "Parquet parts" in refusal(f"{line} --output=-")
    assert "did not write" in refusal(f"{line} -o {site}/days/")
    assert "Parquet parts" in refusal(f"{line} -o out.zarr")
    assert files_in("out") == before
    assert distreg(f"{line} --unlabelled -o out")["n_predictions"] == 0
    empty = pd.read_parquet("out")
    assert (len(empty), list(empty)) == (0, ["bag", "y", "n_points", "model", "unusual"])


def test_flagged_bags_are_counted_across_the_parts(site):
    long_table(100, 8, shift=50.0).to_csv("far.csv", index=False)
    result = Study(site / "study", workers=0).write_predictions("far.csv", output="out/")
    assert (result.n_flagged, result.flagged) == (8, [f"b{number}" for number in range(100, 105)])


def test_a_scheduled_run_keeps_a_folder_of_parts_up_to_date_on_the_workers(client, tmp_path):
    long_table(0, 12).to_parquet("train.parquet")
    os.mkdir("new")
    long_table(50, BAGS, points=POINTS).to_parquet("new/a.parquet", row_group_size=4 * POINTS)
    sections = {
        "data": {"study": "study", "files": "train.parquet", "target": "y"},
        "embedding": {"name": "sliced", "n_directions": 2, "n_quantiles": 4},
        "regression": FIXED,
        "predict": {"files": "new/**/*.parquet", "output": "new/scores.d/"},
    }
    config = Config.load(None, sections)
    with Study("study", client=client) as study:
        with counting_bytes_sent() as sent:
            assert study.refresh(config).predict.written
        assert sum(sent) < BAGS * POINTS * 16 / 5
        idle = study.refresh(config)
        assert (idle.predict.written, idle.skipped_files) == (False, [])
        os.remove("new/scores.d/part-00000000.parquet")
        assert study.refresh(config).predict.written
        os.truncate("new/scores.d/part-00000000.parquet", 0)
        assert study.refresh(config).predict.written
    assert_same(pd.read_parquet("new/scores.d"), Study("study", workers=0).predict("new/a.parquet"))
    with pytest.raises(InputError, match="Parquet parts"):
        Config.load(None, {"predict": {"output": "scores.d"}})


def test_batches_keep_blocks_of_input_whole_unless_those_are_far_too_large():
    sizes, places = np.full(20, 10), np.repeat([0, 1, 2, 3, 4], [1, 1, 3, 12, 3])
    cuts = batches.cut(sizes, Schema(numeric=("x",)), 10, places)
    assert [rows.stop for rows in cuts] == [2, 5, 7, 9, 11, 13, 15, 17, 20]
