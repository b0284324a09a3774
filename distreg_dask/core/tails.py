"""A frozen, monotone transform of heavy-tailed columns, so that a few wild values set no scale.

Such a column x becomes asinh((x − mode) / cofactor), which is linear near the mode and logarithmic
far from it. The cofactor is the one under which the column is most nearly normal, by maximum
likelihood. The result is standardised, and is clipped a little beyond all but its wildest values.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array

_WILD_SHARE = 0.002  # At each end, this share of the values has no say in the transform.
_KURTOSIS = 20.0  # A normal column has 3, and an exponential one 9.
_INFLATION = 1.5  # The most by which the wild values may multiply the standard deviation.
_SPREAD_RATIO = 10.0  # The most that the deviation may be, over the interquartile range.
_MARGIN = 1.0  # In standard deviations.
_COFACTORS = 12
_FEW_LABELS, _WILD_LABEL_GAP = 3, 10.0


@dataclass(frozen=True, eq=False)
class TailTransform:
    """The transform of h columns. Each attribute has an entry for each of them.

    Attributes
    ----------
    columns : their positions among the numeric columns
    mode, cofactor : the parameters of the asinh
    mean, deviation : those of the result, by which it is standardised
    lowest, highest : the limits after that
    """

    columns: Array
    mode: Array
    cofactor: Array
    mean: Array
    deviation: Array
    lowest: Array
    highest: Array

    @classmethod
    def fit(cls, sample: Array, deviations: Array) -> TailTransform | None:
        """Fit the heavy-tailed columns of an (m, d) sample, or return None if there are none.

        `deviations` are those of all the values, whose wildest the sample may lack. NaN is skipped.
        """
        fitted = {}
        for index, column in enumerate(sample.T):
            values = np.sort(column[~np.isnan(column)])
            if wild := int(_WILD_SHARE * len(values)):
                values = values.clip(values[wild], values[-1 - wild])
            if len(values) and _is_heavy(values, deviations[index]):
                fitted[index] = _fit_column(values)
        return cls(np.array([*fitted]), *np.array([*fitted.values()]).T.copy()) if fitted else None

    def apply(self, numbers: Array) -> Array:
        """Return the (n, h) transformed columns of (n, d) numbers. NaN becomes their mean, 0."""
        with np.errstate(over="ignore"):  # An infinite result is clipped like any wild one.
            values = np.arcsinh((numbers[:, self.columns] - self.mode) / self.cofactor)
        values = ((values - self.mean) / self.deviation).clip(self.lowest, self.highest)
        values[np.isnan(values)] = 0
        transformed: Array = values
        return transformed


def clip_wild_labels(labels: Array) -> Array:
    """Move a few labels that lie ten times the width of the usual range outside it to that limit.

    There they still stand out, in case they are real. The range is taken over distinct values, so
    that a target that is mostly 0 keeps its other values.
    """
    known = labels[~np.isnan(labels)]
    distinct = np.unique(known)
    if not (trimmed := max(min(_FEW_LABELS, len(distinct) // 10), len(distinct) // 100)):
        return labels
    low, high = distinct[[trimmed, -1 - trimmed]]
    limits = low - _WILD_LABEL_GAP * (high - low), high + _WILD_LABEL_GAP * (high - low)
    are_few = np.sum(known != known.clip(*limits)) <= max(_FEW_LABELS, len(known) // 50)
    return labels.clip(*limits) if are_few else labels


def _is_heavy(values: Array, deviation_of_all: float) -> bool:
    """Return whether a few values would set the scale of a column, given its sorted sample."""
    deviation = values.std()
    if not deviation > 1e-12 * np.abs(values).max():
        return False
    if deviation_of_all > _INFLATION * deviation:
        return True
    if np.count_nonzero(np.diff(values)) == 1:  # No transform changes the shape of two values.
        return False
    quartile_range = values[3 * len(values) // 4] - values[len(values) // 4]
    kurtosis = np.mean(np.square(np.square((values - values.mean()) / deviation)))
    return bool(kurtosis > _KURTOSIS or 0 < _SPREAD_RATIO * quartile_range < deviation)


def _fit_column(values: Array) -> tuple[float, ...]:
    """Return the attributes of `TailTransform`, from `mode` on, for a column's sorted sample."""
    tenth = max(1, len(values) // 10)
    widths = values[tenth:] - values[:-tenth]
    mode = values[np.argmin(widths) + tenth // 2]
    # With ties the likelihood grows without limit as the cofactor shrinks, so it has a floor.
    cofactors = np.geomspace(widths[widths > 0].min() / 2, 4 * np.ptp(values), _COFACTORS)
    gaps = values - mode
    results = np.arcsinh(gaps / cofactors[:, None])
    log_slopes = -np.log(np.hypot(gaps, cofactors[:, None])).mean(axis=1)
    best = np.argmax(log_slopes - np.log(results.std(axis=1)))
    mean, deviation = results[best].mean(), results[best].std()
    lowest, highest = (results[best, [0, -1]] - mean) / deviation
    return mode, cofactors[best], mean, deviation, lowest - _MARGIN, highest + _MARGIN
