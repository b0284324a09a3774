"""Paired comparisons of a model with its baselines, and a verdict that sums them up."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import stdtrit

from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Labels, target_columns

_CONFIDENCE = 0.975  # The quantile for a two-sided test at the 5% level.


def bag_losses(labels: Labels, predicted: Array) -> Array:
    """Return the (n, targets) weighted squared errors or Brier scores. NaN means no label."""
    weights = labels.design.relative_weights(len(predicted))[:, None]
    squares = weights * (predicted - labels.in_own_units().matrix) ** 2
    return np.column_stack(
        [squares[:, part].sum(axis=1) for _, part in target_columns(labels.targets)]
    )


@dataclass(frozen=True)
class Comparison:
    """A paired comparison of a model with a baseline, on the same bags.

    Attributes
    ----------
    gain : float or None
        The share of the baseline's squared error that the model saves, which is negative if the
        model is worse. None if the baseline has no error.
    gain_se : float or None
        The standard error of `gain`. None with fewer than two independent bags.
    outcome : {"better", "worse", "unclear"}
        ``unclear`` unless a paired t-test tells the two apart at the 5% level.
    """

    gain: float | None
    gain_se: float | None
    outcome: Literal["better", "worse", "unclear"]

    @classmethod
    def of(cls, model: Array, baseline: Array, units: Array) -> Comparison:
        """Compare (n,) losses. Bags that share one of the (n,) `units` count as one observation."""
        unit = np.unique(units, return_inverse=True)[1]
        saved, total = np.bincount(unit, baseline - model), np.bincount(unit, baseline)
        count = len(total)
        if not total.sum() > 0:
            return cls(None, None, "unclear")
        gain = float(saved.sum() / total.sum())
        if count < 2:
            return cls(gain, None, "unclear")
        # The gain is a ratio of two sums, so its standard error comes from the delta method.
        gain_se = float(np.std(saved - gain * total, ddof=1) * count**0.5 / total.sum())
        margin = stdtrit(count - 1, _CONFIDENCE) * saved.std(ddof=1) / count**0.5
        if abs(saved.mean()) <= margin or abs(gain) < 1e-6:
            return cls(gain, gain_se, "unclear")
        return cls(gain, gain_se, "better" if gain > 0 else "worse")


def compare_with_baselines(errors: Mapping[str, Array], units: Array) -> dict[str, Comparison]:
    """Compare ``errors["model"]`` with the (n,) losses of each other predictor in `errors`."""
    others = [name for name in errors if name != "model"]
    return {name: Comparison.of(errors["model"], errors[name], units) for name in others}


def describe_comparisons(target: str, errors: Mapping[str, Array], units: Array) -> str:
    """Say how the model compares with the baselines, from their (n,) losses."""
    verdict = _describe_signal(target, errors, units)
    trees = Comparison.of(errors["boosted_trees"], errors["model"], units)
    if trees.outcome != "better":
        return verdict
    return (
        f"{verdict} Boosted trees on the bags' aggregates clearly beat the model: their squared "
        f"error is {trees.gain:.1%} ± {trees.gain_se:.1%} lower."
    )


def _describe_signal(target: str, errors: Mapping[str, Array], units: Array) -> str:
    """Say in a sentence whether the model finds more than a constant and a linear fit do."""
    against = compare_with_baselines(errors, units)
    with_covariates = "covariates" in against
    key = "bag_mean_and_covariates" if with_covariates else "bag_mean"
    means = against[key]
    linear = "a linear fit to the bags' means" + " and covariates" * with_covariates
    if against["constant"].outcome != "better":
        for name, fit in ((key, linear), ("boosted_trees", "a fit of boosted trees")):
            if Comparison.of(errors[name], errors["constant"], units).outcome == "better":
                return (
                    f"For {target}, the model is not clearly better than a constant, although "
                    f"{fit} is."
                )
        return (
            f"No signal for {target} shows in these bags: the model is not clearly better than "
            "a constant."
        )
    if with_covariates and against["covariates"].outcome != "better":
        return (
            f"For {target}, the points show no more signal than the covariates: the model beats "
            "a constant, but is not clearly better than a linear fit to the covariates alone."
        )
    if means.outcome != "better":
        relation = "is worse than" if means.outcome == "worse" else "is not clearly better than"
        return (
            f"For {target}, the bags show no more signal than their means: the model beats a "
            f"constant, but {relation} {linear}."
        )
    return (
        f"For {target}, the model clearly beats {linear}: its squared error is "
        f"{means.gain:.1%} ± {means.gain_se:.1%} lower."
    )
