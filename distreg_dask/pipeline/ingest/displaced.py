"""The points and fields that scheduled runs have removed or replaced, kept for being restored.

Displaced points are copied into shards of their own, so that they hold no large shard in place.
"""

import time
from dataclasses import replace

import numpy as np

from distreg_dask.artifacts import shards
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.labels import is_given
from distreg_dask.core.table import Table, positions
from distreg_storage import DamagedError, Store


def keep_parts(store: Store, head: Catalog, parts: Array, by: Array, lost: Array) -> Table:
    """Copy some rows of ``head.parts``, and return them as rows of `Catalog.displaced_parts`.

    `by` has the number of the file that displaces each. A part is `lost` unless all its rows stay
    in the study within other parts. The two kinds expire apart, so they share no shard.
    """
    table = Table(head.parts, id=head.part_ids).take(parts)
    del table["ordinal"]
    table |= _displacement(head, by) | {"lost": lost}
    table |= {"key": np.full(len(parts), "", object), "row": np.zeros(len(parts), np.int64)}
    for group in (np.flatnonzero(lost), np.flatnonzero(~lost)):
        for cut in shards.cut(table["size"][group], head.roles):
            _write(store, table, group[cut], shards.read_parts(store, head, parts[group[cut]]))
    return table


def keep_fields(head: Catalog, name: str, catalog_rows: Array, by: Array) -> Table:
    """Return the given values of a field at some rows, as rows of `Catalog.displaced_fields`."""
    values = head.fields[name][catalog_rows]
    table = Table(
        _displacement(head, by),
        id=head.ids[catalog_rows],
        field=np.full(len(values), name, object),
        value=np.array([str(value) for value in values.tolist()], object),
    )
    return table.take(is_given(values))


def read(store: Store, table: Table) -> BagArray:
    """Read the points of some rows of `Catalog.displaced_parts`, each as one bag."""
    groups, order = [], []
    for key in dict.fromkeys(table["key"]):
        members = np.flatnonzero(table["key"] == key)
        members = members[np.argsort(table["row"][members])]
        rows, ids = table["row"][members], table["id"][members]
        groups.append(shards.Selection(key, rows, members, ids, {}, 0).read(store))
        order.append(members)
    return shards.joined(groups)[np.argsort(np.concatenate(order))]


def erase(store: Store, catalog: Catalog, ids: Array) -> Catalog:
    """Forget all that was displaced of some bags, and copy the rest out of their shards."""
    parts = catalog.displaced_parts
    parts = parts.take(positions(parts["id"], ids) < 0)
    for key in dict.fromkeys(parts["key"]):
        others = np.flatnonzero(parts["key"] == key)
        try:
            if (positions(store.get(key, ["ids"])["ids"], ids) >= 0).any():
                _write(store, parts, others, read(store, parts.take(others)))
        except (DamagedError, shards.DamagedPoints):
            catalog = forbid_withdrawal(catalog, parts.take(others))
            parts = parts.take(parts["key"] != key)
    fields = catalog.displaced_fields
    fields = fields.take(positions(fields["id"], ids) < 0)
    return replace(catalog, displaced_parts=parts, displaced_fields=fields)


def forbid_withdrawal(catalog: Catalog, given_up: Table) -> Catalog:
    """Record that the deliveries which displaced some parts or fields can no longer be undone."""
    undo_from = catalog.files["undo_from"].copy()
    rows = positions(given_up["by"], catalog.files["number"])
    np.maximum.at(undo_from, rows, given_up["until"] + 1)
    return replace(catalog, files=Table(catalog.files, undo_from=undo_from))


def has_expired(catalog: Catalog, before: float) -> bool:
    """Return whether anything that is kept was displaced `before` a time."""
    return any(
        (t["time"] < before).any() for t in (catalog.displaced_parts, catalog.displaced_fields)
    )


def expire(catalog: Catalog, before: float, served_version: int) -> Catalog:
    """Let go of what committed versions displaced `before` a time, and of spent copies.

    A part that is not lost is only a copy of rows that the study has. It serves to withdraw a
    delivery, so it is spent once a model of that delivery is in service.
    """
    parts, values = catalog.displaced_parts, catalog.displaced_fields
    old_parts, old_values = (
        (table["time"] < before) & (table["until"] <= catalog.version) for table in (parts, values)
    )
    old_parts |= ~parts["lost"] & (parts["until"] <= served_version)
    for given_up in (parts.take(old_parts), values.take(old_values)):
        catalog = forbid_withdrawal(catalog, given_up)
    return replace(
        catalog, displaced_parts=parts.take(~old_parts), displaced_fields=values.take(~old_values)
    )


def _displacement(head: Catalog, by: Array) -> dict[str, Array]:
    until, now = np.full(len(by), head.version + 1), np.full(len(by), time.time())
    return {"by": by, "until": until, "time": now}


def _write(store: Store, table: Table, rows: Array, bags: BagArray) -> None:
    """Store the points of some rows of a table of displaced parts, and point those rows there."""
    table["key"][rows], table["row"][rows] = shards.write(store, bags), np.arange(len(rows))
