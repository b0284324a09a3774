import json
from pathlib import Path

import pandas as pd
import pytest

from distreg_dask.cli import execute
from distreg_dask.errors import InputError
from distreg_dask.experiments import EXPERIMENTS, run_experiment
from distreg_dask.runtime.executor import ThreadExecutor

TINY = {"embedding": ["mean", "sliced"], "dim": 2, "max_modes": 10, "bags": 32, "points": [4, 8]}


@pytest.fixture(autouse=True)
def no_published_scores(monkeypatch):
    monkeypatch.delenv("DISTREG_DATA", raising=False)


class Interrupted(ThreadExecutor):
    def map(self, function, items, affinity=()):
        yield function(next(iter(items)))
        raise KeyboardInterrupt


def test_a_second_run_computes_only_what_is_missing(tmp_path):
    expected = run_experiment("modes", tmp_path / "at once", repetitions=1, **TINY)
    with pytest.raises(KeyboardInterrupt):
        run_experiment("modes", tmp_path, executor=Interrupted(), repetitions=1, **TINY)
    resumed = run_experiment("modes", tmp_path, repetitions=1, **TINY)
    assert (resumed.computed, resumed.reused) == (3, 1)
    assert resumed.summary == expected.summary

    next((tmp_path / "cells").iterdir()).write_text("{")
    extended = run_experiment("modes", tmp_path, repetitions=2, **TINY)
    assert (extended.computed, extended.reused) == (5, 3)
    assert [len(pd.read_csv(table)) for table in extended.tables] == [8, 4]
    assert Path(extended.figures[0]).read_bytes().startswith(b"\x89PNG")


def test_the_command_gives_the_same_numbers_on_dask(tmp_path, capsys):
    grid = "--embedding mean sliced --dim 2 --max-modes 10 --bags 32 --points 4 8 --repetitions 1"
    command = ["experiment", "modes", "-o", str(tmp_path / "dask"), *grid.split()]
    assert execute([*command, "--workers", "1", "--json"]) == 0
    local = run_experiment("modes", tmp_path / "local", repetitions=1, **TINY)
    printed = json.loads(capsys.readouterr().out)
    assert printed["summary"] == [pytest.approx(row) for row in local.summary]


def test_published_scores_are_found_and_compared(tmp_path, monkeypatch):
    file = tmp_path / "published/mode_counting.csv"
    file.parent.mkdir()
    header = "embedding,dim,max_modes,bags,points,explained_variance,sd"
    file.write_text(f"{header}\nmean,2,10,32,4,9,0.5\n")
    monkeypatch.setenv("DISTREG_DATA", str(tmp_path))
    result = run_experiment("modes", tmp_path, repetitions=1, **TINY)
    first, *others = result.summary
    assert first["gap"] == pytest.approx((first["explained_variance"] - 9) / 0.5)
    assert [row["gap"] for row in others] == [None] * 3
    assert "0 of 1 cell" in result.findings[-1]

    file.write_text("embedding,score\nmean,1\n")
    with pytest.raises(InputError, match=r"mode_counting\.csv cannot be read.*max_modes"):
        run_experiment("modes", tmp_path, repetitions=1, **TINY)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mode", {}, "Did you mean 'modes'"),
        ("modes", {"embedding": "slice"}, "Did you mean 'sliced'"),
        ("modes", {"points": [16, 0]}, "--points is 0"),
        ("modes", {"repetitions": 0}, "--repetitions is 0"),
        ("modes", {"published_scores": "absent.csv"}, "absent.csv cannot be read"),
        ("bias", {"bags": 8}, "has no --bags"),
        ("rates", {"published_scores": "absent.csv"}, "Leave out --published"),
    ],
)
def test_bad_requests_write_nothing(tmp_path, name, options, message):
    with pytest.raises(InputError, match=message):
        run_experiment(name, tmp_path / "out", quick=True, **options)
    assert not (tmp_path / "out").exists()


def test_an_output_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(InputError, match="is a file"):
        run_experiment("bias", tmp_path / "out", quick=True)


def test_the_full_preset_of_modes_is_the_paper_s_grid():
    assert len(EXPERIMENTS["modes"].cells(False, None, {})) == 3 * 4 * 8 * 8 * 20
