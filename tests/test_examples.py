"""The worked examples: the commands in each README run, and find what it says they do."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

from distreg_dask import Study
from tests.commands import distreg

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs an example's commands in a copy of it, and gives the result of each by verb and line."""
    monkeypatch.chdir(tmp_path)

    def run(name):
        for pattern in ("*.py", "*.toml"):
            for file in (EXAMPLES / name).glob(pattern):
                shutil.copy(file, tmp_path)
        blocks = re.findall("```sh\n(.*?)```", (EXAMPLES / name / "README.md").read_text(), re.S)
        results = {}
        for line in "".join(blocks).splitlines():
            program, arguments = line.split(maxsplit=1)
            if program == "python":
                monkeypatch.setattr(sys, "argv", arguments.split())
                runpy.run_path(sys.argv[0], run_name="__main__")
            elif line == "distreg run config.toml":  # The same steps, without a Prefect server.
                results["run"] = Study("study").refresh("config.toml")
            else:
                assert program == "distreg"
                results[arguments.split()[0]] = results[arguments] = distreg(arguments)
        return results

    return run


def test_cytometry(follow, capsys):
    result = (results := follow("cytometry"))["evaluate"]
    scores = result["scores"]["diagnosis"]
    assert scores["model"]["accuracy"] >= 0.9
    assert scores["bag_mean"]["accuracy"] < 0.7
    found = {entry["name"]: entry for entry in result["importance"]["diagnosis"]}
    for marker in ("CD34", "CD117"):
        assert found[marker]["joint"] > 0.7 * found[marker]["importance"] > 0.2
    assert abs(found["CD45"]["importance"]) < 0.1
    predicted, truth = pd.read_csv("diagnoses.csv"), pd.read_csv("truth.csv")
    assert predicted.diagnosis.tolist() == truth.diagnosis.tolist()

    first = results["explain study -o influences.csv"]["populations"][0]
    assert sorted(first["name"].split(", ")) == ["CD117 high", "CD34 high"]
    assert (first["of_class"], first["stable"]) == ("ill", True)
    types = pd.read_csv("types.csv", index_col="type").diagnosis_mean_influence_ill
    assert types.index[0] == types.idxmax() == "blast"
    assert re.search(rf"blast +{types.max():.2f}", capsys.readouterr().out)
    assert Path("influence.png").exists()


def test_ecological_inference_works_for_one_vote_and_fails_for_the_other(follow, capsys):
    scores = (results := follow("ecological"))["evaluate"]["scores"]
    assert min(scores[vote]["model"]["r2"] for vote in ("library", "stadium")) > 0.75
    gaps = map(float, re.findall(r"[+-]\d\.\d+", capsys.readouterr().out))
    library, stadium, additive_library, additive_stadium, true_library, true_stadium = gaps
    assert additive_library == pytest.approx(true_library, abs=0.02)
    assert library == pytest.approx(true_library, abs=0.06)
    assert true_stadium == 0
    assert min(stadium, additive_stadium) > 0.15
    assert pd.read_csv("additive.csv").extrapolation.all()
    assert len(pd.read_csv("generations.csv")) > 3 * 120
    stable = {(p["target"], p["name"]) for p in results["explain"]["populations"] if p["stable"]}
    assert ("stadium", "education=degree") in stable


@pytest.mark.filterwarnings("ignore:Skipped .* of targets with no bag")
def test_flights_go_from_raw_events_to_a_backtest_and_a_rolling_study(follow):
    results = follow("flights")
    assert results["evaluate"]["comparisons"]["afternoon_delay"]["constant"]["outcome"] == "better"
    table = pd.read_csv("backtest.csv").rename(columns=lambda name: name.split("delay_")[-1])
    covered = table.actual.between(table.lower, table.upper)
    by_fifth = covered.groupby(pd.qcut(table.afternoon_delay, 5)).mean()
    assert 0.85 <= by_fifth.min() <= by_fifth.max() <= 0.95

    events = pd.read_parquet("events").query("hour < 12").dropna(subset="dep_delay")
    sizes = events.groupby([events.origin, events.carrier, events.date.astype(str)]).size()
    sizes = {"/".join(key): size for key, size in sizes.items() if key[2] >= "2013-01-03"}
    assert Study("study").bags().set_index("bag").n_points.to_dict() == sizes
    run = results["run"]
    assert (run.breaches, run.skipped_files) == ([], [])
    assert 0 < run.fit.computed["bags_embedded"] <= run.add.added < 70
    assert (pd.read_csv("predictions.csv").departure == "2013-12-28").sum() > 20
