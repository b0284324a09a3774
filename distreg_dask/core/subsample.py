"""Drawing a random subsample of the points of each large bag, as if fewer had been collected.

A bag's N rows are laid along a line in the order of a hash of their values, and each takes a
length equal to its weight. N evenly spaced marks are put on the line. A random subset of the marks
is drawn, and each selects the row that it falls on. With equal weights this is a simple random
sample without replacement, in which the copies of a repeated row are drawn one by one. Rows are
bucketed by hash and never sorted, so the cost is linear in N.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.bags import BagArray
from distreg_dask.core.hashing import GAMMA, scramble
from distreg_dask.core.jit import compiled
from distreg_dask.core.table import name_positions
from distreg_dask.errors import InputError

_GOLDEN = (5**0.5 - 1) / 2
_STRIP_NUMBERS = 1 << 20  # This many are projected at a time, so that a long bag is not copied.


def subsample(
    bags: BagArray, max_points: int | Array, seed: int, columns: Collection[str] | None = None
) -> BagArray:
    """Cut each bag that has more than `max_points` points of positive weight to that many.

    Points are drawn in proportion to their weights, so a heavy one may be drawn several times.
    The draw depends on the seed and on the bag's rows, but not on their order, the scale of the
    weights, the bag's id or the other bags. Under one seed, a smaller draw is part of a larger one.

    Parameters
    ----------
    bags : `BagArray`, which may have text columns and missing values
    max_points : int or (n,) int array
    columns : names, optional
        The columns that are hashed, by default all. The others do not affect the draw.

    Returns
    -------
    `BagArray`
        The points of a bag that was cut share its total weight equally.
    """
    limits = np.broadcast_to(max_points, bags.shape).astype(np.int64)
    if (limits < 1).any():
        raise InputError(f"max_points is {limits.min()}, but should be at least 1.")
    if (bags.sizes <= limits).all():
        return bags
    return draw(bags, limits, seed, columns)


def draw(bags: BagArray, limits: Array, seed: int, columns: Collection[str] | None) -> BagArray:
    """Do as `subsample` does with (n,) `limits`, and always leave out the points of no weight."""
    weights = np.empty(0) if bags.weights is None else np.ascontiguousarray(bags.weights, float)
    counts = count_positive_weights(bags)
    sizes = np.minimum(counts, limits)
    rows = _draw_rows(
        _hash_rows(bags, seed, columns), weights, bags.offsets, counts, offsets_of(sizes)
    )
    drawn = bags.regroup(rows, sizes, slice(None))
    cut, equal = np.repeat(counts > sizes, sizes), np.repeat(bags.masses() / sizes, sizes)
    return replace(drawn, weights=np.where(cut, equal, drawn.point_weights()))


def count_positive_weights(bags: BagArray) -> Array:
    """Return the (n,) number of points of positive weight in each bag."""
    if bags.weights is None:
        return bags.sizes
    return np.add.reduceat(bags.weights > 0, bags.offsets[:-1], dtype=np.int64)


def _hash_rows(bags: BagArray, seed: int, columns: Collection[str] | None) -> Array:
    """Hash each row. Text is hashed by its spelling, since its codes differ between batches."""
    picked = np.arange(bags.dim)
    if columns is not None and bags.columns:
        numeric = set(bags.columns)
        picked = np.array(name_positions((n for n in columns if n in numeric), bags.columns))
    salt = np.uint64(xxhash.xxh3_64_intdigest(b"subsample", seed))
    keys = _hash_numbers(bags.points, picked.astype(np.int64), salt)
    for name in sorted(bags.categories):
        if columns is None or name in columns:
            column = bags.categories[name]
            hashes = [xxhash.xxh3_64_intdigest(level.encode()) for level in column.levels]
            keys = _splitmix_step(keys ^ np.array(hashes, np.uint64)[column.codes])
    return keys


@compiled
def _splitmix_step(bits: Any) -> Any:
    """Apply one step of SplitMix64 to a uint64 or an array of them."""
    return scramble(bits + GAMMA)


@compiled
def _hash_numbers(points: Array, picked: Array, salt: np.uint64) -> Array:
    keys = np.empty(len(points), np.uint64)
    for row in range(len(points)):
        key = salt
        for column in picked:
            value = np.float64(points[row, column])
            # Zero has two bit patterns and NaN has many, so they are hashed as 0 and 1.
            bits = value.view(np.uint64) if abs(value) > 0 else np.uint64(value != 0)
            key = _splitmix_step(key ^ bits)
        keys[row] = key
    return keys


@compiled
def _draw_rows(keys: Array, weights: Array, offsets: Array, counts: Array, bounds: Array) -> Array:
    """Return the rows to keep, of which ``bounds[i]:bounds[i + 1]`` are those of bag i.

    `counts` is the number of rows of positive weight in each bag. Empty `weights` mean equal ones.
    """
    picked = np.empty(bounds[-1], np.int64)
    for bag in range(len(counts)):
        start, stop = offsets[bag], offsets[bag + 1]
        out = picked[bounds[bag] : bounds[bag + 1]]
        lengths = weights[start:stop] if len(weights) else np.ones(stop - start)
        if len(out) == counts[bag]:
            out[:] = np.flatnonzero(lengths)
        else:
            marks = _draw_marks(keys[start:stop], lengths, counts[bag], len(out))
            _find_marked_rows(marks, keys[start:stop], lengths, out)
        out += start
    return picked


@compiled
def _draw_marks(keys: Array, lengths: Array, count: int, wanted: int) -> Array:
    """Draw `wanted` of `count` evenly spaced marks, and return their sorted positions."""
    state = np.zeros(1, np.uint64)
    for row in range(len(keys)):
        state[0] += keys[row] * np.uint64(lengths[row] > 0)
    shift = _uniform(state)
    undrawn, chosen = np.arange(count), np.zeros(count, np.bool_)
    for turn in range(wanted):
        other = turn + int(_uniform(state) * (count - turn))
        chosen[undrawn[other]] = True
        undrawn[other] = undrawn[turn]
    marks: Array = (np.flatnonzero(chosen) + shift) * (lengths.sum() / count)
    return marks


@compiled
def _uniform(state: Array) -> float:
    state[0] += GAMMA
    return float(_splitmix_step(state[0]) >> np.uint64(11)) * 2.0**-53


@compiled
def _find_marked_rows(marks: Array, keys: Array, lengths: Array, out: Array) -> None:
    """Write to `out` the row that each mark falls on.

    The rows are put in buckets by the leading bits of their hashes. The buckets' total lengths
    give each mark's bucket, and only the buckets that hold a mark are then put in order.
    """
    n_rows = n_buckets = len(keys)
    buckets, bucket_lengths = np.empty(n_rows, np.int64), np.zeros(n_buckets)
    for row in range(n_rows):
        buckets[row] = (keys[row] >> np.uint64(32)) * np.uint64(n_buckets) >> np.uint64(32)
        bucket_lengths[buckets[row]] += lengths[row]
    last = n_buckets - 1
    while bucket_lengths[last] == 0:
        last -= 1

    mark_buckets, marked = np.empty(len(marks), np.int64), np.zeros(n_buckets, np.bool_)
    mark_offsets, bucket, bucket_start = np.empty(len(marks)), 0, 0.0
    for index, mark in enumerate(marks):
        while bucket < last and bucket_start + bucket_lengths[bucket] <= mark:
            bucket_start += bucket_lengths[bucket]
            bucket += 1
        mark_buckets[index], mark_offsets[index], marked[bucket] = bucket, mark - bucket_start, True

    links, totals = _link_rows(keys, lengths, buckets, marked)
    for index, offset in enumerate(mark_offsets):
        row = links[n_rows + mark_buckets[index]]
        while offset >= totals[row] and links[row] >= 0:
            offset, row = offset - totals[row], links[row]
        out[index] = row


@compiled
def _link_rows(keys: Array, lengths: Array, buckets: Array, marked: Array) -> tuple[Array, Array]:
    """Link the distinct rows of each marked bucket in order of hash, and total their lengths.

    Bucket b's list starts at ``links[len(keys) + b]``, row r is followed by ``links[r]``, and −1
    ends a list. The second array holds, for each linked row, the total length of its copies.
    """
    links, totals = np.full(len(keys) + len(marked), -1), np.empty(len(keys))
    for row in range(len(keys)):
        if not marked[buckets[row]] or lengths[row] == 0:
            continue
        before = len(keys) + buckets[row]
        while links[before] >= 0 and keys[links[before]] < keys[row]:
            before = links[before]
        after = links[before]
        if after >= 0 and keys[after] == keys[row]:
            totals[after] += lengths[row]
        else:
            links[before], links[row], totals[row] = row, after, lengths[row]
    return links, totals


def quantile_points(bags: BagArray, count: int) -> Array:
    """Pick `count` equally weighted points from each bag, and stack them as (n · count, d).

    The points are evenly spaced quantiles along one fixed oblique direction. Shifting a bag, or
    repeating a row instead of doubling its weight, therefore picks the same ones.
    """
    direction = np.sin(np.arange(1, bags.dim + 1) ** 2 * _GOLDEN)
    # An irrational offset keeps the levels off the steps of the cumulative weights.
    levels = (np.arange(count) + _GOLDEN**1.5) / count
    shares, rows = bags.shares(), []
    for start, stop in zip(bags.offsets[:-1], bags.offsets[1:], strict=True):
        strips = np.array_split(
            bags.points[start:stop], 1 + (stop - start) * bags.dim // _STRIP_NUMBERS
        )
        order = np.argsort(np.concatenate([(strip * direction).sum(axis=1) for strip in strips]))
        order += start
        rows.append(order[np.searchsorted(np.cumsum(shares[order]), levels)])
    picked: Array = bags.points[np.concatenate(rows)]
    return picked
