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
from distreg_dask.experiments.design import Experiment, Row, Summary, doublings, shown, slope
from distreg_dask.experiments.embedders import SMALL, fitted, mixtures, pieces, vectors
from distreg_dask.experiments.figures import log_lines, panels

RIDGE = 0.05

_STAND_IN = 16  # A bag this many times the largest stands in for its distribution.
_DRAWS = 4  # Independent samples of each size, from each set of distributions.
_LABEL_NOISE = 0.1


@dataclass(frozen=True, eq=False)
class Fit:
    """The function Σ αᵢ exp(−‖x − xᵢ‖²), whose `centres` xᵢ are in units of the length scale."""

    centres: Array
    coefficients: Array

    @classmethod
    def of(cls, centres: Array, labels: Array) -> Fit:
        """Kernel ridge regression at `RIDGE`."""
        shifted = _kernel(centres, centres) + len(labels) * RIDGE * np.eye(len(labels))
        return cls(centres, solve(shifted, labels, assume_a="pos"))

    def inner(self, other: Fit) -> float:
        """The inner product of the RKHS."""
        return float(self.coefficients @ _kernel(self.centres, other.centres) @ other.coefficients)

    def squared_distance(self, other: Fit) -> float:
        """‖self − other‖² in the RKHS."""
        return self.inner(self) - 2 * self.inner(other) + other.inner(other)


def _kernel(first: Array, second: Array) -> Array:
    matrix: Array = np.exp(-cdist(first, second, "sqeuclidean"))
    return matrix


def measure(
    embedding: str, bags: Sequence[int], points: Sequence[int], repetition: int
) -> list[Row]:
    """The root mean square ``distance`` at each n and N, for one set of distributions."""
    view, means, wholes = fitted(SMALL[embedding], 2, repetition), [], []
    samples: dict[int, list[Array]] = {size: [] for size in points}
    for batch, _ in mixtures(max(bags), _STAND_IN * max(points), 2, 1, repetition):
        means += [bag.mean(axis=0, dtype=np.float64) for bag in batch]
        wholes.append(vectors(view, batch))
        for size in points:
            drawn = vectors(view, pieces(batch, size, _DRAWS))
            samples[size].append(drawn.reshape(len(batch), _DRAWS, -1))
    noise = np.random.default_rng([repetition, 1]).normal(0, _LABEL_NOISE, max(bags))
    labels = np.sin(np.sum(means, axis=1) / 3) + noise
    truth = np.concatenate(wholes)
    length_scale = np.sqrt(2 * truth.var(axis=0).sum())

    rows = []
    for count in bags:
        ideal = Fit.of(truth[:count] / length_scale, labels[:count])
        magnitude = float(np.abs(labels[:count]).max() + ideal.inner(ideal) ** 0.5)
        for size in points:
            draws = np.concatenate(samples[size])[:count].swapaxes(0, 1) / length_scale
            squares = [ideal.squared_distance(Fit.of(draw, labels[:count])) for draw in draws]
            distance = float(np.mean(squares) ** 0.5)
            rows.append(
                {"bags": count, "points": size, "distance": distance, "magnitude": magnitude}
            )
    return rows


def summarise(rows: pd.DataFrame) -> Summary:
    """Distances beside both bounds at a constant of 1, and slopes where n ≤ N if possible."""
    table = rows.groupby(["embedding", "bags", "points"], sort=False, as_index=False).agg(
        distance=("distance", lambda values: np.mean(values**2) ** 0.5),
        magnitude=("magnitude", "mean"),
    )
    cells = list(zip(table.bags, table.points, table.magnitude, strict=True))
    table["bound"] = [sampling_bound(count, size, RIDGE, most) for count, size, most in cells]
    table["earlier_bound"] = [earlier_bound(size, RIDGE, most) for _, size, most in cells]

    size = table.points.max()
    count = max(table.bags[table.bags <= table.points.min()], default=table.bags.min())
    lines = {"bags": table[table.points == size], "points": table[table.bags == count]}
    titles = {"bags": f"N = {size:,}", "points": f"n = {count:,}"}
    figure, axes = panels(1, 2, f"Distance from the fit on the distributions, λ = {RIDGE}")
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
        f"  {row.embedding:<8}  {shown(row.slope_in_bags)} in n, {shown(row.slope_in_points)} in N"
        for row in table.drop_duplicates("embedding").itertuples()
    ]
    return Summary(table, {"": figure}, findings)


EXPERIMENT = Experiment(
    "rates",
    full={
        "embedding": tuple(SMALL),
        "bags": doublings(32, 512),
        "points": doublings(128, 2048),
        "repetition": tuple(range(20)),
    },
    quick={"bags": doublings(16, 64), "points": doublings(64, 256), "repetition": (0, 1, 2, 3)},
    measure=measure,
    summarise=summarise,
    shared=("bags", "points"),
)
