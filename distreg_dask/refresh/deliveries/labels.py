"""Applying the labels, covariates and other fields that files state.

A file changes a cell only when it says something new of it. So touching or regrowing a file undoes
neither a later file's correction nor one that was made by hand.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import as_text, is_given
from distreg_dask.core.table import Table, blank, positions
from distreg_dask.pipeline.ingest import displaced, fields
from distreg_dask.pipeline.ingest.statements import (
    cell_keys,
    hash_name,
    in_force,
    statement_keys,
    statements_of,
)
from distreg_dask.readers.grouping.digests import combine_hashes


@dataclass(frozen=True, eq=False)
class StatedFields:
    """The fields that some files state of the bags `ids`, each with its file's number.

    In a table of targets a blank withdraws a value, and among points it says nothing.
    """

    ids: Array
    origins: Array
    columns: Mapping[str, Array]
    is_table: bool


def apply_fields(
    head: Catalog,
    catalog: Catalog,
    stated: Sequence[StatedFields],
    read: Collection[int],
    related: Collection[int],
    retracting: Collection[int],
    tables: Collection[int],
) -> Catalog:
    """Apply what is new among the `stated` fields, of which later ones win.

    The statements of the files that were `read` are replaced. What the `related` files have said is
    no news. A cell that one of the `retracting` files no longer states goes back to what another
    says, or is cleared. A cell that one of the `tables` of targets states is not set by points.
    """
    old = head.statements
    reread = np.isin(old["origin"], [*read, *retracting])
    statements, displaced_fields, overruled = [old.take(~reread)], [catalog.displaced_fields], []
    names = dict.fromkeys(name for each in stated for name in each.columns)
    retractable = np.isin(old["origin"], list(retracting))
    names |= {n: None for n in head.fields if hash_name(n) in old["field"][retractable]}
    for name in names:
        cells = _cells(name, stated, catalog)
        earlier = old.take(old["field"] == hash_name(name))
        said = statements_of(cells["id"], {name: cells["value"]}, 0, head.version + 1)
        said["origin"] = cells["origin"]
        retracted = _retracted(catalog, earlier, said, retracting)

        is_news = ~_was_said(said, earlier, related) | (positions(cells["id"], head.ids) < 0)
        is_news |= np.isin(cell_keys(said), cell_keys(retracted))
        by_table = cell_keys(earlier.take(np.isin(earlier["origin"], list(tables))))
        is_news &= cells["is_table"] | ~np.isin(cell_keys(said), by_table)
        cleared = in_force(catalog, retracted)
        ids = np.concatenate([catalog.ids[cleared], cells["id"][is_news]])
        values = np.concatenate([blank(cells["value"], len(cleared)), cells["value"][is_news]])
        origins = np.concatenate([retracted["origin"], cells["origin"][is_news]])
        # A statement that changes nothing is as old as the one that it repeats.
        repeats = np.append(earlier["since"], 0)[
            positions(statement_keys(said), statement_keys(earlier))
        ]
        said["since"] = np.where(is_news & (in_force(catalog, said) < 0), said["since"], repeats)

        before, catalog = catalog, fields.assign(catalog, ids, {name: values}, erase=True)
        displaced_fields.append(_displaced(head, before, catalog, name, ids, origins))
        statements.append(said)
        overruled.append(cell_keys(said)[is_news])

    kept = Table.stack(statements)
    outranked = (kept["origin"] == 0) & np.isin(
        cell_keys(kept), np.concatenate([kept["bag"][:0], *overruled])
    )
    return replace(
        catalog, statements=kept.take(~outranked), displaced_fields=Table.stack(displaced_fields)
    )


def apply_aggregates(head: Catalog, catalog: Catalog, ids: Array) -> Catalog:
    """Update the aggregated fields of those of the bags `ids` whose parts give another value."""
    rows, old_rows = positions(ids, catalog.ids), positions(ids, head.ids)
    earlier = fields.aggregated(head)
    for name, means in fields.aggregated(catalog).items():
        before = np.append(earlier.get(name, np.full(len(head), np.nan)), np.nan)[old_rows]
        changed = (rows >= 0) & ~np.isclose(np.append(means, np.nan)[rows], before, 1e-12, 0)
        catalog = fields.assign(catalog, ids[changed], {name: means[rows[changed]]}, erase=False)
    return catalog


def keep_fields_of_removed(
    head: Catalog, catalog: Catalog, removed_by: Mapping[str, int]
) -> Catalog:
    """Keep the fields of the bags that a run has removed, each under the file that did so."""
    if not removed_by:
        return catalog
    rows = positions(np.array(list(removed_by), object), head.ids)
    by = np.array(list(removed_by.values()), np.int64)
    kept = [displaced.keep_fields(head, name, rows, by) for name in head.fields]
    return replace(catalog, displaced_fields=Table.stack([catalog.displaced_fields, *kept]))


def _cells(name: str, stated: Sequence[StatedFields], catalog: Catalog) -> Table:
    """Gather all that is stated of one field, in order."""
    nothing = catalog.fields.get(name, np.empty(0))[:0]
    tables = [
        Table(
            id=catalog.ids[:0],
            origin=catalog.ordinals[:0],
            value=nothing,
            is_table=np.empty(0, bool),
        )
    ]
    for each in (each for each in stated if name in each.columns):
        values, is_table = each.columns[name], np.full(len(each.ids), each.is_table)
        table = Table(id=each.ids, origin=each.origins, value=values, is_table=is_table)
        tables.append(table.take(is_table | is_given(values)))
    if any(table["value"].dtype == object and len(table["value"]) for table in tables):
        tables = [Table(table, value=as_text(table["value"])) for table in tables]
    elif any(len(table["value"]) for table in tables):
        tables = [table for table in tables if len(table["value"])]
    return Table.stack(tables)


def _was_said(said: Table, earlier: Table, related: Collection[int]) -> Array:
    """Return the mask of statements that their file or a related one made, or were overruled."""
    common = earlier.take(np.isin(earlier["origin"], [0, *related]))
    mine, theirs = (
        combine_hashes(statement_keys(t), t["origin"].astype(np.uint64)) for t in (said, earlier)
    )
    mask: Array = np.isin(mine, theirs) | np.isin(statement_keys(said), statement_keys(common))
    return mask


def _retracted(catalog: Catalog, earlier: Table, said: Table, retracting: Collection[int]) -> Table:
    """Return the statements in force on cells of which their files now say nothing."""
    mine, theirs = (
        combine_hashes(cell_keys(t), t["origin"].astype(np.uint64)) for t in (earlier, said)
    )
    withdrawn = np.isin(earlier["origin"], list(retracting))
    seconded = np.isin(
        statement_keys(earlier), statement_keys(earlier.take(~withdrawn & (earlier["origin"] > 0)))
    )
    dropped = earlier.take(withdrawn & ~seconded & ~np.isin(mine, theirs))
    return dropped.take(in_force(catalog, dropped) >= 0)


def _displaced(
    head: Catalog, before: Catalog, after: Catalog, name: str, ids: Array, origins: Array
) -> Table:
    """Keep the values of `head` that an assignment to the bags `ids` has changed."""
    if name not in head.fields:
        return head.displaced_fields.take(slice(0))
    changed = after.ids[fields.cells_differ(before.fields[name], after.fields[name])]
    rows = positions(changed, head.ids)
    by = origins[positions(changed, ids)]  # Of several statements on a bag, this finds the last.
    return displaced.keep_fields(head, name, rows[rows >= 0], by[rows >= 0])
