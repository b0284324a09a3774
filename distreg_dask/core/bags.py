"""Bags of weighted points, held as one ragged array."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, overload

import numpy as np

from distreg_dask.core.arrays import Array, offsets_of, ranges


@dataclass(frozen=True, eq=False)
class Categorical:
    """A column of text: row i holds ``levels[codes[i]]``. A missing value is the level ``""``."""

    codes: Array  # (P,) int32
    levels: Array  # (k,) distinct str objects, some of which no row may use

    def __getitem__(self, rows: slice | Array) -> Categorical:
        return Categorical(self.codes[rows], self.levels)

    @classmethod
    def concatenate(cls, columns: Sequence[Categorical]) -> Categorical:
        """Join columns end to end. The result's levels are the sorted union of their levels."""
        levels = np.unique(np.concatenate([column.levels for column in columns]))
        codes = [np.searchsorted(levels, column.levels)[column.codes] for column in columns]
        return cls(np.concatenate(codes).astype(np.int32), levels)


@dataclass(frozen=True, eq=False, repr=False)
class BagArray:
    """A sequence of n bags, whose P points are stored one after another in a single array.

    The constructor does not check its arguments; the ``from_*`` methods of the subclass `Bags` do.
    An integer index gives one bag's points. A slice, a mask or an index array gives those bags.

    Attributes
    ----------
    points : (P, d) float32 or float64 array
        The numeric columns. Bag i is ``points[offsets[i]:offsets[i + 1]]``.
    offsets : (n + 1,) int64 array
        The row at which each bag starts, followed by P.
    ids : (n,) array of str objects
    weights : (P,) float64 array, or None for equal weights
        The weights as they were given. An embedding normalises them within each bag.
    columns : tuple of str
        The names of the d numeric columns, or ``()`` if they have none.
    categories : mapping of str to Categorical
        The text columns, each with a value per point.
    covariates : mapping of str to (n,) array
        The columns with a value per bag, as float64 or str objects.
    read_as : mapping, optional
        If the bags were made from a table, the roles and rules by which it was read, as JSON.
    """

    points: Array
    offsets: Array
    ids: Array
    weights: Array | None = None
    columns: tuple[str, ...] = ()
    categories: Mapping[str, Categorical] = field(default_factory=dict)
    covariates: Mapping[str, Array] = field(default_factory=dict)
    read_as: Mapping[str, Any] | None = None

    @classmethod
    def concatenate(cls, groups: Sequence[Self]) -> Self:
        """Join several sets of bags that have the same columns, in order."""
        first = groups[0]
        if len(groups) == 1:
            return first
        weighted = any(group.weights is not None for group in groups)
        return cls(
            np.concatenate([group.points for group in groups]),
            offsets_of(np.concatenate([group.sizes for group in groups])),
            np.concatenate([group.ids for group in groups]),
            np.concatenate([group.point_weights() for group in groups]) if weighted else None,
            first.columns,
            {
                name: Categorical.concatenate([group.categories[name] for group in groups])
                for name in first.categories
            },
            {
                name: np.concatenate([group.covariates[name] for group in groups])
                for name in first.covariates
            },
            first.read_as,
        )

    @property
    def shape(self) -> tuple[int]:
        """The tuple ``(n,)``. With it, scikit-learn indexes bags without making a list of them."""
        return (len(self),)

    @property
    def dim(self) -> int:
        """The number of numeric columns."""
        return int(self.points.shape[1])

    @property
    def sizes(self) -> Array:
        """The (n,) number of points in each bag."""
        return np.diff(self.offsets)

    def point_weights(self) -> Array:
        """Return the (P,) weights as they were given, or ones if the bags are unweighted."""
        return np.ones(len(self.points)) if self.weights is None else self.weights

    def masses(self) -> Array:
        """Return the (n,) total weight of each bag. An unweighted point weighs 1."""
        if self.weights is None:
            return self.sizes.astype(np.float64)
        return np.add.reduceat(self.weights, self.offsets[:-1])

    def shares(self) -> Array:
        """Return the (P,) weights, normalised to sum to 1 within each bag."""
        shares: Array = self.point_weights() / np.repeat(self.masses(), self.sizes)
        return shares

    def effective_sizes(self) -> Array:
        """Return Kish's (Σw)² / Σw², the number of equally weighted points each bag is worth."""
        if self.weights is None:
            return self.masses()
        sizes: Array = 1 / np.add.reduceat(self.shares() ** 2, self.offsets[:-1])
        return sizes

    def regroup(self, rows: slice | Array, sizes: Array, parents: slice | Array) -> Self:
        """Build new bags from some of the points.

        The points at `rows` are cut, in order, into bags of the given `sizes`. New bag i takes its
        id and covariates from the present bag ``parents[i]``.
        """
        return replace(
            self,
            points=self.points[rows],
            offsets=offsets_of(sizes),
            ids=self.ids[parents],
            weights=None if self.weights is None else self.weights[rows],
            categories={name: column[rows] for name, column in self.categories.items()},
            covariates={name: column[parents] for name, column in self.covariates.items()},
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Array: ...
    @overload
    def __getitem__(self, index: slice | Array | Sequence[int]) -> Self: ...
    def __getitem__(self, index: Any) -> Array | Self:
        if isinstance(index, tuple) and index[1:] == (...,):  # scikit-learn passes [rows, ...].
            index = index[0]
        starts, stops = self.offsets[:-1][index], self.offsets[1:][index]
        if np.ndim(starts) == 0:
            return self.points[starts:stops]
        adjacent = len(starts) > 0 and np.array_equal(starts[1:], stops[:-1])
        rows = slice(starts[0], stops[-1]) if adjacent else ranges(starts, stops - starts)
        return self.regroup(rows, stops - starts, index)

    def __repr__(self) -> str:
        columns = self.dim + len(self.categories)
        return f"Bags({len(self):,} bags, {len(self.points):,} points, {columns} columns)"
