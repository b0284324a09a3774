"""Bags held as arrays: Zarr, .npz, .npy, and `Bags` itself."""

from __future__ import annotations

import math
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.bags import Bags
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.readers import limits
from distreg_dask.readers.cells import as_strings, decoded
from distreg_dask.readers.formats.request import Request
from distreg_dask.readers.table import Batch, Column, Table

Rows = Callable[[int, int], Column]  # The cells of one column, from a start to a stop.


def numbered_columns(dim: int) -> tuple[str, ...]:
    """The names of columns that have none: x1, x2 and so on."""
    return tuple(f"x{position + 1}" for position in range(dim))


def to_column(values: Any) -> Column:
    """A one-dimensional array as Arrow, in any byte order and with any kind of string."""
    array = np.asarray(values)
    if array.dtype.kind in "OSTU":
        return decoded(pa.array(array.tolist()))
    return pa.array(array.astype(array.dtype.newbyteorder("="), copy=False))


def matrix_table(
    label: str,
    length: int,
    names: tuple[str, ...],
    points: Callable[[int, int], Array],
    others: Mapping[str, Rows],
    step: int | None = None,
) -> Table:
    """A table of a matrix's columns, and of `others` that are read only when they are asked for."""
    step = step or limits.batch_rows(len(names))

    def read(columns: Sequence[str]) -> Iterator[Batch]:
        wanted = set(columns)
        for start in range(0, length, step):
            stop = min(start + step, length)
            by_column = zip(names, np.ascontiguousarray(points(start, stop).T), strict=True)
            cells = {name: to_column(values) for name, values in by_column if name in wanted}
            cells |= {name: rows(start, stop) for name, rows in others.items() if name in wanted}
            yield Batch(cells, range(start, stop))

    return Table(label, (*names, *others), read)


def open_bags(request: Request) -> Table:
    """`Bags` as a long table."""
    bags: Bags = request.source.content
    if not len(bags):
        raise InputError("There are no bags. Give at least one.")
    bag = request.options.bag or (request.schema.bag if request.schema else "bag")
    weight = None if bags.weights is None else request.options.weight or "weight"
    others = {bag: _per_bag(_checked_ids(request.label, bags.ids, bags.offsets), bags.offsets)}
    others |= {name: _per_bag(values, bags.offsets) for name, values in bags.covariates.items()}
    for name, column in bags.categories.items():
        levels = pa.array(column.levels, pa.string())
        others[name] = _per_point(pa.DictionaryArray.from_arrays(column.codes, levels))
    if weight:
        others[weight] = _per_point(bags.weights)
    names = bags.columns or numbered_columns(bags.dim)
    table = matrix_table(
        request.label, len(bags.points), names, lambda a, b: bags.points[a:b], others
    )
    return replace(
        table,
        bag=bag,
        weight=weight,
        covariates=tuple(bags.covariates),
        unnamed=() if bags.columns else names,
        self_describing=True,
    )


def open_npy(request: Request) -> Table:
    """One bag of shape (N, d) or (N,), n bags of shape (n, N, d), or a table of records."""
    points = _NpyArray(request.file)
    if not points.dtype.names:
        return _group_table(request, {request.options.points or "points": points})
    fields = {name: _field(points, name) for name in points.dtype.names}
    return matrix_table(
        request.label, points.shape[0], (), lambda a, b: np.empty((b - a, 0)), fields
    )


def open_npz(request: Request) -> Table:
    """An archive laid out like a Zarr group, or else with one array per bag."""
    archive = request.resources.enter_context(zipfile.ZipFile(request.file))
    arrays = {}
    for member in archive.infolist():
        limits.check_expansion(request.label, member.compress_size, member.file_size)
        handle = request.resources.enter_context(archive.open(member))
        arrays[member.filename.removesuffix(".npy")] = _NpyArray(handle)
    shapes = {array.shape[1:] for array in arrays.values()}
    if request.options.points or "points" in arrays or [len(shape) for shape in shapes] != [1]:
        return _group_table(request, arrays)
    group = {
        "points": np.concatenate([array[:] for array in arrays.values()]),
        "offsets": offsets_of(np.array([array.shape[0] for array in arrays.values()])),
        "ids": np.array(list(arrays)),
    }
    return _group_table(request, group)


def open_zarr(request: Request) -> Table:
    """A group of arrays, a lone array of points, or AnnData."""
    from distreg_dask.readers.formats.anndata import anndata_table
    from distreg_storage.foreign import arrays_in, open_foreign

    node = open_foreign(request.source.filesystem, request.source.path)
    if node.attrs.get("encoding-type") == "anndata":
        return anndata_table(request, node)
    name = request.options.points or "points"
    arrays = {name: node} if hasattr(node, "shape") else arrays_in(node)
    table = _group_table(request, arrays)
    in_use = (name, table.weight, *(f"targets/{target}" for target in table.targets))
    note_missing_chunks(table, {path: array for path, array in arrays.items() if path in in_use})
    return table


def note_missing_chunks(table: Table, arrays: Mapping[str, Any]) -> None:
    """Warn of chunks that are not stored. Zarr cannot tell a lost chunk from one full of zeros."""
    from distreg_storage.foreign import missing_chunks

    for path, array in arrays.items():
        if missing := missing_chunks(array):
            table.notes.append(
                f"{table.label}: {path!r} lacks {counted(missing, 'chunk')}, read as "
                f"{array.fill_value}. Unless that is all they held, the copy is incomplete."
            )


def _group_table(request: Request, arrays: Mapping[str, Any]) -> Table:
    options, label = request.options, request.label

    def named(name: str | None, default: str, option: str) -> Any:
        if (name or option == "--points") and (name or default) not in arrays:
            raise InputError(
                f"{label} has no array {name or default!r}. Choose from {listing(arrays)} with {option}."
            )
        return arrays.get(name or default)

    points = named(options.points, "points", "--points")
    if points.dtype.kind not in "biuf" or not 1 <= len(points.shape) <= 3 or 0 in points.shape:
        raise InputError(
            f"{label}: the points are {points.dtype} of shape {points.shape}. Give real numbers "
            "of shape (points, dimensions) or (bags, points, dimensions)."
        )
    dim = points.shape[-1] if len(points.shape) > 1 else 1
    limits.check_columns(label, dim)
    length = math.prod(points.shape) // dim
    offsets = _offsets(label, points, named(options.offsets, "offsets", "--offsets"))
    ids = named(options.ids, "ids", "--ids")

    def aligned(name: str, array: Any, per_point: bool = False) -> Rows:
        if offsets is not None and array.shape == (len(offsets) - 1,) and not per_point:
            return _per_bag(array[:], offsets)
        if array.shape in ((length,), points.shape[:-1]):
            return _per_point(array)
        unit = "point" if per_point or offsets is None else "bag"
        count = length if per_point or offsets is None else len(offsets) - 1
        raise InputError(
            f"{label}: {name!r} has shape {array.shape}, but there are {counted(count, unit)}. "
            f"Give one value per {unit}."
        )

    bag = options.bag or (request.schema.bag if request.schema else "bag")
    others: dict[str, Rows] = {}
    if offsets is not None:
        texts = np.arange(len(offsets) - 1) if ids is None else ids[:]
        others[bag] = _per_bag(_checked_ids(label, texts, offsets), offsets)
    elif (column := arrays.get(bag, ids)) is not None:
        others[bag] = aligned("ids", column)
    weight = next((name for name in (options.weight, "weights") if name in arrays), None)
    if weight:
        others[weight] = aligned(weight, arrays[weight], per_point=True)
    targets = [path.removeprefix("targets/") for path in arrays if path.startswith("targets/")]
    fields = (
        *options.target,
        *options.covariate,
        *(request.schema.fields if request.schema else ()),
    )
    for name in (*targets, *fields):
        for path in (name, f"covariates/{name}", f"targets/{name}"):
            if path in arrays:
                others[name] = aligned(path, arrays[path])

    names = numbered_columns(dim)
    table = matrix_table(label, length, names, _flat(points, dim), others, _step(points, dim))
    return replace(
        table,
        bag=bag if bag in others else None,
        weight=weight,
        targets=tuple(name for name in targets if name not in options.covariate),
        unnamed=names,
        self_describing=True,
        one_bag=len(arrays) == 1 and request.source.layout == "file",
        numbered=offsets is not None and ids is None,
    )


def _offsets(label: str, points: Any, stored: Any) -> Array | None:
    if len(points.shape) == 3:
        return np.arange(points.shape[0] + 1) * points.shape[1]
    if stored is None:
        return None
    offsets = np.asarray(stored[:])
    whole = offsets.ndim == 1 and len(offsets) > 1 and offsets.dtype.kind in "iu"
    if (
        not whole
        or offsets[0]
        or offsets[-1] != points.shape[0]
        or (offsets[1:] < offsets[:-1]).any()
    ):
        raise InputError(
            f"{label}: the offsets must be n + 1 integers that rise from 0 to the number of "
            f"points, {points.shape[0]:,}."
        )
    return offsets.astype(np.int64)


def _checked_ids(label: str, ids: Array, offsets: Array) -> Array:
    if np.shape(ids) != (len(offsets) - 1,):
        raise InputError(
            f"{label} has {counted(len(offsets) - 1, 'bag')} but {counted(np.size(ids), 'id')}."
        )
    texts = np.array(as_strings(to_column(ids)), object)
    if len(set(texts)) < len(texts):
        repeated = [text for text, uses in Counter(texts).items() if uses > 1]
        raise InputError(f"{label}: the id {listing(repeated)} is repeated. Give each bag its own.")
    if (empty := np.diff(offsets) == 0).any():
        raise InputError(f"{label}: bag {listing(texts[empty])} is empty. Give each bag a point.")
    return texts


def _per_bag(values: Array, offsets: Array) -> Rows:
    column = to_column(values)
    return lambda start, stop: column.take(
        np.searchsorted(offsets, np.arange(start, stop), "right") - 1
    )


def _per_point(array: Any) -> Rows:
    if isinstance(array, pa.Array):
        return lambda start, stop: array[start:stop]
    rows = _flat(array, 1, leading=len(array.shape))
    return lambda start, stop: to_column(rows(start, stop)[:, 0])


def _field(records: Any, name: str) -> Rows:
    return lambda start, stop: to_column(records[start:stop][name])


def _flat(array: Any, dim: int, leading: int | None = None) -> Callable[[int, int], Array]:
    """Rows of an array whose first `leading` axes, by default all but the last, count points."""
    size = math.prod(array.shape[1 : leading or -1])

    def rows(start: int, stop: int) -> Array:
        first = start // size
        block: Array = np.asarray(array[first : -(-stop // size)]).reshape(-1, dim)
        return block[start - first * size : stop - first * size]

    return rows


def _step(points: Any, dim: int) -> int:
    """A batch of whole chunks, so that none is decoded twice."""
    chunk = getattr(points, "chunks", (1,))[0] * math.prod(points.shape[1:-1])
    return int(chunk * max(1, limits.batch_rows(dim) // chunk))


class _NpyArray:
    """An array in NumPy's format, read by slices of its first axis and never unpickled."""

    def __init__(self, file: IO[bytes]) -> None:
        major, _ = np.lib.format.read_magic(file)
        header = (
            np.lib.format.read_array_header_1_0
            if major == 1
            else np.lib.format.read_array_header_2_0
        )
        self.shape, self._fortran, self.dtype = header(file)
        if self.dtype.hasobject:
            raise ValueError("it holds pickled objects; save points with offsets instead")
        self._file, self._start = file, file.tell()
        self._whole: Array | None = None

    def __getitem__(self, rows: slice) -> Array:
        if self._fortran:
            if self._whole is None:
                self._whole = self._read(0, math.prod(self.shape)).reshape(self.shape, order="F")
            return self._whole[rows]
        start, stop, _ = rows.indices(self.shape[0])
        size = math.prod(self.shape[1:])
        return self._read(start * size, (stop - start) * size).reshape(-1, *self.shape[1:])

    def _read(self, start: int, count: int) -> Array:
        self._file.seek(self._start + start * self.dtype.itemsize)
        return np.frombuffer(self._file.read(count * self.dtype.itemsize), self.dtype, count)
