"""A target, the columns of the label matrix that it takes, and the scale on which it is fitted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array, offsets_of

_LARGEST_EXPONENT = 300.0  # The square of its exponential is still finite.

_Function = Callable[[Array], Array]

# Each transform of a target, its inverse, which gives a possible label for any score, and the
# inverse's derivative as a function of that label.
TRANSFORMS: dict[str | None, tuple[_Function, _Function, _Function]] = {
    None: (np.asarray, np.asarray, np.ones_like),
    "log": (np.log, lambda scores: np.exp(scores.clip(max=_LARGEST_EXPONENT)), np.asarray),
    "log1p": (
        np.log1p,
        lambda scores: np.expm1(scores.clip(max=_LARGEST_EXPONENT)),
        lambda labels: labels + 1,
    ),
    "sqrt": (np.sqrt, lambda scores: scores.clip(min=0) ** 2, lambda labels: 2 * np.sqrt(labels)),
    "arcsinh": (
        np.arcsinh,
        lambda scores: np.sinh(scores.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)),
        lambda labels: np.hypot(labels, 1),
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

    def slopes(self, scores: Array) -> Array:
        """Return the derivative of `in_own_units`."""
        return TRANSFORMS[self.transform][2](self.in_own_units(scores))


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
