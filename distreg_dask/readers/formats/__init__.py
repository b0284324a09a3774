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

from distreg_dask.core.bags import BagArray
from distreg_dask.errors import DistregError, InputError
from distreg_dask.readers.filesystems import is_outage
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.sources import Source, describe_error, is_anndata_object, split_name
from distreg_dask.readers.table import Portion, RowBatch, SourceTable

# The module that has the function `open_<format>`, and what messages call the format.
_FORMATS = {
    "delimited": ("delimited", "a text table"),
    "json_lines": ("json_lines", "JSON Lines"),
    "parquet": ("parquet", "Parquet"),
    "partitioned": ("parquet", "partitioned Parquet"),
    "feather": ("parquet", "Arrow"),
    "workbook": ("workbook", "a workbook"),
    "fcs": ("fcs", "FCS"),
    "npy": ("npy", "a NumPy array"),
    "npz": ("npy", "a NumPy archive"),
    "zarr": ("arrays.stores", "Zarr"),
    "bags": ("arrays.in_memory", "bags"),
    "h5ad": ("anndata", "AnnData"),
    "anndata": ("anndata", "AnnData"),
    "frame": ("frames", "a table"),
}
_SIGNATURES = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0": "feather",
    b"\x93NUMPY": "npy",
    b"\x89HDF": "h5ad",
    b"PK\x03\x04": "workbook",
    b"FCS2.0  ": "fcs",
    b"FCS3.": "fcs",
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
    with ExitStack() as resources:
        with translate_errors(source, "a file"):
            kind, file = _detect_format(source, resources)
        module, title = _FORMATS[kind]
        with translate_errors(source, title):
            opener = getattr(import_module(f"{__name__}.{module}"), f"open_{kind}")
            table: SourceTable = opener(
                ReadContext(source, options, schema, is_target_table, resources, file, portion)
            )

        def read(columns: Sequence[str]) -> Iterator[RowBatch]:
            with translate_errors(source, title):
                yield from table.read(columns)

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
    if not start:
        raise InputError(f"{source.display_name} is empty.")
    named = split_name(source.name)[1]
    if named in (None, "delimited", "zarr"):
        named = next(
            (kind for signature, kind in _SIGNATURES.items() if start.startswith(signature)), None
        )
    return named or "delimited", file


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
