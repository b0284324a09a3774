"""Finding the rows that two parts of a bag have in common, because one file repeats another.

Equal rows are evidence of that only if they are unlikely to be equal by chance. Measurements with
many digits are, and ratings from 1 to 5 are not. Rows of the second kind count only where whole
files add up to one another, which their digests show because digests are sums. Weaker signs of a
repeat make two files lookalikes.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy.special import bdtrc

from distreg_dask.artifacts import shards
from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.bags import BagArray
from distreg_dask.core.table import grouped
from distreg_dask.pipeline.ingest.change_plan import part_keys
from distreg_dask.readers.grouping.digests import combine_hashes
from distreg_dask.refresh.deliveries import chance
from distreg_dask.refresh.deliveries.lookalikes import FileComparison, OwnerPair
from distreg_dask.refresh.deliveries.pool import (
    Links,
    PartPool,
    equal_pairs,
    file_sizes,
    number_copies,
)
from distreg_dask.refresh.deliveries.sums import MIN_TWIN_ROWS, link_by_digest

_MIN_ROWS = 8  # A part of varied rows is distinctive from this size on, however few their digits.
_FALSE_LINKS = 1e-4  # The chance that is risked of linking any parts whose rows are independent.


@dataclass(frozen=True, eq=False)
class Overlap:
    """What parts and files have in common.

    Attributes
    ----------
    certain, possibly : the rows that parts share, for certain or perhaps by chance. The second kind
        is measured only between new parts and those of files that are leaving
    lookalikes : the (other, new) owners of which one seems to repeat the other
    contained : the (other, new) owners of which the first has the rows of the second, if by chance
    """

    certain: Links = field(default_factory=dict)
    possibly: Links = field(default_factory=dict)
    lookalikes: set[OwnerPair] = field(default_factory=set)
    contained: set[OwnerPair] = field(default_factory=set)


def find_overlap(
    pool: PartPool, leaving: Collection[int], names: dict[int, str], overruled: Array
) -> Overlap:
    """Link each new part to the other parts of its bag that hold some of its rows.

    `leaving` are the owners whose files have just gone or been rewritten, and `names` sort owners.
    `overruled` masks the new parts whose rows the study no longer has, since a person removed them.
    """
    table = pool.table
    crowded = np.bincount(table["bag"])[table["bag"]] > 1
    if not crowded.any():
        return Overlap()
    certain, lookalikes = link_by_digest(pool, crowded, overruled, leaving, names)
    matched = np.zeros(len(crowded), np.int64)
    for pair, shared in certain.items():
        matched[list(pair)] += shared
    # Rows are read only for the bags in which digests leave something to explain.
    open_bags = table["bag"][pool.is_new & (matched < table["size"])]
    members = np.flatnonzero(crowded & np.isin(table["bag"], open_bags))
    possibly: Links = {}
    groups = [members[group] for _, group in grouped(table["bag"][members])]
    sizes = np.array([table["size"][group].sum() for group in groups], np.int64)
    beginnings: list[tuple[int, int, int]] = []
    comparison = FileComparison(table.take(members))
    for cut in shards.cut(sizes, pool.catalog.roles):
        bags = pool.read(some := np.concatenate(groups[cut]))
        hashes = pool.row_hashes(bags)
        beginnings += _beginnings(pool, some, hashes)
        comparison.add(table.take(some), hashes)
        for pair, shared, is_certain in _row_links(pool, some, bags, hashes, leaving):
            (certain if is_certain else possibly).setdefault(pair, shared)
    certain |= _extension_links(pool, beginnings)
    return Overlap(certain, possibly, lookalikes | comparison.lookalikes(), comparison.contained())


def _beginnings(pool: PartPool, members: Array, hashes: Array) -> list[tuple[int, int, int]]:
    """Return each part with which a longer one begins, that one, and how often its rows change."""
    table = pool.table.take(members)
    part, offsets = np.repeat(np.arange(len(members)), table["size"]), offsets_of(table["size"])
    place = np.arange(len(part)) - offsets[part]
    terms = combine_hashes(hashes, place.astype(np.uint64))
    sums = np.cumsum(terms, dtype=np.uint64)
    keys = combine_hashes(
        sums - (sums - terms)[offsets[part]], table["bag"][part].astype(np.uint64)
    )
    is_end = place == table["size"][part] - 1
    rows = np.flatnonzero(np.isin(keys, keys[is_end]))
    pairs = rows[equal_pairs(keys[rows], pool.is_new[members][part[rows]])]
    pairs = np.hstack([pairs, pairs[::-1]])
    short, long = part[pairs[:, is_end[pairs[0]] & ~is_end[pairs[1]]]]
    changes = np.bincount(part, (place > 0) & (hashes != np.roll(hashes, 1))).astype(np.int64)
    columns = (members[short].tolist(), members[long].tolist(), changes[short].tolist())
    return list(zip(*columns, strict=True))


def _extension_links(pool: PartPool, beginnings: list[tuple[int, int, int]]) -> Links:
    """Link two files if one has all the other's rows in their order and goes on, as exports do."""
    owner, size = pool.table["owner"].tolist(), pool.table["size"].tolist()
    by_files: dict[tuple[int, int], Links] = defaultdict(dict)
    changes, sizes = Counter[tuple[int, int]](), file_sizes(pool)
    for short, long, n_changes in beginnings:
        by_files[owner[short], owner[long]][min(short, long), max(short, long)] = size[short]
        changes[owner[short], owner[long]] += n_changes
    # The bags that have not grown have equal parts.
    for pair in equal_pairs(part_keys(pool.table), pool.is_new).T.tolist() if by_files else ():
        for files in by_files.keys() & {(owner[a], owner[b]) for a, b in (pair, pair[::-1])}:
            by_files[files][pair[0], pair[1]] = size[pair[0]]
    links: Links = {}
    for files, found in by_files.items():
        if changes[files] >= MIN_TWIN_ROWS and sum(found.values()) == sizes[files[0]]:
            links |= found
    return links


def _row_links(
    pool: PartPool, members: Array, bags: BagArray, hashes: Array, leaving: Collection[int]
) -> Iterator[tuple[tuple[int, int], int, bool]]:
    """Yield each pair of these parts with equal rows, their number, and whether that is certain."""
    table = pool.table.take(members)
    part = np.repeat(np.arange(len(members)), table["size"])
    bag = table["bag"][part]
    in_bag = combine_hashes(hashes, bag.astype(np.uint64))
    copy, copies = number_copies(combine_hashes(hashes, part.astype(np.uint64)))
    varied = np.bincount(part, copy == 0) >= np.maximum(0.9 * table["size"], _MIN_ROWS)
    rare = chance.is_precise(bags) & (copies == 1)
    rare &= number_copies(hashes)[1] == number_copies(in_bag)[1]

    is_new, is_leaving = pool.is_new[members], np.isin(table["owner"], list(leaving))
    beside_leaving = is_new & np.isin(table["bag"], table["bag"][is_leaving])
    rows = np.flatnonzero(rare | (varied | is_leaving | beside_leaving)[part])
    keys = combine_hashes(in_bag[rows], copy[rows].astype(np.uint64))
    first, second = rows[equal_pairs(keys, is_new[part[rows]])]
    pairs, index = np.unique(part[first] * len(members) + part[second], return_inverse=True)
    if not len(pairs):
        return
    both, shared = np.stack(np.divmod(pairs, len(members))), np.bincount(index)
    smaller, larger = np.sort(table["size"][both], axis=0)
    row_chance = np.minimum(1, larger * chance.chance_of_equal_rows(bags, bag, in_bag))
    n_pairs = np.sum(np.bincount(table["bag"]) * np.bincount(table["bag"], is_new))
    unlikely = bdtrc(shared - 1, smaller, row_chance) * n_pairs < _FALSE_LINKS

    # Common values are evidence only where they show the same for most bags of the two files.
    files = np.unique(table["owner"][both], axis=1, return_inverse=True)[1].ravel()
    eligible = varied[both].all(axis=0)
    most = eligible & unlikely & (shared >= np.maximum(_MIN_ROWS, smaller / 2))
    most &= (2 * np.bincount(files, most) >= np.bincount(files, eligible))[files]
    certain = most | (unlikely & (np.bincount(index, rare[first] & rare[second]) > 0))
    linked = map(tuple, np.sort(members[both], axis=0).T.tolist())
    yield from zip(linked, shared.tolist(), certain.tolist(), strict=True)
