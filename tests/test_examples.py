"""The worked examples: the commands in each README run, and find what it says they do."""

import re
import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest

from tests.commands import distreg

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs an example's commands in a copy of it, and gives the result of each by its verb."""
    monkeypatch.chdir(tmp_path)

    def run(name):
        for script in (EXAMPLES / name).glob("*.py"):
            shutil.copy(script, tmp_path)
        blocks = re.findall("```sh\n(.*?)```", (EXAMPLES / name / "README.md").read_text(), re.S)
        results = {}
        for line in "".join(blocks).splitlines():
            program, arguments = line.split(maxsplit=1)
            if program == "python":
                runpy.run_path(arguments, run_name="__main__")
            else:
                assert program == "distreg"
                results[arguments.split()[0]] = distreg(arguments)
        return results

    return run


def test_cytometry(follow):
    result = follow("cytometry")["evaluate"]
    scores = result["scores"]["diagnosis"]
    assert scores["model"]["accuracy"] >= 0.9
    assert scores["bag_mean"]["accuracy"] < 0.7
    found = {entry["name"]: entry for entry in result["importance"]["diagnosis"]}
    for marker in ("CD34", "CD117"):
        assert found[marker]["joint"] > 0.7 * found[marker]["importance"] > 0.2
    assert abs(found["CD45"]["importance"]) < 0.1
    predicted, truth = pd.read_csv("diagnoses.csv"), pd.read_csv("truth.csv")
    assert predicted.diagnosis.tolist() == truth.diagnosis.tolist()


def test_ecological_inference_works_for_one_vote_and_fails_for_the_other(follow, capsys):
    scores = follow("ecological")["evaluate"]["scores"]
    assert min(scores[vote]["model"]["r2"] for vote in ("library", "stadium")) > 0.75
    gaps = map(float, re.findall(r"[+-]\d\.\d+", capsys.readouterr().out))
    library, stadium, true_library, true_stadium = gaps
    assert library == pytest.approx(true_library, abs=0.06)
    assert true_stadium == 0
    assert stadium > 0.15
