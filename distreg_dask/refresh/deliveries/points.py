"""Applying the files of points that a run has read to the catalog."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.artifacts import links
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.config import DataSettings
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import Table, grouped, positions
from distreg_dask.pipeline.ingest import displaced, fields, known_files, shard_writer
from distreg_dask.pipeline.ingest.change_plan import Change, FileRefused, new_parts, part_keys
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import Intake, Source
from distreg_dask.readers.filesystems import filesystem_of
from distreg_dask.refresh.deliveries.identification import Arrival, identify
from distreg_dask.refresh.deliveries.overlap import find_overlap
from distreg_dask.refresh.deliveries.plans import (
    PointsPlan,
    excess_removals,
    find_namesakes,
    returning_rows,
)
from distreg_dask.refresh.deliveries.pool import PartPool
from distreg_dask.refresh.deliveries.resolution import Resolution, Resolver
from distreg_dask.refresh.deliveries.tracking import (
    DELETION,
    Differences,
    FileDecision,
    FileTracker,
    TrackedFile,
)


@dataclass(frozen=True, eq=False)
class PointsUpdate:
    """A catalog with the new points, and what the update of its fields needs to know.

    Attributes
    ----------
    repaired : how many bags had damaged points, which were written again
    origins : for each part that was read, the number of its file, or 0 if that was not taken in
    taken : the numbers of those files
    related : the files whose rows they repeat, and whose statements are therefore no news
    removed_by : by id, the number of the file that removed a bag
    """

    catalog: Catalog
    change: Change
    repaired: int
    origins: Array
    taken: set[int]
    related: set[int]
    removed_by: dict[str, int]


class PointsPlanner:
    """Decides on the files of one `Intake`, and records the decisions in a `FileTracker`.

    Attributes
    ----------
    skipped : by name, why a file is left for the next run to try again
    """

    def __init__(
        self,
        run: Run,
        catalog: Catalog,
        intake: Intake,
        tracker: FileTracker,
        differences: Differences,
        data: DataSettings,
    ) -> None:
        self._run, self._catalog, self._intake = run, catalog, intake
        self._tracker, self._differences, self._mirror = tracker, differences, data.sync == "mirror"
        self.skipped: dict[str, str] = {}
        self._contradicted: dict[TrackedFile, int] = {}  # By refused file, the other's owner.
        self._files, self._is_linking = known_files.describe(intake), data.link
        self._arrivals = identify(catalog, intake, self._files["content"], differences)
        self._new = new_parts(catalog, intake.parts, self._files)
        rewritten = {arrival.rewrites for arrival in self._arrivals}
        self._missing = [file for file in differences.missing if file not in rewritten]
        self._overwritten = _overwritten_parts(catalog, rewritten, self._missing)
        self._pool = PartPool.of(run.store, catalog, self._new, intake.take, self._overwritten)
        snapshots = set(np.unique(catalog.parts["origin"][self._overwritten]).tolist())
        self._leaving = leaving = {
            f.number for f in (*differences.just_left, *rewritten) if f is not None
        }
        names = {0: "the rows that were added by hand", **{f.number: f.name for f in tracker}}
        names |= {-1 - index: name for index, name in enumerate(self._files["name"])}
        self._overruled = _match_overruled(catalog.overruled, self._new, leaving)
        overruled = np.zeros(len(self._pool.is_new), bool)
        overruled[self._pool.is_new] = self._overruled
        self._overlap = find_overlap(self._pool, leaving, names, overruled)
        self._resolver = Resolver(
            self._pool, self._overlap, overruled, names, data.lookalikes == "hold", snapshots
        )

    def plan(self, max_removed: float, bag_from: str | None) -> PointsPlan:
        """Plan for all the files, leaving out one after another those that cannot be taken in."""
        rejected = {file.subject for file in self._tracker if file.decision == "rejected"}
        for arrival in (arrival for arrival in self._arrivals if arrival.digest in rejected):
            self._ignore(arrival, "rejected", "")
        arrivals = [arrival for arrival in self._arrivals if arrival.digest not in rejected]
        missing, held = list(self._missing), set[int]()
        listed = {source.name for source, _ in self._differences.listed}
        while True:
            # What has gone may live on in a file that is held, so it waits for the decision too.
            waiting = self._resolver.neighbouring_files(held)
            plan = self._plan(arrivals, [file for file in missing if file.number not in waiting])
            skipped, merged = find_namesakes(
                plan, self._pool, self._tracker, self._resolver, bag_from
            )
            if skipped:
                self.skipped |= skipped
                arrivals = [arrival for arrival in arrivals if arrival.source.name not in skipped]
                continue
            reasons = (
                plan.resolution.held
                or returning_rows(self._catalog, plan, self._leaving)
                or excess_removals(self._catalog, plan, max_removed, self._mirror)
            )
            for arrival in (arrival for arrival in arrivals if arrival.owner in reasons):
                reason = f"{arrival.source.name} is held. {reasons[arrival.owner]}"
                self._row_for(arrival).hold(arrival.digest, reason)
                held.add(arrival.owner)
            for file in (file for file in plan.deleted if file.number in reasons):
                which = "An earlier file called " if file.name in listed else ""
                reason = f"{which}{file.name} is gone, but its rows stay. {reasons[file.number]}"
                file.hold(DELETION, reason)
                missing.remove(file)
            if not reasons:
                try:
                    self._check(plan)
                    for warning in merged:
                        self._run.warn(warning)
                    return plan
                except FileRefused as error:
                    if error.file < 0:
                        raise
                    file = self._ignore(
                        arrival := self._arrivals[error.file], "refused", str(error)
                    )
                    self._contradicted[file] = -1 - error.other
                    held.add(arrival.owner)
            arrivals = [arrival for arrival in arrivals if arrival.owner not in held]

    def apply(self, plan: PointsPlan) -> PointsUpdate:
        """Write the shards of a plan, keeping what it displaces."""
        head, resolution = self._catalog, plan.resolution
        numbers = self._track(plan)
        origins = np.array(
            [numbers.get(-1 - i, 0) for i in range(len(self._files["name"]))], np.int64
        )
        origins = origins[self._new["file"]]
        change, identical = _with_provenance(plan.change, origins)

        leaving = change.old.take(~change.old["kept"] & ~identical)
        by = np.array([numbers.get(c, c) for c in plan.causes[leaving["part"]].tolist()], np.int64)
        lost = self._surviving_rows(resolution)[leaving["part"]] < leaving["size"]
        can_keep = ~self._overwritten[leaving["part"]]
        kept = displaced.keep_parts(
            self._run.store, head, leaving["part"][can_keep], by[can_keep], lost[can_keep]
        )
        for number in np.unique(by[~can_keep]).tolist():
            self._tracker[number].undo_from = head.version + 2
        repaired = shard_writer.repairable(self._run, head, change)
        catalog = shard_writer.apply(self._run, head, change, self._intake.take, repaired)

        taken = self._files.take(np.array([-1 - a.owner for a in plan.arrivals], np.int64))
        unused = np.setdiff1d(
            head.sources["content"], [*catalog.parts["content"], *catalog.overruled["content"]]
        )
        catalog = replace(
            catalog,
            sources=known_files.updated(head, taken, unused),
            overruled=self._updated_overruled(change, origins),
            displaced_parts=Table.stack([head.displaced_parts, kept]),
        )
        removed = change.total("size")[leaving["bag"]] == 0
        return PointsUpdate(
            catalog,
            change,
            int(repaired.sum()),
            origins,
            set(numbers.values()),
            self._resolver.linked_files(numbers.keys()),
            dict(zip(change.ids[leaving["bag"][removed]], by[removed].tolist(), strict=True)),
        )

    def _plan(self, arrivals: list[Arrival], missing: list[TrackedFile]) -> PointsPlan:
        deleted = [file for file in missing if self._mirror and file.state != "kept"]
        resolution = self._resolver.resolve(arrivals, missing, deleted, self._mirror)
        cause_of = {file.number: file.number for file in deleted}
        cause_of |= {file.number: owner for owner, file in resolution.revises.items()}
        causes, table = np.zeros(len(self._catalog.parts["size"]), np.int64), self._pool.table
        for origin, rows in grouped(self._catalog.parts["origin"]) if cause_of else ():
            causes[rows] = cause_of.get(origin, 0)
        for part, owner in resolution.displaced_by.items():
            if table["owner"][part] >= 0:
                causes[table["part"][part]] = owner
        new = self._new.take(resolution.stays[self._pool.is_new])
        # The bags of a linked store that has gone pass to any file that brings them again.
        gone = np.isin(self._catalog.parts["origin"], [file.number for file in missing])
        if len(orphans := np.flatnonzero(self._overwritten & gone)):
            heirs = positions(self._catalog.part_ids[orphans], new["id"])
            causes[orphans[heirs >= 0]] = -1 - new["file"][heirs[heirs >= 0]]
        change = Change.of(self._catalog, new, causes != 0)
        return PointsPlan(list(arrivals), missing, deleted, resolution, change, causes)

    def _check(self, plan: PointsPlan) -> None:
        """Raise `FileRefused` for a file that leaves a bag with no weight, or with two labels."""
        change, names, new = plan.change, self._files["name"], plan.change.new
        change.require_weight(names)
        if self._is_linking:
            change.require_one_store(names)
        parts, roles = self._intake.parts, self._catalog.roles
        fields.by_bag(parts, new["part"], new["bag"], len(change.ids), roles, names)

    def _ignore(self, arrival: Arrival, decision: FileDecision, reason: str) -> TrackedFile:
        """Leave a file unread until it changes."""
        file = self._row_for(arrival)
        file.decision, file.subject, file.reason = decision, arrival.digest, reason
        file.stamp, file.state = arrival.source.stamp, "present"
        return file

    def _row_for(self, arrival: Arrival) -> TrackedFile:
        """Return the tracked file that stands for an arrival which is not taken in."""
        return arrival.rewrites or self._start_tracking(arrival.source)

    def _start_tracking(self, source: Source) -> TrackedFile:
        return self._tracker.new("points", source.name, self._differences.path_of(source))

    def _track(self, plan: PointsPlan) -> dict[int, int]:
        """Record what is taken in and what has gone. Returns each arrival's number, by owner."""
        for file in plan.missing:
            file.state, file.shares = "kept" if file.state == "kept" else "gone", False
            if file.decision != "rejected":
                file.clear_decision()
        numbers = {}
        for arrival in plan.arrivals:
            source, earlier = arrival.source, arrival.rewrites
            if arrival.owner in plan.resolution.revises:
                file = plan.resolution.revises[arrival.owner]
            else:
                file = self._start_tracking(source)
                if earlier is not None:
                    earlier.state = "gone"
                    earlier.clear_decision()
                    self._run.note(
                        f"{source.name} is a new file under an old name: the earlier rows stay."
                    )
            file.stamp, file.digest, file.state = source.stamp, arrival.digest, "present"
            file.shares = arrival.owner in plan.resolution.sharing
            file.clear_decision()
            numbers[arrival.owner] = file.number
        for owner in plan.resolution.sharing:
            if owner > 0 and self._tracker[owner].state == "present":
                self._tracker[owner].shares = True
        for file, other in self._contradicted.items():
            file.contradicts = numbers.get(other, 0)
        return numbers

    def _surviving_rows(self, resolution: Resolution) -> Array:
        """Count, for each row of ``catalog.parts``, its rows that are in new parts that stay."""
        counts, table = np.zeros(len(self._catalog.parts["size"]), np.int64), self._pool.table
        for (first, second), rows in (self._overlap.possibly | self._overlap.certain).items():
            if table["owner"][first] >= 0 and resolution.stays[second]:
                counts[table["part"][first]] += rows
        return counts

    def _updated_overruled(self, change: Change, origins: Array) -> Table:
        """Forget the overruled parts that a file has since changed, and add their new forms."""
        old, new = self._catalog.overruled, Table(self._new, origin=origins)
        changed = (
            set(zip(change.new["id"], change.new["origin"].tolist(), strict=True))
            if len(old["id"])
            else set()
        )
        stale = [pair in changed for pair in zip(old["id"], old["origin"].tolist(), strict=True)]
        again = new.take(self._overruled & (origins > 0))
        both = Table.stack(
            [Table({name: again[name] for name in old}), old.take(~np.array(stale, bool))]
        )
        keys = part_keys(Table(both, bag=positions(both["id"], both["id"])))
        return both.take(np.sort(np.unique(keys, return_index=True)[1]))


def _overwritten_parts(
    catalog: Catalog, rewritten: Iterable[TrackedFile | None], missing: Iterable[TrackedFile]
) -> Array:
    """Return the mask of the linked parts whose stores have changed or gone.

    Their rows can be neither compared nor kept, so a changed store is always a revision.
    """
    linked, origins = links.linked_parts(catalog), catalog.parts["origin"]
    stores = set(np.unique(origins[linked]).tolist())
    numbers = [file.number for file in rewritten if file is not None]
    for file in (file for file in missing if file.number in stores):
        filesystem, path = filesystem_of(file.name)
        numbers += [] if filesystem.exists(path) else [file.number]
    mask: Array = linked & np.isin(origins, numbers)
    return mask


def _match_overruled(overruled: Table, new: Table, leaving: Collection[int]) -> Array:
    """Return the mask of new parts that a person has removed or replaced, in any form."""
    matched = np.zeros(len(new["id"]), bool)
    bags = positions(new["id"], overruled["id"])
    known = dict(grouped(positions(overruled["id"], overruled["id"])))
    for bag, parts in grouped(bags):
        if bag >= 0:
            digests = overruled["digest"][known[bag], 0]
            compacted = digests[np.isin(overruled["origin"][known[bag]], list(leaving))]
            forms = np.array([*digests, digests.sum(), compacted.sum()], np.uint64)
            mine = new["digest"][parts, 0]
            matched[parts] = np.isin(mine, forms) | (mine.sum() in forms)
    return matched


def _with_provenance(change: Change, origins: Array) -> tuple[Change, Array]:
    """Give new parts their origin. Those that only restate stored rows keep the version of those.

    Also returns the mask of the old parts that a new one repeats exactly.
    """
    old, new, twins = change.old, Table(change.new), change.twins()
    identical = ~old["kept"] & (twins >= 0)
    for name in (name for name in new if name.startswith("mean:") and name in old):
        identical[identical] = ~fields.cells_differ(
            old[name][identical], new[name][twins[identical]]
        )
    relabelled = np.isin(
        np.arange(len(change.ids)), old["bag"][~old["kept"] & (twins >= 0) & ~identical]
    )
    earlier = np.zeros(len(change.ids), np.int64)
    np.maximum.at(earlier, old["bag"][~old["kept"]], old["since"][~old["kept"]])
    since = np.where((change.same & ~relabelled)[new["bag"]], earlier[new["bag"]], new["since"])
    since[twins[identical]] = old["since"][identical]
    return replace(change, new=Table(new, origin=origins[new["part"]], since=since)), identical
