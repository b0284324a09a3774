"""The Cholesky factor of a kernel matrix with a ridge, which rounding may have left indefinite."""

import numpy as np
from scipy.linalg import lapack

from distreg_dask.core.arrays import Array


def shifted_cholesky(matrix: Array, shifts: Array | float) -> Array:
    """Return the float64 lower factor of a symmetric matrix with `shifts` added to its diagonal.

    Shifts that are too small for the factorisation to succeed are raised until it does.
    """
    shifts = np.maximum(shifts, 1e-30)
    while True:
        shifted = np.array(matrix.T, np.float64, order="F")
        shifted[np.diag_indices_from(shifted)] += shifts
        factor, failed = lapack.dpotrf(shifted, lower=True, overwrite_a=True)
        if not failed or not np.isfinite(shifts).all():
            return np.asarray(factor)
        shifts = 10 * shifts
