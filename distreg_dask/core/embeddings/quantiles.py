"""Quantile functions of the projections of bags."""

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled
from distreg_dask.core.simd.intrinsics import (
    WIDTH,
    centre_points,
    if_less,
    in_lanes,
    in_order,
    lane_rows,
    load,
    project,
    splat,
    store,
)
from distreg_dask.core.simd.ragged import Ragged, mass_of, weight_of

_NETWORK_LIMIT = 8192  # Beyond this many points a network leaves the cache, and NumPy sorts.
_SCRATCH = 2**22  # Values held at once for a long bag, unless one direction alone has more.
_TIE = 1e-12  # A level this near a step of the distribution function counts as on it.


def centred_quantiles(
    bags: Ragged, means: Array, directions: Array, n_quantiles: int, levels: Array
) -> Array:
    """Summarise each bag's quantile function along each direction, about its mean.

    Parameters
    ----------
    means : (n, d) array
    directions : (L, d) array
    levels : (Q,) increasing array, or empty
        Where to evaluate the function. If empty, it is averaged over `n_quantiles` equal cells.

    Returns
    -------
    (n, L, Q) float64 array
    """
    sizes = np.diff(bags.offsets)
    short = sizes <= _NETWORK_LIMIT
    quantiles = np.empty((len(sizes), len(directions), len(levels) or n_quantiles))
    rows = int(sizes[short].max(initial=0))
    scratch = lane_rows(rows), lane_rows(rows)
    _short_bags(
        bags, np.flatnonzero(short), means, in_lanes(directions), levels, quantiles, *scratch
    )
    for bag in np.flatnonzero(~short):
        run = slice(bags.offsets[bag], bags.offsets[bag + 1])
        _long_bag(
            bags.points[run], bags.weights[run], means[bag], directions, levels, quantiles[bag]
        )
    return quantiles


def _long_bag(
    points: Array, weights: Array, mean: Array, directions: Array, levels: Array, quantiles: Array
) -> None:
    chunk, strip = max(1, _SCRATCH // len(points)), max(1, 2**16 // len(mean))
    buffer = np.empty((min(chunk, len(directions)), len(points)), np.float32)
    mass = mass_of(weights, 0, len(points))
    for first in range(0, len(directions), chunk):
        some = directions[first : first + chunk]
        projections = buffer[: len(some)]
        for start in range(0, len(points), strip):
            projections[:, start : start + strip] = some @ (points[start : start + strip] - mean).T
        for values, summary in zip(projections, quantiles[first:], strict=False):
            if len(weights):
                order = np.argsort(values)
                values, ordered = values[order], weights[order]
            else:
                values.sort()
                ordered = np.broadcast_to(1.0, len(values))
            _summarise(values, ordered, mass, levels, summary)


@compiled
def _short_bags(
    bags: Ragged,
    chosen: Array,
    means: Array,
    groups: Array,
    levels: Array,
    quantiles: Array,
    values: Array,
    origins: Array,
) -> None:
    points, offsets, weights = bags
    centred = np.empty((len(values), points.shape[1]), np.float32)
    ordered = np.ones(len(values))
    for bag in chosen:
        start, stop = offsets[bag], offsets[bag + 1]
        size, mass = stop - start, mass_of(weights, start, stop)
        centre_points(points[start:stop], means[bag], centred)
        for group in range(len(groups)):
            project(centred, size, groups[group], values)
            _sort(values, origins, size, len(weights) > 0)
            for lane in range(min(WIDTH, quantiles.shape[1] - group * WIDTH)):
                if len(weights):
                    for i in range(size):
                        ordered[i] = weight_of(weights, start + int(origins[i, lane]))
                summary = quantiles[bag, group * WIDTH + lane]
                _summarise(values[:size, lane], ordered, mass, levels, summary)


@compiled
def _sort(values: Array, origins: Array, size: int, track: bool) -> None:
    """Sort every lane by Batcher's merge exchange. With `track`, note the row each came from."""
    if track:
        for i in range(size):
            store(origins, i, splat(i))
    top = 1
    while 2 * top < size:
        top *= 2
    run = top
    while run > 0:
        span, first, gap = top, 0, run
        while span >= run:
            # Visits each i whose bit `run` equals `first`.
            i = first
            while i < size - gap:
                low, high = load(values, i), load(values, i + gap)
                lesser, greater = in_order(low, high)
                store(values, i, lesser)
                store(values, i + gap, greater)
                if track:
                    one, other = load(origins, i), load(origins, i + gap)
                    # Storing a choice would compile to masked stores, which are slow.
                    change = if_less(high, low, other - one, splat(0.0))
                    store(origins, i, one + change)
                    store(origins, i + gap, other - change)
                i += 1 + (((i + 1) & run) ^ first)
            gap, span, first = span - run, span // 2, run
        run //= 2


@compiled
def _summarise(values: Array, weights: Array, mass: float, levels: Array, summary: Array) -> None:
    """Walk once along sorted values, for the quantiles at `levels` or the cells' averages."""
    i, last, reached = 0, len(values) - 1, weights[0]
    if len(levels):
        for q in range(len(levels)):
            while i < last and (levels[q] == 1 or reached < levels[q] * mass * (1 - _TIE)):
                i += 1
                reached += weights[i]
            summary[q] = values[i]
        return
    width = mass / len(summary)
    for cell in range(len(summary)):
        # The quantile function rises by steps, each of which lifts the rest of the cell.
        end, base, lift = (cell + 1) * width, values[i], 0.0
        while i < last and reached < end:
            i += 1
            lift += (np.float64(values[i]) - np.float64(values[i - 1])) * (end - reached)
            reached += weights[i]
        summary[cell] = base + lift / width
