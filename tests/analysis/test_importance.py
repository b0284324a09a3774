import numpy as np
import pandas as pd
import pytest

from distreg_dask import Bags, Study
from distreg_dask.analysis.importance import replace_columns


def importances(folder, frame, embedding="auto", **options):
    with Study(folder / "study") as study:
        study.add(frame, target="y", **options)
        entries = study.evaluate(embedding, folds=2, importance=True).importance["y"]
    return {entry.name: entry for entry in entries}


def test_a_correlation_is_joint_and_a_shift_is_marginal(tmp_path):
    rng = np.random.default_rng(0)
    owner = np.repeat(np.arange(160), 200)
    correlation, shift, idle = rng.uniform(-0.9, 0.9, (3, 160))[:, owner]
    first, second, third, fourth = rng.normal(size=(4, len(owner)))
    frame = pd.DataFrame(
        {
            "bag": owner,
            "left": first,
            "right": correlation * first + np.sqrt(1 - correlation**2) * second,
            "shifted": third + shift / 2,
            "idle": fourth + idle / 2,
            "y": correlation + shift,
        }
    )
    found = importances(tmp_path, frame, "sliced")
    # Each term is half of the variance. Losing a term adds a half, and a wrong one adds two halves.
    for name in ("left", "right"):
        assert found[name].importance == pytest.approx(0.5, abs=0.2)
        assert found[name].joint == pytest.approx(0.5, abs=0.2)
    assert found["shifted"].importance == pytest.approx(1, abs=0.3)
    for nothing in (found["shifted"].joint, found["idle"].importance, found["idle"].joint):
        assert abs(nothing) < 0.05
    assert found["sliced"].importance == pytest.approx(2, abs=0.5)


def test_weights_categories_and_covariates(tmp_path):
    """Every bag has the same points, so only their weights can tell."""
    rng = np.random.default_rng(0)
    cells = pd.MultiIndex.from_product([range(100), ["a", "b"], ["u", "v"]])
    frame = cells.to_frame(index=False, name=["bag", "used", "idle"])
    used, idle, age, height = rng.uniform(0.1, 0.9, (4, 100))[:, frame.bag]
    weights = np.where(frame.used == "a", used, 1 - used) * np.where(
        frame.idle == "u", idle, 1 - idle
    )
    frame = frame.assign(w=weights / 10, age=age, height=height, y=used + age)
    frame = frame.loc[frame.index.repeat(10)]
    found = importances(tmp_path, frame, weight="w", covariate=["age", "height"])
    assert (found["used"].kind, found["age"].kind) == ("column", "covariate")
    for name in ("used", "age", "covariates"):
        assert found[name].importance == pytest.approx(1, abs=0.35)
    for nothing in (found["idle"].importance, found["height"].importance, found["used"].joint):
        assert abs(nothing) < 0.05


def test_wide_data_is_permuted_in_groups_of_neighbouring_columns(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(24, 201))).add_prefix("x")
    frame.loc[:, "x2"] *= 100
    frame = frame.assign(bag=range(24), y=frame.x2)
    with Study(tmp_path / "study") as study:
        study.add(frame, target="y")
        result = study.evaluate(
            "sliced", folds=2, importance=True, standardize=False, n_directions=8, kernel="linear"
        )
    names = [entry.name for entry in result.importance["y"] if entry.kind == "column"]
    assert (names[0], len(names)) == ("x2 to x3", 101)


def test_a_replaced_column_takes_the_other_bag_s_distribution_and_the_rest_stay():
    rng = np.random.default_rng(0)
    bags = Bags.from_frame(
        pd.DataFrame(rng.normal(size=(600, 2)), columns=["a", "b"]).assign(
            bag=np.repeat([0, 1], [200, 400])
        )
    )
    shuffled = replace_columns(bags, bags, ["a"], rng)
    for before, after in zip(bags, shuffled, strict=True):
        np.testing.assert_array_equal(np.sort(after[:, 0]), np.sort(before[:, 0]))
        np.testing.assert_array_equal(after[:, 1], before[:, 1])
        assert np.mean(after[:, 0] == before[:, 0]) < 0.05

    rows = {"bag": [0, 0, 0, 1], "a": [1.0, 2, 3, 4], "b": 0.0, "w": [3, 0, 1, 5]}
    taken = replace_columns(bags, Bags.from_frame(pd.DataFrame(rows), weight="w"), ["a"], rng)
    assert np.bincount(taken[0][:, 0].astype(int)).tolist() == [0, 150, 0, 50]
    assert (taken[1][:, 0] == 4).all()
