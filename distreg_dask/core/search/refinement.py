"""Refining, on a whole study, a ridge that was chosen on a sample of it."""

from collections.abc import Sequence

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.search import sample_size
from distreg_dask.core.search.prior import FLOAT32_RIDGE

_CANDIDATES = 5
_FLOAT64_PENALTY = 1.02
# What finishing a solve gains is known to within the first share of itself, but only while it is
# less than the second share of the loss.
_UNSOLVED_ERROR, _MOST_UNSOLVED = 0.5, 0.03
_NEGLIGIBLE = 0.01  # No passes are spent on a gain of less than this share of the loss.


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


def best_ridge(ridges: Sequence[float], losses: Array, coarse: Array) -> int:
    """Return the index of the ridge with the least of the squared held-out errors, `losses`.

    Float64 tiles are costly, so a ridge must be 2% better if it needs them already, which the mask
    `coarse` says, or is so small that it may need them as the study grows.
    """
    return int(np.argmin(losses * _penalties(ridges, coarse)))


def in_doubt(ridges: Sequence[float], losses: Array, unsolved: Array) -> range:
    """Return the ridges whose solves must go on, since finishing them might change the choice.

    `unsolved` has the squared residuals, in the units of the `losses`. What a solve has yet to fit
    adds about that much to its loss. Smaller ridges converge later, so the question is whether the
    one after the best so far could overtake it.
    """
    penalties = _penalties(ridges, np.zeros(len(ridges), bool))
    best = int(np.argmin(losses * penalties))
    expected = (losses - unsolved) * penalties
    hoped = expected - _UNSOLVED_ERROR * unsolved
    could_win = hoped < (1 - _NEGLIGIBLE) * expected[best]
    is_open = (could_win | (unsolved > _MOST_UNSOLVED * losses[best]))[best : best + 2].any()
    return range(best, len(ridges)) if is_open and best + 1 < len(ridges) else range(0)


def _penalties(ridges: Sequence[float], coarse: Array) -> Array:
    return np.where(coarse | np.less(ridges, FLOAT32_RIDGE), _FLOAT64_PENALTY, 1)
