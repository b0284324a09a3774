"""Local kernel ridge regression: an exact solve on each *patch* of bags that lie close together.

The patches overlap. A bag has a share in each patch that covers it, and its shares sum to 1 and
vary continuously with the bag. A prediction is the patches' predictions, weighted by those shares.
"""

from distreg_dask.core.local.partition import Partition
from distreg_dask.core.local.patches import Patches
from distreg_dask.core.local.solve import PatchSolution, solve_patch

__all__ = ["Partition", "PatchSolution", "Patches", "solve_patch"]
