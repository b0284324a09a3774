"""Ecological inference: the subgroups of bags, and what can be said of them from bags' labels."""

from distreg_dask.core.subgroups.additive import AdditiveModel
from distreg_dask.core.subgroups.extrapolation import MeanRanges, ObservedMeans
from distreg_dask.core.subgroups.split import Subgroups, split_into_subgroups, value_codes

__all__ = [
    "AdditiveModel",
    "MeanRanges",
    "ObservedMeans",
    "Subgroups",
    "split_into_subgroups",
    "value_codes",
]
