"""What an experiment is: a grid of independent cells, and a way to sum them up."""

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

Row: TypeAlias = dict[str, Any]
Grid: TypeAlias = Mapping[str, tuple[Any, ...]]

_LEAST = {"bags": 4, "points": 1, "dim": 1, "max_modes": 2}


@dataclass(frozen=True, eq=False)
class Summary:
    """A `table` over all repetitions, `figures` by the end of their names, and `findings`."""

    table: pd.DataFrame
    figures: dict[str, Figure]
    findings: list[str]


@dataclass(frozen=True, eq=False)
class Experiment:
    """An experiment and its presets.

    Attributes
    ----------
    full, quick : the values along each axis, of which one is ``repetition``
    measure : takes a keyword per axis, and returns rows of JSON values
    summarise : takes the rows of every cell, each beside its cell's values
    shared : axes that share their work, and so reach `measure` whole
    version : part of each cell's key; it goes up whenever `measure` changes its results
    """

    name: str
    full: Grid
    quick: Grid
    measure: Callable[..., list[Row]]
    summarise: Callable[[pd.DataFrame], Summary]
    shared: tuple[str, ...] = ()
    version: int = 1

    def cells(self, quick: bool, repetitions: int | None, axes: Mapping[str, Any]) -> list[Row]:
        """The cells of a preset, with the values of some `axes` replaced."""
        grid = {**self.full, **(self.quick if quick else {})}
        for axis, values in axes.items():
            listed = [values] if np.isscalar(values) else [] if values is None else list(values)
            if listed:
                grid[axis] = self._checked(axis, listed)
        if repetitions is not None:
            grid["repetition"] = tuple(range(_whole("repetitions", repetitions, least=1)))
        choices = [[values] if axis in self.shared else values for axis, values in grid.items()]
        return [dict(zip(grid, values, strict=True)) for values in product(*choices)]

    def _checked(self, axis: str, values: list[Any]) -> tuple[Any, ...]:
        if axis not in self.full or axis == "repetition":
            known = ", ".join(_flag(name) for name in self.full if name != "repetition")
            raise InputError(f"The experiment {self.name!r} has no {_flag(axis)}. It has {known}.")
        if axis != "embedding":
            return tuple(sorted({_whole(axis, value, _LEAST[axis]) for value in values}))
        for name in values:
            if name not in self.full[axis]:
                advice = suggestion(str(name), self.full[axis])
                raise InputError(
                    f"The experiment {self.name!r} has no embedding {name!r}. {advice}"
                )
        return tuple(dict.fromkeys(values))


def doublings(first: int, last: int) -> tuple[int, ...]:
    """`first`, twice that, and so on up to `last`."""
    return tuple(first << power for power in range((last // first).bit_length()))


def slope(sizes: Iterable[float], values: Iterable[float]) -> float:
    """The least-squares slope of log `values` against log `sizes`, or NaN with only one."""
    x, y = np.log(list(sizes)), np.log(list(values))
    return float(np.polyfit(x, y, 1)[0]) if len(x) > 1 else np.nan


def shown(value: float) -> str:
    """A slope, for a sentence."""
    return "unmeasured" if np.isnan(value) else f"{value:.2f}"


def _flag(axis: str) -> str:
    return "--" + axis.replace("_", "-")


def _whole(axis: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{_flag(axis)} is {value!r}, but should be a whole number from {least}.")
    return int(value)
