"""Cutting a clock into windows of equal length, or of whole months."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.durations import UNIT_SECONDS, parse_duration
from distreg_dask.errors import InputError

_DAY, _WEEK = UNIT_SECONDS["d"], UNIT_SECONDS["w"]
_FIRST_MONDAY = 4 * _DAY


@dataclass(frozen=True)
class Window:
    """A length of so many `seconds` or `months`.

    Windows are counted from the start of 1970, and those of whole weeks from its first Monday.
    """

    seconds: int = 0
    months: int = 0

    @classmethod
    def parse(cls, value: object) -> Window:
        """Read a `timedelta`, or a text such as ``"15m"``, ``"1d"`` or ``"3mo"``."""
        if months := re.fullmatch(r"([1-9]\d{0,3})\s*mo", str(value).strip()):
            return cls(months=int(months[1]))
        try:
            seconds = parse_duration(value).total_seconds()
        except ValueError:
            seconds = 0
        if seconds < 1 or seconds % 1:
            raise InputError(
                f"--window is {value!r:.60}. Give a whole number of seconds or more, with its "
                "unit: such as 30s, 15m, 6h, 1d, 1w or 1mo."
            )
        return cls(int(seconds))

    def __str__(self) -> str:
        if self.months:
            return f"{self.months}mo"
        unit = next(u for u, size in reversed(UNIT_SECONDS.items()) if not self.seconds % size)
        return f"{self.seconds // UNIT_SECONDS[unit]}{unit}"

    def start(self, times: Array | float, later: int = 0) -> Array:
        """Return the start of each time's window, or of one that is so many windows `later`."""
        seconds = np.floor(times)
        if self.months:
            months = seconds.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)
            first = ((months // self.months + later) * self.months).astype("datetime64[M]")
            return np.asarray(first.astype("datetime64[s]").astype(np.float64))
        origin = 0 if self.seconds % _WEEK else _FIRST_MONDAY
        return np.asarray(origin + ((seconds - origin) // self.seconds + later) * self.seconds)

    def end(self, times: Array | float) -> Array:
        """Return the first moment after each time's window."""
        return self.start(times, later=1)

    def names(self, starts: Array) -> list[str]:
        """Write the windows' starts, with no finer units than their length needs."""
        unit = "s" if self.seconds % 60 else "m" if self.seconds % _DAY else "D"
        return [str(name) for name in starts.astype("datetime64[s]").astype(f"datetime64[{unit}]")]
