"""Noticing that a column which the study keeps looks like the bags' groups."""

import re

import numpy as np
from scipy.special import fdtrc

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array, batches
from distreg_dask.core.labels import Labels, as_text
from distreg_dask.core.table import Table, factorize
from distreg_dask.pipeline.ingest.bag_columns import constant_columns
from distreg_dask.pipeline.run import Run
from distreg_dask.readers.column_lookup import fold_name

# Related bags mostly arrive together, so the first bags are looked at and not a random sample.
_BAGS, _NUMBERS = 2000, 20_000_000
_NAME = re.compile(
    r"(patient|donor|subject|participant|individual|animal|mouse)( ?(id|no|number))?"
)
_FEWEST_GROUPS, _LEAST_SIZE = 10, 1.2
# The groups must explain this share of the variance of a target, with at most this chance.
_LEAST_SHARE, _CHANCE = 0.5, 1e-4


def warn_of_likely_groups(run: Run, catalog: Catalog, labels: Labels) -> None:
    """Warn, in a study with no groups, of a column by which related bags might be known.

    That is one whose values repeat, and that has a name such as ``patient`` or explains most of a
    target.
    """
    roles = catalog.roles
    if roles.group is not None:
        return
    rows = np.flatnonzero(labels.labelled)[:_BAGS]
    rows = rows[next(batches(catalog.bags["size"][rows] * (1 + len(roles.features)), _NUMBERS))]
    columns = Table(
        (name, values[rows])
        for name, values in catalog.fields.items()
        if name not in roles.fields or (name in roles.covariates and values.dtype == object)
    )
    if names := [*roles.extras, *roles.categorical]:
        columns |= constant_columns(run, catalog, rows, names)
    for name, values in columns.items():
        given = (values := as_text(values)) != ""
        distinct, groups = factorize(values[given])
        if len(distinct) < 2 or len(groups) < _LEAST_SIZE * len(distinct):
            continue
        targets = labels.matrix[rows[given]].T
        if _NAME.fullmatch(fold_name(name)) or any(_explains(groups, each) for each in targets):
            doubt = "new bags will have other values" if roles.time else "those bags are related"
            run.warn(
                f"Column {name!r} looks like a group: {len(groups):,} bags share {len(distinct):,} "
                f"of its values. If {doubt}, scores and intervals flatter the model "
                f"until you run `distreg add STUDY --group {name}`."
            )
            return


def _explains(groups: Array, labels: Array) -> bool:
    """Return whether many groups leave little of the labels' variance, by an F test."""
    known = ~np.isnan(labels)
    labels, groups = labels[known], np.unique(groups[known], return_inverse=True)[1]
    count = groups.max(initial=0) + 1
    if count < _FEWEST_GROUPS or len(labels) <= count or not np.ptp(labels):
        return False
    means = np.bincount(groups, labels) / np.bincount(groups)
    within = np.sum((labels - means[groups]) ** 2) / (len(labels) - count)
    between = np.sum((means[groups] - labels.mean()) ** 2) / (count - 1)
    is_chance = within > 0 and fdtrc(count - 1, len(labels) - count, between / within) > _CHANCE
    return bool(within < (1 - _LEAST_SHARE) * labels.var() and not is_chance)
