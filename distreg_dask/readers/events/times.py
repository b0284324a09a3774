"""Reading times. A time is held as the seconds since 1970 that the study's clock shows."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError
from distreg_dask.readers.cell_parser import PER_SECOND, CellParser, as_codes, as_strings
from distreg_dask.readers.table import Column, RowBatch

_YEAR_FIRST = r"(\d{4}[-/]\d\d?([-/]\d\d?)?|(19|20)\d{6})([T ]\d.*)?"
_HAS_OFFSET = r".*[T ]\d.*(Z|[+-]\d\d(:?\d\d)?)"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"({'|'.join(_MONTHS)})[a-z]*\.?"
_WITH_NAMED_MONTH = [
    re.compile(rf"^{day_and_month}[-/ ,]*(?P<year>\d{{4}}),?", re.IGNORECASE)
    for day_and_month in (
        rf"(?P<day>\d\d?)[-/ ]?(?P<month>{_MONTH})",
        rf"(?P<month>{_MONTH}) (?P<day>\d\d?)\b",
    )
]
_DATES = (
    r"(19|20)\d\d[-/.](0?[1-9]|1[0-2])([-/.]\d\d?)?",
    r"\d\d?[-/]\d\d?[-/](19|20)?\d\d|\d\d?\.\d\d?\.(19|20)\d\d|\d\d\.\d\d\.\d\d",
    rf"([a-z]+,? )?(\d\d?[-/ ]?{_MONTH}[-/ ,]*|{_MONTH} +\d\d?,? ([\d:]+ )?)(19|20)?\d\d",
    r"(19|20)\d{6}(?=[T_])",
)
_TIME_OF_DAY = r"\d\d?:\d\d(:[\d.]+)?( ?[ap]m)?"
_ISO_DURATION = r"P(\d+D)?T[\d.]+[HMS][\d.MS]*"
_DATE_OR_TIME = re.compile(
    rf"({'|'.join(_DATES)})(,?[T _:]\d.*)?|{_TIME_OF_DAY}|{_ISO_DURATION}", re.IGNORECASE
)
_SECOND = np.timedelta64(1, "s")
_FIRST_SECOND, _LAST_SECOND = -62_135_596_800, 253_402_300_799  # The years 1 to 9999.


@dataclass(frozen=True)
class Clock:
    """The clock of one time `zone`, UTC by default, and any `format` in which times are written.

    A time with a zone or an offset is converted to this clock. Any other is on it already.
    """

    zone: str | None = None
    format: str | None = None

    def read(self, column: Column) -> Array:
        """Return a plain column as seconds, with NaN where a cell is not a time."""
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            has_zone = getattr(column.type, "tz", None) is not None
            stamps = column.to_numpy(zero_copy_only=False)
            return self._from_utc(_seconds(stamps)) if has_zone else _seconds(stamps)
        codes, texts = as_codes(column)
        return np.asarray(self.parse(texts)[codes])

    def parse(self, texts: Sequence[str] | Array) -> Array:
        """Do as `read` does, for texts. The ISO form, or a named month, needs no `format`."""
        import pandas as pd

        cells = pd.Series(texts, dtype="str")
        seconds = np.full(len(cells), np.nan)
        if self.format in PER_SECOND:
            counts = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)
            seconds = self._from_utc(counts / PER_SECOND[self.format])
        elif self.format:
            written = cells.where(cells.str.contains(r"\d"))  # pandas would take "now" for a time.
            has_zone = re.search("%z|Z$|UTC|GMT", self.format) is not None
            seconds = self._parse(written, self.format, has_zone)
        cells = cells.str.replace(" UTC$", "Z", regex=True)
        if cells.str.contains("[A-Za-z]{3}").any():
            for pattern in _WITH_NAMED_MONTH:
                cells = cells.str.replace(pattern, _with_year_first, regex=True)
        is_left = np.isnan(seconds) & cells.str.fullmatch(_YEAR_FIRST).to_numpy()
        has_offset = cells.str.fullmatch(_HAS_OFFSET).to_numpy()
        for with_offset in (False, True):
            if (rows := is_left & (has_offset == with_offset)).any():
                seconds[rows] = self._parse(cells[rows], "ISO8601", with_offset)
        return seconds

    def moment(self, value: object, option: str) -> float:
        """Return a date or time that the user gave for some `option`."""
        (seconds,) = Clock(self.zone).parse([str(value)])
        if np.isnan(seconds):
            raise InputError(
                f"{option} is {value!r:.60}. Give a date or a time, such as 2024-03-31 or "
                "'2024-03-31 18:00'."
            )
        return float(seconds)

    def now(self) -> float:
        """Return the present time."""
        return float(self._from_utc(np.array([time.time()]))[0])

    def _parse(self, cells: Any, format: str, has_zone: bool) -> Array:
        import pandas as pd

        stamps = pd.to_datetime(cells, format=format, errors="coerce", utc=True)
        seconds = _seconds(stamps.dt.tz_localize(None).to_numpy())
        return self._from_utc(seconds) if has_zone else seconds

    def _from_utc(self, seconds: Array) -> Array:
        import pandas as pd

        seconds = np.where((seconds > _FIRST_SECOND) & (seconds < _LAST_SECOND), seconds, np.nan)
        if self.zone is None:
            return seconds
        local = pd.DatetimeIndex(as_datetimes(seconds), tz="UTC").tz_convert(self.zone)
        return _seconds(local.tz_localize(None).to_numpy())


def as_datetimes(seconds: Array) -> Array:
    """Convert seconds to ``datetime64``, in which NaN is NaT."""
    return np.asarray(np.round(np.asarray(seconds) * 1e6).astype("datetime64[us]"))


def as_iso(seconds: float) -> str:
    """Write a time as its date, followed by its time of day unless that is midnight."""
    text = np.datetime_as_string(as_datetimes(np.array(seconds)), "s")
    return str(text).removesuffix(":00").removesuffix("T00:00")


def holds_dates(parser: CellParser, sample: RowBatch, name: str) -> bool:
    """Return whether a column is typed as dates or times, or most of its texts look like them."""
    column = parser.column(sample, name)
    if pa.types.is_temporal(column.type):
        return parser.kind(sample, name) == "text"
    texts = [text for text in parser.categories(sample.head(1000, name), name)[1] if text]
    dates = sum(_DATE_OR_TIME.fullmatch(text) is not None for text in texts)
    return 2 * dates > len(texts) and parser.kind(sample, name) == "text"


def has_local_offsets(column: Column) -> bool:
    """Return whether the first cells of a column are in a zone other than UTC."""
    texts = as_strings(column[:100])
    return any(re.search(r"[T ]\d.*[+-](?!00(:?00)?$)\d\d(:?\d\d)?$", text) for text in texts)


def _with_year_first(date: re.Match[str]) -> str:
    return f"{date['year']}-{_MONTHS.index(date['month'][:3].lower()) + 1}-{date['day']}"


def _seconds(stamps: Array) -> Array:
    return np.asarray((stamps.astype("datetime64[us]") - np.datetime64(0, "us")) / _SECOND)
