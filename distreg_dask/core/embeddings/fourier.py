"""Weighted means of cosines and sines over bags, without ever storing them per point."""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from distreg_dask.core.arrays import Array, batches
from distreg_dask.core.hilbert.support import shared_support
from distreg_dask.core.jit import compiled
from distreg_dask.core.simd.intrinsics import (
    WIDTH,
    Lanes,
    centre_points,
    in_lanes,
    lane_rows,
    load,
    nearest,
    project,
    splat,
    store,
)
from distreg_dask.core.simd.ragged import Ragged, mass_of, weight_of

_STRIP = 64  # Points summed in float32 before the sum moves to float64.
_REACH = 64.0  # In bandwidths from the centre. Further out, phases need float64.
_BATCH = 2**20  # Points searched for repeats at a time.
_TABLE = 2**22  # The most waves that are tabulated for repeated points.
_REPEATS = 4  # A table pays once points recur this often.


def _series(function: Callable[[Array], Array]) -> tuple[float, ...]:
    """The coefficients, highest first, of an even function of t as a series in t², |t| ≤ ½."""
    fitted = Chebyshev.interpolate(lambda square: function(np.sqrt(square)), 6, domain=[0, 0.25])
    return tuple(float(term) for term in fitted.convert(kind=Polynomial).coef[::-1])


_COSINE = _series(lambda turns: np.cos(2 * np.pi * turns))
_SINE = _series(lambda turns: np.sin(2 * np.pi * turns) / turns)


def mean_waves(bags: Ragged, centre: Array, frequencies: Array, bandwidth: float) -> Array:
    """Each bag's mean of cos ω·(x − centre) and sin ω·(x − centre), for (F, d) frequencies ω.

    Returns an (n, at least 2F) array with frequency f in columns 2f and 2f + 1. Where points
    repeat, their waves are computed once; the sums are the same either way.
    """
    turns = frequencies / (2 * np.pi)
    groups = in_lanes(turns)
    waves = np.zeros((len(bags.offsets) - 1, len(groups) * WIDTH * 2))
    spectrum = centre, turns, groups, _REACH * bandwidth
    for batch in batches(np.diff(bags.offsets), _BATCH):
        offsets = bags.offsets[batch.start : batch.stop + 1]
        rows = slice(offsets[0], offsets[-1])
        some = Ragged(bags.points[rows], offsets - offsets[0], bags.weights[rows])
        limit = min(len(some.points) // _REPEATS, _TABLE // waves.shape[1])
        if found := shared_support(some.points, limit):
            support, codes = found
            alone = np.zeros((len(support), waves.shape[1]))
            _add_computed(
                Ragged(support, np.arange(len(support) + 1), np.empty(0)), *spectrum, alone
            )
            table = lane_rows(alone.size // WIDTH).reshape(len(groups), len(support), 2, WIDTH)
            table[:] = alone.reshape(len(support), len(groups), WIDTH, 2).transpose(1, 0, 3, 2)
            _add_tabulated(some, codes, table.reshape(len(groups), -1, WIDTH), waves[batch])
        else:
            _add_computed(some, *spectrum, waves[batch])
    return waves


@compiled
def _add_computed(
    bags: Ragged, centre: Array, turns: Array, groups: Array, reach: float, waves: Array
) -> None:
    points, offsets, weights = bags
    centred = np.empty((_STRIP, len(centre)), np.float32)
    phases, sums = np.empty((_STRIP, WIDTH), np.float32), np.empty((2, WIDTH), np.float32)
    shares, distant = np.empty(_STRIP, np.float32), np.empty(_STRIP, np.int64)
    for bag in range(len(waves)):
        mass = mass_of(weights, offsets[bag], offsets[bag + 1])
        for start in range(offsets[bag], offsets[bag + 1], _STRIP):
            count, n_distant = min(_STRIP, offsets[bag + 1] - start), 0
            centre_points(points[start : start + count], centre, centred)
            for i in range(count):
                shares[i] = weight_of(weights, start + i) / mass
                square = 0.0
                for k in range(len(centre)):
                    square += np.float64(centred[i, k]) ** 2
                distant[n_distant] = i
                n_distant += square > reach**2
            for group in range(len(groups)):
                project(centred, count, groups[group], phases)
                for i in distant[:n_distant]:
                    _precise_phases(points[start + i], centre, turns[group * WIDTH :], phases[i])
                cosines = sines = splat(0.0)
                for i in range(count):
                    cosine, sine = _wave(load(phases, i))
                    cosines = cosines + splat(shares[i]) * cosine
                    sines = sines + splat(shares[i]) * sine
                _deposit(cosines, sines, sums, waves, bag, group)


@compiled
def _add_tabulated(bags: Ragged, codes: Array, table: Array, waves: Array) -> None:
    _, offsets, weights = bags
    shares, sums = np.empty(_STRIP, np.float32), np.empty((2, WIDTH), np.float32)
    for bag in range(len(waves)):
        mass = mass_of(weights, offsets[bag], offsets[bag + 1])
        for start in range(offsets[bag], offsets[bag + 1], _STRIP):
            strip = codes[start : min(start + _STRIP, offsets[bag + 1])]
            for i in range(len(strip)):
                shares[i] = weight_of(weights, start + i) / mass
            for group in range(len(table)):
                known = table[group]
                cosines = sines = splat(0.0)
                for i in range(len(strip)):
                    cosines = cosines + splat(shares[i]) * load(known, 2 * strip[i])
                    sines = sines + splat(shares[i]) * load(known, 2 * strip[i] + 1)
                _deposit(cosines, sines, sums, waves, bag, group)


@compiled
def _wave(phase: Lanes) -> tuple[Lanes, Lanes]:
    """The cosine and sine of a phase in turns, to float32 rounding."""
    turn = phase - nearest(phase)
    square = turn * turn
    cosine, sine = splat(_COSINE[0]), splat(_SINE[0])
    for term in range(1, len(_COSINE)):
        cosine = cosine * square + splat(_COSINE[term])
        sine = sine * square + splat(_SINE[term])
    return cosine, sine * turn


@compiled
def _precise_phases(point: Array, centre: Array, turns: Array, phases: Array) -> None:
    for lane in range(min(WIDTH, len(turns))):
        phase = 0.0
        for k in range(len(centre)):
            phase += (point[k] - centre[k]) * turns[lane, k]
        phases[lane] = phase - np.rint(phase)


@compiled
def _deposit(cosines: Lanes, sines: Lanes, sums: Array, waves: Array, bag: int, group: int) -> None:
    store(sums, 0, cosines)
    store(sums, 1, sines)
    for lane in range(WIDTH):
        waves[bag, 2 * (group * WIDTH + lane)] += sums[0, lane]
        waves[bag, 2 * (group * WIDTH + lane) + 1] += sums[1, lane]
