"""Lengths of time, as people write and read them."""

import re
from datetime import timedelta

from distreg_dask.errors import counted

UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_UNIT_NAMES = {"d": "day", "h": "hour", "m": "minute", "s": "second"}


def parse_duration(value: object) -> timedelta:
    """Convert a text such as ``"30d"`` to a `timedelta`. Any number but 0 needs its unit."""
    if isinstance(value, timedelta):
        return value
    if str(value) == "0":
        return timedelta(0)
    match = re.fullmatch(r"(\d{1,6}\.?\d*)\s*([smhdw])", str(value).strip())
    if match is None:
        raise ValueError("should be a time with its unit, such as '90s', '12h' or '30d'")
    return timedelta(seconds=float(match[1]) * UNIT_SECONDS[match[2]])


def in_words(duration: timedelta) -> str:
    """Write a duration in whole units: 1 day, but 36 hours, which 1 day would understate."""
    seconds = duration.total_seconds()
    sizes = {name: UNIT_SECONDS[unit] for unit, name in _UNIT_NAMES.items()}
    name = next(
        (n for n, size in sizes.items() if seconds == size or seconds >= 2 * size), "second"
    )
    return counted(int(seconds // sizes[name]), name)
