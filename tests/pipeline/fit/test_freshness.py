"""Frozen choices are made again after a material change, and only then."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from distreg_dask import InputError, SlicedWasserstein, Study
from distreg_dask.artifacts import catalogs, shards
from distreg_dask.config import Config
from tests.commands import distreg, refusal
from tests.compatibility.test_release import unpack
from tests.examples import files_of, gaussian_bags, long_table
from tests.upkeep.corruption import flip_bit

BAGS, Y = gaussian_bags(160, sizes=(15, 30))
TABLE = long_table(BAGS[:60], y=Y[:60])
SLICED = SlicedWasserstein(n_directions=6, n_quantiles=6)
QUICK = {"effort": 0.2}
FIXED = {"kernel": "gaussian", "length_scale": 1.0, "ridge": 1e-3}


def study_of(folder, table=TABLE):
    study = Study(folder, workers=0)
    study.add(table, target="y")
    return study


def choices(result):
    return [result.settings[key] for key in ("views", "kernel", "length_scale", "ridge")]


def with_cell(column, value):
    """Return the table with a value in one point or, for the label, in one bag."""
    rows = TABLE["bag"] == "b7" if column == "y" else TABLE.index == 100
    return TABLE.assign(**{column: TABLE[column].mask(rows, value)})


MISJOINED = long_table(BAGS[:60], y=np.roll(Y[:60], 1))
FAULTS = {
    "misjoined labels": (MISJOINED, "the target 'y' has changed for 60 of 60 bags", False),
    "a label of -9999": (with_cell("y", -9999), "the target 'y' has changed for 1 of", False),
    "a point of 999999": (with_cell("x1", 999999), "'x1' has a standard deviation of 1.", True),
    "a constant column": (TABLE.assign(x1=0.1), "'x1' was constant", True),
    "misjoined points": (
        TABLE.assign(x1=np.roll(TABLE["x1"], 500), x2=np.roll(TABLE["x2"], 500)),
        "60 of the 60 labelled bags are new or have other points",
        True,
    ),
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A study that never saw bad data, and its fit."""
    study = study_of(tmp_path_factory.mktemp("sound"))
    return study, study.fit(SLICED, **QUICK)


def assert_as_sound(study, result, sound):
    assert result.held_out["y"]["r2"] == pytest.approx(sound[1].held_out["y"]["r2"], abs=1e-3)
    assert result.held_out["y"]["r2"] > 0.6
    mended, expected = (each.predict(BAGS[100:])["y"] for each in (study, sound[0]))
    np.testing.assert_allclose(mended, expected, atol=1e-2)


@pytest.mark.parametrize("fault", FAULTS)
def test_mending_the_data_mends_the_model(tmp_path, sound, fault):
    table, reason, in_points = FAULTS[fault]
    study = study_of(tmp_path, table)
    study.fit(SLICED, **QUICK)
    study.add(TABLE, replace=True)
    study.gc(keep=1)

    before = files_of(study)
    plan = study.plan(SLICED, **QUICK)
    assert files_of(study) == before
    assert ("survey" in plan.stages, "search" in plan.stages) == (in_points, True)

    result = study.fit(SLICED, **QUICK)
    assert reason in result.notes[0]
    assert result.notes == plan.notes
    assert [bool(result.computed[key]) for key in ("bags_embedded", "tiles")] == [in_points] * 2
    assert_as_sound(study, result, sound)
    again = study.fit(SLICED, **QUICK)
    assert (again.created, again.notes) == (False, [])


@pytest.mark.parametrize("column", ["y", "x1"])
def test_removing_the_bad_bag_is_mending_too(tmp_path, column):
    table = with_cell(column, -9999)
    study = study_of(tmp_path, table)
    study.fit(SLICED, **QUICK)
    study.remove(table["bag"][table[column].idxmin()])
    result = study.fit(SLICED, **QUICK)
    assert f"{column!r} has a standard deviation of" in result.notes[0]
    assert result.held_out["y"]["r2"] > 0.6


def test_views_that_bad_labels_chose_are_chosen_again(tmp_path):
    few = TABLE["bag"].isin(BAGS.ids[:30])
    study = study_of(tmp_path / "mended", MISJOINED[few])
    study.fit(**QUICK)
    study.add(TABLE[few], replace=True)
    result, fresh = study.fit(**QUICK), study_of(tmp_path / "fresh", TABLE[few]).fit(**QUICK)
    assert result.notes[0].startswith("Choosing the settings again")
    assert result.settings["views"] == pytest.approx(fresh.settings["views"], rel=1e-3)


def test_misjoined_classes_and_a_mended_covariate_count(tmp_path):
    study = study_of(tmp_path, MISJOINED.assign(y=np.where(MISJOINED["y"] > 1.2, "a", "b")))
    ages = pd.DataFrame({"bag": BAGS.ids[:60], "age": np.arange(60.0)})
    study.add(targets=ages.replace(7.0, 999999.0), covariate="age")
    study.fit(SLICED, **QUICK)
    study.add(targets=ages, covariate="age")
    assert "the covariate 'age' has changed for 1 of" in study.fit(SLICED, **QUICK).notes[0]
    study.add(targets=ages[["bag"]].assign(y=np.where(Y[:60] > 1.2, "a", "b")))
    assert "the target 'y' has changed" in study.fit(SLICED, **QUICK).notes[0]


def test_a_rolling_window_is_chosen_again_once_half_of_it_is_new(tmp_path):
    def window(start, stop):
        drift = 1 + np.repeat(np.arange(start, stop), BAGS.sizes[start:stop]) / 60
        table = long_table(BAGS[start:stop], y=Y[start:stop])
        return table.assign(x1=table["x1"] * drift, y=table["y"] * drift)

    study, embedded = study_of(tmp_path / "rolling", window(0, 60)), []
    study.fit(SLICED, **QUICK)
    for start in (0, 10, 20):
        study.remove(BAGS.ids[start : start + 10].tolist())
        study.add(window(start + 60, start + 70))
        embedded.append((result := study.fit(SLICED, **QUICK)).computed["bags_embedded"])
    assert embedded == [10, 10, 60]
    assert "30 of the 60 labelled bags are new" in result.notes[0]
    fresh = study_of(tmp_path / "fresh", window(30, 90)).fit(SLICED, **QUICK)
    assert result.held_out["y"]["rmse"] == pytest.approx(fresh.held_out["y"]["rmse"], rel=1e-3)


def test_small_changes_read_only_their_own_points(tmp_path, monkeypatch):
    study, read, ids = study_of(tmp_path), shards.Selection.read, set()
    first = study.fit(SLICED, **QUICK)

    def noting(selection, store):
        ids.update(selection.ids)
        return read(selection, store)

    def refit():
        study.gc(keep=1)
        ids.clear()
        result = study.fit(SLICED, **QUICK)
        assert (choices(result), result.notes) == (choices(first), [])
        return ids

    monkeypatch.setattr(shards.Selection, "read", noting)
    study.add(long_table(BAGS[60:63], y=Y[60:63]))
    assert refit() == {"b60", "b61", "b62"}
    study.remove("b0", "b61")
    study.add(targets=pd.DataFrame({"bag": ["b1", "b2"], "y": [Y[1] + 1, -9999]}))
    assert refit() == set()
    study.add(long_table(BAGS[63:64], y=Y[63:64]).assign(x1=999999))
    assert refit() == {"b63"}
    study.gc(keep=1)
    assert len(list(tmp_path.glob("evidence/*/zarr.json"))) == 2


def test_bags_that_all_grow_a_little_keep_their_choices(tmp_path):
    study = study_of(tmp_path)
    first = study.fit(SLICED, **QUICK)
    study.add(TABLE.groupby("bag").head(2).assign(x2=0.5), append=True)
    assert choices(study.fit(SLICED, **QUICK)) == choices(first)


def test_targets_of_different_bags_take_turns_without_choosing_again(tmp_path):
    study = study_of(tmp_path, TABLE[TABLE["bag"].isin(BAGS.ids[:30])])
    study.add(long_table(BAGS[30:60]))
    study.add(targets=pd.DataFrame({"bag": BAGS.ids[30:60], "z": Y[30:60]}), target="z")
    results = [study.fit(SLICED, target=name, **QUICK) for name in "yzyz"]
    assert [result.computed["bags_embedded"] for result in results] == [60, 0, 0, 0]
    assert [result.notes for result in results] == [[]] * 4


def test_damaged_evidence_is_made_up_for(tmp_path, sound):
    study = study_of(tmp_path, with_cell("x1", 999999))
    study.fit(SLICED, **QUICK)
    for pattern in ("*/bags.id/c/0", "*/measured/c/0"):
        flip_bit(min((tmp_path / "evidence").glob(pattern)))
    study.add(TABLE, replace=True)
    with pytest.warns(UserWarning, match="computed again"):
        assert_as_sound(study, study.fit(SLICED, **QUICK), sound)
    assert study.verify().ok


def test_a_study_of_the_release_is_protected_from_its_last_model_on(tmp_path):
    folder, study, expected = unpack("landmarks", tmp_path)
    labels = pd.read_csv(folder / "rows.csv").groupby("bag", as_index=False)["y"].first()
    study.add(targets=labels.assign(y=np.roll(labels["y"], 3)))
    result = study.fit(**expected["fit"], **QUICK)
    assert "the target 'y' has changed for 40 of 40 bags" in result.notes[0]
    assert result.computed["bags_embedded"] == 0
    more = pd.read_csv(folder / "rows.csv").query("bag < 'b010'")
    study.add(more.assign(bag="new " + more["bag"], u=1000 * more["u"]))
    assert "the column 'u' has moved" in study.fit(**expected["fit"], **QUICK).notes[0]


class TestRetune:
    @pytest.fixture
    def wait(self, monkeypatch):
        def until(days):
            time = (datetime.now(UTC) + timedelta(days=days)).isoformat(timespec="seconds")
            monkeypatch.setattr(catalogs, "now", lambda: time)

        return until

    def test_it_needs_both_age_and_changed_data(self, tmp_path, wait):
        study = study_of(tmp_path)
        study.fit(SLICED, **FIXED)
        wait(31)
        assert not study.fit(SLICED, retune="30d", **FIXED).created
        study.add(long_table(BAGS[60:62], y=Y[60:62]))
        assert study.fit(SLICED, retune="5w", **FIXED).computed["bags_embedded"] == 2
        due = study.fit(SLICED, retune="30d", **FIXED)
        assert "31 days went by, and retune is 30 days" in due.notes[0]
        assert due.computed["bags_embedded"] == 62
        study.add(long_table(BAGS[62:64], y=Y[62:64]))
        assert study.fit(SLICED, retune="30d", **FIXED).computed["bags_embedded"] == 2
        with pytest.raises(InputError, match=r"regression\.retune is '30', but should be a time"):
            study.fit(SLICED, retune="30")

    def test_a_scheduled_run_with_nothing_new_notices_that_it_is_due(self, tmp_path, wait):
        data = {"study": tmp_path / "study", "files": tmp_path / "*.csv", "target": "y"}
        embedding = {"name": "sliced", "n_directions": 6}
        regression = {**FIXED, "retune": "30d"}
        config = Config.load(None, {"data": data, "embedding": embedding, "regression": regression})
        study = Study(config.study, workers=0)
        for name, rows in {"a.csv": slice(0, 60), "b.csv": slice(60, 63)}.items():
            long_table(BAGS[rows], y=Y[rows]).to_csv(tmp_path / name, index=False)
            assert study.refresh(config).fit.notes == []
        wait(31)
        due = study.refresh(config)
        assert (due.model, "retune is 30 days" in due.fit.notes[0]) == (3, True)
        wait(70)
        assert not study.refresh(config).fit.created


class TestLike:
    @pytest.fixture
    def study(self, tmp_path):
        study = study_of(tmp_path, TABLE[TABLE["bag"].isin(BAGS.ids[:20])])
        embedding = SlicedWasserstein(directions=np.eye(1), n_quantiles=5)
        study.fit(embedding, ignore="x2", range=(0, 2), **FIXED)
        return study

    def test_it_repeats_what_was_asked_and_other_settings_override_it(self, study):
        assert not study.fit(like=1).created
        assert not study.fit("sliced", like=1).created
        assert "survey" not in study.plan(like=1).stages
        changed = study.fit(like=1, ridge=0.5, n_quantiles=3).settings
        assert (changed["ridge"], changed["kernel"]) == (0.5, "gaussian")
        assert study.embeddings().shape == (20, 3)
        automatic = study.fit("auto", like=1)
        assert (automatic.settings["embedding"], automatic.notes) == ("auto", [])
        assert study.settings().embedding.ignore == ("x2",)

    def test_flags_override_it(self, study):
        fit = f"fit {study.location} --like"
        assert not distreg(f"{fit} 1")["created"]
        assert "survey" not in distreg(f"{fit} 1 --dry-run")["stages"]
        changed = distreg(f"{fit} 1 --ridge 0.5 --set embedding.n_quantiles=3")["settings"]
        assert (changed["ridge"], changed["length_scale"]) == (0.5, 1.0)
        assert study.embeddings().shape == (20, 3)
        assert "There is no model 9" in refusal(f"{fit} 9")

    def test_a_fit_without_flags_says_that_the_model_changes_kind(self, study):
        result = distreg(f"fit {study.location}")
        assert result["settings"]["embedding"] == "auto"
        assert all(text in result["notes"][0] for text in ("sliced", "changes kind", "--like 1"))
        assert study.fit().notes == []
