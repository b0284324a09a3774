"""Near-unbiasedness: an embedding's bias falls as 1/N, and its standard deviation as 1/√N.

A very large bag stands in for a mixture, and is cut into bags of N points. The mean of their
embeddings is compared with the embedding of the whole. Both rest on the same points, so the noise
of first order cancels, which would otherwise drown the bias.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from distreg_dask.core import simulate
from distreg_dask.experiments.design import Experiment, Row, Summary, doublings, shown, slope
from distreg_dask.experiments.embedders import SMALL, fitted, pieces, vectors
from distreg_dask.experiments.figures import log_lines, panels

_STAND_IN = 64  # The whole is this many times the largest bag.
_MAX_MODES = 10
_ROUNDING = 1e-4  # A bias below this share of the standard deviation is float32 rounding.


def measure(embedding: str, points: Sequence[int], repetition: int) -> list[Row]:
    """The ``bias`` and ``sd`` at each N for one mixture, as Hilbert norms."""
    view, rows = fitted(SMALL[embedding], 2, repetition), []
    total = _STAND_IN * max(points)
    source, _ = simulate.modes([0], total, 2, _MAX_MODES, repetition)
    for size in points:
        count = total // size
        drawn = vectors(view, pieces(source, size, count))
        (whole,) = vectors(view, pieces(source, size * count, 1))
        bias, variance = np.linalg.norm(drawn.mean(axis=0) - whole), drawn.var(axis=0, ddof=1).sum()
        rows.append({"points": size, "bias": float(bias), "sd": float(variance**0.5)})
    return rows


def summarise(rows: pd.DataFrame) -> Summary:
    """Root mean squares over the mixtures, and their slopes. A bias of rounding has none."""
    table = rows.groupby(["embedding", "points"], sort=False, as_index=False)[["bias", "sd"]].agg(
        lambda values: np.mean(values**2) ** 0.5
    )
    findings = ["Slopes in N:"]
    for name, part in table.groupby("embedding", sort=False):
        biased = (part.bias > _ROUNDING * part.sd).all()
        of_bias = slope(part.points, part.bias) if biased else np.nan
        of_sd = slope(part.points, part.sd)
        table.loc[part.index, ["biased", "bias_slope", "sd_slope"]] = biased, of_bias, of_sd
        bias = f"bias {shown(of_bias)}" if biased else "no bias beyond rounding"
        findings.append(f"  {name:<8}  standard deviation {shown(of_sd)}, {bias}")

    sizes = pd.Series(table.points.unique(), table.points.unique())
    shown_bias = table[table.biased.astype(bool)]
    figure, axes = panels(1, 1 + (not shown_bias.empty), "The error of an embedding")
    log_lines(axes[0, 0], table, "points", "sd", "standard deviation", {"1/√N": sizes**-0.5})
    if not shown_bias.empty:
        log_lines(axes[0, 1], shown_bias, "points", "bias", "bias", {"1/N": 1 / sizes})
    return Summary(table, {"": figure}, findings)


EXPERIMENT = Experiment(
    "bias",
    full={"embedding": tuple(SMALL), "points": doublings(16, 2048), "repetition": tuple(range(20))},
    quick={"points": doublings(16, 256), "repetition": (0, 1)},
    measure=measure,
    summarise=summarise,
    shared=("points",),
)
