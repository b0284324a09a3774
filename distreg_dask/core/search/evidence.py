"""What the search works from: the distances of each view, and the labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from distreg_dask.core.arrays import Array


@dataclass(frozen=True, eq=False)
class Views:
    """V views of m bags, each in a unit that makes its mean squared distance 1.

    Attributes
    ----------
    distances : V arrays of shape (m, m)
    norms : V arrays of shape (m,)
    units : (V,) array
        What each view's squared distances were divided by.
    """

    names: Sequence[str]
    distances: Sequence[Array]
    norms: Sequence[Array]
    units: Array

    @classmethod
    def of(
        cls, names: Sequence[str], distances: Mapping[str, Array], norms: Mapping[str, Array]
    ) -> Self:
        """The named views, rescaled."""
        units = {name: float(distances[name].mean()) or 1.0 for name in names}
        return cls(
            names,
            [np.divide(distances[name], units[name], dtype=np.float64) for name in names],
            [norms[name] / units[name] for name in names],
            np.array(list(units.values())),
        )

    def __len__(self) -> int:
        return len(self.names)

    def select(self, kept: Array) -> "Views":
        """The views at the positions `kept`."""
        return Views(
            [self.names[view] for view in kept],
            [self.distances[view] for view in kept],
            [self.norms[view] for view in kept],
            self.units[kept],
        )

    def among(self, rows: Array) -> "Views":
        """The same views of some of the bags, given in increasing order."""
        if len(rows) == len(self.norms[0]):
            return self
        distances = [view.take(rows, axis=0).take(rows, axis=1) for view in self.distances]
        return Views(self.names, distances, [view[rows] for view in self.norms], self.units)

    def combine(self, weights: Array) -> tuple[Array, Array]:
        """The weighted sums of the squared distances and of the squared norms."""
        squared = weights[0] * self.distances[0]
        for weight, view in zip(weights[1:], self.distances[1:], strict=True):
            squared += weight * view
        return squared, weights @ np.array(self.norms)


@dataclass(frozen=True, eq=False)
class TargetGroup:
    """Targets that label the same bags.

    Attributes
    ----------
    rows : (k,) int array
    values : (k, T) array
    independent : float
        How many unrelated targets they are worth, so that a repeated one counts once.
    """

    rows: Array
    values: Array
    independent: float

    @classmethod
    def of(cls, rows: Array, values: Array) -> Self:
        """Keep the principal components of `values`: the loss depends on nothing else."""
        left, singular, _ = np.linalg.svd(values, full_matrices=False)
        power = singular**2 / np.sum(singular**2)
        kept = power > 1e-14
        return cls(rows, left[:, kept] * np.sqrt(power[kept]), float(1 / np.sum(power**2)))
