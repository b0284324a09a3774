import numpy as np
import pytest

from distreg_dask.core.kernels import KERNELS, Kernel
from distreg_dask.core.search import choose, leave_one_out
from distreg_dask.errors import InputError


def study(rng, count, noise=0.2):
    """One view that explains the target, and two that do not, in very different units."""
    signal = rng.normal(size=(count, 2))
    views = {
        "loud": 1000 * rng.normal(size=(count, 3)),
        "signal": signal / 1000,
        "size": rng.normal(size=(count, 1)),
    }
    return views, np.sin(2 * signal[:, :1]) + signal[:, 1:] + noise * rng.normal(size=(count, 1))


def kernel_matrix(choice, distances, norms):
    squared = sum(weight * distances[name] for name, weight in choice.weights.items())
    total = sum(weight * norms[name] for name, weight in choice.weights.items())
    return Kernel(choice.kernel, choice.length_scale).apply(squared, total, total)


@pytest.fixture
def predict(distances_and_norms):
    """Choose and fit on the labelled bags, and predict the others."""

    def choose_and_predict(views, targets, **fixed):
        known = ~np.isnan(targets[:, 0])
        training = {name: view[known] for name, view in views.items()}
        choice = choose(*distances_and_norms(training), targets[known], **fixed)
        matrix, mean = (
            kernel_matrix(choice, *distances_and_norms(views))[:, known],
            targets[known].mean(axis=0),
        )
        system = matrix[known] + known.sum() * choice.ridge * np.eye(known.sum())
        return mean + matrix[~known] @ np.linalg.solve(system, targets[known] - mean)

    return choose_and_predict


def labelled(targets, count):
    return np.where(np.arange(len(targets))[:, None] < count, targets, np.nan)


def test_finds_the_view_that_matters(rng, distances_and_norms, predict):
    views, y = study(rng, 400)
    assert np.std(predict(views, labelled(y, 150)) - y[150:]) < 0.27
    assert list(choose(*distances_and_norms(views), labelled(y, 150)).weights) == ["signal"]


def test_a_full_sample_drops_a_redundant_view(rng, distances_and_norms):
    views, y = study(rng, 1024)
    copies = {"signal": views["signal"], "copy": 3 * views["signal"]}
    assert len(choose(*distances_and_norms(copies), y, kernel="gaussian").weights) == 1


def test_size_is_kept_when_it_matters(rng, distances_and_norms):
    views, y = study(rng, 80)
    assert {"signal", "size"} <= set(choose(*distances_and_norms(views), y + views["size"]).weights)


def test_classes(rng, predict):
    views, _ = study(rng, 300)
    labels = np.digitize(views["signal"][:, 0], [-5e-4, 5e-4])
    scores = predict(views, labelled(np.eye(3)[labels], 120), classify=True)
    assert np.mean(scores.argmax(axis=1) == labels[120:]) > 0.88


def test_fifty_bags_of_noise_are_not_overfitted(rng, predict):
    excesses = []
    for _ in range(20):
        views = {str(view): rng.normal(size=(250, 1 + view)) for view in range(8)}
        y = rng.normal(size=(250, 1))
        errors = predict(views, labelled(y, 50)) - y[50:]
        excesses.append(np.sqrt(np.mean(errors**2) / np.mean((y[50:] - y[:50].mean()) ** 2)))
    assert np.mean(excesses) < 1.05


@pytest.mark.parametrize("noise", [0, 0.3, 10])
def test_predictions_ignore_rounding_order_and_units(rng, predict, noise):
    views, y = study(rng, 90, noise)
    y = labelled(y / y.std(), 60)
    order = np.r_[rng.permutation(60), 60:90]
    jittered = {
        name: (view * (1 + 1e-7 * rng.normal(size=view.shape)))[order]
        for name, view in reversed(views.items())
    }
    moved = predict(jittered, 1000 - 50 * y[order])
    np.testing.assert_allclose((1000 - moved) / 50, predict(views, y), atol=1e-4)


def test_repeated_and_constant_targets_change_nothing(rng, predict):
    views, y = study(rng, 70)
    together = predict(views, labelled(np.hstack([y, y, 0 * y, 2 * y]), 50))
    np.testing.assert_allclose(together[:, :1], predict(views, labelled(y, 50)), atol=1e-6)


FIXED = [
    {},
    {"weights": {"signal": 1.0}},
    {"weights": {"signal": 1e6, "size": 0.1}, "length_scale": 3.0},
    {"weights": {"signal": 1.0}, "kernel": "laplace", "length_scale": 0.01, "ridge": 1e-12},
    {"length_scale": 0.7},
    {"ridge": 0.25},
    {"required": ["loud", "size"]},
    {"required": ["signal", "size"], "length_scale": 0.002},
    {"fit_intercept": False},
    *({"kernel": kernel} for kernel in KERNELS),
]


@pytest.mark.parametrize("fixed", FIXED, ids=str)
def test_given_settings_stay_and_the_score_is_that_of_the_choice(rng, distances_and_norms, fixed):
    views, y = study(rng, 50)
    distances, norms = distances_and_norms(views)
    y[:5] = np.nan
    choice = choose(distances, norms, y, **fixed)
    for name in fixed.keys() & vars(choice).keys():
        assert getattr(choice, name) == fixed[name]
    if "required" in fixed:
        assert choice.weights[fixed["required"][0]] == 1
        assert "size" in choice.weights
    if choice.kernel == "linear":
        assert choice.length_scale == 1
    matrix = kernel_matrix(choice, distances, norms)
    errors = leave_one_out(matrix, y, choice.ridge, fixed.get("fit_intercept", True)) - y
    assert choice.score == pytest.approx(1 - np.nanmean(errors**2) / np.nanvar(y), abs=1e-6)


def test_targets_may_label_different_bags(rng, distances_and_norms):
    views, y = study(rng, 120)
    targets = np.hstack([y, views["size"], np.full_like(y, np.nan)])
    targets[:60, 0] = targets[60:, 1] = np.nan
    assert {"signal", "size"} <= set(choose(*distances_and_norms(views), targets).weights)


@pytest.mark.parametrize("kernel", [None, "linear"])
@pytest.mark.parametrize("count", [1, 2, 20])
@pytest.mark.parametrize(("spread", "variation"), [(0, 1), (1, 0), (0, 0), (1, 1)])
def test_degenerate_studies_get_finite_settings(
    rng, distances_and_norms, kernel, count, spread, variation
):
    views = {name: spread * rng.normal(size=(count, 2)) for name in ("a", "b", "size")}
    choice = choose(
        *distances_and_norms(views), 0.1 + variation * rng.normal(size=(count, 1)), kernel=kernel
    )
    settings = np.array([*choice.weights.values(), choice.length_scale])
    assert ((settings > 1e-6) & (settings < 1e6)).all()
    assert 1e-6 < choice.ridge < 1e3
    assert np.isfinite(choice.score)


def test_the_ridge_stays_safe_for_float32_unless_labels_are_exact(rng, distances_and_norms):
    views = {"line": rng.normal(size=(200, 1))}
    noisy = choose(*distances_and_norms(views), views["line"] + 0.1 * rng.normal(size=(200, 1)))
    exact = choose(*distances_and_norms(views), np.sin(views["line"]))
    assert noisy.ridge > 1e-6 > exact.ridge > 0.99e-7


def test_effort_scales_the_budget(rng, distances_and_norms):
    views, y = study(rng, 60)
    hasty, usual = (choose(*distances_and_norms(views), y, effort=effort) for effort in (0.05, 1))
    assert hasty.evaluations < usual.evaluations
    with pytest.raises(InputError, match="effort"):
        choose(*distances_and_norms(views), y, effort=0)


def test_a_pilot_reaches_the_same_choice_with_half_the_full_size_evaluations(
    rng, distances_and_norms
):
    views, y = study(rng, 400)
    whole, piloted = (
        choose(*distances_and_norms(views), y, pilot=rows) for rows in (None, np.arange(200))
    )
    assert (list(piloted.weights), piloted.kernel) == (list(whole.weights), whole.kernel)
    assert piloted.score == pytest.approx(whole.score, abs=1e-3)
    assert piloted.evaluations <= whole.evaluations / 2


def test_a_pilot_without_labels_does_not_change_the_score(rng, distances_and_norms):
    views, y = study(rng, 300)
    given = (*distances_and_norms(views), labelled(y, 150))
    piloted = choose(*given, pilot=np.arange(150, 300))
    assert piloted.score == pytest.approx(choose(*given).score, abs=5e-3)
