"""Targets as one numeric matrix: a column per number, and a one-hot column per class."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.errors import InputError, listing

MAX_CLASSES = 256
_LARGEST_EXPONENT = 300.0  # The square of its exponential is still finite.

# Each transform of a target, and its inverse, which gives a possible label for any score.
TRANSFORMS: dict[str | None, tuple[Callable[[Array], Array], Callable[[Array], Array]]] = {
    None: (np.asarray, np.asarray),
    "log": (np.log, lambda scores: np.exp(scores.clip(max=_LARGEST_EXPONENT))),
    "log1p": (np.log1p, lambda scores: np.expm1(scores.clip(max=_LARGEST_EXPONENT))),
    "sqrt": (np.sqrt, lambda scores: scores.clip(min=0) ** 2),
    "arcsinh": (
        np.arcsinh,
        lambda scores: np.sinh(scores.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)),
    ),
}


@dataclass(frozen=True)
class Target:
    """A column to predict.

    Attributes
    ----------
    classes : the names of its classes, or none for a number
    transform : the key in `TRANSFORMS` of the function of a number that the model is fitted to
    """

    name: str
    classes: tuple[str, ...] = ()
    transform: str | None = None

    @property
    def width(self) -> int:
        """The number of columns that the target takes in the label matrix."""
        return len(self.classes) or 1

    def transformed(self, labels: Array) -> Array:
        """Return labels on the model's scale. One that the transform cannot take becomes NaN."""
        with np.errstate(invalid="ignore", divide="ignore"):
            values = TRANSFORMS[self.transform][0](labels)
        return np.where(np.isfinite(values), values, np.nan)

    def in_own_units(self, scores: Array) -> Array:
        """Undo `transformed`."""
        return TRANSFORMS[self.transform][1](scores)


def target_columns(targets: tuple[Target, ...]) -> Iterator[tuple[Target, slice]]:
    """Yield each target with the slice of the label matrix's columns that it takes."""
    bounds = offsets_of(np.array([target.width for target in targets], int))
    for index, target in enumerate(targets):
        yield target, slice(int(bounds[index]), int(bounds[index + 1]))


def transforms_of(targets: tuple[Target, ...]) -> dict[str, str]:
    """Return the transform of each target that has one, by the target's name."""
    return {target.name: target.transform for target in targets if target.transform}


def in_own_units(targets: tuple[Target, ...], matrix: Array) -> Array:
    """Undo the targets' transforms in an (n, width) matrix of labels or scores."""
    return np.hstack([t.in_own_units(matrix[:, columns]) for t, columns in target_columns(targets)])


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

    @classmethod
    def of(cls, columns: Mapping[str, Array], task: str) -> Labels:
        """Encode the target `columns` as a label matrix.

        `task` is ``regress``, ``classify``, or ``auto`` to classify only the columns of text.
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
                target = Target(name, _checked_classes(name, as_text(np.unique(column[given]))))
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
        return Labels(self.targets, self.matrix[rows])

    def transformed(self, transforms: Mapping[str, str]) -> Labels:
        """Apply a transform to each named target. A label that it cannot take becomes NaN."""
        targets = tuple(replace(t, transform=transforms.get(t.name)) for t in self.targets)
        blocks = [t.transformed(self.matrix[:, columns]) for t, columns in target_columns(targets)]
        return Labels(targets, np.hstack(blocks))

    def in_own_units(self) -> Labels:
        """Undo `transformed`, to within rounding."""
        targets = tuple(replace(target, transform=None) for target in self.targets)
        return Labels(targets, in_own_units(self.targets, self.matrix))

    def without_labels(self, rows: Array) -> Labels:
        """Return a copy in which the bags at `rows` have no labels."""
        matrix = self.matrix.copy()
        matrix[rows] = np.nan
        return Labels(self.targets, matrix)

    def groups(self) -> list[tuple[Array, Array]]:
        """Group the columns that label the same bags, and return each group's (rows, columns)."""
        given = ~np.isnan(self.matrix.T)
        columns: dict[bytes, list[int]] = {}
        for index, mask in enumerate(given):
            columns.setdefault(mask.tobytes(), []).append(index)
        return [(np.flatnonzero(given[group[0]]), np.array(group)) for group in columns.values()]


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
