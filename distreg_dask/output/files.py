"""Writing output files atomically, and tables in a form that is safe to open in a spreadsheet."""

import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from distreg_dask.core.table import Table, is_text
from distreg_dask.errors import InputError, without_secrets
from distreg_dask.readers.filesystems import filesystem_of, has_buckets, require_bucket

PathOrUrl = str | os.PathLike[str]

_TABLE_SUFFIXES = (".csv", ".parquet", ".pq")
# Text that a spreadsheet would run as a formula. A signed number is not one.
_FORMULA = re.compile(r"\s*[=@]|[\t\r]|\s*[+-](?!\d*\.?\d*([eE][+-]?\d+)?$)")


def is_parquet(location: PathOrUrl) -> bool:
    """Return True for a Parquet file's name and False for a CSV file's. Refuse any other name."""
    suffix = Path(location).suffix.lower()
    if suffix not in _TABLE_SUFFIXES:
        raise InputError(
            f"{without_secrets(os.fspath(location))}: end the output's name in .csv or .parquet."
        )
    return suffix != ".csv"


def output_kind(location: PathOrUrl, zarr: bool = False) -> Literal["file", "parts", "zarr"]:
    """Return whether a name is that of a table file, a folder of Parquet parts or a Zarr store.

    A folder's name ends in a slash, or has no extension. "-" is refused, since it is usually meant
    as the standard output. So is Zarr, unless `zarr` is set.
    """
    name = os.fspath(location)
    suffix = Path(name).suffix.lower()
    if suffix == ".zarr":
        if zarr:
            return "zarr"
    elif name.endswith(("/", os.sep)) or not (suffix or name in ("", "-")):
        return "parts"
    elif suffix in _TABLE_SUFFIXES:
        return "file"
    raise InputError(
        f"{without_secrets(name)}: end the output's name in {'.zarr, ' * zarr}.csv or .parquet, or "
        "in a slash for a folder of Parquet parts."
    )


def part_name(number: int) -> str:
    """Return the name of a Parquet part. Readers take the parts in the order of their names."""
    return f"part-{number:08d}.parquet"


@contextmanager
def atomic_write(location: PathOrUrl) -> Iterator[IO[bytes]]:
    """Open a file for writing that appears at its path or URL only once it is complete."""
    name = os.fspath(location)
    if "://" in name:
        filesystem, path = filesystem_of(name)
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
        with partial.open("w+b") as local:
            yield local
        partial.replace(final)
    finally:
        partial.unlink(missing_ok=True)


def write_tables(
    tables: Iterable[Table], location: PathOrUrl, metadata: Mapping[str, str] | None = None
) -> None:
    """Write tables with the same columns one after another, as CSV or Parquet by extension.

    Parquet keeps the `metadata` in its schema.
    """
    as_parquet = is_parquet(location)
    with atomic_write(location) as file:
        writer = None
        for table in tables:
            batch = _to_arrow(table if as_parquet else _escape_formulas(table), metadata)
            writer = writer or (parquet.ParquetWriter if as_parquet else csv.CSVWriter)(
                file, batch.schema
            )
            writer.write_table(batch)
        if writer is not None:
            writer.close()


def parquet_bytes(table: Table, metadata: Mapping[str, str] | None = None) -> bytes:
    """Return a table as the content of a Parquet file."""
    file = pa.BufferOutputStream()
    texts = [name for name, column in table.items() if is_text(column)]
    parquet.write_table(_to_arrow(table, metadata), file, use_dictionary=texts)
    return bytes(file.getvalue())


def _to_arrow(table: Table, metadata: Mapping[str, str] | None) -> pa.Table:
    return pa.table(
        {n: pa.array(c, pa.string() if is_text(c) else None) for n, c in table.items()},
        metadata=metadata,
    )


def _escape_formulas(table: Table) -> Table:
    """Put an apostrophe before any cell or header that a spreadsheet would run as a formula."""

    def escape(value: str) -> str:
        return f"'{value}" if _FORMULA.match(value) else value

    return Table(
        (
            escape(name),
            np.array([*map(escape, column)], object) if is_text(column) else column,
        )
        for name, column in table.items()
    )
