"""Targets, covariates and other columns with a value per bag, which live in the catalog."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import as_text, is_given
from distreg_dask.core.table import Table, blank, is_every_row, pick, positions
from distreg_dask.errors import InputError
from distreg_dask.pipeline.ingest.change_plan import FileRefused
from distreg_dask.readers import Parts, Schema
from distreg_dask.readers.grouping.parts import latest


def by_bag(
    parts: Parts, chosen: Array, bags: Array, count: int, schema: Schema, names: Array
) -> Table:
    """Return the one value of each field among the `chosen` parts, whose `bags` are < `count`.

    `names` are the files' names. Aggregated fields are left to `aggregated`.
    """
    columns = Table()
    for name, values in parts.fields.items():
        if name in schema.aggregates:
            continue
        if is_every_row(chosen, len(parts)) and is_every_row(bags, count):
            columns[name] = values
            continue
        given = is_given(values[chosen])
        rows, owners = chosen[given], bags[given]
        columns[name] = blank(values, count)
        columns[name][owners[::-1]] = values[rows[::-1]]
        for clash in np.flatnonzero(columns[name][owners] != values[rows])[:1]:
            first, second = rows[owners == owners[clash]][0], rows[clash]
            raise FileRefused(
                f"{name!r} varies within bag {parts.ids[second]!r}: it is {values[first]} in "
                f"{names[parts.source[first]]} and {values[second]} in "
                f"{names[parts.source[second]]}. Make them agree, or use --aggregate mean.",
                int(parts.source[second]),
                int(parts.source[first]),
            )
    return columns


def aggregated(catalog: Catalog) -> Table:
    """Return, over each bag's parts, the mean of each aggregated target and the latest time."""
    parts, found = catalog.parts, Table()
    if not (columns := [column for column in parts if ":" in column]):
        return found
    owners = np.searchsorted(catalog.ordinals, parts["ordinal"])
    for column in columns:
        (rule, name), values = column.split(":", 1), parts[column]
        found[name] = (
            weighted_means(values, parts["mass"], owners, len(catalog))
            if rule == "mean"
            else latest(values, owners, len(catalog))
        )
    return found


def weighted_means(values: Array, masses: Array, owners: Array, count: int) -> Array:
    """Return, for each of `count` owners, the weighted mean of its values that are not NaN."""
    masses = np.where(np.isnan(values), 0, masses)
    totals = np.bincount(owners, masses, count)
    shares = masses / np.where(totals > 0, totals, 1)[owners]
    return np.where(totals > 0, np.bincount(owners, shares * np.nan_to_num(values), count), np.nan)


def assign(catalog: Catalog, ids: Array, columns: Mapping[str, Array], erase: bool) -> Catalog:
    """Give values to those of the bags that exist. A blank clears a value only if `erase`."""
    if not columns:
        return catalog
    catalog_rows, bags = catalog.rows_of(ids), Table(catalog.bags)
    for name, values in columns.items():
        unset = np.broadcast_to(blank(values, 1), len(catalog))
        rows = (catalog_rows >= 0) & (erase | is_given(values))
        stored = bags.get(f"field:{name}", unset)
        is_typed = name in catalog.roles.fields and name != catalog.roles.group
        stored, values = _to_common_type(name, stored, values, is_typed)
        stored = bags[f"field:{name}"] = stored.copy()
        stored[pick(catalog_rows, rows)] = pick(values, rows)
    return replace(catalog, bags=bags)


def _to_common_type(name: str, stored: Array, values: Array, is_typed: bool) -> tuple[Array, Array]:
    if stored.dtype == values.dtype:
        return stored, values
    if not is_given(stored).any():
        return blank(values, len(stored)), values
    if values.dtype == object and is_typed and is_given(values).any():
        raise InputError(
            f"{name!r} holds numbers in the study, but now has the text "
            f"{values[is_given(values)][0]!r}. Correct the value, or give the column a new name."
        )
    if not is_given(values).any():
        return stored, blank(stored, len(values))
    return as_text(stored), as_text(values)


def cells_differ(old: Array, new: Array) -> Array:
    """Compare two columns of a field cell by cell. Blanks of any type are equal."""
    unequal = old != new if old.dtype == new.dtype else old.astype(object) != new
    differ: Array = (is_given(old) | is_given(new)) & unequal
    return differ


def differing(before: Catalog, after: Catalog, names: tuple[str, ...]) -> Array:
    """Return the mask of the bags of `after` that had another value of some field `before`."""
    if not names or not len(before):
        return np.zeros(len(after), bool)
    catalog_rows = positions(after.ordinals, before.ordinals)
    rows = np.flatnonzero(catalog_rows >= 0)
    old_fields, new_fields = before.fields, after.fields
    changed = np.zeros(len(after), bool)
    for name in names:
        new = pick(new_fields[name], rows)
        old = old_fields[name][catalog_rows[rows]] if name in old_fields else blank(new, len(rows))
        changed[rows] |= cells_differ(old, new)
    return changed


def renumbered(catalog: Catalog, changed: Array) -> Catalog:
    """Give new ordinals to some bags, so that what was computed for them is not used again."""
    if not changed.any():
        return catalog
    ordinals = catalog.ordinals.copy()
    ordinals[changed] = catalog.next_ordinal + np.arange(changed.sum())
    owners = np.searchsorted(catalog.ordinals, catalog.parts["ordinal"])
    return replace(
        catalog,
        bags=Table(catalog.bags, ordinal=ordinals).take(np.argsort(ordinals)),
        parts=Table(catalog.parts, ordinal=ordinals[owners]),
        next_ordinal=catalog.next_ordinal + int(changed.sum()),
    )
