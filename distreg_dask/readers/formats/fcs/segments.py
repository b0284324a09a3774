"""The segments of an FCS file: the keywords in its TEXT, and where the events of its DATA lie."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO

from distreg_dask.errors import InputError
from distreg_dask.readers import limits

_VERSIONS = (b"FCS2.0", b"FCS3.0", b"FCS3.1", b"FCS3.2")
_HEADER_BYTES = 58
_PADDING = b"\0 0"  # A checksum that was not computed is written as eight zeros.


@dataclass(frozen=True)
class DataSet:
    """A file's first data set.

    Attributes
    ----------
    keywords : the pairs of its TEXT segments, with the keys in upper case
    span : the first and the last byte of its DATA segment, as the header has them
    others : the bytes at which its other segments and the next data set start, or 0
    """

    file: IO[bytes]
    display_name: str
    keywords: Mapping[str, str]
    span: tuple[int, int]
    others: tuple[int, ...]

    @classmethod
    def read(cls, file: IO[bytes], display_name: str) -> DataSet:
        """Read the header and the keywords."""
        header = file.read(_HEADER_BYTES)
        if header[:6] not in _VERSIONS:
            raise InputError(
                f"{display_name} does not start as FCS 2.0, 3.0, 3.1 or 3.2 does. Export it as one."
            )
        text, text_end, data, data_end = (
            int(header[at : at + 8].strip() or 0) for at in (10, 18, 26, 34)
        )
        keywords = _read_keywords(file, text, text_end)
        if extra := int(keywords.get("$BEGINSTEXT") or 0):
            keywords = _read_keywords(file, extra, int(keywords["$ENDSTEXT"])) | keywords
        later = (header[42:50], keywords.get("$BEGINANALYSIS", ""), keywords.get("$NEXTDATA", ""))
        others = (text, extra, *(int(at) for at in later if at.strip().isdigit()))
        return cls(file, display_name, keywords, (data, data_end), others)

    def locate_events(self, width: int) -> tuple[int, int]:
        """Return the byte at which the events start, and their number. Each takes `width` bytes."""
        stated = [int(self.keywords.get(key) or 0) for key in ("$BEGINDATA", "$ENDDATA")]
        # The header has no room for large offsets.
        start, end = self.span if all(self.span) or not stated[0] else stated
        length = int(self.keywords.get("$TOT") or (end - start + 1) // width)
        if not (length or start):
            return 0, 0
        # A wrong start would shift every value.
        is_sure = start >= _HEADER_BYTES and stated[0] in (0, start)
        if not (is_sure and self._holds(start, start + length * width, end + 1, width)):
            raise InputError(
                f"{self.display_name} is cut short or inconsistent: its DATA segment does not hold "
                f"the {length:,} events that it declares. Copy or export it again."
            )
        return start, length

    def _holds(self, start: int, stop: int, stated_stop: int, width: int) -> bool:
        """Return whether the events lie from `start` up to `stop`, whatever the end offset says.

        Where $TOT and the offset disagree, the bytes between their two ends show which is wrong.
        """
        size = self.file.seek(0, io.SEEK_END)
        if not start <= stop <= size:
            return False
        if -1 <= stated_stop - stop <= max(1, width - 1):
            return True
        room = min([size, *(at for at in self.others if at >= start)])
        if stated_stop < stop:
            return stop <= room and not self._is_padding(max(start, stated_stop), stop)
        surplus_stop = min(stated_stop, room)
        return stop <= room and (
            surplus_stop - stop < width or self._is_padding(stop, surplus_stop)
        )

    def _is_padding(self, start: int, stop: int) -> bool:
        self.file.seek(start)
        return start < stop and not self.file.read(min(stop - start, 2**16)).strip(_PADDING)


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
    words = body.split(delimiter)
    if 2 * delimiter in body:
        escaped = body.replace(2 * delimiter, "\0").split(delimiter)
        # Some instruments write empty values, against the standard, and these look like escapes.
        words = max(
            [[word.replace("\0", delimiter) for word in escaped], words],
            key=lambda words: sum(key[:1] == "$" and delimiter not in key for key in words[::2]),
        )
    return {
        key.strip().upper(): value.strip()
        for key, value in zip(words[::2], words[1::2], strict=False)
    }
