"""What the data was like when choices were frozen, so that a fit can tell if they are stale."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from distreg_dask.artifacts import keys, records
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.column_statistics import BagStatistics, ColumnSummary
from distreg_dask.core.labels import is_given
from distreg_dask.core.table import Table, slices
from distreg_dask.readers.grouping.digests import hash_texts
from distreg_storage import Store, fingerprint


@dataclass(frozen=True, eq=False)
class SeenBags:
    """The labelled bags at one time. It names no bag, and holds no point.

    Attributes
    ----------
    bags : each one's hashed ``id``, the ``digest`` of its points and its ``size``, in order of id
    fields : their labels and covariates, by name
    created : the time, as manifests record it
    """

    bags: Table
    fields: Table
    created: str

    @classmethod
    def of(
        cls, catalog: Catalog, targets: Sequence[str], covariates: Sequence[str], created: str
    ) -> SeenBags:
        """Describe the bags of a catalog that have any of the `targets`."""
        rows, fields = labelled_rows(catalog, targets), catalog.fields
        ids = np.empty(len(rows), np.uint64)
        for cut in slices(len(rows)):
            ids[cut] = hash_texts(catalog.ids[rows[cut]])[:, 0]
        rows = rows[np.argsort(ids)]
        ids.sort()
        return cls(
            Table(id=ids, digest=catalog.bags["digest"][rows, 0], size=catalog.bags["size"][rows]),
            Table({name: fields[name][rows] for name in (*targets, *covariates)}),
            created,
        )

    @classmethod
    def read(cls, store: Store, key: str) -> SeenBags | None:
        """Return the record under a key, if there is one."""
        if (about := store.attributes(key)) is None:
            return None
        arrays = store.get(key)
        fields = {name: arrays[f"fields.{index}"] for index, name in enumerate(about["fields"])}
        return cls(Table(records.under("bags", arrays)), Table(fields), about["created"])

    def write(self, store: Store, key: str) -> None:
        """Store the record, unless one of the same bags and labels is there already."""
        if (stored := self.read(store, key)) is not None:
            if stored.same_as(self):
                return
            store.delete(key)
        arrays = records.nested("bags", self.bags)
        arrays |= {f"fields.{index}": column for index, column in enumerate(self.fields.values())}
        store.put(key, arrays, {"fields": list(self.fields), "created": self.created}, durable=True)

    def __len__(self) -> int:
        return len(self.bags["id"])

    def same_as(self, other: SeenBags) -> bool:
        """Return whether another record has the same bags, labels and covariates."""
        return fingerprint(self.bags, self.fields) == fingerprint(other.bags, other.fields)


@dataclass(frozen=True, eq=False)
class ColumnRecord:
    """The points' columns as they were when a space was chosen, and as the last fit found them.

    Attributes
    ----------
    then : the columns when the space was chosen
    measured : the keys of the labelled bags of the last fit
    statistics : the statistics of those bags
    """

    then: ColumnSummary
    measured: Array
    statistics: BagStatistics

    @classmethod
    def read(cls, store: Store, prefix: str) -> ColumnRecord | None:
        """Return the newest finished record under a prefix, if there is one."""
        newest_first = reversed(keys.columns_keys(store, prefix))
        if (
            key := next((k for k in newest_first if store.attributes(k) is not None), None)
        ) is None:
            return None
        arrays = store.get(key)
        statistics = BagStatistics(**records.under("statistics", arrays))
        return cls(ColumnSummary(**records.under("then", arrays)), arrays["measured"], statistics)

    def write(self, store: Store, prefix: str) -> None:
        """Store the record as the newest under a prefix."""
        arrays = {"measured": self.measured, **records.nested("then", vars(self.then))}
        arrays |= records.nested("statistics", vars(self.statistics))
        store.put(keys.next_columns_key(store, prefix, arrays), arrays, durable=True)


def labelled_rows(catalog: Catalog, targets: Sequence[str]) -> Array:
    """Return the catalog rows of the bags in use that have any of the `targets`."""
    return np.flatnonzero(np.any([is_given(catalog.usable(name)) for name in targets], axis=0))


def needed_evidence(
    store: Store, space: str, bases: Iterable[str], is_sound: Callable[[str], bool]
) -> set[str]:
    """Return the keys of the sound evidence for a space's choices that were made on `bases`."""
    needed: set[str] = set()
    for prefix in {keys.evidence_prefix(space, basis) for basis in bases}:
        needed.update(filter(is_sound, keys.seen_keys(store, prefix)))
        needed.update(islice(filter(is_sound, reversed(keys.columns_keys(store, prefix))), 1))
    return needed
