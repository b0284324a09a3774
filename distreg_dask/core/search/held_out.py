"""Leave-one-out predictions of kernel ridge regression, from one factorisation."""

import numpy as np
from scipy.linalg import lapack

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError


def leave_one_out(
    kernel_matrix: Array, targets: Array, ridge: float, fit_intercept: bool = True
) -> Array:
    """Predict each bag from a fit on all the others, with the intercept and nλ of that fit.

    Parameters
    ----------
    kernel_matrix : (m, m) array
    targets : (m, T) array
        NaN where a bag has no label.
    ridge : float
        λ, as in K + nλI.

    Returns
    -------
    (m, T) array
        NaN where a bag has no label. A target's only labelled bag is predicted as 0.
    """
    predicted = np.full(targets.shape, np.nan)
    for rows, columns in label_patterns(targets):
        entries, others = np.ix_(rows, columns), len(rows) - 1
        own = kernel_matrix if len(rows) == len(targets) else kernel_matrix[np.ix_(rows, rows)]
        labels = targets[entries].astype(np.float64)
        *_, left_out = dense_ridge(own, labels, others * ridge, fit_intercept)
        predicted[entries] = left_out if others else 0
    return predicted


def dense_ridge(
    kernel_matrix: Array, labels: Array, shift: float, fit_intercept: bool
) -> tuple[Array, Array, Array]:
    """Return the coefficients, intercept and leave-one-out predictions, at nλ = `shift`."""
    inverse, _ = shifted_inverse(kernel_matrix, shift)
    # The mean is taken about one of the values, so that a constant's is exact.
    intercept = fit_intercept * (labels[0] + (labels - labels[0]).mean(axis=0))
    centred = labels - intercept
    coefficients = inverse @ centred
    # Without bag i the intercept falls by centred[i] / (m − 1).
    moved = fit_intercept * inverse.sum(axis=1)[:, None] * centred / max(1, len(labels) - 1)
    return coefficients, intercept, labels - (coefficients + moved) / np.diag(inverse)[:, None]


def label_patterns(targets: Array) -> list[tuple[Array, Array]]:
    """Group the targets that label the same bags, and return (rows, columns), largest first."""
    groups: dict[bytes, tuple[Array, list[int]]] = {}
    for column, labelled in enumerate(~np.isnan(targets.T)):
        if labelled.any():
            groups.setdefault(labelled.tobytes(), (np.flatnonzero(labelled), []))[1].append(column)
    patterns = [(rows, np.array(columns)) for rows, columns in groups.values()]
    return sorted(patterns, key=lambda pattern: -len(pattern[0]) * len(pattern[1]))


def shifted_inverse(kernel_matrix: Array, shift: float) -> tuple[Array, float]:
    """Return the inverse and the log-determinant of K + shift·I.

    A shift that is too small for the Cholesky factorisation to succeed is raised until it does.
    """
    if not np.isfinite(kernel_matrix).all():
        raise InputError(
            "The kernel between bags is not finite. Look for extreme values in the points, or set "
            "embedding.standardize = true."
        )
    shift = max(shift, 1e-13 * float(np.trace(kernel_matrix)), 1e-30)
    while True:
        shifted = np.array(kernel_matrix.T, dtype=np.float64, order="F")
        shifted[np.diag_indices_from(shifted)] += shift
        factor, failed = lapack.dpotrf(shifted, lower=True, overwrite_a=True)
        if not failed:
            break
        shift *= 10
    log_determinant = 2 * float(np.log(np.diag(factor)).sum())
    lower = lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
    inverse = np.add(lower.T, lower, order="C")
    inverse[np.diag_indices_from(inverse)] /= 2
    return inverse, log_determinant
