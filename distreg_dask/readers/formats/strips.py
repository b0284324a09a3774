"""Reading a table that is stored by column, when a slice of all its columns is too large."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, TypeVar

import pyarrow as pa

from distreg_dask.errors import RunError
from distreg_dask.readers import limits

Name = TypeVar("Name")


def column_strips(columns: Sequence[Name], column_bytes: float) -> list[Sequence[Name]]:
    """Cut columns, each of which takes `column_bytes` to read, into strips that can be held."""
    if len(columns) * column_bytes <= limits.UNPACKED_BYTES:
        return [columns]
    step = max(1, int(limits.STRIP_BYTES / column_bytes))
    return [columns[start : start + step] for start in range(0, len(columns), step)]


def side_by_side(strips: Sequence[Iterable[Any]]) -> Iterator[Any]:
    """Join the record batches of several strips of columns, which are cut at the same rows.

    The strips are read one after another into a temporary file, so that only one is open at a time.
    """
    if len(strips) == 1:
        yield from strips[0]
        return
    with tempfile.TemporaryFile(buffering=0) as file:
        places = []
        for strip in strips:
            places.append([_spill(file, batch) for batch in strip])
            pa.default_memory_pool().release_unused()  # Arrow would keep what the strip took.
        for parts in zip(*places, strict=True):
            batches = [_read_back(file, *place) for place in parts]
            yield pa.RecordBatch.from_arrays(
                [column for batch in batches for column in batch.columns],
                schema=pa.schema([field for batch in batches for field in batch.schema]),
            )


def _spill(file: IO[bytes], batch: Any) -> tuple[int, int]:
    """Append a batch to a file, and return where it starts and how many bytes it takes."""
    sink, start = pa.BufferOutputStream(), file.tell()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    remaining = memoryview(sink.getvalue())
    try:
        while remaining:
            remaining = remaining[file.write(remaining) :]
    except OSError as error:
        raise RunError(
            f"Columns could not be written to {tempfile.gettempdir()} to be joined: {error}. "
            "Set TMPDIR to a folder with room for the points."
        ) from error
    return start, file.tell() - start


def _read_back(file: IO[bytes], start: int, size: int) -> Any:
    file.seek(start)
    return pa.ipc.open_stream(file.read(size)).read_next_batch()
