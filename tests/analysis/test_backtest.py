"""Judging a model on later bags than it was fitted to."""

import numpy as np
import pandas as pd
import pytest

from distreg_dask import DistregWarning, InputError, SlicedWasserstein, Study
from distreg_dask.artifacts import catalogs, models
from distreg_dask.core.labels import periods
from distreg_storage import ZarrStore
from tests.commands import attempt, refusal
from tests.examples import event_log

DAILY = {"bag": "shop", "time": "at", "window": "1d"}
SLICED = SlicedWasserstein(n_directions=1, n_quantiles=8)


def filled(folder, events, labels, **options):
    study = Study(folder, workers=0)
    study.add(events, targets=labels, **{"target": "y", **DAILY, **options})
    return study


def drifting(seed):
    """Return events that tell only the day, and labels that wander from day to day."""
    events, labels = event_log(80, seed=seed)
    walk = np.random.default_rng(seed).normal(size=80).cumsum()
    events["x"] = events.x / 20 + (events["at"] - labels.day[0]).dt.days
    return events, labels.assign(y=walk[(labels.day - labels.day[0]).dt.days])


def held_out(study):
    store = ZarrStore.at(study.location)
    keys = models.load(store, None).held_out["bag_keys"]
    return np.isin(catalogs.load(store).bag_keys, keys)


@pytest.mark.parametrize("solver", [{}, {"landmarks": 100}, {"solver": "local"}], ids=str)
def test_a_fit_is_judged_on_its_latest_days(solver, tmp_path):
    study = filled(tmp_path, *event_log(80))
    assert study.fit(SLICED, **solver).held_out["y"]["r2"] > 0.5
    times, held = study.bags()["at"], held_out(study)
    assert times[held].min() > times[~held].max()
    assert 0.2 <= held.mean() < 0.25


def test_knowing_the_day_is_no_skill(tmp_path):
    study = filled(tmp_path, *drifting(0))
    assert study.fit(SLICED).held_out["y"]["r2"] < 0.3
    forward = study.evaluate(SLICED).scores["y"]["model"]["rmse"]
    with pytest.warns(DistregWarning, match="These folds ignore time"):
        assert (
            3 * study.evaluate(SLICED, group="shop", folds=2).scores["y"]["model"]["rmse"] < forward
        )


@pytest.mark.parametrize(
    ("classify", "settings"),
    [(False, {}), (True, {"embedding": SLICED, "class_weight": "balanced"})],
)
def test_no_fold_sees_a_later_row_or_label(classify, settings, tmp_path):
    """Each fold predicts as it did when all that is later, or lies in its gap, is poisoned."""
    events, labels = event_log(40)
    events["kind"] = np.where(events.x > 1, "large", "small")
    labels["y"] = np.where(labels.y > 2, "high", "low") if classify else labels.y

    def predictions(name, events, labels):
        output, asked = tmp_path / f"{name}.parquet", {"horizon": "8d", "gap": "2d", "folds": 3}
        result = filled(tmp_path / name, events, labels).evaluate(
            output=output, **asked, **settings
        )
        assert (
            result.design == "a backtest of 3 folds of 8 days from 2024-03-17, with a gap of 2 days"
        )
        table = pd.read_parquet(output).drop(columns="y_actual").set_index("bag").sort_index()
        return table, {period["start"]: period for period in result.over_time["y"]}

    clean, _ = predictions("clean", events, labels)
    for fold in ("2024-03-17", "2024-03-25"):
        start, day = pd.Timestamp(fold), pd.Timedelta("1D")
        unseen = (events["at"] >= start - 2 * day) & ~events["at"].between(start, start + 8 * day)
        poisoned = events.assign(
            x=events.x.mask(unseen, 1e4 * events.x**2), kind=events.kind.mask(unseen, "new")
        )
        wrong = labels.y.mask(labels.day >= start - 2 * day, "high" if classify else 1e3 - labels.y)
        table, _ = predictions(fold, poisoned, labels.assign(y=wrong))
        own = clean.fold == fold
        assert own.sum() == 32
        pd.testing.assert_frame_equal(table[own], clean[own], atol=1e-9, rtol=0)
        assert not table[clean.fold > fold].equals(clean[clean.fold > fold])


def test_a_backtest_embeds_each_bag_once_and_shows_the_error_over_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    events, labels = event_log(60)
    labels.loc[labels.day >= "2024-04-26", "y"] += 5
    study = filled("study", events, labels)
    result = study.evaluate(SLICED, output="folds.csv")
    assert (result.n_bags, len(result.folds), result.computed["bags_embedded"]) == (120, 5, 240)
    table = pd.read_csv("folds.csv")
    for period in result.over_time["y"]:
        rows = table[table["at"] >= period["start"]].sort_values("at")[: period["n_bags"]]
        rmse = np.mean((rows.y - rows.y_actual) ** 2) ** 0.5
        assert period["error"]["model"] == pytest.approx(rmse)
    assert result.over_time["y"][-1]["error"]["model"] > 4
    assert study.evaluate(SLICED, horizon="7d", folds=2).computed["bags_embedded"] == 240

    status, out, _ = attempt("evaluate study --backtest --folds 1 --embedding mean --plot e.png")
    assert (status, "Error over time:" in out) == (0, True)
    assert (tmp_path / "e.png").read_bytes().startswith(b"\x89PNG")
    study.fit(SLICED)
    study.report("report.html")
    assert "A backtest of 5 folds from 2024-03-31" in (tmp_path / "report.html").read_text()


def test_with_groups_too_the_newest_groups_are_held_out(tmp_path):
    events, labels = event_log(60)
    visits = (labels.day - labels.day[0]).dt.days + labels.shop.str[1].astype(int)
    labels["patient"] = labels.shop + "-" + (visits // 4).astype(str)
    study = filled(tmp_path / "study", events, labels, group="patient")
    study.fit(SLICED)
    bags, held = study.bags(), held_out(study)
    first = bags.groupby("patient")["at"].transform("min")
    assert first[held].min() >= first[~held].max()
    assert not set(bags.patient[held]) & set(bags.patient[~held])
    study.evaluate(SLICED, folds=2, output=tmp_path / "folds.csv")
    table = pd.read_csv(tmp_path / "folds.csv").merge(bags.assign(first=first), on="bag")
    assert (table["first"] >= table.fold).all()
    with pytest.raises(InputError, match="only the bags of a shop that is new"):
        filled(tmp_path / "shops", events, labels, group="shop").evaluate(SLICED)


def test_a_later_copy_of_a_bag_is_not_held_out_from_it(tmp_path):
    events, labels = event_log(30)
    labels["y"] = np.random.default_rng(0).normal(size=len(labels))
    later, copied = pd.Timedelta("30D"), "shop != 's0'"
    own_events, own_labels = (table.query("shop == 's0'") for table in event_log(30, seed=1))
    new_events = pd.concat([events.query(copied), own_events])
    new_labels = pd.concat([labels.query(copied), own_labels.assign(y=own_labels.y.values[::-1])])
    events = pd.concat([events, new_events.assign(at=new_events["at"] + later)])
    labels = pd.concat([labels, new_labels.assign(day=new_labels.day + later)])
    study = filled(tmp_path, events, labels)
    with pytest.warns(DistregWarning, match="The points of 90 labelled bags are those of another"):
        assert study.fit(SLICED, ridge=1e-6).held_out["y"]["r2"] < 0.1
    assert study.evaluate(SLICED, folds=1).n_bags == 30


def test_a_part_of_the_id_that_looks_like_a_group_is_named(tmp_path):
    events, labels = event_log(4, 20)
    study = filled(tmp_path, events, labels.assign(y=labels.groupby("shop").y.transform("first")))
    with pytest.warns(DistregWarning, match="'shop' looks like a group.*will have other values"):
        study.fit(SLICED)


@pytest.mark.parametrize("days", [1, 2, 3])
def test_a_young_study_and_a_new_target_can_be_fitted(days, tmp_path):
    events, labels = event_log(days, 20)
    labels["z"] = labels.y.where(labels.day == labels.day.max())
    labels["kind"] = pd.Series(np.where(labels.y > 2, "a", "b")).where(labels.z.notna())
    study = filled(tmp_path, events, labels, target=["y", "z", "kind"])
    assert study.fit(SLICED).n_bags == 20 * days
    table = study.predict(interval=0.8)
    assert np.isfinite(table[["y_lower", "z_lower", "kind_p_a"]].to_numpy()).all()


def test_a_backtest_that_cannot_be_made_says_why(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    events, labels = event_log(10)
    filled("study", events, labels)
    assert "Shorten any --horizon" in refusal("evaluate study --horizon 30d")
    assert "with its unit" in refusal("evaluate study --gap 3")
    assert "Leave out --group" in refusal("evaluate study --backtest --group shop")
    Study("plain").add(events.assign(y=events.shop), bag="shop", target="y", ignore="at")
    assert "--time COLUMN" in refusal("evaluate plain --backtest")


def test_a_stray_time_does_not_merge_the_periods_of_the_rest():
    times = np.r_[0, 86_400 * np.arange(19_000, 19_300)]
    numbers = periods(times, 64)
    assert 32 <= numbers.max() < 64
    assert (np.diff(numbers) >= 0).all()
