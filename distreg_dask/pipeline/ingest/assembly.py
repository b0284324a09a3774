"""Putting each bag that a change writes into a shard: where it lies already, or from its parts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from distreg_dask.artifacts import shards
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.keys import SHARDS
from distreg_dask.core.arrays import Array, offsets_of, ranges
from distreg_dask.core.bags import BagArray
from distreg_dask.core.table import Table, grouped, is_every_row, pick, positions, slices
from distreg_dask.errors import RunError
from distreg_dask.pipeline.ingest.change_plan import Change
from distreg_dask.pipeline.ingest.staging import StagedShard, require_room_for_bag, shuffled
from distreg_dask.pipeline.run import Run
from distreg_dask.readers.grouping.blocks import StoredParts
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_storage import Store

_ROOM_FOR_TWO_WRITERS = 2**30
_LEAST_LIVE = 0.9  # The share of a staged shard's rows that must be whole bags, for it to stay.
_SHARDS_READ = 8  # A task that picks a few rows out of each of many shards reads about so many.


def store_bags(
    run: Run, catalog: Catalog, change: Change, take: StoredParts, written: Array
) -> tuple[list[str], Table]:
    """Store the bags `written` of a change. Return the new shards' keys, and where each bag lies.

    The table has the catalog's columns ``shard``, ``row`` and ``effective``, and its shards are
    numbered after those of `catalog`.
    """
    rank = written
    if not is_every_row(written, len(change.ids)):
        rank = np.full(len(change.ids), -1)
        rank[written] = np.arange(len(written))
    new = Table(part=change.new["part"], rank=pick(rank, change.new["bag"]))
    new = new.pick(change.new["used"] & (new["rank"] >= 0))
    old = Table(
        rank=rank[change.old["bag"]],
        catalog_row=change.catalog_rows[change.old["bag"]],
        start=_starts_in_bags(change.old),
        size=change.old["size"],
    )
    old = old.take(change.old["kept"] & (old["rank"] >= 0))
    del rank

    placed = Table(
        shard=np.full(len(written), -1),
        row=np.zeros(len(written), np.int64),
        effective=np.zeros(len(written)),
    )
    is_alone = np.bincount(new["rank"], minlength=len(written)) == 1
    is_alone[old["rank"]] = False
    keys = _adopt(take, new.pick(is_alone[new["rank"]]), placed)
    if len(rest := np.flatnonzero(placed["shard"] < 0)):
        new = new.take(placed["shard"][new["rank"]] < 0)
        for parts in (old, new):
            parts["rank"] = np.searchsorted(rest, parts["rank"])
        ids, exists = change.ids[written[rest]], change.catalog_rows[written[rest]] >= 0
        done = 0
        for key, effective in _assemble(run, catalog, take, old, new, ids, exists):
            bags = rest[done : (done := done + len(effective))]
            placed["shard"][bags], placed["row"][bags] = len(keys), np.arange(len(bags))
            placed["effective"][bags] = effective
            keys.append(key)
    placed["shard"] += len(catalog.shards)
    if run.executor.remote and keys:
        _require_stored(run.store, keys)
    return keys, placed


def _require_stored(store: Store, keys: list[str]) -> None:
    """Raise unless this process sees some shards, which a worker that has just joined may not."""
    for key in set(keys).difference(store.children(SHARDS)):
        if store.attributes(key) is None:
            raise RunError(
                f"A worker wrote {key}, but it is not in the study, so nothing was added. Check "
                "that every worker sees the study at the same path, and run the command again."
            )


def _starts_in_bags(parts: Table) -> Array:
    """Return the row of its bag at which each stored part starts."""
    order = np.argsort(parts["bag"], kind="stable")
    bags, offsets = parts["bag"][order], offsets_of(parts["size"][order])
    starts = np.empty(len(order), np.int64)
    starts[order] = offsets[:-1] - offsets[np.searchsorted(bags, bags)]
    return starts


def _adopt(take: StoredParts, whole: Table, placed: Table) -> list[str]:
    """Leave the parts that are `whole` bags in their staged shards, if little else is in those."""
    keys: list[str] = []
    layout = take.layout
    if layout is None or not any(isinstance(block, StagedShard) for block in take.blocks):
        return keys
    blocks, rows = np.empty((2, whole.height), np.int32)
    for cut in slices(whole.height):
        blocks[cut], rows[cut] = take.locate(whole["part"][cut])
    for index, members in grouped(blocks):
        if index < 0 or not isinstance(shard := take.blocks[index], StagedShard):
            continue
        sizes, own = take.size[take.bounds[whole["part"][members]]], rows[members]
        is_like_the_rest = (shard.dtype, shard.effective is not None) == (
            layout.dtype,
            layout.is_weighted,
        )
        if shard.is_link or (is_like_the_rest and sizes.sum() >= _LEAST_LIVE * shard.points):
            shard.is_adopted, ranks = True, whole["rank"][members]
            placed["shard"][ranks] = len(keys)
            placed["row"][ranks] = own if shard.rows is None else shard.rows[own]
            placed["effective"][ranks] = sizes if shard.effective is None else shard.effective[own]
            keys.append(shard.key)
    return keys


@dataclass(frozen=True, eq=False)
class _ShardRecipe:
    """All that a task needs in order to write one shard of the bags `ids`.

    Attributes
    ----------
    stored : the bags that keep some of their stored parts
    old : those parts: the ``catalog_row`` of their bag, and their ``start`` and ``size`` in it
    new : the parts that join them
    owners : the index in `ids` of each old part, and then of each new one
    """

    ids: Array
    stored: list[shards.Selection]
    old: Table
    new: StoredParts
    owners: Array

    def write(self, store: Store) -> tuple[str, Array]:
        """Write the shard, and return its key and its bags' effective sizes."""
        bags = self._read(store)
        return shards.write(store, bags), bags.effective_sizes()

    def _read(self, store: Store) -> BagArray:
        groups = [selection.read(store) for selection in self.stored]
        groups += [self.new.read()] if len(self.new) else []
        pool = shards.joined([replace(group, covariates={}) for group in groups])
        del groups
        rows = np.concatenate([np.empty(0, np.int64), *(s.catalog_rows for s in self.stored)])
        old_starts = pool.offsets[positions(self.old["catalog_row"], rows)] + self.old["start"]
        order = np.argsort(self.owners, kind="stable")
        starts = np.concatenate([old_starts, pool.offsets[len(rows) : -1]])[order]
        sizes = np.concatenate([self.old["size"], pool.sizes[len(rows) :]])[order]
        in_order = np.array_equal(starts, offsets_of(sizes)[:-1])
        chosen = slice(int(sizes.sum())) if in_order else ranges(starts, sizes)
        totals = np.bincount(self.owners[order], sizes).astype(np.int64)
        return replace(pool.regroup(chosen, totals, slice(0)), ids=self.ids)


def _assemble(
    run: Run, catalog: Catalog, take: StoredParts, old: Table, new: Table, ids: Array, exists: Array
) -> Iterator[tuple[str, Array]]:
    """Write shards of the bags `ids`, each made of its `old` parts and then of its `new` ones."""
    old, new = (parts.take(np.argsort(parts["rank"], kind="stable")) for parts in (old, new))
    parts, count = take.subset(new["part"]), len(ids)
    owners = np.repeat(new["rank"], np.diff(parts.bounds))
    sizes = np.bincount(owners, parts.size, count) + np.bincount(old["rank"], old["size"], count)
    sizes = costs = sizes.astype(np.int64)
    writers = _count_writers(run, catalog, ids, sizes, exists)
    if on_workers := run.executor.remote and parts.is_shared:
        waste = np.array([getattr(block, "points", 0) for block in parts.blocks])
        waste = waste / np.bincount(parts.block, parts.size) / _SHARDS_READ
        read = np.bincount(owners, parts.size * waste[parts.block], count)
        costs = np.maximum(sizes, read.astype(np.int64))
    else:  # Rows that lie in this process are written by it.
        run = replace(run, executor=ThreadExecutor(slots=writers))
    cuts = list(shards.cut(costs, catalog.roles))
    del owners

    def recipe(cut: slice, parts: StoredParts) -> _ShardRecipe:
        kept = old.take(slice(*np.searchsorted(old["rank"], [cut.start, cut.stop])))
        joining = np.arange(*np.searchsorted(new["rank"], [cut.start, cut.stop]))
        stored = shards.select(catalog, np.unique(kept["catalog_row"])) if kept.height else []
        ranks = np.concatenate([kept["rank"], new["rank"][joining]]) - cut.start
        return _ShardRecipe(ids[cut], stored, kept, parts.subset(joining), ranks)

    readers = np.searchsorted([cut.stop for cut in cuts], new["rank"], "right")
    with (
        shuffled(run, run.store, catalog.roles, parts, readers)
        if on_workers and len(parts)
        else nullcontext(parts) as ready
    ):
        work = partial(_ShardRecipe.write, store=run.store)
        recipes = (recipe(cut, ready) for cut in cuts)
        yield from run.map("Writing", work, recipes, [costs[cut].sum() for cut in cuts])


def _count_writers(run: Run, catalog: Catalog, ids: Array, sizes: Array, exists: Array) -> int:
    """Return how many shards a process can write at once. Refuse a bag that it cannot hold."""
    memory, row_bytes = run.executor.memory, shards.row_bytes(catalog.roles)
    if sizes.max() * row_bytes <= shards.SHARD_BYTES:
        return 2 if memory >= _ROOM_FOR_TWO_WRITERS else 1
    # A bag that is in the study already may be read, joined with its new points, and reordered.
    needs = sizes * row_bytes * np.where(exists, 3, 1.5)
    largest = int(needs.argmax())
    require_room_for_bag(memory, needs[largest], ids[largest], sizes[largest])
    return 2 if 4 * needs[largest] < memory else 1
