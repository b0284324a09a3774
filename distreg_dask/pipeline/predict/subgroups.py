"""Anchoring the predictions for subgroups to the known labels of their bags."""

from collections.abc import Mapping, Sequence

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Target, target_columns
from distreg_dask.core.table import Table, positions
from distreg_dask.errors import listing
from distreg_dask.pipeline.run import Run


def known_labels(
    ids: Array, targets: tuple[Target, ...], known: Sequence[tuple[Array, Mapping[str, Array]]]
) -> Table:
    """Return the numeric labels of some bags, with NaN for none.

    Each entry of `known` has the ids of some bags and their fields, and a later entry wins.
    """
    labels = Table({t.name: np.full(len(ids), np.nan) for t in targets if not t.classes})
    for known_ids, fields in known:
        bags = positions(ids, known_ids)
        for name in labels.keys() & fields.keys():
            given = np.append(fields[name], np.nan)[bags]
            labels[name] = np.where(np.isnan(given), labels[name], given)
    return labels


def anchor(rows: Table, targets: tuple[Target, ...], labels: Table) -> Table:
    """Shift each subgroup's scores by its bag's own error, where the bag's label is known.

    `labels` has a row for each bag of the batch. The result has a new column ``anchored``.
    """
    scores, anchored = rows["scores"].copy(), np.zeros(len(rows["id"]), bool)
    offsets = rows["scores"] - rows["whole"]
    for target, columns in target_columns(targets):
        if target.name in labels:
            label = target.transformed(labels[target.name][rows["parent"]])
            given, column = ~np.isnan(label), columns.start
            scores[given, column] = label[given] + offsets[given, column]
            anchored |= given
    return Table(rows, scores=scores, anchored=anchored)


def warn_of_other_points(run: Run, catalog: Catalog, ids: Array, masses: Array) -> None:
    """Warn of bags that would be anchored to the label of a different bag with the same id."""
    catalog_rows = positions(ids, catalog.ids)
    shared = np.flatnonzero(catalog_rows >= 0)
    shared = shared[catalog.labelled[catalog_rows[shared]]]
    differs = ~np.isclose(masses[shared], catalog.masses[catalog_rows[shared]])
    if differs.any():
        run.warn(
            f"The subgroups of {listing(ids[shared[differs]])} are anchored to the study's "
            "labels, but the study has other points under those ids. If these are other bags, "
            "rename them."
        )
