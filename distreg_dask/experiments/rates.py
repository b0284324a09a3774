"""How far the fit on bags of N points lies from the fit on the distributions, in the outer RKHS.

Bags are planar Gaussians, and the label is a smooth function of the mean, plus noise. The outer
kernel is Gaussian, λ is fixed and there is no intercept, as the theory assumes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.linalg import solve
from scipy.spatial.distance import cdist

from distreg_dask.core.arrays import Array
from distreg_dask.core.theory import earlier_bound, sampling_bound
from distreg_dask.experiments.design import (
    Experiment,
    ExperimentSummary,
    JsonRow,
    doublings,
    format_slope,
    slope,
)
from distreg_dask.experiments.embedders import (
    SMALL_EMBEDDINGS,
    cut_bags,
    embed_vectors,
    fit_view,
    mixture_batches,
)
from distreg_dask.experiments.figures import log_lines, new_figure

RIDGE = 0.05

_POPULATION_FACTOR = 16  # A bag this many times the largest stands in for its distribution.
_DRAWS = 4  # Independent samples of each size, from each set of distributions.
_LABEL_NOISE = 0.1


@dataclass(frozen=True, eq=False)
class KernelExpansion:
    """The function Σ αᵢ exp(−‖x − xᵢ‖²), whose `centres` xᵢ are in units of the length scale."""

    centres: Array
    coefficients: Array

    @classmethod
    def of(cls, centres: Array, labels: Array) -> KernelExpansion:
        """Fit kernel ridge regression with λ = `RIDGE`."""
        shifted = _kernel(centres, centres) + len(labels) * RIDGE * np.eye(len(labels))
        return cls(centres, solve(shifted, labels, assume_a="pos"))

    def inner(self, other: KernelExpansion) -> float:
        """Return the inner product with `other` in the RKHS."""
        return float(self.coefficients @ _kernel(self.centres, other.centres) @ other.coefficients)

    def squared_distance(self, other: KernelExpansion) -> float:
        """Return ‖self − other‖² in the RKHS."""
        return self.inner(self) - 2 * self.inner(other) + other.inner(other)


def _kernel(first: Array, second: Array) -> Array:
    matrix: Array = np.exp(-cdist(first, second, "sqeuclidean"))
    return matrix


def measure_cell(
    embedding: str, bags: Sequence[int], points: Sequence[int], repetition: int
) -> list[JsonRow]:
    """Measure the root mean square ``distance`` at each n and N, for one set of distributions."""
    view, means, populations = fit_view(SMALL_EMBEDDINGS[embedding], 2, repetition), [], []
    samples: dict[int, list[Array]] = {size: [] for size in points}
    for batch, _ in mixture_batches(max(bags), _POPULATION_FACTOR * max(points), 2, 1, repetition):
        means += [bag.mean(axis=0, dtype=np.float64) for bag in batch]
        populations.append(embed_vectors(view, batch))
        for size in points:
            drawn = embed_vectors(view, cut_bags(batch, size, _DRAWS))
            samples[size].append(drawn.reshape(len(batch), _DRAWS, -1))
    noise = np.random.default_rng([repetition, 1]).normal(0, _LABEL_NOISE, max(bags))
    labels = np.sin(np.sum(means, axis=1) / 3) + noise
    truth = np.concatenate(populations)
    length_scale = np.sqrt(2 * truth.var(axis=0).sum())

    rows = []
    for count in bags:
        ideal = KernelExpansion.of(truth[:count] / length_scale, labels[:count])
        magnitude = float(np.abs(labels[:count]).max() + ideal.inner(ideal) ** 0.5)
        for size in points:
            draws = np.concatenate(samples[size])[:count].swapaxes(0, 1) / length_scale
            squares = [
                ideal.squared_distance(KernelExpansion.of(draw, labels[:count])) for draw in draws
            ]
            distance = float(np.mean(squares) ** 0.5)
            rows.append(
                {"bags": count, "points": size, "distance": distance, "magnitude": magnitude}
            )
    return rows


def summarise(rows: pd.DataFrame) -> ExperimentSummary:
    """Tabulate the distances beside both bounds, and fit their slopes in n and in N.

    The bounds' constants are set to 1. The slopes are taken where n ≤ N, if the grid allows it.
    """
    table = rows.groupby(["embedding", "bags", "points"], sort=False, as_index=False).agg(
        distance=("distance", lambda values: np.mean(values**2) ** 0.5),
        magnitude=("magnitude", "mean"),
    )
    cells = list(zip(table.bags, table.points, table.magnitude, strict=True))
    table["bound"] = [
        sampling_bound(count, size, RIDGE, magnitude) for count, size, magnitude in cells
    ]
    table["earlier_bound"] = [earlier_bound(size, RIDGE, magnitude) for _, size, magnitude in cells]

    size = table.points.max()
    count = max(table.bags[table.bags <= table.points.min()], default=table.bags.min())
    lines = {"bags": table[table.points == size], "points": table[table.bags == count]}
    titles = {"bags": f"N = {size:,}", "points": f"n = {count:,}"}
    figure, axes = new_figure(1, 2, f"Distance from the fit on the distributions, λ = {RIDGE}")
    for panel, (along, line) in zip(axes[0], lines.items(), strict=True):
        bounds = line.groupby(along)[["bound", "earlier_bound"]].mean()
        guides = {"bound (moved)": bounds.bound, "earlier bound (moved)": bounds.earlier_bound}
        log_lines(panel, line, along, "distance", titles[along], guides)
        slopes = {
            name: slope(part[along], part.distance) for name, part in line.groupby("embedding")
        }
        table[f"slope_in_{along}"] = table.embedding.map(slopes)

    findings = [f"Slopes of the distance, in n at {titles['bags']} and in N at {titles['points']}:"]
    findings += [
        f"  {row.embedding:<8}  {format_slope(row.slope_in_bags)} in n, "
        f"{format_slope(row.slope_in_points)} in N"
        for row in table.drop_duplicates("embedding").itertuples()
    ]
    return ExperimentSummary(table, {"": figure}, findings)


EXPERIMENT = Experiment(
    "rates",
    full={
        "embedding": tuple(SMALL_EMBEDDINGS),
        "bags": doublings(32, 512),
        "points": doublings(128, 2048),
        "repetition": tuple(range(20)),
    },
    quick={"bags": doublings(16, 64), "points": doublings(64, 256), "repetition": (0, 1, 2, 3)},
    measure_cell=measure_cell,
    summarise=summarise,
    shared=("bags", "points"),
)
