"""A user's array, decoded by the conventions of CF and xarray, and the files that hold it."""

from __future__ import annotations

import base64
import itertools
import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError
from distreg_dask.readers import limits
from distreg_dask.readers.missing_codes import blank_codes

_ENCODING_KEYS = ("scale_factor", "add_offset", "_Unsigned", "dtype", "units", "calendar")
# Units such as "days since diagnosis" name no date, so their values are plain numbers.
_TIME_UNITS = re.compile(r"(day|hour|minute|(?:milli|micro|nano)?second)s? since (\d+-\d.*|\d{4}$)")
_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")


class ChunkFile(NamedTuple):
    """A file that holds rows `start` to `stop` of an array, from index `depth` of the next axis."""

    key: str
    start: int
    stop: int
    depth: int


class Variable:
    """An array that is read by ranges of its first axis.

    Parameters
    ----------
    array : a Zarr array, or anything with a shape and a dtype whose first axis can be sliced
    lead : the name of the dimension to put first, if the array has it
    fill_is_missing : whether a fill value other than zero marks missing cells even in an array
        that xarray did not write
    is_raw : whether to disregard its attributes and its dimensions' names
    missing_codes : stored numbers that are missing, which unpacking would hide
    """

    def __init__(
        self,
        array: Any,
        lead: str | None = None,
        fill_is_missing: bool = False,
        is_raw: bool = False,
        missing_codes: Sequence[str] = (),
    ) -> None:
        self._missing_codes = missing_codes
        self._array, annotated = array, None if is_raw else array
        attrs = getattr(annotated, "attrs", {})
        self.attrs: Mapping[str, Any] = {k: v for k, v in attrs.items() if v is not None}
        names = getattr(getattr(annotated, "metadata", None), "dimension_names", None)
        names = tuple(names or self.attrs.get("_ARRAY_DIMENSIONS", ()))
        self._axis = names.index(lead) if lead is not None and lead in names else 0
        self.dims: tuple[str, ...] = self._lead_first(names) if all(names) else ()
        self.shape: tuple[int, ...] = self._lead_first(array.shape)
        self.chunks: tuple[int, ...] = self._lead_first(getattr(array, "chunks", None) or (1,))
        self.dtype = np.dtype(array.dtype)
        self.fill_value = getattr(array, "fill_value", None)
        self.missing = self._missing_values(fill_is_missing) if self.is_numeric else []

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def is_numeric(self) -> bool:
        """Whether it holds real numbers or booleans."""
        return self.dtype.kind in "biuf"

    @property
    def is_encoded(self) -> bool:
        """Whether some of its numbers stand for others, or for missing values."""
        return bool(self.missing or self.attrs.keys() & {"scale_factor", "add_offset", "_Unsigned"})

    @property
    def is_time(self) -> bool:
        """Whether it holds dates, as such or as a count of units since one."""
        return self.dtype.kind == "M" or bool(_TIME_UNITS.match(str(self.attrs.get("units"))))

    @property
    def fills_with_missing(self) -> bool:
        """Whether a chunk that is not stored reads as missing values."""
        fill = self.fill_value
        return self.is_numeric and fill is not None and bool(fill != fill or fill in self.missing)

    def stored(self, start: int, stop: int) -> Array:
        """Return some rows as they are stored."""
        if not self._axis:
            return np.asarray(self._array[start:stop])
        block: Array = self._array[(*[slice(None)] * self._axis, slice(start, stop))]
        return np.moveaxis(block, self._axis, 0)

    def read(self, start: int, stop: int, as_ids: bool = False) -> Array:
        """Return some rows, unpacked and with NaN for each missing value.

        If they are read `as_ids`, no value is missing, and dates are written as people write them.
        """
        values, attrs = self.stored(start, stop), self.attrs
        if not self.is_numeric:
            return values
        if attrs.get("dtype") == "bool":
            return values.astype(bool)
        absent = np.isin(values, self.missing) if self.missing and not as_ids else None
        if values.dtype.kind in "iu" and "_Unsigned" in attrs:
            kind = "u" if str(attrs["_Unsigned"]).lower() == "true" else "i"
            values = values.astype(f"{kind}{values.itemsize}")
            if absent is not None:  # Writers give the marker with either sign.
                absent |= np.isin(values, self.missing)
        if "scale_factor" in attrs or "add_offset" in attrs:
            scale = np.array(attrs.get("scale_factor", 1), np.float64).squeeze()
            offset = np.array(attrs.get("add_offset", 0), np.float64).squeeze()
            codes = () if as_ids else self._missing_codes
            values = blank_codes(values.astype(np.float64), codes) * scale + offset
        if absent is not None:
            values = np.where(absent, np.nan, values.astype(np.result_type(values, np.float32)))
        values = self._as_times(values)
        return _format_times(values) if as_ids and values.dtype.kind == "M" else values

    @property
    def shards(self) -> tuple[int, ...] | None:
        """The shape of its shards, if it has any."""
        return self._array.shards and self._lead_first(self._array.shards)

    def shard_index(self) -> tuple[int, bool]:
        """Return the bytes of each shard's index, and whether it is at the end of the file."""
        codec = self._array.metadata.codecs[0].to_dict()["configuration"]
        n_chunks = math.prod(self._array.shards) // math.prod(self.chunks)
        checksums = len(codec["index_codecs"]) - 1
        return 16 * n_chunks + 4 * checksums, codec["index_location"] == "end"

    def listed_chunks(self, index: bytes) -> Array:
        """Return whether a shard's index lists any chunk, for each chunk along the first axis."""
        grid = np.floor_divide(self._array.shards, self._array.chunks)
        # An entry is an offset and a length, with every bit set if the chunk is absent.
        is_listed = np.frombuffer(index, np.int64, 2 * grid.prod())[::2].reshape(grid) != -1
        by_row = np.moveaxis(is_listed, self._axis, 0).reshape(grid[self._axis], -1)
        return np.asarray(by_row.any(axis=1))

    def files(self, start: int, stop: int) -> Iterator[ChunkFile]:
        """Yield the files that some rows lie in, stored or not. A file may be a shard of chunks."""
        sizes = self._lead_first(self._array.shards or self._array.chunks)
        counts = (math.ceil(n / size) for n, size in zip(self.shape[1:], sizes[1:], strict=True))
        leading = range(start // sizes[0], math.ceil(stop / sizes[0]))
        for first, *rest in itertools.product(leading, *map(range, counts)):
            index = (*rest[: self._axis], first, *rest[self._axis :])
            key = f"{self._array.path}/{self._array.metadata.encode_chunk_key(index)}".lstrip("/")
            depth = rest[0] * sizes[1] if rest else 0
            yield ChunkFile(key, first * sizes[0], (first + 1) * sizes[0], depth)

    def describe(self, growing_axes: int = 1) -> str:
        """Describe all that decides what its files mean, except the lengths of its first axes."""
        metadata = self._array.metadata.to_dict()
        stored = {k: v for k, v in metadata.items() if k not in ("shape", "attributes")}
        encoding = [self.attrs.get(key) for key in _ENCODING_KEYS]
        missing = [float(value) for value in self.missing]
        return str(
            [sorted(stored.items()), self.dims, self.shape[growing_axes:], encoding, missing]
        )

    def _lead_first(self, values: Sequence[Any]) -> tuple[Any, ...]:
        axis = self._axis
        return (*values[axis : axis + 1], *values[:axis], *values[axis + 1 :])

    def _missing_values(self, fill_is_missing: bool) -> list[Any]:
        """Return the stored numbers that stand for a missing value, other than NaN."""
        values = np.ravel(self.attrs.get("missing_value", [])).tolist()
        values += np.ravel(self.attrs.get("_FillValue", [])).tolist()
        # In Zarr format 2, xarray keeps its _FillValue as the array's own fill value.
        by_xarray = "_ARRAY_DIMENSIONS" in self.attrs and self._array.metadata.zarr_format == 2
        if by_xarray or (fill_is_missing and self.fill_value):
            values.append(self.fill_value)
        numbers = [_parse_fill_value(value) for value in values if value is not None]
        numbers = [number for number in numbers if not math.isnan(number)]
        # A marker such as -999.9 is stored in the precision of its array.
        return [self.dtype.type(n) for n in numbers] if self.dtype.kind == "f" else numbers

    def _as_times(self, values: Array) -> Array:
        """Turn counts since a date into dates, since two stores seldom count from the same one."""
        match = _TIME_UNITS.match(str(self.attrs.get("units")))
        if match is None or self.attrs.get("calendar", "standard") not in _CALENDARS:
            return values
        import pandas as pd

        times = pd.Timestamp(match[2]).tz_localize(None) + pd.to_timedelta(values.ravel(), match[1])
        return np.asarray(times, "datetime64[ns]").reshape(values.shape)


def check_storage(display_name: str, path: str, array: Any) -> None:
    """Refuse an array whose chunks are too large to hold, or whose values are in other files."""
    name = f"{path or 'points'!r}"
    if math.prod(getattr(array, "chunks", None) or ()) * array.dtype.itemsize > limits.CHUNK_BYTES:
        raise InputError(
            f"{display_name}: a chunk of {name} is larger than the limit of "
            f"{limits.CHUNK_BYTES >> 30} GiB. Save it in smaller chunks."
        )
    # HDF5 reads a virtual dataset as zeros wherever it cannot find the other file.
    if getattr(array, "is_virtual", False) or getattr(array, "external", None):
        raise InputError(
            f"{display_name}: {name} is a virtual or external dataset, whose values are stored "
            "elsewhere. Give the files that hold them, or copy them into this one."
        )


def plain_attribute(value: Any) -> Any:
    """Return an attribute of HDF5 as JSON would hold it. A list of one item is that item."""
    if isinstance(value, np.ndarray | np.generic):
        items = [plain_attribute(item) for item in value.ravel().tolist()]
        return items[0] if len(items) == 1 else items
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _format_times(times: Array) -> Array:
    """Write "2020-01-31" or "2020-01-31 06:00:00", whatever the other times are."""
    import pandas as pd

    distinct, codes = np.unique(times, return_inverse=True)
    texts = [str(time).removesuffix(" 00:00:00") for time in pd.DatetimeIndex(distinct)]
    return np.where(np.isnat(times), "", np.array(texts, str)[codes])


def _parse_fill_value(value: Any) -> Any:
    """Return a marker of missing values as a number, or NaN if it is a word such as "NA"."""
    if not isinstance(value, str):
        return value
    if value.endswith("="):  # In Zarr format 3, xarray writes the Base64 of a float's eight bytes.
        return struct.unpack("<d", base64.b64decode(value))[0]
    try:
        return float(value)
    except ValueError:
        return math.nan
