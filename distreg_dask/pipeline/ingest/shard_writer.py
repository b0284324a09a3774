"""Carry out a `Change`: write the shards that it needs, and return the catalog that results."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from distreg_dask.artifacts import shards
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array, ranges
from distreg_dask.core.bags import BagArray
from distreg_dask.core.table import Table, grouped
from distreg_dask.pipeline.ingest.change_plan import Change
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.budget import require_room
from distreg_dask.runtime.executor import ThreadExecutor

_ROOM_FOR_TWO_WRITERS = 2**30

# Reads the points of new parts, given their ``part`` numbers, as one bag each.
TakeParts = Callable[[Array], BagArray]


def repairable(run: Run, catalog: Catalog, change: Change) -> Array:
    """Return the mask of unchanged bags that are damaged in the store, and were read whole."""
    read = np.zeros_like(change.digests)
    np.add.at(read, change.new["bag"], change.new["digest"])
    whole = np.flatnonzero(change.same & (read == change.digests).all(axis=1))
    damaged = np.zeros(len(change.ids), bool)
    for shard, members in grouped(catalog.bags["shard"][change.catalog_rows[whole]]):
        damaged[whole[members]] = not shards.is_sound(run.store, catalog.shards[shard])
    return damaged


def apply(run: Run, catalog: Catalog, change: Change, take: TakeParts, repaired: Array) -> Catalog:
    """Write every bag that is new, changed or `repaired`. Only the first two get new ordinals."""
    old, new, twins = Table(change.old), Table(change.new), change.twins()
    old["kept"] = old["kept"] & ~repaired[old["bag"]]
    new["used"] = new["used"] | repaired[new["bag"]]
    # The same rows, divided among files in another way, are rewritten to keep track of which.
    divided = np.isin(np.arange(len(change.ids)), old["bag"][~old["kept"] & (twins < 0)])
    moved = ~change.same | repaired | divided
    sizes = change.total("size")
    written = np.flatnonzero(moved & (sizes > 0))
    exists = change.catalog_rows[written] >= 0
    old_shards = np.full(len(written), len(catalog.shards))
    old_shards[exists] = catalog.bags["shard"][change.catalog_rows[written[exists]]]
    order = np.argsort(old_shards, kind="stable")  # So that each old shard is read once.
    written, exists = written[order], exists[order]

    keys, placed = _write(run, catalog, replace(change, old=old, new=new), take, written)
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


def _write(
    run: Run, catalog: Catalog, change: Change, take: TakeParts, written: Array
) -> tuple[list[str], Table]:
    sizes = change.total("size")[written]
    cuts = list(shards.cut(sizes, catalog.roles))

    def write(index: int) -> tuple[str, Table]:
        bags = _assemble(run, catalog, change, take, written[cuts[index]])
        return shards.write(run.store, bags), shard_columns(bags, len(catalog.shards) + index)

    # The rows lie in this process's temporary files, so this process writes them.
    in_process = replace(
        run, executor=ThreadExecutor(slots=_writers(run, catalog, change, written))
    )
    costs = [sizes[cut].sum() for cut in cuts]
    results = list(in_process.map("Writing", write, range(len(cuts)), costs))
    no_rows = Table({name: catalog.bags[name][:0] for name in ("shard", "row", "effective")})
    return [key for key, _ in results], Table.stack([no_rows, *(table for _, table in results)])


def _writers(run: Run, catalog: Catalog, change: Change, written: Array) -> int:
    """Return how many shards to write at once. Refuse a bag that cannot be held whole."""
    sizes, row_bytes = change.total("size")[written], shards.row_bytes(catalog.roles)
    if not len(sizes) or sizes.max() * row_bytes <= shards.SHARD_BYTES:
        return 2 if run.executor.memory >= _ROOM_FOR_TWO_WRITERS else 1
    # A bag that is in the study already may be read, joined with its new points, and reordered.
    needs = sizes * row_bytes * np.where(change.catalog_rows[written] >= 0, 3, 1.5)
    largest = needs.argmax()
    purpose = f"store the {sizes[largest]:,} points of bag {change.ids[written[largest]]!r}"
    require_room(run.executor, needs[largest], purpose, "give it fewer points or columns")
    return 2 if 4 * needs[largest] < run.executor.memory else 1


def _assemble(
    run: Run, catalog: Catalog, change: Change, take: TakeParts, which: Array
) -> BagArray:
    """Build whole bags from the parts that they keep, followed by the parts that join them."""
    rank = np.full(len(change.ids), -1)
    rank[which] = np.arange(len(which))
    old, new = change.old, change.new
    new = new.take(new["used"] & (rank[new["bag"]] >= 0))
    groups, owners = [], []
    kept = old.take(old["kept"] & (rank[old["bag"]] >= 0))
    if len(kept["part"]):
        groups.append(shards.read_parts(run.store, catalog, kept["part"]))
        owners.append(kept["bag"])
    if len(new["part"]):
        groups.append(replace(take(new["part"]), covariates={}))
        owners.append(new["bag"])

    parts, ranks = shards.joined(groups), rank[np.concatenate(owners)]
    order = np.argsort(ranks, kind="stable")
    sizes = np.bincount(ranks, parts.sizes).astype(np.int64)
    in_order = bool((np.diff(ranks) >= 0).all())
    rows = slice(None) if in_order else ranges(parts.offsets[order], parts.sizes[order])
    return parts.regroup(rows, sizes, order[np.searchsorted(ranks[order], np.arange(len(which)))])
