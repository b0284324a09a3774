"""Anchoring the predictions for subgroups to the known labels of their bags."""

from collections.abc import Mapping, Sequence

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Target, target_columns
from distreg_dask.core.table import Table, positions
from distreg_dask.errors import listing
from distreg_dask.pipeline.predict.new_bags import NewBags
from distreg_dask.pipeline.run import Run


def anchor(
    rows: Table, targets: tuple[Target, ...], known: Sequence[tuple[Array, Mapping[str, Array]]]
) -> Table:
    """Shift each subgroup's scores by its bag's own error, where the bag's label is known.

    Each entry of `known` has the ids of some bags and their fields, and a later entry wins. The
    result has a new column ``anchored``.
    """
    scores, anchored = rows["scores"].copy(), np.zeros(len(rows["id"]), bool)
    offsets = rows["scores"] - rows["whole"]
    for ids, fields in known:
        bags = positions(rows["id"], ids)
        for target, columns in target_columns(targets):
            if target.name in fields and not target.classes:
                labels = np.append(fields[target.name], np.nan)[bags]
                given, column = ~np.isnan(labels), columns.start
                scores[given, column] = labels[given] + offsets[given, column]
                anchored |= given
    return Table(rows, scores=scores, anchored=anchored)


def warn_of_other_points(run: Run, catalog: Catalog, bags: NewBags) -> None:
    """Warn of bags that would be anchored to the label of a different bag with the same id."""
    catalog_rows = positions(bags.ids, catalog.ids)
    shared = np.flatnonzero(catalog_rows >= 0)
    shared = shared[catalog.labelled[catalog_rows[shared]]]
    differs = ~np.isclose(bags.masses[shared], catalog.masses[catalog_rows[shared]])
    if differs.any():
        run.warn(
            f"The subgroups of {listing(bags.ids[shared[differs]])} are anchored to the study's "
            "labels, but the study has other points under those ids. If these are other bags, "
            "rename them."
        )
