"""How scores are named and rounded for people, in a terminal and in the report."""

import math
from collections.abc import Mapping
from typing import Any

PREDICTORS = {
    "model": "model",
    "constant": "constant",
    "bag_mean": "bag means",
    "covariates": "covariates",
    "bag_mean_and_covariates": "means and covariates",
}
METRICS = {"rmse": "RMSE", "r2": "R²", "accuracy": "accuracy", "auc": "AUC", "log_loss": "log loss"}


def estimate(value: float | None, se: float | None = None, decimals: int = 3) -> str:
    """``0.912 ± 0.031``."""
    if value is None:
        return "undefined"
    return f"{value:z,.{decimals}f}" + ("" if se is None else f" ± {se:,.{decimals}f}")


def score(scores: Mapping[str, Any], metric: str) -> str:
    """One of the `METRICS`, with its standard error. RMSE has units, so it keeps three digits."""
    value = scores[metric]
    decimals = max(0, 2 - math.floor(math.log10(value))) if metric == "rmse" and value else 3
    return estimate(value, scores.get(f"{metric}_se"), min(decimals, 12))
