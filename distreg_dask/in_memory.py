"""Turning the bags and labels that an estimator is given into a study in memory."""

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from distreg_dask.artifacts import catalogs
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.labels import as_text, is_given
from distreg_dask.errors import DistregWarning, InputError, counted
from distreg_dask.pipeline.ingest import add_remove, fields
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import ReadOptions, as_bags, expand
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_storage import MemoryStore


def with_distinct_ids(data: Any) -> BagArray:
    """Convert `data` to bags. If ids repeat, as after resampling, number the bags instead."""
    bags = as_bags(data)
    if len(set(bags.ids)) == len(bags):
        return bags
    return replace(bags, ids=np.arange(len(bags)).astype(str).astype(object))


def make_study(bags: BagArray) -> tuple[Run, Catalog]:
    """Put the bags, in order, into a new study in memory. Return a run on it, and its catalog."""
    run = Run(MemoryStore(), ThreadExecutor())
    add_remove.add(run, expand([bags]), ReadOptions())
    return run, catalogs.load(run.store)


def make_labelled_study(
    bags: BagArray, columns: dict[str, Array], groups: Any = None, weights: Any = None
) -> Run:
    """Put the bags and their labels into a new study in memory, and return a run on it.

    `columns` maps each target's name to an array of numbers or text, with a label for every bag.
    `groups` and `weights` have a value for every bag too.
    """
    _check_labels(bags, columns)
    _warn_of_leaks(bags, columns)
    design = _design_columns(bags, groups, weights)
    run, catalog = make_study(bags)
    roles = catalog.roles
    taken = {roles.bag, roles.weight, *roles.features, *roles.covariates}
    # A target's name may clash with a feature's, since coordinates are often called x and y.
    while not taken.isdisjoint(columns):
        columns = {f"{name}_": column for name, column in columns.items()}
    targets, names = tuple(columns), {}
    for role, column in design.items():
        names[role] = role
        while names[role] in {*taken, *columns}:
            names[role] += "_"
        columns = {**columns, names[role]: column}
    kinds = {
        name: "text" if column.dtype == object else "number" for name, column in columns.items()
    }
    schema = replace(roles, targets=targets, kinds={**roles.kinds, **kinds})
    schema = replace(schema, group=names.get("group"), bag_weight=names.get("bag_weight"))
    catalogs.commit(
        run.store,
        fields.assign(replace(catalog, schema=schema), bags.ids, columns, erase=True),
        {},
    )
    return run


def target_names(y: Any, count: int) -> list[str]:
    """Name the `count` targets after the columns of `y`, or else ``y`` or ``y1``, ``y2``, …."""
    names = list(getattr(y, "columns", [getattr(y, "name", None)]))
    if len(set(names)) == count and all(isinstance(name, str) and name for name in names):
        return names
    return ["y"] if count == 1 else [f"y{index + 1}" for index in range(count)]


def classes_as_text(labels: Array) -> Array:
    """Convert class labels of any type to the text that a study stores."""
    return (
        as_text(labels.astype(float))
        if labels.dtype.kind == "f"
        else labels.astype(str).astype(object)
    )


def parse_classes(classes: tuple[str, ...]) -> Array:
    """Convert stored classes back to booleans or numbers, if that is exactly what they spell."""
    text = np.array(classes, object)
    if classes == ("False", "True"):
        return np.array([False, True])
    for kind in (np.int64, np.float64):
        with suppress(ValueError, OverflowError):
            if (classes_as_text(typed := text.astype(kind)) == text).all():
                return np.sort(typed)
    return text


def _design_columns(bags: BagArray, groups: Any, weights: Any) -> dict[str, Array]:
    """Check `groups` and `weights`, and return those that are given under their roles' names."""
    columns = {}
    for name, given in (("groups", groups), ("sample_weight", weights)):
        if given is not None and np.shape(given) != (len(bags),):
            raise InputError(
                f"{name} has shape {np.shape(given)}. Give a value for each of the "
                f"{counted(len(bags), 'bag')}."
            )
    if groups is not None:
        if (codes := pd.factorize(np.asarray(groups))[0]).min() < 0:
            raise InputError(f"groups is missing for bag {bags.ids[codes.argmin()]!r}. Give one.")
        columns["group"] = codes.astype(str).astype(object)
    if weights is not None:
        numbers = pd.to_numeric(np.asarray(weights), errors="coerce").astype(np.float64)
        if (bad := ~(np.isfinite(numbers) & (numbers >= 0))).any():
            raise InputError(
                f"sample_weight is {np.asarray(weights)[bad].tolist()[0]!r} for bag "
                f"{bags.ids[bad][0]!r}. Give a number, 0 or more."
            )
        columns["bag_weight"] = numbers
    return columns


def _check_labels(bags: BagArray, columns: dict[str, Array]) -> None:
    for name, column in columns.items():
        if len(column) != len(bags):
            raise InputError(
                f"There are {counted(len(bags), 'bag')} but {counted(len(column), 'label')}."
            )
        bad = ~is_given(column) if column.dtype == object else ~np.isfinite(column)
        if bad.any():
            raise InputError(
                f"{name} is missing or not finite for bag {bags.ids[bad][0]!r}. Give it a "
                "value, or leave the bag out."
            )


def _warn_of_leaks(bags: BagArray, labels: dict[str, Array]) -> None:
    """Warn if a feature equals the labels, as when a table's target column was left in it."""
    first_points = bags.offsets[:-1]
    columns = dict(zip(bags.columns, bags.points[first_points].T, strict=False))
    columns |= {
        name: text.levels[text.codes[first_points]] for name, text in bags.categories.items()
    }
    for name, column in columns.items():
        for values in labels.values():
            feature = as_text(column) if values.dtype == object else column
            if (
                len(bags.points) > len(bags) > 2
                and np.array_equal(feature, values)
                and len(set(values)) > 1
            ):
                warnings.warn(
                    f"The feature {name!r} equals the labels, so the model will only copy it. "
                    f"Leave it out, as with Bags.from_frame(..., ignore={name!r}).",
                    DistregWarning,
                    stacklevel=5,
                )
