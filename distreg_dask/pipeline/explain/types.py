"""Sums of influence over known types of points, such as cell types."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.subgroups import value_codes
from distreg_dask.core.table import Table
from distreg_dask.pipeline.explain.influence import Influences
from distreg_dask.pipeline.explain.populations import importance
from distreg_dask.pipeline.explain.rows import output_columns, with_own_names


@dataclass(frozen=True, eq=False)
class TypeSums:
    """Sums over some bags, for each of V types. Those of two sets of bags can be added.

    Attributes
    ----------
    values : the V types, each as a tuple of text
    sums : arrays with a row for each type: its ``n_points`` and ``n_bags``, and its ``share``. With
        a column for each output, its weighted ``influence``, and its share in the ``high`` bags
    n_bags, n_high : the number of bags and, for each output, of those that are high
    """

    values: list[tuple[str, ...]]
    sums: Table
    n_bags: int
    n_high: Array

    @classmethod
    def of(cls, bags: BagArray, by: Sequence[str], found: Influences, average: Array) -> TypeSums:
        """Sum over the combinations of some columns' values. High bags are above the `average`."""
        (values, codes), shares = value_codes(bags, by), bags.shares()
        owners, is_high = np.repeat(np.arange(len(bags)), bags.sizes), found.predicted > average

        def total(columns: Array) -> Array:
            return np.column_stack([np.bincount(codes, shares * column) for column in columns.T])

        sums = Table(
            n_points=np.bincount(codes),
            n_bags=np.bincount(np.unique(owners * len(values) + codes) % len(values)),
            share=np.bincount(codes, shares),
            influence=total(found.values),
            high=total(is_high[owners]),
        )
        return cls([*map(tuple, values)], sums, len(bags), is_high.sum(axis=0))

    @classmethod
    def empty(cls, width: int) -> TypeSums:
        """Return the sums over no bags."""
        counts, columns = np.empty(0, np.int64), np.empty((0, width))
        sums = Table(
            n_points=counts, n_bags=counts, share=np.empty(0), influence=columns, high=columns
        )
        return cls([], sums, 0, np.zeros(width, int))

    def __add__(self, other: TypeSums) -> TypeSums:
        places = {value: place for place, value in enumerate(sorted({*self.values, *other.values}))}
        sums = Table(
            {n: np.zeros((len(places), *c.shape[1:]), c.dtype) for n, c in self.sums.items()}
        )
        for each in (self, other):
            rows = np.array([places[value] for value in each.values], int)
            for name, column in each.sums.items():
                sums[name][rows] += column
        return TypeSums([*places], sums, self.n_bags + other.n_bags, self.n_high + other.n_high)

    def table(self, model: Model, by: Sequence[str]) -> Table:
        """Return a row for each type, with the most important for the first target first."""
        sums, share = self.sums, self.sums["share"][:, None]
        with np.errstate(invalid="ignore", divide="ignore"):
            mean = sums["influence"] / share
            high = sums["high"] / self.n_high
            n_low = np.where(self.n_high < self.n_bags, self.n_bags - self.n_high, np.nan)
            low = (share - sums["high"]).clip(min=0) / n_low
        figures = {"influence": sums["influence"] / self.n_bags, "mean_influence": mean}
        figures |= {"share_high": high, "share_low": low}
        named = [output_columns(model, word, values).items() for word, values in figures.items()]
        ours = Table(column for of_output in zip(*named, strict=True) for column in of_output)
        ours |= {
            "share": sums["share"] / self.n_bags,
            **{n: sums[n] for n in ("n_points", "n_bags")},
        }
        names = np.array(self.values, object).reshape(-1, len(by))
        ranks = importance(mean, share, high, low)[:, : model.targets[0].width].max(axis=1)
        table = with_own_names(Table(zip(by, names.T, strict=True)), ours)
        return table.take(np.argsort(-ranks, kind="stable"))
