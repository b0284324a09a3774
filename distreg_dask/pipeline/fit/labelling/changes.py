"""Whether the labelled bags, their labels or their covariates have changed materially.

Every limit has an allowance that shrinks with the number of bags, so that a few corrections to a
small study pass. docs/operations.md lists the limits.
"""

from collections.abc import Iterable
from functools import reduce
from operator import add

import numpy as np

from distreg_dask.artifacts.evidence import SeenBags
from distreg_dask.core.arrays import Array
from distreg_dask.core.column_statistics import BagStatistics
from distreg_dask.core.labels import as_text, is_given
from distreg_dask.core.scaling import covariates_as_points
from distreg_dask.core.table import positions, slices

# The limits on how many bags may be new, gone or newly labelled are never lower than this.
_FEWEST_BAGS = 8
_CORRECTED_VARIANCE = 0.1


def describe_turnover(then: SeenBags, now: SeenBags) -> str | None:
    """Describe the change if at least half of the bags are new or have other points.

    A bag that has only grown counts as unchanged until it has doubled. Each bag that has shrunk
    cancels that allowance for one grown bag, since points may have moved from one to the other.
    """
    old, new = _common_rows(then, now)
    before, after = then.bags["size"][old], now.bags["size"][new]
    grown = int(np.sum((before < after) & (after < 2 * before))) - int(np.sum(after < before))
    changed = len(now) - np.sum(then.bags["digest"][old] == now.bags["digest"][new]) - max(grown, 0)
    if changed < max(len(now) / 2, _FEWEST_BAGS):
        return None
    return f"{changed:,} of the {len(now):,} labelled bags are new or have other points"


def describe_removals(then: SeenBags, now: SeenBags) -> str | None:
    """Describe the change if most of the bags have been removed, or have lost their labels."""
    gone = len(then) - len(_common_rows(then, now)[0])
    if gone <= max(len(then) / 2, _FEWEST_BAGS):
        return None
    return f"{gone:,} of the {len(then):,} labelled bags are gone"


def describe_field_change(
    then: SeenBags, now: SeenBags, names: Iterable[str], role: str
) -> str | None:
    """Describe a material change in any of some targets or covariates, which `role` names."""
    old, new = _common_rows(then, now)
    for name in names:
        before, after = then.fields[name], now.fields[name]
        if object in (before.dtype, after.dtype):
            before, after = as_text(before), as_text(after)
        if corrected := _count_corrections(before[old], after[new]):
            return f"the {role} {name!r} has changed for {corrected:,} of {len(old):,} bags"
        if change := _distribution_change(name, before[is_given(before)], after[is_given(after)]):
            return f"the {role} {change}"
    return None


def _common_rows(then: SeenBags, now: SeenBags) -> tuple[Array, Array]:
    found = positions(now.bags["id"], then.bags["id"])
    return found[found >= 0], np.flatnonzero(found >= 0)


def _count_corrections(before: Array, after: Array) -> int:
    """Count the bags whose value differs, if the differences are large beside the variance."""
    given = is_given(before) & is_given(after)
    before, after = before[given], after[given]
    if not (count := int(np.sum(before != after))):
        return 0
    if before.dtype == object:
        # These are the mean squared change and the variance of the one-hot codes.
        shares = np.unique(after, return_counts=True)[1] / len(after)
        change, variance = 2 * count / len(after), 1 - shares @ shares
    else:
        # A new outlier must not count, since the choices are better without it.
        after = after.clip(before.min(), before.max())
        change, variance = np.mean(np.square(after - before)), after.var()
    return count * bool(change > (_CORRECTED_VARIANCE + 16 / len(after)) * variance)


def _distribution_change(name: str, before: Array, after: Array) -> str | None:
    if len(after) >= len(before) + max(len(before), _FEWEST_BAGS):
        return f"{name!r} is known for {len(after):,} bags, and was for {len(before):,}"
    levels = {name: tuple(np.unique(before))} if before.dtype == object else {}
    numeric = [] if levels else [name]

    def measure(values: Array) -> BagStatistics:
        """Measure all of some values or, if there are very many, a priority sample of them."""
        cuts = list(slices(len(values))) or [slice(0, 0)]
        return reduce(add, (measure_run(values[cut], cut.start) for cut in cuts))

    def measure_run(values: Array, first: int) -> BagStatistics:
        numbers = first + np.arange(len(values))
        if levels:
            bags = covariates_as_points({name: values}, numbers)
            return BagStatistics.of(bags, numbers, numeric, levels)
        column = values[:, None]
        return BagStatistics(numbers, np.ones(len(values)), column, 0 * column, column[:, :0])

    return measure(after).change_since(measure(before).summary(), numeric, list(levels))
