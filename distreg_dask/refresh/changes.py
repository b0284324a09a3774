"""What has changed since an earlier version of the data, and which deliveries answer for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from distreg_dask.artifacts import catalogs
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import as_text, is_given
from distreg_dask.core.table import blank, positions
from distreg_dask.errors import listing
from distreg_dask.refresh.deliveries import Delivery
from distreg_storage import DamagedError, Store

# Figures on fewer bags than this are too noisy to stand alone.
FEW_BAGS = 10


@dataclass(frozen=True, eq=False)
class Batch:
    """The changes that are judged together: one delivery, several small ones, or those by hand.

    Attributes
    ----------
    label_rows : the catalog rows whose labels it answers for, which the scores are measured on
    point_rows : those whose points it answers for, which the distances are measured on
    """

    deliveries: list[Delivery]
    label_rows: Array
    point_rows: Array

    @classmethod
    def pooled(cls, batches: Sequence[Batch]) -> Batch:
        """Return several batches as one."""
        return cls(
            [delivery for batch in batches for delivery in batch.deliveries],
            _union(batch.label_rows for batch in batches),
            _union(batch.point_rows for batch in batches),
        )

    @property
    def is_small(self) -> bool:
        """Whether it has too few bags to be judged alone."""
        return max(len(self.label_rows), len(self.point_rows)) < FEW_BAGS

    @property
    def version(self) -> int | None:
        """The version of the data in which its deliveries came, or None if it has none."""
        return self.deliveries[0].version if self.deliveries else None

    @property
    def name(self) -> str:
        """What a sentence calls it."""
        return listing(delivery.file for delivery in self.deliveries) or "the changes made by hand"


def earlier_catalog(store: Store, catalog: Catalog, version: int) -> Catalog | None:
    """Return the catalog of a version, or None if it is lost. `catalog` may be that one."""
    try:
        return catalog if version == catalog.version else catalogs.load(store, version)
    except DamagedError:
        return None


def changed(catalog: Catalog, earlier: Catalog, targets: Sequence[str]) -> Array:
    """Return the mask of the bags that are new, or have other points, covariates or `targets`.

    Bags are matched by id, so one that was removed and then restored has not changed. One that has
    stopped waiting is new.
    """
    places = positions(catalog.ids, earlier.ids)
    differs = places < 0
    rows = np.flatnonzero(~differs)
    differs[rows] = (catalog.bags["digest"][rows] != earlier.bags["digest"][places[rows]]).any(1)
    differs[rows] |= earlier.waiting[places[rows]] & ~catalog.waiting[rows]
    for name in (*targets, *catalog.roles.covariates):
        now = catalog.fields[name][rows]
        then = earlier.fields.get(name, blank(now, len(earlier)))[places[rows]]
        if now.dtype != then.dtype:
            now, then = as_text(now), as_text(then)
        differs[rows] |= (now != then) & (is_given(now) | is_given(then))
    return differs


def batches(catalog: Catalog, deliveries: Sequence[Delivery], catalog_rows: Array) -> list[Batch]:
    """Share some changed bags out among the deliveries that changed them.

    Where a bag's points and labels came in different files, each file answers for its own part.
    The small deliveries of a version are pooled, and come after its other ones.
    """
    with_points = set(zip(*(catalog.parts[n].tolist() for n in ("origin", "since")), strict=True))
    of_points, of_labels = np.zeros((2, len(catalog)), bool)
    for delivery in deliveries:
        has_points = (delivery.number, delivery.version) in with_points
        (of_points if has_points else of_labels)[delivery.catalog_rows] = True

    wanted = np.isin(np.arange(len(catalog)), catalog_rows)
    found: list[Batch] = []
    small: defaultdict[int, list[Batch]] = defaultdict(list)
    for delivery in deliveries:
        rows = np.unique(delivery.catalog_rows[wanted[delivery.catalog_rows]])
        if (delivery.number, delivery.version) in with_points:
            batch = Batch([delivery], rows[~of_labels[rows]], rows)
        else:
            batch = Batch([delivery], rows, rows[~of_points[rows]])
        if len(rows):
            (small[delivery.version] if batch.is_small else found).append(batch)
    found += [Batch.pooled(pool) for pool in small.values()]
    by_hand = np.flatnonzero(wanted & ~of_points & ~of_labels)
    return [*found, Batch([], by_hand, by_hand)] if len(by_hand) else found


def _union(groups: Iterable[Array]) -> Array:
    rows: Array = np.unique(np.concatenate(list(groups)))
    return rows
