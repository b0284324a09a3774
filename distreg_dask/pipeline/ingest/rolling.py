"""What the passing of time does to a study's bags: windows close, and old bags are removed."""

from dataclasses import replace
from datetime import timedelta

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import Table, is_among
from distreg_dask.pipeline.ingest import corrections, displaced, fields
from distreg_dask.pipeline.ingest.statements import hash_values
from distreg_dask.readers.events.ids import window_starts
from distreg_dask.readers.events.windows import Window
from distreg_storage import Store

_MOST_PUSHED_OUT = 4  # The old bags that one step in time may remove, for each bag from then on.


def close_windows(head: Catalog, catalog: Catalog) -> Catalog:
    """Judge anew which windows are open, in the `catalog` that is to follow `head`.

    A window that has just closed counts as delivered now, so that it is checked before any fit.
    """
    if catalog.roles.window is None:
        return catalog
    now = replace(catalog, open_from=catalog.roles.first_open_window())
    closing = catalog.is_open & ~now.is_open & (catalog.ordinals < head.next_ordinal)
    if not closing.any():
        return now

    def as_of_now(table: Table, about: Array) -> Table:
        is_delivered = about & (table["origin"] > 0)
        return Table(table, since=np.where(is_delivered, head.version + 1, table["since"]))

    parts, said = catalog.parts, catalog.statements
    parts = as_of_now(parts, is_among(parts["ordinal"], catalog.ordinals[closing]))
    said = as_of_now(said, np.isin(said["bag"], hash_values(catalog.ids[closing])))
    return fields.renumbered(replace(now, parts=parts, statements=said), closing)


def start_of_kept(catalog: Catalog, keep: timedelta) -> float:
    """Return the time that lies `keep` before the end of the newest bag in use.

    Bags that lie far ahead of the rest may be misdated, and do not count while they are few.
    """
    roles, times = catalog.roles, catalog.times
    roles.require_time("data.keep")
    past = np.sort(times[~catalog.waiting & (times <= roles.clock.now())])
    if not len(past):
        return -np.inf
    distinct, first = np.unique(past, return_index=True)
    ends = Window.parse(roles.window).end(distinct) if roles.window else distinct
    starts = ends - keep.total_seconds()
    pushed_out, n_from = np.diff(np.searchsorted(past, starts)), len(past) - first[1:]
    return float(starts[np.argmax(np.append(pushed_out > _MOST_PUSHED_OUT * n_from, True))])


def remove_before(store: Store, catalog: Catalog, moment: float) -> Catalog:
    """Remove the bags that were over by some `moment`, and keep scheduled runs from restoring them.

    Windows leave no record behind but that moment, so a rolling study does not grow.
    """
    catalog.roles.require_time("--before")
    window = catalog.roles.window
    if window is not None and np.isfinite(moment):
        moment = float(Window.parse(window).start(moment))
    if not (old := catalog.times < moment).any():
        return catalog
    if window is None:
        leaving = is_among(catalog.parts["ordinal"], catalog.ordinals[old])
        rest, ids = catalog.subset(~old), catalog.ids[old].astype(object)
        return corrections.overrule_points(store, catalog, rest, leaving, ids)
    # What is remembered must not shut out windows that are yet to come.
    end = min(moment, float(Window.parse(window).end(np.max(catalog.times))))
    end = end if catalog.removed_before is None else max(end, catalog.removed_before)
    return _forget(store, replace(catalog, removed_before=end), old)


def without_expired(store: Store, head: Catalog, catalog: Catalog) -> Catalog:
    """Leave out the windows that are new since `head`, but whose time has been removed."""
    if catalog.removed_before is None:
        return catalog
    expired = catalog.times < catalog.removed_before
    expired[expired] = head.rows_of(catalog.ids[expired]) < 0
    return _forget(store, catalog, expired) if expired.any() else catalog


def are_expired(catalog: Catalog, ids: Array) -> Array:
    """Return the mask of some ids that are those of windows whose time has been removed."""
    if catalog.removed_before is None or not len(ids):
        return np.zeros(len(ids), bool)
    return window_starts(ids) < catalog.removed_before


def _forget(store: Store, catalog: Catalog, old: Array) -> Catalog:
    """Remove some windows, and every record of them and of the files that held only them."""
    ids, rest = catalog.ids[old].astype(object), catalog.subset(~old)
    said, sources, overruled = catalog.statements, catalog.sources, catalog.overruled
    overruled = overruled.take(~are_expired(catalog, overruled["id"]))
    contents = np.concatenate([rest.parts["content"], overruled["content"]])
    rest = replace(
        rest,
        statements=said.take(~np.isin(said["bag"], hash_values(ids))),
        sources=sources.take(np.isin(sources["content"], contents)),
        overruled=overruled,
    )
    return displaced.erase(store, rest, ids)
