"""Near-unbiasedness: an embedding's bias falls as 1/N, and its standard deviation as 1/√N.

A very large bag stands in for a mixture, and is cut into bags of N points. The mean of their
embeddings is compared with the embedding of the whole bag. Both use the same points, so their
first-order sampling noise cancels. That noise would otherwise be far larger than the bias.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from distreg_dask.core import simulate
from distreg_dask.experiments.design import (
    Experiment,
    ExperimentSummary,
    JsonRow,
    doublings,
    format_slope,
    slope,
)
from distreg_dask.experiments.embedders import SMALL_EMBEDDINGS, cut_bags, embed_vectors, fit_view
from distreg_dask.experiments.figures import log_lines, new_figure

_POPULATION_FACTOR = 64  # The bag that stands in for the mixture is this many times the largest N.
_MAX_MODES = 10
_ROUNDING = 1e-4  # A bias below this share of the standard deviation is float32 rounding.


def measure_cell(embedding: str, points: Sequence[int], repetition: int) -> list[JsonRow]:
    """Measure the ``bias`` and ``sd`` of an embedding at each N, as Hilbert norms."""
    view, rows = fit_view(SMALL_EMBEDDINGS[embedding], 2, repetition), []
    total = _POPULATION_FACTOR * max(points)
    source, _ = simulate.modes([0], total, 2, _MAX_MODES, repetition)
    for size in points:
        count = total // size
        drawn = embed_vectors(view, cut_bags(source, size, count))
        (whole,) = embed_vectors(view, cut_bags(source, size * count, 1))
        bias, variance = np.linalg.norm(drawn.mean(axis=0) - whole), drawn.var(axis=0, ddof=1).sum()
        rows.append({"points": size, "bias": float(bias), "sd": float(variance**0.5)})
    return rows


def summarise(rows: pd.DataFrame) -> ExperimentSummary:
    """Take root mean squares over the mixtures, and fit their slopes in N.

    A bias that is only rounding error gets no slope.
    """
    table = rows.groupby(["embedding", "points"], sort=False, as_index=False)[["bias", "sd"]].agg(
        lambda values: np.mean(values**2) ** 0.5
    )
    findings = ["Slopes in N:"]
    for name, part in table.groupby("embedding", sort=False):
        biased = (part.bias > _ROUNDING * part.sd).all()
        bias_slope = slope(part.points, part.bias) if biased else np.nan
        sd_slope = slope(part.points, part.sd)
        table.loc[part.index, ["biased", "bias_slope", "sd_slope"]] = biased, bias_slope, sd_slope
        bias = f"bias {format_slope(bias_slope)}" if biased else "no bias beyond rounding"
        findings.append(f"  {name:<8}  standard deviation {format_slope(sd_slope)}, {bias}")

    sizes = pd.Series(table.points.unique(), table.points.unique())
    shown_bias = table[table.biased.astype(bool)]
    figure, axes = new_figure(1, 1 + (not shown_bias.empty), "The error of an embedding")
    log_lines(axes[0, 0], table, "points", "sd", "standard deviation", {"1/√N": sizes**-0.5})
    if not shown_bias.empty:
        log_lines(axes[0, 1], shown_bias, "points", "bias", "bias", {"1/N": 1 / sizes})
    return ExperimentSummary(table, {"": figure}, findings)


EXPERIMENT = Experiment(
    "bias",
    full={
        "embedding": tuple(SMALL_EMBEDDINGS),
        "points": doublings(16, 2048),
        "repetition": tuple(range(20)),
    },
    quick={"points": doublings(16, 256), "repetition": (0, 1)},
    measure_cell=measure_cell,
    summarise=summarise,
    shared=("points",),
)
