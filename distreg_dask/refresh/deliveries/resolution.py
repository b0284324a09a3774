"""Deciding which parts a study keeps when files arrive, and which files it cannot decide on.

No two parts that stay have a row in common, and a part leaves only if its file was corrected, if
other parts hold all its rows or, in a mirror, if its file is gone. Where neither can be shown, the
file is held.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.table import grouped, positions
from distreg_dask.errors import counted
from distreg_dask.refresh.deliveries import edits
from distreg_dask.refresh.deliveries.identification import Arrival
from distreg_dask.refresh.deliveries.overlap import Overlap
from distreg_dask.refresh.deliveries.pool import PartPool, file_sizes
from distreg_dask.refresh.deliveries.tracking import TrackedFile

_REJECT = "Run `distreg reject` to ignore it as it is now."


@dataclass(eq=False)
class Resolution:
    """The outcome for the parts of a pool.

    Attributes
    ----------
    stays : the mask of the parts that the study will hold
    revises : by an arrival's owner, the file whose rows it takes the place of, all of them
    displaced_by : by row of the pool, the arrival's owner that takes the place of a single part
    sharing : the owners that have rows which the study holds from another
    held : by an arrival's owner, why it cannot be taken in
    """

    stays: Array
    revises: dict[int, TrackedFile] = field(default_factory=dict)
    displaced_by: dict[int, int] = field(default_factory=dict)
    sharing: set[int] = field(default_factory=set)
    held: dict[int, str] = field(default_factory=dict)


class Resolver:
    """Weighs the evidence on a pool once, and resolves it for any choice of the files.

    `overruled` masks the new parts that a person has already removed or replaced. Unless it
    `holds_lookalikes`, rows that may be equal by chance are taken to be new. The `snapshots` are
    the files whose earlier rows exist no longer once they change, as in a linked store.
    """

    def __init__(
        self,
        pool: PartPool,
        overlap: Overlap,
        overruled: Array,
        names: dict[int, str],
        holds_lookalikes: bool,
        snapshots: Collection[int],
    ) -> None:
        self._holds_lookalikes, self._snapshots = holds_lookalikes, snapshots
        self._pool, self._overlap, self._overruled, self._names = pool, overlap, overruled, names
        self._owner: list[int] = pool.table["owner"].tolist()
        self._size: list[int] = pool.table["size"].tolist()
        self._parts = defaultdict(lambda: np.empty(0, np.int64), grouped(pool.table["owner"]))
        self._file_sizes = file_sizes(pool)
        self._neighbours: dict[int, dict[int, int]] = defaultdict(dict)
        self._shared = Counter[tuple[int, int]]()
        for (first, second), rows in overlap.certain.items():
            self._neighbours[first][second] = self._neighbours[second][first] = rows
            self._shared[self._owner[first], self._owner[second]] += rows
        self._agreement: dict[tuple[int, int], bool] = {}

    def linked_files(self, owners: Collection[int]) -> set[int]:
        """Return the tracked files with which some arrivals have rows in common."""
        return {old for old, new in self._shared if new in owners and old > 0}

    def repeats_stored_rows(self, owner: int) -> bool:
        """Return whether an arrival has rows that the study holds, from a file or by hand."""
        return any(new == owner and old >= 0 for old, new in self._shared)

    def neighbouring_files(self, owners: Collection[int]) -> set[int]:
        """Return the tracked files that have rows in the same bags as some arrivals."""
        table = self._pool.table
        bags = table["bag"][np.isin(table["owner"], list(owners))]
        return {o for o in table["owner"][np.isin(table["bag"], bags)].tolist() if o > 0}

    def resolve(
        self,
        arrivals: list[Arrival],
        missing: Collection[TrackedFile],
        deleted: Collection[TrackedFile],
        mirror: bool,
    ) -> Resolution:
        """Resolve these `arrivals`, as if no other file had been read.

        The rows of the `missing` files may pass to arrivals. Those of the `deleted` ones leave.
        """
        owners, by_owner = self._pool.table["owner"], {a.owner: a for a in arrivals}
        revises = {
            arrival.owner: file
            for arrival in arrivals
            if (file := arrival.rewrites)
            and (
                mirror
                or arrival.accepted
                or file.number in self._snapshots
                or self._is_revision(arrival, file)
            )
        }
        dropped = [file.number for file in (*deleted, *revises.values())]
        stays = np.where(owners < 0, np.isin(owners, list(by_owner)), ~np.isin(owners, dropped))
        result = Resolution(stays & ~self._overruled, revises)
        succeeded = {a.rewrites for a in arrivals if a.rewrites} - set(revises.values())
        departed = {file.number: file for file in (*missing, *succeeded)}

        self._drop_repeats(result, by_owner, departed.keys())
        self._drop_corrected(result, by_owner, departed)
        self._yield_to_changed_files(result, arrivals)
        self._find_conflicts(result, by_owner)
        for arrival in arrivals:
            if reason := self._ambiguity(result, arrival, departed):
                result.held.setdefault(arrival.owner, reason)
        self._settle_lookalikes(result, by_owner, departed)
        self._keep_unnamed_bags_apart(result, arrivals)
        result.held = {o: reason for o, reason in result.held.items() if not by_owner[o].appended}
        return result

    def _is_revision(self, arrival: Arrival, file: TrackedFile) -> bool:
        """Return whether a file that took another's name has mostly the same rows."""
        mine, sizes = self._parts[arrival.owner], self._file_sizes
        overruled = self._pool.table["size"][mine[self._overruled[mine]]].sum()
        shared = self._shared[file.number, arrival.owner] + overruled
        mostly = 2 * shared >= min(sizes[file.number], sizes[arrival.owner])
        return arrival.unchanged or mostly or self._columns_agree(file.number, arrival.owner)

    def _drop_repeats(
        self, result: Resolution, arrivals: dict[int, Arrival], departed: Collection[int]
    ) -> None:
        """Drop each part whose rows are all in other parts, preferring those of present files."""
        owner, stays = self._owner, result.stays
        # Small parts go first, so that a part is never covered twice over by two copies.
        linked = sorted(self._neighbours, key=lambda part: (self._size[part], -part))
        unclaimed = {part for part in linked if owner[part] == 0 or owner[part] in departed}

        def drop_covered(parts: Iterable[int], ignoring: Collection[int]) -> None:
            for part in parts:
                cover = {
                    o: n
                    for o, n in self._neighbours[part].items()
                    if stays[o] and o not in ignoring
                }
                if not stays[part] or sum(cover.values()) < self._size[part]:
                    continue
                earlier = arrivals[owner[part]].predecessor if owner[part] < 0 else None
                if earlier and [owner[other] for other in cover] == [earlier.number]:
                    # A deleted file has come back with fewer rows in this bag.
                    self._displace(result, next(iter(cover)), owner[part])
                elif owner[part] < 0:
                    stays[part] = False
                    result.sharing.add(owner[part])
                else:
                    self._displace(result, part, owner[next(iter(cover))])
                    result.sharing.add(owner[part])

        drop_covered((part for part in linked if part not in unclaimed), unclaimed)
        drop_covered((part for part in linked if part in unclaimed), ())
        drop_covered((part for part in linked if owner[part] < 0), ())

    def _drop_corrected(
        self, result: Resolution, arrivals: dict[int, Arrival], departed: dict[int, TrackedFile]
    ) -> None:
        """Drop the parts of departed files that have come again, corrected, under other names."""
        size, stays = self._pool.table["size"], result.stays
        for part, neighbours in self._neighbours.items():
            if stays[part] and self._owner[part] in departed:
                others = sorted(other for other in neighbours if stays[other])
                if others and edits.rows_were_edited(self._pool, part, others):
                    self._displace(result, part, self._owner[others[0]])

        # A part can be corrected in every row. Then the rest of its file must show what it is.
        recent = [number for number, file in departed.items() if file.state == "present"]
        pairs = {(old, new) for old, new in self._shared if old in departed and new in arrivals}
        pairs |= {(a.predecessor.number, a.owner) for a in arrivals.values() if a.predecessor}
        pairs |= self._with_common_bags(recent, list(arrivals))
        for old, new in sorted(pair for pair in pairs if pair[0] in departed):
            before, after = self._in_common(old, new)
            alike = size[before] == size[after]
            open_parts = before[alike & stays[before] & stays[after]]
            open_parts = [part for part in open_parts.tolist() if part not in self._neighbours]
            if open_parts and (
                2 * self._shared[old, new] >= self._file_sizes[old]
                or (
                    size[before[alike]].sum() >= 0.9 * self._file_sizes[old]
                    and self._columns_agree(old, new)
                )
            ):
                for part in open_parts:
                    self._displace(result, part, new)

    def _yield_to_changed_files(self, result: Resolution, arrivals: list[Arrival]) -> None:
        """Let a file that changes a bag's rows outrank the rows that a person gave that bag."""
        pool, table = self._pool, self._pool.table
        overruled = pool.catalog.overruled
        for arrival in arrivals if len(self._parts[0]) and len(overruled["id"]) else ():
            if (file := result.revises.get(arrival.owner)) is None:
                continue
            mine = self._parts[arrival.owner]
            by_hand = self._parts[0][
                np.isin(table["bag"][self._parts[0]], table["bag"][mine[result.stays[mine]]])
            ]
            for part, bag in zip(by_hand.tolist(), self._ids(by_hand), strict=True):
                origins = set(overruled["origin"][overruled["id"] == bag].tolist())
                if file.number not in origins or not result.stays[part]:
                    continue
                if origins == {file.number} or arrival.accepted:
                    self._displace(result, part, arrival.owner)
                else:
                    result.held[arrival.owner] = (
                        f"It has other rows for bag {bag!r}, which spanned several files and was "
                        "replaced by hand. Run `distreg accept` to take this file's rows in place "
                        f"of those given by hand. {_REJECT}"
                    )

    def _find_conflicts(self, result: Resolution, arrivals: dict[int, Arrival]) -> None:
        """Hold each file that shares only some of a part's rows, unless it was accepted."""
        for (first, second), rows in self._overlap.certain.items():
            if result.stays[first] and result.stays[second]:
                arrival, other = arrivals[self._owner[second]], self._owner[first]
                if arrival.accepted:
                    self._displace(result, first, arrival.owner)
                elif arrival.owner not in result.held and not self._was_beside(arrival, first):
                    result.held[arrival.owner] = (
                        f"It repeats {counted(rows, 'row')} of bag {self._ids([second])[0]!r} from "
                        f"{self._names[other]}, but each has rows there that the other lacks. If "
                        "it corrects those rows, run `distreg accept`, and it takes their place. "
                        "If the two overlap, deliver it again without the repeated rows."
                    )

    def _ambiguity(
        self, result: Resolution, arrival: Arrival, departed: dict[int, TrackedFile]
    ) -> str:
        """Say why an arrival could as well replace a departed file as add to it, if it could."""
        file = arrival.rewrites
        if file is not None and file.number in departed:
            before, after = self._in_common(file.number, arrival.owner)
            # It also had the bags that a person has since removed or replaced.
            mine, overruled = self._parts[arrival.owner], self._pool.catalog.overruled
            had = (
                positions(self._ids(mine), overruled["id"][overruled["origin"] == file.number]) >= 0
            )
            both = np.union1d(after[result.stays[before]], mine[had])
            if len(both := both[result.stays[both]]):
                return (
                    f"It has other rows than before for {counted(len(both), 'bag')}, such as "
                    f"{self._ids(both[:1])[0]!r}. To add them to the earlier rows, give the file a "
                    "new name, or run `distreg accept --append`. To take them in place of those, "
                    "run `distreg accept` or, if the file is always a snapshot of all its data, "
                    'set data.sync = "mirror".'
                )
        return ""

    def _settle_lookalikes(
        self, result: Resolution, arrivals: dict[int, Arrival], departed: dict[int, TrackedFile]
    ) -> None:
        """Hold each file that may repeat another, unless a person has decided on it."""
        overlap, stays = self._overlap, result.stays
        # Files that were read again go first, since what was decided on them settles the rest.
        for other, new in sorted(overlap.contained | overlap.lookalikes):
            if new in arrivals and (file := arrivals[new].predecessor) and file.shares:
                before, after = self._in_common(other, new)
                after = after[stays[before] & ~self._were_stored(arrivals[new], after)]
                if arrivals[new].unchanged and len(after):
                    stays[after] = False
                    result.sharing.add(new)

        just_left = {number for number, file in departed.items() if file.state == "present"}
        compacted = {pair for pair in self._possibly_compacted if pair[0] in just_left}
        for other, new in sorted(overlap.lookalikes | compacted):
            # Of two files that were both read, one that has not changed is not to blame.
            if new in arrivals and arrivals[new].unchanged:
                other, new = new, other
            if new not in arrivals or arrivals[new].unchanged:
                continue
            before, after = self._in_common(other, new)
            is_open = [sum(self._neighbours.get(p, {}).values()) < self._size[p] for p in after]
            before = before[stays[before] & stays[after] & np.array(is_open, bool)]
            if arrivals[new].accepted:
                for part in before.tolist():
                    self._displace(result, part, new)
                    result.sharing.add(other)
            elif len(before) and self._holds_lookalikes and other not in result.held:
                result.held.setdefault(
                    new,
                    f"It seems to repeat rows of {self._names[other]}, as in bag "
                    f"{self._ids(before[:1])[0]!r}, but they are common values and could be equal "
                    "by chance. If it takes the place of those rows, run `distreg accept`. If the "
                    "two overlap, deliver it again without the repeated rows. If its rows are new, "
                    "run `distreg accept --append` or, if files never repeat one another, set "
                    f'data.lookalikes = "add". {_REJECT}',
                )

    def _keep_unnamed_bags_apart(self, result: Resolution, arrivals: list[Arrival]) -> None:
        """Hold each file whose bags have no ids, if their rows would join those of other bags."""
        table, stays = self._pool.table, result.stays
        for arrival in (a for a in arrivals if a.has_generated_ids and not a.unchanged):
            mine = self._parts[arrival.owner]
            others = stays & (table["owner"] != arrival.owner)
            others = np.flatnonzero(others & np.isin(table["bag"], table["bag"][mine[stays[mine]]]))
            if arrival.accepted:
                for part in others.tolist():
                    self._displace(result, part, arrival.owner)
            elif len(others):
                result.held.setdefault(
                    arrival.owner,
                    f"Its bags have no ids, so they would be taken for those of "
                    f"{self._names[self._owner[others[0]]]}, such as {self._ids(others[:1])[0]!r}. "
                    "Give them ids. If they are the same bags, run `distreg accept` to replace "
                    "their rows, or `distreg accept --append` to add to them.",
                )

    def _were_stored(self, arrival: Arrival, parts: Array | list[int]) -> Array:
        """Return the mask of some parts in whose bags the arrival's predecessor has rows."""
        bags, file = self._pool.table["bag"], arrival.predecessor
        return np.isin(bags[parts], bags[self._parts[file.number]] if file else [])

    def _was_beside(self, arrival: Arrival, part: int) -> bool:
        """Return whether a file that has not changed is already stored beside another's part."""
        return (
            arrival.unchanged and self._owner[part] >= 0 and self._were_stored(arrival, [part])[0]
        )

    @cached_property
    def _possibly_compacted(self) -> set[tuple[int, int]]:
        """The (old, new) owners of which the new one has all rows of the other, if by chance."""
        shared = Counter(self._shared)
        for (first, second), rows in self._overlap.possibly.items():
            if (first, second) not in self._overlap.certain:
                shared[self._owner[first], self._owner[second]] += rows
        return {pair for pair, rows in shared.items() if rows >= self._file_sizes[pair[0]]}

    def _columns_agree(self, old: int, new: int) -> bool:
        if (old, new) not in self._agreement:
            before, after = self._in_common(old, new)
            agree = len(before) > 0 and edits.columns_agree(self._pool, before, after)
            self._agreement[old, new] = agree
        return self._agreement[old, new]

    def _in_common(self, old: int, new: int) -> tuple[Array, Array]:
        """Return the parts of two owners, side by side, for the bags that both have."""
        bags, before, after = self._pool.table["bag"], self._parts[old], self._parts[new]
        found = positions(bags[before], bags[after])
        return before[found >= 0], after[found[found >= 0]]

    def _with_common_bags(self, old: list[int], new: list[int]) -> set[tuple[int, int]]:
        """Pair each of the `old` owners with the `new` ones that have the first of its bags."""
        table, pairs = self._pool.table, set()
        is_wanted = np.isin(table["owner"], new)
        for owner in (owner for owner in old if len(self._parts[owner])):
            others = table["owner"][
                is_wanted & (table["bag"] == table["bag"][self._parts[owner][0]])
            ]
            pairs |= {(owner, other) for other in others.tolist()}
        return pairs

    def _ids(self, parts: Array | list[int]) -> Array:
        ids: Array = self._pool.ids[self._pool.table["bag"][parts]]
        return ids

    @staticmethod
    def _displace(result: Resolution, part: int, by: int) -> None:
        result.stays[part], result.displaced_by[part] = False, by
