"""The names and number formats with which scores are shown, in a terminal and in the report."""

import math
from collections.abc import Mapping
from typing import Any

PREDICTORS = {
    "model": "model",
    "constant": "constant",
    "bag_mean": "bag means",
    "covariates": "covariates",
    "bag_mean_and_covariates": "means and covariates",
    "boosted_trees": "boosted trees",
}
METRICS = {
    "rmse": "RMSE",
    "r2": "R²",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "average_precision": "average precision",
    "log_loss": "log loss",
}


def estimate(value: float | None, se: float | None = None, decimals: int = 3) -> str:
    """Format a value and its standard error, as in ``0.912 ± 0.031``."""
    if value is None:
        return "undefined"
    return f"{value:z,.{decimals}f}" + ("" if se is None else f" ± {se:,.{decimals}f}")


def score(scores: Mapping[str, Any], metric: str) -> str:
    """Format one of the `METRICS` with its standard error.

    RMSE is in the target's units, so it gets three significant digits instead of three decimals.
    """
    value = scores[metric]
    return estimate(
        value, scores.get(f"{metric}_se"), decimals_for(value) if metric == "rmse" else 3
    )


def decimals_for(size: float | None) -> int:
    """Return how many decimals show three significant digits of a positive number."""
    return min(max(0, 2 - math.floor(math.log10(size))), 12) if size else 3


def share(value: float | None) -> str:
    """Format a share as a percentage that shows a rare population, or give a dash for none."""
    return "–" if value is None else f"{value:.{0 if value >= 0.1 else 1 if value >= 0.01 else 2}%}"


def stability(stable: bool | None) -> str:
    """Put in words what the folds say of a population."""
    return {True: "stable", False: "not stable", None: "too few bags to tell"}[stable]
