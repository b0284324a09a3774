"""The exact solve on one patch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.hilbert import Joint
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.labels import INDEPENDENT, Design
from distreg_dask.core.search.held_out import dense_ridge, label_patterns

LARGEST_SOLVE = 4096


@dataclass(frozen=True, eq=False)
class PatchSolution:
    """Kernel ridge regression on the m bags of a patch. Its fields are stored under these names.

    Attributes
    ----------
    coefficients : (m, width) array, zero where a bag has no label
    intercept : (width,) array, NaN for a target that labels no bag here
    held_out : (m, width) array
        Each bag's prediction from the other groups, or NaN if it has no label or they have none.
    nearest : (m,) array
        Each bag's squared distance to the nearest one of another group.
    residual : (width,) array
        The relative residuals of the linear systems.
    """

    coefficients: Array
    intercept: Array
    held_out: Array
    nearest: Array
    residual: Array


def solve_patch(
    bags: Joint,
    labels: Array,
    kernel: Kernel,
    shifts: Array,
    fit_intercept: bool,
    design: Design = INDEPENDENT,
) -> PatchSolution:
    """Fit the (m, width) `labels`, which are NaN where a bag has none, with nλ = `shifts`.

    More than `LARGEST_SOLVE` bags are dealt at random into parts, whose fits are averaged.
    """
    count, width = labels.shape
    n_parts = max(1, -(-count // LARGEST_SOLVE))
    coefficients, held_out = np.zeros((count, width)), np.full((count, width), np.nan)
    intercepts, nearest = np.full((n_parts, width), np.nan), np.full(count, np.inf)
    residual, dealt = np.zeros(width), np.random.default_rng(0).permutation(count) % n_parts
    for part in np.unique(dealt):
        members = np.flatnonzero(dealt == part)
        matrix, nearest[members] = _kernel_and_nearest(bags[members], kernel, design[members])
        for rows, columns in _systems(labels[members], shifts):
            own = matrix if len(rows) == len(members) else matrix[np.ix_(rows, rows)]
            entries = np.ix_(members[rows], columns)
            given, own_design = labels[entries], design[members[rows]]
            shift = float(shifts[columns[0]]) / n_parts
            solved, intercept, held_out[entries] = dense_ridge(
                own, given, shift, fit_intercept, own_design
            )
            coefficients[entries], intercepts[part, columns] = solved, intercept
            centred, weights = given - intercept, own_design.weights
            penalty = shift * (solved if weights is None else solved / weights[:, None])
            misfit = np.linalg.norm(own @ solved + penalty - centred, axis=0)
            misfit /= np.maximum(np.linalg.norm(centred, axis=0), np.finfo(float).tiny)
            residual[columns] = np.maximum(residual[columns], misfit)
    n_fitted = np.sum(~np.isnan(intercepts), axis=0)
    intercept = np.nansum(intercepts, axis=0) / np.where(n_fitted, n_fitted, np.nan)
    return PatchSolution(
        coefficients / np.maximum(n_fitted, 1), intercept, held_out, nearest, residual
    )


def _systems(labels: Array, shifts: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the (rows, columns) of the targets that label the same bags and have the same shift."""
    for rows, columns in label_patterns(labels):
        for shift in np.unique(shifts[columns]):
            yield rows, columns[shifts[columns] == shift]


def _kernel_and_nearest(bags: Joint, kernel: Kernel, design: Design) -> tuple[Array, Array]:
    squared, norms = bags.squared_distances(bags, np.float64), bags.squared_norms()
    nearest = squared.min(axis=1, where=~design.related(len(bags)), initial=np.inf)
    return kernel.apply(squared, norms, norms, out=squared), nearest
