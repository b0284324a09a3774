"""Integer codes for ids and categories, in order of first appearance."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import Categorical
from distreg_dask.core.jit import compiled
from distreg_dask.readers.cell_parser import as_ids, is_text
from distreg_dask.readers.grouping.digests import hash_strings, hash_texts
from distreg_dask.readers.table import Column


def grow(array: Array, length: int, fill: float = 0) -> Array:
    """Return the array with room for at least `length` rows. Doubling keeps the copying linear."""
    if length <= len(array):
        return array
    larger = np.full((max(length, 2 * len(array)), *array.shape[1:]), fill, array.dtype)
    larger[: len(array)] = array
    return larger


class Vocabulary:
    """The distinct texts of a column, with the (k, 2) hashes of those texts."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.hashes = np.empty((0, 2), np.uint64)
        self._codes: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self.texts)

    def __contains__(self, text: str) -> bool:
        return text in self._codes

    def encode(self, texts: Sequence[str]) -> Array:
        """Return the int32 code of each text. New texts get the next codes."""
        new = [text for text in dict.fromkeys(texts) if text not in self._codes]
        if new:
            start, stop = len(self), len(self) + len(new)
            self._codes.update(zip(new, range(start, stop), strict=True))
            self.texts += new
            self.hashes = grow(self.hashes, stop)
            self.hashes[start:stop] = hash_texts(new)
        return np.array([self._codes[text] for text in texts], np.int32)

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` texts."""
        while len(self) > length:
            del self._codes[self.texts.pop()]

    def decode(self, codes: Array) -> Categorical:
        """Return the codes as a `Categorical` that has only the levels which they use."""
        used = np.zeros(len(self), bool)
        used[codes] = True
        levels = np.array([self.texts[code] for code in np.flatnonzero(used)], object)
        return Categorical((np.cumsum(used, dtype=np.int32) - 1)[codes], levels)


class IdCodes:
    """Codes for a column with millions of distinct values, spread over many batches.

    Arrow's dictionaries last for one batch, and Python's cost too much per row, so values are
    looked up in an open-addressing table, by their 128-bit hash. Only new ones become text.
    """

    def __init__(self) -> None:
        self.vocabulary = Vocabulary()
        # A slot holds the two words of a key, and then 1 + its entry number, or 0 if it is free.
        self._slots = np.zeros((16, 3), np.uint64)
        # This maps entries to codes: " a" and "a" are two entries that share one code.
        self._codes = np.empty(0, np.int32)
        self._count = 0

    def encode(self, column: Column) -> Array:
        """Return the int32 code in `vocabulary` of each row's text."""
        self._reserve(self._count + len(column))
        entries, new = _look_up(self._slots, _make_keys(column), self._count)
        if len(new):
            start, self._count = self._count, self._count + len(new)
            self._codes = grow(self._codes, self._count)
            self._codes[start : self._count] = self.vocabulary.encode(as_ids(column.take(new)))
        codes: Array = self._codes[entries]
        return codes

    def _reserve(self, count: int) -> None:
        if 3 * count > 2 * len(self._slots):
            occupied = self._slots[self._slots[:, 2] > 0]
            self._slots = np.zeros((1 << (3 * count // 2).bit_length(), 3), np.uint64)
            _look_up(self._slots, occupied[np.argsort(occupied[:, 2]), :2].copy(), 0)


def _make_keys(column: Column) -> Array:
    if pa.types.is_signed_integer(column.type) and not column.null_count:
        keys = np.zeros((len(column), 2), np.uint64)
        keys[:, 0] = column.to_numpy()
        return keys
    return hash_strings(column if is_text(column) else column.cast(pa.large_string()))


@compiled
def _look_up(slots: Array, keys: Array, count: int) -> tuple[Array, Array]:
    """Return each key's entry number, and the rows whose keys were new and have been added.

    `count` is the number of entries that `slots` held before the call.
    """
    entries = np.empty(len(keys), np.int32)
    new = np.empty(len(keys), np.int64)
    added = 0
    for row in range(len(keys)):
        first, second = keys[row, 0], keys[row, 1]
        spread = (first ^ (first >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        slot = np.int64(spread >> np.uint64(32)) & (len(slots) - 1)
        while slots[slot, 2] and (slots[slot, 0] != first or slots[slot, 1] != second):
            slot = (slot + 1) & (len(slots) - 1)
        if not slots[slot, 2]:
            new[added] = row
            added += 1
            slots[slot, 0], slots[slot, 1], slots[slot, 2] = first, second, count + added
        entries[row] = np.int64(slots[slot, 2]) - 1
    return entries, new[:added]
