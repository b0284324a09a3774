"""The report's plots, as PNG bytes. They do not use pyplot, so any thread may draw them."""

import io
import warnings
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from distreg_dask.analysis.formatting import PREDICTORS
from distreg_dask.core.arrays import Array

INK, MUTED, RULE, ACCENT, WARNING = "#1c2430", "#5b6675", "#dde2e9", "#1f66b3", "#c8551b"
# Okabe and Ito's colours, which colour-blind readers can tell apart, and then two more.
CLASS_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9"),
    *("#d55e00", "#d8c82a", "#000000", "#8c564b", "#999999"),
)
_MAX_WHISKERS = 120
_FEW_VALUES = 20
_MAX_NAMED_CLASSES = 12


def predicted_against_actual(
    actual: Array, predicted: Array, bounds: tuple[Array, Array] | None
) -> bytes:
    """Draw a dot per bag, highlighting the bags that lie outside their intervals.

    Only the first bags' intervals are drawn, so give the bags in random order.
    """
    values, x, name = np.unique(actual), actual, "Actual"
    # Labels with few distinct values, such as counts, are jittered so that dots do not overlap.
    if 1 < len(values) <= min(_FEW_VALUES, len(actual) / 5):
        jitter = np.random.default_rng(0).uniform(-0.2, 0.2, len(actual))
        x, name = actual + jitter * np.diff(values).min(), "Actual, with dots spread sideways"
    axes = _new_axes(name, "Predicted")
    axes.axline((actual[0], actual[0]), slope=1, color=MUTED, linewidth=0.8)
    missed = np.zeros(len(actual), bool)
    if bounds is not None:
        missed = (actual < bounds[0]) | (actual > bounds[1])
        shown = slice(_MAX_WHISKERS)
        colours = np.where(missed, WARNING, ACCENT)[shown].tolist()
        lower, upper = (bound[shown] for bound in bounds)
        axes.vlines(x[shown], lower, upper, colours, linewidth=0.8, alpha=0.22)
    for rows, colour in ((~missed, ACCENT), (missed, WARNING)):
        axes.scatter(x[rows], predicted[rows], _dot_size(len(actual)), colour, alpha=0.7, lw=0)
    return _to_png(axes)


def confusion(counts: Array, classes: Sequence[str]) -> bytes:
    """Draw the (C, C) counts of actual classes (rows) by predicted ones, shaded by row."""
    axes = _new_axes("Predicted", "Actual")
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    shades = LinearSegmentedColormap.from_list("shades", ["#f4f7fb", ACCENT])
    axes.imshow(shares, cmap=shades, vmin=0, vmax=1)
    axes.grid(visible=False)
    axes.spines[:].set_visible(False)
    if len(classes) > _MAX_NAMED_CLASSES:
        axes.set(xticks=[], yticks=[])
        return _to_png(axes)
    names = [name if len(name) <= 16 else f"{name[:15]}…" for name in classes]
    crowded = len(names) * max(map(len, names)) > 36
    rotation = {"rotation": 40, "ha": "right"} if crowded else {}
    axes.set_xticks(range(len(names)), names, minor=False, parse_math=False, **rotation)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    for row, column in np.ndindex(counts.shape):
        colour = "white" if shares[row, column] > 0.6 else INK
        size = 11 if len(names) <= 5 else 7
        text = f"{counts[row, column]:,}"
        axes.text(column, row, text, color=colour, size=size, ha="center", va="center")
    return _to_png(axes)


def bag_map(coordinates: Array, values: Array, classes: bool) -> bytes:
    """Draw bags at (n, 2) `coordinates`, coloured by a number or by the index of a class."""
    axes = _new_axes("", "")
    axes.set(xticks=[], yticks=[])
    axes.set_aspect("equal", adjustable="datalim")
    axes.spines[:].set(visible=True, color=RULE)
    x, y, size = coordinates[:, 0], coordinates[:, 1], _dot_size(len(values))
    if classes:
        colours = np.array(CLASS_COLOURS)[values.clip(max=len(CLASS_COLOURS) - 1)]
        axes.scatter(x, y, size, colours.tolist(), alpha=0.8, lw=0)
        return _to_png(axes)
    low, high = np.quantile(values, [0.01, 0.99])
    dots = axes.scatter(x, y, size, values, cmap="viridis", vmin=low, vmax=high, alpha=0.85, lw=0)
    _add_colour_bar(axes, dots, "")
    return _to_png(axes)


def influence_map(points: Array, influences: Array, names: Sequence[str]) -> bytes:
    """Draw points by one or two named columns, with the most influential on top."""
    rng, axes = np.random.default_rng(0), _new_axes("", "")
    order = np.argsort(np.abs(influences), kind="stable")
    columns = [_spread_out(column, rng) for column in points[order].T]
    x, y = columns if len(columns) > 1 else (columns[0], influences[order])
    titles = [*(f"{name:.40}" for name in names), "Influence"]
    axes.set_xlabel(titles[0], color=MUTED, parse_math=False)
    axes.set_ylabel(titles[1], color=MUTED, parse_math=False)
    for axis, column in zip((axes.xaxis, axes.yaxis), points.T, strict=False):
        if len(distinct := np.unique(column)) == 2:
            axis.set_ticks(distinct)
    limit = np.quantile(np.abs(influences), 0.998) or np.abs(influences).max() or 1
    shades = LinearSegmentedColormap.from_list("signed", [ACCENT, RULE, WARNING])
    size = _dot_size(len(x)) * 0.7
    dots = axes.scatter(x, y, size, influences[order], cmap=shades, vmin=-limit, vmax=limit, lw=0)
    _add_colour_bar(axes, dots, "Influence")
    return _to_png(axes)


def convergence(history: Sequence[float]) -> bytes:
    """Draw the solver's relative residual after each pass over the tiles."""
    axes = _new_axes("Pass over the tiles", "Relative residual", height=2.5)
    passes = range(1, len(history) + 1)
    marker = "o" if len(history) < 40 else ""
    residuals = np.maximum(history, 1e-17)
    axes.semilogy(passes, residuals, color=ACCENT, marker=marker, markersize=4)
    axes.set(xlim=(0, len(history) + 1), ylim=(residuals.min() / 10, 3 * max(1, residuals.max())))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _to_png(axes)


def over_time(
    times: Sequence[datetime], values: Array, breached: Array, served: Sequence[datetime], name: str
) -> bytes:
    """Draw a figure of each run, with its breaches marked, and a tick for each model `served`."""
    axes, moments = _new_axes("Time (UTC)", name, height=2.5), np.array(times)
    axes.plot(moments, values, color=ACCENT, linewidth=1, marker="o", markersize=3)
    axes.plot(moments[breached], values[breached], "X", color=WARNING, markersize=7)
    floor = axes.get_xaxis_transform()
    axes.plot(np.array(served), np.zeros(len(served)), "|", color=MUTED, transform=floor, ms=12)
    first, last = min(times), max([*times, *served])
    margin = max((last - first) / 20, timedelta(seconds=5))
    axes.set(xlim=(first - margin, last + margin))
    _mark_dates(axes)
    return _to_png(axes)


def backtest(over_time: Mapping[str, Sequence[Mapping[str, Any]]]) -> bytes:
    """Draw `Evaluation.over_time`: each target's error by period, beside two baselines'."""
    figure = Figure(figsize=(7, 0.4 + 2.4 * len(over_time)), dpi=200, layout="constrained")
    for place, (target, entries) in enumerate(over_time.items(), 1):
        axes = _styled(figure.add_subplot(len(over_time), 1, place), "", "")
        axes.set_ylabel(f"Error in {target:.24}", color=MUTED, parse_math=False)
        starts = np.array([entry["start"] for entry in entries], "datetime64[s]")
        for name, colour in (("constant", MUTED), ("boosted_trees", WARNING), ("model", ACCENT)):
            errors = [entry["error"][name] for entry in entries]
            style: dict[str, Any] = {
                "color": colour,
                "linewidth": 1.6 if name == "model" else 0.9,
                "markersize": 3,
            }
            axes.plot(starts, errors, "o-", label=PREDICTORS[name], **style)
        axes.set_ylim(bottom=0)
        _mark_dates(axes)
    lines = figure.axes[0].lines[::-1]
    figure.legend(handles=lines, loc="outside upper right", ncols=3, frameon=False, fontsize=9)
    return _to_png(figure.axes[0])


def _spread_out(values: Array, rng: np.random.Generator) -> Array:
    """Jitter a column that has few distinct values, so that its dots do not hide one another."""
    if 1 < len(distinct := np.unique(values)) <= _FEW_VALUES:
        return np.asarray(values + rng.uniform(-0.3, 0.3, len(values)) * np.diff(distinct).min())
    return values


def _add_colour_bar(axes: Axes, dots: PathCollection, title: str) -> None:
    scale = axes.figure.colorbar(dots, shrink=0.7)
    scale.set_label(title, color=MUTED)
    scale.ax.spines[:].set_visible(False)
    scale.ax.tick_params(colors=MUTED, length=0, labelsize=9)


def _mark_dates(axes: Axes) -> None:
    locator = AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    axes.xaxis.get_offset_text().set(color=MUTED, size=8)


def _new_axes(x_title: str, y_title: str, height: float = 3.6) -> Axes:
    axes = Figure(figsize=(4.6, height), dpi=200, layout="constrained").subplots()
    return _styled(axes, x_title, y_title)


def _styled(axes: Axes, x_title: str, y_title: str) -> Axes:
    axes.set_xlabel(x_title, color=MUTED)
    axes.set_ylabel(y_title, color=MUTED)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(RULE)
    axes.tick_params(which="both", colors=MUTED, length=0, labelsize=9)
    axes.grid(color=RULE, linewidth=0.5)
    axes.set_axisbelow(True)
    return axes


def _dot_size(count: int) -> float:
    return float(np.clip(300 / count**0.5, 6, 34))


def _to_png(axes: Axes) -> bytes:
    figure, file = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    with warnings.catch_warnings():
        # A class may be named in a script that the font lacks. The page names it too, as text.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format="png", facecolor="white", metadata={"Software": None})
    return file.getvalue()
