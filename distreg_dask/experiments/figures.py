"""The two kinds of picture that experiments draw: heat maps, and lines on logarithmic axes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

# Okabe and Ito's colours, which readers who are colour-blind can tell apart.
_COLOURS = {
    "mean": "#0072B2",
    "fourier": "#56B4E9",
    "sliced": "#D55E00",
    "sinkhorn": "#009E73",
    "auto": "#CC79A7",
}
_AXIS_TITLES = {"bags": "bags, n", "points": "points in a bag, N"}


def new_figure(rows: int, columns: int, title: str, height: float = 3.2) -> tuple[Figure, Any]:
    """Return a new figure, and its (rows, columns) array of axes."""
    figure = Figure((3.9 * columns, height * rows + 0.3), dpi=90, layout="constrained")
    figure.suptitle(title)
    return figure, figure.subplots(rows, columns, squeeze=False)


def heat_map(axes: Axes, table: pd.DataFrame, column: str, title: str) -> None:
    """Draw a score between 0 and 1 by ``bags`` and ``points``, with the value in each cell."""
    grid = table.pivot(index="bags", columns="points", values=column)
    axes.imshow(grid, origin="lower", aspect="auto", cmap="viridis", vmin=0, vmax=1)
    size = 7 if grid.shape[1] > 5 else 9
    for (row, position), value in np.ndenumerate(grid.to_numpy()):
        if not np.isnan(value):
            colour = "black" if value > 0.6 else "white"
            axes.text(position, row, f"{value:.2f}", ha="center", va="center", c=colour, size=size)
    axes.set_xticks(range(grid.shape[1]), map(str, grid.columns), size=size)
    axes.set_yticks(range(grid.shape[0]), map(str, grid.index), size=size)
    axes.set(xlabel=_AXIS_TITLES["points"], ylabel=_AXIS_TITLES["bags"], title=title)


def log_lines(
    axes: Axes,
    table: pd.DataFrame,
    along: str,
    column: str,
    title: str,
    guides: Mapping[str, pd.Series] | None = None,
) -> None:
    """Draw `column` against `along` on logarithmic axes, with a line per embedding.

    `guides` are theoretical curves. Their constants are unknown, so each is scaled to start just
    above the measurements.
    """
    for name, rows in table.groupby("embedding", sort=False):
        axes.loglog(rows[along], rows[column], "o-", ms=4, color=_COLOURS[name], label=name)
    for (name, guide), style in zip((guides or {}).items(), ("--", ":"), strict=False):
        scaled = guide * (1.3 * table[column].max() / guide.iloc[0])
        axes.loglog(guide.index, scaled, style, color="0.3", label=name)
    ticks = sorted(set(table[along]))
    axes.set_xticks(ticks, map(str, ticks), size=8)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlabel=_AXIS_TITLES[along], title=title)
    axes.legend(frameon=False, fontsize=8)
