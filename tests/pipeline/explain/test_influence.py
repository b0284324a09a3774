"""Influences are the derivatives of `predict`, which central differences measure independently."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from distreg_dask import (
    Bags,
    DistributionClassifier,
    DistributionRegressor,
    ExactMeanEmbedding,
    InputError,
    MarginalWasserstein,
    MeanEmbedding,
    Sinkhorn,
    SlicedW1,
    SlicedWasserstein,
    Study,
)
from distreg_dask.core.embeddings import Aggregates, Location, Settings, Shape, Spread
from distreg_dask.core.hilbert import Measures
from distreg_dask.core.kernels import KERNELS
from tests.examples import gaussian_bags, long_table

BAGS, Y = gaussian_bags(40, dim=3, weighted=True)
NEW = gaussian_bags(3, seed=1, dim=3, sizes=(9, 22), weighted=True)[0]
FIXED = {"kernel": "matern32", "length_scale": 2.0, "ridge": 1e-3}


def central_differences(predict, bags, step=1e-4):
    """Move each bag's weights a little towards each of its points, and as far away from it."""
    moved = []
    for points, weights in zip(
        bags, np.split(bags.point_weights(), bags.offsets[1:-1]), strict=True
    ):
        for target in weights.sum() * np.eye(len(points)):
            moved += [(points, weights + h * (target - weights)) for h in (step, -step)]
    values = np.asarray(predict(Bags.from_arrays(*zip(*moved, strict=True))))
    return np.split((values[::2] - values[1::2]) / (2 * step), bags.offsets[1:-1])


def assert_close(found, expected, tolerance=0.01):
    """Compare each bag's influences, relative to the largest of each of its columns."""
    for mine, theirs in zip(found, expected, strict=True):
        assert mine.shape == theirs.shape
        assert np.abs(theirs).max() > 0
        assert (np.abs(mine - theirs) <= tolerance * np.abs(theirs).max(axis=0)).all()


def assert_centred(found, bags):
    for values, shares in zip(found, np.split(bags.shares(), bags.offsets[1:-1]), strict=True):
        assert np.abs(shares @ values).max() <= 1e-12 * np.abs(values).max()


def in_study(study, bags, columns):
    """Return the functions that predict and explain `bags` with a study, as estimators do."""
    values = study.explain(bags).iloc[:, 2:].to_numpy()
    return lambda some: study.predict(some)[columns], np.split(values, bags.offsets[1:-1])


SMOOTH = {
    "location": Location(),
    "spread": Spread(8),
    "shape": Shape(8, 4),
    "sliced": SlicedWasserstein(20, 4),
    "mean": MeanEmbedding(n_features=63),
    "mean, laplace": MeanEmbedding("laplace", n_features=64),
    "mean, linear": MeanEmbedding("linear"),
    "exact": ExactMeanEmbedding(),
    "exact, laplace": ExactMeanEmbedding("laplace"),
    "exact, linear": ExactMeanEmbedding("linear"),
    "sinkhorn": Sinkhorn(n_reference=12),
    "sinkhorn, a point of no weight": Sinkhorn(
        1.0, reference=np.eye(3), reference_weights=[1, 0, 2]
    ),
}


@pytest.mark.parametrize("embedding", SMOOTH.values(), ids=SMOOTH)
def test_each_smooth_view(embedding):
    model = DistributionRegressor(embedding, **FIXED).fit(BAGS, Y)
    assert_close(found := model.explain(NEW), central_differences(model.predict, NEW))
    assert_centred(found, NEW)


@pytest.mark.parametrize("embedding", [SlicedW1(4, 4), MarginalWasserstein(4)])
def test_an_l1_view_between_its_kinks(embedding):
    model = DistributionRegressor(embedding, **FIXED).fit(BAGS[:12], Y[:12])
    assert_close(model.explain(NEW), central_differences(model.predict, NEW, step=2e-5), 0.02)


@pytest.mark.parametrize("embedding", [SlicedWasserstein(4, 4), ExactMeanEmbedding()])
@pytest.mark.parametrize("kernel", KERNELS)
def test_each_kernel_with_several_targets(kernel, embedding):
    labels = np.column_stack([Y, 1e-20 * np.cos(Y)])
    model = DistributionRegressor(embedding, **FIXED | {"kernel": kernel}).fit(BAGS, labels)
    assert_close(model.explain(NEW), central_differences(model.predict, NEW))


@pytest.mark.parametrize("count", [2, 3])
def test_each_class_in_the_order_of_its_probabilities(count):
    classes = np.array([10, 9, 100])[pd.qcut(Y, count, labels=False)]
    model = DistributionClassifier(MeanEmbedding(n_features=32), **FIXED).fit(BAGS, classes)
    assert_close(found := model.explain(NEW), central_differences(model.predict_proba, NEW))
    assert_centred(found, NEW)


def test_a_training_bag_lies_on_a_cusp_of_the_laplace_kernel():
    model = DistributionRegressor(SlicedWasserstein(4, 4), **FIXED | {"kernel": "laplace"}).fit(
        BAGS, Y
    )
    bag, reversed_bag = BAGS[:1], BAGS.regroup(np.arange(BAGS.sizes[0])[::-1], BAGS.sizes[:1], [0])
    expected = central_differences(model.predict, bag, step=1e-3)
    assert_close([model.explain(reversed_bag)[0][::-1]], expected, 0.02)


def test_cells_that_end_between_two_points_take_the_mean_of_both_sides():
    model = DistributionRegressor(SlicedWasserstein(4, 4), **FIXED).fit(BAGS, Y)
    bags = Bags.from_arrays([NEW[0][:8]])
    assert_close(model.explain(bags), central_differences(model.predict, bags))


def test_a_point_of_no_weight_has_the_influence_that_a_little_weight_would_have():
    for embedding in (Shape(4, 4), ExactMeanEmbedding(), Sinkhorn(n_reference=8)):
        model = DistributionRegressor(embedding, **FIXED).fit(BAGS, Y)
        weights = [np.r_[little, NEW.weights[1 : NEW.sizes[0]]] for little in (0, 1e-7)]
        absent, slight = model.explain(Bags.from_arrays([NEW[0]] * 2, weights))
        assert_close([absent], [slight], 1e-3)


def test_an_extreme_moves_by_the_step_that_removes_it():
    """The label is the maximum, which a linear kernel learns exactly."""
    bags, new = gaussian_bags(60, dim=1)[0], np.array([3.0, -1.0, 0.5, 7.0, 2.0])
    model = DistributionRegressor(Aggregates(), "linear", 1.0, 1e-12)
    model.fit(bags, [points.max() for points in bags])
    # Removing the fifth of the weight that lies at 7 is a step of −1/4, and lowers the label by 4.
    assert model.explain([new])[0] == pytest.approx([-4, -4, -4, 16, -4], abs=1e-3)
    # In a large bag the step is 2% of the weight: here four points, beyond the one at 195.
    (found,) = model.explain([np.arange(200.0)])
    assert found - found[0] == pytest.approx((np.arange(200) - 195).clip(0) / 0.02, abs=0.01)


def test_a_quantile_at_one_level_has_the_influence_of_a_median():
    rng = np.random.default_rng(0)
    bags = [rng.normal(centre, 1, 51) for centre in rng.normal(size=30)]
    median = SlicedWasserstein(directions=[[1.0]], levels=[0.5])
    model = DistributionRegressor(median, "linear", 1.0, 1e-12).fit(bags, np.median(bags, axis=1))
    (found,) = model.explain([np.linspace(0, 2, 5001)])
    # It is sign(x − median) / (2·density).
    assert found[[0, 2000, 3000, -1]] == pytest.approx([-1, -1, 1, 1], abs=0.01)


@pytest.mark.parametrize("transform", ["log", "log1p", "sqrt", "arcsinh"])
def test_a_transformed_target_is_explained_in_its_own_units(tmp_path, transform):
    study = Study(tmp_path, workers=0)
    study.add(long_table(BAGS, y=np.exp(Y)), target="y", weight="w")
    study.fit(Spread(4), target_transform=transform, **FIXED)
    predict, found = in_study(study, NEW, ["y"])
    assert_close(found, central_differences(predict, NEW))


def test_a_clipped_prediction_does_not_move(tmp_path):
    study = Study(tmp_path, workers=0)
    study.add(long_table(BAGS, y=Y), target="y", weight="w")
    study.fit(Location(), range=(-9, np.median(Y)), **FIXED)
    is_clipped = study.predict().y == np.median(Y)
    moves = study.explain().groupby("bag", sort=False).y_influence.agg(np.ptp) > 0
    assert 0 < is_clipped.sum() < len(Y)
    assert moves.tolist() == (~is_clipped).tolist()


@pytest.mark.parametrize("embedding", [SlicedWasserstein(4, 4), ExactMeanEmbedding()])
@pytest.mark.parametrize("solver", [{"solver": "local"}, {"landmarks": 30}], ids=str)
def test_each_solver(tmp_path, monkeypatch, solver, embedding):
    monkeypatch.setattr("distreg_dask.pipeline.fit.solvers.PATCH_BAGS", 60)
    monkeypatch.setattr("distreg_dask.pipeline.predict.scorer._LOCAL_BAGS", 90)
    monkeypatch.setattr("distreg_dask.pipeline.predict.scorer.TILE_SIDE", 20)
    (bags, labels), study = gaussian_bags(240, sizes=(4, 9)), Study(tmp_path, workers=0)
    study.add(long_table(bags, y=labels, z=-(labels**2)), target=["y", "z"])
    assert study.fit(embedding, **FIXED, **solver).solver["approximate"]
    new = gaussian_bags(12, seed=2, sizes=(5, 8), weighted=True)[0]
    predict, found = in_study(study, new, ["y", "z"])
    assert_close(found, central_differences(predict, new))


def test_several_views_with_covariates_categories_and_heavy_tails(tmp_path, monkeypatch):
    """The marginal views are left out of ``auto``, since their slopes are taken by a wide step."""
    monkeypatch.setattr("distreg_dask.core.search.candidates._marginal_views", lambda dim: {})
    monkeypatch.setattr("distreg_dask.core.search.candidates._NARROW", 0)
    table = long_table(BAGS, age=np.arange(40.0) % 7)
    table = table.assign(x3=np.exp(3 * table.x3), kind=np.where(table.x1 > 0, "a", "b"))
    totals = table.groupby("bag").x3.transform("mean")
    table["y"] = np.repeat(Y, BAGS.sizes) + table.age / 3 + 3 * totals / totals.max()
    study = Study(tmp_path, workers=0)
    study.add(table, target="y", weight="w", covariate="age")
    assert len(study.fit(kernel="gaussian").settings["views"]) > 2
    bag = table[table.bag == "b5"].assign(x1=lambda rows: rows.x1 + 0.3)
    moved = [
        bag.assign(bag=f"{row} {h}", w=(1 - h) * bag.w + h * bag.w.sum() * (bag.index == row))
        for row in bag.index
        for h in (1e-4, -1e-4)
    ]
    values = study.predict(pd.concat(moved)).y.to_numpy()
    assert_close([study.explain(bag).y_influence.to_numpy()], [(values[::2] - values[1::2]) / 2e-4])


def test_the_points_that_a_subsample_leaves_out_are_explained_too(tmp_path):
    study = Study(tmp_path, workers=0)
    study.add(long_table(BAGS, y=Y), target="y", weight="w")
    study.fit(Location(), max_points=6, **FIXED)
    found = in_study(study, NEW, ["y"])[1]
    assert_centred(found, NEW)
    for points, values in zip(NEW, found, strict=True):  # A function of the mean is linear in them.
        design = np.column_stack([points, np.ones(len(points))])
        assert np.ptp(values) > 0
        assert design @ np.linalg.lstsq(design, values)[0] == pytest.approx(values)


@dataclass
class Squares(Settings):
    name = "squares"

    def fit(self, sample, rng):
        return {}

    def transform(self, bags, state):
        return np.add.reduceat(bags.shares()[:, None] * bags.points**2, bags.offsets[:-1])


@dataclass
class SquaresWithDerivative(Squares):
    name = "squares with a derivative"

    def derivative(self, bags, state, gradient, at):
        return np.einsum("pkd,pd->pk", gradient.repeat(at.sizes, axis=0), at.points**2)


@dataclass
class DoubledQuantiles(SlicedWasserstein):
    name = "doubled"

    def transform(self, bags, state):
        return 2 * super().transform(bags, state)


@dataclass
class SineMeasures(Squares):
    name = "sine measures"

    def transform(self, bags, state):
        return Measures.of(np.sin(bags.points), bags.offsets, bags.point_weights(), "gaussian", 1.0)


@dataclass
class UnweightedMean(Squares):
    name = "unweighted mean"

    def transform(self, bags, state):
        return np.array([points.mean(axis=0) for points in bags])


@pytest.mark.parametrize(
    "embedding",
    [Squares(), SquaresWithDerivative(), DoubledQuantiles(3, 1), SineMeasures()],
    ids=str,
)
def test_an_embedding_of_your_own(embedding):
    new = gaussian_bags(2, seed=1, dim=3, sizes=(60, 70), weighted=True)[0]
    model = DistributionRegressor(embedding, **FIXED).fit(BAGS, Y)
    assert_close(found := model.explain(new), central_differences(model.predict, new))
    assert_centred(found, new)


def test_a_probe_moves_an_embedding_that_ignores_the_weights():
    bags, new = Bags.from_arrays(list(BAGS)), [NEW[0], NEW[1][:1], NEW[2][[0, 0, 1]]]
    own, ours = (
        DistributionRegressor(e, **FIXED).fit(bags, Y) for e in (UnweightedMean(), Location())
    )
    for mine, theirs in zip(own.explain(new), ours.explain(new), strict=True):
        assert mine == pytest.approx(theirs, abs=1e-6)


def test_a_derivative_of_the_wrong_shape_is_refused(monkeypatch):
    model = DistributionRegressor(SquaresWithDerivative(), **FIXED).fit(BAGS, Y)
    monkeypatch.setattr(SquaresWithDerivative, "derivative", lambda self, *given: np.zeros(3))
    with pytest.raises(InputError, match="must be a finite array of shape"):
        model.explain(NEW)


def test_a_bag_is_explained_alike_in_any_company_and_any_order():
    model = DistributionRegressor().fit(BAGS, Y)
    together, order = model.explain(NEW), np.random.default_rng(0).permutation(NEW.sizes[1])
    alone = model.explain(NEW.regroup(NEW.offsets[1] + order, NEW.sizes[1:2], [1]))
    assert_close(alone, [together[1][order]], 1e-4)
    assert model.explain([NEW[0][:1]])[0].tolist() == [0]
