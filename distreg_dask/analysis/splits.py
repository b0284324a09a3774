"""Assigning a study's bags to folds: at random, by group, or as a column says."""

from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Labels, merge_groups, target_columns
from distreg_dask.core.metrics.folds import assign_folds
from distreg_dask.core.table import factorize
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.pipeline.ingest.bag_columns import bag_column
from distreg_dask.pipeline.run import Run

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
    description : str
        How the folds were made, in words.
    earlier : tuple of (n,) bool arrays
        In a backtest, the bags that each fold trains on. Any other fold trains on all the rest.
    """

    fold: Array
    names: tuple[str, ...]
    description: str
    earlier: tuple[Array, ...] = ()

    @property
    def train_masks(self) -> list[Array]:
        """The (n,) mask of each fold's training bags."""
        return list(self.earlier) or [~test for test in self.test_masks]

    @property
    def test_masks(self) -> list[Array]:
        """The (n,) mask of each fold's held-out bags."""
        return [self.fold == index for index in range(len(self.names))]


def grouped_by(run: Run, catalog: Catalog, labels: Labels, column: str | None) -> Labels:
    """Return the labels, with the bags that share a value of some `column` in one group too."""
    if column is None:
        return labels
    groups = merge_groups(
        factorize(_read_bag_column(run, catalog, column))[1], labels.design.groups
    )
    return replace(labels, design=replace(labels.design, groups=groups))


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
    if split is None:
        result = _stratified_folds(catalog, labels, folds, seed, group or catalog.roles.group)
    else:
        result = _folds_from_column(_read_bag_column(run, catalog, split), split)
        units = labels.design.units(len(catalog))
        if n_cut := len(np.unique(np.c_[units, result.fold], axis=0)) - units.max() - 1:
            run.warn(
                f"--split {split} separates related bags {counted(n_cut, 'time')}, so the scores "
                "may flatter the model. Give all the bags of a group the same value."
            )
    return result


def require_training_labels(folds: Folds, labels: Labels) -> None:
    """Raise `InputError` if a fold has too few labels of some target to train on."""
    for name, train in zip(folds.names, folds.train_masks, strict=True):
        for target, columns in target_columns(labels.targets):
            left = int(np.sum(~np.isnan(labels.matrix[train, columns.start])))
            if left < 2:
                raise InputError(
                    f"Holding out fold {name!r} leaves {counted(left, 'bag')} with a value of "
                    f"{target.name!r}, and a fit needs at least 2. Hold out fewer bags at a time, "
                    "or label more."
                )


def _stratified_folds(
    catalog: Catalog, labels: Labels, count: int, seed: int, name: str | None
) -> Folds:
    """Make `count` stratified folds, keeping together the groups, which the column `name` gives."""
    order = in_random_order(catalog, np.arange(len(catalog)), seed)
    fold = np.empty(len(order), np.int64)
    strata = _strata(labels, count)[order]
    design = labels.design[order]
    groups = None if design.groups is None else design.units(len(order))
    fold[order] = assign_folds(len(order), count, seed, strata, groups)
    whole = "" if name is None else f" that keep each {name} whole"
    names = tuple(str(index + 1) for index in range(count))
    return Folds(fold, names, f"{count} stratified folds{whole}")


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
    if set(roles) == {"train", "test"}:
        fold = np.where(roles[fold] == "test", 0, -1)
        return Folds(fold, ("test",), f"the test set that {name} gives")
    if "train" in roles or not 2 <= len(names) <= _MAX_GIVEN_FOLDS:
        raise InputError(
            f"--split {name} has {counted(len(names), 'value')} ({listing(names)}). Mark every "
            f"bag 'train' or 'test', or give 2 to {_MAX_GIVEN_FOLDS} folds other names, or use "
            "--group."
        )
    return Folds(fold, tuple(names), f"the {len(names)} folds that {name} gives")


def _read_bag_column(run: Run, catalog: Catalog, name: str) -> Array:
    values = bag_column(run, catalog, name)
    if len(blank := catalog.ids[values == ""]):
        raise InputError(
            f"{name!r} is empty for {counted(len(blank), 'labelled bag')} ({listing(blank)}). "
            "Give each a value, with `distreg add --targets`."
        )
    return values
