"""The groups, the weights and the times of a study's labelled bags."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Design, Labels, as_text, merge_groups, periods, target_columns
from distreg_dask.core.table import factorize, pick
from distreg_dask.errors import InputError, counted, listing, suggestion
from distreg_dask.readers.grouping.parts import latest

# More bags with the same points are a common kind of bag, which new bags will repeat too.
MOST_TWINS = 5
_FEWEST_PERIODS, _MOST_PERIODS = 10, 64


def with_design(
    labels: Labels, catalog: Catalog, class_weight: str | Mapping[str, float] | None
) -> Labels:
    """Give the labels their bags' design. A bag of weight 0 loses its labels."""
    bag_weights = weights = _bag_weights(catalog, labels.labelled)
    if bag_weights is not None:
        labels = labels.without_labels(bag_weights == 0)
        for target, columns in target_columns(labels.targets):
            if np.sum(~np.isnan(labels.matrix[:, columns.start])) < 2:
                raise InputError(
                    f"Fewer than 2 bags with a value of {target.name!r} have a weight above 0. "
                    f"Check the column {catalog.roles.bag_weight!r}."
                )
        # The solvers want a positive weight for every bag, though they use only the labelled ones'.
        labelled = labels.labelled
        bag_weights = weights = np.where(labelled, bag_weights, bag_weights[labelled].mean())
    if class_weight:
        weights = _with_class_weights(labels, bag_weights, class_weight)
    times = _times(catalog, labels.labelled)
    if times is None or catalog.roles.group:
        groups = _groups(catalog, labels.labelled)
    else:
        groups = by_period(times, labels.labelled)
    return replace(labels, design=Design(groups, weights, bag_weights, times))


def by_period(times: Array, rows: Array | slice = slice(None)) -> Array | None:
    """Group the bags at some `rows` by period, since those that are near in time are alike."""
    numbers = np.zeros(len(times), np.int64)
    numbers[rows] = periods(times[rows], _MOST_PERIODS)
    return numbers if numbers.max() + 1 >= _FEWEST_PERIODS else None


def twins(catalog: Catalog, labelled: Array) -> Array | None:
    """Number the bags, so that a few labelled ones with the same points share a number."""
    digests = pick(catalog.bags["digest"][:, 0], labelled)
    ordered = np.sort(digests)
    repeated, extra = np.unique(ordered[1:][ordered[1:] == ordered[:-1]], return_counts=True)
    repeated = repeated[extra < min(MOST_TWINS, len(digests) // 2)]
    if not len(repeated):
        return None
    rows, numbers = np.flatnonzero(labelled)[np.isin(digests, repeated)], np.arange(len(catalog))
    _, first, alike = np.unique(
        catalog.bags["digest"][rows, 0], return_index=True, return_inverse=True
    )
    numbers[rows] = rows[first][alike]
    return numbers


def _groups(catalog: Catalog, labelled: Array) -> Array | None:
    if (name := catalog.roles.group) is None:
        return twins(catalog, labelled)
    values = as_text(catalog.fields[name])
    _refuse(catalog, labelled & (values == ""), f"The group {name!r} is missing")
    groups = merge_groups(factorize(values)[1], twins(catalog, labelled))
    assert groups is not None
    if not np.ptp(groups[labelled]):
        raise InputError(
            f"All the labelled bags are in one group of {name!r}, or are joined into one by bags "
            "with the same points, so none can be held out. Add bags of other groups."
        )
    return groups


def _times(catalog: Catalog, labelled: Array) -> Array | None:
    """Return the bags' times, unless all have the same. A copy gets its original's time."""
    if (name := catalog.roles.time) is None:
        return None
    times = catalog.fields[name]
    _refuse(catalog, labelled & np.isnan(times), f"The time {name!r} is missing")
    if (copies := twins(catalog, labelled)) is not None:
        times = -latest(-times, copies, len(times))[copies]
    return times if np.ptp(times[labelled]) else None


def _bag_weights(catalog: Catalog, labelled: Array) -> Array | None:
    if (name := catalog.roles.bag_weight) is None:
        return None
    weights = catalog.fields[name]
    if weights.dtype == object:
        raise InputError(f"The bags' weight {name!r} holds text. Name another with --bag-weight.")
    _refuse(catalog, labelled & ~(weights >= 0), f"The weight {name!r} is missing or negative")
    return weights


def _with_class_weights(
    labels: Labels, bag_weights: Array | None, asked: str | Mapping[str, float]
) -> Array:
    """Multiply the bags' weights by those of their classes, in every target that has classes."""
    known = [name for target in labels.targets for name in target.classes]
    if not known:
        raise InputError(
            "--class-weight needs a target with classes. If the numbers stand for classes, give "
            "--task classify."
        )
    for name in () if isinstance(asked, str) else asked.keys() - set(known):
        raise InputError(
            f"regression.class_weight names {name!r}, which is not a class. "
            f"{suggestion(name, known)}"
        )
    plain = weights = np.ones(len(labels.matrix)) if bag_weights is None else bag_weights
    for target, columns in target_columns(labels.targets):
        if target.classes:
            one_hot = labels.matrix[:, columns]
            totals = plain @ np.nan_to_num(one_hot)
            if isinstance(asked, str):
                factors = totals[totals > 0].mean() / np.where(totals > 0, totals, 1)
            else:
                factors = np.array([asked.get(name, 1.0) for name in target.classes])
            weights = weights * np.nan_to_num(one_hot @ factors, nan=1.0)
    return weights


def _refuse(catalog: Catalog, is_bad: Array, fault: str) -> None:
    if len(ids := catalog.ids[is_bad]):
        raise InputError(
            f"{fault} for {counted(len(ids), 'labelled bag')} ({listing(ids)}). Give each a value, "
            "with `distreg add --targets`."
        )
