"""Following a folder of files, so that the study holds each of their rows once.

A *delivery* is what one file changed in one version of the data. A file is recognised by its rows
and not by its name alone, so it may be renamed, compacted, split or corrected.

================  ===========================================================
module            job
================  ===========================================================
`tracking`        which files are new, changed or gone since the last run
`identification`  which tracked file each one that was read follows
`pool`            the stored and the new parts of the bags that files touch
`sums`            which files equal others, or add up to them
`chance`          how likely rows are to be equal by chance
`overlap`         which parts of a bag have rows in common
`lookalikes`      which files of common values seem to repeat one another
`edits`           whether rows that differ are the same rows, corrected
`resolution`      which parts stay, which leave, and which files must be held
`plans`           whether that removes too much, undoes a removal or joins namesakes
`points`          applying it to the catalog
`label_files`     reading each table of targets on its own
`labels`          applying the labels and covariates that files have changed
`sync`            one run's whole update, and its commit
`decisions`       accepting, rejecting and withdrawing deliveries
================  ===========================================================
"""

from distreg_dask.refresh.deliveries.decisions import (
    Delivery,
    accept_held,
    deliveries_since,
    held_files,
    reject_held,
    withdraw,
)

__all__ = ["Delivery", "accept_held", "deliveries_since", "held_files", "reject_held", "withdraw"]
