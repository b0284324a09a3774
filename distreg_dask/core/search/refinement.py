"""Refining, on a whole study, a ridge that was chosen on a sample of it."""

from collections.abc import Sequence

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.search import sample_size
from distreg_dask.core.search.prior import COMFORTABLE_RIDGE, LOWEST_RIDGE

_CANDIDATES = 5
_SURCHARGE = 1.02


def candidate_ridges(ridge: float, count: int) -> list[float]:
    """Ridges to try on `count` bags, largest first.

    If the model is right it is nλ that stays the same as n grows, so they reach from the sample's
    λ to somewhat below that.
    """
    scaled = ridge * sample_size(count) / count
    lowest = max(scaled / 3, min(ridge, LOWEST_RIDGE))
    ridges = np.geomspace(max(ridge, 3 * scaled), lowest, _CANDIDATES)
    if ridges[-1] < COMFORTABLE_RIDGE < ridges[0]:
        ridges[np.argmin(np.abs(np.log(ridges) - np.log(COMFORTABLE_RIDGE)))] = COMFORTABLE_RIDGE
    return [float(candidate) for candidate in ridges]


def best_ridge(ridges: Sequence[float], errors: Sequence[Array], coarse: Array) -> int:
    """The place of the ridge with the least squared held-out `errors`, which may hold NaN.

    Float64 tiles must be earned, by a ridge that may come to need them and by one that is in the
    mask `coarse`, and so does already.
    """
    losses = np.array([np.nansum(error**2) for error in errors])
    dear = coarse | np.less(ridges, COMFORTABLE_RIDGE)
    return int(np.argmin(losses * np.where(dear, _SURCHARGE, 1)))
