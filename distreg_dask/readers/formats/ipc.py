"""Arrow's IPC formats: files (Feather) and streams.

Arrow unpacks a record batch whole, and cannot say beforehand how large it is. So the sizes are
read here from the batches' headers, which are FlatBuffers as in Arrow's File.fbs and Message.fbs.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa

from distreg_dask.errors import InputError
from distreg_dask.readers import limits
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.formats.frames import number_rows
from distreg_dask.readers.formats.strips import column_strips, side_by_side
from distreg_dask.readers.table import SourceTable, column_names, index_columns
from distreg_dask.readers.vectors import list_columns

# The most that is unpacked at once: a batch of a stream, or one column of a batch of a file.
_UNPACKED_AT_ONCE = 2**29
_CONTINUATION = b"\xff\xff\xff\xff"
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3


def open_feather(context: ReadContext) -> SourceTable:
    """Open an Arrow file or stream, either of which may be named ``.arrow``."""
    handle = context.file
    is_stream = _read_at(handle, 0, 4) == _CONTINUATION
    schema = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(_rewound(handle)).schema
    names = column_names(schema.names)
    step, largest = limits.batch_rows(len(names)), _check_sizes(context, is_stream)

    def slices(batch: Any) -> Iterator[Any]:
        return (batch[start : start + step] for start in range(0, len(batch), step))

    def read_stream() -> Iterator[Any]:
        for batch in pa.ipc.open_stream(_rewound(handle)):
            yield from slices(batch)

    def read_strip(reader: Any, index: int) -> Iterator[Any]:
        yield from slices(reader.get_batch(index))

    def read_file() -> Iterator[Any]:
        # Arrow holds a record batch as stored and as unpacked.
        readers = [
            pa.ipc.open_file(handle, options=pa.ipc.IpcReadOptions(included_fields=list(strip)))
            for strip in column_strips(range(len(names)), 2 * largest / max(len(names), 1))
        ]
        for index in range(readers[0].num_record_batches):
            yield from side_by_side([read_strip(reader, index) for reader in readers])

    return SourceTable(
        context.display_name,
        names,
        lambda columns: number_rows(read_stream() if is_stream else read_file()),
        non_features=index_columns(names),
        lists=list_columns(schema),
    )


def _check_sizes(context: ReadContext, is_stream: bool) -> int:
    """Refuse batches that unpack to too much, and return the bytes of the largest."""
    handle, size, total, largest = context.file, context.size, 0, 0
    for message, body in _stream_messages(context) if is_stream else _file_messages(handle, size):
        if (kind := message.number(1, "B")) not in (_DICTIONARY_BATCH, _RECORD_BATCH):
            continue
        batch = message.table(2) if kind == _RECORD_BATCH else message.table(2).table(1)
        is_compressed, sizes = batch.place(3) is not None, [0]
        for start, length in batch.structs(2, "qq"):
            # A compressed buffer begins with its unpacked length.
            stated = _read_at(handle, body + start, 8) if is_compressed and length else b""
            sizes.append(max(length, int.from_bytes(stated, "little", signed=True)))
        total, largest = total + sum(sizes), max(largest, sum(sizes))
        limits.check_expansion(context.display_name, size, total)
        if (sum(sizes) if is_stream else max(sizes) * is_compressed) > _UNPACKED_AT_ONCE:
            raise InputError(
                f"{context.display_name} has a record batch that unpacks to more than the limit "
                f"of {_UNPACKED_AT_ONCE >> 20} MiB{'' if is_stream else ' in one column'}. Save "
                "it in smaller batches, or as Parquet."
            )
    return largest


def _file_messages(handle: IO[bytes], size: int) -> Iterator[tuple[_FlatTable, int]]:
    """Yield the header of each batch that a file's footer lists, and where its body starts."""
    (length,) = struct.unpack("<i", _read_at(handle, size - 10, 4))
    footer = _FlatTable.root(_read_at(handle, size - 10 - length, length))
    for start, length, _ in (*footer.structs(2, "qi4xq"), *footer.structs(3, "qi4xq")):
        header = _read_at(handle, start, length).removeprefix(_CONTINUATION)
        yield _FlatTable.root(header[4:]), start + length


def _stream_messages(context: ReadContext) -> Iterator[tuple[_FlatTable, int]]:
    """Do as `_file_messages` does, for a stream, which must run to its end mark and no further."""
    start, size = 0, context.size
    while start + 8 <= size:
        (length,) = struct.unpack("<4xI", _read_at(context.file, start, 8))
        if not length and start + 8 == size:
            return
        if not 0 < length < size - start:
            break
        message = _FlatTable.root(_read_at(context.file, start + 8, length))
        yield message, start + 8 + length
        start += 8 + length + message.number(3, "Q")
    raise InputError(
        f"{context.display_name} is an Arrow stream whose end mark is missing, or has more after "
        "it. Check that it is complete, and that its writer was closed."
    )


def _read_at(handle: IO[bytes], start: int, length: int) -> bytes:
    handle.seek(start)
    return handle.read(length)


def _rewound(handle: IO[bytes]) -> IO[bytes]:
    handle.seek(0)
    return handle


@dataclass(frozen=True)
class _FlatTable:
    """A table of a FlatBuffer, whose fields are known by their numbers."""

    data: bytes
    start: int

    @classmethod
    def root(cls, data: bytes) -> _FlatTable:
        return cls(data, cls(data, 0)._follow(0))

    def place(self, field: int) -> int | None:
        index, entry = self.start - self._unpack("i", self.start), 4 + 2 * field
        offset = self._unpack("H", index + entry) if entry < self._unpack("H", index) else 0
        return self.start + offset if offset else None

    def number(self, field: int, code: str) -> int:
        return 0 if (place := self.place(field)) is None else self._unpack(code, place)

    def table(self, field: int) -> _FlatTable:
        if (place := self.place(field)) is None:
            raise ValueError("a batch has no header")
        return _FlatTable(self.data, self._follow(place))

    def structs(self, field: int, codes: str) -> Sequence[tuple[int, ...]]:
        if (place := self.place(field)) is None:
            return []
        start, layout = self._follow(place) + 4, struct.Struct(f"<{codes}")
        stop = start + layout.size * self._unpack("I", start - 4)
        return list(layout.iter_unpack(self.data[start:stop]))

    def _follow(self, place: int) -> int:
        return place + self._unpack("I", place)

    def _unpack(self, code: str, place: int) -> int:
        return int(struct.unpack_from(f"<{code}", self.data, place)[0])
