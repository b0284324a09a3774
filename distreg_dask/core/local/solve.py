"""The exact solve on one patch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.hilbert import Joint
from distreg_dask.core.kernels import Kernel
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
        Each bag's prediction from the others, or NaN if it has no label or they have none.
    nearest : (m,) array
        Each bag's squared distance to the nearest other one.
    residual : (width,) array
        The relative residuals of the linear systems.
    """

    coefficients: Array
    intercept: Array
    held_out: Array
    nearest: Array
    residual: Array


def solve_patch(
    bags: Joint, labels: Array, kernel: Kernel, shift: float, fit_intercept: bool
) -> PatchSolution:
    """Fit the (m, width) `labels`, which are NaN where a bag has none, with nλ = `shift`.

    More than `LARGEST_SOLVE` bags are dealt at random into parts, whose fits are averaged.
    """
    count, width = labels.shape
    n_parts = max(1, -(-count // LARGEST_SOLVE))
    coefficients, held_out = np.zeros((count, width)), np.full((count, width), np.nan)
    intercepts, nearest = np.full((n_parts, width), np.nan), np.full(count, np.inf)
    residual, dealt = np.zeros(width), np.random.default_rng(0).permutation(count) % n_parts
    for part in np.unique(dealt):
        members = np.flatnonzero(dealt == part)
        matrix, nearest[members] = _kernel_and_nearest(bags[members], kernel)
        for rows, columns in label_patterns(labels[members]):
            own = matrix if len(rows) == len(members) else matrix[np.ix_(rows, rows)]
            entries = np.ix_(members[rows], columns)
            given, own_shift = labels[entries], shift / n_parts
            solved, intercept, predicted = dense_ridge(own, given, own_shift, fit_intercept)
            coefficients[entries], intercepts[part, columns] = solved, intercept
            held_out[entries] = predicted if len(rows) > 1 else np.nan
            centred = given - intercept
            misfit = np.linalg.norm(own @ solved + own_shift * solved - centred, axis=0)
            misfit /= np.maximum(np.linalg.norm(centred, axis=0), np.finfo(float).tiny)
            residual[columns] = np.maximum(residual[columns], misfit)
    n_fitted = np.sum(~np.isnan(intercepts), axis=0)
    intercept = np.nansum(intercepts, axis=0) / np.where(n_fitted, n_fitted, np.nan)
    return PatchSolution(
        coefficients / np.maximum(n_fitted, 1), intercept, held_out, nearest, residual
    )


def _kernel_and_nearest(bags: Joint, kernel: Kernel) -> tuple[Array, Array]:
    squared, norms = bags.squared_distances(bags, np.float64), bags.squared_norms()
    np.fill_diagonal(squared, np.inf)
    nearest = squared.min(axis=1)
    np.fill_diagonal(squared, 0)
    return kernel.apply(squared, norms, norms, out=squared), nearest
