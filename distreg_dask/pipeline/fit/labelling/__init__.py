"""From a study's fields to the labels of a fit, and what a user should be told of those."""

from distreg_dask.pipeline.fit.labelling.cautions import note_missed_classes, warn_of_labels
from distreg_dask.pipeline.fit.labelling.design import by_period, twins, with_design
from distreg_dask.pipeline.fit.labelling.likely_groups import warn_of_likely_groups
from distreg_dask.pipeline.fit.labelling.transforms import transformed

__all__ = [
    "by_period",
    "note_missed_classes",
    "transformed",
    "twins",
    "warn_of_labels",
    "warn_of_likely_groups",
    "with_design",
]
