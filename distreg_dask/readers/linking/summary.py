"""What is remembered of a range of linked bags, and bringing it up to date with the store.

A file's stamp only says which bags must be read again. Their digests say whether they changed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.bags import BagArray
from distreg_dask.core.table import Table, blank, is_text, positions
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.readers.formats.arrays.collection import BagRange, refuse_repeated
from distreg_dask.readers.formats.arrays.stores import BagFile, bag_files
from distreg_dask.readers.grouping.digests import MinHash
from distreg_dask.readers.grouping.summaries import RowCounts, ScanSummary
from distreg_dask.readers.linking.reader import LinkReader


@dataclass(frozen=True, eq=False)
class LinkSummary:
    """What some k consecutive bags of a store held when they were last read.

    Attributes
    ----------
    table : a row per bag, with its ``id``, ``size``, ``mass``, ``effective`` size, ``digest`` and
        each ``field:<name>``. One that lacks a covariate under ``--missing drop`` is ``dropped``
    signatures : as in `LinkReader`
    stamps : the stamp of each file that they depend on, by its key, and "" for one not stored
    sketch : the smallest hashes of their rows
    """

    bags: BagRange
    table: Table
    signatures: Mapping[str, str]
    stamps: Mapping[str, str]
    sketch: Array = field(default_factory=lambda: np.empty(0, np.uint64))

    @property
    def kept(self) -> Array:
        """The indices of the bags that have some points left."""
        return np.flatnonzero((self.table["size"] > 0) & ~self.table["dropped"])


class Revision:
    """Works out the summary of some bags, reading only what `old` does not vouch for.

    `stamps` has the present stamp of each file that the bags depend on.
    """

    def __init__(
        self, reader: LinkReader, bags: BagRange, stamps: Mapping[str, str], old: LinkSummary | None
    ) -> None:
        self._reader, self._bags, self._stamps = reader, bags, stamps
        self._old = old or LinkSummary(bags.slice(0, 0), _blank_table(0), {}, {})
        # Each bag's row in the old summary, or -1.
        self.old_rows = np.where(
            np.arange(len(bags)) < len(self._old.bags), np.arange(len(bags)), -1
        )
        if bags.members:
            self.old_rows = positions(
                *(np.array(b.members, object) for b in (bags, self._old.bags))
            )
        self._changed = [
            file
            for file in self._files()
            if self._old.stamps.get(file.key, "") != stamps.get(file.key, "")
        ]
        self.stale_points, self.stale_values = self._find_stale()
        self._scans: list[ScanSummary] = []

    @property
    def is_idle(self) -> bool:
        """Whether the old summary holds as it is, stamps and all."""
        is_stale = self._changed or self.stale_points.any() or self.stale_values.any()
        return not is_stale and len(self._bags) == len(self._old.bags)

    def refuse_vanished(self) -> None:
        """Raise `InputError` if a chunk of points has gone, since it would read as fill values."""
        if self._old.signatures.get("points") != self._reader.signatures["points"]:
            return
        sizes, lost, keys = np.diff(self._bags.offsets), np.zeros(len(self._bags), bool), []
        for file in self._changed if not self._bags.members else ():
            inside = sizes[file.start : file.stop] > file.depth
            if file.holds == "points" and not self._stamps.get(file.key) and inside.any():
                lost[file.start : file.stop] |= inside
                keys.append(file.key)
        if len(ids := self._old.table["id"][self.old_rows[lost & (self.old_rows >= 0)]]):
            raise InputError(
                f"{self._reader.source.display_name} has lost {listing(keys, 3)}, with points of "
                f"{counted(len(ids), 'bag')} ({listing(ids)}). Restore what is lost or, if it is "
                "meant to hold only the fill value, write it with write_empty_chunks=True."
            )

    def summarise(self, wanted: Array | None = None) -> LinkSummary:
        """Return the present summary. With the mask `wanted`, only those bags' rows are right."""
        known = self.old_rows >= 0
        table, everything = _blank_table(len(self._bags)), np.ones(len(known), bool)
        current = {f"field:{name}" for name in self._reader.recipe.binding.fields}
        for name, column in self._old.table.items():
            if name in table or name in current:
                _assign(table, name, known, column[self.old_rows[known]])
        wanted = everything if wanted is None else wanted
        if len(stale := np.flatnonzero(self.stale_values & wanted)):
            self._read_values(table, int(stale[0]), int(stale[-1]) + 1)
        sketch = MinHash(None)
        if not self.stale_points.all():
            sketch.smallest = self._old.sketch
        if len(stale := np.flatnonzero(self.stale_points & wanted)):
            sketch += self._read_points(table, stale)
        return LinkSummary(
            self._bags, table, self._reader.signatures, self._stamps, sketch.smallest
        )

    def as_scan(self, summary: LinkSummary) -> ScanSummary:
        """Describe the bags of the summary that was just made, as a scan of all of them would."""
        recipe, table = self._reader.recipe, summary.table.take(summary.kept)
        fields = {name[6:]: column for name, column in table.items() if name.startswith("field:")}
        sketch, counts = MinHash(None), RowCounts()
        sketch.smallest = summary.sketch
        for scan in self._scans:
            counts += scan.counts
        counts.read = int(summary.table["size"].sum()) + counts.dropped
        weighted = recipe.binding.weight is not None
        return ScanSummary(
            ids=pa.array(table["id"].astype(object), pa.large_string()),
            sizes=table["size"],
            digests=table["digest"],
            masses=table["mass"][:, None] if weighted else None,
            fields=fields,
            dtype=np.result_type(np.float32, *(scan.dtype for scan in self._scans)),
            sketch=sketch,
            counts=counts,
            kinds={**recipe.schema.kinds}
            | {name: "text" if is_text(column) else "number" for name, column in fields.items()},
            undecided=frozenset().union(*(scan.undecided for scan in self._scans)),
            field_names=tuple(recipe.binding.fields),
            levels={
                name: [text for scan in self._scans for text in scan.levels.get(name, ())]
                for name in recipe.binding.categories
            },
            is_one_bag=recipe.bag_id is not None,
            has_generated_ids=recipe.arrangement.ids is None and recipe.bag_id is None,
            notes=tuple(note for scan in self._scans for note in scan.notes),
        )

    def _files(self) -> list[BagFile]:
        if not self._bags.members:
            return list(bag_files(self._reader.collection, self._bags))
        index = {member: row for row, member in enumerate(self._bags.members)}
        depth = self._bags.members[0].count("/") + 1
        owners = {
            key: "/".join(key.split("/")[:depth]) for key in {*self._stamps, *self._old.stamps}
        }
        return [
            BagFile(key, member, "points", index[member], index[member] + 1, 0)
            for key, member in owners.items()
            if member in index
        ]

    def _find_stale(self) -> tuple[Array, Array]:
        """Return the masks of the bags whose points, and whose ids and fields, must be read."""
        bags, old, signatures = self._bags, self._old, self._reader.signatures
        points, values = (
            (self.old_rows < 0) | (old.signatures.get(kind) != signatures[kind])
            for kind in ("points", "values")
        )
        is_runs = bags.arrangement.division == "rows"
        if not bags.members:
            count = min(len(bags), len(old.bags))
            now, then = bags.offsets[: count + 1], old.bags.offsets[: count + 1]
            points[:count] |= np.diff(now) != np.diff(then)
            points[:count] |= (now != then)[:-1] & (not self._reader.collection.is_padded)
        for file in self._changed:
            points[file.start : file.stop] |= file.holds == "points"
            values[file.start : file.stop] |= file.holds == ("bounds" if is_runs else "values")
        return points, values | (points & (is_runs or bool(bags.members)))

    def _read_values(self, table: Table, start: int, stop: int) -> None:
        ids, scan = self._reader.scan_values(self._bags.slice(start, stop))
        table["id"][start:stop] = ids
        is_runs = self._bags.arrangement.division == "rows"
        refuse_repeated(self._reader.source.display_name, pa.array(ids), scattered=is_runs)
        rows = start + _rows_of(scan, ids)
        table["dropped"][start:stop] = True
        table["dropped"][rows] = False
        self._assign_fields(table, np.arange(start, stop), rows, scan)

    def _read_points(self, table: Table, chosen: Array) -> MinHash:
        ids = pa.array(table["id"].astype(object), pa.large_string())
        scanning = self._reader.scan_points(self._bags, chosen, ids)
        weights = [arrays["weights"][:, 0] for _, arrays in scanning if "weights" in arrays]
        scan = scanning.summary()
        rows, parts = chosen[_rows_of(scan, table["id"][chosen])], scan.parts()
        table["size"][chosen], table["digest"][chosen] = 0, 0
        table["size"][rows], table["digest"][rows] = parts.sizes, parts.digests
        table["mass"][rows], table["effective"][rows] = parts.masses, parts.sizes
        if weights:
            joined = np.concatenate(weights)
            bags = BagArray(joined[:, None], offsets_of(parts.sizes), parts.ids, joined)
            with np.errstate(invalid="ignore"):  # A bag with no weight is refused later.
                table["effective"][rows] = bags.effective_sizes()
        self._assign_fields(table, chosen, rows, scan)
        return scan.sketch

    def _assign_fields(self, table: Table, read: Array, found: Array, scan: ScanSummary) -> None:
        """Give the bags that were `read` the fields of a scan, which has those `found`."""
        self._scans.append(scan)
        fields = scan.parts().fields
        for name in scan.field_names:
            if (key := f"field:{name}") in table:
                table[key][read] = blank(table[key], len(read))
            if name in fields:
                _assign(table, key, found, fields[name])


def changed_bags(
    reader: LinkReader, old: LinkSummary, stamps: Mapping[str, str], rows: Array
) -> tuple[Array, str]:
    """Return those `rows` of a summary that the store no longer bears out, and any fault met."""
    suspects, lost = rows, [key for key, then in old.stamps.items() if then and not stamps.get(key)]
    loss = f"It has lost {listing(lost, 3)}." if lost else ""
    try:
        with reader.translating_errors():
            revision = Revision(reader, _present_range(reader, old.bags, stamps), stamps, old)
            at = positions(rows, revision.old_rows)
            stale = np.append(revision.stale_points | revision.stale_values, True)
            suspects, at = rows[stale[at]], at[stale[at]]
            now = revision.summarise(np.isin(np.arange(len(stale) - 1), at)).table.take(at[at >= 0])
    except InputError as error:
        return suspects, loss or str(error)
    then, differs = old.table.take(suspects[at >= 0]), at < 0
    for name in {*now, *then} - {"mass", "effective", "dropped"}:
        like = now[name] if name in now else then[name]
        one, other = (table.get(name, blank(like, len(like))) for table in (now, then))
        unequal = (one != other) & ((one == one) | (other == other))
        differs[at >= 0] |= unequal.any(axis=1) if unequal.ndim > 1 else unequal
    return suspects[differs], loss


def _present_range(reader: LinkReader, bags: BagRange, stamps: Mapping[str, str]) -> BagRange:
    """Return the range that the store now has in the place of some bags. It may be shorter."""
    if not bags.members:
        return reader.collection.in_place_of(bags)
    depth = bags.members[0].count("/") + 1
    present = {"/".join(key.split("/")[:depth]) for key, stamp in stamps.items() if stamp}
    members = [member for member in bags.members if member in present]
    if not members:
        raise InputError("Their arrays are gone.")
    return BagRange(bags.arrangement, 0, np.arange(len(members) + 1), members)


def _rows_of(scan: ScanSummary, ids: Array) -> Array:
    """Return the index among the `ids` that were scanned of each bag that had some rows left."""
    if len(scan) == len(ids):
        return np.arange(len(ids))
    return positions(scan.ids.to_numpy(zero_copy_only=False), ids.astype(object))


def _blank_table(count: int) -> Table:
    return Table(
        id=np.full(count, "", object),
        size=np.zeros(count, np.int64),
        mass=np.zeros(count),
        effective=np.zeros(count),
        digest=np.zeros((count, 3), np.uint64),
        dropped=np.zeros(count, bool),
    )


def _assign(table: Table, name: str, rows: Array, values: Array) -> None:
    if name not in table:
        table[name] = blank(values, table.height)
    table[name][rows] = values
