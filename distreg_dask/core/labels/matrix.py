"""Targets as one numeric matrix: a column per number, and a one-hot column per class."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.labels.design import INDEPENDENT, Design
from distreg_dask.core.labels.targets import Target, in_own_units, target_columns
from distreg_dask.errors import InputError, listing

MAX_CLASSES = 256


def is_given(column: Array) -> Array:
    """Return the mask of the bags that have a value: a number other than NaN, or non-empty text."""
    given: Array = column != "" if column.dtype == object else ~np.isnan(column)
    return given


def as_text(column: Array) -> Array:
    """Convert a bag-level column to text. 3.0 becomes ``"3"``, and NaN the empty string."""
    if column.dtype == object:
        return column
    values, codes = np.unique(column + 0.0, return_inverse=True)
    names = ["" if np.isnan(value) else repr(float(value)).removesuffix(".0") for value in values]
    text: Array = np.array(names, object)[codes]
    return text


@dataclass(frozen=True, eq=False)
class Labels:
    """The labels of n bags as an (n, width) float64 matrix, with NaN where a bag has none.

    The labels of a target that has a transform are transformed.
    """

    targets: tuple[Target, ...]
    matrix: Array
    design: Design = INDEPENDENT

    @classmethod
    def of(
        cls, columns: Mapping[str, Array], task: str, orders: Mapping[str, Sequence[str]] = {}
    ) -> Labels:
        """Encode the target `columns` as a label matrix.

        `task` is ``regress``, ``classify``, or ``auto`` to classify only the columns of text.
        Classes are sorted, but those that `orders` lists for a target come first, in that order.
        """
        targets, blocks = [], []
        for name, column in columns.items():
            given = is_given(column)
            if given.sum() < 2:
                raise InputError(
                    f"The target {name!r} has a value for {given.sum()} of {len(column):,} bags, "
                    "and a fit needs at least 2. Add labelled bags, or labels with --targets."
                )
            if column.dtype == object and task == "regress":
                raise InputError(
                    f"The target {name!r} holds text, such as {column[given][0]!r}, and regression "
                    "needs numbers. Use --task classify, or pick other targets with --target."
                )
            if column.dtype == object or task == "classify":
                present = _checked_classes(name, as_text(np.unique(column[given])))
                listed = [level for level in orders.get(name, ()) if level in present]
                target = Target(name, tuple(dict.fromkeys([*listed, *present])))
                block = as_text(column)[:, None] == np.array(target.classes, object)
            else:
                _check_magnitude(name, float(np.abs(column[given]).max()))
                target, block = Target(name), column[:, None]
            targets.append(target)
            blocks.append(np.where(given[:, None], block, np.nan))
        return cls(tuple(targets), np.hstack(blocks))

    @property
    def classify(self) -> bool:
        """Whether every target has classes."""
        return all(target.classes for target in self.targets)

    @property
    def labelled(self) -> Array:
        """The (n,) mask of the bags that have a label for at least one target."""
        return np.asarray(~np.isnan(self.matrix).all(axis=1))

    def __getitem__(self, rows: Array) -> Labels:
        return Labels(self.targets, self.matrix[rows], self.design[rows])

    def transformed(self, transforms: Mapping[str, str]) -> Labels:
        """Apply a transform to each named target. A label that it cannot take becomes NaN."""
        targets = tuple(replace(t, transform=transforms.get(t.name)) for t in self.targets)
        blocks = [t.transformed(self.matrix[:, columns]) for t, columns in target_columns(targets)]
        return Labels(targets, np.hstack(blocks), self.design)

    def in_own_units(self) -> Labels:
        """Undo `transformed`, to within rounding."""
        targets = tuple(replace(target, transform=None) for target in self.targets)
        return Labels(targets, in_own_units(self.targets, self.matrix), self.design)

    def without_labels(self, rows: Array) -> Labels:
        """Return a copy in which the bags at `rows` have no labels."""
        matrix = self.matrix.copy()
        matrix[rows] = np.nan
        return replace(self, matrix=matrix)

    def patterns(self) -> list[tuple[Array, Array]]:
        """Return the (rows, columns) of each set of columns that label the same bags."""
        given = ~np.isnan(self.matrix.T)
        columns: dict[bytes, list[int]] = {}
        for index, mask in enumerate(given):
            columns.setdefault(mask.tobytes(), []).append(index)
        return [(np.flatnonzero(given[alike[0]]), np.array(alike)) for alike in columns.values()]

    def means(self) -> Array:
        """Return the weighted mean of each column."""
        means = np.zeros(self.matrix.shape[1])
        for rows, columns in self.patterns():
            if len(rows):
                means[columns] = self.design[rows].mean(self.matrix[np.ix_(rows, columns)])
        return means


def _check_magnitude(name: str, largest: float) -> None:
    if largest and not 1e-100 < largest < 1e100:
        raise InputError(
            f"The target {name!r} reaches {largest:.3g}, but its largest magnitude must lie "
            "between 1e-100 and 1e100 for squared errors to be computed. Give it in other units."
        )


def _checked_classes(name: str, values: Array) -> tuple[str, ...]:
    if not 2 <= len(values) <= MAX_CLASSES:
        raise InputError(
            f"The target {name!r} has {len(values):,} distinct values ({listing(values)}), and "
            f"classification takes 2 to {MAX_CLASSES}. Check the column, or pick others with "
            "--target."
        )
    return tuple(values)
