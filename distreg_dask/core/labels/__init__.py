"""The targets, their labels as one numeric matrix, and the groups and weights of the bags."""

from distreg_dask.core.labels.design import INDEPENDENT, Design, merge_groups, periods
from distreg_dask.core.labels.matrix import Labels, as_text, is_given
from distreg_dask.core.labels.targets import (
    TRANSFORMS,
    Target,
    in_own_units,
    target_columns,
    transforms_of,
)

__all__ = [
    "INDEPENDENT",
    "TRANSFORMS",
    "Design",
    "Labels",
    "Target",
    "as_text",
    "in_own_units",
    "is_given",
    "merge_groups",
    "periods",
    "target_columns",
    "transforms_of",
]
