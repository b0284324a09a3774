"""Noticing a backup that is read beside its original, so that their rows would count twice."""

from collections.abc import Sequence

import numpy as np

from distreg_dask.core.table import factorize
from distreg_dask.errors import counted, listing
from distreg_dask.readers.grouping.parts import Parts
from distreg_dask.readers.sources import Source, may_be_backup


def backup_warnings(names: Sequence[str], parts: Parts) -> list[str]:
    """Return a warning that names the likely backups which have bags of other sources too.

    `names` are those of the sources that ``parts.source`` indexes. Rows are not compared, since a
    backup may be older than any of its original's bags.
    """
    known = set(names)
    is_suspect = np.array([may_be_backup(name, known) for name in names], bool)
    if len(names) < 2 or not is_suspect.any():
        return []
    ids, bags = factorize(parts.ids)
    shared = is_suspect[parts.source] & (np.bincount(bags)[bags] > 1)
    if not shared.any():
        return []
    files = [Source(names[index], "").display_name for index in np.unique(parts.source[shared])]
    which = ids[np.unique(bags[shared])]
    return [
        f"Rows of {counted(len(which), 'bag')} ({listing(which, 3)}) are in {listing(files)} and "
        "in other files too. If that is a backup, they count twice: move it away, or give a "
        "pattern that leaves it out."
    ]
