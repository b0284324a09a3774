"""Minimising the search's loss over the weights of views and of coordinates, by Adam.

The squared distance is Σ u_v·D_v + Σ w_k·|x_k − x′_k|, over the views v that the search has kept
and the standardised coordinates k of the marginal views. The logarithm of w_k is a sum of four
parameters: one that all share, one for the column, one for the kind of summary, and its own. Each
has a normal prior. A step costs one factorisation, and otherwise is linear in the coordinates.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.hilbert import Embedded, L1Coordinates
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.labels import INDEPENDENT, Design
from distreg_dask.core.search.held_out import leave_one_out
from distreg_dask.core.search.inputs import LabelPattern, affordable_patterns
from distreg_dask.core.search.loss import Residuals, log_slope

_FEWEST_STEPS, _STEPS_PER_BATCH, _LEARNING_RATE = 30, 4, 0.35
# At the start, these are the mean squared distances in the kept views and in the marginal ones,
# and nλ. The prior is centred there.
_VIEWS_START, _MARGINALS_START, _NOISE_START = 0.2, 0.4, 0.05
# The prior's standard deviations. The first is that of the views, nλ and the shared parameter.
_WIDE_SD, _COLUMN_SD, _SUMMARY_SD = 3.0, 2.0, 0.7


@dataclass(frozen=True, eq=False)
class WeightedKernel:
    """A kernel at length scale 1, with the weights u of `views` and w of `coordinates`, and nλ."""

    kernel: str
    views: Array
    coordinates: Array
    noise: float


@dataclass(frozen=True, eq=False)
class SearchBatch:
    """The k bags at some `rows`, on which a step is taken.

    Attributes
    ----------
    distances : (V, k, k) array
        The squared distances in each kept view, times the weight that the search gave it.
    coordinates : (k, D) array
    targets : (k, T) array
    """

    rows: Array
    distances: Array
    coordinates: Array
    targets: Array
    design: Design = INDEPENDENT

    @classmethod
    def of(
        cls,
        views: Mapping[str, Embedded],
        weights: Mapping[str, float],
        coordinates: Array,
        targets: Array,
        design: Design,
        rows: Array,
    ) -> SearchBatch:
        """Take the bags at `rows`, and compute their distances in the views that have `weights`."""
        distances = np.empty((len(weights), len(rows), len(rows)), np.float32)
        for out, (name, weight) in zip(distances, weights.items(), strict=True):
            bags = views[name][rows]
            out[...] = weight * bags.squared_distances(bags, np.float64)
        return cls(rows, distances, coordinates[rows], targets[rows], design[rows])

    def __getitem__(self, mask: Array) -> SearchBatch:
        distances = self.distances.compress(mask, axis=1).compress(mask, axis=2)
        by_bag = self.coordinates[mask], self.targets[mask], self.design[mask]
        return SearchBatch(self.rows[mask], distances, *by_bag)

    @property
    def variance(self) -> float:
        """The variance of the labels, summed over the targets."""
        known = (column[~np.isnan(column)] for column in self.targets.T)
        return float(sum(column.var() for column in known if len(column)))

    def errors(self, weighted: WeightedKernel, fit_intercept: bool) -> Array:
        """Return each bag's squared leave-one-out error, summed over its labels."""
        matrix, ridge = self._kernel_matrix(weighted)[1], weighted.noise / len(self.rows)
        predicted = leave_one_out(matrix, self.targets, ridge, fit_intercept, self.design)
        squares: Array = np.nansum((predicted - self.targets) ** 2, axis=1)
        return squares

    def gradients(
        self, weighted: WeightedKernel, patterns: Sequence[LabelPattern]
    ) -> tuple[Array, Array, float]:
        """Return the loss's derivatives in the logarithms of u, of w and of nλ."""
        squared, matrix = self._kernel_matrix(weighted)
        slope, of_noise = np.zeros_like(matrix), 0.0
        for labels in patterns:
            pairs = ... if len(labels.rows) == len(matrix) else np.ix_(labels.rows, labels.rows)
            fit = Residuals.of(labels.weighted(matrix[pairs]), weighted.noise, labels, robust=True)
            gradient = fit.matrix_gradient()
            slope[pairs] += labels.weighted(gradient)
            of_noise += weighted.noise * float(np.trace(gradient))
        slope *= matrix * log_slope(weighted.kernel, squared)
        slope[squared == 0] = 0  # It may be infinite there, where it multiplies 0.
        of_views = np.tensordot(self.distances, slope.astype(self.distances.dtype), 2)
        of_coordinates = L1Coordinates(self.coordinates).sum_differences(slope)
        return weighted.views * of_views, weighted.coordinates * of_coordinates, of_noise

    def _kernel_matrix(self, weighted: WeightedKernel) -> tuple[Array, Array]:
        """Return the float64 squared distances, and the kernel of them."""
        dtype = self.coordinates.dtype
        squared = np.tensordot(weighted.views.astype(dtype), self.distances, 1).astype(np.float64)
        if weighted.coordinates.any():
            bags = L1Coordinates(self.coordinates * weighted.coordinates.astype(dtype))
            squared += bags.squared_distances(bags, dtype)
        norms = np.zeros(len(squared))  # Only the linear kernel would use them.
        return squared, Kernel(weighted.kernel, 1.0).apply(squared, norms, norms)


@dataclass(frozen=True, eq=False)
class Learner:
    """The parameters' meaning and prior, and their minimisation.

    The parameters are 0 at the start. They are those of the V views, that of nλ, and then those of
    the coordinates.

    Attributes
    ----------
    view_means, coordinate_means : (V,) and (D,) arrays
        The mean squared distance in each, at a weight of 1.
    view_starts : (V,) array
        The views' weights at the start. One of 0 stays 0.
    terms : (4, D) int array
        The parameters whose sum is each coordinate's log-weight.
    deviations : the prior's standard deviation of each parameter
    least_noise : the floor of nλ
    """

    kernel: str
    view_means: Array
    coordinate_means: Array
    view_starts: Array
    terms: Array
    deviations: Array
    least_noise: float

    @classmethod
    def of(
        cls,
        kernel: str,
        batches: Sequence[SearchBatch],
        used: Array,
        columns: Array,
        summaries: Array,
        coordinate_means: Array,
        least_noise: float,
    ) -> Learner:
        """Lay out the parameters, for the mask of `used` views and what each coordinate is."""
        view_means = np.mean([each.distances.mean(axis=(1, 2), dtype=float) for each in batches], 0)
        terms, deviations = [], [_WIDE_SD] * (len(view_means) + 1)
        for shared, deviation in [
            (np.zeros(len(columns)), _WIDE_SD),
            (columns, _COLUMN_SD),
            (summaries, _SUMMARY_SD),
            (np.arange(len(columns)), _SUMMARY_SD),
        ]:
            kinds, kind_of = np.unique(shared, return_inverse=True)
            terms.append(len(deviations) + kind_of)
            deviations += [deviation] * len(kinds)
        starts = used * _VIEWS_START / (view_means[used].sum() or 1)
        layout = np.array(terms), np.array(deviations)
        return cls(kernel, view_means, coordinate_means, starts, *layout, least_noise)

    def weighted_kernel(self, parameters: Array) -> WeightedKernel:
        """Return what some parameters stand for."""
        n_views = len(self.view_means)
        views = np.exp(parameters[:n_views]) * self.view_starts
        coordinates = np.exp(parameters[self.terms].sum(axis=0))
        coordinates *= _MARGINALS_START / self.coordinate_means.sum()
        noise = max(self.least_noise, _NOISE_START * math.exp(parameters[n_views]))
        return WeightedKernel(self.kernel, views, coordinates, noise)

    def minimise(self, batches: Sequence[SearchBatch], effort: float) -> Array:
        """Return the parameters after a fixed number of steps, each on the next batch."""
        patterns = [affordable_patterns(batch.targets, effort, batch.design) for batch in batches]
        parameters, mean, square = np.zeros((3, len(self.deviations)))
        steps = math.ceil(max(_FEWEST_STEPS, _STEPS_PER_BATCH * len(batches)) * effort)
        rates = _LEARNING_RATE * np.minimum(self.deviations, 1)
        # A batch's loss has no scale, so one whose labels hardly vary would count like any other.
        variances = np.array([batch.variance for batch in batches])
        shares = variances / (variances.mean() or 1)
        for step in range(1, steps + 1):
            turn, weighted = step % len(batches), self.weighted_kernel(parameters)
            of_views, of_coordinates, of_noise = batches[turn].gradients(weighted, patterns[turn])
            gradient = np.zeros(len(parameters))
            gradient[: len(of_views) + 1] = [*of_views, of_noise]
            gradient += np.bincount(self.terms.ravel(), np.tile(of_coordinates, len(self.terms)))
            gradient = len(batches) * shares[turn] * gradient + parameters / self.deviations**2
            mean, square = 0.7 * mean + 0.3 * gradient, 0.9 * square + 0.1 * gradient**2
            # The constant, in nats, keeps a parameter that hardly matters from wandering.
            direction = mean / (1 - 0.7**step) / (np.sqrt(square / (1 - 0.9**step)) + 0.3)
            parameters -= rates * min(1, 2 - 2 * step / (steps + 1)) * direction
        return parameters
