"""Putting influences into the ``obs`` of an AnnData, in memory or in a copy of its file."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.table import Table
from distreg_dask.errors import InputError, without_secrets
from distreg_dask.output import atomic_write
from distreg_dask.readers import Source
from distreg_dask.readers.grouping.numbering import NumberedSource
from distreg_dask.readers.sources import is_anndata_object

_PLAIN_ARRAY = {"encoding-type": "array", "encoding-version": "0.2.0"}


def is_h5ad(name: str | None) -> bool:
    """Return whether a file's name is that of AnnData in HDF5."""
    return (name or "").lower().endswith(".h5ad")


def require_one_object(sources: Sequence[Source], by: Sequence[str]) -> None:
    """Refuse input whose ``obs`` cannot take the influences."""
    if by or len(sources) != 1 or not is_anndata_object(sources[0].content):
        raise InputError("obs=True adds a column to an AnnData in memory. Give one, and no `by`.")


def require_one_file(sources: Sequence[Source], by: Sequence[str], output: str) -> None:
    """Refuse input that an ``.h5ad`` output cannot be a copy of."""
    if by or len(sources) != 1 or not is_h5ad(sources[0].name):
        raise InputError(
            f"{without_secrets(output)} would be a copy of the input with the influences in its "
            "obs. Give one .h5ad file and no --by, or end the output's name in .csv or .parquet."
        )


def add_to_obs(adata: Any, table: Table, names: Sequence[str]) -> None:
    """Add the `names` columns of a table of points, with NaN for the cells that were left out."""
    for name in names:
        values = np.full(adata.n_obs, np.nan)
        values[_rows(table)] = table[name]
        adata.obs[name] = values


def write_h5ad(
    cells: NumberedSource, tables: Iterable[Table], names: Sequence[str], output: str
) -> None:
    """Do as `add_to_obs` does to a copy of a file, a table at a time."""
    import h5py

    # HDF5 takes a slash for the start of a group.
    stored = {name: name.replace("/", "_") for name in names}
    with atomic_write(output) as file:
        with cells.source.open() as original:
            shutil.copyfileobj(original, file)
        with h5py.File(file, "r+") as root:
            obs, shape = root["obs"], (cells.n_rows,)
            for name in stored.values():
                obs.pop(name, None)
                obs.create_dataset(name, shape, np.float64, fillvalue=np.nan).attrs.update(
                    _PLAIN_ARRAY
                )
            order = dict.fromkeys([*map(str, obs.attrs["column-order"]), *stored.values()])
            obs.attrs["column-order"] = np.array([*order], h5py.string_dtype())
            for table in (table for table in tables if table.height):
                rows = _rows(table)
                for name in names:
                    values = np.full(rows[-1] + 1 - rows[0], np.nan)
                    values[rows - rows[0]] = table[name]
                    obs[stored[name]][rows[0] : rows[-1] + 1] = values


def _rows(table: Table) -> Array:
    """Return the row numbers, which follow the ids whatever the two columns are called."""
    return [*table.values()][1]
