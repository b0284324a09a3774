"""The labelled bags of a fit, arranged along the rows of its kernel matrix."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Labels
from distreg_dask.core.table import positions
from distreg_dask.pipeline.gram.operator import KernelOperator


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """What a fit knows of each of the n rows of an operator, some of which are removed bags.

    Attributes
    ----------
    bag_keys, effective_sizes : (n,) arrays
    labels : NaN for the rows that are not trained on
    rows : the rows that are trained on, in a random order, so that any prefix is a fair sample
    support : the rows that get coefficients, in order of bag key
    """

    operator: KernelOperator
    bag_keys: Array
    effective_sizes: Array
    labels: Labels
    rows: Array
    support: Array

    @classmethod
    def of(
        cls, operator: KernelOperator, catalog: Catalog, labels: Labels, seed: int
    ) -> TrainingSet:
        """Arrange `labels`, which have a row for each bag of the catalog."""
        bag_keys = operator.gram.layout.bag_keys
        catalog_rows = positions(bag_keys, catalog.bag_keys)
        shuffled = in_random_order(catalog, np.flatnonzero(labels.labelled), seed)
        rows = positions(catalog.bag_keys[shuffled], bag_keys)
        support = operator.support(rows)
        return cls(
            operator,
            bag_keys,
            catalog.bags["effective"][catalog_rows],
            labels[catalog_rows].without_labels(catalog_rows < 0),
            rows,
            support[np.argsort(bag_keys[support])],
        )

    @cached_property
    def label_scales(self) -> Array:
        """Each column's standard deviation. A constant has infinity, so its errors count as 0."""
        deviations = np.nanstd(self.labels.matrix, axis=0)
        varies = deviations > 1e-12 * np.nanmax(np.abs(self.labels.matrix), axis=0)
        return np.where(varies, deviations, np.inf)
