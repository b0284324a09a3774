"""An FCS file's channels: how each is stored, and how its bytes become values."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError
from distreg_dask.readers import limits
from distreg_dask.readers.formats.fcs.segments import DataSet
from distreg_dask.readers.missing_codes import blank_codes

_FLOAT_BITS = {"F": 32, "D": 64}


@dataclass(frozen=True)
class Channel:
    """One FCS parameter. Integers may have any whole number of bytes: some instruments write 3.

    Attributes
    ----------
    detector, marker : $PnN, and $PnS or ""
    is_clock : whether it says when an event came, as a time or a running number
    start, size, order, is_float : where its bytes are in an event, and what they hold
    range : $PnR
    decades, lowest : the two numbers of $PnE, for integers that were amplified logarithmically
    gain : $PnG of a linear channel, or NaN if that is not a positive number
    """

    detector: str
    marker: str
    is_clock: bool
    start: int
    size: int
    order: str
    is_float: bool
    range: float
    decades: float
    lowest: float
    gain: float

    def values(self, events: Array, missing_codes: Sequence[str] = ()) -> Array:
        """Decode this channel from an (events, bytes per event) array of bytes."""
        values = self._stored_values(events[:, self.start : self.start + self.size])
        values = blank_codes(values, () if self.is_clock else missing_codes)
        if self.decades and not self.is_float:
            values = self.lowest * 10 ** (self.decades * values / self.range)
        return values if self.gain == 1 else values / self.gain

    def _stored_values(self, raw: Array) -> Array:
        if self.is_float:
            return np.ascontiguousarray(raw).view(f"{self.order}f{self.size}")[:, 0]
        padded = np.zeros((len(raw), 8), np.uint8)
        padded[:, : self.size] = raw if self.order == "<" else raw[:, ::-1]
        # Bits above the range are the instrument's own flags.
        mask = (1 << min(64, (int(np.ceil(self.range)) - 1).bit_length())) - 1
        counts: Array = (padded.view("<u8")[:, 0] & np.uint64(mask)).astype(np.float64)
        return counts


def parse_channels(data_set: DataSet) -> Iterator[Channel]:
    """Yield the channels in the order in which an event stores them."""
    keywords = data_set.keywords

    def unsupported(keyword: str) -> InputError:
        return InputError(
            f"{data_set.display_name} has {keyword} {keywords[keyword]!r:.20}, which cannot be "
            "read. Export it as FCS 3.1, with floating-point values."
        )

    limits.check_columns(data_set.display_name, count := int(keywords["$PAR"]))
    positions = [int(position) for position in keywords["$BYTEORD"].split(",")]
    if keywords.get("$MODE", "L").upper() != "L":
        raise unsupported("$MODE")
    if positions not in (sorted(positions), sorted(positions, reverse=True)):
        raise unsupported("$BYTEORD")
    start = 0
    for n in range(1, count + 1):
        type_key = f"$P{n}DATATYPE" if keywords.get(f"$P{n}DATATYPE") else "$DATATYPE"
        if (kind := keywords[type_key].upper()) not in ("I", *_FLOAT_BITS):
            raise unsupported(type_key)
        bits = int(keywords[f"$P{n}B"])
        if bits not in range(8, 65, 8) or bits != _FLOAT_BITS.get(kind, bits):
            raise unsupported(f"$P{n}B")
        decades, lowest = map(float, (keywords.get(f"$P{n}E") or "0,0").split(","))
        extent = float(keywords[f"$P{n}R"]) if kind == "I" else 1.0
        if extent < 1:
            raise unsupported(f"$P{n}R")
        detector, marker = keywords.get(f"$P{n}N") or f"P{n}", keywords.get(f"$P{n}S", "")
        is_clock = keywords.get(f"$P{n}TYPE", "").casefold() in ("time", "index")
        is_clock |= _is_time(detector) or _is_time(marker)
        # Some instruments write their clock's step as its gain.
        has_gain = not (is_clock or (decades and kind == "I"))
        yield Channel(
            detector=detector,
            marker=marker,
            is_clock=is_clock,
            start=start,
            size=bits // 8,
            order="<" if positions == sorted(positions) else ">",
            is_float=kind != "I",
            range=extent,
            decades=decades,
            lowest=lowest or 1,
            gain=_parse_gain(keywords.get(f"$P{n}G", "")) if has_gain else 1,
        )
        start += bits // 8


def _parse_gain(text: str) -> float:
    """Instruments that have no amplifier leave the gain out, or write 0."""
    try:
        gain = float(text.replace(",", ".") or 1) or 1.0
    except ValueError:
        return math.nan
    return gain if 0 < gain < math.inf else math.nan


@lru_cache(maxsize=2**10)
def _is_time(name: str) -> bool:
    return re.match(r"time([-_ ]|$)|hdr-t$", name.casefold()) is not None
