"""A column with one value per bag, whether it is a field or was stored with the points."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from distreg_dask.artifacts import shards
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray, Categorical
from distreg_dask.core.labels import as_text, is_given
from distreg_dask.core.table import Table
from distreg_dask.errors import InputError, listing, suggestion
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import Schema
from distreg_storage import Store


def bag_column(run: Run, catalog: Catalog, name: str) -> Array:
    """Return each bag's value of a field, or of a column of the points, as text."""
    return (
        as_text(catalog.fields[name]) if name in catalog.fields else _of_points(run, catalog, name)
    )


def with_design_columns(run: Run, catalog: Catalog, before: Schema) -> Catalog:
    """Complete any column that has just become that of the groups, the bags' weights or the times.

    Bags that came earlier may have it among the stored columns of their points.
    """
    roles, bags = catalog.roles, Table(catalog.bags)
    for name in set(roles.design) - set(before.design):
        values = catalog.fields[name]
        given = is_given(values)
        is_stored = name in (*roles.extras, *roles.features)
        if len(catalog) and (not given.any() or (is_stored and not given.all())):
            stored = _of_points(run, catalog, name)
            stored = _as_times(catalog, stored) if name == roles.time else stored
            values = np.where(given, as_text(values), as_text(stored))
        try:
            is_number = roles.kinds[name] == "number"
            values = _as_numbers(values) if is_number else as_text(values)
        except ValueError:
            raise InputError(f"--bag-weight {name} holds text. Give a column of numbers.") from None
        bags[f"field:{name}"] = values
    return replace(catalog, bags=bags)


def with_times_read(catalog: Catalog, before: Schema) -> Catalog:
    """Convert a field that has just become the time, before any new values join it."""
    column = f"field:{catalog.roles.time}"
    if before.time is not None or column not in catalog.bags:
        return catalog
    times = _as_times(catalog, as_text(catalog.bags[column]))
    return replace(catalog, bags=Table(catalog.bags | {column: times}))


def constant_columns(
    run: Run, catalog: Catalog, catalog_rows: Array, names: Sequence[str]
) -> Table:
    """Return those of some text columns of the points that vary within none of some bags."""
    bags = shards.read(run.store, catalog, catalog_rows)
    found = {name: _extremes(bags, name) for name in names if name in bags.categories}
    return Table({name: low for name, (low, high) in found.items() if (low == high).all()})


def _as_times(catalog: Catalog, texts: Array) -> Array:
    times = catalog.roles.clock.parse(texts)
    for row in np.flatnonzero(np.isnan(times) & (texts != ""))[:1]:
        raise InputError(
            f"--time {catalog.roles.time}: bag {catalog.ids[row]!r} has {texts[row]!r:.60}, which "
            "is not a time in the ISO form. Say how it is written with --time-format."
        )
    return times


def _as_numbers(values: Array) -> Array:
    return np.where(is_given(values), values, np.nan).astype(np.float64)


def _of_points(run: Run, catalog: Catalog, name: str) -> Array:
    schema = catalog.roles
    if name not in (*schema.extras, *schema.features):
        fields = [known for known, values in catalog.fields.items() if is_given(values).any()]
        advice = suggestion(name, [*fields, *schema.extras, *schema.features])
        raise InputError(
            f"The study keeps no column {name!r}. {advice} A --targets table can bring in a new "
            "one, beside the targets."
        )
    values, selections = (
        np.empty(len(catalog), object),
        shards.select(catalog, np.arange(len(catalog))),
    )
    work, costs = partial(_shared_values, run.store, name), [each.points for each in selections]
    for selection, part in zip(
        selections, run.map(f"Reading {name}", work, selections, costs), strict=True
    ):
        values[selection.catalog_rows] = part
    return values


def _shared_values(store: Store, name: str, selection: shards.Selection) -> Array:
    bags = selection.read(store)
    low, high = _extremes(bags, name)
    for bag in np.flatnonzero(low != high)[:1]:
        raise InputError(
            f"{name!r} varies within bag {bags.ids[bag]!r} ({listing([low[bag], high[bag]])}), and "
            "a bag is held out whole. Choose a column with one value per bag."
        )
    return low


def _extremes(bags: BagArray, name: str) -> tuple[Array, Array]:
    """Return two of each bag's values of a column, which differ if any do. Blanks do not count."""
    column = bags.categories.get(name)
    if column is None:
        numbers, codes = np.unique(bags.points[:, bags.columns.index(name)], return_inverse=True)
        column = Categorical(codes, as_text(numbers.astype(np.float64)))
    given, starts = (column.levels != "")[column.codes], bags.offsets[:-1]
    low = np.minimum.reduceat(np.where(given, column.codes, len(column.levels)), starts)
    high = np.maximum.reduceat(np.where(given, column.codes, -1), starts)
    levels = np.append(column.levels, "")
    return levels[low], levels[high]
