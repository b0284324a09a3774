"""Flow cytometry's FCS files, versions 2.0 to 3.1, in list mode.

Integers of any whole number of bytes are read: some instruments write 24 bits.
"""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import IO

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError
from distreg_dask.readers import limits
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.formats.matrix import matrix_table
from distreg_dask.readers.table import SourceTable, column_names

_SPILLOVER = ("$SPILLOVER", "SPILL", "SPILLOVER", "$SPILL", "$COMP")
_FLOAT_BITS = {"F": 32, "D": 64}


@dataclass(frozen=True)
class _Channel:
    """One FCS parameter: where its bytes are in an event, and how they become a value.

    `range` is $PnR. `decades` and `lowest` are the two numbers of $PnE, for log amplification.
    """

    start: int
    size: int
    order: str
    is_float: bool
    range: float
    decades: float
    lowest: float

    def values(self, events: Array) -> Array:
        """Decode this channel from an (events, bytes per event) array of bytes."""
        raw = events[:, self.start : self.start + self.size]
        if self.is_float:
            return np.ascontiguousarray(raw).view(f"{self.order}f{self.size}")[:, 0]
        padded = np.zeros((len(events), 8), np.uint8)
        padded[:, : self.size] = raw if self.order == "<" else raw[:, ::-1]
        # Bits above the range are the instrument's own flags.
        mask = (1 << min(64, (int(np.ceil(self.range)) - 1).bit_length())) - 1
        counts: Array = (padded.view("<u8")[:, 0] & np.uint64(mask)).astype(np.float64)
        return self.lowest * 10 ** (self.decades * counts / self.range) if self.decades else counts


def open_fcs(context: ReadContext) -> SourceTable:
    """Open a file's first data set, with a column per channel, named after its marker if any."""
    file, display_name = context.file, context.display_name
    header = file.read(58)
    if header[:6] not in (b"FCS2.0", b"FCS3.0", b"FCS3.1"):
        raise InputError(
            f"{display_name} does not start as FCS 2.0, 3.0 or 3.1 does. Export it as one."
        )
    text_start, text_end, *data_span = (
        int(header[at : at + 8].strip() or 0) for at in (10, 18, 26, 34)
    )
    keywords = _read_keywords(file, text_start, text_end)
    if extra := int(keywords.get("$BEGINSTEXT") or 0):
        keywords = _read_keywords(file, extra, int(keywords["$ENDSTEXT"])) | keywords
    count = int(keywords["$PAR"])
    limits.check_columns(display_name, count)
    channels = list(_parse_channels(keywords, count, display_name))
    width = sum(channel.size for channel in channels)
    start, length = _locate_events(file, keywords, data_span, width, display_name)

    def points(first: int, stop: int) -> Array:
        file.seek(start + first * width)
        events = np.frombuffer(file.read((stop - first) * width), np.uint8).reshape(-1, width)
        return np.column_stack([channel.values(events) for channel in channels])

    detectors = [keywords.get(f"$P{n}N") or f"P{n}" for n in range(1, count + 1)]
    markers = [keywords.get(f"$P{n}S") or name for n, name in enumerate(detectors, 1)]
    uses = Counter(markers)
    pairs = list(zip(markers, detectors, strict=True))
    names = column_names(
        marker if uses[marker] == 1 else f"{marker} ({name})" for marker, name in pairs
    )
    time_channels = [
        name for name, pair in zip(names, pairs, strict=True) if any(map(_is_time, pair))
    ]
    table = matrix_table(display_name, length, names, points, {})
    return replace(
        table,
        non_features=tuple(time_channels),
        is_one_bag=True,
        notes=list(_keyword_warnings(keywords)),
    )


def _read_keywords(file: IO[bytes], start: int, end: int) -> dict[str, str]:
    """Read a TEXT segment. Its first character is the delimiter, which is doubled in a value."""
    if not 0 < end - start < 4 * limits.LINE_CHARACTERS:
        raise ValueError("its header does not point to a TEXT segment")
    file.seek(start)
    raw = file.read(end - start + 1)
    try:
        text = raw.decode()
    except UnicodeDecodeError:
        text = raw.decode("latin-1")
    delimiter, body = text[0], text[1:].rstrip(" \0")
    escaped = body.replace(2 * delimiter, "\0").split(delimiter)
    # Some instruments write empty values, against the standard, and these look like escapes.
    readings = [[word.replace("\0", delimiter) for word in escaped], body.split(delimiter)]
    words = max(
        readings,
        key=lambda words: sum(key[:1] == "$" and delimiter not in key for key in words[::2]),
    )
    return {
        key.strip().upper(): value.strip()
        for key, value in zip(words[::2], words[1::2], strict=False)
    }


def _parse_channels(
    keywords: Mapping[str, str], count: int, display_name: str
) -> Iterator[_Channel]:
    def unsupported(keyword: str) -> InputError:
        return InputError(
            f"{display_name} has {keyword} {keywords[keyword]!r:.20}, which cannot be read. "
            "Export it as FCS 3.1, with floating-point values."
        )

    kind = keywords["$DATATYPE"].upper()
    order = [int(position) for position in keywords["$BYTEORD"].split(",")]
    if keywords.get("$MODE", "L").upper() != "L":
        raise unsupported("$MODE")
    if kind not in ("I", *_FLOAT_BITS):
        raise unsupported("$DATATYPE")
    if order not in (sorted(order), sorted(order, reverse=True)):
        raise unsupported("$BYTEORD")
    start = 0
    for n in range(1, count + 1):
        bits = int(keywords[f"$P{n}B"])
        if bits not in range(8, 65, 8) or bits != _FLOAT_BITS.get(kind, bits):
            raise unsupported(f"$P{n}B")
        decades, lowest = map(float, (keywords.get(f"$P{n}E") or "0,0").split(","))
        extent = float(keywords[f"$P{n}R"]) if kind == "I" else 1.0
        if extent < 1:
            raise unsupported(f"$P{n}R")
        little = order == sorted(order)
        yield _Channel(
            start, bits // 8, "<" if little else ">", kind != "I", extent, decades, lowest or 1
        )
        start += bits // 8


def _locate_events(
    file: IO[bytes], keywords: Mapping[str, str], span: list[int], width: int, display_name: str
) -> tuple[int, int]:
    """Return the byte at which the events start, and their number. Each takes `width` bytes."""
    stated = [int(keywords.get(key) or 0) for key in ("$BEGINDATA", "$ENDDATA")]
    start, end = span if all(span) else stated  # The header has no room for large offsets.
    length = int(keywords.get("$TOT") or (end - start + 1) // width)
    # The end is often off by one, and is not needed. A wrong start would shift every value.
    fits = stated[0] in (0, start) and -1 <= end - start + 1 - length * width <= max(1, width - 1)
    if length and (not fits or start + length * width > file.seek(0, io.SEEK_END)):
        raise InputError(
            f"{display_name} is cut short or inconsistent: its DATA segment does not hold the "
            f"{length:,} events that it declares. Copy or export it again."
        )
    return start, length


def _is_time(name: str) -> bool:
    return (
        name.casefold().replace("-", " ").replace("_", " ").split(" ")[0] == "time"
        or name.casefold() == "hdr-t"
    )


def _keyword_warnings(keywords: Mapping[str, str]) -> Iterator[str]:
    """Warn of spillover and further data sets. No file is named, so a cohort warns only once."""
    matrices = [keywords[key].split(",") for key in _SPILLOVER if keywords.get(key)]
    has_spillover = any(_is_nonzero_off_diagonal(cells) for cells in matrices)
    if has_spillover or any(
        key.startswith("$DFC") and value.strip("0.") for key, value in keywords.items()
    ):
        yield (
            "The FCS files carry a spillover matrix, which is not applied. "
            "If their values are not compensated yet, export them compensated."
        )
    if keywords.get("$NEXTDATA", "0").strip("0"):
        yield "Some FCS files hold several data sets. Only the first of each is read."


def _is_nonzero_off_diagonal(cells: list[str]) -> bool:
    try:
        size = int(cells[0])
        matrix = np.array(cells[-size * size :], float).reshape(size, size)
    except ValueError:
        return cells != ["0"]
    return bool((matrix != np.diag(np.diag(matrix))).any())
