"""Leave-one-out predictions of kernel ridge regression, from one factorisation.

Where bags come in groups, the "one" that is left out is a group.
"""

import numpy as np
from scipy.linalg import lapack

from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import INDEPENDENT, Design
from distreg_dask.core.solver.cholesky import shifted_cholesky
from distreg_dask.errors import InputError


def leave_one_out(
    kernel_matrix: Array,
    targets: Array,
    ridge: float,
    fit_intercept: bool = True,
    design: Design = INDEPENDENT,
) -> Array:
    """Predict each bag from a fit on all the other groups, with the intercept and nλ of that fit.

    Parameters
    ----------
    kernel_matrix : (m, m) array
    targets : (m, T) array
        NaN where a bag has no label.
    ridge : float
        λ, as in K + nλI. Where the groups differ in weight, n leaves out one of average weight.

    Returns
    -------
    (m, T) array
        NaN where a bag has no label. A target's only labelled group is predicted as 0.
    """
    predicted = np.full(targets.shape, np.nan)
    for rows, columns in label_patterns(targets):
        entries, own_design = np.ix_(rows, columns), design[rows]
        own = kernel_matrix if len(rows) == len(targets) else kernel_matrix[np.ix_(rows, rows)]
        others = own_design.units(len(rows)).max()
        shift = ridge * own_design.total_weight(len(rows)) * others / (others + 1)
        labels = targets[entries].astype(np.float64)
        predicted[entries] = np.nan_to_num(
            dense_ridge(own, labels, shift, fit_intercept, own_design)[2]
        )
    return predicted


def dense_ridge(
    kernel_matrix: Array, labels: Array, shift: float, fit_intercept: bool, design: Design
) -> tuple[Array, Array, Array]:
    """Solve (K + shift·W⁻¹)α = Y − Ȳ, where W has the bags' weights on its diagonal.

    Returns α, Ȳ, and each bag's prediction from the other groups, which is NaN if there are none.
    """
    count, units = len(labels), design.units(len(labels))
    weights = design.relative_weights(count)
    roots = np.sqrt(weights)[:, None]
    scaled = kernel_matrix if design.weights is None else kernel_matrix * roots * roots.T
    inverse, _ = shifted_inverse(scaled, shift * count / design.total_weight(count))
    intercept = fit_intercept * design.mean(labels)
    centred = labels - intercept
    coefficients = inverse @ (roots * centred)
    if not units.any():
        return roots * coefficients, intercept, np.full(labels.shape, np.nan)
    sums = np.column_stack([np.bincount(units, weights * column) for column in centred.T])
    falls = fit_intercept * sums / (weights.sum() - np.bincount(units, weights))[:, None]
    # Without a group, the intercept falls, and so the others' centred labels rise.
    errors = solve_within_groups(inverse, design, coefficients + inverse @ roots * falls[units])
    return roots * coefficients, intercept, labels - errors / roots


def solve_within_groups(inverse: Array, design: Design, vectors: Array) -> Array:
    """Multiply (m, T) `vectors` by the inverses of the groups' diagonal blocks of `inverse`.

    That turns the coefficients of a fit into the errors with each group left out.
    """
    solved: Array = vectors / np.diag(inverse)[:, None]
    for rows in design.members_by_size():
        solved[rows] = np.linalg.solve(inverse[rows[:, :, None], rows[:, None]], vectors[rows])
    return solved


def label_patterns(targets: Array) -> list[tuple[Array, Array]]:
    """Return the (rows, columns) of the targets that label the same bags, largest first."""
    alike: dict[bytes, tuple[Array, list[int]]] = {}
    for column, labelled in enumerate(~np.isnan(targets.T)):
        if labelled.any():
            alike.setdefault(labelled.tobytes(), (np.flatnonzero(labelled), []))[1].append(column)
    patterns = [(rows, np.array(columns)) for rows, columns in alike.values()]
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
    factor = shifted_cholesky(kernel_matrix, max(shift, 1e-13 * float(np.trace(kernel_matrix))))
    log_determinant = 2 * float(np.log(np.diag(factor)).sum())
    lower = lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
    inverse = np.add(lower.T, lower, order="C")
    inverse[np.diag_indices_from(inverse)] /= 2
    return inverse, log_determinant
