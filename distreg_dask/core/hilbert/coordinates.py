"""What is common to embedded bags that are rows of numbers, whatever their distance."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled

# A strip of this many rows stays in cache, and is long enough to amortise BLAS's packing.
_STRIP = 256


@dataclass(frozen=True, eq=False)
class Coordinates(ABC):
    """n bags as rows of D numbers, whose distances depend only on the rows' differences.

    Attributes
    ----------
    values : (n, D) float32 or float64 array
    stored_as : str
        The name of the stored array, which tells the subclass.
    power : int
        Multiplying the values by c multiplies the squared distances by c to this power.
    """

    stored_as: ClassVar[str]
    power: ClassVar[int]

    values: Array

    @property
    def nbytes(self) -> int:
        """The number of bytes that the embedded bags occupy."""
        return self.values.nbytes

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: slice | Array) -> Self:
        return type(self)(self.values[index])

    @classmethod
    def concatenate(cls, groups: Sequence[Self]) -> Self:
        """Join several groups of embedded bags into one, in order."""
        return cls(np.concatenate([group.values for group in groups]))

    @classmethod
    def side_by_side(cls, views: Sequence[tuple[Coordinates, float]]) -> Self:
        """Join views of the same bags, so that squared distances add up with the given weights."""
        scaled = [
            view.values if weight == 1 else view.values * weight ** (1 / cls.power)
            for view, weight in views
        ]
        return cls(scaled[0] if len(scaled) == 1 else np.hstack(scaled))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """Rebuild the embedded bags from the result of `to_arrays`."""
        return cls(arrays[cls.stored_as])

    def to_arrays(self) -> dict[str, Array]:
        """Return everything that must be stored, as named numeric arrays."""
        return {self.stored_as: self.values}

    @abstractmethod
    def squared_norms(self) -> Array:
        """Return the (n,) float64 squared distances from the origin."""

    def squared_distances(self, other: Self, dtype: DTypeLike) -> Array:
        """Compute the C-ordered (n, m) matrix of squared distances to the m bags of `other`.

        Small distances keep their relative accuracy, and equal bags are at a distance of exactly 0.
        """
        tile = np.empty((len(self), len(other)), dtype)
        for _ in self.fill(other, tile):
            pass
        return tile

    @abstractmethod
    def fill(self, other: Self, tile: Array) -> Iterator[slice]:
        """Write the squared distances to `other` into `tile`, a strip of rows at a time.

        Yields each strip when it is finished, so that the caller can use it while it is in cache.
        """

    def _strips(self) -> list[slice]:
        return [slice(start, start + _STRIP) for start in range(0, len(self), _STRIP)]


@compiled
def mirror_upper_triangle(tile: Array) -> None:
    """Copy the upper triangle to the lower, in bands that stay in cache."""
    for start in range(0, len(tile), 8):
        for i in range(start + 1, len(tile)):
            for j in range(start, min(start + 8, i)):
                tile[i, j] = tile[j, i]
