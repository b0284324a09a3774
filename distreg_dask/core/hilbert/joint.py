"""Several views of the same bags, combined into one Hilbert space."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from distreg_dask.core.arrays import Array
from distreg_dask.core.hilbert.coordinates import Coordinates
from distreg_dask.core.hilbert.l1 import L1Coordinates
from distreg_dask.core.hilbert.protocol import Embedded
from distreg_dask.core.hilbert.vectors import Vectors

COORDINATES: tuple[type[Coordinates], ...] = (Vectors, L1Coordinates)


@dataclass(frozen=True, eq=False)
class Joint:
    """n bags whose squared distances and norms are weighted sums over the views in `parts`."""

    parts: tuple[Embedded, ...]
    weights: tuple[float, ...]

    @classmethod
    def of(cls, parts: Sequence[Embedded], weights: Sequence[float]) -> Joint:
        """Combine views with the given weights, leaving out those of zero weight.

        The views of each kind of `Coordinates` are scaled and put side by side, so that their
        distances take a single product.
        """
        if not all(weight >= 0 for weight in weights):
            raise ValueError(f"View weights must not be negative, but are {list(weights)}.")
        used = [
            (part, float(weight)) for part, weight in zip(parts, weights, strict=True) if weight
        ]
        terms: list[tuple[Embedded, float]] = [
            (kind.side_by_side(views), 1.0)
            for kind in COORDINATES
            if (views := [(part, weight) for part, weight in used if isinstance(part, kind)])
        ]
        terms += [(part, weight) for part, weight in used if not isinstance(part, Coordinates)]
        if not terms:
            terms.append((Vectors(np.zeros((len(parts[0]), 1))), 1.0))
        return cls(tuple(part for part, _ in terms), tuple(weight for _, weight in terms))

    @staticmethod
    def places(parts: Sequence[Embedded]) -> list[tuple[int, slice]]:
        """Return where `of` puts views of positive weight: each one's part and columns."""
        kinds = [kind for kind in COORDINATES if any(isinstance(part, kind) for part in parts)]
        widths, places = [0] * len(kinds), []
        for part in parts:
            if isinstance(part, Coordinates):
                index = kinds.index(type(part))
                places.append((index, slice(widths[index], widths[index] + part.values.shape[1])))
                widths[index] = places[-1][1].stop
            else:
                places.append((len(widths), slice(None)))
                widths.append(0)
        return places

    @property
    def nbytes(self) -> int:
        """The number of bytes that the embedded bags occupy."""
        return sum(part.nbytes for part in self.parts)

    def __len__(self) -> int:
        return len(self.parts[0])

    def __getitem__(self, index: slice | Array) -> Joint:
        return Joint(tuple(part[index] for part in self.parts), self.weights)

    @classmethod
    def concatenate(cls, groups: Sequence[Joint]) -> Joint:
        """Join groups of bags that have the same views and weights into one, in order."""
        views = zip(*(group.parts for group in groups), strict=True)
        return cls(tuple(type(view[0]).concatenate(view) for view in views), groups[0].weights)

    def squared_norms(self) -> Array:
        """Return the (n,) float64 squared distances from the origin."""
        norms = np.zeros(len(self))
        for part, weight in zip(self.parts, self.weights, strict=True):
            norms += weight * part.squared_norms()
        return norms

    def squared_distances(self, other: Joint, dtype: DTypeLike) -> Array:
        """Compute the C-ordered (n, m) matrix of squared distances to the m bags of `other`.

        Small distances keep their relative accuracy, and equal bags are at a distance of exactly 0.
        """
        terms = (
            _scale_in_place(mine.squared_distances(theirs, dtype), weight)
            for mine, theirs, weight in zip(self.parts, other.parts, self.weights, strict=True)
        )
        total = next(terms)
        for term in terms:
            total += term
        return total

    def fill(self, other: Joint, tile: Array) -> Iterator[slice]:
        """Write the squared distances to `other` into `tile`, a strip of rows at a time.

        Yields each strip when it is finished, so that the caller can use it while it is in cache.
        """
        mine, theirs = self.parts[0], other.parts[0]
        if self.weights == (1.0,) and isinstance(mine, Coordinates):
            yield from mine.fill(cast(Coordinates, theirs), tile)
        else:
            tile[...] = self.squared_distances(other, tile.dtype)
            yield slice(None)


def _scale_in_place(tile: Array, weight: float) -> Array:
    if weight != 1:
        tile *= weight
    return tile
