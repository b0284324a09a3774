"""Small arrays that an object's record holds, in place of two files each.

In an object store every file costs a request, and most objects have many small arrays. The record
has the very bytes that each chunk's file would have, as base64, so one reader serves both.
"""

import io
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import IO

from distreg_storage.chunks import ArrayLayout
from distreg_storage.files import Buffers

# Sending this much takes less time than another request would.
INLINE_BYTES = 256 << 10
_RECORD_BYTES = 1 << 20


def choose_inline(layouts: Mapping[str, ArrayLayout]) -> set[str]:
    """Return the names of an object's small arrays, or of the smallest if they are too many."""
    names = sorted(layouts, key=lambda name: layouts[name].nbytes)
    totals = accumulate(layouts[name].nbytes for name in names)
    return {
        name
        for name, total in zip(names, totals, strict=True)
        if layouts[name].nbytes <= INLINE_BYTES and total <= _RECORD_BYTES
    }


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
