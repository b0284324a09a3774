"""The rows of an explanation are the input's, in its order, however the work is divided."""

import numpy as np
import pandas as pd
import pytest

from distreg_dask import Bags, DistributionRegressor, Study
from distreg_dask.pipeline.explain import rows
from distreg_dask.pipeline.predict import batches
from tests.commands import attempt, distreg, refusal
from tests.examples import event_log, gaussian_bags, long_table

BAGS, Y = gaussian_bags(30, sizes=(40, 90))
TABLE = long_table(BAGS, y=Y).sample(frac=1, random_state=0).reset_index(drop=True)
TABLE["kind"] = np.select([TABLE.x1 > 1, TABLE.x1 < -1], ["=high", "low"], "middle")
TABLE["side"] = np.where(TABLE.x2 > 0, "up", "down")
FIXED = {"n_directions": 4, "n_quantiles": 4, "kernel": "laplace", "length_scale": 2, "ridge": 1e-3}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with Study(folder / "study", workers=0) as study:
        study.add(TABLE, target="y", ignore=["kind", "side"])
        study.fit("sliced", **FIXED)
        study.export(folder / "model.zip")
    TABLE.to_csv(folder / "points.csv", index=False)
    return folder


@pytest.fixture(autouse=True)
def small_pieces(site, monkeypatch):
    monkeypatch.chdir(site)
    monkeypatch.setattr(batches, "_BATCH_POINTS", 1)
    monkeypatch.setattr(rows, "_TABLE_NUMBERS", 900)
    monkeypatch.setattr(rows, "_SORTED_BYTES", 8000)


def expected(table):
    """Explain each bag on its own, from an array."""
    model, values = DistributionRegressor.load("model.zip"), pd.Series(np.nan, table.index)
    groups = [points for _, points in table.groupby("bag")]
    found = model.explain([points[["x1", "x2"]].to_numpy() for points in groups])
    for points, own in zip(groups, found, strict=True):
        values[points.index] = own
    return values.to_numpy()


@pytest.mark.parametrize("source", ["study", "model.zip"])
@pytest.mark.parametrize("output", ["out.csv", "out.parquet", "parts/"])
def test_scattered_rows_come_back_in_order(source, output):
    result = distreg(f"explain {source} points.csv -o {output}")
    found = pd.read_csv(output) if output.endswith("csv") else pd.read_parquet(output)
    assert (result["n_rows"], result["n_bags"], result["model"]) == (len(TABLE), 30, 1)
    assert list(found) == ["bag", "row", "y_influence"]
    assert (found.bag.tolist(), found.row.tolist()) == (TABLE.bag.tolist(), [*range(len(TABLE))])
    assert found.y_influence.to_numpy() == pytest.approx(expected(TABLE), abs=1e-5)


def test_rows_that_are_left_out_keep_their_numbers_in_each_file(tmp_path):
    table = TABLE.assign(x2=TABLE.x2.mask(TABLE.index % 7 == 3))
    table[:700].to_csv(tmp_path / "a.csv", index=False)
    table[700:].to_parquet(tmp_path / "b.parquet")
    files = [tmp_path / "a.csv", tmp_path / "b.parquet"]
    with pytest.warns(match="dropped"):
        found = Study("study", workers=0).explain(files, where="x1 < 1.5", missing="drop")
    kept = table.dropna().query("x1 < 1.5")
    assert (found.row + 700 * (found.file == str(files[1]))).tolist() == kept.index.tolist()
    assert found.y_influence.to_numpy() == pytest.approx(expected(kept), abs=1e-5)


@pytest.mark.parametrize("count", [30, 1500])
@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_empty_rows_are_counted_as_pandas_counts_them(tmp_path, kind, count):
    table = TABLE[["bag", "x1", "x2"]][:count]
    table = table.mask(TABLE.index[:count].to_series().isin([0, 3, 4, 20]), axis=0)
    write = table.to_csv if kind == "csv" else table.to_excel
    write(first := tmp_path / f"first.{kind}", index=False)
    found = Study("study", workers=0).explain(first, "points.csv")
    assert found.row.tolist() == [*table.dropna().index, *range(len(TABLE))]
    assert found.bag.tolist() == [*table.bag.dropna(), *TABLE.bag]


def test_workers_number_the_portions_of_a_file_as_one_process_does(client, tmp_path, monkeypatch):
    monkeypatch.setattr("distreg_dask.readers.limits.PORTION_BYTES", 5000)
    TABLE.to_parquet(tmp_path / "points.parquet", row_group_size=100)
    found = Study("study", client=client).explain(tmp_path / "points.parquet", where="x1 < 1.5")
    kept = TABLE.query("x1 < 1.5")
    assert found.row.tolist() == kept.index.tolist()
    assert found.y_influence.to_numpy() == pytest.approx(expected(kept), abs=1e-5)


def test_a_frame_keeps_its_index():
    frame = TABLE.set_index(TABLE.index.map("p{}".format))
    found = Study("study", workers=0).explain(frame)
    assert found.index.equals(frame.index)
    assert found.y_influence.to_numpy() == pytest.approx(expected(TABLE), abs=1e-5)


def test_bags_in_memory_are_numbered_alike_with_any_options_and_in_any_company():
    study, count = Study("study", workers=0), BAGS.offsets[10]
    for options in ({}, {"missing": "drop"}):
        assert study.explain(BAGS[:10], **options).row.tolist() == [*range(count)]
    both = study.explain(BAGS[:10], BAGS[10:]).groupby("file").row.max()
    assert both.to_dict() == {"the Bags 1": count - 1, "the Bags 2": len(TABLE) - count - 1}


def test_the_studys_own_points_are_numbered_within_their_bags():
    found = Study("study", workers=0).explain().set_index(["bag", "row"]).y_influence
    places = pd.MultiIndex.from_arrays([TABLE.bag, TABLE.groupby("bag").cumcount()])
    assert found[places].to_numpy() == pytest.approx(expected(TABLE), abs=1e-5)


def test_events_in_windows(tmp_path):
    (events, labels), study = event_log(days=6), Study(tmp_path, workers=0)
    study.add(events, bag="shop", time="at", window="1d", targets=labels)
    study.fit("sliced", **FIXED)
    found = study.explain(events)
    assert found.bag.tolist() == (events.shop + "/" + events["at"].dt.strftime("%F")).tolist()
    bags = Bags.from_frame(events, bag="shop", time="at", window="1d")
    by_bag = found.groupby("bag", sort=False).y_influence.agg(list).explode().to_numpy(float)
    assert by_bag == pytest.approx(study.explain(bags).y_influence.to_numpy())


@pytest.mark.parametrize("files", [[], ["points.csv"]])
@pytest.mark.parametrize("by", [["kind"], ["kind", "side"]])
def test_sums_over_types(files, by):
    study = Study("study", workers=0)
    found = study.explain(files, by=by)
    share = 1 / TABLE.groupby("bag").bag.transform("size")
    groups = TABLE.assign(share=share / 30, weighted=expected(TABLE) * share / 30).groupby(by)
    sums = groups.agg(
        a=("weighted", "sum"), b=("share", "sum"), n=("bag", "size"), m=("bag", "nunique")
    )
    both = found.join(sums, on=by)
    assert len(both) == len(sums)
    assert both.y_influence.to_numpy() == pytest.approx(both.a, abs=1e-6)
    assert both.y_mean_influence.to_numpy() == pytest.approx(both.a / both.b, abs=1e-5)
    assert (both.n_points.tolist(), both.n_bags.tolist()) == (both.n.tolist(), both.m.tolist())
    assert both[["share", "y_share_high", "y_share_low"]].sum().tolist() == pytest.approx([1] * 3)
    assert (
        found.y_mean_influence * (found.y_share_high - found.y_share_low)
    ).is_monotonic_decreasing
    high = found[found.kind == "=high"]
    assert high.y_share_high.sum() > 2 * high.y_share_low.sum()


def test_the_types_of_one_bag_have_no_shares_on_the_other_side():
    TABLE[TABLE.bag == "b0"].to_csv("one.csv", index=False)
    first = distreg("explain study one.csv --by kind -o types.csv")["types"][0]
    assert [first["y_share_high"], first["y_share_low"]].count(None) == 1
    assert "not a cause" in attempt("explain study points.csv --by kind -o types.csv")[1]
    assert "'=high" in set(pd.read_csv("types.csv").kind)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("study points.csv -o points.csv", "Give the output another name"),
        ("study --by y -o out.csv", "names the bags or a target"),
        ("study --by knid -o out.csv", "'kind'"),
        ("study --by kind --folds 3 -o out.csv", "Give only one"),
        ("study --folds 1 -o out.csv", "Give 2 or more"),
        ("study points.csv -o out.h5ad", "Give one .h5ad file"),
        ("model.zip -o out.csv", "Give it files"),
        ("model.zip points.csv --folds 3 -o out.csv", "neither --model nor --folds"),
        ("points.csv -o out.csv", "distreg explain my-study points.csv"),
    ],
)
def test_refusals(arguments, message):
    assert message in refusal(f"explain {arguments}")
