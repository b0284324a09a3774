"""What must not change a fit."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distreg_dask import DistributionRegressor, Study
from distreg_dask.core.search import candidates
from tests.examples import gaussian_bags, long_table, relative_error

NAMES = st.sampled_from(["sliced", "sinkhorn", "mean", "exact", "auto"])
SEEDS = st.integers(0, 2**16)
NEW, _ = gaussian_bags(10, seed=1, weighted=True)


def predictions(name, bags, labels):
    return DistributionRegressor(name).fit(bags, labels).predict(NEW)


@settings(max_examples=12)
@given(NAMES, SEEDS)
def test_the_order_of_points_and_bags(name, seed):
    bags, labels = gaussian_bags(30, seed, weighted=True)
    rng = np.random.default_rng(seed)
    rows = np.lexsort([rng.random(len(bags.points)), np.repeat(np.arange(30), bags.sizes)])
    order = rng.permutation(30)
    mixed = bags.regroup(rows, bags.sizes, slice(None))[order]
    assert (
        relative_error(
            predictions(name, mixed, labels[order]), predictions(name, bags, labels), labels
        )
        < 1e-4
    )


@settings(max_examples=12)
@given(NAMES, SEEDS)
def test_the_scale_of_the_weights(name, seed):
    bags, labels = gaussian_bags(30, seed, weighted=True)
    # Under `auto` the size view tells bags apart by total weight, so there all scale alike.
    factors = 10.0 ** np.random.default_rng(seed).uniform(-6, 6, 1 if name == "auto" else 30)
    scaled = replace(
        bags, weights=bags.weights * np.repeat(np.broadcast_to(factors, 30), bags.sizes)
    )
    new = replace(NEW, weights=NEW.weights * factors[0])
    predicted = DistributionRegressor(name).fit(scaled, labels).predict(new)
    assert relative_error(predicted, predictions(name, bags, labels), labels) < 1e-4


@settings(max_examples=8)
@given(NAMES, SEEDS, st.integers(2, 4))
def test_splitting_and_shuffling_a_file(tmp_path_factory, name, seed, count):
    folder = tmp_path_factory.mktemp("split")
    bags, labels = gaussian_bags(30, seed, weighted=True)
    frame = long_table(bags, y=labels).sample(frac=1, random_state=seed)
    for index in range(count):
        frame[index::count].to_csv(folder / f"part{index}.csv", index=False)
    study = Study(folder / "study")
    assert study.add(folder / "part*.csv", weight="w", target="y").added == 30
    study.fit(name)
    assert (
        relative_error(study.predict(long_table(NEW))["y"], predictions(name, bags, labels), labels)
        < 1e-4
    )


@pytest.mark.parametrize("name", ["sinkhorn", "auto"])
def test_the_order_of_bags_when_choices_rest_on_a_sample(name, monkeypatch):
    monkeypatch.setattr(candidates, "SAMPLED_BAGS", 40)
    bags, labels = gaussian_bags(90, weighted=True)
    assert (
        relative_error(
            predictions(name, bags[::-1], labels[::-1]), predictions(name, bags, labels), labels
        )
        < 1e-4
    )
