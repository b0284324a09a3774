"""The catalog's memory of files: which were read, which have changed, and which count twice.

A file's *content* is a digest of its bags' ids and points. It ignores row order, labels and the
file's name, so a copy or a relabelled file is known for what it is.
"""

from collections.abc import Collection, Sequence

import numpy as np

from distreg_dask.artifacts.catalogs import SKETCH, Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import Table
from distreg_dask.readers import Intake, Source
from distreg_dask.readers.grouping.digests import combine_hashes, hash_texts

# A sketch of a file with few rows is filled up with this.
_PADDING = np.iinfo(np.uint64).max


def describe(intake: Intake) -> Table:
    """The rows of `Catalog.sources` for the files that were read."""
    parts, records = intake.parts, intake.sources
    hashes = hash_texts(parts.ids)[:, 0].copy()
    for lane in parts.digests.T:
        hashes = combine_hashes(hashes, lane.copy())
    contents = np.zeros(len(records), np.uint64)
    np.add.at(contents, parts.source, hashes)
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


def refusals(skipped: Sequence[tuple[str, str, str]]) -> Table:
    """The rows for files that were skipped, each given as (name, stamp, message)."""
    name, stamp, error = np.array(skipped, object).reshape(-1, 3).T
    nothing = np.zeros(len(skipped), np.uint64)
    sketch = np.full((len(skipped), SKETCH), _PADDING)
    return Table(name=name, stamp=stamp, error=error, content=nothing, sketch=sketch)


def counted(catalog: Catalog) -> Table:
    """The files whose rows are in the study."""
    return catalog.sources.take(catalog.sources["error"] == "")


def sketches(catalog: Catalog) -> dict[str, Array]:
    """A few row hashes of the file that last had each name."""
    files = counted(catalog)
    pairs = zip(files["name"], files["sketch"], strict=True)
    return {name: sketch[sketch != _PADDING] for name, sketch in pairs if name}


def unread(catalog: Catalog, sources: Sequence[Source]) -> list[Source]:
    """The sources that are new, or have changed since they were last read or skipped."""
    stamps = dict(zip(catalog.sources["name"], catalog.sources["stamp"], strict=True))
    return [source for source in sources if stamps.get(source.name) != source.stamp]


def any_unknown(catalog: Catalog, files: Table) -> bool:
    """Whether some file has a name or a content that must be noted, lest it count twice later."""
    return not _pairs(files) <= _pairs(counted(catalog))


def outdated(catalog: Catalog, files: Table, present: Collection[str]) -> Array:
    """The contents that `files` last had and have no more, unless a `present` file still has."""
    known = counted(catalog)
    contents = dict(zip(known["name"], known["content"].tolist(), strict=True))
    earlier = {contents[name] for name in files["name"] if name and name in contents}
    contents |= zip(files["name"], files["content"].tolist(), strict=True)
    current = {contents[name] for name in [*present, *files["name"]] if name in contents}
    return np.array(sorted(earlier - current), np.uint64)


def updated(catalog: Catalog, files: Table, skipped: Table, dropped: Array) -> Table:
    """`Catalog.sources` after reading `files`, skipping others and dropping some contents."""
    old = catalog.sources
    read = _pairs(files)
    tried = {*files["name"], *skipped["name"]}
    stale = [
        name in tried if error else (name, content) in read
        for name, error, content in zip(
            old["name"], old["error"], old["content"].tolist(), strict=True
        )
    ]
    return Table.stack(
        [old.take(~(np.array(stale, bool) | np.isin(old["content"], dropped))), files, skipped]
    )


def _pairs(files: Table) -> set[tuple[str, int]]:
    return set(zip(files["name"], files["content"].tolist(), strict=True))
