"""Telling rows that were corrected from other rows of the same bags."""

import numpy as np

from distreg_dask.core.arrays import Array, batches, ranges
from distreg_dask.refresh.deliveries.chance import has_many_digits
from distreg_dask.refresh.deliveries.pool import PartPool

_SAMPLED_ROWS = 100_000
_MIN_STEPS = 10  # Fewer steps from row to row could be correlated by chance.
_MIN_CHANGES = 7  # Rows that change less often could be equal, but for one, by chance.
_MIN_CORRELATION = 0.99
_MIN_KAPPA = 0.8


def columns_agree(pool: PartPool, old: Array, new: Array) -> bool:
    """Return whether each `new` part repeats the `old` one beside it row by row, but for edits.

    That is so if it begins with the same rows but one, or if every column that varies in both has
    nearly the same values, or the same ones in other units. Steps from row to row are compared,
    since sorted or seasonal columns look alike in any two files.
    """
    sizes = np.minimum(pool.table["size"][old], pool.table["size"][new])
    sample = next(
        batches(np.maximum(pool.table["size"][old], pool.table["size"][new]), _SAMPLED_ROWS)
    )
    before, after = (
        bags.regroup(ranges(bags.offsets[:-1], sizes[sample]), sizes[sample], slice(None))
        for bags in (pool.read(old[sample]), pool.read(new[sample]))
    )
    rows, later_rows = pool.row_hashes(before), pool.row_hashes(after)
    may_differ = 1 if np.sum(rows[1:] != rows[:-1]) >= _MIN_CHANGES else 0
    if np.sum(rows != later_rows) <= may_differ:
        return True
    within = np.ones(len(before.points), bool)
    within[before.offsets[:-1]] = False
    if within.sum() < _MIN_STEPS:
        return False

    verdicts = []
    for one, other in zip(before.points.T, after.points.T, strict=True):
        steps = np.diff(np.array([one, other], float), prepend=0)[:, within]
        steps = steps[:, np.isfinite(steps).all(axis=0)]
        if (
            steps.size
            and steps.std(axis=1).all()
            and not _repeats_in_every_bag(one, before.offsets)
        ):
            correlated = abs(np.corrcoef(steps)[0, 1]) >= _MIN_CORRELATION
            verdicts.append(correlated or _kappa(one, other) >= _MIN_KAPPA)
    for name in pool.catalog.roles.categorical:
        one, other = (c.levels[c.codes] for c in (before.categories[name], after.categories[name]))
        if len(set(one)) > 1 and not _repeats_in_every_bag(one, before.offsets):
            verdicts.append(_kappa(one, other) >= _MIN_KAPPA)
    return bool(verdicts) and all(verdicts)


def rows_were_edited(pool: PartPool, old: int, new: list[int]) -> bool:
    """Return whether the rows of an `old` part that some `new` ones lack are there, corrected.

    The other reading is that the files overlap, as two windows of time do. A corrected row keeps
    its place among its neighbours, or some of its cells.
    """
    bags = pool.read(np.array([old, *new]))
    hashes, size = pool.row_hashes(bags), int(bags.sizes[0])
    before, after = hashes[:size], hashes[size:]
    if len(after) >= size and np.mean(before == after[:size]) >= 0.5:
        return True
    lost, gained = (
        bags.points[:size][~np.isin(before, after)],
        bags.points[size:][~np.isin(after, before)],
    )
    kept_cells = [np.isin(one, other) for one, other in zip(lost.T, gained.T, strict=True)]
    survives = (np.reshape(kept_cells, lost.T.shape).T & has_many_digits(lost)).any(axis=1)
    return bool(len(lost) <= len(gained) and survives.all())


def _repeats_in_every_bag(column: Array, offsets: Array) -> bool:
    """Return whether a column is the same in all bags, as an hour of the day or a channel is."""
    starts = column[offsets[:-1, None] + np.arange(np.diff(offsets).min())]
    return len(starts) > 1 and starts.shape[1] > 1 and bool((starts == starts[0]).all())


def _kappa(one: Array, other: Array) -> float:
    """Return Cohen's κ: the share of equal cells, beyond the share that chance would give."""
    shares = np.unique(one, return_counts=True)[1] / len(one)
    chance = float(np.sum(shares**2))
    return (float(np.mean(one == other)) - chance) / (1 - chance)
