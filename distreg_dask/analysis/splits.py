"""Which bags are held out together."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from distreg_dask.artifacts import shards
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import Categorical
from distreg_dask.core.labels import Labels, as_text, spans
from distreg_dask.core.metrics.folds import assign_folds
from distreg_dask.errors import InputError, counted, listing, suggestion
from distreg_dask.pipeline.run import Run
from distreg_storage import Store

_STRATA = 10
_MOST_GIVEN_FOLDS = 100


@dataclass(frozen=True, eq=False)
class Split:
    """The folds of n bags.

    Attributes
    ----------
    fold : (n,) places in `names`, or -1 for a bag that is never held out
    names : what each fold is called
    units : (n,) numbers, shared by bags whose errors may be related
    description : how the folds were made, for people
    """

    fold: Array
    names: tuple[str, ...]
    units: Array
    description: str

    @property
    def tests(self) -> list[Array]:
        """The (n,) mask of each fold's held-out bags."""
        return [self.fold == index for index in range(len(self.names))]


def make_split(
    run: Run,
    catalog: Catalog,
    labels: Labels,
    folds: int,
    group: str | None,
    split: str | None,
    seed: int,
) -> Split:
    """Split bags that are all labelled. The arguments are those of `Study.evaluate`."""
    if group is not None and split is not None:
        raise InputError(
            "Give --group to deal groups into folds, or --split for your own, not both."
        )
    if not 0 <= seed < 2**63:
        raise InputError(f"--seed is {seed}. Give a whole number, 0 or more.")
    if split is None:
        groups = None if group is None else bag_column(run, catalog, group)
        result = _dealt(catalog, labels, folds, seed, groups, group)
    else:
        result = _given(bag_column(run, catalog, split), split)
    for name, test in zip(result.names, result.tests, strict=True):
        for target, columns in spans(labels.targets):
            left = int(np.sum(~np.isnan(labels.matrix[~test, columns.start])))
            if left < 2:
                raise InputError(
                    f"Holding out fold {name!r} leaves {counted(left, 'bag')} with a value of "
                    f"{target.name!r}, and a fit needs at least 2. Hold out fewer bags at a time, "
                    "or label more."
                )
    return result


def _dealt(
    catalog: Catalog, labels: Labels, count: int, seed: int, groups: Array | None, name: str | None
) -> Split:
    order = in_random_order(catalog, np.arange(len(catalog)), seed)
    units = np.arange(len(order)) if groups is None else np.unique(groups, return_inverse=True)[1]
    fold = np.empty(len(order), np.int64)
    strata = _strata(labels, count)[order]
    fold[order] = assign_folds(
        len(order), count, seed, strata, None if groups is None else units[order]
    )
    whole = "" if name is None else f" that keep each {name} whole"
    names = tuple(str(index + 1) for index in range(count))
    return Split(fold, names, units, f"{count} stratified folds{whole}")


def _strata(labels: Labels, folds: int) -> Array:
    """Bags alike in which targets they have, and in the class or quantile of the first."""
    target, columns = next(spans(labels.targets))
    values = labels.matrix[:, columns]
    if target.classes:
        level = np.nan_to_num(values).argmax(axis=1)
    else:
        bins = int(np.clip(len(values) // max(folds, 1), 1, _STRATA))
        level = np.searchsorted(np.nanquantile(values, np.arange(1, bins) / bins), values[:, 0])
    keys = np.column_stack([np.isnan(labels.matrix), level])
    return np.unique(keys, axis=0, return_inverse=True)[1]


def _given(values: Array, name: str) -> Split:
    names, fold = np.unique(values, return_inverse=True)
    roles = np.array([value.lower().removesuffix("ing") for value in names])
    units = np.arange(len(values))
    if set(roles) == {"train", "test"}:
        fold = np.where(roles[fold] == "test", 0, -1)
        return Split(fold, ("test",), units, f"the test set that {name} gives")
    if "train" in roles or not 2 <= len(names) <= _MOST_GIVEN_FOLDS:
        raise InputError(
            f"--split {name} has {counted(len(names), 'value')} ({listing(names)}). Mark every "
            f"bag 'train' or 'test', or give 2 to {_MOST_GIVEN_FOLDS} folds other names, or use "
            "--group."
        )
    return Split(fold, tuple(names), units, f"the {len(names)} folds that {name} gives")


def bag_column(run: Run, catalog: Catalog, name: str) -> Array:
    """As text, a field of the bags, or a column of their points that has one value in each."""
    fields, schema = catalog.fields, catalog.roles
    if name in fields:
        values = as_text(fields[name])
    elif name in (*schema.extras, *schema.features):
        values = np.empty(len(catalog), object)
        selections = shards.select(catalog, np.arange(len(catalog)))
        costs = [selection.points for selection in selections]
        found = run.map(f"Reading {name}", partial(_shared, run.store, name), selections, costs)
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


def _shared(store: Store, name: str, selection: shards.Selection) -> Array:
    """The value that each bag's points share. Empty cells are passed over."""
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
