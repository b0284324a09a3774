"""Parquet files, and partitioned folders of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, takewhile
from typing import IO, Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from distreg_dask.core.arrays import Array, batches
from distreg_dask.errors import InputError, listing
from distreg_dask.readers import limits
from distreg_dask.readers.column_lookup import fold_name
from distreg_dask.readers.filesystems import files_under, is_local
from distreg_dask.readers.formats import translate_errors
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.formats.frames import number_rows
from distreg_dask.readers.formats.strips import column_strips, side_by_side
from distreg_dask.readers.sources import table_files
from distreg_dask.readers.table import RowBatch, SourceTable, column_names, index_columns
from distreg_dask.readers.vectors import list_columns

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_CALENDAR = ("year", "quarter", "month", "week", "day", "date", "dt", "ds", "hour", "minute")
_PAGE_BYTES = 2**20  # Most writers make pages of at most this size.


@dataclass(frozen=True)
class RowGroups:
    """A `Portion` of Parquet: some whole `files` of a folder, or some row `groups` of one file."""

    rows: int
    files: tuple[str, ...] = ()
    groups: range | None = None
    has_whole_bags = False


def open_parquet(context: ReadContext) -> SourceTable:
    """Open one Parquet file. Any ``key=value`` folders above it become non-feature columns."""
    file = _open_file(context.file)
    folders = reversed(context.source.path.split("/")[:-1])
    keys = _parse_partition_keys(takewhile(lambda folder: "=" in folder, folders))
    own = (schema := file.schema_arrow).names
    names = column_names([*own, *(key for key in keys if key not in own)])

    groups = context.portion.groups if isinstance(context.portion, RowGroups) else None

    def read(columns: Sequence[str]) -> Iterator[RowBatch]:
        return number_rows(_read_batches(context.file, columns, keys, context.display_name, groups))

    return SourceTable(
        context.display_name,
        names,
        read,
        non_features=index_columns(names) + names[len(own) :],
        split=lambda rows: _split_file(file.metadata, rows),
        lists=list_columns(schema),
    )


def open_partitioned(context: ReadContext) -> SourceTable:
    """Open a folder of Parquet files. Each ``key=value`` in their paths is a column of text."""
    filesystem, root = context.source.filesystem, context.source.path
    if isinstance(portion := context.portion, RowGroups):
        # A portion starts with the folder's first file, which gives the columns and is not read.
        paths, to_read, groups = list(portion.files), portion.files[1:], portion.groups
    else:
        paths = table_files(root, files_under(filesystem, root))
        to_read, groups = tuple(paths), None
    if not paths:
        raise InputError(f"{context.display_name} holds no Parquet files.")

    def keys_of(path: str) -> dict[str, str]:
        return _parse_partition_keys(path[len(root) :].split("/")[:-1])

    def names_in(file: Any, path: str) -> tuple[str, ...]:
        return column_names(dict.fromkeys([*file.schema_arrow.names, *keys_of(path)]))

    @contextmanager
    def opened(path: str) -> Iterator[IO[bytes]]:
        """Open one of the files, so that a fault in it is reported under its own name."""
        source, rest = context.source.for_worker(), path[len(root) :]
        file = replace(source, path=path, _display_name=source.display_name + rest)
        with translate_errors(file, "Parquet"), filesystem.open(path, "rb") as handle:
            yield handle

    with opened(paths[0]) as handle:
        first = _open_file(handle)
        names, lists = names_in(first, paths[0]), list_columns(first.schema_arrow)

    def read_files(columns: Sequence[str]) -> Iterator[Any]:
        for path in to_read:
            with opened(path) as handle:
                if lacking := set(columns) - set(names_in(_open_file(handle), path)):
                    raise InputError(
                        f"{context.display_name}{path[len(root) :]} lacks "
                        f"{listing(sorted(lacking))}, which the folder's first file has. Give "
                        "every file the same columns."
                    )
                yield from _read_batches(
                    handle, columns, keys_of(path), context.display_name, groups
                )

    def read_metadata(path: str) -> Any:
        with opened(path) as handle:
            return _open_file(handle).metadata

    @cache
    def file_rows() -> Array:
        """Estimate each file's rows from its size, by the largest one, to open no other."""
        details = files_under(filesystem, root) if not is_local(filesystem) else {}
        sizes = np.array(
            [details.get(path, {}).get("size") or filesystem.size(path) for path in paths]
        )
        largest = int(sizes.argmax())
        rows: Array = sizes * (read_metadata(paths[largest]).num_rows / max(sizes[largest], 1))
        return rows.astype(np.int64) + 1

    def split(rows: int) -> list[RowGroups]:
        portions = []
        for cut in batches(file_rows(), rows):
            files, count = (paths[0], *paths[cut]), int(file_rows()[cut].sum())
            within = _split_file(read_metadata(files[1]), rows) if count > rows else []
            portions += [replace(part, files=files) for part in within] or [RowGroups(count, files)]
        return portions

    return SourceTable(
        context.display_name,
        names,
        lambda columns: number_rows(read_files(columns)),
        non_features=index_columns(names) + calendar_keys(keys_of(paths[0])),
        split=split,
        lists=lists,
    )


def calendar_keys(keys: Iterable[str]) -> tuple[str, ...]:
    """Return the keys of partitions that say when rows were written, and so are not features."""
    return tuple(key for key in column_names(keys) if fold_name(key) in _CALENDAR)


def _open_file(handle: IO[bytes], columns: int = 1, **options: Any) -> Any:
    # Buffered reads keep memory bounded even when the whole file is one row group. Each of the
    # `columns` that are read together has its own buffer.
    size = min(_PAGE_BYTES, max(2**14, limits.STRIP_BYTES // max(columns, 1)))
    return pyarrow.parquet.ParquetFile(
        handle, buffer_size=size, pre_buffer=False, page_checksum_verification=True, **options
    )


def _split_file(metadata: Any, rows: int) -> list[RowGroups]:
    sizes = np.array([metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)], int)
    return [
        RowGroups(int(sizes[cut].sum()), groups=range(cut.start, cut.stop))
        for cut in batches(sizes, rows)
    ]


def _parse_partition_keys(folders: Iterable[str]) -> dict[str, str]:
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {unquote(key): unquote(value).replace(_NULL_PARTITION, "") for key, value in pairs}


def _read_batches(
    handle: IO[bytes],
    columns: Sequence[str],
    keys: dict[str, str],
    display_name: str,
    groups: range | None = None,
) -> Iterator[Any]:
    file = _open_file(handle)
    metadata = file.metadata
    groups = groups or range(metadata.num_row_groups)
    for group in map(metadata.row_group, groups):
        packed = sum(
            group.column(index).total_compressed_size for index in range(group.num_columns)
        )
        limits.check_expansion(display_name, packed, group.total_byte_size)
    stored = (schema := file.schema_arrow).names
    wanted = set(columns)
    chosen = [raw for raw, name in zip(stored, column_names(stored), strict=True) if name in wanted]
    absent = {key: value for key, value in keys.items() if key not in stored}
    has_lists = any(list_columns(schema))
    cells = _values_per_row(metadata, groups, set(chosen)) if has_lists else len(chosen)
    rows = limits.batch_rows(
        cells, _max_dictionary_bytes_per_row(handle, metadata, groups, set(chosen))
    )
    for batch in _row_group_batches(handle, metadata, groups, chosen, rows):
        for key, value in absent.items():
            batch = batch.append_column(key, pa.repeat(value, len(batch)))
        yield batch


def _values_per_row(metadata: Any, groups: range, columns: set[str]) -> int:
    """Return how many values some columns have in a row, counting each one of a list."""
    most = len(columns)
    for group in map(metadata.row_group, groups):
        chunks = map(group.column, range(group.num_columns))
        # The path of a list's values is its name and two more parts, as in emb.list.element.
        values = sum(c.num_values for c in chunks if c.path_in_schema.rsplit(".", 2)[0] in columns)
        most = max(most, values // max(group.num_rows, 1))
    return most


def _row_group_batches(
    handle: IO[bytes], metadata: Any, groups: range, columns: Sequence[str], rows: int
) -> Iterator[Any]:
    """Yield batches of `rows`, in strips if a page of every column would not fit in memory."""
    largest = max((metadata.row_group(index).total_byte_size for index in groups), default=0)
    # A column holds its page, and its dictionary or the page as it was stored.
    column_bytes = 2**14 + 2 * min(largest / max(metadata.num_columns, 1), _PAGE_BYTES)
    strips = column_strips(columns, column_bytes)
    file = _open_file(handle, len(strips[0]), metadata=metadata)

    def read(strip: Sequence[str], some: list[int]) -> Iterator[Any]:
        yield from file.iter_batches(rows, some, list(strip), use_threads=False)

    for some in [list(groups)] if len(strips) == 1 else [[index] for index in groups]:
        yield from side_by_side([read(strip, some) for strip in strips])


def _max_dictionary_bytes_per_row(
    handle: IO[bytes], metadata: Any, groups: range, columns: set[str]
) -> int:
    """Return the most bytes of dictionary-encoded text that one row can expand to.

    A dictionary stores a long text once, so the file's size does not bound the size of a batch.
    """
    longest = 0
    for index in groups:
        group = metadata.row_group(index)
        chunks = filter(_has_text_dictionary, map(group.column, range(group.num_columns)))
        if not (names := [c.path_in_schema for c in chunks if c.path_in_schema in columns]):
            continue
        file = _open_file(handle, metadata=metadata, read_dictionary=names)
        for first in islice(file.iter_batches(1, [index], names, use_threads=False), 1):
            lengths = (pyarrow.compute.binary_length(d).to_numpy() for d in _dictionaries(first))
            longest = max(longest, sum(int(length.max(initial=0)) for length in lengths))
    return longest


def _has_text_dictionary(chunk: Any) -> bool:
    """Return whether a column chunk holds dictionary-encoded text.

    Arrow cannot read a delta-coded page as a dictionary. That is harmless here, because only the
    first row is read, and such pages come after it.
    """
    return chunk.physical_type == "BYTE_ARRAY" and any("DICTIONARY" in e for e in chunk.encodings)


def _dictionaries(batch: Any) -> list[Any]:
    return [column.dictionary for column in batch.columns if pa.types.is_dictionary(column.type)]
