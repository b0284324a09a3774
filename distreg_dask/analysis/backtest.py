"""Backtests: folds that roll forward in time, and the error in each period that they predict."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np

from distreg_dask.analysis.splits import Folds
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.durations import in_words, parse_duration
from distreg_dask.core.labels import as_text, merge_groups, periods
from distreg_dask.core.table import factorize, grouped
from distreg_dask.errors import InputError, counted
from distreg_dask.pipeline.fit.labelling import twins
from distreg_dask.readers.events.times import as_iso
from distreg_dask.readers.events.windows import Window

_LEAST_HISTORY = 0.1  # A fold with a smaller share of the bags to train on is left out.
_PLOTTED_PERIODS = 24


@dataclass(frozen=True)
class Backtest:
    """Each fold predicts the bags of one `horizon`, from those that ended a `gap` before it.

    With no `horizon`, the folds share the later half of the bags.
    """

    horizon: timedelta | None = None
    gap: timedelta = timedelta(0)

    @classmethod
    def of(cls, horizon: object, gap: object) -> "Backtest":
        """Read the arguments of `Study.evaluate`, of which either may be None."""
        given: dict[str, timedelta] = {}
        for key, value in (("horizon", horizon), ("gap", gap)):
            try:
                given |= {} if value is None else {key: parse_duration(value)}
            except ValueError as error:
                raise InputError(f"--{key} is {value!r:.60}, but {error}.") from None
        backtest, none = cls(**given), timedelta(0)
        if backtest.gap < none or (backtest.horizon is not None and backtest.horizon <= none):
            raise InputError("--horizon must be longer than 0, and --gap must not be negative.")
        return backtest

    def folds(self, catalog: Catalog, count: int) -> Folds:
        """Make up to `count` folds of a catalog's bags, which all have times."""
        if count < 1:
            raise InputError(f"--folds is {count}. Give 1 or more.")
        roles, times = catalog.roles, catalog.times
        roles.require_time("--backtest")
        # A bag that is not a window is over just after its last row.
        ends = (
            Window.parse(roles.window).end(times) if roles.window else np.nextafter(times, np.inf)
        )
        groups = factorize(as_text(catalog.fields[roles.group]))[1] if roles.group else None
        groups = merge_groups(groups, twins(catalog, np.ones(len(catalog), bool)))
        fold, names, trains = np.full(len(times), -1), list[str](), list[Array]()
        for number, rows in grouped(self._stretches(times, count)):
            train = ends <= (origin := times[rows].min()) - self.gap.total_seconds()
            rows = rows if groups is None else rows[~np.isin(groups[rows], groups[train])]
            if number >= 0 and len(rows) and train.sum() >= max(2, _LEAST_HISTORY * len(times)):
                fold[rows] = len(names)
                names.append(as_iso(origin))
                trains.append(train)
        if not names:
            raise self._no_folds_error(times, roles.group)
        length = f" of {in_words(self.horizon)}" if self.horizon else ""
        gap = f", with a gap of {in_words(self.gap)}" if self.gap else ""
        new = f", on each {roles.group} that is new" if roles.group else ""
        description = f"a backtest of {counted(len(names), 'fold')}{length} from {names[0]}"
        return Folds(fold, tuple(names), description + gap + new, tuple(trains))

    def _stretches(self, times: Array, count: int) -> Array:
        """Number the last `count` stretches of time from 0. Earlier ones are negative."""
        if self.horizon:
            back = (times.max() - times) // self.horizon.total_seconds()
            return np.asarray(count - 1 - np.minimum(back, count), np.int64)
        shares = (1 + np.arange(count) / count) / 2
        starts = np.quantile(times, shares, method="higher")
        starts = np.maximum(starts, times[times > times.min()].min(initial=times.max()))
        return np.searchsorted(starts, times, side="right") - 1

    def _no_folds_error(self, times: Array, group: str | None) -> InputError:
        if group:
            return InputError(
                f"A backtest scores only the bags of a {group} that is new, and no fold has one "
                f"and a tenth of the bags before it. Give --group {group} for folds that ignore "
                "time."
            )
        return InputError(
            f"The labelled bags run from {as_iso(times.min())} to {as_iso(times.max())}, and no "
            "fold of a backtest has a tenth of them to train on before it. Shorten any "
            "--horizon or --gap, or give --split or --group for folds that ignore time."
        )


def errors_over_time(
    times: Array, losses: Mapping[str, Array], weights: Array
) -> list[dict[str, Any]]:
    """Return an entry of `Evaluation.over_time`, from `losses` that include the bags' `weights`."""
    return [
        {
            "start": as_iso(times[rows].min()),
            "n_bags": len(rows),
            "error": {
                name: float(loss[rows].sum() / weights[rows].sum()) ** 0.5
                for name, loss in losses.items()
            },
        }
        for _, rows in grouped(periods(times, _PLOTTED_PERIODS))
    ]
