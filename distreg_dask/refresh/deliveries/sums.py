"""Finding files that equal others or add up to them, from digests, which are sums of row hashes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from distreg_dask.artifacts import shards
from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.table import Table, grouped, positions
from distreg_dask.pipeline.ingest.change_plan import part_keys
from distreg_dask.refresh.deliveries import chance
from distreg_dask.refresh.deliveries.lookalikes import OwnerPair
from distreg_dask.refresh.deliveries.pool import (
    Links,
    PartPool,
    equal_pairs,
    file_sizes,
    number_copies,
)

MIN_TWIN_ROWS = 20  # So many rows in equal parts make files alike, if they are nearly all of one.
_MIN_TWIN_PART = 3
_MAX_SUMMANDS = 12


def link_by_digest(
    pool: PartPool,
    crowded: Array,
    overruled: Array,
    leaving: Collection[int],
    names: dict[int, str],
) -> tuple[Links, set[OwnerPair]]:
    """Return the links that digests show, and the owners that may be alike only by chance.

    `crowded` masks the parts whose bags have several. The rest is as for `find_overlap`.
    """
    links = _twin_links(pool) | _sum_links(pool, crowded, overruled, leaving, names)
    return _without_coincidences(pool, links, leaving)


def _twin_links(pool: PartPool) -> Links:
    """Link equal parts, if those make up nearly all of one of their two files."""
    table, sizes = pool.table, file_sizes(pool)
    by_files: dict[tuple[int, int], Links] = {}
    for first, second in equal_pairs(part_keys(table), pool.is_new).T.tolist():
        owners = (int(table["owner"][first]), int(table["owner"][second]))
        by_files.setdefault(owners, {})[first, second] = int(table["size"][first])
    links: Links = {}
    for owners, twins in by_files.items():
        shared, (smaller, larger) = sum(twins.values()), sorted(sizes[owner] for owner in owners)
        # Most parts of a row or two may well be equal, as where it rains at few stations.
        needed = 0.9 * smaller if shared >= _MIN_TWIN_PART * len(twins) else smaller
        if shared == larger or shared >= max(needed, MIN_TWIN_ROWS):
            links |= twins
    return links


def _without_coincidences(
    pool: PartPool, links: Links, leaving: Collection[int]
) -> tuple[Links, set[OwnerPair]]:
    """Return the `links` by digest that chance cannot explain, and the owners of the others.

    A file that stays beside another may equal it by chance if it is tiny, or nearly constant, as
    rainfall is. If they are equal only in most bags, nothing says what the other bags' rows are.
    """
    owner, sizes = pool.table["owner"].tolist(), file_sizes(pool)
    shared, linked = Counter[OwnerPair](), defaultdict(set)
    for (first, second), rows in links.items():
        if owner[first] not in leaving:
            shared[owner[first], owner[second]] += rows
            linked[owner[second]].add(second)
    explained = Counter[int]()
    for pair, rows in shared.items():
        explained.update(dict.fromkeys(pair, rows))
    plain = {new for new, parts in linked.items() if not _are_distinctive(pool, sorted(parts))}
    doubtful = {
        pair for pair in shared if pair[1] in plain or all(explained[o] < sizes[o] for o in pair)
    }
    kept = {(a, b): rows for (a, b), rows in links.items() if (owner[a], owner[b]) not in doubtful}
    return kept, doubtful


def _are_distinctive(pool: PartPool, parts: list[int]) -> bool:
    """Return whether some parts of one file are too varied to come again by chance."""
    digests = pool.table["digest"][parts, 0]
    unique = np.array(parts)[number_copies(digests)[1] == 1]
    if not 0 < len(unique) < MIN_TWIN_ROWS:
        return len(unique) > 0
    bags = pool.read(unique[next(shards.cut(pool.table["size"][unique], pool.catalog.roles))])
    hashes = pool.row_hashes(bags)
    return bool(chance.is_precise(bags).any() or np.sum(hashes[1:] != hashes[:-1]) >= MIN_TWIN_ROWS)


def _sum_links(
    pool: PartPool,
    crowded: Array,
    overruled: Array,
    leaving: Collection[int],
    names: dict[int, str],
) -> Links:
    """Link files that add up to others: some of them compacted, split, or divided anew."""
    table = pool.table
    parts = {owner: rows[~overruled[rows]] for owner, rows in grouped(table["owner"])}
    owners = sorted(
        set(table["owner"][crowded & ~overruled].tolist()), key=lambda owner: names.get(owner, "")
    )
    new, old = [o for o in owners if o < 0], [o for o in owners if o > 0]
    gone = [owner for owner in old if owner in leaving]
    totals = {owner: table["digest"][parts[owner], 0].sum() for owner in owners}

    def summands(candidates: list[int], wholes: list[int]) -> Iterator[tuple[list[int], list[int]]]:
        terms, sums = (
            np.array([totals[o] for o in side], np.uint64) for side in (candidates, wholes)
        )
        for whole, chosen in _find_sums(terms, sums):
            yield [wholes[whole]], [candidates[index] for index in chosen]

    links: Links = {}
    for one, other in (
        *summands(old, new),
        *summands(gone, new),
        *summands(new, owners),
        (gone, new),
    ):
        if one and other and not set(one) & set(other):
            sides = (np.concatenate([parts[owner] for owner in side]) for side in (one, other))
            links |= _links_if_equal(table, *sides)
    return links


def _find_sums(terms: Array, wholes: Array) -> Iterator[tuple[int, Iterable[int]]]:
    """Yield the index of each whole that is a sum of several terms, with the indices of those.

    Of a few terms every subset is tried, and of more every run of neighbours.
    """
    if len(terms) <= _MAX_SUMMANDS:
        subsets = np.arange(1 << len(terms))[:, None] >> np.arange(len(terms)) & 1
        subsets = subsets[subsets.sum(axis=1) > 1]
        found = positions(wholes, subsets.astype(np.uint64) @ terms)
        yield from ((int(w), np.flatnonzero(subsets[found[w]])) for w in np.flatnonzero(found >= 0))
        return
    sums = np.cumsum([np.uint64(0), *terms], dtype=np.uint64)
    for index, whole in enumerate(wholes):
        ends = positions(sums + whole, sums)
        for start in np.flatnonzero(ends > np.arange(len(sums)) + 1):
            yield index, range(start, ends[start])


def _links_if_equal(table: Table, first: Array, second: Array) -> Links:
    """Link two sets of parts if, bag by bag, they hold the same rows. Parts pair up in order."""
    first, second = (
        side[np.argsort(table["bag"][side], kind="stable")] for side in (first, second)
    )
    sums = np.zeros((2, table["bag"].max() + 1), np.uint64)
    for row, side in zip(sums, (first, second), strict=True):
        np.add.at(row, table["bag"][side], table["digest"][side, 0])
    if (sums[0] != sums[1]).any():
        return {}
    ends = [offsets_of(table["size"][side])[1:] for side in (first, second)]
    bounds = np.union1d(*ends)
    one, other = first[np.searchsorted(ends[0], bounds)], second[np.searchsorted(ends[1], bounds)]
    pairs = zip(np.minimum(one, other).tolist(), np.maximum(one, other).tolist(), strict=True)
    return dict(zip(pairs, np.diff(bounds, prepend=0).tolist(), strict=True))
