"""Whether a file that is appended under a known name is a revision of the old one, or a new file.

A revision takes the place of its earlier rows, and a new file joins them.
"""

from dataclasses import replace

import numpy as np

from distreg_dask.artifacts import shards
from distreg_dask.artifacts.catalogs import SKETCH, Catalog
from distreg_dask.core.arrays import Array, ranges
from distreg_dask.core.table import Table, positions
from distreg_dask.pipeline.ingest import known_files
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import Intake, digest_bags

_LEAST_DISTINCT = 0.6


def revised(run: Run, catalog: Catalog, intake: Intake, files: Table) -> Array:
    """Return the mask of `files` that hold most of the rows that their names last had."""
    known, sketches = known_files.taken_in(catalog), known_files.sketches(catalog)
    contents = dict(zip(known["name"], known["content"], strict=True))
    mask = np.array([record.overlap > 0.5 for record in intake.sources], bool)
    for index in np.flatnonzero(mask):
        name = files["name"][index]
        if contents.get(name, files["content"][index]) == files["content"][index]:
            continue
        old = catalog.parts.take(catalog.parts["content"] == contents[name])
        # Where rows repeat, as ratings do, a new file would share most of them too.
        if _distinct_rows(sketches[name]) < _LEAST_DISTINCT * old["size"].sum():
            mask[index] = 2 * _rows_kept(catalog, old, intake, int(index)) > old["size"].sum()
        run.note(
            f"{name} has grown or been corrected: its rows take the place of its earlier ones."
            if mask[index]
            else f"{name} does not begin as it did: it counts as a new file, beside the old one."
        )
    return mask


def _distinct_rows(sketch: Array) -> float:
    """Estimate a file's number of distinct rows from how small its smallest hashes are."""
    return len(sketch) if len(sketch) < SKETCH else (SKETCH - 1) * 2.0**64 / float(sketch.max())


def _rows_kept(catalog: Catalog, old: Table, intake: Intake, file: int) -> int:
    """Count the rows of those `old` parts with which their bags still begin in a file."""
    parts = np.flatnonzero(intake.parts.source == file)
    owners = catalog.ids[np.searchsorted(catalog.ordinals, old["ordinal"])]
    found = positions(owners, intake.parts.ids[parts])
    possible = (found >= 0) & (intake.parts.sizes[parts[found]] >= old["size"])
    old, parts, kept = old.take(possible), parts[found[possible]], 0
    for cut in shards.cut(intake.parts.sizes[parts], catalog.roles):
        bags, sizes = replace(intake.take(parts[cut]), covariates={}), old["size"][cut]
        beginnings = bags.regroup(ranges(bags.offsets[:-1], sizes), sizes, slice(None))
        same = (digest_bags(beginnings, catalog.roles) == old["digest"][cut]).all(axis=1)
        kept += int(sizes[same].sum())
    return kept
