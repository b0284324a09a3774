"""Opening a source of any format as a `SourceTable`.

`open_table` picks the format by the file's extension or first bytes, and calls that format's
``open_<format>(context)``. To add a format, write that function, and list it in `_FORMATS` here and
its extensions in `sources.FORMATS`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from typing import IO
from zipfile import ZipFile

from distreg_dask.core.bags import BagArray
from distreg_dask.errors import DistregError, InputError
from distreg_dask.readers import limits
from distreg_dask.readers.filesystems import is_outage
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.sources import (
    Source,
    describe_error,
    format_of,
    is_anndata_object,
    split_name,
)
from distreg_dask.readers.table import EmptyPart, Portion, RowBatch, SourceTable
from distreg_dask.readers.vectors import VectorPortion, vector_widths, with_vectors
from distreg_dask.readers.zipped import ZippedStore, zarr_prefix

# The module that has the function `open_<format>`, and what messages call the format.
_FORMATS = {
    "delimited": ("delimited", "a text table"),
    "json_lines": ("json_lines", "JSON Lines"),
    "parquet": ("parquet", "Parquet"),
    "partitioned": ("parquet", "partitioned Parquet"),
    "delta": ("delta", "a Delta table"),
    "feather": ("ipc", "Arrow"),
    "workbook": ("workbook", "a workbook"),
    "fcs": ("fcs", "FCS"),
    "npy": ("npy", "a NumPy array"),
    "npz": ("npy", "a NumPy archive"),
    "zarr": ("arrays.stores", "Zarr"),
    "bags": ("arrays.in_memory", "bags"),
    "h5ad": ("anndata", "AnnData or HDF5"),
    "anndata": ("anndata", "AnnData"),
    "frame": ("frames", "a table"),
}


@contextmanager
def open_table(
    source: Source,
    options: ReadOptions,
    schema: Schema | None,
    *,
    is_target_table: bool = False,
    portion: Portion | None = None,
) -> Iterator[SourceTable]:
    """Open any source, or a portion of it. A fault in its content is raised as `InputError`."""
    widths = None
    if isinstance(portion, VectorPortion):
        widths, portion = portion.widths, portion.own
    with ExitStack() as resources:
        with translate_errors(source, "a file"):
            kind, file = _detect_format(source, resources)
            kind, opened = _look_into_zip(source, kind, file, resources)
        module, title = _FORMATS[kind]
        context = ReadContext(opened, options, schema, is_target_table, resources, file, portion)
        with translate_errors(source, title):
            opener = getattr(import_module(f"{__name__}.{module}"), f"open_{kind}")
            table: SourceTable = opener(context)
            if not is_target_table:
                table = with_vectors(table, widths or vector_widths(table, options, schema))

        def read(columns: Sequence[str]) -> Iterator[RowBatch]:
            rows = 0
            with translate_errors(source, title):
                for batch in table.read(columns):
                    rows += len(batch)
                    yield batch
            if not (rows or portion or is_target_table) and _holds_bags(table, context):
                raise EmptyPart(f"{table.display_name} has no rows. Give a row per point.")

        def split(rows: int) -> Sequence[Portion]:
            with translate_errors(source, title):
                return table.split(rows) if table.split else []

        yield replace(table, read=read, split=table.split and split)


def _detect_format(source: Source, resources: ExitStack) -> tuple[str, IO[bytes] | None]:
    """Return the source's format and, if the source is a single file, that file opened."""
    if source.layout == "memory":
        if is_anndata_object(source.content):
            return "anndata", None
        return "bags" if isinstance(source.content, BagArray) else "frame", None
    if source.layout != "file":
        return source.layout, None
    file = resources.enter_context(source.open())
    start = file.read(8)
    file.seek(0)
    stem, named = split_name(source.name)
    if not start:
        # With no header to write, Spark leaves a part that has no rows without a byte.
        error = EmptyPart if stem.startswith("part-") else InputError
        raise error(f"{source.display_name} is empty.")
    if (shown := format_of(start)) == "netcdf3":
        raise InputError(
            f"{source.display_name} is a netCDF-3 file, which cannot be read. Convert it to Zarr, "
            'as with xarray.open_dataset(path).to_zarr("data.zarr"), or to netCDF-4, as with '
            "`nccopy -k nc4`."
        )
    if named in (None, "delimited", "zarr"):
        named = shown
    return named or "delimited", file


def _look_into_zip(
    source: Source, kind: str, file: IO[bytes] | None, resources: ExitStack
) -> tuple[str, Source]:
    """Return the Zarr store in a zip archive, or else the format and the source as they are."""
    if kind != "workbook" or file is None or split_name(source.name)[1] == "workbook":
        return kind, source
    archive = resources.enter_context(ZipFile(file))
    if (prefix := zarr_prefix(archive)) is None:
        return kind, source
    limits.check_archive(source.display_name, archive)
    store = ZippedStore(archive, prefix)
    return "zarr", replace(source, layout="zarr", filesystem=store, path=store.root)


def _holds_bags(table: SourceTable, context: ReadContext) -> bool:
    """Return whether a table's rows say which bags they belong to, so that it is not one itself."""
    options, schema = context.options, context.schema or Schema()
    if options.bag_from or schema.bag_from:
        return False
    return bool(options.window or schema.window or table.lookup.find(context.bag))


@contextmanager
def translate_errors(source: Source, title: str) -> Iterator[None]:
    """Turn the many exceptions that parsers raise on damaged input into `InputError`.

    A failure of the network or the store becomes `ConnectionError` instead.
    """
    try:
        yield
    except (DistregError, ConnectionError, TimeoutError, ImportError, NameError):
        raise
    except Exception as error:
        local = "://" not in source.name
        reason = describe_error(
            error, "" if local else source.filesystem.unstrip_protocol(source.path)
        )
        if is_outage(error):
            raise ConnectionError(
                f"{source.display_name} could not be fetched ({reason})"
            ) from None
        advice = "Check that it is complete, and in that format."
        raise InputError(
            f"{source.display_name} cannot be read as {title} ({reason}). "
            + ("Check its permissions." if isinstance(error, PermissionError) else advice)
        ) from None
