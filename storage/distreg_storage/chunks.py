"""One Zarr v3 array, chunked along its first axis, with a CRC-32C on every chunk.

Chunks are read straight into the result and written straight from the source. The Zarr library is
not used, because it copies each chunk several times, which would slow every pass over the tiles,
and because it reads a missing chunk as zeros. The tests check that it reads what is written here.

In an object store every file costs a request, so an object's record holds the chunks of its small
arrays *inline*. It has the very bytes that their files would have, so one reader serves both.
"""

from __future__ import annotations

import io
import math
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import IO, Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from distreg_storage.errors import DamagedError
from distreg_storage.files import Buffers, Readable, Writable
from distreg_storage.remote import concurrently

CHUNK_BYTES = 8 << 20
INLINE_BYTES = 256 << 10  # Sending this much takes less time than another request would.
_RECORD_BYTES = 1 << 20
TEXT_CHUNK_ROWS = 1 << 18
_NUMERIC_TYPES = {"bool", "float32", "float64"} | {
    f"{u}int{b}" for u in ("", "u") for b in (8, 16, 32, 64)
}


@dataclass(frozen=True)
class ArrayLayout:
    """An array's type and shape, and how many of its rows make a chunk."""

    data_type: str
    shape: tuple[int, ...]
    chunk_rows: int

    @classmethod
    def of(cls, array: NDArray[Any]) -> ArrayLayout:
        """Return the layout in which to store an array.

        The chunks are of nearly equal size, since Zarr pads the last one to full size. Text is cut
        every `TEXT_CHUNK_ROWS` rows, so that a reader can decode a chunk at a time.
        """
        text = array.dtype.kind in "OUT"
        if not text and array.dtype.name not in _NUMERIC_TYPES:
            raise TypeError(f"an array of {array.dtype} cannot be stored")
        height, chunks = len(np.atleast_1d(array)), max(1, math.ceil(array.nbytes / CHUNK_BYTES))
        rows = max(1, min(height, TEXT_CHUNK_ROWS) if text else math.ceil(height / chunks))
        return cls("string" if text else array.dtype.name, array.shape, rows)

    @property
    def nbytes(self) -> int:
        """The approximate size of the array. A string counts as 16 bytes."""
        width = 16 if self.data_type == "string" else np.dtype(self.data_type).itemsize
        return width * math.prod(self.shape)

    def metadata(self) -> dict[str, Any]:
        """Return the content of the array's ``zarr.json``."""
        chunk = [self.chunk_rows, *(max(1, size) for size in self.shape[1:])][: len(self.shape)]
        if self.data_type == "string":
            fill, codec = "", {"name": "vlen-utf8", "configuration": {}}
        else:
            fill = np.zeros((), self.data_type).item()
            codec = {"name": "bytes", "configuration": {"endian": "little"}}
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape),
            "data_type": self.data_type,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": fill,
            "codecs": [codec, {"name": "crc32c"}],
        }

    def chunk_name(self, index: int) -> str:
        """Return a chunk's path in the array, such as ``c/3/0`` for a matrix's fourth chunk."""
        return "/".join(["c", str(index), *"0" * len(self.shape)][: len(self.shape) + 1])


def write_chunks(
    files: Writable, path: str, layout: ArrayLayout, array: NDArray[Any], durable: bool
) -> None:
    """Write every chunk of an array under `path`, each followed by its checksum."""
    array = np.atleast_1d(array)
    for index, start in enumerate(range(0, len(array) if array.size else 0, layout.chunk_rows)):
        buffers = encode_chunk(layout, array[start : start + layout.chunk_rows])
        files.write(f"{path}/{layout.chunk_name(index)}", buffers, durable)


def encode_chunk(layout: ArrayLayout, rows: NDArray[Any]) -> Buffers:
    """Return the bytes of one chunk: its rows, padded to the chunk's size, and their checksum."""
    lacking = layout.chunk_rows - len(rows)
    if layout.data_type == "string":
        texts = np.concatenate(
            [rows.astype(object), np.full((lacking, *rows.shape[1:]), "", object)]
        )
        payloads = [np.frombuffer(_text_codec().encode(texts), np.uint8)]
    else:
        padding = np.zeros((lacking, *rows.shape[1:]), rows.dtype)
        little = np.ascontiguousarray(rows, rows.dtype.newbyteorder("<"))
        payloads = [_as_bytes(little), _as_bytes(padding)]
    checksum = 0
    for payload in payloads:
        checksum = google_crc32c.extend(checksum, payload)
    return [*(payload.data for payload in payloads), checksum.to_bytes(4, "little")]


def read_chunks(
    files: Readable,
    key: str,
    name: str,
    layout: ArrayLayout,
    rows: slice | None,
    at_once: bool = False,
) -> NDArray[Any]:
    """Read and check the chunks that hold `rows` of the array `name` in the object `key`.

    With `at_once`, several are requested at a time.
    """
    if layout.data_type != "string" and layout.data_type not in _NUMERIC_TYPES:
        raise DamagedError(key, f"{name} has the unknown type {layout.data_type!r}")
    text, step = layout.data_type == "string", layout.chunk_rows
    dtype = np.dtype(object) if text else np.dtype(layout.data_type).newbyteorder("<")
    height, *rest = layout.shape or (1,)
    start, stop, _ = (rows or slice(None)).indices(height)
    if stop <= start or 0 in rest:
        return np.empty((max(0, stop - start), *rest), dtype)

    indices = range(start // step, math.ceil(stop / step))
    out = np.empty((len(indices), step, *rest), dtype)

    def read(position: int) -> None:
        chunk = f"{name}/{layout.chunk_name(indices[position])}"
        try:
            file: Any = files.open(f"{key}/{chunk}")
        except FileNotFoundError:
            raise DamagedError(key, f"{chunk} is missing") from None
        with file:
            if text:
                data = np.frombuffer(file.read(), np.uint8)
                payload, checksum = data[:-4], data[-4:].tobytes()
            else:
                payload = _as_bytes(out[position : position + 1])
                file.readinto(payload.data)
                checksum = file.read(5)
        if checksum != google_crc32c.value(payload).to_bytes(4, "little"):
            raise DamagedError(key, f"{chunk} fails its checksum")
        if text:
            out[position] = _text_codec().decode(payload).reshape(step, *rest)

    if at_once:
        concurrently(read, range(len(indices)))
    else:
        for position in range(len(indices)):
            read(position)
    first = indices[0] * step
    result: NDArray[Any] = out.reshape(-1, *rest)[start - first : stop - first]
    return result if layout.shape else result.reshape(())


def choose_inline(arrays: Mapping[str, NDArray[Any]]) -> set[str]:
    """Return the names of an object's small arrays, or of the smallest if they are too many."""
    sizes = {name: _stored_bytes(array) for name, array in arrays.items()}
    names = sorted(sizes, key=sizes.__getitem__)
    totals = accumulate(sizes[name] for name in names)
    return {
        name
        for name, total in zip(names, totals, strict=True)
        if sizes[name] <= INLINE_BYTES and total <= _RECORD_BYTES
    }


def _stored_bytes(array: NDArray[Any]) -> int:
    """Return an array's size. Text is encoded to find it, unless it has too many rows to inline."""
    layout = ArrayLayout.of(array)
    if layout.data_type != "string" or not 0 < layout.nbytes <= INLINE_BYTES:
        return layout.nbytes
    return len(_text_codec().encode(array.astype(object).reshape(-1)))


@dataclass(frozen=True)
class PendingFiles:
    """Collects what is written to it, by path, and copies nothing."""

    buffers: dict[str, Buffers] = field(default_factory=dict)

    def write(self, path: str, buffers: Buffers, durable: bool, exclusive: bool = False) -> bool:
        """Keep a file's buffers."""
        self.buffers[path] = buffers
        return True

    def as_text(self) -> dict[str, str]:
        """Return each file's content as base64, by path."""
        return {path: b64encode(b"".join(parts)).decode() for path, parts in self.buffers.items()}


@dataclass(frozen=True)
class InlineChunks:
    """The chunks that a record holds, by their paths in the object at `key`."""

    key: str
    texts: Mapping[str, str]

    def open(self, path: str) -> IO[bytes]:
        """Open a chunk for reading, or raise `FileNotFoundError`."""
        if (text := self.texts.get(path.removeprefix(f"{self.key}/"))) is None:
            raise FileNotFoundError(path)
        return io.BytesIO(b64decode(text))


def _as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def _text_codec() -> Any:
    from numcodecs import VLenUTF8

    return VLenUTF8()
