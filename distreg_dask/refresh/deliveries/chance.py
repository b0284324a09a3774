"""How likely rows of one bag are to be equal by chance, and not because a file repeats another."""

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.readers.grouping.digests import combine_hashes

_MIN_ROW_ENTROPY = 20.0  # In nats. Rows that carry this much do not recur by chance.
_NEGLIGIBLE = 1e-30
_FEW_EDITS = 10


def is_precise(bags: BagArray) -> Array:
    """Return the mask of rows that have too many digits or columns to recur by chance."""
    step = max(1, len(bags.points) // 4096)
    columns = [*bags.points[::step].T, *(c.codes[::step] for c in bags.categories.values())]
    shares = (np.unique(column, return_counts=True)[1] / len(column) for column in columns)
    if sum(-np.log(np.sum(share**2)) for share in shares) >= _MIN_ROW_ENTROPY:
        return np.ones(len(bags.points), bool)
    return np.asarray(has_many_digits(bags.points).any(axis=1))


def has_many_digits(values: Array) -> Array:
    """Return the mask of numbers that have more than three decimals, also if they are float32."""
    with np.errstate(invalid="ignore"):
        many: Array = np.abs(values - np.round(values, 3)) > 3e-7 * np.abs(values)
    return many


def chance_of_equal_rows(parts: BagArray, bag: Array, row_keys: Array) -> float:
    """Estimate the chance that two independent rows of one bag are equal.

    `bag` and `row_keys` have each row's bag, and a hash of that with its cells. Digits alone can
    deceive: a station's latitude is in all its rows, and the logarithm of a count is still a count.
    So each column is judged by how often it agrees between rows that are no copies of each other.
    """
    copies, in_bag = _count_equal_pairs(row_keys), _count_equal_pairs(bag)
    across_bags = len(bag) * (len(bag) - 1) / 2 - in_bag
    weights = [] if parts.weights is None else [parts.weights]
    chance = 1.0
    for column in (*parts.points.T, *weights, *(c.codes for c in parts.categories.values())):
        codes = np.unique(column, return_inverse=True)[1].astype(np.uint64)
        agreeing = _count_equal_pairs(combine_hashes(codes, bag.astype(np.uint64)))
        across = (_count_equal_pairs(codes) - agreeing) / max(across_bags, 1)
        within = (agreeing - copies) / max(in_bag - copies, 1)
        if within < 0.5 and agreeing - copies <= copies + _FEW_EDITS:
            within = 0  # These may be copies in which another cell was corrected.
        chance *= max(within, across, _chance_from_rounding(column))
        if chance < _NEGLIGIBLE:
            break
    return chance


def at_common_precision(parts: BagArray) -> Array:
    """Return the points, with each column that some part has as float32 rounded to that."""
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = parts.points.astype(np.float32).astype(parts.points.dtype)
        # Integers and halves are float32 numbers too, but do not fill its digits.
        filled = (narrow == parts.points) & (narrow * 256 % 1 > 0)
    starts = parts.offsets[:-1]
    exact = np.logical_and.reduceat((narrow == parts.points) | np.isnan(narrow), starts)
    was_narrowed = (exact & np.logical_or.reduceat(filled, starts)).any(axis=0)
    return np.where(was_narrowed, narrow, parts.points)


def _chance_from_rounding(column: Array) -> float:
    """Return the chance that two normal numbers with a column's spread and digits are equal."""
    values = column[np.isfinite(column)][:4096].astype(float)
    if not len(values) or not (spread := values.std()):
        return 1.0 if np.ptp(np.nan_to_num(column)) == 0 else 0.0
    with np.errstate(over="ignore"):
        precision = 1.2e-7 if (values.astype(np.float32) == values).all() else 2.3e-16
    for decimals in range(16):
        if np.allclose(values, values.round(decimals), precision, 0):
            return float(min(1, 10.0**-decimals / (2 * np.sqrt(np.pi) * spread)))
    return float(min(1, precision * np.abs(values).mean() / spread))


def _count_equal_pairs(keys: Array) -> float:
    counts = np.unique(keys, return_counts=True)[1].astype(float)
    return float(np.sum(counts * (counts - 1)) / 2)
