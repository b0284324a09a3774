"""Quantile functions of the projections of bags."""

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled
from distreg_dask.core.simd.intrinsics import (
    WIDTH,
    aligned_rows,
    centre_points,
    load,
    min_max,
    pack_lanes,
    project,
    select_less,
    splat,
    store,
)
from distreg_dask.core.simd.ragged import Ragged, bag_means, mass_of, weight_of

# Bags up to this size are sorted by a SIMD sorting network. Longer ones would not stay in cache,
# and are sorted by NumPy.
_NETWORK_LIMIT = 8192
# The most projected values that are held at once for a long bag, unless one direction has more.
_SCRATCH = 2**22
_LEVEL_TOLERANCE = 1e-12  # A level this near a step of the distribution function counts as on it.


def centred_quantiles(
    bags: Ragged, means: Array, directions: Array, n_quantiles: int, levels: Array
) -> Array:
    """Compute the quantiles of each centred bag along each direction.

    Parameters
    ----------
    means : (n, d) array
        The bags' means, which are subtracted from their points.
    directions : (L, d) array
    n_quantiles : int
        If `levels` is empty, each quantile function is averaged over this many equal cells.
    levels : (Q,) increasing array, or empty
        The levels at which to evaluate each quantile function.

    Returns
    -------
    (n, L, Q) float64 array
    """
    sizes = np.diff(bags.offsets)
    short = sizes <= _NETWORK_LIMIT
    quantiles = np.empty((len(sizes), len(directions), len(levels) or n_quantiles))
    longest = int(sizes[short].max(initial=0))
    scratch = aligned_rows(longest), aligned_rows(longest)
    _summarise_short_bags(
        bags, np.flatnonzero(short), means, pack_lanes(directions), levels, quantiles, *scratch
    )
    for bag in np.flatnonzero(~short):
        rows = slice(bags.offsets[bag], bags.offsets[bag + 1])
        _summarise_long_bag(
            bags.points[rows], bags.weights[rows], means[bag], directions, levels, quantiles[bag]
        )
    return quantiles


def column_quantiles(bags: Ragged, n_quantiles: int, levels: Array) -> Array:
    """Compute the (n, d, Q) quantiles of each column, with the arguments of `centred_quantiles`.

    The columns are taken a few at a time, since projecting on all d axes would cost d² a point.
    """
    means, groups = bag_means(bags), []
    for start in range(0, means.shape[1], WIDTH):
        points, centres = (a[:, start : start + WIDTH].copy() for a in (bags.points, means))
        own, axes = bags._replace(points=points), np.eye(points.shape[1])
        groups.append(centred_quantiles(own, centres, axes, n_quantiles, levels))
    quantiles: Array = np.hstack(groups) + means[:, :, None]
    return quantiles


def _summarise_long_bag(
    points: Array, weights: Array, mean: Array, directions: Array, levels: Array, quantiles: Array
) -> None:
    """Fill the (L, Q) `quantiles` of one bag, sorting a few directions at a time with NumPy."""
    chunk, strip = max(1, _SCRATCH // len(points)), max(1, 2**16 // len(mean))
    buffer = np.empty((min(chunk, len(directions)), len(points)), np.float32)
    mass = mass_of(weights, 0, len(points))
    for first in range(0, len(directions), chunk):
        chunk_directions = directions[first : first + chunk]
        projections = buffer[: len(chunk_directions)]
        for start in range(0, len(points), strip):
            projections[:, start : start + strip] = (
                chunk_directions @ (points[start : start + strip] - mean).T
            )
        for values, summary in zip(projections, quantiles[first:], strict=False):
            if len(weights):
                order = np.argsort(values)
                values, sorted_weights = values[order], weights[order]
            else:
                values.sort()
                sorted_weights = np.broadcast_to(1.0, len(values))
            _summarise_sorted(values, sorted_weights, mass, levels, summary)


@compiled
def _summarise_short_bags(
    bags: Ragged,
    chosen: Array,
    means: Array,
    groups: Array,
    levels: Array,
    quantiles: Array,
    values: Array,
    source_rows: Array,
) -> None:
    """Fill the `quantiles` of the `chosen` bags, sorting WIDTH directions at a time.

    `groups` holds the packed directions. `values` and `source_rows` are working arrays, with a
    row for each point of the longest chosen bag.
    """
    points, offsets, weights = bags
    centred = np.empty((len(values), points.shape[1]), np.float32)
    sorted_weights = np.ones(len(values))
    for bag in chosen:
        start, stop = offsets[bag], offsets[bag + 1]
        size, mass = stop - start, mass_of(weights, start, stop)
        centre_points(points[start:stop], means[bag], centred)
        for group in range(len(groups)):
            project(centred, size, groups[group], values)
            _sort_lanes(values, source_rows, size, len(weights) > 0)
            for lane in range(min(WIDTH, quantiles.shape[1] - group * WIDTH)):
                if len(weights):
                    for i in range(size):
                        sorted_weights[i] = weight_of(weights, start + int(source_rows[i, lane]))
                summary = quantiles[bag, group * WIDTH + lane]
                _summarise_sorted(values[:size, lane], sorted_weights, mass, levels, summary)


@compiled
def _sort_lanes(values: Array, source_rows: Array, size: int, track_rows: bool) -> None:
    """Sort the first `size` rows of every lane, by Batcher's merge exchange network.

    With `track_rows`, `source_rows` receives the row that each value came from.
    """
    if track_rows:
        for i in range(size):
            store(source_rows, i, splat(i))
    top = 1
    while 2 * top < size:
        top *= 2
    run = top
    while run > 0:
        span, first, gap = top, 0, run
        while span >= run:
            # This visits each i whose bit `run` equals `first`.
            i = first
            while i < size - gap:
                low, high = load(values, i), load(values, i + gap)
                lesser, greater = min_max(low, high)
                store(values, i, lesser)
                store(values, i + gap, greater)
                if track_rows:
                    one, other = load(source_rows, i), load(source_rows, i + gap)
                    # Storing a selected value would compile to masked stores, which are slow.
                    change = select_less(high, low, other - one, splat(0.0))
                    store(source_rows, i, one + change)
                    store(source_rows, i + gap, other - change)
                i += 1 + (((i + 1) & run) ^ first)
            gap, span, first = span - run, span // 2, run
        run //= 2


@compiled
def _summarise_sorted(
    values: Array, weights: Array, mass: float, levels: Array, summary: Array
) -> None:
    """Fill `summary` with the quantiles at `levels`, or else with the cells' averages."""
    i, last, cumulative = 0, len(values) - 1, weights[0]
    if len(levels):
        for q in range(len(levels)):
            while i < last and (
                levels[q] == 1 or cumulative < levels[q] * mass * (1 - _LEVEL_TOLERANCE)
            ):
                i += 1
                cumulative += weights[i]
            summary[q] = values[i]
        return
    width = mass / len(summary)
    for cell in range(len(summary)):
        # The quantile function is a step function, and each step raises the rest of the cell.
        end, base, excess = (cell + 1) * width, values[i], 0.0
        while i < last and cumulative < end:
            i += 1
            excess += (np.float64(values[i]) - np.float64(values[i - 1])) * (end - cumulative)
            cumulative += weights[i]
        summary[cell] = base + excess / width
