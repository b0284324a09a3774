"""Bags and labels that a Python caller holds, as a study in memory."""

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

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


def distinct(data: Any) -> BagArray:
    """Bags with distinct ids. Resampling repeats them, and then they go by position."""
    bags = as_bags(data)
    if len(set(bags.ids)) == len(bags):
        return bags
    return replace(bags, ids=np.arange(len(bags)).astype(str).astype(object))


def study_of(bags: BagArray) -> tuple[Run, Catalog]:
    """A run on a new study in memory that holds these bags, in order."""
    run = Run(MemoryStore(), ThreadExecutor())
    add_remove.add(run, expand([bags]), ReadOptions())
    return run, catalogs.load(run.store)


def labelled_study_of(bags: BagArray, columns: dict[str, Array]) -> Run:
    """The same, with these targets: columns of numbers or text, with a value for every bag."""
    _check(bags, columns)
    _warn_of_leaks(bags, columns)
    run, catalog = study_of(bags)
    roles = catalog.roles
    taken = {roles.bag, roles.weight, *roles.features, *roles.covariates}
    while not taken.isdisjoint(columns):  # Coordinates are often called x and y, too.
        columns = {f"{name}_": column for name, column in columns.items()}
    kinds = {
        name: "text" if column.dtype == object else "number" for name, column in columns.items()
    }
    schema = replace(catalog.roles, targets=tuple(columns), kinds={**catalog.roles.kinds, **kinds})
    catalogs.commit(
        run.store,
        fields.assign(replace(catalog, schema=schema), bags.ids, columns, erase=True),
        {},
    )
    return run


def target_names(y: Any, count: int) -> list[str]:
    """The labels' own names, if they have distinct ones."""
    names = list(getattr(y, "columns", [getattr(y, "name", None)]))
    if len(set(names)) == count and all(isinstance(name, str) and name for name in names):
        return names
    return ["y"] if count == 1 else [f"y{index + 1}" for index in range(count)]


def as_classes(labels: Array) -> Array:
    """Labels of any type, as the text that a study stores."""
    return (
        as_text(labels.astype(float))
        if labels.dtype.kind == "f"
        else labels.astype(str).astype(object)
    )


def typed_classes(classes: tuple[str, ...]) -> Array:
    """Stored classes, which are text, as the numbers or booleans that they spell exactly."""
    text = np.array(classes, object)
    if classes == ("False", "True"):
        return np.array([False, True])
    for kind in (np.int64, np.float64):
        with suppress(ValueError, OverflowError):
            if (as_classes(typed := text.astype(kind)) == text).all():
                return np.sort(typed)
    return text


def _check(bags: BagArray, columns: dict[str, Array]) -> None:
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
    """A long table often still holds its labels when it is made into bags."""
    firsts = bags.offsets[:-1]
    columns = dict(zip(bags.columns, bags.points[firsts].T, strict=False))
    columns |= {name: text.levels[text.codes[firsts]] for name, text in bags.categories.items()}
    for name, column in columns.items():
        for values in labels.values():
            mine = as_text(column) if values.dtype == object else column
            if (
                len(bags.points) > len(bags) > 2
                and np.array_equal(mine, values)
                and len(set(values)) > 1
            ):
                warnings.warn(
                    f"The feature {name!r} equals the labels, so the model will only copy it. "
                    f"Leave it out, as with Bags.from_frame(..., ignore={name!r}).",
                    DistregWarning,
                    stacklevel=5,
                )
