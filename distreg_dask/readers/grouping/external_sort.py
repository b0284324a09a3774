"""An external sort that groups rows by an integer code.

Rows are buffered until they fill the memory budget, counting-sorted by code into a *run*, and
written to a temporary file. The rows of any code are then one contiguous range of each run. The
file has no name, so the system frees it however the process ends.
"""

from __future__ import annotations

import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import numpy as np

from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.jit import compiled
from distreg_dask.errors import RunError

_ALIGNMENT = 64


@dataclass(frozen=True)
class _SpilledArray:
    """The place of an array in the temporary file."""

    file: IO[bytes]
    offset: int
    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]

    @classmethod
    def write(cls, file: IO[bytes], array: Array) -> _SpilledArray:
        """Append an array to the file."""
        file.write(bytes(-file.tell() % _ALIGNMENT))
        spilled = cls(file, file.tell(), array.dtype, array.shape)
        file.write(array.data)
        file.flush()
        return spilled

    def read(self) -> Array:
        """Map the array afresh, so that its pages do not stay in our memory after their use."""
        return np.asarray(np.memmap(self.file, self.dtype, "c", self.offset, self.shape))


@dataclass(frozen=True)
class _SortedRun:
    """Sorted rows: code c is at ``offsets[c - first]:offsets[c - first + 1]``.

    `arrays` holds the offsets and the columns, each in memory or in the temporary file.
    """

    first: int
    last: int
    arrays: dict[str, Array | _SpilledArray]

    def __getitem__(self, name: str) -> Array:
        array = self.arrays[name]
        return array.read() if isinstance(array, _SpilledArray) else array


class SpillFile:
    """The temporary file that some sorters share, and the `room` for runs that stay in memory."""

    def __init__(self, room: int) -> None:
        self._room, self._lock = room, threading.Lock()
        self._file: IO[bytes] | None = None

    def reserve(self, nbytes: int) -> bool:
        """Take some of the room, and return True, if that much is left."""
        with self._lock:
            fits = nbytes <= self._room
            self._room -= nbytes * fits
        return fits

    def write(self, run: _SortedRun) -> _SortedRun:
        """Move a run's arrays into the file."""
        try:
            with self._lock:
                self._file = self._file or tempfile.TemporaryFile(prefix="distreg-rows-")  # noqa: SIM115
                spilled = {
                    name: _SpilledArray.write(self._file, run[name])
                    for name in run.arrays
                    if run[name].size  # An empty array cannot be mapped.
                }
        except OSError as error:
            raise RunError(
                f"Rows could not be written to {tempfile.gettempdir()} to be sorted: {error}. "
                "Set TMPDIR to a folder with room for the points."
            ) from error
        return _SortedRun(run.first, run.last, run.arrays | spilled)

    def close(self) -> None:
        """Free the file."""
        if self._file is not None:
            with suppress(OSError):  # After a failed write, closing tries to write again.
                self._file.close()


class ExternalSorter:
    """Takes rows in any order, as named two-dimensional arrays, and gives them back by code.

    Parameters
    ----------
    memory : the bytes of rows to hold at once, counting the copy that sorting makes
    spill_file : where the runs go that cannot stay in memory
    """

    def __init__(self, memory: int, spill_file: SpillFile) -> None:
        self._run_bytes, self._spill_file = memory // 2, spill_file
        self._buffer: list[tuple[Array, dict[str, Array]]] = []
        self._buffer_bytes = 0
        self._runs: list[_SortedRun] = []

    def add(self, codes: Array, columns: dict[str, Array]) -> None:
        """Add rows. Batches may differ in precision, and a column that one lacks is all ones."""
        self._buffer.append((codes, columns))
        self._buffer_bytes += codes.nbytes + sum(column.nbytes for column in columns.values())
        if self._buffer_bytes > self._run_bytes:
            self._runs.append(self._spill_file.write(self._sort_buffer()))

    def finish(self) -> None:
        """Sort the rows that are still buffered. After this, `take` is thread-safe."""
        if self._buffer:
            stays = not self._runs and self._spill_file.reserve(self._buffer_bytes)
            run = self._sort_buffer()
            self._runs.append(run if stays else self._spill_file.write(run))

    def take(self, codes: Array, sizes: Array, into: dict[str, Array]) -> None:
        """Fill the arrays of `into` with the rows of each code in turn, in order of arrival.

        `sizes` gives the number of rows of each code.
        """
        cursors = offsets_of(sizes)[:-1]
        for run in self._runs:
            inside = np.flatnonzero((codes >= run.first) & (codes <= run.last))
            if not len(inside):
                continue
            offsets, positions = run["offsets"], codes[inside] - run.first
            starts, stops = offsets[positions], offsets[positions + 1]
            for name in into.keys() & run.arrays.keys():
                copy_ranges(run[name], starts, stops, into[name], cursors[inside])
            cursors[inside] += stops - starts

    def _sort_buffer(self) -> _SortedRun:
        batches, self._buffer, self._buffer_bytes = self._buffer, [], 0
        codes = np.concatenate([codes for codes, _ in batches])
        first, last = int(codes.min()), int(codes.max())
        codes -= first
        offsets = offsets_of(np.bincount(codes))
        arrays: dict[str, Array | _SpilledArray] = {"offsets": offsets}
        for name in {name for _, columns in batches for name in columns}:
            present = [columns[name] for _, columns in batches if name in columns]
            dtype = np.result_type(*{column.dtype for column in present})
            arrays[name] = ordered = np.empty((len(codes), present[0].shape[1]), dtype)
            cursors, start = offsets[:-1].copy(), 0
            for batch_codes, columns in batches:
                count = len(batch_codes)
                column = columns[name] if name in columns else np.ones((count, ordered.shape[1]))
                column = np.require(column, dtype, ["C", "W"])
                _scatter(column, codes[start : start + count], cursors, ordered)
                start += count
        return _SortedRun(first, last, arrays)


@compiled
def _scatter(rows: Array, codes: Array, cursors: Array, ordered: Array) -> None:
    for row in range(len(rows)):
        destination = cursors[codes[row]]
        cursors[codes[row]] += 1
        for column in range(rows.shape[1]):
            ordered[destination, column] = rows[row, column]


@compiled
def copy_ranges(rows: Array, starts: Array, stops: Array, into: Array, destinations: Array) -> None:
    """Copy each range of `rows` to its destination, which is a row of `into`."""
    for index in range(len(starts)):
        shift = destinations[index] - starts[index]
        for row in range(starts[index], stops[index]):
            for column in range(rows.shape[1]):
                into[row + shift, column] = rows[row, column]
