import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import r2_score

from distreg_dask import Study
from distreg_dask.cli import execute
from distreg_dask.core.embeddings import Sinkhorn
from distreg_dask.core.labels import Labels
from distreg_dask.core.metrics.advice import CurveGrid
from distreg_dask.core.metrics.curves import explained_share
from distreg_dask.core.sinkhorn.failures import UnconvergedBags
from distreg_dask.pipeline.fit import learning_curves as stage


def frame_of(sizes, noise, label_noise=0.0, seed=0):
    """Bags whose label is their centre, which points reveal at the rate noise / √size."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=len(sizes))
    labels = centres + label_noise * rng.normal(size=len(sizes))
    bag = np.repeat(np.arange(len(sizes)), sizes)
    x = centres[bag] + noise * rng.normal(size=len(bag))
    return pd.DataFrame({"bag": bag.astype(str), "x": x, "y": labels[bag]})


def study_of(folder, frame, target="y", **options):
    study = Study(folder / "study", workers=0)
    study.add(frame, bag="bag", target=target, **options)
    return study


def test_the_sufficient_size_is_where_the_known_loss_falls_below_a_hundredth(tmp_path):
    advice = study_of(tmp_path, frame_of([1024] * 300, noise=1)).advise("location")
    # Cutting to N points loses 1/(N + 1) − 1/1025: 0.014 at 64, and 0.007 at 128.
    assert advice.sufficient_points == 128
    for cell in advice.curve:
        if cell["bags"] == 300:
            expected = cell["points"] / (cell["points"] + 1)
            assert cell["score"] == pytest.approx(expected, abs=3 * cell["se"])
    assert "max_points = 128" in advice.sentences[1]


def test_small_noisy_bags_need_more_points(tmp_path):
    advice = study_of(tmp_path, frame_of([16] * 300, noise=4)).advise("location")
    assert advice.sufficient_points is None
    assert "still rises" in advice.sentences[1]
    assert advice.sentences[-1].startswith("More points in each bag should help more")
    assert advice.gains["points"]["gain"] == pytest.approx(1 / 2 - 1 / 3, abs=0.09)


def test_a_wiggly_target_on_precise_bags_needs_more_bags(tmp_path):
    frame = frame_of([8] * 200, noise=1e-4).assign(y=lambda rows: np.sin(25 * rows.y))
    advice = study_of(tmp_path, frame).advise("location", length_scale=0.1)
    assert advice.sufficient_points == 1
    assert advice.sentences[-1] == "More bags should help more than more points."


def test_a_few_large_bags_do_not_hide_that_the_small_ones_need_points(tmp_path):
    advice = study_of(tmp_path, frame_of([8] * 290 + [2000] * 10, noise=3)).advise("location")
    assert advice.sufficient_points is None
    assert advice.gains["points"]["gain"] > 0.05


def test_rows_of_zero_weight_and_a_set_limit_change_nothing(tmp_path):
    frame = frame_of([8] * 50, noise=2).assign(w=1.0)
    padded = pd.concat([frame, *(frame.assign(x=shift, w=0.0) for shift in range(7))])
    plain = study_of(tmp_path / "plain", frame, weight="w").advise("location")
    advice = study_of(tmp_path / "padded", padded, weight="w").advise("location", max_points=2)
    assert [cell["points"] for cell in advice.curve] == [cell["points"] for cell in plain.curve]
    assert advice.curve[-4:] == [pytest.approx(cell, abs=1e-4) for cell in plain.curve[-4:]]


def test_labels_that_are_noise_make_no_size_sufficient(tmp_path):
    advice = study_of(tmp_path, frame_of([32] * 100, 1, label_noise=1e6)).advise("location")
    assert advice.sufficient_points is None
    assert "not clearly better than a constant" in advice.sentences[1]


def test_the_whole_bags_cell_is_leave_one_out_by_scikit_learn(tmp_path):
    frame = frame_of([5] * 30, noise=1)
    fixed = {"kernel": "gaussian", "length_scale": 2.0, "ridge": 0.01, "fit_intercept": False}
    advice = study_of(tmp_path, frame).advise("location", standardize=False, **fixed)
    means = frame.groupby("bag").mean()
    x, y = means[["x"]].to_numpy(), means.y.to_numpy()
    ridge = KernelRidge(alpha=29 * 0.01, kernel="rbf", gamma=1 / 4)
    predicted = [
        ridge.fit(np.delete(x, bag, 0), np.delete(y, bag)).predict(x[[bag]])[0] for bag in range(30)
    ]
    assert advice.curve[-1]["score"] == pytest.approx(r2_score(y, predicted), abs=1e-8)


def test_standard_errors_match_the_spread_over_fresh_samples():
    rng, scores, differences = np.random.default_rng(0), [], []
    for _ in range(500):
        y, error, extra = rng.normal(size=(3, 400, 1))
        labels = Labels.of({"y": y[:, 0]}, "regress")
        scores.append(explained_share(labels, y + error / 2))
        differences.append(scores[-1] - explained_share(labels, y + error / 2 + extra / 10))
    for results in (scores, differences):
        spread = np.std([result.value for result in results])
        assert np.mean([result.se for result in results]) == pytest.approx(spread, rel=0.1)


@pytest.mark.filterwarnings("ignore:Target 'rare' is empty")
def test_classes_gaps_and_ragged_bags_under_the_automatic_embedding(tmp_path):
    frame = frame_of(np.arange(60) % 30 + 1, noise=0.5)
    frame["side"] = np.where(frame.y > 0, "right", "left")
    frame["rare"] = frame.y.where(frame.bag.astype(int) < 9)
    frame["colour"] = np.where(frame.x > 1, "red", "blue")
    advice = study_of(tmp_path, frame, ["y", "side", "rare"]).advise()
    assert advice.metric == "mean R² and Brier skill"
    assert advice.curve[-1]["score"] > max(0.4, advice.curve[0]["score"])
    assert json.loads(json.dumps(asdict(advice), allow_nan=False)) == asdict(advice)


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        (frame_of([1] * 40, noise=0.1), "too small to cut"),
        (frame_of([9] * 2, noise=0.1), "too few to advise on"),
        (frame_of([9] * 20, noise=0.1).assign(y=1.0), "No target differs"),
    ],
)
def test_the_advice_says_why_nothing_could_be_measured(tmp_path, frame, words):
    advice = study_of(tmp_path, frame).advise()
    assert advice.sufficient_points is None
    assert advice.gains["points"] is None
    assert words in " ".join(advice.sentences)


def test_sinkhorn_may_fail_only_where_it_was_named(tmp_path, monkeypatch):
    def never_converges(self, bags, state):
        raise UnconvergedBags(bags.ids[:1], 0.1, 1000)

    monkeypatch.setattr(Sinkhorn, "transform", never_converges)
    study = study_of(tmp_path, frame_of([4] * 30, noise=0.1))
    assert study.advise().curve[-1]["score"] > 0.8
    with pytest.raises(UnconvergedBags):
        study.advise("sinkhorn")


def test_the_grid_keeps_to_its_budget():
    grid = CurveGrid.of(np.full(1000, 1_000_000), n_labelled=10**6, budget=1 << 24)
    assert grid.truncated
    assert grid.sizes == (32, 64, 128, 256, 512, 1024, 2048, 4096, 16384)


def test_advice_ignores_row_order_and_is_stored_until_the_labels_change(tmp_path, monkeypatch):
    frame = frame_of([12] * 40, noise=1)
    study = study_of(tmp_path / "first", frame)
    advice = study.advise("sliced")
    shuffled = study_of(tmp_path / "second", frame.sample(frac=1, random_state=0)).advise("sliced")
    assert shuffled.curve == [pytest.approx(cell, abs=1e-4) for cell in advice.curve]

    with monkeypatch.context() as patch:
        patch.delattr(stage, "_measure")
        assert study.advise("sliced") == advice
    (document,) = (tmp_path / "first/study/analyses").glob("advice-*.json")
    document.write_text("{")
    assert study.advise("sliced") == advice
    study.remove("0")
    assert study.advise("sliced").curve[-1]["bags"] == 39


def test_the_command_prints_a_table_or_json(tmp_path, capsys):
    study = study_of(tmp_path, frame_of([12] * 40, noise=1))
    assert execute(["advise", study.location, "--embedding", "mean", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert {cell["points"] for cell in result["curve"]} == {1, 2, 4, 8, 12}
    assert execute(["advise", study.location, "--embedding", "mean"]) == 0
    text = capsys.readouterr().out
    assert f"{result['curve'][0]['score']:.3f}" in text
    assert text.endswith(result["sentences"][-1] + "\n")
