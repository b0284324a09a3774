"""Counting the components of Gaussian mixtures, with the settings of the paper's authors.

Their settings are kept so that the scores can be compared, although they make the scores
optimistic: coordinates are standardised over both halves of the bags, and the ridge is picked on
the half that is held out.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.linalg import solve

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings import Embedding, MeanEmbedding, Sinkhorn, SlicedWasserstein
from distreg_dask.core.encoder import View
from distreg_dask.core.hilbert import Vectors
from distreg_dask.core.sinkhorn.failures import UnconvergedBags
from distreg_dask.errors import counted
from distreg_dask.experiments.design import Experiment, ExperimentSummary, JsonRow, doublings
from distreg_dask.experiments.embedders import embed_vectors, fit_view, mixture_batches
from distreg_dask.experiments.figures import heat_map, new_figure
from distreg_dask.experiments.published import KEYS

_PENALTIES = (0.01, 0.1, 1.0, 10.0, 100.0)  # The candidates for nλ.


def authors_embedding(name: str, dim: int, seed: int) -> Embedding:
    """Return the embedding called `name`, with the paper's settings."""
    rng = np.random.default_rng(seed)
    if name == "sinkhorn":
        return Sinkhorn(epsilon=0.05, reference=rng.uniform(-5, 5, (100, dim)))
    if name == "sliced":
        directions = rng.standard_normal((10, dim))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        return SlicedWasserstein(directions=directions, levels=np.linspace(0, 1, 10))
    return MeanEmbedding(kernel="linear")


def measure_cell(
    embedding: str, dim: int, max_modes: int, bags: int, points: int, repetition: int
) -> list[JsonRow]:
    """Score one cell. Bags on which Sinkhorn does not converge are left out, and counted."""
    view = fit_view(authors_embedding(embedding, dim, repetition), dim, repetition)
    batches = [
        _embed_converged(view, *part)
        for part in mixture_batches(bags, points, dim, max_modes, repetition)
    ]
    features, labels = (np.concatenate(column) for column in zip(*batches, strict=True))
    score = held_out_score(features, labels)
    return [{"explained_variance": score, "unsettled_bags": bags - len(labels)}]


def _embed_converged(view: View, bags: BagArray, labels: Array) -> tuple[Array, Array]:
    """Return the embeddings and labels of the bags on which the embedding converges."""
    try:
        return embed_vectors(view, bags), labels
    except UnconvergedBags as error:
        kept = ~np.isin(bags.ids, error.ids)
        return embed_vectors(view, bags[kept]), labels[kept]


def held_out_score(features: Array, labels: Array) -> float | None:
    """Fit on the first half of the bags, and return the best explained variance on the second.

    The best is taken over the ridges. The result is None if the second half's labels are all equal.
    """
    half = len(labels) // 2
    if not half or np.ptp(labels[half:]) == 0:
        return None
    spread = features.std(axis=0)
    scaled = Vectors((features - features.mean(axis=0)) / np.where(spread > 0, spread, 1))
    kernel = np.exp(-scaled.squared_distances(scaled[:half], np.float64) / features.shape[1])
    errors = (
        labels[half:]
        - kernel[half:] @ solve(kernel[:half] + shift * np.eye(half), labels[:half], assume_a="pos")
        for shift in _PENALTIES
    )
    return float(1 - min(map(np.var, errors)) / labels[half:].var())


def summarise(rows: pd.DataFrame, published: pd.DataFrame | None = None) -> ExperimentSummary:
    """Average the scores over the repetitions, and compare them with any `published` ones.

    The column ``gap`` is the difference in units of the published standard deviation.
    """
    table = (
        rows.astype({"explained_variance": float})
        .groupby(KEYS, sort=False, as_index=False)
        .agg(
            explained_variance=("explained_variance", "mean"),
            sd=("explained_variance", "std"),
            repetitions=("explained_variance", "count"),
            unsettled_bags=("unsettled_bags", "sum"),
        )
    )
    if published is not None:
        table = table.merge(published, how="left", on=KEYS)
        table["gap"] = (table.explained_variance - table.published) / table.published_sd
    problems = table.groupby(["dim", "max_modes"])
    figures = {
        f"-d{dim}-c{modes}": _draw_heat_maps(part, dim, modes) for (dim, modes), part in problems
    }
    return ExperimentSummary(table, figures, _describe_scores(table))


def _describe_scores(table: pd.DataFrame) -> list[str]:
    largest = table[table.bags == table.bags.max()]
    sizes = ", ".join(f"{size:,}" for size in largest.points.unique())
    lines = [f"Explained variance on {table.bags.max():,} bags, for N = {sizes}:"]
    for (name, dim, modes), part in largest.groupby(KEYS[:3], sort=False):
        scores = "  ".join(f"{score:6.3f}" for score in part.explained_variance)
        lines.append(f"  {name:<8}  d={dim:<3} C={modes:<3} {scores}")
    if "gap" in table and len(gaps := table.gap.dropna().abs()):
        lines.append(
            f"Within three published standard deviations: {(gaps <= 3).sum():,} of "
            f"{counted(len(gaps), 'cell')}. The widest gap is {gaps.max():.1f}."
        )
    else:
        lines.append("There are no published scores for these cells. Give them with --published.")
    if unconverged := int(table.unsettled_bags.sum()):
        lines.append(
            f"The scores leave out {counted(unconverged, 'bag')} on which Sinkhorn did not "
            "converge. See the column unsettled_bags."
        )
    return lines


def _draw_heat_maps(table: pd.DataFrame, dim: int, max_modes: int) -> Figure:
    columns = {"explained_variance": "measured"}
    if "published" in table and table.published.notna().any():
        columns["published"] = "published"
    title = f"Explained variance, d = {dim}, C = {max_modes}"
    height = min(3.2, 1 + 0.35 * table.bags.nunique())
    figure, axes = new_figure(len(columns), table.embedding.nunique(), title, height)
    for position, (name, part) in enumerate(table.groupby("embedding", sort=False)):
        for row, (column, source) in enumerate(columns.items()):
            heat_map(axes[row, position], part, column, f"{name}, {source}")
    return figure


EXPERIMENT = Experiment(
    "modes",
    full={
        "embedding": ("mean", "sliced", "sinkhorn"),
        "dim": (2, 10),
        "max_modes": (2, 10),
        "bags": doublings(16, 2048),
        "points": doublings(16, 2048),
        "repetition": tuple(range(20)),
    },
    quick={
        "dim": (2,),
        "max_modes": (10,),
        "bags": (64, 256),
        "points": (16, 64, 256),
        "repetition": (0, 1),
    },
    measure_cell=measure_cell,
    summarise=summarise,
)
