"""The report's section on the scheduled runs, and its plots over time."""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any

import numpy as np

from distreg_dask.analysis.formatting import METRICS
from distreg_dask.artifacts import history
from distreg_dask.artifacts.history import Entry
from distreg_dask.report import plots
from distreg_dask.report.headlines import MAX_TARGETS
from distreg_storage import Store

_PLOTTED_ENTRIES = 400
_LISTED_ENTRIES = 30


def runs_section(store: Store) -> dict[str, Any] | None:
    """Return the plots and the newest entries that are not idle, or None if no run is recorded."""
    entries = history.read(store, _PLOTTED_ENTRIES).runs
    if not entries:
        return None
    eventful = [entry for entry in entries if not entry.idle]
    return {
        "pictures": _pictures(entries),
        "entries": eventful[::-1][:_LISTED_ENTRIES],
        "newest": entries[-1],
    }


def _pictures(entries: Sequence[Entry]) -> dict[str, bytes]:
    """Draw the live scores and distances. Users' names go in the titles, and are never drawn."""
    reviews = [(entry, entry.review) for entry in entries if entry.review and not entry.idle]
    series: dict[tuple[str, str], list[tuple[Entry, float]]] = {}
    for entry, review in reviews:
        for target, scores in list(review["scores"].items())[:MAX_TARGETS]:
            metric = "accuracy" if "accuracy" in scores else "rmse"
            title = f"Live {METRICS[metric]}: {target}"
            series.setdefault((title, METRICS[metric]), []).append((entry, scores[metric]))
    if reviews:
        distances = [(entry, review["distance"]) for entry, review in reviews]
        series["Distance of the new bags", "× the usual"] = distances
    served = [_moment(now) for before, now in pairwise(entries) if now.model != before.model]
    return {
        title: plots.over_time(
            [_moment(entry) for entry, _ in points],
            np.array([value for _, value in points], float),
            np.array([bool(entry.breaches) for entry, _ in points]),
            served,
            unit,
        )
        for (title, unit), points in series.items()
    }


def _moment(entry: Entry) -> datetime:
    return datetime.fromisoformat(entry.time)
