"""Recording what a person overrules by hand, so that a file that has not changed cannot undo it."""

from dataclasses import replace

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import is_given
from distreg_dask.core.table import Table, pick
from distreg_dask.pipeline.ingest import displaced, fields
from distreg_dask.pipeline.ingest.statements import statements_of
from distreg_storage import Store


def overrule_points(
    store: Store, head: Catalog, catalog: Catalog, leaving: Array, ids: Array
) -> Catalog:
    """Record that the bags `ids` were removed or replaced, and erase their displaced points.

    `leaving` masks their parts in `head`. Only those that came from a file can come back.
    """
    named = head.sources["content"][head.sources["name"] != ""]
    from_file = (head.parts["origin"] > 0) | np.isin(head.parts["content"], named)
    parts = head.parts.take(leaving & from_file)
    parts["id"] = head.ids[np.searchsorted(head.ordinals, parts["ordinal"])]
    overruled = Table.stack([head.overruled, Table({name: parts[name] for name in head.overruled})])
    return displaced.erase(store, replace(catalog, overruled=overruled), ids)


def overrule_fields(head: Catalog, catalog: Catalog) -> Catalog:
    """Record each value of `head` that `catalog` has changed, as a statement of no file."""
    rows = catalog.rows_of(head.ids)
    ids, tables, now = pick(head.ids, rows >= 0), [catalog.statements], catalog.fields
    for name, column in head.fields.items():
        old = column[rows >= 0]
        changed = is_given(old) & fields.cells_differ(old, now[name][rows[rows >= 0]])
        if np.any(changed):
            tables.append(statements_of(ids[changed], {name: old[changed]}, origin=0, since=0))
    return replace(catalog, statements=Table.stack(tables))
