"""Refining, on a whole study, a ridge that was chosen on a sample of it."""

from collections.abc import Sequence

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.search import sample_size
from distreg_dask.core.search.prior import FLOAT32_RIDGE

_CANDIDATES = 5
_FLOAT64_PENALTY = 1.02


def candidate_ridges(ridge: float, count: int) -> list[float]:
    """Return the ridges to try on `count` bags, largest first, given the sample's `ridge`.

    If the model is well specified, the best nλ stays the same as n grows. The candidates therefore
    run from about the sample's λ down to a third of the λ that keeps nλ the same.
    """
    scaled = ridge * sample_size(count) / count
    ridges = np.geomspace(max(ridge, 3 * scaled), scaled / 3, _CANDIDATES)
    if ridges[-1] < FLOAT32_RIDGE < ridges[0]:
        ridges[np.argmin(np.abs(np.log(ridges) - np.log(FLOAT32_RIDGE)))] = FLOAT32_RIDGE
    return [float(candidate) for candidate in ridges]


def best_ridge(ridges: Sequence[float], errors: Sequence[Array], coarse: Array) -> int:
    """Return the index of the ridge with the least squared held-out `errors`, ignoring NaN.

    Float64 tiles are costly, so a ridge must be 2% better if it needs them already, which the mask
    `coarse` says, or is so small that it may need them as the study grows.
    """
    losses = np.array([np.nansum(error**2) for error in errors])
    needs_float64 = coarse | np.less(ridges, FLOAT32_RIDGE)
    return int(np.argmin(losses * np.where(needs_float64, _FLOAT64_PENALTY, 1)))
