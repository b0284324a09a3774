"""Keeping apart the files whose names would give them the same bag."""

from __future__ import annotations

from distreg_dask.core.table import grouped
from distreg_dask.readers import Source
from distreg_dask.readers.schema.paths import namesake_fault
from distreg_dask.refresh.deliveries.plans import PointsPlan
from distreg_dask.refresh.deliveries.pool import PartPool
from distreg_dask.refresh.deliveries.resolution import Resolver
from distreg_dask.refresh.deliveries.tracking import FileTracker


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
    plan keeps only one of the two.
    """
    named = {arrival.owner: arrival for arrival in plan.arrivals if arrival.is_named_bag}
    table, stays, skipped, warnings = pool.table, plan.resolution.stays, dict[str, str](), []
    for bag, parts in grouped(table["bag"]) if named else ():
        staying = table["owner"][parts[stays[parts]]].tolist()
        if len(staying) < 2:
            continue
        stored = [tracker[owner] for owner in table["owner"][parts].tolist() if owner > 0]
        holders = [Source(file.name, "") for file in stored if file.number in staying]
        is_merged, later = len({file.path for file in stored}) > 1, []
        for arrival in (named[owner] for owner in staying if owner in named):
            source = arrival.source
            is_successor = any(f is arrival.predecessor or f.name == source.name for f in stored)
            if is_successor or arrival.appended or arrival.owner in plan.resolution.held:
                holders.append(source)
            else:
                later.append((not resolver.linked_files([arrival.owner]), source))
        # A file that repeats the bag's earlier rows has the first claim to it.
        for _, source in sorted(later, key=lambda pair: pair[0]):
            if holders:
                names = holders[0].display_name, source.display_name
                if is_merged:
                    warnings.append(
                        f"{names[1]} joins {names[0]} in bag {pool.ids[bag]!r}, which is made of "
                        "several files already. If they are different samples, start a new study "
                        "with --bag-from path."
                    )
                else:
                    skipped[source.name] = namesake_fault(*names, pool.ids[bag], bag_from)
            holders.append(source)
    return skipped, warnings
