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
from distreg_dask.core.table import Table, grouped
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
    divided = np.isin(np.arange(len(change.ids)), old["bag"][~old["kept"] & (twins < 0)])
    moved = ~change.same | repaired | divided
    sizes = change.total("size")
    written = np.flatnonzero(moved & (sizes > 0))
    exists = change.catalog_rows[written] >= 0
    # Bags that keep some points go first, in their old order, so that each old shard is read about
    # once. Their order must not depend on the shards, which depend on the number of workers.
    keeps = np.isin(written, old["bag"][old["kept"]])
    order = np.argsort(
        np.where(keeps, change.catalog_rows[written], len(catalog) + ~exists), kind="stable"
    )
    written, exists = written[order], exists[order]

    keys, placed = store_bags(run, catalog, replace(change, old=old, new=new), take, written)
    fresh = ~change.same[written]
    ordinals = np.full(len(change.ids), -1)
    ordinals[change.same] = catalog.ordinals[change.catalog_rows[change.same]]
    ordinals[written[fresh]] = catalog.next_ordinal + np.arange(fresh.sum())
    rows = Table(
        placed,
        id=change.ids[written],
        ordinal=ordinals[written],
        size=sizes[written],
        digest=change.digests[written],
    )
    stays = np.setdiff1d(np.arange(len(catalog)), change.catalog_rows[moved])
    bags = Table.stack([catalog.bags.take(stays), rows])
    for name in (name for name in bags if name.startswith("field:")):
        bags[name][len(stays) :][exists] = catalog.bags[name][change.catalog_rows[written[exists]]]

    # A part whose rows were read again takes on the newer file and its labels. Reading it by hand
    # does not take it away from a file that scheduled runs follow.
    by_hand = np.flatnonzero((twins >= 0) & (np.append(new["origin"], 0)[twins] == 0))
    for name in ("origin", "since"):
        new[name] = new[name].copy()
        new[name][twins[by_hand]] = old[name][by_hand]
    both = Table.stack([_stored_columns(old), _stored_columns(new)])
    reread = (twins >= 0) & ~(old["kept"] & np.append(new["used"], False)[twins])
    newest = np.where(reread, len(twins) + twins, np.arange(len(twins)))
    surviving = newest[old["kept"] | ~moved[old["bag"]]]
    joining = len(twins) + np.flatnonzero(new["used"] & moved[new["bag"]])
    parts = both.take(np.concatenate([surviving, joining]))
    parts["ordinal"] = ordinals[parts.pop("bag")]
    untouched = ~np.isin(catalog.parts["ordinal"], change.old["ordinal"])
    return replace(
        catalog,
        bags=bags.take(np.argsort(bags["ordinal"])),
        parts=Table.stack([catalog.parts.take(untouched), parts]),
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
