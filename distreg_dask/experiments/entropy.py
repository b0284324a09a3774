"""Regressing the entropy of a rotated Gaussian's first marginal, after Szabó et al. (2016).

Each cell fits `DistributionRegressor` with its default tuning, and scores it on new bags of the
same size as the training bags.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from distreg_dask.core import simulate
from distreg_dask.experiments.design import Experiment, ExperimentSummary, JsonRow
from distreg_dask.experiments.embedders import SMALL_EMBEDDINGS
from distreg_dask.experiments.figures import log_lines, new_figure

_TEST_BAGS = 256


def measure_cell(embedding: str, bags: int, points: int, repetition: int) -> list[JsonRow]:
    """Measure the error of one fit, and that of ½·log(2πe·s²), which assumes Gaussian bags."""
    from distreg_dask.estimator import DistributionRegressor

    test, actual = simulate.entropy(np.arange(_TEST_BAGS), points, repetition)
    training = simulate.entropy(_TEST_BAGS + np.arange(bags), points, repetition)
    regressor = DistributionRegressor(
        SMALL_EMBEDDINGS.get(embedding, embedding), random_state=repetition
    )
    errors = regressor.fit(*training).predict(test) - actual
    variances = np.array([np.mean(bag[:, 0].astype(np.float64) ** 2) for bag in test])
    formula_errors = np.log(2 * np.pi * np.exp(1) * variances) / 2 - actual
    return [
        {
            "rmse": float(np.mean(errors**2) ** 0.5),
            "explained_variance": float(1 - errors.var() / actual.var()),
            "formula_rmse": float(np.mean(formula_errors**2) ** 0.5),
        }
    ]


def summarise(rows: pd.DataFrame) -> ExperimentSummary:
    """Average the errors over the repetitions, and plot them against n and N."""
    table = rows.groupby(["embedding", "bags", "points"], sort=False, as_index=False).agg(
        rmse=("rmse", "mean"),
        rmse_sd=("rmse", "std"),
        explained_variance=("explained_variance", "mean"),
        formula_rmse=("formula_rmse", "mean"),
    )
    count, size = table.bags.max(), table.points.max()
    largest = table[table.bags == count]
    figure, axes = new_figure(1, 2, "Entropy regression: RMSE on fresh bags")
    log_lines(axes[0, 0], table[table.points == size], "bags", "rmse", f"N = {size:,}")
    log_lines(axes[0, 1], largest, "points", "rmse", f"n = {count:,}")

    errors = {name: part.rmse for name, part in largest.groupby("embedding", sort=False)}
    errors["formula"] = largest.drop_duplicates("points").formula_rmse
    sizes = ", ".join(f"{size:,}" for size in largest.points.unique())
    findings = [f"RMSE after fitting {count:,} bags, for N = {sizes}:"]
    findings += [
        f"  {name:<8}  " + "  ".join(f"{error:.4f}" for error in values)
        for name, values in errors.items()
    ]
    return ExperimentSummary(table, {"": figure}, findings)


EXPERIMENT = Experiment(
    "entropy",
    full={
        "embedding": ("fourier", "sliced", "sinkhorn", "auto"),
        "bags": (16, 64, 256, 1024),
        "points": (16, 64, 256, 1024),
        "repetition": tuple(range(10)),
    },
    quick={"bags": (16, 64), "points": (16, 128), "repetition": (0,)},
    measure_cell=measure_cell,
    summarise=summarise,
)
