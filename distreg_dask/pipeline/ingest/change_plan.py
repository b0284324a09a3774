"""What new rows do to the bags that a study has. This decides; `ingest` writes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import Table, positions
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.pipeline.ingest import known_files
from distreg_dask.readers import Parts
from distreg_dask.readers.grouping.digests import combine_hashes

Mode: TypeAlias = Literal["add", "replace", "append", "refresh"]


class FileRefused(InputError):
    """A fault that shows only among other rows. `file` indexes the sources that were read."""

    def __init__(self, message: str, file: int) -> None:
        super().__init__(message)
        self.file = file


@dataclass(frozen=True, eq=False)
class Change:
    """The bags that some files touch, and the parts that each will be made of.

    Attributes
    ----------
    ids : (k,) the bags
    places : (k,) their rows in the catalog, or -1 for new bags
    same : (k,) whether a bag's points stay as they are
    digests : (k, 3) of their points afterwards
    old : their stored parts. ``bag`` indexes `ids`; ``kept`` is whether the part stays
    new : the parts read. ``used`` is whether the part joins its bag
    """

    ids: Array
    catalog_rows: Array
    same: Array
    digests: Array
    old: Table
    new: Table

    def total(self, column: str) -> Array:
        """A column of the parts, summed over those that each bag will be made of."""
        return _total(self.old, self.new, column, len(self.ids))

    def twins(self) -> Array:
        """For each old part, the new part of the same bag and the same rows, or -1."""
        return positions(_part_keys(self.old), _part_keys(self.new))


def plan(
    catalog: Catalog, parts: Parts, files: Table, mode: Mode, dropped: Array, refused: Array
) -> Change:
    """Work out a change, in which the parts with the `dropped` contents leave their bags.

    ``add`` and ``replace`` take the rows read to be whole bags. ``append`` and ``refresh`` put
    them with the rows that their bags have. Files whose index is `refused` are left out.
    """
    means = catalog.roles.targets if catalog.roles.aggregate else ()
    new = Table(
        {f"mean:{name}": parts.fields[name] for name in means if name in parts.fields},
        size=parts.sizes,
        mass=parts.masses,
        content=files["content"][parts.source],
        digest=parts.digests,
        part=np.arange(len(parts)),
        file=parts.source,
    ).take(~np.isin(parts.source, refused))
    owners = np.searchsorted(catalog.ordinals, catalog.parts["ordinal"])
    leaving = np.isin(catalog.parts["content"], dropped)
    named = parts.ids[new["part"]]
    ids = np.array(list(dict.fromkeys([*named, *catalog.ids[owners[leaving]]])), object)
    catalog_rows = positions(ids, catalog.ids)
    new["bag"] = positions(named, ids)
    old = Table(catalog.parts, bag=positions(owners, catalog_rows), kept=~leaving)
    old = old.take(old["bag"] >= 0)

    if mode in ("append", "refresh"):
        held = np.setdiff1d(known_files.counted(catalog)["content"], dropped)
        again = np.isin(new["content"], held) & (catalog_rows[new["bag"]] >= 0)
        first_copy = new["file"][positions(new["content"], new["content"])]
        new["used"] = ~again & (new["file"] == first_copy)
    else:
        # A file that gave a bag some of its rows says nothing new when it is added again.
        strange = positions(_part_keys(new), _part_keys(old)) < 0
        differs = np.isin(np.arange(len(ids)), new["bag"][strange]) | (mode == "replace")
        old["kept"], new["used"] = ~differs[old["bag"]], differs[new["bag"]]

    digests = _total(old, new, "digest", len(ids))
    same = catalog_rows >= 0
    same[same] = (digests[same] == catalog.bags["digest"][catalog_rows[same]]).all(axis=1)
    change = Change(ids, catalog_rows, same, digests, old, new)
    _check(change, files, mode)
    return change


def _total(old: Table, new: Table, column: str, count: int) -> Array:
    total = np.zeros((count, *new[column].shape[1:]), new[column].dtype)
    for parts, chosen in ((old, old["kept"]), (new, new["used"])):
        np.add.at(total, parts["bag"][chosen], parts[column][chosen])
    return total


def _part_keys(parts: Table) -> Array:
    keys = parts["bag"].astype(np.uint64)
    for lane in parts["digest"].T:
        keys = combine_hashes(keys, lane.copy())
    return keys


def _check(change: Change, files: Table, mode: Mode) -> None:
    def refuse(bags: Array, fault: str) -> None:
        if bags.any():
            culprits = change.new["file"][bags[change.new["bag"]]]
            file = int(culprits[-1]) if len(culprits) else 0
            where = f"{files['name'][file]}: " if files["name"][file] else ""
            which = f"{counted(int(bags.sum()), 'bag')} ({listing(change.ids[bags])})"
            raise FileRefused(where + fault.format(which), file)

    refuse(
        (change.total("size") > 0) & ~(change.total("mass") > 0),
        "every weight is zero in {}. Give each bag a positive weight, or leave it out.",
    )
    refuse(
        (change.catalog_rows >= 0) & ~change.same & (mode == "add"),
        "the study has other points for {}. Use --replace to take the new points in their "
        "place, or --append to add these rows to them.",
    )
