"""The gradient of a function of distances in each view of a bag, added up a tile at a time."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from distreg_dask.core.arrays import Array, ranges
from distreg_dask.core.bags import BagArray
from distreg_dask.core.encoder import Encoder, Geometry
from distreg_dask.core.hilbert import Coordinates, Embedded, Joint, L1Coordinates, Measures, Vectors
from distreg_dask.core.kernels import Kernel

# Embeddings are computed in float32, so two that differ by less than this are of the same bag.
_ROUNDING = 1e-5
# The model is piecewise linear in a marginal view, with a kink at every training bag, and is flat
# among bags whose labels are alike. So its slope is taken over this many standard deviations of the
# training bags to either side, which reaches across the gap between two classes of up to 7 to 1.
SUMMARY_STEP = 3.0


class ViewGradients:
    """Sums of the gradients of K weighted sums of squared distances from each of n embedded bags.

    The steps in L¹ coordinates are scaled to some `training` bags. A view that is kept as points
    has a gradient that is a function of a point. That is evaluated at the encoded points `at`,
    which name the views of that kind that are wanted.
    """

    def __init__(
        self,
        encoder: Encoder,
        geometry: Geometry,
        views: Mapping[str, Embedded],
        training: Joint,
        outputs: int,
        at: Mapping[str, BagArray],
    ) -> None:
        self.bags, self._geometry, self._at = geometry.join(views), geometry, at
        used = [name for name, weight in geometry.weights.items() if weight]
        self._places = dict(zip(used, Joint.places([views[name] for name in used]), strict=True))
        self._totals = np.zeros((outputs, len(self.bags)))
        self._sums = {
            index: np.zeros((len(part), outputs, part.values.shape[1]))
            for index, part in enumerate(self.bags.parts)
            if isinstance(part, Coordinates)
        }
        self._steps = {}
        for index, part in enumerate(training.parts):
            if isinstance(part, L1Coordinates):
                spreads = np.sqrt((part.values**2).mean(axis=0))
                self._steps[index] = _ROUNDING * np.where(spreads > 0, spreads, 1)
                for name in encoder.marginal_views.keys() & self._places.keys():
                    self._steps[index][self._places[name][1]] *= SUMMARY_STEP / _ROUNDING
        self._values = {name: np.zeros((len(bags.points), outputs)) for name, bags in at.items()}

    def add_kernel(
        self, kernel: Kernel, rows: Array, others: Joint, factors: Array, coefficients: Array
    ) -> Array:
        """Add the gradients of ``factors · kernel @ coefficients`` for the bags at some `rows`.

        Returns the kernel between those bags and the m `others`.
        """
        bags = self.bags if len(rows) == len(self.bags) else self.bags[rows]
        slopes = bags.squared_distances(others, np.float64)
        values = kernel.apply(slopes, bags.squared_norms(), others.squared_norms())
        kernel.to_slopes(slopes, values, _rounding(bags) + _rounding(others).mean())
        slopes *= factors[:, None]
        self.add(rows, others, slopes * np.ascontiguousarray(coefficients.T)[:, None])
        if kernel.name == "linear":
            totals = coefficients.sum(axis=0) / (2 * kernel.length_scale**2)
            self._add_norms(rows, np.outer(totals, factors))
        return values

    def add(self, rows: Array, others: Joint, weights: Array) -> None:
        """Add the gradients of the squared distances to m `others`, with (K, rows, m) `weights`."""
        self._totals[:, rows] += weights.sum(axis=2)
        for index in self._sums:
            self._add_to_part(index, rows, others.parts[index], weights)
        for name, values in self._values.items():
            at, measures = self._at[name], others.parts[self._places[name][0]]
            assert isinstance(measures, Measures)
            some, points = at[rows], ranges(at.offsets[rows], at.sizes[rows])
            values[points] += measures.weighted_values(some.points, some.offsets, weights)

    def by_view(self) -> dict[str, Array]:
        """Return each view's (n, K, D) gradient, or its gradient's (P, K) values at the points."""
        gradients, learned = {}, self._geometry.learned
        for name, (index, columns) in self._places.items():
            part, weight = self.bags.parts[index], self._geometry.weights[name]
            if isinstance(part, Coordinates):
                scales = learned.scales.get(name, 1.0) if learned else 1.0
                gradients[name] = self._sums[index][:, :, columns] * scales
                gradients[name] *= weight ** (1 / part.power)
            elif isinstance(part, Measures) and (at := self._at.get(name)) is not None:
                own = part.own_values(at.points, at.offsets)[:, None]
                totals = self._totals.T.repeat(at.sizes, axis=0)
                gradients[name] = 2 * weight * (totals * own - self._values[name])
        return gradients

    def _add_norms(self, rows: Array, weights: Array) -> None:
        """Add the gradients of the squared distances to the origin, with (K, rows) `weights`."""
        self._totals[:, rows] += weights
        for index, part in enumerate(self.bags.parts):
            if isinstance(part, Coordinates):
                origin = type(part)(np.zeros_like(part.values[:1]))
                self._add_to_part(index, rows, origin, weights[:, :, None])

    def _add_to_part(self, index: int, rows: Array, others: Embedded, weights: Array) -> None:
        mine = self.bags.parts[index][rows]
        if isinstance(mine, L1Coordinates) and isinstance(others, L1Coordinates):
            self._sums[index][rows] += mine.gradient(others, weights, self._steps[index])
        elif isinstance(mine, Vectors) and isinstance(others, Vectors):
            self._sums[index][rows] += mine.gradient(others, weights)


def _rounding(bags: Joint) -> Array:
    """Return the squared distance by which rounding may have moved each bag."""
    terms = (
        weight * _ROUNDING ** getattr(part, "power", 2) * part.squared_norms()
        for part, weight in zip(bags.parts, bags.weights, strict=True)
    )
    return np.asarray(sum(terms))
