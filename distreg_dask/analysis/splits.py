"""Assigning a study's bags to folds: at random, by group, or as a column says."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from distreg_dask.artifacts import shards
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import Categorical
from distreg_dask.core.labels import Labels, as_text, target_columns
from distreg_dask.core.metrics.folds import assign_folds
from distreg_dask.errors import InputError, counted, listing, suggestion
from distreg_dask.pipeline.run import Run
from distreg_storage import Store

_MAX_STRATA = 10  # The most quantile bins by which a numeric target is stratified.
_MAX_GIVEN_FOLDS = 100


@dataclass(frozen=True, eq=False)
class Folds:
    """The assignment of n bags to folds.

    Attributes
    ----------
    fold : (n,) int array
        Each bag's fold, as an index into `names`, or -1 for a bag that is never held out.
    names : tuple of str
        The name of each fold.
    units : (n,) int array
        The independent units for standard errors. The bags of one group share a number.
    description : str
        How the folds were made, in words.
    """

    fold: Array
    names: tuple[str, ...]
    units: Array
    description: str

    @property
    def test_masks(self) -> list[Array]:
        """The (n,) mask of each fold's held-out bags."""
        return [self.fold == index for index in range(len(self.names))]


def make_folds(
    run: Run,
    catalog: Catalog,
    labels: Labels,
    folds: int,
    group: str | None,
    split: str | None,
    seed: int,
) -> Folds:
    """Assign bags that are all labelled to folds. The arguments are those of `Study.evaluate`."""
    if group is not None and split is not None:
        raise InputError(
            "Give --group or --split, not both. --group keeps each group of bags in one fold, and "
            "--split names each bag's fold."
        )
    if not 0 <= seed < 2**63:
        raise InputError(f"--seed is {seed}. Give a whole number, 0 or more.")
    if split is None:
        groups = None if group is None else read_bag_column(run, catalog, group)
        result = _stratified_folds(catalog, labels, folds, seed, groups, group)
    else:
        result = _folds_from_column(read_bag_column(run, catalog, split), split)
    for name, test in zip(result.names, result.test_masks, strict=True):
        for target, columns in target_columns(labels.targets):
            left = int(np.sum(~np.isnan(labels.matrix[~test, columns.start])))
            if left < 2:
                raise InputError(
                    f"Holding out fold {name!r} leaves {counted(left, 'bag')} with a value of "
                    f"{target.name!r}, and a fit needs at least 2. Hold out fewer bags at a time, "
                    "or label more."
                )
    return result


def _stratified_folds(
    catalog: Catalog, labels: Labels, count: int, seed: int, groups: Array | None, name: str | None
) -> Folds:
    """Make `count` stratified folds, keeping together the `groups` from the column `name`."""
    order = in_random_order(catalog, np.arange(len(catalog)), seed)
    units = np.arange(len(order)) if groups is None else np.unique(groups, return_inverse=True)[1]
    fold = np.empty(len(order), np.int64)
    strata = _strata(labels, count)[order]
    fold[order] = assign_folds(
        len(order), count, seed, strata, None if groups is None else units[order]
    )
    whole = "" if name is None else f" that keep each {name} whole"
    names = tuple(str(index + 1) for index in range(count))
    return Folds(fold, names, units, f"{count} stratified folds{whole}")


def _strata(labels: Labels, folds: int) -> Array:
    """Number the strata: bags that have the same targets, and the first one's class or quantile."""
    target, columns = next(target_columns(labels.targets))
    values = labels.matrix[:, columns]
    if target.classes:
        level = np.nan_to_num(values).argmax(axis=1)
    else:
        bins = int(np.clip(len(values) // max(folds, 1), 1, _MAX_STRATA))
        level = np.searchsorted(np.nanquantile(values, np.arange(1, bins) / bins), values[:, 0])
    keys = np.column_stack([np.isnan(labels.matrix), level])
    return np.unique(keys, axis=0, return_inverse=True)[1]


def _folds_from_column(values: Array, name: str) -> Folds:
    """Make the folds that the column `name` gives: a train and test set, or a fold per value."""
    names, fold = np.unique(values, return_inverse=True)
    roles = np.array([value.lower().removesuffix("ing") for value in names])
    units = np.arange(len(values))
    if set(roles) == {"train", "test"}:
        fold = np.where(roles[fold] == "test", 0, -1)
        return Folds(fold, ("test",), units, f"the test set that {name} gives")
    if "train" in roles or not 2 <= len(names) <= _MAX_GIVEN_FOLDS:
        raise InputError(
            f"--split {name} has {counted(len(names), 'value')} ({listing(names)}). Mark every "
            f"bag 'train' or 'test', or give 2 to {_MAX_GIVEN_FOLDS} folds other names, or use "
            "--group."
        )
    return Folds(fold, tuple(names), units, f"the {len(names)} folds that {name} gives")


def read_bag_column(run: Run, catalog: Catalog, name: str) -> Array:
    """Return each bag's value of a column, as text.

    The column is either a bag-level field, or a column of the points that is constant within bags.
    """
    fields, schema = catalog.fields, catalog.roles
    if name in fields:
        values = as_text(fields[name])
    elif name in (*schema.extras, *schema.features):
        values = np.empty(len(catalog), object)
        selections = shards.select(catalog, np.arange(len(catalog)))
        costs = [selection.points for selection in selections]
        found = run.map(
            f"Reading {name}", partial(_read_shared_values, run.store, name), selections, costs
        )
        for selection, part in zip(selections, found, strict=True):
            values[selection.catalog_rows] = part
    else:
        known = [*fields, *schema.extras, *schema.features]
        raise InputError(
            f"The study keeps no column {name!r}. {suggestion(name, known)} A --targets table "
            "can bring in a new one, beside the targets."
        )
    if len(blank := catalog.ids[values == ""]):
        raise InputError(
            f"{name!r} is empty for {counted(len(blank), 'labelled bag')} ({listing(blank)}). "
            "Give each a value, with `distreg add --targets`."
        )
    return values


def _read_shared_values(store: Store, name: str, selection: shards.Selection) -> Array:
    """Return the one value of a column that each bag's points share, ignoring empty cells."""
    bags = selection.read(store)
    column = bags.categories.get(name)
    if column is None:
        numbers, codes = np.unique(bags.points[:, bags.columns.index(name)], return_inverse=True)
        column = Categorical(codes, as_text(numbers.astype(np.float64)))
    given, starts = (column.levels != "")[column.codes], bags.offsets[:-1]
    low = np.minimum.reduceat(np.where(given, column.codes, len(column.levels)), starts)
    high = np.maximum.reduceat(np.where(given, column.codes, -1), starts)
    for bag in np.flatnonzero(low < high)[:1]:
        raise InputError(
            f"{name!r} varies within bag {bags.ids[bag]!r} "
            f"({listing(column.levels[[low[bag], high[bag]]])}), and a bag is held out whole. "
            "Choose a column with one value per bag."
        )
    values: Array = np.append(column.levels, "")[high]
    return values
