"""The matrices and frames of AnnData in HDF5 or Zarr, in each layout that anndata has written."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError
from distreg_dask.readers.formats.arrays.variables import check_storage, plain_attribute
from distreg_dask.readers.formats.matrix import ColumnReader, to_column
from distreg_dask.readers.table import Column

RowReader = Callable[[int, int], Array]  # It reads rows start:stop of a matrix, dense.

_NULLABLE = ("nullable-integer", "nullable-boolean", "nullable-string-array")
# The versions of each encoding that are understood. Before anndata 0.8, most elements named none.
_VERSIONS = {
    "": ("",),
    **dict.fromkeys(("array", "string-array", "categorical"), ("0.2.0",)),
    **dict.fromkeys(("csr_matrix", "csc_matrix", *_NULLABLE), ("0.1.0",)),
    "dataframe": ("0.1.0", "0.2.0"),
}


class StoredFrame(NamedTuple):
    """A frame of AnnData: its number of rows, and readers of its index and of its columns."""

    length: int
    row_names: ColumnReader
    columns: Mapping[str, ColumnReader]


def has_cells(root: Any) -> bool:
    """Return whether a group has `obs` as some version of anndata writes it."""
    if hasattr(root, "shape") or "obs" not in root:
        return False
    return "column-order" in root["obs"].attrs or (_is_records(root["obs"]) and "var" in root)


def entry_names(node: Any) -> list[str]:
    """Return the sorted keys of obsm or of layers."""
    return sorted(filter(None, node.dtype.names if _is_records(node) else node))


def entry(node: Any, key: str) -> Any:
    """Return an entry of obsm or of layers. Before anndata 0.7, obsm was an array of records."""
    return _RecordField(node, key) if _is_records(node) else node[key]


class ElementReader:
    """Opens the elements under the `root` of AnnData. Messages call that `display_name`."""

    def __init__(self, display_name: str, root: Any) -> None:
        self._display_name, self._root = display_name, root

    def encoding(self, node: Any) -> str:
        """Return the name of an element's encoding, which is empty if it states none."""
        if old := plain_attribute(node.attrs.get("h5sparse_format")):
            return f"{old}_matrix"
        return str(plain_attribute(node.attrs.get("encoding-type", "")))

    def frame(self, node: Any) -> StoredFrame:
        """Open obs, var or a frame in obsm."""
        if _is_records(self._checked(node)):
            first, *names = node.dtype.names
            columns = {name: self._record_column(node, name) for name in names}
            return StoredFrame(node.shape[0], self._column(_RecordField(node, first)), columns)
        self._require(node, "", "dataframe")
        names = np.ravel(plain_attribute(node.attrs.get("column-order", []))).tolist()
        columns = {str(name): self._column(node[str(name)], node) for name in names}

        @cache
        def index() -> ColumnReader:
            return self._column(node[plain_attribute(node.attrs["_index"])], node)

        first = node[str(names[0]) if names else plain_attribute(node.attrs["_index"])]
        parts = [first] if hasattr(first, "shape") else [first.get("codes"), first.get("values")]
        length = next((part.shape[0] for part in parts if part is not None), 0)
        return StoredFrame(length, lambda start, stop: index()(start, stop), columns)

    def matrix(self, node: Any) -> tuple[tuple[int, int], RowReader]:
        """Return the shape of a dense or sparse matrix, and a function that reads rows of it."""
        if hasattr(node, "shape"):
            self._require(self._checked(node), "", "array")
            return node.shape, lambda start, stop: np.asarray(node[start:stop])
        encoding = self._require(node, "csr_matrix", "csc_matrix")
        length, dim = map(int, node.attrs.get("shape", node.attrs.get("h5sparse_shape")))
        data, indices, indptr = (self._checked(node[key]) for key in ("data", "indices", "indptr"))
        pointers = indptr[:]
        if encoding == "csc_matrix":  # Its rows are scattered, so it is read whole.

            @cache
            def by_row() -> Any:
                whole = scipy.sparse.csc_array((data[:], indices[:], pointers), (length, dim))
                whole.check_format()
                return whole.tocsr()

            return (length, dim), lambda start, stop: by_row()[start:stop].toarray()

        def rows(start: int, stop: int) -> Array:
            span = slice(int(pointers[start]), int(pointers[stop]))
            parts = data[span], indices[span], pointers[start : stop + 1] - span.start
            block = scipy.sparse.csr_array(parts, (stop - start, dim))
            block.check_format()
            return np.asarray(block.toarray())

        return (length, dim), rows

    def _column(self, node: Any, frame: Any = None) -> ColumnReader:
        """Return a reader, which looks at the column only once it is asked for rows."""
        opened = cache(lambda: self._open_column(node, frame))
        return lambda start, stop: opened()(start, stop)

    def _open_column(self, node: Any, frame: Any) -> ColumnReader:
        if hasattr(node, "shape"):
            self._require(self._checked(node), "", "array", "string-array")
            if "categories" not in node.attrs:
                return lambda start, stop: to_column(node[start:stop])
            # anndata 0.7 points to the categories by a reference in HDF5, and by a path in Zarr.
            categories = frame[plain_attribute(node.attrs["categories"])]
            return self._categorical(node, categories, categories.attrs.get("ordered"))
        encoding = self._require(node, "", "categorical", *_NULLABLE)
        if "codes" in node:
            return self._categorical(node["codes"], node["categories"], node.attrs.get("ordered"))
        if "values" not in node:
            raise self._unknown_error(node, encoding)
        values, mask = self._checked(node["values"]), self._checked(node["mask"])

        def masked(start: int, stop: int) -> Column:
            column = to_column(values[start:stop])
            return column.take(pa.array(np.arange(len(column)), mask=mask[start:stop] != 0))

        return masked

    def _categorical(self, codes: Any, categories: Any, is_ordered: Any) -> ColumnReader:
        count = (categories if hasattr(categories, "shape") else categories["values"]).shape
        levels = self._column(categories)(0, count[0]) if count else to_column([categories[()]])
        self._checked(codes)

        def read(start: int, stop: int) -> Column:
            some = codes[start:stop]
            indices = pa.array(some.astype(np.int32), mask=some < 0)
            return pa.DictionaryArray.from_arrays(indices, levels, ordered=bool(is_ordered))

        return read

    def _record_column(self, records: Any, name: str) -> ColumnReader:
        """Open a column of anndata before 0.7, which kept its categories in uns."""
        field, path = _RecordField(records, name), f"uns/{name}_categories"
        if field.dtype.kind == "i" and path in self._root:
            return self._categorical(field, self._root[path], False)
        return self._column(field)

    def _checked(self, node: Any) -> Any:
        if hasattr(node, "shape"):
            check_storage(self._display_name, node.name.lstrip("/"), node)
        return node

    def _require(self, node: Any, *encodings: str) -> str:
        """Return an element's encoding, and refuse any but a known version of one of these."""
        encoding = self.encoding(node)
        version = plain_attribute(node.attrs.get("encoding-version", ""))
        if encoding not in encodings or version not in ("", *_VERSIONS[encoding]):
            raise self._unknown_error(node, f"{encoding} {version}".strip())
        return encoding

    def _unknown_error(self, node: Any, encoding: str) -> InputError:
        return InputError(
            f"{self._display_name}: {node.name.lstrip('/')!r} has the AnnData encoding "
            f"{encoding or 'none'!r}, which cannot be read there. Save the points as a dense or "
            "sparse matrix or a frame, and each column as numbers, text or categories."
        )


class _RecordField:
    """One field of an array of records, as an array."""

    def __init__(self, records: Any, field: str) -> None:
        self._records, self._field = records, field
        self.name, self.chunks = f"{records.name}/{field}", records.chunks
        self.attrs: Mapping[str, Any] = {}
        self.shape = (*records.shape, *records.dtype[field].shape)
        self.dtype, self.nbytes = records.dtype[field].base, records.nbytes

    def __getitem__(self, rows: slice) -> Any:
        return self._records[rows][self._field]


def _is_records(node: Any) -> bool:
    return bool(hasattr(node, "shape") and node.dtype.names)
