"""The record of runs, and outputs that keep what was served."""

import html
import re
from datetime import UTC, datetime

import pandas as pd
import pytest

from distreg_dask import InputError
from distreg_dask.artifacts import history
from distreg_dask.refresh import gate
from tests.commands import attempt, distreg
from tests.refresh.scheduled_site import base_names
from tests.upkeep.corruption import truncate

pytestmark = pytest.mark.filterwarnings("ignore::distreg_dask.errors.DistregWarning")
CHECKS = {"max_rmse": 1.5}
MARKUP = "<img src=x>$\\frac$.csv"


def test_the_history_and_the_report_show_every_run_and_decision(site):
    started = datetime.now(UTC).replace(microsecond=0)
    site.deliver("good.csv", 40, 10)
    good = site.run(CHECKS, predict={"output": "out.csv"})
    site.run(CHECKS)
    site.deliver(MARKUP, 50, 10, factor=10)
    bad = site.run(CHECKS)
    site.study.reject()
    with pytest.raises(InputError):
        site.run(CHECKS, regression={"target": "z"})

    _, *runs = distreg(f"history {site.path}")["runs"]
    assert [
        (e["run"], e["command"], e["outcome"], e["idle"], base_names(e["files"])) for e in runs
    ] == [
        (2, "run", "ok", False, ["good.csv"]),
        (3, "run", "ok", True, []),
        (4, "run", "breach", False, [MARKUP]),
        (5, "reject", "ok", False, [MARKUP]),
        (6, "run", "failed", False, []),
    ]
    assert [(e["fitted"], e["model"]) for e in runs] == [(2, 2), *[(None, 2)] * 4]
    assert started <= datetime.fromisoformat(runs[0]["time"]) <= datetime.now(UTC)
    assert runs[0]["review"]["scores"]["y"]["rmse"] == good.review.scores["y"]["rmse"]
    assert (runs[0]["changes"]["added"], runs[0]["output"]) == (10, good.predict.output)
    assert (runs[2]["breaches"], runs[3]["changes"]["removed"]) == (bad.breaches, 10)
    assert "no target 'z'" in runs[4]["error"]
    text = attempt(f"history {site.path} --last 3")[1]
    assert bad.breaches[0] in text
    assert "good.csv" not in text

    site.study.report(site.folder / "report.html")
    section = (site.folder / "report.html").read_text().partition('<section id="runs">')[2]
    assert re.findall(r'<img src="data:image/png[^>]* alt="([^"]*)"', section) == [
        "Live RMSE: y, over time",
        "Distance of the new bags, over time",
    ]
    assert "<img src=x>" not in section
    assert bad.breaches[0] in html.unescape(section)


def test_a_run_that_is_killed_leaves_what_it_took_in_and_serves_nothing(site, monkeypatch):
    def kill(*arguments):
        raise KeyboardInterrupt

    site.deliver("day.csv", 40, 10)
    with monkeypatch.context() as patch:
        patch.setattr(gate, "serve", kill)
        with pytest.raises(KeyboardInterrupt):
            site.run(CHECKS)
    killed = site.study.history().runs[-1]
    assert (killed.outcome, base_names(killed.files), site.study.status().in_service) == (
        "unfinished",
        ["day.csv"],
        1,
    )
    result = site.run(CHECKS)
    assert (result.run, result.model, result.fit.created) == (3, 2, False)
    assert not site.study.history().runs[-1].idle


def test_idle_runs_do_not_grow_the_study(site, monkeypatch):
    monkeypatch.setattr(history, "IDLE_ENTRIES_KEPT", 2)
    counts = []
    for _ in range(6):
        site.run(CHECKS)
        counts.append(len(list(site.path.rglob("*"))))
    assert counts[2] == counts[-1]
    assert [entry.run for entry in site.study.history().runs] == [1, 6, 7]


def test_a_damaged_entry_hides_no_other_and_is_collected(site):
    site.run(CHECKS)
    truncate(site.path / "history/00000001.json")
    assert [entry.run for entry in site.study.history().runs] == [2]
    assert [damage.key for damage in site.study.verify().damaged] == ["history/00000001.json"]
    site.study.gc()
    assert site.study.verify().ok


def test_dated_outputs_keep_what_was_served_and_are_never_taken_in(site):
    predict = {"output": "inbox/{date}_{run}_{model}_{other}.csv"}
    first, idle = (site.run({}, predict=predict).predict for _ in range(2))
    assert (first.written, idle.written, idle.output) == (True, False, first.output)
    site.deliver("day.csv", 40, 5)
    site.run({}, predict=predict)
    result = site.run({}, predict=predict)
    assert (result.skipped_files, result.breaches, result.add.n_bags) == ([], [], 45)

    dates = {entry.run: entry.time[:10] for entry in site.study.history().runs}
    served = {path.name: pd.read_csv(path)["model"].tolist() for path in site.folder.glob("*/*_*")}
    assert served == {
        f"{dates[2]}_2_1_{{other}}.csv": [1] * 40,
        f"{dates[4]}_4_2_{{other}}.csv": [2] * 45,
    }
