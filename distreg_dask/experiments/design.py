"""The definition of an experiment: a grid of independent cells, and a way to summarise them.

A *cell* is one combination of a value from each axis of the grid, such as ``bags`` or ``points``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from distreg_dask.errors import InputError, suggestion

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

JsonRow: TypeAlias = dict[str, Any]
AxisValues: TypeAlias = Mapping[str, tuple[Any, ...]]

_MINIMUMS = {"bags": 4, "points": 1, "dim": 1, "max_modes": 2}


@dataclass(frozen=True, eq=False)
class ExperimentSummary:
    """An experiment's results over all repetitions.

    `figures` are keyed by the suffix of their file names, and `findings` are lines of text.
    """

    table: pd.DataFrame
    figures: dict[str, Figure]
    findings: list[str]


@dataclass(frozen=True, eq=False)
class Experiment:
    """An experiment and its presets.

    Attributes
    ----------
    full, quick : mapping of str to tuple
        The values along each axis, one of which is ``repetition``. `quick` overrides some of them.
    measure : callable
        Measures one cell. It takes a keyword per axis, and returns rows of JSON values.
    summarise : callable
        Takes a frame of every cell's rows, which also has a column for each axis.
    shared : tuple of str
        Axes whose values share work. `measure_cell` is given all their values at once.
    version : int
        Part of each stored cell's key. Increase it whenever `measure_cell` changes its results.
    """

    name: str
    full: AxisValues
    quick: AxisValues
    measure_cell: Callable[..., list[JsonRow]]
    summarise: Callable[[pd.DataFrame], ExperimentSummary]
    shared: tuple[str, ...] = ()
    version: int = 1

    def cells(self, quick: bool, repetitions: int | None, axes: Mapping[str, Any]) -> list[JsonRow]:
        """List the cells of a preset, with the values of some `axes` replaced."""
        grid = {**self.full, **(self.quick if quick else {})}
        for axis, values in axes.items():
            listed = [values] if np.isscalar(values) else [] if values is None else list(values)
            if listed:
                grid[axis] = self._checked_values(axis, listed)
        if repetitions is not None:
            grid["repetition"] = tuple(
                range(_checked_integer("repetitions", repetitions, minimum=1))
            )
        choices = [[values] if axis in self.shared else values for axis, values in grid.items()]
        return [dict(zip(grid, values, strict=True)) for values in product(*choices)]

    def _checked_values(self, axis: str, values: list[Any]) -> tuple[Any, ...]:
        if axis not in self.full or axis == "repetition":
            known = ", ".join(_flag(name) for name in self.full if name != "repetition")
            raise InputError(f"The experiment {self.name!r} has no {_flag(axis)}. It has {known}.")
        if axis != "embedding":
            return tuple(
                sorted({_checked_integer(axis, value, _MINIMUMS[axis]) for value in values})
            )
        for name in values:
            if name not in self.full[axis]:
                hint = suggestion(str(name), self.full[axis])
                raise InputError(f"The experiment {self.name!r} has no embedding {name!r}. {hint}")
        return tuple(dict.fromkeys(values))


def doublings(first: int, last: int) -> tuple[int, ...]:
    """Return `first`, twice that, and so on up to `last`."""
    return tuple(first << power for power in range((last // first).bit_length()))


def slope(sizes: Iterable[float], values: Iterable[float]) -> float:
    """Return the least-squares slope of log `values` against log `sizes`, or NaN for one size."""
    x, y = np.log(list(sizes)), np.log(list(values))
    return float(np.polyfit(x, y, 1)[0]) if len(x) > 1 else np.nan


def format_slope(value: float) -> str:
    """Format a slope to two decimals, or as ``unmeasured`` if it is NaN."""
    return "unmeasured" if np.isnan(value) else f"{value:.2f}"


def _flag(axis: str) -> str:
    return "--" + axis.replace("_", "-")


def _checked_integer(axis: str, value: Any, minimum: int) -> int:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(
            f"{_flag(axis)} is {value!r}, but should be a whole number of at least {minimum}."
        )
    return int(value)
