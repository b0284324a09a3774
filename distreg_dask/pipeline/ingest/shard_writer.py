"""Carry out a `Change`: write the shards that it needs, and return the catalog that results."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from distreg_dask.artifacts import shards
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.keys import is_link
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.table import Table, blank, grouped, is_among, is_sorted, pick
from distreg_dask.pipeline.ingest.assembly import store_bags
from distreg_dask.pipeline.ingest.change_plan import Change
from distreg_dask.pipeline.ingest.staging import StagedShard
from distreg_dask.pipeline.run import Run
from distreg_dask.readers.grouping.blocks import StoredParts

# Reads the points of new parts, given their ``part`` numbers, as one bag each.
TakeParts = Callable[[Array], BagArray]


def repairable(run: Run, catalog: Catalog, change: Change) -> Array:
    """Return the mask of unchanged bags that are damaged in the store, and were read whole."""
    whole = _read_again(change)
    damaged = np.zeros(len(change.ids), bool)
    groups = grouped(catalog.bags["shard"][change.catalog_rows[whole]])
    groups = [group for group in groups if not is_link(catalog.shards[group[0]])]
    keys = [catalog.shards[shard] for shard, _ in groups]
    checks = run.map("Checking", partial(shards.is_sound, run.store), keys, [1] * len(keys))
    for (_, members), is_sound in zip(groups, checks, strict=True):
        damaged[whole[members]] = not is_sound
    return damaged


def _read_again(change: Change) -> Array:
    """Return the indices of the unchanged bags all of whose rows were read."""
    if not change.same.any():
        return np.empty(0, np.int64)
    read = np.zeros_like(change.digests)
    np.add.at(read, change.new["bag"], change.new["digest"])
    return np.flatnonzero(change.same & (read == change.digests).all(axis=1))


def _relinked(catalog: Catalog, change: Change, take: StoredParts) -> Array:
    """Return the mask of unchanged bags that move into a link, out of one, or to a newer one."""
    moving = np.zeros(len(change.ids), bool)
    links = [b.key if isinstance(b, StagedShard) and b.is_link else "" for b in take.blocks]
    were_linked = np.array([is_link(key) for key in catalog.shards], bool)
    if not (any(links) or were_linked.any()) or not len(whole := _read_again(change)):
        return moving
    parts = np.zeros(len(change.ids), np.int64)
    parts[change.new["bag"]] = change.new["part"]
    blocks = take.locate(parts[whole])[0]
    homes = catalog.bags["shard"][change.catalog_rows[whole]]
    numbers = {key: number for number, key in enumerate(catalog.shards)}
    are_linked = np.array([*map(bool, links), False])[blocks]
    stays = np.array([*(numbers.get(key, -1) for key in links), -1])[blocks] == homes
    moving[whole] = (are_linked | were_linked[homes]) & ~stays
    return moving


def apply(
    run: Run, catalog: Catalog, change: Change, take: StoredParts, repaired: Array
) -> Catalog:
    """Write every bag that is new, changed or `repaired`. Only the first two get new ordinals."""
    old, new, twins = Table(change.old), Table(change.new), change.twins()
    repaired = repaired | _relinked(catalog, change, take)
    old["kept"] = old["kept"] & ~repaired[old["bag"]]
    new["used"] = new["used"] | repaired[new["bag"]]
    # The same rows, divided among files in another way, are rewritten to keep track of which.
    moved = ~change.same | repaired
    moved[old["bag"][~old["kept"] & (twins < 0)]] = True
    sizes = change.total("size")
    written = np.flatnonzero(moved & (sizes > 0))
    if (exists := pick(change.catalog_rows, written) >= 0).any():
        # Bags that keep some points go first, in their old order, so that each old shard is read
        # about once. Ordinals must not follow the shards, which depend on the number of workers.
        keeps = is_among(written, old["bag"][old["kept"]])
        places = np.where(keeps, change.catalog_rows[written], len(catalog) + ~exists)
        order = np.argsort(places, kind="stable")
        written, exists = written[order], exists[order]

    keys, placed = store_bags(run, catalog, replace(change, old=old, new=new), take, written)
    fresh = ~change.same[written]
    ordinals = np.full(len(change.ids), -1)
    ordinals[change.same] = catalog.ordinals[change.catalog_rows[change.same]]
    ordinals[pick(written, fresh)] = np.arange(fresh.sum()) + catalog.next_ordinal
    about = Table(id=change.ids, ordinal=ordinals, size=sizes, digest=change.digests)
    earlier = change.catalog_rows[written[exists]]
    for name in (name for name in catalog.bags if name.startswith("field:")):
        placed[name] = blank(catalog.bags[name], len(written))
        placed[name][exists] = catalog.bags[name][earlier]
    stays = np.ones(len(catalog), bool)
    stays[change.catalog_rows[moved & (change.catalog_rows >= 0)]] = False
    bags = Table.stack([catalog.bags.pick(stays), Table(placed | about.pick(written))], copy=False)
    del written

    # A part whose rows were read again takes on the newer file and its labels. Reading it by hand
    # does not take it away from a file that scheduled runs follow.
    has_twin = np.flatnonzero(twins >= 0)
    by_hand = has_twin[new["origin"][twins[has_twin]] == 0]
    for name in ("origin", "since") if len(by_hand) else ():
        new[name] = new[name].copy()
        new[name][twins[by_hand]] = old[name][by_hand]
    reread = has_twin[~(old["kept"][has_twin] & new["used"][twins[has_twin]])]
    newest = np.arange(old.height)
    newest[reread] = old.height + np.arange(len(reread))
    both = Table.stack([_stored_columns(old), _stored_columns(new).take(twins[reread])])
    surviving = both.take(newest[old["kept"] | ~moved[old["bag"]]])
    joining = _stored_columns(new).pick(new["used"] & moved[new["bag"]])
    for parts in (surviving, joining):
        parts["ordinal"] = pick(ordinals, parts.pop("bag"))
    untouched = catalog.parts.pick(~is_among(catalog.parts["ordinal"], change.old["ordinal"]))
    return replace(
        catalog,
        bags=bags if is_sorted(bags["ordinal"]) else bags.take(np.argsort(bags["ordinal"])),
        parts=Table.stack([untouched, surviving, joining], copy=False),
        shards=(*catalog.shards, *keys),
        next_ordinal=catalog.next_ordinal + int(fresh.sum()),
    )


def _stored_columns(parts: Table) -> Table:
    working = ("ordinal", "id", "kept", "used", "part", "file")
    return Table({name: column for name, column in parts.items() if name not in working})


def shard_columns(bags: BagArray, shard: int) -> Table:
    """Return the columns of the catalog that say where the bags of a new shard lie."""
    rows = np.arange(len(bags))
    return Table(shard=np.full_like(rows, shard), row=rows, effective=bags.effective_sizes())
