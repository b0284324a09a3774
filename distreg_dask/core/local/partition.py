"""A partition of unity on the Hilbert space: a tree of soft cuts, whose leaves are the patches.

A bag is located by its squared distances to a few *pivot* bags, so the tree serves every kind of
view. Those distances give its coordinates in the span of the pivots, and each cut is at the median
of the principal direction of the bags that it divides. No label is used.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array

OVERLAP = 2.0  # The number of patches that cover the average bag.
_WIDEST_BAND = 0.2  # The largest share of a cut's bags that go to both of its sides.
_SMALLEST_PATCH = 0.25  # No cut leaves less than this share of the size that was asked for.
_ROUNDING = 1e-6  # Relative differences below this may be those of float32 embeddings.
_TYPICAL_BAGS = 64  # The size of the distances that are rounded is taken from this many bags.
_WILD_PIVOT = 100  # A pivot whose squared distances are this many times the usual is not used.


@dataclass(frozen=True, eq=False)
class Partition:
    """A binary tree of C cuts, of which the first is the root, and so of C + 1 patches.

    Attributes
    ----------
    directions : (C, pivots) array
        A bag's position along a cut is the product of this with its squared distances.
    bands : (C, 2) array
        Between these positions, a bag's share passes linearly from the first child to the second.
    children : (C, 2) int array
        A later cut by its index, or patch p as ``~p``. Patches with close numbers lie close.
    """

    directions: Array
    bands: Array
    children: Array

    @classmethod
    def fit(cls, distances: Array, n_bags: int, size: int) -> Partition:
        """Cut `n_bags` bags into patches of at most about `size`, given a random sample of them.

        `distances` has the sample's squared distances to the pivots, which are its first bags.
        Bags that cannot be told apart are never separated, so a patch of them may be larger.
        """
        whitening = _whitening(distances[: distances.shape[1]].astype(np.float64))
        coordinates = distances @ whitening
        depth = max(1, math.ceil(math.log2(OVERLAP * n_bags / size)))
        band = min(_WIDEST_BAND, OVERLAP ** (1 / depth) - 1)
        most = size * len(distances) / n_bags
        cuts: list[tuple[Array, tuple[float, float], list[int]]] = []
        n_patches = 0

        def grow(rows: Array) -> int:
            nonlocal n_patches
            if len(rows) > most and whitening.size:
                axis = _principal_axis(coordinates[rows])
                positions, direction = coordinates[rows] @ axis, whitening @ axis
                terms = np.median(distances[rows[:_TYPICAL_BAGS]], axis=0) * direction
                low, high = _band(positions, band, _ROUNDING * float(np.linalg.norm(terms)))
                sides = rows[positions < high], rows[positions > low]
                if low < high and min(map(len, sides)) >= _SMALLEST_PATCH * most:
                    index, children = len(cuts), list[int]()
                    cuts.append((direction, (low, high), children))
                    children += map(grow, sides)
                    return index
            n_patches += 1
            return ~(n_patches - 1)

        grow(np.arange(len(distances)))
        return cls(
            np.array([cut[0] for cut in cuts], float).reshape(-1, distances.shape[1]),
            np.array([cut[1] for cut in cuts], float).reshape(-1, 2),
            np.array([cut[2] for cut in cuts], np.int64).reshape(-1, 2),
        )

    def __len__(self) -> int:
        return len(self.children) + 1

    def cover(self, distances: Array) -> Iterator[tuple[int, Array, Array]]:
        """Yield each patch that covers some bags, with their increasing rows and their shares.

        `distances` has the bags' squared distances to the pivots.
        """
        count = len(distances)
        waiting = [(0 if len(self.children) else ~0, np.arange(count), np.ones(count))]
        while waiting:
            node, rows, shares = waiting.pop()
            if node < 0:
                yield ~node, rows, shares
                continue
            second = self._second(node, distances[rows])
            for side, part in ((1, second), (0, 1 - second)):
                if (inside := part > 0).any():
                    child = int(self.children[node, side])
                    waiting.append((child, rows[inside], (shares * part)[inside]))

    def slopes(self, distances: Array, values: Mapping[int, Array]) -> Array:
        """Return the (K, n, pivots) derivatives of a blend of fixed values in the `distances`.

        `values` has, for each patch of `cover`, a row of K values for each of the bags there.
        """
        outputs = next(iter(values.values())).shape[1]
        slopes = np.zeros((outputs, *distances.shape))

        def blend(node: int, rows: Array, shares: Array) -> Array:
            if node < 0:
                return values[~node]
            second, sides = self._second(node, distances[rows]), np.zeros((2, len(rows), outputs))
            for side, part in enumerate((1 - second, second)):
                if (inside := part > 0).any():
                    child = int(self.children[node, side])
                    sides[side, inside] = blend(child, rows[inside], (shares * part)[inside])
            gaps, within = sides[1] - sides[0], (second > 0) & (second < 1)
            rates = (gaps * shares[:, None])[within].T / np.ptp(self.bands[node])
            slopes[:, rows[within]] += rates[:, :, None] * self.directions[node]
            return np.asarray(sides[0] + second[:, None] * gaps)

        blend(0 if len(self.children) else ~0, np.arange(len(distances)), np.ones(len(distances)))
        return slopes

    def _second(self, cut: int, distances: Array) -> Array:
        """Return the part of each bag's share that a cut passes to its second child."""
        low, high = self.bands[cut]
        return np.asarray(((distances @ self.directions[cut] - low) / (high - low)).clip(0, 1))


def _whitening(among_pivots: Array) -> Array:
    """Return the matrix that turns squared distances to the pivots into orthonormal coordinates.

    This is classical multidimensional scaling, extended to other bags as in Nyström's method.
    """
    remoteness = np.median(among_pivots, axis=1)
    used = remoteness <= (_WILD_PIVOT * np.median(remoteness) or np.inf)
    centring = np.diag(used) - np.outer(used, used) / used.sum()
    values, vectors = np.linalg.eigh(-0.5 * centring @ among_pivots @ centring)
    kept = values > 10 * _ROUNDING * max(values[-1], 0)
    whitening: Array = -0.5 * centring @ vectors[:, kept] / np.sqrt(values[kept])
    return whitening


def _principal_axis(coordinates: Array) -> Array:
    """Return the principal direction, once the bags that lie farthest out have been drawn in.

    Otherwise a single wild bag would give the direction, and it would say nothing of the rest.
    """
    centred = coordinates - np.median(coordinates, axis=0)
    lengths = np.linalg.norm(centred, axis=1)
    if reach := np.quantile(lengths, 0.99):
        centred *= (reach / np.maximum(lengths, reach))[:, None]
    centred -= centred.mean(axis=0)
    axis: Array = np.linalg.eigh(centred.T @ centred)[1][:, -1]
    return axis


def _band(positions: Array, share: float, rounding: float) -> tuple[float, float]:
    """Return the positions that enclose the middle `share` of the bags, if they are increasing.

    Rounding must not decide the side of bags that are alike. So the band stops just short of the
    bags at its ends, and if all its bags would be alike it lies next to them instead.
    """
    low, high = np.quantile(positions, [0.5 - share / 2, 0.5 + share / 2]).tolist()
    if high - low <= (gap := 4 * rounding):
        below, above = positions[positions < low - gap], positions[positions > high + gap]
        if len(above) > len(below):
            low, high = high, float(np.quantile(above, share))
        elif len(below):
            low, high = float(np.quantile(below, 1 - share)), low
        else:
            return low, low
    return low + rounding, high - rounding
