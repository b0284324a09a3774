import numpy as np
import pandas as pd
import pytest

from distreg_dask import Bags
from distreg_dask.errors import InputError
from distreg_dask.readers import as_bags

TWO = [np.zeros((2, 3)), np.ones((1, 3))]


def test_bags_from_lists_stacks_and_one_dimensional_arrays():
    stack = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    for bags in (as_bags(stack), as_bags(list(stack)), as_bags(iter(stack))):
        assert (bags.points.dtype, bags.ids.tolist()) == (np.float32, ["0", "1"])
        np.testing.assert_array_equal(bags[1], stack[1])
    assert as_bags([[1, 2], [3]]).points.tolist() == [[1], [2], [3]]


def test_frames_are_matched_by_name():
    bags = as_bags([pd.DataFrame({"u": [1], "kind": "a"}), pd.DataFrame({"kind": "b", "u": [2.5]})])
    assert (bags.columns, bags.points.tolist()) == (("u",), [[1], [2.5]])
    assert bags.categories["kind"].levels.tolist() == ["a", "b"]


def test_weights_and_covariates():
    weights = [np.full(2, 0.2, np.float32), [3]]
    bags = Bags.from_arrays(TWO, weights, ids=[7, "b"], covariates={"v": [1, 2], "t": ["x", "y"]})
    assert (bags.shares().tolist(), bags.ids.tolist()) == ([0.5, 0.5, 1], ["7", "b"])
    assert {name: list(column) for name, column in bags.covariates.items()} == {
        "v": [1, 2],
        "t": ["x", "y"],
    }


def test_bags_from_a_frame_with_a_row_per_point():
    frame = pd.DataFrame({"id": list("bab"), "x": [1, 2, 3], "w": 2, "v": [5, 6, 5], "note": "n"})
    bags = Bags.from_frame(frame, bag="id", weight="w", covariate="v", ignore="note")
    assert (bags.ids.tolist(), bags[0].tolist()) == (["b", "a"], [[1], [3]])
    assert (bags.covariates["v"].tolist(), bags.categories) == ([5, 6], {})
    with pytest.raises(InputError, match="bag 'a' are all zero"):
        Bags.from_frame(frame.assign(w=[1, 0, 1]), bag="id", weight="w")


def test_bags_from_images():
    bags = Bags.from_images([[[0, 2, 0], [0, 0, 6]]])
    assert (bags.points.tolist(), bags.weights.tolist()) == ([[0, 1], [1, 2]], [2, 6])
    with pytest.raises(InputError, match="Image '1' is blank"):
        Bags.from_images([[[1]], [[0]]])


@pytest.mark.parametrize(
    ("arrays", "keywords", "message"),
    [
        ([], {}, "no bags"),
        ("points.csv", {}, "not a str"),
        ([TWO[0], np.ones((0, 3))], {}, "Bag '1' is empty"),
        ([TWO[0], np.ones((1, 2))], {}, "Bag '1' has points of dimension 2.*dimension 3"),
        ([TWO[0], [[1, 2, np.nan]]], {}, "Bag '1', point 0, column 2 is nan"),
        ([np.ma.masked_equal([1, 2], 2)], {}, "point 1, column 0 is nan"),
        ([[[1], [2, 3]]], {}, "Bag '0' is not a rectangular"),
        ([[1j]], {}, "real numbers"),
        ([np.ones(101)], {"weights": [np.ones(100)]}, "Bag '0' has 101 points but 100 weights"),
        (TWO, {"weights": [[1, 1]]}, "2 bags but 1 array"),
        (TWO, {"weights": [[1, -1], [1]]}, "Bag '0', point 1 has the weight -1"),
        (TWO, {"weights": [[1, 1], [0]]}, "bag '1' are all zero"),
        (TWO, {"ids": "aa"}, "'a' is repeated"),
        (TWO, {"covariates": {"v": [1]}}, "2 bags but 1 row"),
    ],
)
def test_bad_arrays_are_refused(arrays, keywords, message):
    with pytest.raises(InputError, match=message):
        Bags.from_arrays(arrays, **keywords)


def test_one_frame_is_not_a_list_of_bags():
    with pytest.raises(InputError, match=r"Bags\.from_frame"):
        as_bags(pd.DataFrame({"x": [1]}))
