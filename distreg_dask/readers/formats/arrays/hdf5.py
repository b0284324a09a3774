"""HDF5 and netCDF-4 files, whose datasets are read as the arrays of a Zarr group are."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

import h5py
import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError
from distreg_dask.readers import limits
from distreg_dask.readers.formats.arrays.tables import hierarchy_table
from distreg_dask.readers.formats.arrays.variables import (
    Variable,
    check_storage,
    plain_attribute,
)
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.table import SourceTable

_TO_ANNDATA = "Convert it to AnnData, as .h5ad."
# These programs' arrays would pass for points, but are transposed or are parts of something else.
# Each is known by the name of an attribute or a member of the root, or of a node in the root.
_OTHER_LAYOUTS = {
    "pandas_type": ("a pandas HDFStore", "Save the frame as Parquet."),
    "MATLAB_class": ("a MATLAB file", "Save the points as .npz, with a row per point."),
    "col_attrs": ("a Loom file", _TO_ANNDATA),
    "cell.names": ("an h5Seurat file", _TO_ANNDATA),
    "indptr": ("a sparse matrix, such as 10x Genomics writes", _TO_ANNDATA),
}
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
# What netCDF leaves in a cell that was never written. Bytes use all their values, so have none.
_NETCDF_FILLS = {
    **dict.fromkeys(("f4", "f8"), 15 * 2.0**119),
    "i2": 1 - 2**15,
    "i4": 1 - 2**31,
    "i8": 2 - 2**63,
    "u2": 2**16 - 1,
    "u4": 2**32 - 1,
    "u8": 2**64 - 2,
}


def hdf5_table(context: ReadContext, file: h5py.File) -> SourceTable:
    """Present the datasets of a file that is not AnnData as a table with a row per point."""
    name, options = context.display_name, context.options
    if options.obsm or options.layer:
        raise InputError(
            f"{name} is not AnnData, so it has no obsm or layers. Name its points with --points."
        )
    paths, notes, unpacked = _paths(name, file), list[str](), list[int]()
    _refuse_other_layouts(context, file, paths)

    def admit(array: _Hdf5Array) -> None:
        check_storage(name, array.path, array.dataset)
        unpacked.append(array.dataset.nbytes + sum(unpacked[-1:]))
        limits.check_expansion(name, context.size, unpacked[-1])
        if array.dtype.kind in "OV":
            raise InputError(
                f"{name}: {array.path!r} holds records, references or lists of any length. Save "
                "each column as a dataset of numbers or text, or name the points with --points."
            )
        if not (array.is_all_written or Variable(array).fills_with_missing):
            notes.append(
                f"{name}: some or all of {array.path!r} was never written, and is read as "
                f"{array.dataset.fillvalue}. Unless that is meant, the file is incomplete."
            )

    @cache
    def open_node(path: str) -> Any:
        node = file.get(path or "/")
        if isinstance(node, h5py.Dataset):
            return _Hdf5Array(path, node, "_NCProperties" in file.attrs, admit)
        return None if node is None else SimpleNamespace(attrs=_attributes(node))

    return hierarchy_table(context, paths, open_node, notes)


def _paths(display_name: str, file: h5py.File) -> list[str]:
    """Return the sorted paths of the groups and datasets, under each name that they have."""
    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    for path, link in links.items():
        if isinstance(link, h5py.ExternalLink):
            raise InputError(
                f"{display_name}: {path!r} is a link to another file. Give that file instead, or "
                "copy its data into this one."
            )
    names = {path: str(plain_attribute(file[path].attrs.get("NAME"))) for path in sorted(links)}
    return [path for path, name in names.items() if not name.startswith(_BARE_DIMENSION)]


def _refuse_other_layouts(context: ReadContext, file: h5py.File, paths: list[str]) -> None:
    names = {posixpath.basename(path) for path in paths if path.count("/") < 2}
    names.update(key for path in paths[:16] for key in file[path].attrs)
    if context.options.points:  # Dense points may have a sparse graph of neighbours beside them.
        names.discard("indptr")
    for marker, (title, advice) in _OTHER_LAYOUTS.items():
        if marker in names:
            raise InputError(
                f"{context.display_name} is {title}, and not AnnData or plain arrays. {advice}"
            )


def _attributes(node: Any) -> dict[str, Any]:
    found = {}
    for key in node.attrs.keys() - {"DIMENSION_LIST", "REFERENCE_LIST"}:
        with suppress(OSError, TypeError):  # NumPy has no type for it, so it is no encoding.
            value = node.attrs[key]
            found[key] = None if isinstance(value, h5py.Empty) else plain_attribute(value)
    return found


class _Hdf5Array:
    """A dataset, with what `Variable` asks of a Zarr array. `admit` sees it before it is read."""

    def __init__(
        self, path: str, dataset: Any, is_netcdf: bool, admit: Callable[[_Hdf5Array], None]
    ) -> None:
        self.path, self.dataset, self._admit = path, dataset, cache(lambda: admit(self))
        self._is_netcdf = is_netcdf or "_Netcdf4Coordinates" in dataset.attrs
        self._is_text = h5py.check_string_dtype(dataset.dtype) is not None
        self._labels = h5py.check_enum_dtype(dataset.dtype)
        # netCDF's classic model spells a text along a last dimension of characters.
        self._is_spelled = self._is_netcdf and dataset.dtype == "S1" and dataset.ndim > 1
        self.shape = (dataset.shape or ())[: dataset.ndim - self._is_spelled]
        self.chunks = dataset.chunks and dataset.chunks[: len(self.shape)]
        self.dtype = np.dtype(str) if self._is_text or self._labels else dataset.dtype

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        """Its attributes. Without a `_FillValue`, a variable of netCDF has that of its type."""
        attrs, default = _attributes(self.dataset), _NETCDF_FILLS.get(self.dtype.str[1:])
        if self._is_netcdf and default is not None and self.dataset.fillvalue == default:
            attrs.setdefault("_FillValue", default)
        return attrs

    @cached_property
    def fill_value(self) -> Any:
        """What stands in the cells that were not written, if the writer chose it."""
        is_chosen = not self._is_netcdf or "_FillValue" in self.attrs
        return self.dataset.fillvalue if is_chosen and self.dtype.kind in "biuf" else None

    @cached_property
    def metadata(self) -> Any:
        """The names of its dimensions, which are those of their scales, or else their labels."""
        names = [
            posixpath.basename(dim[0].name) if len(dim) else dim.label for dim in self.dataset.dims
        ]
        if names and self.dataset.is_scale:
            names[0] = posixpath.basename(self.path)
        return SimpleNamespace(dimension_names=names[: len(self.shape)], zarr_format=None)

    @property
    def is_all_written(self) -> bool:
        """Whether the file has room set aside for all its cells."""
        dataset = self.dataset
        if not dataset.chunks:
            return bool(dataset.id.get_storage_size() or not dataset.size)
        counts = (-(-n // size) for n, size in zip(dataset.shape, dataset.chunks, strict=True))
        return bool(dataset.id.get_num_chunks() >= math.prod(counts))

    def __getitem__(self, selection: Any) -> Array:
        self._admit()
        if self._is_spelled:
            letters = np.ascontiguousarray(self.dataset[selection])
            return np.char.decode(letters.view(f"S{letters.shape[-1]}")[..., 0], "utf-8")
        if self._is_text:
            return np.asarray(self.dataset.asstr("utf-8")[selection], str)
        values: Array = self.dataset[selection]
        if self._labels:
            names = {code: label for label, code in self._labels.items()}
            codes, places = np.unique(values, return_inverse=True)
            return np.array([names.get(code, "") for code in codes.tolist()], str)[places]
        return values
