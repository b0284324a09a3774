"""NumPy's .npy and .npz files, streamed."""

from __future__ import annotations

import math
import zipfile
from dataclasses import replace
from typing import IO, Any

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.readers import limits
from distreg_dask.readers.formats.arrays.tables import group_table
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.formats.matrix import ColumnReader, matrix_table, to_column
from distreg_dask.readers.table import SourceTable


def open_npy(context: ReadContext) -> SourceTable:
    """Open one bag of shape (N, d) or (N,), n bags of shape (n, N, d), or a table of records."""
    points = _NpyArray(context.file, context.size)
    if not points.dtype.names:
        table = group_table(context, {context.options.points or "points": points})
        return replace(table, split=None) if points.is_read_whole else table
    fields = {name: _record_field_reader(points, name) for name in points.dtype.names}
    table = matrix_table(
        context.display_name,
        points.shape[0],
        (),
        lambda a, b: np.empty((b - a, 0)),
        fields,
        portion=context.portion,
        chunk_rows=1,
    )
    return replace(table, lists=tuple(name for name in fields if points.dtype[name].ndim == 1))


def open_npz(context: ReadContext) -> SourceTable:
    """Open an archive that is laid out like a Zarr group, or that holds one array per bag."""
    archive = context.resources.enter_context(zipfile.ZipFile(context.file))
    limits.check_archive(context.display_name, archive)
    arrays = {}
    for member in archive.infolist():
        handle = context.resources.enter_context(archive.open(member))
        arrays[member.filename.removesuffix(".npy")] = _NpyArray(handle, member.file_size)
    if list(arrays) == ["arr_0"]:  # What numpy.savez calls an array that was given no name.
        arrays = {context.options.points or "points": arrays["arr_0"]}
    return replace(group_table(context, arrays), split=None)  # A member is read from its start.


def _record_field_reader(records: Any, name: str) -> ColumnReader:
    return lambda start, stop: to_column(records[start:stop][name])


class _NpyArray:
    """An array in NumPy's format, read by slices of its first axis and never unpickled."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        major, _ = np.lib.format.read_magic(file)
        header = (
            np.lib.format.read_array_header_1_0
            if major == 1
            else np.lib.format.read_array_header_2_0
        )
        # The rows of an array in Fortran's order are scattered over the file.
        self.shape, self.is_read_whole, self.dtype = header(file)
        if self.dtype.hasobject:
            raise ValueError("it holds pickled objects; save points with offsets instead")
        self._file, self._start = file, file.tell()
        if self._start + math.prod(self.shape) * self.dtype.itemsize > size:
            raise ValueError(f"it is too short for its shape {self.shape}")
        self._whole: Array | None = None

    def __getitem__(self, rows: slice) -> Array:
        if self.is_read_whole:
            if self._whole is None:
                self._whole = self._read(0, math.prod(self.shape)).reshape(self.shape, order="F")
            return self._whole[rows]
        start, stop, _ = rows.indices(self.shape[0])
        size = math.prod(self.shape[1:])
        return self._read(start * size, (stop - start) * size).reshape(-1, *self.shape[1:])

    def _read(self, start: int, count: int) -> Array:
        self._file.seek(self._start + start * self.dtype.itemsize)
        return np.frombuffer(self._file.read(count * self.dtype.itemsize), self.dtype, count)
