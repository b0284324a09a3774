"""The bounds and rates of two-stage sampling (arXiv:2308.14335), each up to an unknown constant.

They assume the Gaussian outer kernel, no intercept, compact support and independent points; see
`distreg_dask.core.theory`. They give growth, never a number of points: `Study.advise` measures one.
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
