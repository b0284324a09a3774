"""Writing output files atomically, and tables in a form that is safe to open in a spreadsheet."""

import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import fsspec
import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from distreg_dask.core.table import Table
from distreg_dask.errors import InputError, without_secrets
from distreg_dask.readers.filesystems import has_buckets, require_bucket

PathOrUrl = str | os.PathLike[str]

# Text that a spreadsheet would run as a formula. A signed number is not one.
_FORMULA = re.compile(r"\s*[=@]|[\t\r]|\s*[+-](?!\d*\.?\d*([eE][+-]?\d+)?$)")


def is_parquet(location: PathOrUrl) -> bool:
    """Return True for a Parquet file's name and False for a CSV file's. Refuse any other name."""
    suffix = Path(location).suffix.lower()
    if suffix not in (".csv", ".parquet", ".pq"):
        raise InputError(
            f"{without_secrets(os.fspath(location))}: end the output's name in .csv or .parquet."
        )
    return suffix != ".csv"


@contextmanager
def atomic_write(location: PathOrUrl) -> Iterator[IO[bytes]]:
    """Open a file for writing that appears at its path or URL only once it is complete."""
    name = os.fspath(location)
    if "://" in name:
        filesystem, path = fsspec.core.url_to_fs(name, use_listings_cache=False)
        require_bucket(filesystem, path)
        with tempfile.TemporaryFile() as file:
            yield file
            file.seek(0)
            if not has_buckets(filesystem):  # In an object store, this would create the bucket.
                filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
            with filesystem.open(path, "wb") as remote:
                shutil.copyfileobj(file, remote)
        return
    final = Path(name)
    partial = final.parent / f".{uuid.uuid4().hex}.partial"
    try:
        if final.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        final.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except (IsADirectoryError, NotADirectoryError, FileExistsError, PermissionError) as error:
        raise InputError(
            f"{name} cannot be written: {error.strerror}. Choose another name."
        ) from None
    try:
        with partial.open("wb") as local:
            yield local
        partial.replace(final)
    finally:
        partial.unlink(missing_ok=True)


def write_tables(tables: Iterable[Table], location: PathOrUrl) -> None:
    """Write tables with the same columns one after another, as CSV or Parquet by extension."""
    as_parquet = is_parquet(location)
    with atomic_write(location) as file:
        writer = None
        for table in tables:
            batch = _to_arrow(table if as_parquet else _escape_formulas(table))
            writer = writer or (parquet.ParquetWriter if as_parquet else csv.CSVWriter)(
                file, batch.schema
            )
            writer.write_table(batch)
        if writer is not None:
            writer.close()


def _to_arrow(table: Table) -> pa.Table:
    return pa.table(
        {n: pa.array(c, pa.string() if c.dtype == object else None) for n, c in table.items()}
    )


def _escape_formulas(table: Table) -> Table:
    """Put an apostrophe before any cell or header that a spreadsheet would run as a formula."""

    def escape(value: str) -> str:
        return f"'{value}" if _FORMULA.match(value) else value

    return Table(
        (
            escape(name),
            np.array([*map(escape, column)], object) if column.dtype == object else column,
        )
        for name, column in table.items()
    )
