"""The populations that are planted are found first, and no accident is called stable."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.explain import MARKERS, cohort, read_cells
from distreg_dask import Study
from distreg_dask.pipeline.explain import populations
from tests.commands import attempt, distreg

SMOOTH = {"embedding": "mean", "n_features": 128, "kernel": "gaussian"}


def patients(count=40, size=200, seed=0):
    """Return cells of which a share y, in percent, is bright in <b> and dim in c."""
    rng = np.random.default_rng(seed)
    y = rng.uniform(0, 10, count).repeat(size)
    planted = np.tile(np.arange(size) + 0.5, count) < y * size / 100
    values = rng.normal(size=(len(y), 4)) + np.outer(planted, [0, 6, -5, 0])
    table = pd.DataFrame(values * [1, 10, 1, 1] + [0, 100, 0, 0], columns=["a", "<b>", "c", "d"])
    return table.assign(bag=np.arange(len(y)) // size, y=y)


def fitted(folder, table, **settings):
    study = Study(folder / "study", workers=0)
    study.add(table, target="y", ignore=[name for name in table if name == "CellType"])
    study.fit(**settings)
    return study


def test_a_population_is_described_in_the_users_units_and_shown_in_the_report(tmp_path):
    study = fitted(tmp_path, patients(), **SMOOTH)
    first = distreg(f"explain {study.location} -o {tmp_path}/out.csv")["populations"][0]
    assert sorted(first["name"].split(", ")) == ["<b> high", "c low"]
    means = {trait["column"]: (trait["mean"], trait["overall"]) for trait in first["traits"]}
    assert means["<b>"] == pytest.approx((160, 103), abs=2)
    assert (first["share_high"], first["share_low"]) == pytest.approx((0.075, 0.025), abs=0.01)
    assert first["influence"] == pytest.approx(
        100, rel=0.15
    )  # Each hundredth of the weight adds 1.
    assert (first["folds"], first["folds_found"], first["stable"]) == (5, 5, True)

    study.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt; high" in page
    assert "<b>" not in page
    assert "5 of 5<small>stable" in page
    assert "Influence describes the model, not a cause" in page


def test_populations_with_the_same_traits_get_different_names(tmp_path, monkeypatch):
    monkeypatch.setattr(populations, "_MOST_COLUMNS", 1)
    table = patients()
    is_planted = table["c"] < -2.5
    table["a"] += 6 * is_planted * np.resize([1, -1], len(table))
    table["<b>"] += 200 * is_planted
    names = [each.name for each in fitted(tmp_path, table, **SMOOTH).populations(folds=0)]
    assert len(set(names)) == len(names)
    assert f"{names[0]} (2)" in names


def test_files_are_tested_only_on_request_and_one_sided_ones_are_warned_of(tmp_path):
    study, new = fitted(tmp_path, patients(), **SMOOTH), patients(12, seed=1)
    assert {each.stable for each in study.populations(new)} == {None}
    assert study.populations(new, folds=2)[0].stable
    new[new.y > 7].to_csv(tmp_path / "high.csv", index=False)
    _, out, err = attempt(f"explain {study.location} {tmp_path}/high.csv -o {tmp_path}/out.csv")
    assert "not tested" in out
    assert "all predicted high" in " ".join(err.split())


def test_too_few_bags_leave_stability_open(tmp_path):
    study = fitted(tmp_path, patients(14), **SMOOTH)
    assert "too few bags to tell" in attempt(f"explain {study.location} -o {tmp_path}/out.csv")[1]


def test_a_category_and_a_study_too_small_to_test(tmp_path):
    kinds = ["odd"] * 3 + ["even"] * 7 + ["even"] * 10
    table = pd.DataFrame({"bag": np.arange(20) // 10, "kind": kinds, "y": [1.0] * 10 + [0.0] * 10})
    study = fitted(tmp_path, table, embedding="location", kernel="linear")
    with pytest.warns(match="stability cannot be tested"):
        first = study.populations()[0]
    assert (first.name, first.stable) == ("kind=odd", None)
    assert (first.share_high, first.share_low) == pytest.approx((0.3, 0))


@pytest.mark.parametrize("kind", ["MAST", "NEUT", "BCELL"])
def test_one_percent_of_real_cells_are_ranked_first_and_named(tmp_path, real_data, kind):
    cells = read_cells(real_data)
    study = fitted(tmp_path, cohort(cells, kind, 60, 1000, seed=0))
    new = cohort(cells, kind, 20, 1000, seed=1)
    is_ill, influence = new.y == "ill", study.explain(new).y_influence_ill
    assert roc_auc_score(new.CellType[is_ill] == kind, influence[is_ill]) >= 0.97
    assert study.explain(new, by="CellType").CellType[0] == kind
    first = study.populations(folds=3)[0]
    assert (first.of_class, first.traits[0].column, first.stable) == ("ill", MARKERS[kind], True)


def test_with_shuffled_labels_no_population_is_stable(tmp_path, real_data):
    table = cohort(read_cells(real_data), "MAST", 60, 1000, seed=0)
    labels = np.random.default_rng(0).permutation(table.y.to_numpy()[::1000])
    found = fitted(tmp_path, table.assign(y=labels.repeat(1000))).populations()
    assert {each.stable for each in found} == {False}
