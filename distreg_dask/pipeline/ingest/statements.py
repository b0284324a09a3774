"""Statements: the record, as hashes, that some file gives some field of some bag some value.

A *cell* is one field of one bag. Comparing a file's statements with its earlier ones shows which
cells it has changed, so that reading it again does not undo what has happened to the others.
"""

from collections.abc import Mapping

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog, zero_table
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import Table, is_text, positions
from distreg_dask.readers.grouping.digests import combine_hashes, hash_texts


def hash_values(values: Array) -> Array:
    """Hash a column of text or of numbers. A blank of either type is 0."""
    if is_text(values):
        return np.where(values != "", hash_texts(values)[:, 0], np.uint64(0))
    return np.where(np.isnan(values), np.uint64(0), (values + 0.0).view(np.uint64) + np.uint64(1))


def hash_name(name: str) -> np.uint64:
    """Hash the name of a field."""
    return np.uint64(hash_texts([name])[0, 0])


def statements_of(ids: Array, columns: Mapping[str, Array], origin: int, since: int) -> Table:
    """Return a statement for every cell of some columns, column after column."""
    bags, tables = hash_values(ids), [zero_table("statements")]
    for name, values in columns.items():
        tables.append(
            Table(
                bag=bags,
                field=np.full(len(ids), hash_name(name)),
                value=hash_values(values),
                origin=np.full(len(ids), origin),
                since=np.full(len(ids), since),
            )
        )
    return Table.stack(tables)


def cell_keys(statements: Table) -> Array:
    """Hash the cell that each statement is about."""
    return combine_hashes(statements["bag"].copy(), statements["field"].copy())


def statement_keys(statements: Table) -> Array:
    """Hash each statement's cell and value."""
    return combine_hashes(cell_keys(statements), statements["value"].copy())


def in_force(catalog: Catalog, statements: Table) -> Array:
    """Return the catalog row of each statement's bag, or -1 unless the cell has that value now."""
    rows = positions(statements["bag"], hash_values(catalog.ids))
    holds = np.zeros(len(rows), bool)
    for name, column in catalog.fields.items():
        about = (statements["field"] == hash_name(name)) & (rows >= 0)
        holds[about] = hash_values(column[rows[about]]) == statements["value"][about]
    return np.where(holds, rows, -1)
