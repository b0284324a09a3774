"""The search behind ``auto``, which chooses the views, kernel and ridge on a sample of bags.

A *view* is one embedding of the bags. The squared distance between two bags is a weighted sum of
their squared distances in each view.
"""

from distreg_dask.core.search.candidates import Profile, candidate_views, raw_views, sample_size
from distreg_dask.core.search.choice import Choice, choose
from distreg_dask.core.search.held_out import leave_one_out
from distreg_dask.core.search.relevance import MarginalView, learn_weights, pool_size

__all__ = [
    "Choice",
    "MarginalView",
    "Profile",
    "candidate_views",
    "choose",
    "learn_weights",
    "leave_one_out",
    "pool_size",
    "raw_views",
    "sample_size",
]
