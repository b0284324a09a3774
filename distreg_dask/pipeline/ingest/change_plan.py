"""What new rows do to the bags that a study has. `shard_writer` carries the plan out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import Table, constant, factorize, is_every_row, positions
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.pipeline.ingest import known_files
from distreg_dask.readers import Parts
from distreg_dask.readers.grouping.digests import combine_hashes

Mode: TypeAlias = Literal["add", "replace", "append"]


class FileRefused(InputError):
    """A fault that shows only among other rows.

    `file` indexes the sources that were read, and so does `other`, the one that it contradicts.
    """

    def __init__(self, message: str, file: int, other: int = -1) -> None:
        super().__init__(message)
        self.file, self.other = file, other


@dataclass(frozen=True, eq=False)
class Change:
    """The k bags that a change touches, and the parts that each will be made of.

    Attributes
    ----------
    ids : (k,) the bags
    catalog_rows : (k,) their rows in the catalog, or -1 for new bags
    same : (k,) whether a bag's points stay as they are
    digests : (k, 3) the digests of their points afterwards
    old : their stored parts. ``bag`` indexes `ids`, ``part`` is the row of ``catalog.parts``, and
        ``kept`` is whether the part stays
    new : the parts that were read. ``used`` is whether the part joins its bag
    """

    ids: Array
    catalog_rows: Array
    same: Array
    digests: Array
    old: Table
    new: Table

    @classmethod
    def of(cls, catalog: Catalog, new: Table, dropped: Array) -> Change:
        """Plan for the ``used`` ones of `new_parts` to join, and the `dropped` parts to leave.

        `dropped` is a mask over ``catalog.parts``.
        """
        owners = np.searchsorted(catalog.ordinals, catalog.parts["ordinal"])
        leaving = catalog.ids[owners[dropped]]
        ids, codes = factorize(np.concatenate([new["id"], leaving]) if len(leaving) else new["id"])
        catalog_rows = positions(ids, catalog.ids) if len(catalog) else constant(-1, len(ids))
        # Where each part is a bag, one array numbers both.
        is_numbered = np.array_equal(codes := codes[: new.height], new["part"])
        new = Table(new, bag=new["part"] if is_numbered else codes)
        bags = np.full(len(catalog), -1)
        bags[catalog_rows[catalog_rows >= 0]] = np.flatnonzero(catalog_rows >= 0)
        rows = np.flatnonzero(bags[owners] >= 0)
        old = Table(
            catalog.parts.take(rows), bag=bags[owners[rows]], part=rows, kept=~dropped[rows]
        )
        digests = _total(old, new, "digest", len(ids))
        same = catalog_rows >= 0
        same[same] = (digests[same] == catalog.bags["digest"][catalog_rows[same]]).all(axis=1)
        return cls(ids, catalog_rows, same, digests, old, new)

    def total(self, column: str) -> Array:
        """Sum a column of the parts over those that each bag will be made of."""
        return _total(self.old, self.new, column, len(self.ids))

    def twins(self) -> Array:
        """Return, for each old part, the new part of the same bag with the same rows, or -1."""
        return _twins(self.old, self.new)

    def require_weight(self, names: Array) -> None:
        """Raise `FileRefused` if a bag would have no weight. `names` are the files' names."""
        self.refuse(
            (self.total("size") > 0) & ~(self.total("mass") > 0),
            names,
            "every weight is zero in {}. Give each bag a positive weight, or leave it out.",
        )

    def require_one_store(self, names: Array) -> None:
        """Raise `FileRefused` if a bag that is to be linked would have rows of several files."""
        joining = np.bincount(self.new["bag"], self.new["used"], len(self.ids))
        delivered = self.old["kept"] & (self.old["origin"] > 0)
        self.refuse(
            (joining > 0) & (joining + np.bincount(self.old["bag"], delivered, len(self.ids)) > 1),
            names,
            "other files have rows of {} too, and a linked bag must lie in one store. Give the "
            "bags ids of their own, or leave out --link to copy them.",
        )

    def refuse(self, bags: Array, names: Array, fault: str) -> None:
        """Raise `FileRefused` for the last file that has one of the masked `bags`, if any."""
        if bags.any():
            culprits = self.new["file"][bags[self.new["bag"]]]
            file = int(culprits[-1]) if len(culprits) else -1
            where = f"{names[file]}: " if file >= 0 and names[file] else ""
            which = f"{counted(int(bags.sum()), 'bag')} ({listing(self.ids[bags])})"
            raise FileRefused(where + fault.format(which), file)


def new_parts(catalog: Catalog, parts: Parts, files: Table) -> Table:
    """Return the parts that were read as a table, all ``used``, and as if they came by hand."""
    aggregates = catalog.roles.aggregates.items()
    contents = files["content"]
    content = constant(contents[0], len(parts)) if len(contents) == 1 else contents[parts.source]
    return Table(
        {f"{rule}:{name}": parts.fields[name] for name, rule in aggregates if name in parts.fields},
        id=parts.ids,
        size=parts.sizes,
        mass=parts.masses,
        content=content,
        digest=parts.digests,
        origin=constant(0, len(parts)),
        since=constant(catalog.version + 1, len(parts)),
        part=np.arange(len(parts)),
        file=parts.source,
        used=np.ones(len(parts), bool),
    )


def plan(catalog: Catalog, parts: Parts, files: Table, mode: Mode, outdated: Array) -> Change:
    """Plan an ``add``, in which the parts with the `outdated` contents leave their bags.

    ``add`` and ``replace`` take the rows read to be whole bags. ``append`` puts them with the rows
    that their bags have.
    """
    new, dropped = new_parts(catalog, parts, files), np.isin(catalog.parts["content"], outdated)
    change = Change.of(catalog, new, dropped)
    if mode == "append":
        held = np.setdiff1d(known_files.taken_in(catalog)["content"], outdated)
        again = np.isin(new["content"], held) & (change.catalog_rows[change.new["bag"]] >= 0)
        first_copy = new["file"][positions(new["content"], new["content"])]
        new["used"] = ~again & (new["file"] == first_copy)
    else:
        # A file that gave a bag some of its rows says nothing new when it is added again.
        differs = np.full(len(change.ids), mode == "replace")
        differs[change.new["bag"][_twins(change.new, change.old) < 0]] = True
        dropped[change.old["part"]] = differs[change.old["bag"]]
        new["used"] = differs[change.new["bag"]]

    del change
    change = Change.of(catalog, new, dropped)
    change.require_weight(files["name"])
    namesakes = ""
    if catalog.roles.bag_from == "file":
        namesakes = " If it is another sample of the same name, give --bag-from path."
    change.refuse(
        (change.catalog_rows >= 0) & ~change.same & (mode == "add"),
        files["name"],
        "the study has other points for {}. Use --replace to take the new points in their "
        "place, or --append to add these rows to them." + namesakes,
    )
    return change


def part_keys(parts: Table) -> Array:
    """Hash each part's ``bag`` number and ``digest``, so that equal parts of a bag are found."""
    keys = parts["bag"].astype(np.uint64)
    for component in parts["digest"].T:
        keys = combine_hashes(keys, component.copy())
    return keys


def _twins(parts: Table, among: Table) -> Array:
    """Return, for each part, the one `among` others of the same bag with the same rows, or -1."""
    if not (parts.height and among.height):
        return constant(-1, parts.height)
    return positions(part_keys(parts), part_keys(among))


def _total(old: Table, new: Table, column: str, count: int) -> Array:
    if not old["kept"].any() and new["used"].all() and is_every_row(new["bag"], count):
        return new[column]  # Each bag is one new part, as most are, and needs no copy.
    total = np.zeros((count, *new[column].shape[1:]), new[column].dtype)
    for parts, chosen in ((old, old["kept"]), (new, new["used"])):
        np.add.at(total, parts["bag"][chosen], parts[column][chosen])
    return total
