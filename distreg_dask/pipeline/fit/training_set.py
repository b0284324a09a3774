"""The labelled bags of a fit, arranged along the rows of its kernel matrix."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Labels
from distreg_dask.core.table import pick, positions
from distreg_dask.pipeline.gram.operator import KernelOperator


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """What a fit knows of each of the n rows of an operator, some of which are removed bags.

    Attributes
    ----------
    bag_keys : (n,) array
    labels : NaN for the rows that are not trained on
    rows : the rows that are trained on, in a random order, so that any prefix is a fair sample
    support : the rows that get coefficients, in order of bag key
    """

    operator: KernelOperator
    catalog: Catalog
    bag_keys: Array
    labels: Labels
    rows: Array
    support: Array

    @classmethod
    def of(
        cls, operator: KernelOperator, catalog: Catalog, labels: Labels, seed: int
    ) -> TrainingSet:
        """Arrange `labels`, which have a row for each bag of the catalog."""
        bag_keys = operator.gram.layout.bag_keys
        shuffled = in_random_order(catalog, np.flatnonzero(labels.labelled), seed)
        catalog_rows = positions(bag_keys, catalog.bag_keys)
        is_live = catalog_rows >= 0
        rows = np.full(len(catalog), -1)
        rows[pick(catalog_rows, is_live)] = np.flatnonzero(is_live)
        rows, labels = rows[shuffled], labels[catalog_rows]
        labels.matrix[~is_live] = np.nan
        support = operator.support(rows)
        return cls(
            operator, catalog, bag_keys, labels, rows, support[np.argsort(bag_keys[support])]
        )

    def effective_sizes(self, rows: Array) -> Array:
        """Return the effective sizes of the bags at some rows that are trained on."""
        catalog_rows = positions(self.bag_keys[rows], self.catalog.bag_keys)
        return np.asarray(self.catalog.bags["effective"][catalog_rows])

    def nearest(self, rows: Array) -> Array:
        """Return the squared distance from some bags to the nearest other group in the support."""
        groups, others = self.labels.design.groups, np.full(self.operator.support_size, -1)
        others[self.support] = self.support if groups is None else groups[self.support]
        return self.operator.nearest(rows, rows if groups is None else groups[rows], others)

    @cached_property
    def label_scales(self) -> Array:
        """Each column's standard deviation. A constant has infinity, so its errors count as 0."""
        deviations = np.nanstd(self.labels.matrix, axis=0)
        varies = deviations > 1e-12 * np.nanmax(np.abs(self.labels.matrix), axis=0)
        return np.where(varies, deviations, np.inf)
