"""The catalog's record of the files that were taken in, which keeps one from counting twice.

A file's *content* is a digest of its bags' ids and points. It ignores row order, labels and the
file's name, so a copy or a relabelled file is known for what it is.
"""

from collections.abc import Collection

import numpy as np

from distreg_dask.artifacts.catalogs import SKETCH, Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import Table, slices
from distreg_dask.readers import Intake
from distreg_dask.readers.grouping.digests import combine_hashes, hash_texts

# A sketch of a file with few rows is filled up with this.
_PADDING = np.iinfo(np.uint64).max


def describe(intake: Intake) -> Table:
    """Return the rows of `Catalog.sources` for the files that were read."""
    parts, records = intake.parts, intake.sources
    contents = np.zeros(len(records), np.uint64)
    for rows in slices(len(parts)):
        hashes = hash_texts(parts.ids[rows])[:, 0].copy()
        for lane in parts.digests[rows].T:
            hashes = combine_hashes(hashes, lane.copy())
        np.add.at(contents, parts.source[rows], hashes)
    sketches = np.full((len(records), SKETCH), _PADDING)
    for row, record in zip(sketches, records, strict=True):
        row[: len(record.sketch)] = record.sketch
    return Table(
        name=np.array([record.name for record in records], object),
        stamp=np.array([record.stamp for record in records], object),
        error=np.full(len(records), "", object),
        content=contents,
        sketch=sketches,
    )


def taken_in(catalog: Catalog) -> Table:
    """Return the files whose rows are in the study. Format 1 also listed skipped ones."""
    return catalog.sources.take(catalog.sources["error"] == "")


def sketches(catalog: Catalog) -> dict[str, Array]:
    """Return a few row hashes of the file that last had each name."""
    files = taken_in(catalog)
    pairs = zip(files["name"], files["sketch"], strict=True)
    return {name: sketch[sketch != _PADDING] for name, sketch in pairs if name}


def files_by_bag(
    catalog: Catalog, intake: Intake, left_out: Collection[str] = ()
) -> dict[str, list[str]]:
    """Return the names of each bag's files: those that were just read, or else the known ones.

    The files that were read and are `left_out` belong to no bag, and are listed under "".
    """
    added, parts, names = taken_in(catalog), catalog.parts, dict[int, list[str]]()
    for name, content in zip(added["name"], added["content"].tolist(), strict=True):
        names.setdefault(content, []).append(name)
    followed = dict(zip(catalog.files["number"].tolist(), catalog.files["name"], strict=True))
    owners = catalog.ids[np.searchsorted(catalog.ordinals, parts["ordinal"])].tolist()
    files: dict[str, list[str]] = {}
    rows = zip(owners, parts["origin"].tolist(), parts["content"].tolist(), strict=True)
    for bag, origin, content in rows:
        own = [followed[origin]] if origin in followed else names.get(content, [])
        files.setdefault(bag, []).extend(own)
    for bag, read in intake.files_by_bag().items():
        if taken := [name for name in read if name not in left_out]:
            files[bag] = taken
    return files | {"": list(left_out)}


def any_unknown(catalog: Catalog, files: Table) -> bool:
    """Return whether some file has a name or a content that is not recorded yet."""
    return not _pairs(files) <= _pairs(taken_in(catalog))


def outdated(catalog: Catalog, files: Table, present: Collection[str]) -> Array:
    """Return the contents that the names of `files` last had, and that no `present` file has."""
    known = taken_in(catalog)
    contents = dict(zip(known["name"], known["content"].tolist(), strict=True))
    earlier = {contents[name] for name in files["name"] if name and name in contents}
    contents |= zip(files["name"], files["content"].tolist(), strict=True)
    current = {contents[name] for name in [*present, *files["name"]] if name in contents}
    return np.array(sorted(earlier - current), np.uint64)


def updated(catalog: Catalog, files: Table, dropped: Array) -> Table:
    """Return `Catalog.sources` after taking in `files` and dropping some contents."""
    old, read = taken_in(catalog), _pairs(files)
    again = [pair in read for pair in zip(old["name"], old["content"].tolist(), strict=True)]
    stale = np.array(again, bool) | np.isin(old["content"], dropped)
    return Table.stack([old.take(~stale), files])


def _pairs(files: Table) -> set[tuple[str, int]]:
    return set(zip(files["name"], files["content"].tolist(), strict=True))
