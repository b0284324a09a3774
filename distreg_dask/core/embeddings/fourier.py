"""The weighted means of Fourier features over bags, computed without storing them per point."""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from distreg_dask.core.arrays import Array, batches
from distreg_dask.core.hilbert.support import find_support_up_to
from distreg_dask.core.jit import compiled
from distreg_dask.core.simd.intrinsics import (
    WIDTH,
    Lanes,
    aligned_rows,
    centre_points,
    load,
    pack_lanes,
    project,
    reduce_sum,
    rint,
    splat,
    store,
)
from distreg_dask.core.simd.ragged import Ragged, mass_of, weight_of

_STRIP = 64  # Points that are summed in float32 before the sum moves to float64.
_FLOAT32_RADIUS = 64.0  # Beyond this many bandwidths from the centre, phases need float64.
_BATCH = 2**20  # Points that are searched for repeats at a time.
_TABLE = 2**22  # The most feature values that are tabulated for repeated points.
_MIN_REPEATS = 4  # A table saves time once each distinct point occurs this often on average.


def _fit_even_polynomial(function: Callable[[Array], Array]) -> tuple[float, ...]:
    """Fit a polynomial in t² to an even function on |t| ≤ ½, highest coefficient first."""
    fitted = Chebyshev.interpolate(lambda square: function(np.sqrt(square)), 6, domain=[0, 0.25])
    return tuple(float(term) for term in fitted.convert(kind=Polynomial).coef[::-1])


_COSINE = _fit_even_polynomial(lambda turns: np.cos(2 * np.pi * turns))
_SINE = _fit_even_polynomial(lambda turns: np.sin(2 * np.pi * turns) / turns)


def mean_fourier_features(
    bags: Ragged, centre: Array, frequencies: Array, bandwidth: float
) -> Array:
    """Compute each bag's means of cos ω·(x − centre) and sin ω·(x − centre), for (F, d) ω.

    Returns an (n, at least 2F) array with frequency f in columns 2f and 2f + 1. Where points
    repeat, their features are computed once and looked up, which gives the same sums.
    """
    turns = frequencies / (2 * np.pi)
    groups = pack_lanes(turns)
    features = np.zeros((len(bags.offsets) - 1, len(groups) * WIDTH * 2))
    spectrum = centre, turns, groups, _FLOAT32_RADIUS * bandwidth
    for batch in batches(np.diff(bags.offsets), _BATCH):
        offsets = bags.offsets[batch.start : batch.stop + 1]
        rows = slice(offsets[0], offsets[-1])
        batch_bags = Ragged(bags.points[rows], offsets - offsets[0], bags.weights[rows])
        limit = min(len(batch_bags.points) // _MIN_REPEATS, _TABLE // features.shape[1])
        if found := find_support_up_to(batch_bags.points, limit):
            support, codes = found
            table = _tabulate_features(support, *spectrum)
            _add_tabulated_features(batch_bags, codes, table, features[batch])
        else:
            _add_computed_features(batch_bags, *spectrum, features[batch])
    return features


def sum_fourier_features(
    bags: Ragged, centre: Array, frequencies: Array, bandwidth: float, factors: Array
) -> Array:
    """Compute K weighted sums of each point's features, given its bag's (n, K, 2F) `factors`."""
    turns, (count, outputs, _) = frequencies / (2 * np.pi), factors.shape
    groups = pack_lanes(turns)
    scales = np.abs(factors).max(axis=2)  # The sums are in float32, whatever the target's units.
    padded = np.zeros((count, outputs, len(groups) * WIDTH * 2), np.float32)
    padded[:, :, : factors.shape[2]] = factors / np.where(scales > 0, scales, 1)[:, :, None]
    lanes = padded.reshape(count, outputs, -1, WIDTH, 2).transpose(0, 2, 1, 4, 3)
    sums = np.empty((len(bags.points), outputs))
    lanes = lanes.copy().reshape(count, len(groups), -1, WIDTH)
    _fill_sums(bags, centre, turns, groups, _FLOAT32_RADIUS * bandwidth, lanes, sums)
    sums *= np.repeat(scales, np.diff(bags.offsets), axis=0)
    return sums


def _tabulate_features(
    support: Array, centre: Array, turns: Array, groups: Array, radius: float
) -> Array:
    """Compute a (groups, 2S, WIDTH) table of the cosines and sines of S distinct points."""
    n_points, n_groups = len(support), len(groups)
    one_point_bags = Ragged(support, np.arange(n_points + 1), np.empty(0))
    features = np.zeros((n_points, n_groups * WIDTH * 2))
    _add_computed_features(one_point_bags, centre, turns, groups, radius, features)
    table = aligned_rows(features.size // WIDTH).reshape(n_groups, n_points, 2, WIDTH)
    table[:] = features.reshape(n_points, n_groups, WIDTH, 2).transpose(1, 0, 3, 2)
    return table.reshape(n_groups, -1, WIDTH)


@compiled
def _add_computed_features(
    bags: Ragged, centre: Array, turns: Array, groups: Array, radius: float, features: Array
) -> None:
    """Add each bag's mean features to `features`, computing them for every point.

    `turns` holds the frequencies divided by 2π, and `groups` the same packed into lanes. Points
    further than `radius` from the centre get their phases in float64.
    """
    points, offsets, weights = bags
    centred = np.empty((_STRIP, len(centre)), np.float32)
    phases, sums = np.empty((_STRIP, WIDTH), np.float32), np.empty((2, WIDTH), np.float32)
    fractions, distant = np.empty(_STRIP, np.float32), np.empty(_STRIP, np.int64)
    for bag in range(len(features)):
        mass = mass_of(weights, offsets[bag], offsets[bag + 1])
        for start in range(offsets[bag], offsets[bag + 1], _STRIP):
            count = min(_STRIP, offsets[bag + 1] - start)
            centre_points(points[start : start + count], centre, centred)
            n_distant = _find_distant(centred, count, radius, distant)
            for i in range(count):
                fractions[i] = weight_of(weights, start + i) / mass
            for group in range(len(groups)):
                project(centred, count, groups[group], phases)
                for i in distant[:n_distant]:
                    _compute_float64_phases(
                        points[start + i], centre, turns[group * WIDTH :], phases[i]
                    )
                cosines = sines = splat(0.0)
                for i in range(count):
                    cosine, sine = _cos_sin(load(phases, i))
                    cosines = cosines + splat(fractions[i]) * cosine
                    sines = sines + splat(fractions[i]) * sine
                _add_to_features(cosines, sines, sums, features, bag, group)


@compiled
def _fill_sums(
    bags: Ragged,
    centre: Array,
    turns: Array,
    groups: Array,
    radius: float,
    factors: Array,
    sums: Array,
) -> None:
    """Fill the (P, K) `sums`. Each bag, group and sum has `factors` of cosines, then of sines."""
    points, offsets, _ = bags
    outputs = sums.shape[1]
    centred, distant = np.empty((_STRIP, len(centre)), np.float32), np.empty(_STRIP, np.int64)
    phases, sines = np.empty((_STRIP, WIDTH), np.float32), np.empty((_STRIP, WIDTH), np.float32)
    totals = np.empty((outputs * _STRIP, WIDTH), np.float32)
    for bag in range(len(factors)):
        for start in range(offsets[bag], offsets[bag + 1], _STRIP):
            count = min(_STRIP, offsets[bag + 1] - start)
            centre_points(points[start : start + count], centre, centred)
            n_distant = _find_distant(centred, count, radius, distant)
            for row in range(len(totals)):
                store(totals, row, splat(0.0))
            for group in range(len(groups)):
                project(centred, count, groups[group], phases)
                for i in distant[:n_distant]:
                    _compute_float64_phases(
                        points[start + i], centre, turns[group * WIDTH :], phases[i]
                    )
                for i in range(count):
                    cosine, sine = _cos_sin(load(phases, i))
                    store(phases, i, cosine)
                    store(sines, i, sine)
                own = factors[bag, group]
                for output in range(outputs):
                    of_cosine, of_sine = load(own, 2 * output), load(own, 2 * output + 1)
                    for i in range(count):
                        term = of_cosine * load(phases, i) + of_sine * load(sines, i)
                        store(totals, output * _STRIP + i, load(totals, output * _STRIP + i) + term)
            for output in range(outputs):
                for i in range(count):
                    sums[start + i, output] = reduce_sum(load(totals, output * _STRIP + i))


@compiled
def _find_distant(centred: Array, count: int, radius: float, distant: Array) -> int:
    """List in `distant` those of the first `count` points beyond `radius`, and count them."""
    n_distant = 0
    for i in range(count):
        square = 0.0
        for k in range(centred.shape[1]):
            square += np.float64(centred[i, k]) ** 2
        distant[n_distant] = i
        n_distant += square > radius**2
    return n_distant


@compiled
def _add_tabulated_features(bags: Ragged, codes: Array, table: Array, features: Array) -> None:
    """Add each bag's mean features to `features`, looking them up by each point's code."""
    _, offsets, weights = bags
    fractions, sums = np.empty(_STRIP, np.float32), np.empty((2, WIDTH), np.float32)
    for bag in range(len(features)):
        mass = mass_of(weights, offsets[bag], offsets[bag + 1])
        for start in range(offsets[bag], offsets[bag + 1], _STRIP):
            strip = codes[start : min(start + _STRIP, offsets[bag + 1])]
            for i in range(len(strip)):
                fractions[i] = weight_of(weights, start + i) / mass
            for group in range(len(table)):
                group_table = table[group]
                cosines = sines = splat(0.0)
                for i in range(len(strip)):
                    cosines = cosines + splat(fractions[i]) * load(group_table, 2 * strip[i])
                    sines = sines + splat(fractions[i]) * load(group_table, 2 * strip[i] + 1)
                _add_to_features(cosines, sines, sums, features, bag, group)


@compiled
def _cos_sin(phase: Lanes) -> tuple[Lanes, Lanes]:
    """Compute the cosine and sine of 2π·`phase`, to float32 accuracy."""
    turn = phase - rint(phase)
    square = turn * turn
    cosine, sine = splat(_COSINE[0]), splat(_SINE[0])
    for term in range(1, len(_COSINE)):
        cosine = cosine * square + splat(_COSINE[term])
        sine = sine * square + splat(_SINE[term])
    return cosine, sine * turn


@compiled
def _compute_float64_phases(point: Array, centre: Array, turns: Array, phases: Array) -> None:
    """Fill `phases` for one point and the first WIDTH frequencies, reduced to [−½, ½] turns."""
    for lane in range(min(WIDTH, len(turns))):
        phase = 0.0
        for k in range(len(centre)):
            phase += (point[k] - centre[k]) * turns[lane, k]
        phases[lane] = phase - np.rint(phase)


@compiled
def _add_to_features(
    cosines: Lanes, sines: Lanes, sums: Array, features: Array, bag: int, group: int
) -> None:
    """Add one group's float32 sums to a bag's interleaved `features`, through the buffer `sums`."""
    store(sums, 0, cosines)
    store(sums, 1, sines)
    for lane in range(WIDTH):
        features[bag, 2 * (group * WIDTH + lane)] += sums[0, lane]
        features[bag, 2 * (group * WIDTH + lane) + 1] += sums[1, lane]
