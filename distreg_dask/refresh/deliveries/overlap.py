"""Finding the rows that two parts of a bag have in common, because one file repeats another.

Equal rows are evidence of that only if they are unlikely to be equal by chance. Measurements with
many digits are, and ratings from 1 to 5 are not. Rows of the second kind count only where whole
files add up to one another, which their digests show because digests are sums. Weaker signs of a
repeat make two files lookalikes.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import bdtrc

from distreg_dask.artifacts import shards
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.bags import BagArray
from distreg_dask.core.table import Table, grouped, positions
from distreg_dask.pipeline.ingest.change_plan import part_keys
from distreg_dask.pipeline.ingest.shard_writer import TakeParts
from distreg_dask.readers.grouping.digests import combine_hashes, hash_bag_rows
from distreg_dask.refresh.deliveries import chance
from distreg_dask.refresh.deliveries.lookalikes import Comparison, OwnerPair
from distreg_storage import Store

_MIN_ROWS = 8  # A part of varied rows is distinctive from this size on, however few their digits.
_MIN_TWIN_ROWS = 20  # So many rows in equal parts make files alike, if they are nearly all of one.
_MIN_TWIN_PART = 3
_FALSE_LINKS = 1e-4  # The chance that is risked of linking any parts whose rows are independent.
_MAX_SUMMANDS = 12
_MAX_COPIES = 16  # A row is paired with this many of its copies in other files.

# The number of rows that each pair of parts has in common, by their increasing rows in the pool.
Links = dict[tuple[int, int], int]


@dataclass(frozen=True, eq=False)
class PartPool:
    """The stored and the newly read parts of the bags that some files touch.

    `table` has each part's ``bag`` (an index into `ids`), ``size``, ``digest`` and ``owner``. The
    owner of a stored part is its origin, and that of a new one is −1 − the index of its file.
    ``part`` is its row of ``catalog.parts``, or its number for `take`. Stored parts come first.
    """

    store: Store
    catalog: Catalog
    take: TakeParts
    ids: Array
    table: Table

    @classmethod
    def of(
        cls,
        store: Store,
        catalog: Catalog,
        new: Table,
        take: TakeParts,
        without: Array | None = None,
    ) -> PartPool:
        """Pool a table of `new_parts` with the parts that their bags have, less a mask of those."""
        ids = np.array(list(dict.fromkeys(new["id"])), object)
        bags, stored = positions(catalog.part_ids, ids), catalog.parts
        bags = bags if without is None else np.where(without, -1, bags)
        old = Table(stored, bag=bags, owner=stored["origin"], part=np.arange(len(bags)))
        both = (
            old.take(bags >= 0),
            Table(new, bag=positions(new["id"], ids), owner=-1 - new["file"]),
        )
        columns = ("bag", "size", "digest", "owner", "part")
        table = Table({name: np.concatenate([each[name] for each in both]) for name in columns})
        return cls(store, catalog, take, ids, table)

    @property
    def is_new(self) -> Array:
        """The mask of the parts that were just read."""
        return self.table["owner"] < 0

    def read(self, members: Array) -> BagArray:
        """Read some parts in the order asked, each as one bag."""
        parts, is_new = self.table["part"][members], self.is_new[members]
        groups = []
        if not is_new.all():
            groups.append(shards.read_parts(self.store, self.catalog, parts[~is_new]))
        if is_new.any():
            groups.append(replace(self.take(parts[is_new]), covariates={}))
        return shards.joined(groups)[np.argsort(np.argsort(is_new, kind="stable"))]

    def row_hashes(self, bags: BagArray) -> Array:
        """Hash the features and the weight of each row, so that a copy as float32 is equal."""
        bags = replace(bags, points=chance.at_common_precision(bags))
        return np.concatenate([h[:, 0] for _, h in hash_bag_rows(bags, self.catalog.roles)])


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
    by_digest = _twin_links(pool) | _sum_links(pool, crowded, overruled, leaving, names)
    certain, lookalikes = _without_coincidences(pool, by_digest, leaving)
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
    comparison = Comparison(table.take(members))
    for cut in shards.cut(sizes, pool.catalog.roles):
        bags = pool.read(some := np.concatenate(groups[cut]))
        hashes = pool.row_hashes(bags)
        beginnings += _beginnings(pool, some, hashes)
        comparison.add(table.take(some), hashes)
        for pair, shared, is_certain in _row_links(pool, some, bags, hashes, leaving):
            (certain if is_certain else possibly).setdefault(pair, shared)
    certain |= _extension_links(pool, beginnings)
    return Overlap(certain, possibly, lookalikes | comparison.lookalikes(), comparison.contained())


def file_sizes(pool: PartPool) -> Counter[int]:
    """Count the rows of each owner, in all the bags and not only those of the pool."""
    sizes, new = Counter[int](), pool.table.take(pool.is_new)
    for owners, counts in (
        (pool.catalog.parts["origin"], pool.catalog.parts["size"]),
        (new["owner"], new["size"]),
    ):
        sizes.update({owner: int(counts[rows].sum()) for owner, rows in grouped(owners)})
    return sizes


def _twin_links(pool: PartPool) -> Links:
    """Link equal parts, if those make up nearly all of one of their two files."""
    table, sizes = pool.table, file_sizes(pool)
    by_files: dict[tuple[int, int], Links] = {}
    for first, second in _equal_pairs(part_keys(table), pool.is_new).T.tolist():
        owners = (int(table["owner"][first]), int(table["owner"][second]))
        by_files.setdefault(owners, {})[first, second] = int(table["size"][first])
    links: Links = {}
    for owners, twins in by_files.items():
        shared, (smaller, larger) = sum(twins.values()), sorted(sizes[owner] for owner in owners)
        # Most parts of a row or two may well be equal, as where it rains at few stations.
        needed = 0.9 * smaller if shared >= _MIN_TWIN_PART * len(twins) else smaller
        if shared == larger or shared >= max(needed, _MIN_TWIN_ROWS):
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
    unique = np.array(parts)[_number_copies(digests)[1] == 1]
    if not 0 < len(unique) < _MIN_TWIN_ROWS:
        return len(unique) > 0
    bags = pool.read(unique[next(shards.cut(pool.table["size"][unique], pool.catalog.roles))])
    hashes = pool.row_hashes(bags)
    return bool(
        chance.is_precise(bags).any() or np.sum(hashes[1:] != hashes[:-1]) >= _MIN_TWIN_ROWS
    )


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
    pairs = rows[_equal_pairs(keys[rows], pool.is_new[members][part[rows]])]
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
    for pair in _equal_pairs(part_keys(pool.table), pool.is_new).T.tolist() if by_files else ():
        for files in by_files.keys() & {(owner[a], owner[b]) for a, b in (pair, pair[::-1])}:
            by_files[files][pair[0], pair[1]] = size[pair[0]]
    links: Links = {}
    for files, found in by_files.items():
        if changes[files] >= _MIN_TWIN_ROWS and sum(found.values()) == sizes[files[0]]:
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
    copy, copies = _number_copies(combine_hashes(hashes, part.astype(np.uint64)))
    varied = np.bincount(part, copy == 0) >= np.maximum(0.9 * table["size"], _MIN_ROWS)
    rare = chance.is_precise(bags) & (copies == 1)
    rare &= _number_copies(hashes)[1] == _number_copies(in_bag)[1]

    is_new, is_leaving = pool.is_new[members], np.isin(table["owner"], list(leaving))
    beside_leaving = is_new & np.isin(table["bag"], table["bag"][is_leaving])
    rows = np.flatnonzero(rare | (varied | is_leaving | beside_leaving)[part])
    keys = combine_hashes(in_bag[rows], copy[rows].astype(np.uint64))
    first, second = rows[_equal_pairs(keys, is_new[part[rows]])]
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


def _number_copies(keys: Array) -> tuple[Array, Array]:
    """Return how many equal keys come before each key, and how many there are in all."""
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.concatenate([[True], keys[order][1:] != keys[order][:-1]]))
    counts = np.diff(starts, append=len(keys))
    before, total = np.empty((2, len(keys)), np.int64)
    before[order] = np.arange(len(keys)) - np.repeat(starts, counts)
    total[order] = np.repeat(counts, counts)
    return before, total


def _equal_pairs(keys: Array, is_new: Array) -> Array:
    """Return the (2, pairs) increasing positions of equal keys, of which at least one is new."""
    order, found = np.argsort(keys, kind="stable"), [np.empty((2, 0), np.int64)]
    for distance in range(1, _MAX_COPIES + 1):
        pairs = np.stack([order[:-distance], order[distance:]])
        pairs = pairs[:, keys[pairs[0]] == keys[pairs[1]]]
        if not pairs.size:
            break
        found.append(pairs[:, is_new[pairs].any(axis=0)])
    return np.concatenate(found, axis=1)
