"""A plan for the files of points, and the reasons for which a person must see it first."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import grouped, positions
from distreg_dask.errors import counted
from distreg_dask.pipeline.ingest import known_files
from distreg_dask.pipeline.ingest.change_plan import Change
from distreg_dask.readers import Source
from distreg_dask.readers.schema.paths import namesake_fault
from distreg_dask.refresh.deliveries.identification import Arrival
from distreg_dask.refresh.deliveries.pool import PartPool
from distreg_dask.refresh.deliveries.resolution import Resolution, Resolver
from distreg_dask.refresh.deliveries.tracking import DELETION, FileTracker, TrackedFile


@dataclass(frozen=True, eq=False)
class PointsPlan:
    """What the files that can be taken in do to the bags.

    Attributes
    ----------
    missing, deleted : the files that have gone, and those of them whose rows go too
    causes : for each row of ``catalog.parts`` that leaves, the arrival's owner, or the number of
        the deleted file, that it leaves for; and 0 for one that stays
    """

    arrivals: list[Arrival]
    missing: list[TrackedFile]
    deleted: list[TrackedFile]
    resolution: Resolution
    change: Change
    causes: Array


def returning_rows(catalog: Catalog, plan: PointsPlan, leaving: Collection[int]) -> dict[int, str]:
    """Return the arrivals that would bring back rows which a person removed, with the reason.

    That happens when their file is compacted with one that has given the bag other rows since.
    """
    overruled, old, new = catalog.overruled, plan.change.old, plan.change.new
    bags = positions(overruled["id"], plan.change.ids)
    gone = (bags >= 0) & np.isin(overruled["origin"], list(leaving))
    removed, others = np.zeros((2, len(plan.change.ids)), np.uint64)
    np.add.at(removed, bags[gone], overruled["digest"][gone, 0])
    np.add.at(others, old["bag"][~old["kept"]], old["digest"][~old["kept"], 0])
    returning = new.take(new["digest"][:, 0] == (removed + others)[new["bag"]])
    returning = returning.take(removed[returning["bag"]] != 0)
    decided = {arrival.owner for arrival in plan.arrivals if arrival.accepted or arrival.appended}
    return {
        owner: f"It has rows of bag {bag!r} that were removed or replaced by hand, among that "
        "bag's other rows. Deliver it again without them, or run `distreg accept` to have "
        "them back."
        for owner, bag in zip((-1 - returning["file"]).tolist(), returning["id"], strict=True)
        if owner not in decided
    }


def excess_removals(
    catalog: Catalog, plan: PointsPlan, limit: float, mirror: bool
) -> dict[int, str]:
    """Return the causes of a removal that is beyond the limit, each with the reason."""
    change = plan.change
    accepted = [a.owner for a in plan.arrivals if a.accepted]
    accepted += [file.number for file in plan.deleted if file.decided("accepted", DELETION)]
    causes = plan.causes[change.old["part"]]
    unaccepted = (causes != 0) & ~np.isin(causes, accepted)
    bags = np.unique(change.old["bag"][unaccepted])
    after = change.total("size")[bags]
    losses = np.maximum(catalog.bags["size"][change.catalog_rows[bags]] - after, 0)
    n_bags, n_points = int((after == 0).sum()), int(losses.sum())
    share = max(n_bags / max(1, len(catalog)), n_points / max(1, catalog.bags["size"].sum()))
    if share <= limit:
        return {}
    snapshot = (
        "raise checks.max_removed"
        if mirror
        else 'set data.sync = "mirror" and raise checks.max_removed'
    )
    reason = (
        f"This run would remove {counted(n_bags, 'bag')} and {counted(n_points, 'point')}, "
        f"which is {share:.0%} of the study, and checks.max_removed is {limit:g}. If that is a "
        "mistake, put the whole file back, or run `distreg reject` to keep the rows. If it is "
        f"meant, run `distreg accept`. For a rolling snapshot, {snapshot}."
    )
    culprits = causes[unaccepted & np.isin(change.old["bag"], bags[losses > 0])]
    return dict.fromkeys(culprits.tolist(), reason)


def find_namesakes(
    plan: PointsPlan,
    pool: PartPool,
    tracker: FileTracker,
    resolver: Resolver,
    bag_from: str | None,
) -> tuple[dict[str, str], list[str]]:
    """Find the files that are a bag each, and whose rows would join those of another file.

    Returns why each is to be skipped, by its name, and a warning for each that joins a bag which is
    made of several files already. A file that has moved, or corrects another, joins nothing: the
    plan keeps only one of the two. Rows that were added by hand count as those of a file.
    """
    named = {arrival.owner: arrival for arrival in plan.arrivals if arrival.is_named_bag}
    table, stays, skipped, warnings = pool.table, plan.resolution.stays, dict[str, str](), []
    names_by_content = cache(partial(_names_by_content, pool.catalog))
    for bag, parts in grouped(table["bag"]) if named else ():
        staying = table["owner"][parts[stays[parts]]].tolist()
        if len(staying) < 2:
            continue
        stored = [tracker[owner] for owner in table["owner"][parts].tolist() if owner > 0]
        holders = [Source(file.name, "").display_name for file in stored if file.number in staying]
        by_hand = parts[(table["owner"][parts] == 0) & stays[parts]]
        contents = set(pool.catalog.parts["content"][table["part"][by_hand]].tolist())
        unfollowed = {names_by_content().get(content, "") for content in contents}
        holders += [_added_by_hand(name) for name in sorted(unfollowed)]
        n_files = len({file.path for file in stored}) + len(unfollowed - {f.name for f in stored})
        is_merged, later = n_files > 1, []
        for arrival in (named[owner] for owner in staying if owner in named):
            source = arrival.source
            is_successor = any(f is arrival.predecessor or f.name == source.name for f in stored)
            if is_successor or arrival.appended or arrival.owner in plan.resolution.held:
                holders.append(source.display_name)
            else:
                later.append((not resolver.repeats_stored_rows(arrival.owner), source))
        # A file that repeats the bag's earlier rows has the first claim to it.
        for _, source in sorted(later, key=lambda pair: pair[0]):
            if holders:
                names = holders[0], source.display_name
                if is_merged:
                    warnings.append(
                        f"{names[1]} joins {names[0]} in bag {pool.ids[bag]!r}, which is made of "
                        "several files already. If they are different samples, start a new study "
                        "with --bag-from path."
                    )
                else:
                    skipped[source.name] = namesake_fault(*names, pool.ids[bag], bag_from)
            holders.append(source.display_name)
    return skipped, warnings


def _names_by_content(catalog: Catalog) -> dict[int, str]:
    files = known_files.taken_in(catalog)
    return dict(zip(files["content"].tolist(), files["name"], strict=True))


def _added_by_hand(name: str) -> str:
    """Return what messages call a file that no run follows. A frame has no name."""
    if not name:
        return "the rows that were added by hand"
    return f"{Source(name, '').display_name} (added by hand)"
