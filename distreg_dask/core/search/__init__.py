"""What ``auto`` means: which views to try, and how to choose among them on a sample of bags."""

from distreg_dask.core.search.choice import Choice, choose
from distreg_dask.core.search.held_out import leave_one_out
from distreg_dask.core.search.views import Profile, candidate_views, sample_size

__all__ = ["Choice", "Profile", "candidate_views", "choose", "leave_one_out", "sample_size"]
