"""The bounds and rates of two-stage sampling (arXiv:2308.14335), each up to an unknown constant.

They assume the Gaussian outer kernel, no intercept, compact support and independent points;
`distreg_dask.core.theory` has the full list. They say how the points needed grow with the number of
bags, but never give a number of points. `Study.advise` measures that number on your data.
"""

from distreg_dask.core.theory import (
    earlier_bound,
    earlier_exponent,
    minimax_rate,
    minimax_ridge,
    sampling_bound,
    sufficient_exponent,
)

__all__ = [
    "earlier_bound",
    "earlier_exponent",
    "minimax_rate",
    "minimax_ridge",
    "sampling_bound",
    "sufficient_exponent",
]
